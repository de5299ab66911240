"""Greedy episodes on fixed seeds."""

import gymnasium as gym
import numpy as np
from torch import Tensor

from rlblocks.experiments.agent import Agent
from rlblocks.experiments.tasks import Task

_SIDE_BY_SIDE = 25  # environments that share a forward pass
_FIRST_SEED = 1_000_000


class Evaluator:
    """Plays one task in environments of its own, so that training is not disturbed.

    With the `score` "info:KEY", an episode is a success if `info[KEY]` is true at any step.
    """

    def __init__(self, task: Task, most_episodes: int, score: str = "success") -> None:
        self._envs = [task.make() for _ in range(min(most_episodes, _SIDE_BY_SIDE))]
        self._solved_at = success_threshold(task, self._envs[0])
        self._key = score.partition(":")[2]

    def __call__(self, agent: Agent, episodes: int) -> tuple[float, float]:
        """The share of successes, and the mean return."""
        seeds, width = range(_FIRST_SEED, _FIRST_SEED + episodes), len(self._envs)
        waves = [self._play(agent, seeds[i : i + width]) for i in range(0, episodes, width)]
        returns, solved = np.concatenate(waves, axis=1)
        if not self._key:
            solved = returns > 0 if self._solved_at is None else returns >= self._solved_at
        return float(solved.mean()), float(returns.mean())

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _play(self, agent: Agent, seeds: range) -> tuple[list[float], list[bool]]:
        returns, solved = [0.0] * len(seeds), [False] * len(seeds)
        playing = {i: self._envs[i].reset(seed=seed)[0] for i, seed in enumerate(seeds)}
        while playing:
            actions = agent.act(np.array(list(playing.values())))
            actions = (
                actions.numpy(force=True) if isinstance(actions, Tensor) else np.asarray(actions)
            )
            for i, action in zip(list(playing), actions, strict=True):
                playing[i], reward, terminated, truncated, info = self._envs[i].step(action)
                returns[i] += float(reward)
                solved[i] |= bool(self._key and info.get(self._key, False))
                if terminated or truncated:
                    del playing[i]
        return returns, solved


def success_threshold(task: Task, env: gym.Env) -> float | None:
    """The return that solves the task; None stands for any above 0."""
    spec = env.unwrapped.spec
    return spec.reward_threshold if task.solved_at is None and spec else task.solved_at
