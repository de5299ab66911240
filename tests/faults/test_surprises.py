"""Calls that could lose rows, or be wrong in silence."""

import multiprocessing
import os
import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import rlblocks as rl
from rlblocks import presets
from tests.checkpoints.raw import assert_same
from tests.checkpoints.runs import both_backends
from tests.faults import cases
from tests.faults.cases import steps

both_joins = pytest.mark.parametrize("join", ["read", "write"])


def episode(count, **fields):
    time = torch.arange(count)
    flags = {"terminated": time == count - 1, "truncated": time < 0}
    return {"obs": time, "next_obs": time + 1, "reward": time * 0.0} | flags | fields


@both_joins
@pytest.mark.parametrize("from_last", [None, ["next_state"]])
def test_next_fields_are_the_last_steps_unless_told_otherwise(join, from_last):
    buffer = rl.Buffer(9, readers=[rl.NStep(3, 0.5, from_last=from_last)], join=join)
    later = torch.arange(1, 7)
    buffer.extend(episode(6, next_mask=later, next_state={"deep": (later,)}, nextdoor=later))
    batch = buffer.sample(50)
    last = (batch.obs + 3).clamp(max=6)
    assert torch.equal(batch.next_obs, last)
    assert torch.equal(batch.next_state["deep"][0], last)
    assert torch.equal(batch.next_mask, batch.obs + 1 if from_last else last)
    assert torch.equal(batch.nextdoor, batch.obs + 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: presets.fifo(9, gamma=0.5),
        lambda: presets.fifo(9, gamma=0.5, n_step=3),
        lambda: presets.reservoir(9, gamma=0.5, n_step=3),
        lambda: presets.slices(9, 2, gamma=0.5),
    ],
)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (3,)])
def test_the_discount_has_the_rewards_shape(make, shape):
    buffer = make()
    buffer.extend(episode(6, reward=torch.ones(6, *shape)))
    batch = buffer.sample(40)
    assert batch.discount.shape == batch.reward.shape
    discounts = 0.5 ** (batch.next_obs - batch.obs) * ~batch.terminated
    assert batch.discount.reshape(*discounts.shape, -1).eq(discounts[..., None]).all()


@pytest.mark.parametrize("other", ["epoch", "resumed epoch", "sample", "clear"])
def test_two_passes_at_once_are_refused(other):
    buffer = rl.Buffer(10, sampler=rl.SamplerWithoutReplacement())
    buffer.extend({"x": torch.arange(10)})
    others = {
        "epoch": buffer.epoch(5),
        "resumed epoch": buffer.epoch(5, resume=True),
        "sample": iter(lambda: buffer.sample(5), None),
        "clear": iter(lambda: buffer.clear() or buffer.extend({"x": torch.arange(10)}), None),
    }
    with pytest.raises(ValueError, match="one epoch at a time"):
        list(zip(buffer.epoch(5), others[other], strict=False))
    assert sorted(x for batch in buffer.epoch(4) for x in batch.x.tolist()) == list(range(10))


CHANGES = {
    "add": lambda b: b.add(tree_map(lambda each: each[0], steps(60, 1)[0])),
    "extend": lambda b: b.extend(*steps(60, 9)),
    "end_episode": lambda b: b.end_episode(),
    "update_items": lambda b: b.update_items(b.contents().ids[:1], {"reward": [99.0]}),
    "clear": lambda b: b.clear(),
    "load": lambda b: b.load_state_dict(b.state_dict()),
}


def in_a_fork(function):
    """The error or the warnings of `function` in a forked process."""

    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                function()
                theirs.send(f"warned {[str(each.message) for each in caught]}")
            except Exception as error:
                theirs.send(repr(error))

    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    try:
        assert ours.poll(60)
        return ours.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_forked_child_never_changes_its_parents_rows(change, mapped, tmp_path):
    buffer = cases.started(("prioritized", "read"), directory=tmp_path if mapped else None)
    before = buffer.state_dict()
    said = in_a_fork(lambda: CHANGES[change](buffer))
    assert_same(buffer.state_dict(), before)
    if mapped or change != "update_items":  # a learner in a child may keep priorities of its own
        assert said.startswith("ValueError")
        assert "buffer.writer(" in said


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        *[(name, f"buffer.sampler.{name}") for name in ("alpha", "beta", "eps")],
        *[(name, "readers=") for name in ("gamma", "n_step", "frame_stack")],
        *[(name, f"{name}=") for name in ("seed", "join", "compress", "directory", "max_streams")],
        *[(name, "sampler") for name in ("stratified", "share", "length", "replace", "refresh")],
    ],
)
def test_a_setting_on_the_buffer_names_the_call_that_works(name, advice):
    with pytest.raises(AttributeError, match=f"buffer.{name} has no effect.*{advice}"):
        setattr(presets.prioritized(9, gamma=0.5), name, 1)


