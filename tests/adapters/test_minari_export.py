"""What Minari itself reads back."""

import functools

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence

from rlblocks import Batch, Buffer, FrameStack, NStep, presets
from rlblocks.adapters.common import map_leaves, to_numpy
from rlblocks.adapters.gymnasium import Recorder
from rlblocks.adapters.offline import fill_from_dataset, fill_from_minari, save_to_minari
from tests.adapters.walk import Walk, assert_true_to_walk, length, places

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")  # It asks for an author.


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def recorded(env, count, fields=None, **extra):
    """One `Batch` for each episode."""
    made = []
    for seed in range(count):
        recorder = Recorder(env, presets.fifo(100, fields=fields))
        recorder.reset(seed=seed)
        while not any(recorder.step(len(recorder.buffer) % 2, **extra)[2:4]):
            pass
        made.append(recorder.buffer.contents())
    return made


def assert_read_back(dataset_id, episodes):
    dataset = minari.load_dataset(dataset_id)
    assert dataset.total_steps == sum(map(len, episodes))
    for found, episode in zip(dataset, episodes, strict=True):
        seen = map_leaves(
            lambda x: np.array(x, object) if type(x) is list else x, found.observations
        )
        fields = {
            "obs": map_leaves(lambda leaf: leaf[:-1], seen),
            "next_obs": map_leaves(lambda leaf: leaf[1:], seen),
            "action": found.actions,
            "reward": found.rewards,
            "terminated": found.terminations,
            "truncated": found.truncations,
        }
        assert data_equivalence(fields | found.infos, map_leaves(to_numpy, episode.fields), True)
        first = map_leaves(lambda leaf: leaf[0] if leaf.dtype == object else leaf[0, ...], seen)
        assert first in dataset.observation_space and found.actions[0, ...] in dataset.action_space


@pytest.mark.parametrize("kind", ["box", "dict", "tuple"])
@pytest.mark.parametrize("with_env", [False, True])
def test_episodes_are_read_back_equal(kind, with_env):
    env = Walk(0, kind)
    episodes = recorded(env, 12, task=3, state={"hidden": np.ones(2)})
    dataset = save_to_minari(iter(episodes), "walks/walk-v0", env=env if with_env else None)
    assert_read_back("walks/walk-v0", episodes)
    assert (dataset.observation_space == env.observation_space) == with_env


def test_images_lose_nothing():
    rng, space = np.random.default_rng(0), gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    noise = gym.wrappers.TransformObservation(
        Walk(), lambda _: rng.integers(0, 256, space.shape, np.uint8), space
    )
    save_to_minari(episodes := recorded(noise, 2), "noise-v0", env=noise)
    assert_read_back("noise-v0", episodes)


@pytest.mark.parametrize("with_env", [False, True])
def test_minigrid_with_its_text(with_env):
    env = gym.make("minigrid:MiniGrid-Empty-5x5-v0", max_steps=3)
    text = {"obs": {"mission": object}, "next_obs": {"mission": object}}
    save_to_minari(episodes := recorded(env, 2, text), "grid-v0", env=env if with_env else None)
    assert_read_back("grid-v0", episodes)


@pytest.mark.parametrize(
    "make",
    [
        lambda: "CartPole-v1",
        lambda: Recorder(gym.make("CartPole-v1"), presets.fifo(1)),
        lambda: Recorder(gym.make_vec("CartPole-v1", 2, "sync"), presets.fifo(1)),
    ],
)
def test_the_environment_can_be_recovered(make):
    save_to_minari(recorded(gym.make("CartPole-v1"), 1), "pole-v0", env=make(), author="a test")
    dataset = minari.load_dataset("pole-v0")
    assert dataset.recover_environment().spec.id == "CartPole-v1"
    assert dataset.action_space == gym.spaces.Discrete(2)
    assert dataset.storage.metadata["author"] == {"a test"}


