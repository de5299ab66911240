"""A recorder among other recorders, and among Gymnasium's wrappers."""

import copy
import functools
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from rlblocks import presets
from rlblocks.adapters.gymnasium import Recorder
from tests.adapters.walk import Walk, assert_true_to_walk, seen

pytestmark = pytest.mark.filterwarnings("error")
either_join = pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])


def walks(*numbers):
    return SyncVectorEnv([functools.partial(Walk, number) for number in numbers])


def step(env, count=1):
    for _ in range(count):
        if hasattr(env, "num_envs"):
            env.step(np.zeros(env.num_envs, int))
        elif any(env.step(0)[2:4]):
            env.reset()


def started(env, buffer, steps=0, **options):
    recorder = Recorder(env, buffer, **options)
    recorder.reset()
    step(recorder, steps)
    return recorder


@either_join
def test_recorders_take_free_streams(preset):
    buffer = preset(500, n_step=2, gamma=0.5, seed=0)
    envs = [Recorder(Walk(9), buffer, first_stream=2)]
    envs += [Recorder(inner, buffer) for inner in (Walk(0), walks(1, 2, 3), Walk(4), walks(5, 6))]
    for env in envs:
        env.reset()
    assert [env.streams for env in envs] == [[2], [0], [3, 4, 5], [1], [6, 7]]
    for _ in range(20):
        for env in envs:
            step(env)
    assert_true_to_walk(buffer.sample(2000), 2, 0.5)


def test_streams_that_a_live_recorder_holds_are_refused():
    first = started(walks(0, 1, 2), buffer := presets.fifo(50))
    with pytest.raises(ValueError, match=r"stream 2 is in use by a Recorder.*first_stream"):
        started(walks(3, 4), buffer, first_stream=2)
    assert Recorder(Walk(), buffer).streams == [3]
    first.close()
    assert Recorder(walks(3, 4), buffer, first_stream=2).streams == [2, 3]
    with pytest.raises(ValueError, match="first_stream"):
        Recorder(Walk(), buffer, first_stream=-1)


@either_join
@pytest.mark.parametrize("closed", [True, False])
def test_the_streams_of_an_earlier_task_are_cut_and_free(preset, closed):
    buffer = preset(50, n_step=3, gamma=0.5, seed=0, max_streams=4)
    for numbers in (0, 1, 2), (3, 4), (5, 6, 7, 8), (9,):
        env = Recorder(walks(*numbers), buffer)
        env.reset()
        step(env, 2)
        assert env.streams == list(range(len(numbers)))
        if closed or numbers == (9,):
            env.close()
    batch = buffer.sample(1000)
    assert_true_to_walk(batch, 3, 0.5, cuts={(number, 0): 2 for number in range(10)})
    assert len(seen(batch)) == 20


def test_a_recorder_takes_the_streams_of_the_one_whose_name_it_takes():
    buffer = presets.fifo(50, n_step=3, gamma=0.5, seed=0)
    for number in range(3):
        env = Recorder(Walk(number), buffer, first_stream=4)
        env.reset()
        step(env, 2)
    assert env.streams == [4]
    assert_true_to_walk(buffer.sample(200), 3, 0.5, cuts={(k, 0): 2 for k in range(3)})


@pytest.mark.parametrize("name", ["env", "buffer", "first_stream", "newest_frame"])
def test_a_setting_that_is_assigned_is_refused(name):
    with pytest.raises(AttributeError, match=rf"new Recorder\({name}="):
        setattr(Recorder(Walk(), presets.fifo(9)), name, 1)


def test_a_closed_recorder_leaves_its_successor_alone():
    first = started(Walk(0), buffer := presets.fifo(50, n_step=3, gamma=0.5), steps=2)
    first.close()
    second = started(Walk(1), buffer, steps=2)
    first.close()
    with pytest.raises(ValueError, match="call reset"):
        first.step(0)
    first.reset()
    step(second, 3)
    assert (first.streams, second.streams) == ([1], [0])
    assert_true_to_walk(buffer.sample(200), 3, 0.5, cuts={(0, 0): 2})


def test_recorders_share_a_writer():
    buffer = presets.fifo(200, n_step=2, gamma=0.5, seed=0)
    writer = buffer.writer()
    envs = [started(inner, writer) for inner in (walks(0, 1), Walk(2))]
    for env in envs * 15:
        step(env)
    writer.flush()
    assert_true_to_walk(buffer.sample(500), 2, 0.5)


# Wrappers


def test_wrappers_go_around_a_recorder():
    recorder = Recorder(Walk(), buffer := presets.fifo(50))
    assert isinstance(recorder, gym.Wrapper) and isinstance(recorder, Recorder)
    env = gym.wrappers.TransformReward(gym.wrappers.TimeLimit(recorder, 2), lambda _: -1.0)
    env = gym.wrappers.RecordEpisodeStatistics(env)
    env.reset()
    step(env, 4)
    assert list(env.return_queue) == [-2, -2] and env.get_wrapper_attr("buffer") is buffer
    assert seen(buffer.contents()) == {(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1)}
    env.set_wrapper_attr("kind", "dict")
    assert env.unwrapped.kind == "dict"


def test_vector_wrappers_go_around_a_recorder():
    recorder = Recorder(inner := walks(0, 1), buffer := presets.fifo(50))
    assert isinstance(recorder, VectorWrapper) and recorder.unwrapped is inner
    env = gym.wrappers.vector.RecordEpisodeStatistics(recorder)
    env.reset()
    step(env, 12)
    assert_true_to_walk(buffer.contents())
    assert list(env.length_queue) == [4, 5, 5, 6]
    env.close()
    assert inner.closed


def test_recorders_go_inside_a_vector_environment():
    buffer = presets.fifo(200, n_step=2, gamma=0.5, seed=0)
    env = SyncVectorEnv([lambda k=k: Recorder(Walk(k), buffer) for k in range(3)])
    env.reset()
    step(env, 20)
    assert_true_to_walk(buffer.sample(500), 2, 0.5)


def test_a_recorder_leaves_the_environment_as_it_is():
    inner = gym.make("CartPole-v1")
    assert Recorder(inner, presets.fifo(9)).spec == inner.spec
    Recorder(vector := walks(0), presets.fifo(9))
    assert not vector.closed


class Labelled(Recorder):
    def step(self, action):
        return super().step(action, task=3)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_in_its_own_buffer(clone):
    env = Labelled(Walk(), presets.fifo(50, n_step=3, gamma=0.5), first_stream=1)
    env.reset()
    step(env, 2)
    twin = clone(env)
    step(twin, 10)
    assert isinstance(twin, gym.Wrapper) and isinstance(twin, Labelled) and len(env.buffer) == 2
    assert_true_to_walk(batch := twin.buffer.sample(200), 3, 0.5)
    assert set(batch.task.tolist()) == {3} and Recorder(walks(0, 1), twin.buffer).streams == [2, 3]


def test_a_recorder_that_version_0_1_pickled_goes_on():
    """It was made as `started(Walk(), presets.fifo(9, n_step=3, gamma=0.5), 2, first_stream=1)`."""
    env = pickle.loads((Path(__file__).parent / "released/recorder.pkl").read_bytes())
    step(env, 5)
    assert_true_to_walk(batch := env.buffer.sample(200), 3, 0.5)
    assert env.streams == [1] and {(0, 0, 0), (0, 0, 3), (0, 1, 0)} <= seen(batch)
