"""A user's block is as right as ours, and one that cannot be gets a clear error."""

import importlib
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import rlblocks as rl
from tests.behaviour.kit import assert_frequencies, columns, walk
from tests.behaviour.naive import World
from tests.behaviour.own_blocks import PreviousAction, Reads, Scattering, by_surprise, uniform
from tests.checkpoints.raw import assert_same


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    """Every built-in block, from a copy of its file that imports the rest by public names."""
    folder, blocks = tmp_path_factory.mktemp("user"), {}
    (folder / "my_blocks").mkdir()
    files = sorted(Path(rl.__file__).with_name("blocks").glob("[a-z]*.py"))
    for file in files:
        source = file.read_text().replace("from rlblocks.blocks.", "from my_blocks.")
        source = re.sub(r"from rlblocks\.(?!checks|extras)[\w.]+ ", "from rlblocks ", source)
        (folder / "my_blocks" / file.name).write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for file in files:
            blocks |= vars(importlib.import_module(f"my_blocks.{file.stem}"))
    yield type("Blocks", (), {name: blocks[name] for name in blocks if name[0].isupper()})
    for name in [name for name in sys.modules if name.startswith("my_blocks")]:
        del sys.modules[name]


COMPOSITIONS = {
    "rainbow": lambda b: {
        "priorities": {"p": b.SurprisePriority()},
        "eviction": b.FIFO(),
        "sampler": b.PrioritizedSampler("p"),
        "readers": [b.NStep(3, 0.5), b.FrameStack(2)],
    },
    "two memories": lambda b: {
        "priorities": {"p": b.RewardPriority()},
        "eviction": b.DropLowest("p", keep_newest=5),
        "sampler": b.DualSampler(5),
        "readers": [b.DiscountedReturn(0.5, 3)],
    },
    "tasks": lambda b: {
        "priorities": {"p": b.RandomPriority(), "age": b.AgePriority()},
        "eviction": b.TaskBalanced("p"),
        "sampler": b.MixedSampler([b.TaskSampler(), b.SamplerWithoutReplacement()]),
    },
    "coverage": lambda b: {
        "priorities": {"p": b.CoveragePriority()},
        "eviction": b.DropLowest("p"),
    },
    "episodes": lambda b: {"sampler": b.SliceSampler(2, by="episode", ends="pad_short")},
    "segments": lambda b: {
        "priorities": {"p": b.SurprisePriority()},
        "eviction": b.Reservoir(4),
        "sampler": b.PrioritizedSliceSampler("p", 2, ends="pad"),
    },
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_a_copy_of_our_blocks_gives_the_same_rows_in_the_same_memory(kit, copied, name):
    def play(blocks):
        buffer, seen = kit.buffer(24, max_streams=2, **COMPOSITIONS[name](blocks)), []
        world, streams = World(random.Random(2)), [0, 1] * 10
        for _ in range(3):
            buffer.extend(columns([world.step(s).fields for s in streams]), streams)
            batch = buffer.sample(9)
            buffer.update_items(batch.ids, dict.fromkeys(buffer.columns, batch.k % 5))
            seen.append([batch.fields, batch.ids, batch.weights, buffer.nbytes])
        return seen

    assert copied.FIFO is not rl.FIFO
    assert_same(play(copied), play(rl))


@pytest.mark.parametrize("join", [None, "read", "write"])
def test_a_reader_of_five_lines(kit, join):
    buffer = kit.buffer(30, readers=[PreviousAction()], join=join, max_streams=1)
    batch = buffer.get(buffer.extend(walk(20)))
    assert batch.previous_action.tolist() == [k + 99 if k % 10 else 0 for k in range(20)]
    assert f"on {join or 'read'}" in buffer.describe()


def test_a_prioritized_sampler_of_five_lines(kit):
    buffer = kit.buffer(9, priorities={"surprise": lambda r, t: r["k"] + 1}, sampler=by_surprise)
    buffer.extend(walk(6))
    batch = buffer.sample(3000)
    assert_frequencies(batch.k, np.arange(1, 7) ** 0.6)
    assert np.allclose(batch.weights, (batch.k + 1.0) ** (-0.6 * 0.4), rtol=1e-4)


def test_a_users_sampler_stores_each_frame_once_on_read(kit):
    frames = np.arange(41, dtype=np.uint8)[:, None, None] * np.ones((84, 84), np.uint8)
    steps = walk(40, episode=40) | {"obs": frames[:-1], "next_obs": frames[1:]}
    on_read, on_write = (
        kit.buffer(400, sampler=uniform, readers=[rl.FrameStack(4)], join=join, max_streams=1)
        for join in (None, "write")
    )
    for buffer in on_read, on_write:
        buffer.extend(steps)
    stacks = 1 if kit.on_cpu else 2  # a row's `obs` is the last one's `next_obs`
    assert on_read.nbytes / 400 < 7300 and on_write.nbytes / 400 > stacks * 4 * 84 * 84
    assert 'join="read"' in on_write.describe()


def test_a_subclass_of_fifo_that_scatters_rows_gives_no_false_transition(kit):
    buffer = kit.buffer(40, eviction=Scattering(), readers=[rl.NStep(3, 1.0)], max_streams=1)
    for start in range(0, 200, 20):
        buffer.extend(walk(start + 20, start, episode=1000))
    batch = buffer.sample(300)
    assert batch.next_obs.equal(batch.obs + 3) and batch.reward.equal(3.0 * batch.obs + 3)


class FromHeld(rl.UniformSampler):
    def __call__(self, batch_size, table):
        return table.held.long().cumsum(0).argmax().expand(batch_size), None


@pytest.mark.parametrize("sampler", [FromHeld(), lambda n, t: (t.arrivals[2].expand(n), None)])
def test_a_slot_that_is_not_drawable_is_refused(kit, sampler):
    """The newest step, whose window is open, and one before a removed step."""
    buffer = kit.buffer(30, readers=[rl.NStep(3, 0.5), rl.FrameStack(1)], max_streams=1)
    buffer.remove(buffer.extend(walk(15))[3:4])
    with kit.reports(buffer, "drawable", "drawable"):
        batch = buffer.sample(4, sampler=sampler)
        assert batch.weights.eq(0).all() and batch.ids.eq(-1).all()


def test_a_wrapped_slice_sampler_gives_slices_or_says_how_to(kit):
    def wrapped(batch_size, table):
        return rl.SliceSampler(3)(batch_size, table)

    buffer = kit.buffer(30, sampler=wrapped)
    buffer.extend(walk(20))
    with pytest.raises(ValueError, match=r"readers=\[Slice\(length=3"):
        buffer.sample(4)
    buffer = kit.buffer(30, sampler=wrapped, readers=[rl.Slice(3)], max_streams=1)
    buffer.extend(walk(20))
    assert buffer.sample(4).k.shape == (4, 3)


BAD_READERS = [
    (lambda w: {"x": w["k"].T}, "shape"),
    (lambda w: {"x": w["k"].sum()}, "shape"),
    (lambda w: {"x": w["k"][0]}, "shape"),
    (lambda w: {"x": 3}, "tensors"),
    (lambda w: w["k"], "mapping"),
    (lambda w: {"x": w["cost"]}, "'cost'"),
    (lambda w: {"x": w.at("k", 2)}, "2 steps away"),
    (lambda w: {"x": w.discounted_sum("reward", 0.5, 3)}, "2 steps away"),
    (lambda w: {"x": w.stack("obs", 3)}, "2 steps away"),
    (lambda w: {"p": w.at("k")}, "hide"),
]


@pytest.mark.parametrize("join", ["read", "write"])
@pytest.mark.parametrize(("function", "message"), BAD_READERS)
def test_a_bad_reader_is_refused_before_any_row_is_taken(kit, function, message, join):
    buffer = kit.buffer(9, priorities={"p": rl.AgePriority()}, readers=[Reads(function)], join=join)
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.extend(walk(5))
    assert not len(buffer) and not buffer.table.fields


def sampling(**options):
    return lambda buffer: buffer.sample(4, **options)


ON_READ, ON_WRITE = ({"readers": [rl.NStep(3, 0.5)], "join": join} for join in ("read", "write"))
BAD_CALLS = [
    (ON_READ, sampling(readers=[rl.NStep(4, 0.5)]), "reach further"),
    (ON_READ, sampling(readers=[rl.FrameStack(2)]), "reach further"),
    (ON_READ, sampling(sampler=rl.SliceSampler(2)), "reach further"),
    (ON_READ, sampling(readers=[Reads(lambda w: {"x": w["k"][0]}, 0)]), "shape"),
    (ON_READ, sampling(readers=rl.NStep(2, 0.5)), "must list"),
    (ON_READ, sampling(sampler=rl.UniformSampler), "UniformSampler"),
    (ON_READ, sampling(sampler=rl.PrioritizedSampler("q")), "'q'"),
    (ON_READ, sampling(batches=0), "batches"),
    (ON_WRITE, sampling(readers=[rl.NStep(2, 0.5)]), 'join="read"'),
    (ON_WRITE, sampling(sampler=rl.SliceSampler(2)), 'join="read"'),
    (ON_WRITE, lambda buffer: buffer.episodes(), 'join="read"'),
    ({}, sampling(sampler=rl.SliceSampler(2)), "build the buffer"),
    ({}, lambda buffer: buffer.episodes(), 'join="read"'),
    ({}, lambda buffer: buffer.update_items([0], {"p": [1.0]}, reduce="mean"), "reduce"),
    ({}, lambda buffer: buffer.remove([0.5]), "ids"),
    ({}, lambda buffer: buffer.table.weighted("p", alpha=-1), "alpha"),
    ({}, lambda buffer: buffer.table.groups("reward"), "integer"),
    ({}, lambda buffer: buffer.table.ranked("k"), "column"),
]


@pytest.mark.parametrize(("options", "call", "message"), BAD_CALLS)
def test_a_refused_call_changes_nothing(kit, options, call, message):
    buffer = kit.buffer(30, priorities={"p": rl.AgePriority()}, max_streams=1, **options)
    buffer.extend(walk(15))
    before = buffer.state_dict()
    with pytest.raises((ValueError, TypeError), match=message):
        call(buffer)
    if kit.on_cpu:  # a device does not take its random numbers back
        assert_same(buffer.state_dict(), before)
    assert buffer.sample(4).weights.eq(1).all() and len(buffer) == 15 - 2 * (options is ON_WRITE)


@pytest.mark.parametrize("method", ["get", "remove"])
def test_an_id_that_no_row_had_is_refused_on_the_cpu(method):
    buffer = rl.Buffer(9)
    ids = buffer.extend(walk(5))
    for bad in -2, 10**9:
        with pytest.raises(ValueError, match="ever had"):
            getattr(buffer, method)([int(ids[0]), bad])
    assert len(buffer) == 5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: {"join": "later"}, "join"),
        (lambda: {"readers": [rl.NStep(2, 0.5), rl.NStep(3, 0.5)]}, "same field"),
        (lambda: {"readers": [rl.Slice(2)], "sampler": rl.SliceSampler(3)}, "same field"),
        (lambda: {"readers": [lambda window: {}]}, "before and after"),
        (lambda: {"readers": [Reads(dict, before=-1)]}, "before"),
        (lambda: {"readers": [rl.Slice(40)], "join": "read"}, "capacity"),
        (lambda: {"readers": [rl.Slice(2, ends="wrap")]}, "cross"),
        (lambda: {"sampler": rl.SliceSampler(3), "eviction": rl.Reservoir()}, 'join="write"'),
        (lambda: {"sampler": rl.MixedSampler([uniform], [1, 2])}, "shares"),
        (lambda: {"sampler": rl.MixedSampler([rl.SliceSampler(n) for n in (2, 3)])}, "same slices"),
    ],
)
def test_a_composition_that_cannot_be_right_is_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rl.Buffer(30, **build())


