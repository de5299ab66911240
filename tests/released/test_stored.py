"""What the release stored opens whole, and goes on as it would have there."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from rlblocks import Buffer
from tests.released import others
from tests.released.buffers import CAPACITY, RESCORED, STORED, build, every_block
from tests.released.scope import BACKENDS, each_on_a_backend, slow
from tests.released.script import (
    DRAWS,
    END,
    SAVED_AT,
    after_loading,
    as_lists,
    assert_as_released,
    play,
    seen,
)

FILES = Path(__file__).with_name("stored")
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def expected(name):
    return json.loads((FILES / f"{name}.json").read_text())


def unpickled(name):
    return pickle.loads((FILES / f"{name}.pkl").read_bytes())


def loaded(buffer, name, suffix="ckpt"):
    if suffix == "ckpt":
        buffer.load(FILES / f"{name}.ckpt")
    else:
        buffer.load_state_dict(torch.load(FILES / f"{name}.pt", weights_only=True))
    return buffer


def assert_goes_on(buffer, name):
    calls = 1 if name in RESCORED else None
    assert_as_released(after_loading(buffer)[:calls], expected(name)["going on"][:calls])


@pytest.mark.parametrize("suffix", ["ckpt", "pt"])
@each_on_a_backend(STORED)
def test_a_checkpoint_or_state_dict(name, backend, suffix):
    buffer = loaded(build(name, seed=1, backend=backend), name, suffix)
    assert_goes_on(buffer, name)


@each_on_a_backend(STORED)
def test_a_checkpoint_in_another_capacity(name, backend):
    for capacity in CAPACITY * 2 // 3, CAPACITY * 2:
        buffer = loaded(build(name, capacity, backend=backend), name)
        assert_as_released(seen(buffer, ids=False), expected(name)[f"capacity {capacity}"])


@pytest.mark.parametrize("name", STORED)
def test_a_pickled_buffer_also_when_pickled_again(name):
    buffer = unpickled(name)
    again = pickle.loads(pickle.dumps(buffer))
    assert_as_released(seen(buffer), expected(name)["going on"][0])
    assert_goes_on(again, name)


@each_on_a_backend(every_block())
def test_pickled_blocks(name, backend):
    buffer = Buffer(CAPACITY, seed=0, backend=backend, **unpickled("blocks")[name])
    if name in RESCORED:
        assert unpickled("blocks")[name]["priorities"] == every_block()[name]["priorities"]
        anew = Buffer(CAPACITY, seed=0, backend=backend, **every_block()[name])
        assert play(buffer, 0, 12) == play(anew, 0, 12)
    else:
        assert_as_released(play(buffer, 0, 12), expected("blocks")[name])


@every_backend
@pytest.mark.parametrize("suffix", ["ckpt", "pt", "pkl"])
def test_nested_and_renamed_fields_objects_and_rare_dtypes(suffix, backend):
    if suffix == "pkl":
        buffer = unpickled("odd_fields")
    else:
        buffer = loaded(others.odd(seed=1, backend=backend), "odd_fields", suffix)
    got = [others.feed_odd(buffer, 8, stop) for stop in (8, 12)]
    assert got == expected("others")["odd fields"]


@every_backend
def test_the_state_of_a_table(backend):
    table = others.table(seed=1, backend=backend)
    table.load_state_dict(torch.load(FILES / "table_and_mix.pt", weights_only=True)["table"])
    got = [as_lists(table.contents()), *others.feed_table(table, SAVED_AT, END, DRAWS)]
    assert_as_released(got, expected("others")["table"])


def test_a_mix_and_a_batch():
    from_state, (from_pickle, batch) = others.mix(), unpickled("mix_and_batch")
    from_state.load_state_dict(torch.load(FILES / "table_and_mix.pt", weights_only=True)["mix"])
    for mix in from_state, from_pickle:
        assert_as_released(others.seen_of_mix(mix, DRAWS), expected("others")["mix"])
    assert as_lists(batch) == expected("others")["batch"]


def test_a_replay_buffer_saved_by_sb3():
    pytest.importorskip("stable_baselines3")
    model = others.sb3_model(n_steps=3)
    model.load_replay_buffer(FILES / "sb3.pkl")
    got = [others.feed_sb3(model.replay_buffer, 31, stop, DRAWS) for stop in (31, 36)]
    assert_as_released(got, expected("others")["sb3"])
    model.learn(8)
    assert model.replay_buffer.buffer.contents().surprise.unique().numel() > 1


@slow
def test_saved_shards():
    ray = pytest.importorskip("ray")
    try:
        with others.shards() as shards:
            shards.load(FILES / "shards")
            assert_as_released(others.feed_shards(shards), expected("others")["shards"])
    finally:
        ray.shutdown()
