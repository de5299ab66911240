"""Greedy episodes on fixed seeds."""

import warnings
from contextlib import ExitStack

import gymnasium as gym
import numpy as np

from rlblocks.experiments.agent import Agent, as_array
from rlblocks.experiments.tasks import FALLBACK_MAX_STEPS, Task

_SIDE_BY_SIDE = 32  # environments that share a forward pass
_FIRST_SEED = 1_000_000


def evaluate(agent: Agent, task: Task, episodes: int, score: str) -> tuple[float, float]:
    """The share of successes, and the mean return.

    With the `score` "info:KEY", an episode is a success if `info[KEY]` is true at any step. The
    environments are new, since some carry state over a reset, and a resumed run would lack it.
    """
    seeds, key = range(_FIRST_SEED, _FIRST_SEED + episodes), score.partition(":")[2]
    with ExitStack() as stack:
        envs = [stack.enter_context(task.make()) for _ in seeds[:_SIDE_BY_SIDE]]
        waves = (seeds[at : at + len(envs)] for at in range(0, episodes, len(envs)))
        returns, solved = np.concatenate([_play(agent, task, envs, w, key) for w in waves], axis=1)
        solved_at = success_threshold(task, envs[0])
    if not key:
        solved = returns > 0 if solved_at is None else returns >= solved_at
    return float(solved.mean()), float(returns.mean())


def _play(
    agent: Agent, task: Task, envs: list[gym.Env], seeds: range, key: str
) -> tuple[list[float], list[bool]]:
    returns, solved, steps = [0.0] * len(seeds), [False] * len(seeds), 0
    playing = {i: envs[i].reset(seed=seed)[0] for i, seed in enumerate(seeds)}
    while playing and steps != task.evaluation_steps:
        actions, steps = as_array(agent.act(np.array(list(playing.values())))), steps + 1
        for i, action in zip(list(playing), actions, strict=True):
            playing[i], reward, terminated, truncated, info = envs[i].step(action)
            returns[i] += float(reward)
            solved[i] |= bool(key and info.get(key, False))
            if terminated or truncated:
                del playing[i]
    if steps == FALLBACK_MAX_STEPS and not (task.max_steps or task.evaluation_steps):
        warnings.warn(
            f"{task.label} has no time limit, so its score is over {steps:,} steps; "
            "max_steps or evaluation_steps chooses another",
            stacklevel=1,
        )
    return returns, solved


def success_threshold(task: Task, env: gym.Env) -> float | None:
    """The return that solves the task; None stands for any above 0."""
    spec = env.unwrapped.spec
    return spec.reward_threshold if task.solved_at is None and spec else task.solved_at
