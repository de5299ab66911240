import numpy as np
import pytest

from rlblocks import TimeFields, presets
from tests.behaviour.kit import assert_frequencies

BOTH_LAYOUTS = pytest.mark.parametrize("name", ["fifo", "reservoir"])


def episode(length, start=0, reward=1.0, end="terminated"):
    k = np.arange(start, start + length)
    last = k == k[-1]
    return {
        "k": k,
        "obs": k.astype(np.float32),
        "next_obs": k.astype(np.float32) + 1,
        "reward": np.full(length, reward),
        "terminated": last & (end == "terminated"),
        "truncated": last & (end == "truncated"),
    }


def by_step(buffer, field):
    batch = buffer.sample(300)
    return dict(sorted(zip(batch.k.tolist(), batch[field].tolist(), strict=True)))


@BOTH_LAYOUTS
@pytest.mark.parametrize("end", ["truncated", "terminated"])
def test_a_return_stops_at_its_episodes_end(kit, name, end):
    buffer = kit.preset(name, 20, gamma=0.5, n_step=3)
    buffer.extend(episode(2, end=end))
    buffer.extend(episode(4, start=50, reward=100))
    assert by_step(buffer, "reward")[0] == 1.5 and by_step(buffer, "next_obs")[0] == 2
    assert by_step(buffer, "discount")[0] == (0.25 if end == "truncated" else 0)


@BOTH_LAYOUTS
def test_targets_in_closed_form(kit, name):
    buffer = kit.preset(name, 20, gamma=0.9, n_step=3)
    buffer.extend(episode(5))
    rewards, discounts = (np.array([*by_step(buffer, f).values()]) for f in ("reward", "discount"))
    assert np.allclose(rewards + discounts * 100, [75.61, 75.61, 2.71, 1.9, 1])


@BOTH_LAYOUTS
def test_streams_are_never_summed_together(kit, name):
    buffer = kit.preset(name, 20, gamma=1, n_step=2, max_streams=2)
    for t in range(4):
        frames = {"obs": np.float32([t, t]), "next_obs": np.float32([t + 1, t + 1])}
        buffer.extend(episode(2, end=None) | frames | {"reward": [1.0, 100.0]}, [0, 1])
    assert by_step(buffer, "reward") == {0: 2, 1: 200}


@BOTH_LAYOUTS
def test_stacks_keep_the_final_frame_and_never_cross_a_reset(kit, name):
    buffer = kit.preset(name, 20, frame_stack=2)
    buffer.extend(episode(1, start=10, end="truncated"))
    buffer.extend(episode(2, end=None))
    assert by_step(buffer, "obs") == {0: [0, 0], 1: [0, 1], 10: [10, 10]}
    assert by_step(buffer, "next_obs") == {0: [0, 1], 1: [1, 2], 10: [10, 11]}


@BOTH_LAYOUTS
def test_nested_frames_vector_rewards_and_other_names(kit, name):
    names = TimeFields(obs="s", next_obs="s2", reward="r", terminated="done", truncated=None)
    buffer = kit.preset(name, 9, gamma=0.5, n_step=2, frame_stack=2, time_fields=names)
    k = np.arange(3)
    rows = {"k": k, "s": {"a": k}, "s2": {"a": k + 1}, "r": np.array([[1, 10]] * 3)}
    buffer.extend(rows | {"done": (k == 2)[:, None].astype(np.float32)})
    batch = buffer.sample(50)
    first = batch.k.tolist().index(0)
    assert batch.s2["a"][first].tolist() == [1, 2] and batch.r[first].tolist() == [1.5, 15]
    assert batch.discount.shape == (50, 2) and batch.done.shape == (50, 1)


def test_a_frame_that_does_not_follow_is_not_replaced(kit):
    buffer = kit.preset("fifo", 20, frame_stack=2)
    buffer.extend(episode(2, end=None))
    with pytest.warns(UserWarning, match="call end_episode"):
        buffer.extend(episode(1, start=7))
        buffer.check()
    assert by_step(buffer, "obs")[7] == [7, 7]