@both_backends
@pytest.mark.parametrize("convert", [lambda t: t, torch.Tensor.numpy, lambda t: t.bfloat16()])
@pytest.mark.parametrize("preset", [presets.prioritized, presets.surprise, presets.reservoir])
@pytest.mark.parametrize("width", [2, 300])
def test_views_of_the_table_are_read_as_if_copied_first(preset, width, convert, backend):
    def result(copied):
        buffer, values = preset(6, seed=0, backend=backend), torch.arange(8.0)[:, None]
        obs = convert(values.expand(8, width).clone())
        buffer.extend({"obs": obs, "next_obs": obs + 10})
        table = buffer.table

        def view(values):
            values = values.clone() if copied else values
            return values.numpy() if convert is torch.Tensor.numpy else values

        buffer.extend({"obs": view(table["next_obs"]), "next_obs": view(table["obs"])})
        buffer.add({"obs": view(table["next_obs"][2]), "next_obs": view(table["obs"][2])})
        swapped = {"obs": view(table["next_obs"]), "next_obs": view(table["obs"])}
        buffer.update_items(table.ids.flip(0), swapped)
        for name in buffer.columns:
            buffer.update_items(view(table.ids), {name: torch.arange(6.0)})
            buffer.update_items(table.ids.flip(0), {name: view(table[name])})
        buffer.remove(view(table.ids[:2]))
        return buffer.state_dict()

    assert_same(result(False), result(True))


def test_a_refresh_reads_only_what_its_assigner_reads(monkeypatch):
    buffer = rl.Buffer(9, priorities={"age": rl.AgePriority(3), "size": rl.RewardPriority()})
    buffer.extend({"obs": np.zeros((9, 84, 84), np.uint8), "reward": np.arange(9.0)})
    steps, read = buffer.table._state.steps, []
    monkeypatch.setattr(steps, "read", lambda *a, f=steps.read: read.extend(a[2]) or f(*a))
    buffer.refresh("age")
    buffer.refresh("size")
    assert read == ["reward"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: presets.reservoir(99, frame_stack=4, gamma=0.5, n_step=3),
        lambda: presets.reservoir_slices(99, 8),
        lambda: presets.fifo(99, frame_stack=4),
    ],
)
def test_a_checkpoint_holds_only_the_steps_that_wait(make, tmp_path):
    buffer, frame = make(), np.zeros((84, 84), np.uint8)
    row = {"obs": frame, "next_obs": frame, "reward": 1, "terminated": False, "truncated": False}
    buffer.add(row, stream=4000)
    buffer.save(tmp_path / "buffer.ckpt")
    assert (tmp_path / "buffer.ckpt").stat().st_size < 3 * 8 * 4001 + 4 * frame.nbytes


@pytest.mark.parametrize("huge", [10**12, 2**63])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: presets.fifo(n),
        lambda n: presets.task_balanced(9, max_tasks=n),
        lambda n: presets.task_balanced(9, max_tasks=n, by="task"),
        lambda n: presets.fifo(9, gamma=0.5, n_step=n),
        lambda n: presets.reservoir(9, gamma=0.5, n_step=n),
        lambda n: presets.fifo(9, frame_stack=n),
        lambda n: presets.reservoir(9, frame_stack=n),
        lambda n: presets.slices(9, n),
        lambda n: presets.slices(9, 2, burn_in=n),
        lambda n: presets.reservoir(9, readers=[rl.DiscountedReturn(1, n)]),
        lambda n: presets.fifo(9, fields={"task": ((n,), torch.int64)}),
        lambda n: presets.fifo(9, max_streams=n).add({"x": 1}, n - 1),
        lambda n: rl.Buffer(9, sampler=rl.DualSampler(n)),
    ],
)
def test_a_huge_setting_is_refused_clearly(make, huge):
    with pytest.raises(ValueError, match=r"\w+ \w+ \w+") as caught:
        make(huge).extend(*steps(0, 6))
    assert "array" not in str(caught.value).lower()  # as numpy's own words would have


