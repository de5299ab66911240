"""`copy`, `deepcopy` and `pickle` give a whole copy, which shares nothing with its original."""

import copy
import gc
import pickle

import pytest
import torch

import rlblocks as rl
from tests.checkpoints.raw import assert_same
from tests.faults import cases
from tests.faults.cases import KINDS, SWEPT_BACKENDS, outlook, shown, steps

WAYS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda original: pickle.loads(pickle.dumps(original)),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.mark.filterwarnings("ignore:a step's 'obs' is not")
@pytest.mark.parametrize("backend", SWEPT_BACKENDS)
@pytest.mark.parametrize("kind", KINDS, ids=" ".join)
def test_a_copy_goes_on_as_its_original_and_outlives_it(kind, backend):
    original = cases.started(kind, backend=backend)
    original.remove(original.contents().ids[3:5])
    if kind[0] == "Table":
        copies = [cases.build(kind) for _ in WAYS]
        for each, way in zip(copies, WAYS.values(), strict=True):
            each.rows = way(original.rows)
    else:
        copies = [way(original) for way in WAYS.values()]
    expected = outlook(kind, original)
    original.remove(original.contents().ids)
    del original
    for each in copies:
        assert_same(outlook(kind, each), expected)


class Counting(rl.Buffer):
    """Has a constructor, attributes and a slot of its own, and refers to itself."""

    __slots__ = ("label",)

    def __init__(self, label):
        super().__init__(8, sampler=Remembering(self), seed=0)
        self.label, self.counts, self.gamma = label, [0], 0.9

    def extend(self, *arguments):
        self.counts[0] += 1
        return super().extend(*arguments)

    def state_dict(self):
        return {"buffer": super().state_dict(), "counts": self.counts}

    def load_state_dict(self, state):
        super().load_state_dict(state["buffer"])


class Remembering:
    """A sampler that keeps its owner, its table, an index and a view of a tensor."""

    def __init__(self, owner):
        self.owner, self.changes = owner, []

    def setup(self, table):
        self.table, self.ids, self.newer = table, table.ids, table.split_by_age(3)[0]

    def on_change(self, slots, table):
        self.changes += slots.tolist()

    def __call__(self, count, table):
        assert torch.equal(self.ids, self.table.ids)
        assert torch.equal(self.ids, table.ids)
        return self.newer.draw(count), None


@every_way
def test_a_subclass_and_its_blocks_keep_their_attributes(way):
    original = Counting("mine")
    original.extend(*steps(0, 5))
    twin = way(original)
    assert (type(twin), twin.label, twin.gamma) == (Counting, "mine", 0.9)
    assert twin.sampler.owner is twin
    twin.extend(*steps(5, 2))
    assert (original.counts, twin.counts) == ([1], [2])
    assert (original.sampler.changes, twin.sampler.changes[-2:]) == ([0, 1, 2, 3, 4], [5, 6])
    assert set(original.sample(50).ids.tolist()) == {2, 3, 4}
    del original
    gc.collect()
    assert set(twin.sample(50).ids.tolist()) == {4, 5, 6}


@every_way
def test_a_mix_is_copied_with_its_buffers(way):
    parts = [cases.started((maker, "plain")) for maker in ("prioritized", "reservoir")]
    original = rl.Mix([*parts, parts[0]], [1, 2, 4], seed=0)
    original.sample(3)
    twin = way(original)
    assert twin.buffers[0] is twin.buffers[2]
    expected = [shown(original.sample(5)) for _ in range(9)]
    original.remove(original.sample(100).ids)
    original.shares = [1, 0, 0]
    assert_same([shown(twin.sample(5)) for _ in range(9)], expected)


@every_way
@pytest.mark.parametrize("copy_objects", [False, True])
def test_objects_and_mapped_files_are_not_shared(way, copy_objects, tmp_path):
    options = {"fields": {"note": object}, "copy_objects": copy_objects, "directory": tmp_path}
    original, note = rl.Buffer(2, **options), ["first"]
    original.extend({"x": [1, 2], "note": [note, note]})
    twin = way(original)
    note.append("changed")
    original.extend({"x": [3, 4], "note": [None, None]})
    assert (twin.contents().x.tolist(), list(twin.contents().note)) == ([1, 2], [["first"]] * 2)


@every_way
def test_an_empty_buffer_keeps_its_seed(way):
    original = cases.build(kind := ("reservoir", "write"))
    twin = way(original)
    for buffer in original, twin:
        buffer.extend(*steps(0, 90))
    assert_same(outlook(kind, twin), outlook(kind, original))


@every_way
@pytest.mark.parametrize(
    "sampler",
    [
        cases.mixed,
        rl.SamplerWithoutReplacement,
        lambda: rl.MixedSampler([rl.SamplerWithoutReplacement()]),
    ],
    ids=["mixed", "epochs", "mixed epochs"],
)
def test_a_copy_of_a_block_serves_another_buffer(way, sampler):
    def holding(sampler):
        priorities = {"surprise": rl.SurprisePriority()}
        buffer = rl.Buffer(9, priorities=priorities, sampler=sampler, seed=0)
        buffer.extend({"x": torch.arange(9), "surprise": torch.arange(9)})
        return buffer

    alone, original = holding(sampler()), holding(sampler())
    other = holding(way(original.sampler))
    for _ in range(3):
        other.sample(2)
        assert_same(shown(original.sample(4)), shown(alone.sample(4)))
