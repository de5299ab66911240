"""One run: one agent, one buffer and one seed through a curriculum."""

import random
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import attrs
import numpy as np
import torch

from rlblocks.experiments.evaluation import evaluate
from rlblocks.experiments.learner import Learner, require_finite
from rlblocks.experiments.plan import Run
from rlblocks.experiments.rollout import Rollout
from rlblocks.experiments.snapshots import Snapshots

Point = dict[str, Any]  # steps, and by task the success, the returns and the rows held
Report = Callable[[Point], object]


@attrs.define
class _State:
    """All that a run needs to go on from its last point."""

    learner: Learner
    points: list[Point] = attrs.field(factory=list)
    rollout: Any = None  # the state of the environments, within a stage
    generators: Any = None


class _CannotResumeError(Exception):
    pass


def train(run: Run, snapshots: Snapshots, report: Report) -> dict[str, Any]:
    """The record of a run, which goes on from its snapshot if it has one.

    `report` hears each point of the curve. Raises FloatingPointError if the run diverges.
    """
    try:
        points = _train(run, snapshots.load(), snapshots, report)
    except _CannotResumeError:
        points = _train(run, None, snapshots, report)
    ends = np.cumsum([steps for _, steps in run.experiment.stages(run.seed)])
    stage_ends = [point for point in points if point["steps"] in ends]
    return {
        "success": [point["success"] for point in stage_ends],
        "returns": [point["returns"] for point in stage_ends],
        "curve": {key: [point[key] for point in points] for key in points[0]},
    }


def _train(run: Run, saved: _State | None, snapshots: Snapshots, report: Report) -> list[Point]:
    experiment, tasks = run.experiment, run.experiment.distinct_tasks()
    with reproducible(run.seed):
        state = saved or _State(Learner(run))
        learner = state.learner

        def measure(episodes: int, rollout: Rollout | None = None) -> None:
            scores = (evaluate(learner.agent, task, episodes, experiment.score) for task in tasks)
            success, returns = zip(*scores, strict=True)
            require_finite("the returns", returns)
            point = {"steps": learner.steps, "success": [*success], "returns": [*returns]}
            state.points.append({**point, "memory": learner.rows_by_task(len(tasks))})
            state.rollout, state.generators = rollout and rollout.state(), _generators()
            if 0 < learner.steps < experiment.total_steps:
                snapshots.save(state)
            report(state.points[-1])

        for point in state.points:
            report(point)
        if saved:
            _set_generators(saved.generators)
        else:
            measure(experiment.curve_episodes)
        end = 0
        for stage, (task, steps) in enumerate(experiment.stages(run.seed)):
            start, end = end, end + steps
            if end <= learner.steps:
                continue
            with closing(Rollout(tasks[task], experiment.envs, [run.seed, stage], steps)) as envs:
                if learner.steps == start:
                    learner.start_stage(task)
                elif not envs.replay(state.rollout) or not _same_generators(state.generators):
                    raise _CannotResumeError
                marks = np.linspace(start, end, min(experiment.curve_points, steps) + 1).round()
                for mark in marks[marks > learner.steps].astype(int).tolist():
                    learner.play(envs, mark - learner.steps)
                    if mark < end:
                        measure(experiment.curve_episodes, envs)
            learner.end_stage()
            measure(experiment.evaluation_episodes)
    return state.points


@contextmanager
def reproducible(seed: int) -> Iterator[None]:
    """Seeds the global generators, which a user's code may draw from, and restores them after."""
    threads, generators = torch.get_num_threads(), _generators()
    flushes = bool(torch.tensor(1e-30) * 1e-10 == 0)
    try:
        torch.set_num_threads(1)  # The number of threads changes how sums round.
        torch.set_flush_denormal(True)  # Adam's moments of unused weights would turn slow.
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(flushes)
        _set_generators(generators)


def _generators() -> tuple[Any, ...]:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), gpus


def _set_generators(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    torch.cuda.set_rng_state_all(states[3])


def _same_generators(states: tuple[Any, ...]) -> bool:
    """False if replaying drew from a global generator, which the agent shared at the time."""
    python, numpy, cpu, _ = _generators()
    same_numpy = all(map(np.array_equal, numpy, states[1]))
    return python == states[0] and same_numpy and torch.equal(cpu, states[2])
