"""Runs what an experiment still lacks, and saves each run as it ends."""

import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from rlblocks.experiments.experiment import Experiment
from rlblocks.experiments.learner import is_divergence
from rlblocks.experiments.names import count
from rlblocks.experiments.plan import Entry, entries
from rlblocks.experiments.records import Record, method_of
from rlblocks.experiments.results import FILE_NAME, Results
from rlblocks.experiments.resuming import resume
from rlblocks.experiments.training import train
from rlblocks.experiments.trial import check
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
    """Trains every method on every seed, in `workers` processes (default: one for each core).

    `out`/results.json is written as each run ends, and runs already in it are skipped. Returns
    the runs that `experiment` asks for. One that diverges goes to `Results.failures`, with a
    warning. Raises ValueError or TypeError, before any training, for a bad setting or if `out`
    holds runs with other settings; and RuntimeError if a worker fails.
    """
    workers = _cores() if workers is None else count(workers, "workers")
    tqdm = import_extra("tqdm.auto", "experiments").tqdm
    # Through JSON, so that they compare equal to saved ones.
    results = Results(json.loads(json.dumps(experiment.settings())))
    planned = entries(experiment)
    check(planned)
    with ExitStack() as stack:
        path = None if out is None else Path(out).expanduser() / FILE_NAME
        if path:
            stack.enter_context(_claim(path.parent))
            results = resume(path, results.settings) if path.exists() else results
            results.save(path)  # An unwritable folder shows now, not after the first run.
        jobs = list(_missing(planned, experiment.seeds, results))
        steps = sum(job.args[0].experiment.total_steps for job in jobs)
        hidden = not (progress and jobs)
        bar = stack.enter_context(tqdm(total=steps, unit="step", unit_scale=True, disable=hidden))
        for record in stack.enter_context(closing(run_jobs(jobs, workers, bar.update))):
            _file(results, record)
            if path:
                results.save(path)
    names = [entry.label["buffer"] for entry in planned if "buffer" in entry.label]
    results = results.select(names, experiment.seeds)
    for failure in results.failures:
        name = failure.get("buffer") or f"{results.tasks[failure['task']]} from scratch"
        message = f"the run of {name} with seed {failure['seed']} diverged: {failure['error']}"
        warnings.warn(message, stacklevel=2)
    return results


def _missing(
    planned: list[Entry], seeds: tuple[int, ...], results: Results
) -> Iterator[partial[Record]]:
    """Seed by seed, so that an interrupted experiment still compares all its methods."""
    records = [*results.runs, *results.scratch, *results.failures]
    done = [{run["seed"] for run in records if entry.is_done_by(run)} for entry in planned]
    for seed in seeds:
        for entry, finished in zip(planned, done, strict=True):
            if seed not in finished:
                yield partial(_job, entry, seed)


def _job(entry: Entry, seed: int, progress: Progress) -> Record:
    label = {**entry.label, "seed": seed}
    try:
        return {**label, **train(entry.experiment, seed, progress)}
    except Exception as error:
        if is_divergence(error):  # The same seed would diverge again, so a rerun skips it.
            return {**label, "error": str(error)[:500]}
        error.add_note(f"in the run of {entry.method.name} with seed {seed}")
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