def test_an_eviction_that_parts_neighbours_names_the_other_join():
    buffer = rl.Buffer(10, eviction=rl.Reservoir(), readers=[rl.NStep(5, 0.5)], join="read", seed=0)
    buffer.extend(walk(2000, episode=5000))
    with pytest.raises(ValueError, match='join="write"'):
        buffer.sample(1)
    assert "0 drawable" in buffer.describe()


def test_any_eviction_rule_keeps_slices_joined_on_write(kit):
    def total_reward(rows, table):
        assert rows["reward"].shape == (rows.count, 3)
        return rows["reward"].sum(1)

    blocks = {"priorities": {"total": total_reward}, "eviction": rl.DropLowest("total")}
    buffer = kit.buffer(2, readers=[rl.Slice(3, stride=3)], max_streams=1, **blocks)
    buffer.extend(walk(20) | {"reward": np.arange(20.0) * 7 % 11})
    assert buffer.held() == [[3, 4, 5], [13, 14, 15]] and buffer.sample(5).ids.shape == (5,)


def test_a_slice_that_crosses_a_termination_has_no_discount(kit):
    class Across:
        before, after, slice_ends = 0, 2, "cross"

        def __call__(self, window):
            return {"x": window.at("x"), "discount": window.discount(0.5, 3)}

    buffer, x = kit.buffer(20, readers=[Across()], join="read"), np.arange(12)
    buffer.extend({"x": x, "terminated": x == 5, "truncated": x < 0})
    batch = buffer.sample(99)
    found = dict(zip(batch["x"].tolist(), batch["discount"].tolist(), strict=True))
    assert found == {start: 0.125 * (start not in (3, 4, 5)) for start in range(10)}