def test_steps_that_do_not_follow_one_another_become_separate_episodes():
    first, second = (episode.fields for episode in recorded(Walk(), 2))
    steps = {name: torch.cat([first[name], second[name][[0, 2, 3]]]) for name in first}
    dataset = save_to_minari([steps], "walk-v0")
    assert [places(e.observations)[:, 2].tolist() for e in dataset] == [
        list(range(length(0, 0) + 1)),
        [0, 1],
        [2, 3, 4],
    ]
    assert [(e.terminations[-1], e.truncations[-1]) for e in dataset] == [(1, 0), (0, 1), (0, 1)]


def test_a_dataset_comes_back_by_any_of_its_paths(datasets):
    episodes = recorded(Walk(0, "tuple"), 3)
    save_to_minari(episodes, "walk-v0")
    folder = datasets / "walk-v0"
    for fill in fill_from_minari, fill_from_dataset:
        for path in folder, str(folder / "data"), str(folder / "data" / "main_data.hdf5"):
            fill(buffer := presets.fifo(100), path)
            whole = map_leaves(lambda *parts: torch.cat(parts), *(e.fields for e in episodes))
            torch.testing.assert_close(buffer.contents().fields, whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    "damage, message",
    [
        ({"reward": torch.zeros(2)}, "episode 1: 'obs' has 5 rows, but 'reward' has 2"),
        ({"action": torch.zeros(5, 2)}, r"episode 1: a step's 'action' has shape \[2\]"),
        ({"action": np.array([{}] * 5)}, "episode 1: 'action' holds objects"),
        ({"terminated": torch.zeros(5, 2)}, "episode 1: Minari takes one 'terminated' a step"),
        ({"a/b": torch.zeros(5)}, "episode 1: .* has a slash"),
    ],
)
def test_a_failure_leaves_no_dataset(datasets, damage, message):
    first, second = recorded(Walk(), 2)
    with pytest.raises(ValueError, match=message):
        save_to_minari([first, Batch(second.fields | damage, second.ids, second.weights)], "w-v0")
    assert not list(datasets.iterdir())


def test_refusals_leave_an_earlier_dataset():
    save_to_minari(episodes := recorded(Walk(), 2), "walk-v0")
    for arguments, options, message in [
        ((episodes[:1], "walk-v0"), {}, "exists"),
        ((episodes, "walk"), {}, "ends in its version"),
        (([], "walk-v1"), {}, "no step"),
        (([{"obs": np.zeros(2)}], "walk-v1"), {}, r"needs the fields \['action'"),
        ((episodes, "walk-v1"), {"env": "CartPole-v1"}, r"in the observation_space .* \[4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_to_minari(*arguments, **options)
    assert list(minari.list_local_datasets()) == ["walk-v0"]
    assert_read_back("walk-v0", episodes)


@pytest.mark.parametrize(
    "options", [{"join": "read"}, {"readers": [NStep(3, 0.5), FrameStack(2)]}], ids=str
)
def test_a_wrapped_buffer_of_several_streams(options):
    walks = gym.vector.SyncVectorEnv([functools.partial(Walk, env) for env in range(3)])
    env = Recorder(walks, Buffer(50, **options))
    env.reset()
    for _ in range(40):
        env.step([0, 1, 0])
    save_to_minari(env.buffer, "walk-v0", env=env)
    dataset = minari.load_dataset("walk-v0")
    assert dataset.total_steps == len(env.buffer) > 30
    for episode in dataset:
        seen = episode.observations
        stream, number, last = places(seen)[-1].tolist()
        rows = {"obs": seen[:-1], "next_obs": seen[1:], "reward": episode.rewards}
        rows |= {"terminated": episode.terminations, "truncated": episode.truncations}
        assert_true_to_walk(rows, cuts={(stream, number): last})
        assert set(episode.actions.tolist()) == {stream % 2}
    assert len({tuple(places(e.observations)[0, :2]) for e in dataset}) == len(dataset)
