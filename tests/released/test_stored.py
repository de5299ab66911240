"""What each release stored opens whole into the same call, and goes on as it would have there."""

import json
import pickle
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from rlblocks import Buffer, presets
from tests.released import others
from tests.released.buffers import CAPACITY, STORED, Labelled, build, every_block
from tests.released.scope import BACKENDS, each_on_a_backend, slow
from tests.released.script import (
    DRAWS,
    END,
    SAVED_AT,
    STREAMS,
    TWIN,
    after_loading,
    as_lists,
    assert_as_released,
    before_saving,
    play,
    seen,
    steps_on,
)

HERE, LATER = Path(__file__).parent, "f0eb60f"
CASES = [f"{release}/{name}" for release, names in STORED.items() for name in names]
BLOCKS = [f"{release}/{name}" for release in STORED for name in every_block(release)]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_release = pytest.mark.parametrize("release", STORED)
every_way = pytest.mark.parametrize("suffix", ["ckpt", "pt", "pkl"])

# Where later releases differ on purpose, by a word of the case's name.
OTHER_DRAWS = "lifelong", "mixed", "stride"  # other weights or shares, or further starts
OTHER_ADDS = "lifelong", "coverage", "tasks", "stride", "own_blocks"  # other scores, starts or luck


def differs(path, words):
    return any(word in path for word in words)


def expected(path):
    return json.loads((HERE / f"{path}.json").read_text())


def unpickled(path):
    return pickle.loads((HERE / f"{path}.pkl").read_bytes())


def state(path):
    return torch.load(HERE / f"{path}.pt", weights_only=True)


def opened(buffer, path, suffix="ckpt", **options):
    """A pickle is pickled again, as what has opened must also be saved anew."""
    if suffix == "pkl":
        return pickle.loads(pickle.dumps(unpickled(path)))
    if suffix == "ckpt":
        buffer.load(HERE / f"{path}.ckpt", **options)
    else:
        buffer.load_state_dict(state(path))
    return buffer


def rows_of(view):
    """The drawable rows, without their ids and weights."""
    rows = view["drawable"]["rows"]
    names = sorted(rows.keys() - {"ids", "weights"})
    return {str(row) for row in zip(*(rows[name] for name in names), strict=True)}


def assert_whole(got, released, path):
    if "lifelong" in path:  # a hash may be computed anew
        del got["contents"]["hash"], released["contents"]["hash"]
        for added in "merged_steps", "recent_steps":
            got["contents"].pop(added, None)
    if differs(path, OTHER_DRAWS):
        assert_as_released(got["contents"], released["contents"])
        assert got["ages"] == released["ages"]
        assert rows_of(got) >= rows_of(released)
    else:
        assert_as_released(got, released)


