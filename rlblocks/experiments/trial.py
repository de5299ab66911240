"""Builds and tries all that the runs would, so that a mistake shows before any training."""

import warnings
from contextlib import ExitStack, closing

import attrs
import gymnasium as gym

from rlblocks.experiments.evaluation import success_threshold
from rlblocks.experiments.experiment import Experiment
from rlblocks.experiments.learner import Learner, is_divergence
from rlblocks.experiments.plan import Run
from rlblocks.experiments.rollout import Rollout
from rlblocks.experiments.tasks import Task
from rlblocks.experiments.training import reproducible

_TRIAL_STEPS = 10  # in each environment
_TRIAL_UPDATES = 3
_LONGEST_EPISODE = 1000


def check(experiment: Experiment, runs: list[Run]) -> None:
    """Raises ValueError or TypeError for what would fail, and warns of what may be in vain."""
    tasks = experiment.distinct_tasks()
    with reproducible(0), ExitStack() as stack:
        envs = [stack.enter_context(task.make()) for task in tasks]
        for task, env in zip(tasks, envs, strict=True):
            start = stack.enter_context(task.make(progress=0)) if task.drift else env
            for each in dict.fromkeys([env, start]):
                each.reset(seed=0)
                if _spaces(each) != _spaces(envs[0]):
                    raise ValueError(
                        f"one agent plays every task, but {tasks[0].label} has {_spaces(envs[0])} "
                        f"and {task.label} has {_spaces(each)}"
                    )
        # References differ only in their task, so one of each method will do.
        distinct = {(run.label.get("buffer"), run.label.get("reference")): run for run in runs}
        for run in distinct.values():
            _try(attrs.evolve(run, label=run.label | {"seed": 0}))
        last_update = experiment.total_steps // experiment.update_every * experiment.update_every
        if last_update < max(experiment.learning_starts, 1):
            raise ValueError(
                f"the agent would never train: a run has {experiment.total_steps} steps, with "
                f"learning_starts = {experiment.learning_starts} and "
                f"update_every = {experiment.update_every}"
            )
        for task, env in zip(tasks, envs, strict=True):
            if doubt := _why_unreachable(experiment, task, env):
                warnings.warn(f"{task.label} may never count as solved: {doubt}", stacklevel=3)


def _spaces(env: gym.Env) -> str:
    obs = env.observation_space
    return f"{obs.dtype} observations of shape {obs.shape} and actions {env.action_space}"


def _try(run: Run) -> None:
    """Some mistakes, such as a misspelt field, show only with data."""
    experiment, learner = run.experiment, Learner(run)
    task, steps = experiment.stages()[0][0], _TRIAL_STEPS * experiment.envs
    try:
        learner.start_stage(task)
        with closing(Rollout(experiment.distinct_tasks()[task], experiment.envs, [0], steps)) as at:
            learner.play(at, steps, learn=False)
        if hasattr(learner.buffer, "end_episode"):
            learner.buffer.end_episode()
        learner.rows_by_task(task + 1)
        if hasattr(learner.buffer, "can_sample"):  # Others may need more rows to sample.
            size = min(learner.batch_size, _TRIAL_STEPS // 2)
            if not any(learner.update(size) for _ in range(_TRIAL_UPDATES)):
                raise ValueError(
                    'the buffer ranks by "surprise", but the agent\'s learn returns no TD errors: '
                    "choose another agent, or a method without priorities"
                )
    except Exception as error:
        if is_divergence(error):
            return  # The run of that seed will record it.
        if not isinstance(error, ValueError):
            raise
        hint = ""
        if experiment.boundaries == "hidden" and "'task'" in str(error):
            hint = " (with hidden boundaries, transitions have no task)"
        raise ValueError(f"{run.method.name}: {error}{hint}") from error


def _why_unreachable(experiment: Experiment, task: Task, env: gym.Env) -> str | None:
    """Judges by one episode of random actions, so only plain cases are caught."""
    if experiment.score == "return":
        return None
    rewards, keys = [], set[str]()
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(_LONGEST_EPISODE):
        _, reward, terminated, truncated, info = env.step(env.action_space.sample())
        rewards.append(float(reward))
        keys |= info.keys()
        if terminated or truncated:
            break
    if (key := experiment.score.removeprefix("info:")) != experiment.score:
        seen = sorted(map(str, keys))
        return None if key in keys else f"a trial episode's info had no {key!r}, only {seen}"
    advice = 'set solved_at, or score = "return"'
    threshold, best = success_threshold(task, env), max(rewards)
    if 0 in rewards:
        return None  # A sparse reward gives no hint of its size.
    if threshold is None:
        return (
            f"that needs a return above 0, but rewards were negative; {advice}"
            if best < 0
            else None
        )
    registered = getattr(task.source, "max_episode_steps", None)
    limit = task.max_steps or registered or _LONGEST_EPISODE
    if task.solved_at is None and not (registered and limit < registered):
        return None  # Its authors have seen the threshold reached in that many steps.
    if max(best, best * limit) >= threshold:
        return None
    return (
        f"that needs a return of {threshold:g}, but episodes end after {limit} steps and the best "
        f"reward seen was {best:g}; {advice}"
    )
