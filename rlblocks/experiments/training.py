"""One run: one agent, one buffer and one seed through a curriculum."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import torch

from rlblocks.experiments.evaluation import Evaluator
from rlblocks.experiments.experiment import Experiment
from rlblocks.experiments.learner import Learner, require_finite
from rlblocks.experiments.rollout import transitions


def train(experiment: Experiment, seed: int, progress: Callable[[int], object]) -> dict[str, Any]:
    """The record of one run of the experiment's first method.

    `progress` hears how many more steps are done. Raises FloatingPointError if the run diverges.
    """
    tasks = experiment.distinct_tasks()
    most_episodes = max(experiment.evaluation_episodes, experiment.curve_episodes)
    with reproducible(seed), ExitStack() as stack:
        envs = [stack.enter_context(task.make()) for task in tasks]
        evaluators = [
            stack.enter_context(closing(Evaluator(task, most_episodes, experiment.score)))
            for task in tasks
        ]
        learner, points = Learner(experiment, envs[0], seed), []

        def measure(episodes: int) -> dict[str, Any]:
            success, returns = zip(
                *(play(learner.agent, episodes) for play in evaluators), strict=True
            )
            require_finite("the returns", returns)
            point = {"steps": learner.steps, "success": [*success], "returns": [*returns]}
            points.append({**point, "memory": learner.rows_by_task(len(tasks))})
            return points[-1]

        measure(experiment.curve_episodes)
        stage_ends = []
        for stage, (task, steps) in enumerate(experiment.stages()):
            env_seed = int(np.random.SeedSequence([seed, stage]).generate_state(1)[0])
            learner.start_stage(task)
            rows = transitions(tasks[task], envs[task], learner.explore, env_seed, steps)
            end = learner.steps + steps
            marks = np.linspace(0, steps, min(experiment.curve_points, steps) + 1).round()
            with closing(rows):
                for length in np.diff(marks).astype(int).tolist():
                    for _ in range(length):
                        learner.store(next(rows))
                        _update_if_due(experiment, learner)
                    if learner.steps < end:
                        measure(experiment.curve_episodes)
                    progress(length)
            learner.end_stage()
            stage_ends.append(measure(experiment.evaluation_episodes))
    return {
        "success": [point["success"] for point in stage_ends],
        "returns": [point["returns"] for point in stage_ends],
        "curve": {key: [point[key] for point in points] for key in points[0]},
    }


def _update_if_due(experiment: Experiment, learner: Learner) -> None:
    if learner.steps >= experiment.learning_starts and learner.steps % experiment.update_every == 0:
        for _ in range(experiment.gradient_steps):
            learner.update(experiment.batch_size)


@contextmanager
def reproducible(seed: int) -> Iterator[None]:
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