def test_frames_are_stored_once(kit):
    buffer = kit.preset("fifo", 2000, frame_stack=4)
    frames = np.broadcast_to(np.arange(101, dtype=np.uint8)[:, None, None], (101, 84, 84))
    for _ in range(21):
        buffer.extend(episode(100) | {"obs": frames[:-1], "next_obs": frames[1:]})
    assert buffer.nbytes / len(buffer) < 1.1 * 84 * 84
    assert buffer.sample(2).next_obs.shape == (2, 4, 84, 84)


def test_a_step_that_is_not_drawable_has_no_mass(kit):
    buffer = kit.preset("prioritized", 200, gamma=0.9, n_step=3)
    ids = buffer.extend(episode(200, end=None))
    buffer.update_items(ids[-1:], {"surprise": [1e9]})
    assert buffer.sample(100).k.max() < 198 and not buffer.can_sample(199)
    buffer.end_episode()
    assert buffer.sample(100).k.eq(199).sum() > 95


def test_a_carried_priority_waits_with_its_step(kit):
    buffer = kit.preset("surprise", 9, gamma=0.9, n_step=3)
    buffer.extend(episode(2, end=None) | {"surprise": [0.25, 0.5]})
    buffer.extend(episode(2, start=2))
    assert buffer.held("surprise") == [0.25, 0.5, 1, 1]


def test_end_episode_marks_the_newest_rows_of_a_plain_buffer(kit):
    buffer = kit.preset("fifo", 9, max_streams=3)
    buffer.end_episode()
    buffer.extend(episode(5), [0, 1, 0, 1, 2])
    buffer.end_episode([0, 2])
    assert buffer.held("truncated") == [False, False, True, False, False]


@BOTH_LAYOUTS
@pytest.mark.parametrize("streams", [[], 7])
def test_ending_no_open_episode_changes_nothing(kit, name, streams):
    buffer = kit.preset(name, 9, gamma=1, n_step=3, max_streams=8)
    buffer.extend(episode(2, end=None))
    buffer.end_episode(streams)
    buffer.extend(episode(1, start=2))
    assert by_step(buffer, "reward") == {0: 3, 1: 2, 2: 1}


def test_slices_cross_the_end_of_the_ring_and_reach_last_steps(kit):
    buffer = kit.preset("slices", 1000, 4)
    for start in (0, 999):
        buffer.extend(episode(999, start))
    batch = buffer.sample(20_000)
    assert batch.k.diff().eq(1).all() and batch.weights.shape == (20_000,)
    assert set(batch.k[:, 0].tolist()) == set(range(999, 1995)) and batch.terminated[:, -1].any()


@pytest.mark.parametrize("by", ["start", "episode"])
def test_starts_or_episodes_are_equally_likely(kit, by):
    buffer = kit.preset("slices", 1010, 4, by)
    buffer.extend(episode(10))
    buffer.extend(episode(1000, 10))
    short, long = (1, 1) if by == "start" else (1 / 7, 1 / 997)
    assert_frequencies(buffer.sample(50_000).k[:, 0], [short] * 7 + [0] * 3 + [long] * 997)


def test_a_slice_is_as_likely_as_its_first_step_says(kit):
    buffer = kit.preset("prioritized_slices", 20, 3, alpha=1, beta=1, eps=0, burn_in=1)
    buffer.extend(episode(6))
    batch = buffer.sample(8)
    buffer.update_items(batch.ids, {"surprise": batch.k[:, 1] + 1})
    assert buffer.held("surprise") == [1, 2, 3, 4, 1, 1]
    batch = buffer.sample(5000)
    assert_frequencies(batch.k[:, 1], [1, 2, 3, 4])
    assert np.allclose(batch.weights, 1 / (batch.k[:, 1] + 1))
    buffer.update_items(batch.ids, {"surprise": batch.k * 10})
    assert buffer.held("surprise") == [0, 10, 20, 30, 40, 50]


