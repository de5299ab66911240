import importlib.metadata

import gymnasium as gym
import numpy as np
import pytest

from rlblocks.experiments import Task, load_experiment
from rlblocks.experiments.curricula import CURRICULA
from rlblocks.experiments.evaluation import evaluate
from rlblocks.experiments.tasks import with_common_view
from tests.experiments.toys import AlwaysFirst, Guess


@pytest.mark.parametrize("name", ["LavaGapS5", "Dynamic-Obstacles-Random-5x5"])
def test_the_grid_view_follows_the_unwrapped_environment(name):
    ours = Task(f"MiniGrid-{name}-v0", 1, max_steps=12).make()
    theirs = gym.make(f"MiniGrid-{name}-v0", max_steps=12).unwrapped
    random, endings = np.random.default_rng(0), set()
    for seed in range(40):
        obs, done = ours.reset(seed=seed)[0], False
        theirs.reset(seed=seed)
        while not done:
            for row, column in np.ndindex(7, 7):
                x, y = (
                    theirs.agent_pos + (3 - row) * theirs.dir_vec + (column - 3) * theirs.right_vec
                )
                kind = "wall"
                if 0 <= x < theirs.width and 0 <= y < theirs.height:
                    kind = getattr(theirs.grid.get(x, y), "type", "empty")
                kinds = ["wall", "goal", "lava", "ball", "empty"]
                assert obs[row, column].tolist() == [kind == other for other in kinds]
            action = int(random.choice([0, 1, 2, 2] if seed else [0, 1]))
            obs, reward, *flags, _ = ours.step(action)
            _, expected, *expected_flags, _ = theirs.step(action)
            assert (reward, flags) == (float(expected > 0), expected_flags)
            done = any(flags)
        endings.add(tuple(flags))
    assert {(True, False), (False, True)} <= endings


def test_the_view_of_objects_follows_a_key_through_a_door():
    ours = Task("MiniGrid-DoorKey-5x5-v0", 1, max_steps=400).make()
    theirs = gym.make("MiniGrid-DoorKey-5x5-v0", max_steps=400).unwrapped
    random, seen = np.random.default_rng(0), set()
    for seed in range(3):
        obs, done = ours.reset(seed=seed)[0], False
        theirs.reset(seed=seed)
        while not done:
            for place, cell in ((2, theirs.grid.get(*theirs.front_pos)), (3, theirs.carrying)):
                kind = getattr(cell, "type", "empty")
                if kind == "door":
                    kind = "locked" if cell.is_locked else "open" if cell.is_open else "closed"
                planes = {"wall": [0], "goal": [1], "empty": [4], "key": [5, 14]}  # 14 is yellow
                planes |= {"open": [7, 14], "closed": [8, 14], "locked": [9, 14]}
                assert np.flatnonzero(obs[place, 3]).tolist() == planes[kind]
                seen.add((place, kind))
            action = int(random.choice([0, 1, 2, 3, 5]))
            obs, _, *flags, _ = ours.step(action)
            assert flags == list(theirs.step(action)[2:4])
            done = any(flags)
    assert {(3, "key"), (2, "locked"), (2, "open"), (2, "closed")} <= seen


def test_planes_are_padded_and_never_cut():
    padded, plain = (Task("CartPole-v1", 1, planes=planes).make() for planes in (6, None))
    obs = padded.reset(seed=0)[0]
    assert obs in padded.observation_space and obs.tolist() == [*plain.reset(seed=0)[0], 0, 0]
    with pytest.raises(ValueError, match=r"shape \(4,\) cannot be padded to planes = 3"):
        Task("CartPole-v1", 1, planes=3).make()


def test_the_view_for_navigation_refuses_a_door():
    with pytest.raises(ValueError, match='view = "objects"'):
        Task("MiniGrid-DoorKey-5x5-v0", 1, view="navigation").make().reset(seed=0)


def test_an_option_that_the_constructor_lacks_sets_an_attribute():
    world = Task("Pendulum-v1", 1, options={"g": 4, "m": 2.5}).make().unwrapped
    assert (world.g, world.m) == (4, 2.5)
    with pytest.raises(ValueError, match="did you mean 'max_speed'"):
        Task("Pendulum-v1", 1, options={"max_sped": 2}).make()


def test_discrete_observations_become_one_hot():
    assert Task("FrozenLake-v1", 1).make().reset(seed=0)[0].tolist() == [1] + [0] * 15


def test_evaluation_plays_the_same_episodes_each_time():
    arguments = AlwaysFirst(None, None), Task(Guess, 1), 60, "success"
    share = np.mean([Guess().reset(seed=1_000_000 + i)[0][0] for i in range(60)], dtype=float)
    assert 0 < share < 1
    assert evaluate(*arguments) == evaluate(*arguments) == (share, share)


def test_success_is_the_registered_threshold_unless_given():
    agent = AlwaysFirst(None, None)
    assert evaluate(agent, Task("CartPole-v1", 1), 3, "success")[0] == 0
    assert evaluate(agent, Task("CartPole-v1", 1, max_steps=5, solved_at=5), 3, "success") == (1, 5)


class Clock(Guess):
    """Pays 1 a step, and ends by itself after `length`."""

    def __init__(self, length):
        super().__init__()
        self.length = length

    def step(self, action):
        self.length -= 1
        return self.obs, 1.0, self.length == 0, False, {}


def test_an_episode_is_cut_only_on_request_or_with_a_word():
    def score(length, **limits):
        task = Task(Clock, 1, options={"length": length}, **limits)
        return evaluate(AlwaysFirst(None, None), task, 1, "return")[1]

    assert (score(2500), score(2500, evaluation_steps=300), score(25, max_steps=7)) == (
        2500,
        300,
        7,
    )
    with pytest.warns(UserWarning, match="no time limit, so its score is over 10,000 steps"):
        assert score(-1) == 10_000


def test_minatar_is_fames_protocol_at_a_tenth():
    experiment = load_experiment("minatar")
    initials = [task.label[0] for task in experiment.distinct_tasks()]
    played = ["".join(initials[task] for task, _ in experiment.stages(s)) for s in range(11)]
    assert " ".join(played) == (
        "BSBSSFB SBBSSBB BSBFFBF FBSBBBS FFSSBBF FSFFBSB FSBFSFB BSFBSFB BSSSFBB FBFSFBF BSBSSFB"
    )
    assert (experiment.total_steps, experiment.capacities) == (350_000, [10_000])
    full = load_experiment("minatar", scale=10)
    assert (full.stages(3)[0], full.settings()["capacity"]) == ((2, 500_000), 100_000)
    assert full.settings()["versions"]["minatar"] == importlib.metadata.version("minatar")


@pytest.mark.parametrize("name", CURRICULA)
def test_built_in_curricula_share_one_observation_space(name):
    shapes = {
        task.make().reset(seed=0)[0].shape for task in with_common_view(load_experiment(name).tasks)
    }
    assert shapes == {{"control": (5,), "minatar": (10, 10, 7)}.get(name, (7, 7, 5))}