@pytest.mark.parametrize("join", ["plain", "read", "write"])
@pytest.mark.parametrize("maker", ["fifo", "prioritized", "reservoir_slices", "dual_memory"])
def test_declared_fields_count_before_the_first_row(maker, join):
    if (maker, join) in cases.REFUSED:
        return
    frame = np.zeros((20, 20), np.uint8)
    row = {"obs": frame, "next_obs": frame, "reward": 1.0, "terminated": False, "truncated": False}
    kinds = {name: (np.shape(value), np.asarray(value).dtype) for name, value in row.items()}
    buffer = cases.build((maker, join), 5000, fields=kinds)
    before = buffer.nbytes
    buffer.add(row)
    assert before == pytest.approx(buffer.nbytes, rel=0.02)


@pytest.mark.parametrize("backend", cases.SWEPT_BACKENDS)
@pytest.mark.parametrize("by", ["row", "task"])
@pytest.mark.parametrize("order", ["rising", "falling", "shuffled", "repeating"])
@pytest.mark.parametrize("capacity", [10, 64])
def test_many_tasks_at_once_give_the_rows_of_single_adds(capacity, order, by, backend):
    random = np.random.default_rng(0)
    tasks = {
        "rising": np.arange(100),
        "falling": np.arange(100)[::-1],
        "shuffled": random.permutation(100),
        "repeating": random.integers(100, size=200),
    }[order]
    singly, at_once = (
        presets.task_balanced(capacity, by=by, seed=0, backend=backend) for _ in "ab"
    )
    for number, task in enumerate(tasks):
        singly.add({"task": task, "number": number})
    at_once.extend({"task": tasks, "number": np.arange(len(tasks))})
    assert at_once.contents().number.tolist() == singly.contents().number.tolist()
    assert len(at_once.sample(5)) == 5


def test_a_reservoir_fills_new_room_at_the_old_rate():
    saved, larger = presets.reservoir(500, seed=0), presets.reservoir(1000, seed=0)
    saved.extend({"k": np.arange(10_000)})
    larger.load_state_dict(saved.state_dict())
    larger.extend({"k": np.arange(10_000, 20_000)})
    assert larger.contents().k.lt(10_000).float().mean() == pytest.approx(0.5, abs=0.05)


def test_a_slices_priority_goes_to_its_first_step():
    buffer, time = presets.prioritized_slices(100, 10, alpha=1, seed=0), torch.arange(100)
    buffer.extend({"time": time, "terminated": time == 99, "truncated": time < 0})
    for _ in range(30):
        batch = buffer.sample(1000)
        errors = torch.where(batch.time == 50, 100, 0.1)
        buffer.update_items(batch.ids[:, 0], {"surprise": rl.blend_errors(errors)})
    share = (buffer.sample(20_000).time == 50).any(1).float().mean()
    holding, others = 10 * (0.9 * 100 + 0.1 * 10.09), 81 * 0.1
    assert share == pytest.approx(holding / (holding + others), abs=0.003)


@pytest.mark.parametrize("call", ["add", "load"])
def test_a_stream_that_cannot_fit_leaves_the_others_usable(call, monkeypatch):
    frame = np.zeros((200, 200), np.uint8)
    row = {"obs": frame, "next_obs": frame, "reward": 1, "terminated": False, "truncated": False}
    buffer, twin, wide = (presets.reservoir(9, gamma=0.5, n_step=3, seed=0) for _ in range(3))
    for each, stream in (buffer, 1), (twin, 1), (wide, 4000):
        each.add(row, stream)
    calls = {
        "add": lambda: buffer.add(row, 4000),
        "load": lambda: buffer.load_state_dict(wide.state_dict()),
    }
    monkeypatch.setattr("rlblocks.storage.free_memory.free_host_memory", lambda: 10**8)
    with pytest.raises(MemoryError, match="4001 streams"):
        calls[call]()
    for each in buffer, twin:
        for stream in 1, 1, 2:
            each.add(row, stream)
    assert_same(buffer.state_dict(), twin.state_dict())


def test_a_part_of_an_episode_is_joined_with_no_other_steps():
    source, target = (presets.fifo(9, gamma=0.5, n_step=3) for _ in range(2))
    source.extend(episode(6))
    (whole,) = source.episodes()
    target.extend(whole[3:5])
    target.extend(whole[:2])
    assert target.get(target.contents().ids).next_obs.tolist() == [5, 5, 2, 2]
