"""One run: one agent, one buffer and one seed through a curriculum."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rlblocks.experiments.agent import Agent, find_field
from rlblocks.experiments.evaluation import Evaluator
from rlblocks.experiments.experiment import Experiment
from rlblocks.experiments.recipes import Recipe

_TRIAL_STEPS = 10


def train(
    experiment: Experiment, recipe: Recipe, seed: int, progress: Callable[[int], object]
) -> dict[str, Any]:
    """The record of one run. `progress` hears how many more steps are done."""
    tasks = experiment.distinct_tasks()
    most_episodes = max(experiment.evaluation_episodes, experiment.curve_episodes)
    with _reproducible(seed), ExitStack() as stack:
        envs = [stack.enter_context(task.make()) for task in tasks]
        evaluators = [stack.enter_context(closing(Evaluator(t, most_episodes))) for t in tasks]
        agent, buffer = _build(experiment, recipe, envs[0], seed)
        points = []

        def measure(step: int, episodes: int) -> dict[str, Any]:
            success, returns = zip(*(play(agent, episodes) for play in evaluators), strict=True)
            memory = _rows_by_task(buffer, len(tasks)) if step else [0] * len(tasks)
            points.append(
                {"steps": step, "success": [*success], "returns": [*returns], "memory": memory}
            )
            return points[-1]

        measure(0, experiment.curve_episodes)
        step, stage_ends = 0, []
        for stage, (task, steps) in enumerate(experiment.stages()):
            env_seed = int(np.random.SeedSequence([seed, stage]).generate_state(1)[0])
            rows, start = _play(envs[task], agent, task, env_seed), step
            marks = np.linspace(0, steps, min(experiment.curve_points, steps) + 1).round()
            for length in np.diff(marks).astype(int).tolist():
                for _ in range(length):
                    _store(buffer, next(rows))
                    step += 1
                    if step >= experiment.learning_starts and step % experiment.update_every == 0:
                        _update(agent, buffer, experiment.batch_size)
                if step < start + steps:
                    measure(step, experiment.curve_episodes)
                progress(length)
            if hasattr(buffer, "end_episode"):
                buffer.end_episode()
            stage_ends.append(measure(step, experiment.evaluation_episodes))
    return {
        "success": [point["success"] for point in stage_ends],
        "returns": [point["returns"] for point in stage_ends],
        "curve": {key: [point[key] for point in points] for key in points[0]},
    }


def check(experiment: Experiment, recipes: list[Recipe]) -> None:
    """Builds and tries all that a run would, so that a mistake shows before any training."""
    tasks = experiment.distinct_tasks()
    with _reproducible(0), ExitStack() as stack:
        envs = [stack.enter_context(task.make()) for task in tasks]
        for task, env in zip(tasks, envs, strict=True):
            env.reset(seed=0)
            if _spaces(env) != _spaces(envs[0]):
                raise ValueError(
                    f"one agent plays every task, but {tasks[0].label} has {_spaces(envs[0])} "
                    f"and {task.label} has {_spaces(env)}"
                )
        for recipe in recipes:
            agent, buffer = _build(experiment, recipe, envs[0], 0)
            try:  # Some mistakes, such as a misspelt field, show only with data.
                for row in islice(_play(envs[0], agent, 0, 0), _TRIAL_STEPS):
                    _store(buffer, row)
                if hasattr(buffer, "can_sample"):  # Others may need more rows to sample.
                    _update(agent, buffer, min(experiment.batch_size, _TRIAL_STEPS // 2))
            except ValueError as error:
                raise ValueError(f"{recipe.name}: {error}") from error


def _spaces(env: gym.Env) -> str:
    obs = env.observation_space
    return f"{obs.dtype} observations of shape {obs.shape} and actions {env.action_space}"


def _build(experiment: Experiment, recipe: Recipe, env: gym.Env, seed: int) -> tuple[Agent, Any]:
    agent = experiment.agent.build(env.observation_space, env.action_space, seed=seed)
    _require(agent, f"agent {experiment.agent.name!r}", "explore", "act", "learn")
    # The capacity goes first, under whatever name, unless the user has bound it already.
    first = next(iter(inspect.signature(recipe.factory).parameters.values()), None)
    by_position = first and first.kind < first.KEYWORD_ONLY and first.name not in recipe.options
    args = [experiment.capacity] if by_position and first and first.name != "seed" else []
    offers = {} if args else {"capacity": experiment.capacity}
    offers["total_steps"] = experiment.total_steps
    buffer = recipe.build(*args, **offers, seed=seed, agent=agent)
    _require(buffer, f"buffer {recipe.name!r}", "add or extend", "sample", "update_items")
    return agent, buffer


def _require(thing: Any, name: str, *methods: str) -> None:
    for method in methods:
        if not any(hasattr(thing, choice) for choice in method.split(" or ")):
            raise TypeError(f"{name} gave a {type(thing).__name__}, which has no method {method}")


def _play(env: gym.Env, agent: Agent, task: int, seed: int) -> Iterator[dict[str, Any]]:
    # Observations are copied, since an environment may reuse its array.
    obs, step = np.array(env.reset(seed=seed)[0]), 0
    while True:
        action = agent.explore(obs, step)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        next_obs = np.array(next_obs)
        yield {
            "obs": obs,
            "action": action,
            "reward": float(reward),
            "next_obs": next_obs,
            "terminated": bool(terminated),
            "truncated": bool(truncated),
            "task": task,
        }
        obs, step = np.array(env.reset()[0]) if terminated or truncated else next_obs, step + 1


def _store(buffer: Any, row: dict[str, Any]) -> None:
    if hasattr(buffer, "add"):
        buffer.add(row)
    else:
        buffer.extend({name: torch.as_tensor(value)[None] for name, value in row.items()})


def _update(agent: Agent, buffer: Any, batch_size: int) -> None:
    if hasattr(buffer, "can_sample") and not buffer.can_sample(1):
        return
    batch = buffer.sample(batch_size)
    td_error = agent.learn(batch)
    if td_error is not None and "surprise" in getattr(buffer, "columns", ["surprise"]):
        ids = find_field(batch, "ids")
        if ids is not None:
            buffer.update_items(ids, {"surprise": abs(td_error)})


def _rows_by_task(buffer: Any, tasks: int) -> list[int] | None:
    if not hasattr(buffer, "contents"):
        return None
    if hasattr(buffer, "__len__") and len(buffer) == 0:
        return [0] * tasks
    held = find_field(buffer.contents(), "task")
    if held is None:
        return None
    return torch.as_tensor(held).flatten().long().bincount(minlength=tasks).tolist()


@contextmanager
def _reproducible(seed: int) -> Iterator[None]:
    """Seeds the global generators, which a user's code may draw from, and restores them after."""
    threads, numpy_state = torch.get_num_threads(), np.random.get_state()
    python_state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.set_num_threads(1)  # The number of threads changes how sums round.
            torch.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
