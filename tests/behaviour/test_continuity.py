"""Steps that were not consecutive are never joined, and slices lose no step in silence."""

import contextlib
import warnings

import numpy as np
import pytest
import torch

import rlblocks as rl
from tests.behaviour.kit import assert_frequencies, walk
from tests.checkpoints.raw import assert_same

POLICIES = pytest.mark.parametrize("name", ["fifo", "prioritized", "reservoir", "dual_memory"])
N_STEP = {"gamma": 1, "n_step": 3, "max_streams": 4}


def counting(*runs):
    obs = np.concatenate([np.arange(*run) for run in runs]).astype(np.float32)
    no = np.zeros(len(obs), bool)
    return {
        "obs": obs,
        "next_obs": obs + 1,
        "reward": obs * 0 + 1,
        "terminated": no,
        "truncated": no,
    }


def rows_by_obs(buffer):
    batch = buffer.sample(2000)
    rows = zip(
        *(batch[n].tolist() for n in ("obs", "next_obs", "reward", "truncated")), strict=True
    )
    return {row[0]: row[1:] for row in rows}


@contextlib.contextmanager
def one_warning(buffer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
        buffer.check()  # a device tells later
    assert ["continuous=False" in str(each.message) for each in caught] == [True]


@POLICIES
@pytest.mark.parametrize("calls", ["one", "each run", "each step"])
def test_a_gap_cuts_as_a_time_limit_would(kit, name, calls):
    buffer, runs = kit.preset(name, 99, **N_STEP), [(0, 10), (500, 510), (7, 8), (900, 903)]
    with one_warning(buffer):
        for part in [runs] if calls == "one" else [[run] for run in runs]:
            steps = counting(*part)
            for start in range(len(steps["obs"])) if calls == "each step" else [None]:
                one = slice(start, None if start is None else start + 1)
                buffer.extend({name: values[one] for name, values in steps.items()})
            assert not steps["truncated"].any()
    rows = rows_by_obs(buffer)
    assert [rows[obs] for obs in (6, 8, 9)] == [(9, 3, False), (10, 2, True), (10, 1, True)]
    assert rows[500] == (503, 3, False) and rows[509] == (510, 1, True) and 901 not in rows


@pytest.mark.parametrize("options", [{}, {"join": "write"}, {"frame_stack": 2}])
def test_no_slice_jumps(kit, options):
    buffer = kit.preset("slices", 99, 4, ends="avoid", max_streams=1, **options)
    with one_warning(buffer):
        buffer.extend(counting((0, 10)))
        buffer.extend(counting((500, 510)))
    obs = buffer.sample(500).obs.reshape(500, 4, -1)[..., -1]
    assert obs.diff().eq(1).all() and set(obs[:, 0].tolist()) == {*range(7), *range(500, 507)}


@POLICIES
@pytest.mark.filterwarnings("error")
def test_observations_may_differ_on_purpose(kit, name):
    buffer = kit.preset(name, 99, time_fields=rl.TimeFields(continuous=False), **N_STEP)
    buffer.extend(counting((0, 10), (500, 510)))
    assert rows_by_obs(buffer)[8] == (501, 3, False)
    buffer.check()


@pytest.mark.filterwarnings("error")
def test_nan_equals_itself_and_any_part_of_a_nest_counts(kit):
    buffer = kit.preset("fifo", 99, **N_STEP)
    steps = counting((0, 6))
    nested = {name: {"x": steps[name], "y": steps[name] * np.nan} for name in ("obs", "next_obs")}
    buffer.extend(steps | nested)
    assert not any(buffer.held("truncated"))
    nested["obs"]["x"], nested["next_obs"]["x"] = steps["obs"] + 6, steps["next_obs"] + 6
    nested["obs"]["y"][2] = 0
    with one_warning(buffer):
        buffer.extend(steps | nested)
    assert np.flatnonzero(buffer.held("truncated")).tolist() == [7]


@pytest.mark.filterwarnings("ignore:a step's 'obs' is not")
@POLICIES
@pytest.mark.parametrize(
    "offsets", [[0, 100], [0, 100, 200, 300], [0, 0, 0, 0], [*range(0, 990, 10)]]
)
def test_environments_that_share_a_stream_are_refused(kit, name, offsets):
    buffer = kit.preset(name, 999, **N_STEP)
    buffer.extend(counting(*((at, at + 1) for at in offsets)))
    before, second = buffer.state_dict(), counting(*((at + 1, at + 2) for at in offsets))
    if kit.on_cpu:
        with pytest.raises(ValueError, match=f"{len(offsets)} environments.*streams="):
            buffer.extend(second)
        assert_same(buffer.state_dict(), before)
    else:
        buffer.extend(second)
        with pytest.raises(ValueError, match="streams="):
            buffer.check()


@pytest.mark.filterwarnings("ignore:a step's 'obs' is not")
@pytest.mark.parametrize(("offsets", "turns"), [([0, 100, 200], 4), ([0, 0, 100], 5)])
def test_environments_that_add_in_turn_are_refused(offsets, turns):
    buffer = rl.presets.fifo(99, **N_STEP)
    with pytest.raises(ValueError, match="3 environments"):
        for obs in np.arange(turns)[:, None] + offsets:
            for each in obs:
                buffer.add({name: values[0] for name, values in counting((each, each + 1)).items()})
    assert buffer.sample(99).reward.eq(1).all()


@pytest.mark.filterwarnings("ignore:a step's 'obs' is not")
@pytest.mark.parametrize("values", [2, 5])
def test_random_observations_of_few_values_are_not_taken_for_environments(values):
    for seed in range(12):
        buffer, rng = rl.presets.fifo(99, **N_STEP), np.random.default_rng(seed)
        for _ in range(20):
            obs, next_obs = rng.integers(values, size=(2, 1))
            buffer.extend(counting((0, 1)) | {"obs": obs, "next_obs": next_obs})
        assert len(buffer) == 20


@pytest.mark.parametrize("values", [5, 1000, None])
def test_random_observations_run(kit, values):
    buffer, rng = kit.preset("fifo", 99, **N_STEP), np.random.default_rng(0)
    with one_warning(buffer):
        for _ in range(12):
            frames = rng.integers(values, size=(2, 8)) if values else rng.random((2, 8))
            buffer.extend(counting((0, 8)) | {"obs": frames[0] * 1.0, "next_obs": frames[1] * 1.0})
    assert len(buffer.sample(9)) == 9


@POLICIES
@pytest.mark.parametrize("start", [4, 500])
def test_a_loaded_episode_goes_on_only_where_it_stopped(kit, name, start):
    saved, buffer = (kit.preset(name, 99, **N_STEP) for _ in range(2))
    saved.extend(counting((0, 4)))
    buffer.load_state_dict(saved.state_dict())
    with one_warning(buffer) if start == 500 else contextlib.nullcontext():
        buffer.extend(counting((start, start + 4)))
    assert rows_by_obs(buffer)[3] == ((6, 3, False) if start == 4 else (4, 1, True))


SLICED = {
    "slices": lambda kit, **options: kit.preset("slices", 999, 16, max_streams=1, **options),
    "prioritized": lambda kit, **o: kit.preset("prioritized_slices", 999, 16, max_streams=1, **o),
    "segments": lambda kit, **o: kit.preset("reservoir_slices", 999, 16, max_streams=1, **o),
    "rows": lambda kit, **o: kit.preset(
        "reservoir", 99, readers=[rl.Slice(16, **o)], max_streams=1
    ),
}


@pytest.mark.parametrize("kind", SLICED)
@pytest.mark.parametrize("end", ["flag", "end_episode"])
def test_an_episode_shorter_than_a_slice_needs_a_choice(kit, kind, end):
    buffer, chosen = SLICED[kind](kit), SLICED[kind](kit, ends="avoid")
    for each in buffer, chosen:
        each.extend(walk(23, episode=16))
    last = walk(24, 23, episode=24)
    with kit.reports(buffer, "after 8 steps.*ends=" if end == "flag" else "ends=", "ends="):
        buffer.extend(last) if end == "flag" else buffer.end_episode()
    if kit.on_cpu:
        assert_same(buffer.state_dict(), chosen.state_dict())
    chosen.extend(last)
    assert chosen.sample(9).k.eq(torch.arange(16)).all()
    chosen.check()


@pytest.mark.parametrize("kind", SLICED)
@pytest.mark.parametrize("end", ["flag", "end_episode"])
@pytest.mark.parametrize(("stride", "starts"), [(8, [0, 8, 16, 24, 32, 34]), (10**30, [0, 34])])
def test_an_episodes_last_full_slice_is_a_start(kit, kind, end, stride, starts):
    buffer = SLICED[kind](kit, stride=stride)
    buffer.extend(walk(50, episode=50 if end == "flag" else 99))
    buffer.end_episode()
    drawn = buffer.sample(3000).k[:, 0]
    assert_frequencies(drawn, np.isin(np.arange(35), starts))


@pytest.mark.parametrize("kind", SLICED)
def test_slices_across_episodes_start_along_the_stream(kit, kind):
    buffer = SLICED[kind](kit, stride=8, ends="cross")
    buffer.extend(walk(68, episode=5))
    assert set(buffer.sample(500).k[:, 0].tolist()) == set(range(0, 49, 8))
