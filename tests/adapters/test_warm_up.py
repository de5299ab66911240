import numpy as np
import pytest
import torch

from rlblocks import TimeFields, presets
from rlblocks.adapters.warm_up import WarmUp

STREAMS, NONE = np.arange(2), np.arange(0)
either_join = pytest.mark.parametrize("preset", [presets.prioritized, presets.reservoir])


def step(t):
    obs, no = np.array([t, 100 + t]), np.zeros(2, bool)
    return {
        "obs": obs,
        "next_obs": obs + 1,
        "reward": np.ones(2),
        "terminated": no,
        "truncated": no,
    }


def drawn(source):
    batch = source.sample(500)
    return torch.column_stack([batch.obs, batch.next_obs, batch.reward]).unique(dim=0).tolist()


@either_join
def test_early_batches_have_a_short_horizon_and_leave_the_buffer_as_it_would_be(preset):
    buffer, untouched = (preset(50, n_step=3, gamma=0.5, frame_stack=2, seed=0) for _ in "ab")
    warm_up, seen = WarmUp(buffer), []
    for t in range(6):
        rows = step(t)
        warm_up.write(rows, STREAMS, NONE)
        untouched.extend(rows, STREAMS)
        rows["obs"][:] = -1  # An environment may use its arrays again.
        seen.append(drawn(warm_up)[:2])
        assert (warm_up.sample(9).ids == -1).all() == (t < 2)
    assert seen[0] == [[0, 0, 0, 1, 1], [100, 100, 100, 101, 1]]
    assert seen[1] == [[0, 0, 1, 2, 1.5], [0, 1, 1, 2, 1]]
    assert drawn(warm_up) == drawn(untouched)
    assert warm_up.writes is None


@either_join
def test_a_cleared_buffer_warms_up_again(preset):
    warm_up = WarmUp(preset(50, n_step=2, gamma=0.5))
    for t in range(4):
        warm_up.write(step(t), STREAMS, NONE)
    warm_up.clear()
    assert not warm_up.can_sample()
    warm_up.write(step(7), STREAMS, NONE)
    assert drawn(warm_up) == [[7, 8, 1], [107, 108, 1]]


@pytest.mark.filterwarnings("error")
def test_early_batches_join_steps_that_differ_on_purpose():
    noisy = TimeFields(continuous=False)
    warm_up = WarmUp(presets.fifo(50, n_step=3, gamma=0.5, time_fields=noisy))
    for t in 0, 5:
        warm_up.write(step(t), STREAMS, NONE)
    assert drawn(warm_up)[:2] == [[0, 6, 1.5], [5, 6, 1]]


def test_a_ring_too_small_for_its_windows_gets_the_buffers_own_error():
    warm_up = WarmUp(presets.fifo(7, n_step=5, gamma=0.5))
    for t in range(6):
        warm_up.write(step(t), STREAMS, NONE)
    with pytest.raises(ValueError, match="capacity"):
        warm_up.sample(4)


def test_slices_are_never_replaced_by_transitions():
    warm_up = WarmUp(presets.slices(50, 3))
    warm_up.write(step(0), STREAMS, NONE)
    with pytest.raises(ValueError, match="slice"):
        warm_up.sample(4)
