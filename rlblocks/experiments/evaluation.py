"""Greedy episodes on fixed seeds."""

import numpy as np

from rlblocks.experiments.agent import Agent
from rlblocks.experiments.tasks import Task

_SIDE_BY_SIDE = 25  # environments that share a forward pass
_FIRST_SEED = 1_000_000


class Evaluator:
    """Plays one task in environments of its own, so that training is not disturbed."""

    def __init__(self, task: Task, most_episodes: int) -> None:
        self._envs = [task.make() for _ in range(min(most_episodes, _SIDE_BY_SIDE))]
        spec = self._envs[0].unwrapped.spec
        self._solved_at = task.solved_at
        if self._solved_at is None and spec is not None:
            self._solved_at = spec.reward_threshold

    def __call__(self, agent: Agent, episodes: int) -> tuple[float, float]:
        """The share of successes, and the mean return."""
        seeds, width = range(_FIRST_SEED, _FIRST_SEED + episodes), len(self._envs)
        waves = [self._play(agent, seeds[i : i + width]) for i in range(0, episodes, width)]
        returns = np.concatenate(waves)
        solved = returns > 0 if self._solved_at is None else returns >= self._solved_at
        return float(solved.mean()), float(returns.mean())

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _play(self, agent: Agent, seeds: range) -> list[float]:
        returns = [0.0] * len(seeds)
        playing = {i: self._envs[i].reset(seed=seed)[0] for i, seed in enumerate(seeds)}
        while playing:
            actions = np.asarray(agent.act(np.array(list(playing.values()))))
            for i, action in zip(list(playing), actions, strict=True):
                playing[i], reward, terminated, truncated, _ = self._envs[i].step(action)
                returns[i] += float(reward)
                if terminated or truncated:
                    del playing[i]
        return returns
