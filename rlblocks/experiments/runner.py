"""Runs what an experiment still lacks, and saves each run as it ends."""

import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import attrs

from rlblocks.experiments.experiment import Experiment
from rlblocks.experiments.fingerprint import digest
from rlblocks.experiments.learner import is_divergence
from rlblocks.experiments.names import count
from rlblocks.experiments.plan import Run, identity, plan
from rlblocks.experiments.records import Record, method_of
from rlblocks.experiments.results import FILE_NAME, Results
from rlblocks.experiments.resuming import resume
from rlblocks.experiments.snapshots import Snapshots
from rlblocks.experiments.tasks import with_common_view
from rlblocks.experiments.tensorboard import logging_to
from rlblocks.experiments.training import Point, train
from rlblocks.experiments.trial import check
from rlblocks.experiments.workers import Progress, run_jobs
from rlblocks.extras import import_extra

if sys.platform != "win32":
    import fcntl

_SNAPSHOTS = "unfinished"


def run(
    experiment: Experiment,
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    progress: bool = True,
    tensorboard: bool = False,
) -> Results:
    """Trains every method on every seed, in `workers` processes (default: one for each core).

    `out`/results.json is written as each run ends, and runs already in it are skipped. One that
    was interrupted goes on from the last point of its curve. With `tensorboard`, the points are
    also logged to `out`/tensorboard. Returns the runs that `experiment` asks for. One that
    diverges goes to `Results.failures`, with a warning. Raises ValueError or TypeError, before any
    training, for a bad setting or if `out` holds runs with other settings or code; and
    RuntimeError if a worker fails.
    """
    workers = _cores() if workers is None else count("workers", workers)
    tqdm = import_extra("tqdm.auto", "experiments").tqdm
    folder = None if out is None else Path(out).expanduser()
    if tensorboard:
        import_extra("tensorboard", "tensorboard")
        if folder is None:
            raise ValueError("tensorboard needs a folder to write to: give out")
    experiment = attrs.evolve(experiment, tasks=with_common_view(experiment.tasks))
    # Through JSON, so that they compare equal to saved ones.
    results = Results(json.loads(json.dumps(experiment.settings())))
    planned = plan(experiment)
    check(experiment, planned)
    with ExitStack() as stack:
        if folder:
            stack.enter_context(_claim(folder))
            path = folder / FILE_NAME
            results = resume(path, results.settings) if path.exists() else results
            results.save(path)  # An unwritable folder shows now, not after the first run.
        done = set(map(identity, [*results.runs, *results.scratch, *results.failures]))
        missing = [each for each in planned if identity(each.label) not in done]
        files = {identity(r.label): folder and _snapshot_file(folder, results, r) for r in missing}
        logs = folder / "tensorboard" if folder and tensorboard else None
        jobs = [partial(_job, each, files[identity(each.label)], logs) for each in missing]
        steps = sum(each.experiment.total_steps for each in missing)
        hidden = not (progress and jobs)
        bar = stack.enter_context(tqdm(total=steps, unit="step", unit_scale=True, disable=hidden))
        for record in stack.enter_context(closing(run_jobs(jobs, workers, bar.update))):
            _file(results, record)
            if snapshot := files[identity(record)]:
                results.save(path)
                snapshot.unlink(missing_ok=True)
        if folder:
            with suppress(OSError):  # It is absent, or holds runs that were not asked for now.
                (folder / _SNAPSHOTS).rmdir()
    names = dict.fromkeys(each.label["buffer"] for each in planned if not each.is_reference)
    results = results.select(names, experiment.seeds)
    for failure in results.failures:
        name = failure.get("buffer") or f"{results.tasks[failure['task']]} from scratch"
        message = f"the run of {name} with seed {failure['seed']} diverged: {failure['error']}"
        warnings.warn(message, stacklevel=2)
    return results


def _snapshot_file(folder: Path, results: Results, run: Run) -> Path:
    """Named by all that decides the run, so that one with other settings never finds it."""
    own = results.settings["buffers"].get(method_of(run.label) or run.label.get("reference"))
    settings = results.settings | {"buffers": own, "capacity": run.capacity, "normalize": None}
    return folder / _SNAPSHOTS / f"{digest(json.dumps([settings, run.label], sort_keys=True))}.pt"


def _job(run: Run, snapshot: Path | None, logs: Path | None, progress: Progress) -> Record:
    reported = 0

    def report(point: Point) -> None:
        nonlocal reported
        log(point)
        progress(point["steps"] - reported)
        reported = point["steps"]

    try:
        with logging_to(logs, run) as log:
            return {**run.label, **train(run, Snapshots(snapshot), report)}
    except Exception as error:
        if is_divergence(error):  # The same seed would diverge again, so a rerun skips it.
            return {**run.label, "error": str(error)[:500]}
        error.add_note(f"in the run of {run.name} with seed {run.seed}")
        raise


def _file(results: Results, record: Record) -> None:
    """Adds `record` in an order that does not depend on which run ended first."""
    names = [None, *results.settings["buffers"]]

    def place(run: Record) -> tuple[int, ...]:
        name = method_of(run) or run.get("reference")
        position = names.index(name) if name in names else len(names)
        return position, run.get("capacity", 0), run.get("task", -1), run["seed"]

    finished = results.runs if "buffer" in record else results.scratch
    records = results.failures if "error" in record else finished
    records.append(record)
    records.sort(key=place)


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
