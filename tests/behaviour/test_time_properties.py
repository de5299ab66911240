"""Every eviction with every reader, on random streams, against the raw history."""

import re

import numpy as np
import pytest

from rlblocks import SamplerWithoutReplacement
from tests.behaviour.history import History

GAMMA = 0.5
READERS = [(1, None), (3, None), (1, 3), (2, 2), (4, 1)]
PRESETS = [
    "fifo",
    "prioritized",
    "reservoir",
    "surprise",
    "reward",
    "coverage",
    "dual_memory",
    "task_balanced",
]


def assert_transitions(history, batch, n, stack):
    expected = [history.transition(k, n, GAMMA, stack) for k in batch.k.tolist()]
    assert None not in expected, "a step was drawn while its horizon was open"
    for name in expected[0]:
        assert np.array_equal(batch[name].numpy(), np.array([row[name] for row in expected])), name


def drawable_count(buffer):
    return int(re.search(r"(\d+) drawable", buffer.describe())[1])


@pytest.mark.parametrize(("n", "stack"), READERS)
@pytest.mark.parametrize("name", PRESETS)
def test_transitions_are_right_under_every_eviction(kit, name, n, stack):
    seed = PRESETS.index(name) * 10 + n
    history = History(seed, streams=1 + seed % 4)
    capacity = history.rng.choice([4, 13, 40])
    options = {"gamma": GAMMA, "n_step": n, "frame_stack": stack, "max_streams": 4}
    # Coverage may score a call's rows against those held before it, so splits differ.
    buffers = [kit.preset(name, capacity, **options) for _ in range(1 + kit.on_cpu)]
    buffers = buffers[:1] if name == "coverage" else buffers
    for _ in range(8 if kit.on_cpu else 5):
        history.feed(*buffers)
        assert buffers[0].held() == buffers[-1].held()
        assert len(buffers[0]) == len(buffers[0].held()) <= capacity
        if buffers[0].can_sample(1):
            assert_transitions(history, buffers[0].sample(50), n, stack)
    buffers[0].check()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("n", "stack"), READERS[1:])
def test_fifo_draws_exactly_the_steps_whose_windows_it_holds(kit, n, stack, seed):
    history, capacity = History(seed, streams=1 + seed), [7, 11, 30, 45][seed]
    buffer = kit.preset("fifo", capacity, gamma=GAMMA, n_step=n, frame_stack=stack, max_streams=4)
    shares_frames = (stack or 1) > 1
    for _ in range(12 if kit.on_cpu else 5):
        history.feed(buffer)
        slots = []  # an episode's first frame takes one
        for episode, position in history.places:
            slots += [(episode[0]["k"], -1)] * (shares_frames and position == 0)
            slots.append((episode[0]["k"], position))
        held, expected = set(slots[-capacity:]), set()
        for k, (episode, position) in enumerate(history.places):
            earliest = max(position - stack, -1) if shares_frames else position
            if (episode[0]["k"], earliest) in held and history.transition(k, n, GAMMA, stack):
                expected.add(k)
        assert drawable_count(buffer) == len(expected)
        if expected:
            batch = buffer.sample(900)
            assert set(batch.k.tolist()) == expected
            assert_transitions(history, batch, n, stack)


@pytest.mark.parametrize(("n", "stack"), READERS[1:])
def test_a_stage_loses_no_step(kit, n, stack):
    history = History(n, streams=3)
    options = {"gamma": GAMMA, "n_step": n, "frame_stack": stack, "max_streams": 4}
    buffer = kit.preset("fifo", 1000, sampler=SamplerWithoutReplacement(), join="write", **options)
    for _ in range(10):
        history.feed(buffer)
        closed = [k for k in range(len(history.steps)) if history.transition(k, n, GAMMA, stack)]
        assert sorted(buffer.held()) == closed
    assert_transitions(history, buffer.sample(len(closed)), n, stack)


def assert_slices(history, batch, length, pad, burn_in):
    assert batch.ids.shape == batch.k.shape == (len(batch), burn_in + length)
    assert ("mask" in batch) == bool(pad or burn_in)
    masks = batch.fields.get("mask", batch.k >= 0)
    rows = zip(batch.k.tolist(), masks.tolist(), batch.ids.tolist(), batch.obs.numpy(), strict=True)
    for ks, mask, ids, obs in rows:
        steps = history.slice(ks[burn_in], length, pad)
        assert ks[burn_in:] == steps + [0] * (length - len(steps))
        assert mask[burn_in:] == [i < len(steps) for i in range(length)]
        assert [id != -1 for id in ids] == [False] * burn_in + mask[burn_in:]
        episode, position = history.places[steps[0]]
        lead = sum(mask[:burn_in])
        assert lead <= position and mask[burn_in - lead : burn_in] == [True] * lead
        real = episode[position - lead : position + len(steps)]
        assert np.array_equal(obs[mask], [step["obs"] for step in real])
        assert not obs[np.logical_not(mask)].any()


@pytest.mark.parametrize(("length", "pad", "burn_in"), [(1, False, 0), (4, False, 0), (3, True, 2)])
@pytest.mark.parametrize("capacity", [9, 37, 3000])
@pytest.mark.parametrize("kind", ["start", "episode", "prioritized", "reservoir"])
def test_slices_are_consecutive_and_every_start_is_reached(
    kit, kind, capacity, length, pad, burn_in
):
    history = History(capacity + length, streams=1 + (capacity + length) % 3)
    name, options = (f"{kind}_slices", {}) if kind[0] in "pr" else ("slices", {"by": kind})
    options |= {"ends": "pad_short" if pad else "avoid", "burn_in": burn_in, "max_streams": 4}
    buffers = [kit.preset(name, capacity, length, **options) for _ in range(1 + kit.on_cpu)]
    for _ in range(3 if kit.on_cpu else 2):
        history.feed(*buffers, calls=3)
        buffer, count = buffers[0], len(history.steps)
        assert buffer.held() == buffers[-1].held()
        if kind == "reservoir":
            history.cut(buffers)  # so that no segment is still waiting
        starts = {
            k for k in range(max(count - capacity, 0), count) if history.slice(k, length, pad)
        }
        if kind != "reservoir" or capacity == 3000:
            assert drawable_count(buffer) == len(starts)
        if buffer.can_sample(1):
            assert_slices(history, buffer.sample(40), length, pad, burn_in)
            if kind != "reservoir" or capacity == 3000:
                assert set(buffer.sample(12_000).k[:, burn_in].tolist()) == starts