@every_way
@each_on_a_backend(CASES)
def test_a_buffer_opens_whole_and_goes_on(path, backend, suffix):
    release, name = path.split("/")
    buffer = opened(build(name, seed=1, backend=backend), path, suffix)
    if name.endswith("slices-plain") and release == "4ca79cc" and suffix != "pkl":
        state = buffer.state_dict()  # its next calls end a short episode, which needs `ends=`
        buffer = build(name, seed=1, backend=backend, ends="avoid")
        buffer.load_state_dict(state)
    got, released = after_loading(buffer, release, name), expected(path)["going on"]
    assert_whole(next(got), released[0], path)
    got = list(got)
    if not differs(path, OTHER_ADDS):
        assert_as_released(got, released[1:])
    elif name.endswith("slices-stride") and "reservoir" not in name:
        assert_whole(got[-1], released[-1], path)
    else:
        assert len(buffer) >= min(len(released[0]["ages"]), CAPACITY * 2 // 3)
        assert got[-1]["ages"] != released[0]["ages"]


@each_on_a_backend(CASES)
def test_a_checkpoint_in_another_capacity(path, backend):
    released = expected(path)
    for capacity in CAPACITY * 2 // 3, CAPACITY * 2:
        buffer = opened(build(path.split("/")[1], capacity, backend=backend), path)
        got = seen(buffer, ids=False)
        other_luck = "own_blocks" in path and capacity < CAPACITY  # its policy draws at random
        if f"capacity {capacity}" in released and not other_luck:
            assert_as_released(got, released[f"capacity {capacity}"])
        elif capacity > CAPACITY:
            assert rows_of(got) >= rows_of(released["going on"][0])
        else:
            assert 0 < len(buffer) <= capacity


@every_way
@each_on_a_backend([path for path in CASES if "lifelong" in path])
def test_the_lifelong_preset_still_merges_the_transitions_that_it_holds(path, backend, suffix):
    buffer = opened(build(path.split("/")[1], backend=backend), path, suffix)
    before = buffer.contents()
    buffer.add(TWIN, STREAMS)
    held = buffer.contents()
    assert held["count"][held.obs == TWIN["obs"]].tolist() == [3]
    if not buffer.tracks_episodes:
        buffer.extend({name: before[name] for name in TWIN})
        held = buffer.contents()
        assert held.obs.tolist() == before.obs.tolist()
        assert torch.equal(held["count"], before["count"] + 1 + (held.obs == TWIN["obs"]))


@every_way
def test_the_lifelong_preset_joins_its_waiting_steps_with_the_next(suffix):
    def newest(buffer):
        for rows in list(steps_on())[:2]:
            buffer.extend(rows, [0, 1, 2])
        held = as_lists(buffer.contents())
        return [held[field][-4:] for field in ("obs", "next_obs", "reward", "discount")]

    unsaved, name = build("fifo-on_write"), "lifelong-n_step"
    before_saving(unsaved, name)
    assert newest(opened(build(name), f"{LATER}/{name}", suffix)) == newest(unsaved)


def test_a_pickle_keeps_a_subclass_and_its_attributes():
    buffer = unpickled(f"{LATER}/subclass-plain")
    assert (type(buffer), buffer.label) == (Labelled, {"run": 7})


@each_on_a_backend(BLOCKS)
def test_pickled_blocks(path, backend):
    release, name = path.split("/")

    def trace(blocks):
        return play(Buffer(CAPACITY, seed=0, backend=backend, **blocks[name]), 0, 12, case=name)

    if differs(name, OTHER_ADDS + OTHER_DRAWS):
        assert trace(unpickled(f"{release}/blocks")) == trace(every_block(release))
    else:
        released = expected(f"{release}/blocks")[name]
        assert_as_released(trace(unpickled(f"{release}/blocks")), released)


@every_release
@every_backend
@every_way
def test_nested_and_renamed_fields_objects_and_rare_dtypes(suffix, backend, release):
    buffer = opened(others.odd(seed=1, backend=backend), f"{release}/odd_fields", suffix)
    got = [others.feed_odd(buffer, 8, stop) for stop in (8, 12)]
    assert got == expected(f"{release}/others")["odd fields"]


@pytest.mark.parametrize("suffix", ["ckpt", "pkl"])
def test_objects_that_need_trust(suffix):
    buffer = opened(presets.fifo(4, fields={"x": object}), f"{LATER}/objects", suffix, trusted=True)
    assert list(buffer.contents().x) == [Fraction(1, 3), {"a": [1]}, None]


@every_release
@every_backend
def test_the_state_of_a_table(backend, release):
    table = others.table(seed=1, backend=backend)
    table.load_state_dict(state(f"{release}/table_and_mix")["table"])
    got = [as_lists(table.contents()), *others.feed_table(table, SAVED_AT, END, DRAWS)]
    assert_as_released(got, expected(f"{release}/others")["table"])


@pytest.mark.parametrize("suffix", ["pt", "pkl"])
def test_a_table_that_joins_steps(suffix):
    table = opened(others.joining_table(seed=1), f"{LATER}/joining_table", suffix)
    got = others.feed_joining_table(table, others.walk(31, 36), DRAWS)
    assert_as_released(got, expected(f"{LATER}/others")["joining table"])


@every_release
def test_a_mix_and_a_batch(release):
    released = expected(f"{release}/others")
    from_state, (from_pickle, batch) = others.mix(), unpickled(f"{release}/mix_and_batch")
    from_state.load_state_dict(state(f"{release}/table_and_mix")["mix"])
    for mix in from_state, from_pickle:
        assert_as_released(others.seen_of_mix(mix, DRAWS), released["mix"])
    assert as_lists(batch) == released["batch"]


def test_episodes_are_still_joined_with_no_other_rows():
    episodes, buffer = unpickled(f"{LATER}/episodes"), build("fifo-n_step")
    assert [as_lists(each) for each in episodes] == expected(f"{LATER}/others")["episodes"]
    buffer.extend(episodes[-1])  # which was open
    buffer.extend(**others.walk(10, 14)[0])
    assert [each.obs.tolist() for each in buffer.episodes()] == [[7, 8, 9], [10, 11, 12, 13]]


def test_losses_schedules_and_regularizers():
    from_state = others.learners()
    from_state["ewc"].load_state_dict(state(f"{LATER}/ewc"))
    for learners in from_state, unpickled(f"{LATER}/learners"):
        got = others.seen_of_learners(learners)
        assert_as_released(got, expected(f"{LATER}/others")["learners"])


@pytest.mark.parametrize("version", [1, 2])
def test_results(version):
    pytest.importorskip("gymnasium")
    from rlblocks.experiments import Results

    path, released = f"{LATER}/results_{version}", expected(f"{LATER}/others")[f"results {version}"]
    for results in Results.load(HERE / f"{path}.json"), unpickled(path):
        assert_as_released(others.seen_of_results(results), released)


@every_release
def test_a_replay_buffer_saved_by_sb3(release):
    pytest.importorskip("stable_baselines3")
    model = others.sb3_model(n_steps=3)
    model.load_replay_buffer(HERE / release / "sb3.pkl")
    got = [others.feed_sb3(model.replay_buffer, 31, stop, DRAWS) for stop in (31, 36)]
    assert_as_released(got, expected(f"{release}/others")["sb3"])
    model.learn(8)
    assert model.replay_buffer.buffer.contents().surprise.unique().numel() > 1


@pytest.mark.parametrize("suffix", ["pt", "pkl", "folder"])
def test_a_replay_buffer_of_torchrl(suffix):
    pytest.importorskip("torchrl")
    replay = others.trainer_buffer("torchrl")
    if suffix == "folder":
        replay.loads(HERE / LATER / "torchrl")
    else:
        replay = opened(replay, f"{LATER}/torchrl", suffix)
    got = others.feed_torchrl(replay, 31, 36, DRAWS)
    assert_as_released(got, expected(f"{LATER}/others")["torchrl"])


def test_a_replay_buffer_of_tianshou():
    pytest.importorskip("tianshou")
    got = others.feed_tianshou(opened(None, f"{LATER}/tianshou", "pkl"), 31, 36, DRAWS)
    assert_as_released(got, expected(f"{LATER}/others")["tianshou"])


@slow
@every_release
def test_saved_shards(release):
    ray = pytest.importorskip("ray")
    try:
        with others.shards() as shards:
            shards.load(HERE / release / "shards")
            got = others.feed_shards(shards)
            assert_as_released(got, expected(f"{release}/others")["shards"])
    finally:
        ray.shutdown()
