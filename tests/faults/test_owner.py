"""Only a `Table` changes its state, and only one call at a time."""

import ast
import copy
from pathlib import Path

import pytest
import torch

import rlblocks as rl
from tests.checkpoints.raw import assert_same, same
from tests.faults import cases
from tests.faults.cases import KINDS

PACKAGE = Path(rl.__file__).parent
WRITERS = {"write_rows", "stamp", "link", "review", "set_priorities", "mark_held"}
WRITERS |= {"keep_frames", "remember_steps", "keep_waiting"}
TWINS = {"add_steps", "update_items"}  # of the table's own methods, in C++
WRITERS |= TWINS


def owned(table):
    """What a checkpoint would hold, but for the random state and the blocks' own."""
    tree = rl.Table.state_dict(table)
    del tree["counters"]["draws"], tree["block_states"]
    return tree


@pytest.mark.parametrize("backend", cases.BACKENDS)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[0] != "Table"], ids=" ".join)
def test_the_state_changes_only_while_its_table_commits(kind, backend, tmp_path, monkeypatch):
    buffer = cases.started(kind, backend=backend)
    calls, table, commits = cases.calls(kind, buffer, tmp_path), buffer._table, []

    def watched(commit):
        def run(owner, *arguments):
            nonlocal expected
            if owner is not table:
                return commit(owner, *arguments)
            assert_same(owned(table), expected)
            result = commit(owner, *arguments)
            commits.append(not same(expected, expected := owned(table)))
            return result

        return run

    expected, kernels = owned(table), table._state.kernels
    monkeypatch.setattr(rl.Table, "_commit", watched(rl.Table._commit))
    for twin in TWINS:
        monkeypatch.setattr(kernels, twin, watched(getattr(kernels, twin)))
    for name in sorted(calls, key=lambda name: name == "clear"):
        call, *arguments = calls[name]
        call(buffer, *arguments)
        assert_same(owned(table), expected, name)
    assert sum(commits) >= 6


def test_only_the_table_calls_a_kernel_that_writes():
    callers = {
        (path.relative_to(PACKAGE).as_posix(), node.attr)
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in WRITERS
        if ast.unparse(node.value).endswith("kernels")
    }
    derived = {("state/state.py", "mark_held")}  # a set of slots that is built on first use
    assert callers - derived == {("table.py", name) for name in WRITERS}


class Meddler:
    """A block of any kind that calls its buffer once."""

    before = after = 0

    def __init__(self):
        self.call = None

    def meddle(self):
        call, self.call = self.call, None
        return call and call()

    def __call__(self, window):
        return self.meddle() or {}

    def on_change(self, slots, table):
        self.meddle()


INNER = {
    "add": lambda b: b.add({"x": 9}),
    "sample": lambda b: b.sample(1),
    "update_items": lambda b: b.update_items([0], {"x": [9]}),
    "remove": lambda b: b.remove([0]),
    "end_episode": lambda b: b.end_episode(),
    "clear": lambda b: b.clear(),
    "load": lambda b: b.load_state_dict(b.state_dict()),
}


@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("role", ["assigner", "eviction", "sampler", "reader", "on_change"])
def test_a_block_that_calls_its_busy_buffer_is_refused(role, inner):
    meddler = Meddler()
    blocks = {
        "assigner": {"priorities": {"p": lambda rows, _: meddler.meddle() or rows.random()}},
        "eviction": {"eviction": lambda r, table: meddler.meddle() or table.ring_slots(r.count)},
        "sampler": {"sampler": lambda n, table: meddler.meddle() or (table.random_slots(n), None)},
        "reader": {"readers": [lambda window: meddler(window)]},
        "on_change": {"readers": [meddler]},
    }[role]
    if role == "reader":
        blocks["readers"][0].before = blocks["readers"][0].after = 0
    buffer = rl.Buffer(9, seed=0, **blocks)
    buffer.extend({"x": torch.arange(3)})
    meddler.call = lambda: INNER[inner](buffer)
    with pytest.raises(ValueError, match="busy"):
        buffer.sample(2) if role in ("sampler", "reader") else buffer.add({"x": 3})
    assert buffer.contents().x.tolist() == [0, 1, 2] + [3] * (role == "on_change")
    buffer.add({"x": 4})
    assert len(buffer.sample(2)) == 2


@pytest.mark.parametrize("backend", cases.BACKENDS)
@pytest.mark.parametrize("held", [0, 1, 4])
def test_ids_that_a_load_has_undone_stay_stale(held, backend):
    buffer = rl.presets.prioritized(4, backend=backend)
    buffer.extend({"x": torch.zeros(held)})
    earlier = buffer.state_dict()
    undone = []
    for _ in range(2):
        undone += buffer.extend({"x": torch.ones(2)}).tolist()
        buffer.load_state_dict(earlier)
    buffer.extend({"x": torch.full((2,), 2.0)})
    before = copy.deepcopy(buffer.contents().fields)
    buffer.update_items(undone, {"x": torch.full((4,), 9.0), "surprise": torch.full((4,), 9.0)})
    assert_same(buffer.contents().fields, before)


def test_a_row_that_contains_itself_is_named():
    row = {"obs": {"x": 1}}
    row["obs"]["again"] = row["obs"]
    with pytest.raises(ValueError, match=r"'obs\.again.*contains itself"):
        rl.Buffer(4).add(row)
    buffer = rl.Buffer(4)
    with pytest.raises(ValueError, match=r"'obs\.again.*contains itself"), buffer.writer() as sent:
        sent.add(row)


@pytest.mark.parametrize(("size", "batches"), [(10**12, None), (1, 10**12), (10**6, 10**6)])
def test_a_batch_that_cannot_fit_is_refused_at_once(size, batches):
    buffer = rl.Buffer(4)
    buffer.add({"x": 1})
    for source in buffer, rl.Mix([buffer, copy.deepcopy(buffer)]):
        with pytest.raises(ValueError, match="lower batch_size"):
            source.sample(size, batches=batches)
