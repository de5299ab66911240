import gymnasium as gym
import numpy as np
import pytest

from rlblocks.experiments import Task, load_experiment
from rlblocks.experiments.curricula import CURRICULA
from rlblocks.experiments.evaluation import Evaluator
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


def test_a_grid_with_a_door_is_refused():
    with pytest.raises(ValueError, match="only navigates"):
        Task("MiniGrid-DoorKey-5x5-v0", 1).make().reset(seed=0)


def test_discrete_observations_become_one_hot():
    assert Task("FrozenLake-v1", 1).make().reset(seed=0)[0].tolist() == [1] + [0] * 15


def test_evaluation_plays_the_same_episodes_each_time():
    agent, evaluate = AlwaysFirst(None, None), Evaluator(Task(Guess, 1), 60)
    share = np.mean([Guess().reset(seed=1_000_000 + i)[0][0] for i in range(60)], dtype=float)
    assert 0 < share < 1
    assert evaluate(agent, 60) == evaluate(agent, 60) == (share, share)


def test_success_is_the_registered_threshold_unless_given():
    agent = AlwaysFirst(None, None)
    assert Evaluator(Task("CartPole-v1", 1), 3)(agent, 3)[0] == 0
    assert Evaluator(Task("CartPole-v1", 1, max_steps=5, solved_at=5), 3)(agent, 3) == (1, 5)


@pytest.mark.parametrize("name", CURRICULA)
def test_built_in_curricula_share_one_observation_space(name):
    for task in load_experiment(name).tasks:
        assert task.make().reset(seed=0)[0].shape == (7, 7, 5)