def test_reservoir_slices_come_from_all_over_history(kit):
    buffer, starts = kit.preset("reservoir_slices", 803, 4), []
    for _ in range(8):
        buffer.clear()
        buffer.extend(episode(5003))
        ks = buffer.sample(50).k
        assert ks.diff().eq(1).all() and len(buffer) == 800
        starts += buffer.held()[::8]
    assert_frequencies(np.array(starts) // 500, np.ones(10))


def test_no_valid_slice_yet(kit):
    buffer = kit.preset("slices", 20, 4, ends="avoid")
    buffer.extend(episode(3))
    assert len(buffer) == 3 and not buffer.can_sample(1)
    with kit.reports(buffer, "no valid slice yet.*pad_short", "nothing was drawable"):
        assert not buffer.sample(2).weights.any()


@BOTH_LAYOUTS
def test_a_stream_out_of_bounds(kit, name):
    buffer = kit.preset(name, 20, gamma=0.5, n_step=2, max_streams=2)
    with kit.reports(buffer, "max_streams is 2", "1 rows had a stream outside"):
        buffer.extend(episode(2), [2, 1])
    assert buffer.held() == ([] if kit.on_cpu else [1])


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"gamma": 0.9}, {"terminated": None}, "needs a field 'terminated'"),
        ({"gamma": 0.9, "n_step": 2}, {"truncated": None}, r"TimeFields\(truncated="),
        ({"gamma": 0.9, "n_step": 2}, {"reward": None}, "needs a field 'reward'"),
        ({"gamma": 0.9}, {"discount": [1.0, 1.0]}, "would hide yours"),
        ({"frame_stack": 2}, {"next_obs": np.zeros((2, 2))}, "same shapes and dtypes"),
        ({"frame_stack": 2}, {"truncated": np.zeros((2, 2))}, "one flag a row"),
    ],
)
def test_fields_that_do_not_suit_the_readers(kit, options, change, message):
    buffer = kit.preset("fifo", 9, **options)
    with pytest.raises(ValueError, match=message):
        buffer.extend({k: v for k, v in (episode(2) | change).items() if v is not None})
    buffer.extend(episode(2))
    assert len(buffer) == 2


def test_the_flags_of_linked_steps_cannot_be_updated(kit):
    buffer = kit.preset("slices", 9, 2)
    ids = buffer.extend(episode(2))
    with pytest.raises(ValueError, match="'terminated' cannot be updated"):
        buffer.update_items(ids, {"terminated": [True, True]})


def test_a_step_that_a_block_refuses_later_can_be_dropped():
    buffer = presets.dual_memory(9, keep=lambda rows, _: 1 / rows["k"], gamma=0.9, n_step=3)
    with pytest.raises(ValueError, match="'reward' must be finite"):
        buffer.extend(episode(1, reward=np.nan, end=None))
    buffer.extend(episode(2, end=None))
    for call in (lambda: buffer.extend(episode(1, start=2)), buffer.end_episode):
        with pytest.raises(ValueError, match="discard=True"):
            call()
    buffer.end_episode({0}, discard=True)
    buffer.extend(episode(2, start=5))
    assert buffer.contents().k.tolist() == [5, 6]


@pytest.mark.parametrize("change", [{}, {"task": [0.5]}])
def test_a_first_step_that_would_wait_must_have_the_fields_of_the_blocks(kit, change):
    buffer = kit.preset("task_balanced", 9, gamma=0.9, n_step=3)
    with pytest.raises((ValueError, TypeError), match="'task'"):
        buffer.extend(episode(1, end=None) | change)
    buffer.extend(episode(1) | {"task": [3]})
    assert buffer.held("task") == [3]


@BOTH_LAYOUTS
def test_half_precision_rewards_sum_without_overflow(kit, name):
    buffer = kit.preset(name, 9, gamma=1, n_step=3)
    buffer.extend(episode(3) | {"reward": np.full(3, 30_000, np.float16)})
    assert by_step(buffer, "reward")[0] == 90_000


def test_one_frame_cut_from_a_wider_array(kit):
    buffer, wide = kit.preset("fifo", 9, frame_stack=2), np.arange(12.0, dtype="f4").reshape(3, 4)
    buffer.buffer.extend(episode(1) | {"obs": wide[:1, 0], "next_obs": wide[::-1, 0][1:2]})
    assert by_step(buffer, "next_obs") == {0: [0, 4]}
