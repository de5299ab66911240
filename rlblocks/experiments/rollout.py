"""The environments of one stage of training."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rlblocks.experiments.tasks import Task

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Rollout:
    """`envs` new environments of `task`, which play `steps` steps between them.

    It logs the actions. Given those of an earlier rollout, `replay` brings the environments to
    where that one stood, which works for simulators that cannot be pickled.
    """

    def __init__(self, task: Task, envs: int, seed: Sequence[int], steps: int) -> None:
        self._task, self._length, self._seeds = task, steps, np.random.default_rng(seed)
        self._envs: dict[int, gym.Env] = {}
        self._obs: list[Any] = [None] * envs
        self.actions: list[Sequence[Any]] = []
        self.steps = 0

    def observe(self, count: int) -> list[np.ndarray]:
        """What the first `count` environments show; a new episode's start where one has ended."""
        for index in range(count):
            if self._obs[index] is None:
                self._obs[index] = self._reset(index)
        return self._obs[:count]

    def step(self, actions: Sequence[Any]) -> list[tuple[Any, ...]]:
        """One step of the first environments. Returns the `FIELDS` of each."""
        rows = []
        for index, action in enumerate(actions):
            next_obs, reward, terminated, truncated, _ = self._envs[index].step(action)
            next_obs = np.array(next_obs)  # An environment may reuse its array.
            flags = bool(terminated), bool(truncated)
            rows.append((self._obs[index], action, float(reward), next_obs, *flags))
            self._obs[index] = None if terminated or truncated else next_obs
        self.actions.append(actions)
        self.steps += len(actions)
        return rows

    def state(self) -> tuple[list[Sequence[Any]], list[Any]]:
        return self.actions, self._obs

    def replay(self, state: tuple[list[Sequence[Any]], list[Any]]) -> bool:
        """Goes to a `state`. False if the environments did not follow their seeds there."""
        for actions in state[0]:
            self.observe(len(actions))
            self.step(actions)
        return all(map(np.array_equal, self._obs, state[1]))

    def close(self) -> None:
        for env in self._envs.values():
            env.close()

    def _reset(self, index: int) -> np.ndarray:
        if index in self._envs and not self._task.drift:
            return np.array(self._envs[index].reset()[0])
        if index in self._envs:  # Made anew, since a constructor may derive more from an option.
            self._envs.pop(index).close()
        self._envs[index] = self._task.make(progress=self.steps / self._length)
        return np.array(self._envs[index].reset(seed=int(self._seeds.integers(2**32)))[0])
