"""A user's environments, buffers and agents, none of which inherits from ours."""

import os
import random
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

from rlblocks import presets
from rlblocks.experiments import Experiment, Task


class Guess(gym.Env):
    """One step: shown which of two cues is on, name it. Each `kind` has cues of its own."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, kind=0, size=4):
        self.kind, self.observation_space = kind, gym.spaces.Box(0, 1, (size,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.obs = np.eye(*self.observation_space.shape, dtype="f")[2 * self.kind + self.cue]
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.cue), True, False, {}


class ListBuffer:
    def __init__(self, size):
        self.size, self.rows, self.updates = size, [], []

    def add(self, row):
        self.rows = [*self.rows, row][-self.size :]

    def sample(self, batch_size):
        rows = random.choices(self.rows, k=batch_size)
        fields = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        return SimpleNamespace(**fields, ids=np.arange(batch_size), weights=np.ones(batch_size))

    def update_items(self, ids, values):
        self.updates.append(values["surprise"])


class AlwaysFirst:
    def __init__(self, observation_space, action_space):
        pass

    def explore(self, obs, step):
        return 0

    def act(self, obs):
        return np.zeros(len(obs), int)

    def learn(self, batch):
        return None


def logged(capacity, seed):
    """FIFO that notes each seed in the file $TOY_LOG, and fails on the seed $TOY_FAIL."""
    if "TOY_LOG" in os.environ:
        with Path(os.environ["TOY_LOG"]).open("a") as log:
            print(seed, os.getpid(), file=log)
    if os.environ.get("TOY_FAIL") == str(seed):
        raise ZeroDivisionError("the toy broke")
    return presets.fifo(capacity, seed=seed)


def tiny(steps=40, **changes):
    settings = {
        "tasks": [Task(Guess, steps, name=f"guess {k}", options={"kind": k}) for k in (0, 1)],
        "methods": ["fifo"],
        "agent": {"hidden": [8], "learning_rate": 0.02, "epsilon_steps": 40},
        "capacity": 20,
        "batch_size": 8,
        "learning_starts": 8,
        "evaluation_episodes": 10,
        "curve_episodes": 4,
        "curve_points": 2,
        "forward_transfer": False,
    }
    return Experiment(**{**settings, **changes})
