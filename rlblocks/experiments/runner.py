"""Runs what an experiment still lacks, and saves each run as it ends."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from rlblocks.experiments.experiment import Experiment
from rlblocks.experiments.names import count
from rlblocks.experiments.results import FILE_NAME, Results
from rlblocks.experiments.training import check, train
from rlblocks.experiments.workers import Progress, run_jobs
from rlblocks.extras import import_extra

if sys.platform != "win32":
    import fcntl


def run(
    experiment: Experiment,
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    progress: bool = True,
) -> Results:
    """Trains every buffer on every seed, in `workers` processes (default: one for each core).

    `out`/results.json is written as each run ends, and runs already in it are skipped. Returns
    the runs that `experiment` asks for. Raises ValueError or TypeError, before any training, for
    a bad setting or if `out` holds runs with other settings; and RuntimeError if a worker fails.
    """
    workers = _cores() if workers is None else count(workers, "workers")
    tqdm = import_extra("tqdm.auto", "experiments").tqdm
    # Through JSON, so that they compare equal to saved ones.
    results = Results(json.loads(json.dumps(experiment.settings())))
    check(
        experiment,
        [*experiment.buffers, *[experiment.scratch_buffer] * experiment.forward_transfer],
    )
    with ExitStack() as stack:
        path = None if out is None else Path(out).expanduser() / FILE_NAME
        if path:
            stack.enter_context(_claim(path.parent))
            results = _resume(path, results.settings) if path.exists() else results
            results.save(path)  # An unwritable folder shows now, not after the first run.
        jobs = list(_missing(experiment, results))
        steps = sum(job.args[0].total_steps for job in jobs)
        hidden = not (progress and jobs)
        bar = stack.enter_context(tqdm(total=steps, unit="step", unit_scale=True, disable=hidden))
        names = list(results.settings["buffers"])
        for record in stack.enter_context(closing(run_jobs(jobs, workers, bar.update))):
            (results.runs if "buffer" in record else results.scratch).append(record)
            results.runs.sort(key=lambda run: (names.index(run["buffer"]), run["seed"]))
            results.scratch.sort(key=lambda run: (run["task"], run["seed"]))
            if path:
                results.save(path)
    return results.select([recipe.name for recipe in experiment.buffers], experiment.seeds)


def _missing(experiment: Experiment, results: Results) -> Iterator[partial[dict[str, Any]]]:
    """Seed by seed, so that an interrupted experiment still compares all its buffers."""
    finished = {(run["buffer"], run["seed"]) for run in results.runs}
    references = {(run["task"], run["seed"]) for run in results.scratch}
    for seed in experiment.seeds:
        for recipe in experiment.buffers:
            if (recipe.name, seed) not in finished:
                one = attrs.evolve(experiment, buffers=[recipe])
                yield partial(_job, one, {"buffer": recipe.name, "seed": seed})
        for task in range(1, len(results.tasks)):
            if experiment.forward_transfer and (task, seed) not in references:
                yield partial(_job, experiment.from_scratch(task), {"task": task, "seed": seed})


def _job(experiment: Experiment, label: dict[str, Any], progress: Progress) -> dict[str, Any]:
    try:
        return {**label, **train(experiment, experiment.buffers[0], label["seed"], progress)}
    except Exception as error:
        error.add_note(f"in the run of {experiment.buffers[0].name} with seed {label['seed']}")
        raise


def _resume(path: Path, settings: dict[str, Any]) -> Results:
    saved = Results.load(path)
    if not saved.runs and not saved.scratch:
        return Results(settings)
    # Buffers may be added; one that has runs may not change.
    ran = {name: saved.settings["buffers"][name] for name in saved.buffers}
    before = {**saved.settings, "buffers": {**settings["buffers"], **ran}}
    after = {**settings, "buffers": {**ran, **settings["buffers"]}}
    if changes := list(_changes(before, after, "")):
        raise ValueError(
            f"{path} holds runs with other settings ({'; '.join(changes[:3])}): "
            "choose another output folder, or delete that file"
        )
    return attrs.evolve(saved, settings=after)


def _changes(before: Any, after: Any, where: str) -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            yield from _changes(before.get(key, "unset"), after.get(key, "unset"), f"{where}.{key}")
    elif before != after:
        yield f"{where[1:]} was {str(before)[:60]}, is now {str(after)[:60]}"


@contextmanager
def _claim(folder: Path) -> Iterator[None]:
    """Keeps a second experiment, which would overwrite this one's runs, out of `folder`."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"the output folder {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if sys.platform != "win32":
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another experiment is writing to {folder}") from None
            except OSError:
                pass  # Some network file systems have no locks.
        yield


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
