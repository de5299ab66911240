"""Runs jobs in processes of their own.

Unlike multiprocessing, loky takes lambdas and a notebook's functions, and never runs the user's
script again.
"""

import contextlib
import os
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from itertools import islice
from pickle import PicklingError
from typing import Any

from rlblocks.extras import import_extra

Progress = Callable[[int], object]
Job = Callable[[Progress], Any]

_to_parent: Any = None  # in a worker: its end of the pipe


def run_jobs(jobs: Sequence[Job], workers: int, progress: Progress) -> Generator[Any, None, None]:
    """Yields the result of each `job(progress)` as it ends. One worker is this process itself.

    After a job fails, those under way still end and are yielded; then RuntimeError is raised.
    """
    if (workers := min(workers, len(jobs))) <= 1:
        yield from (job(progress) for job in jobs)
        return
    loky = import_extra("loky", "experiments")
    ours, theirs = loky.backend.get_context().Pipe()
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_start, initargs=(theirs,), env={"OMP_NUM_THREADS": "1"}
    )
    waiting, running, errors = iter(jobs), set[Any](), list[BaseException]()
    try:
        while True:
            free = 0 if errors else workers - len(running)
            running |= {pool.submit(_work, job) for job in islice(waiting, free)}
            if not running:
                break
            ended, running = wait(running, 0.2, FIRST_COMPLETED)
            while ours.poll():
                progress(ours.recv())
            errors += [error for future in ended if (error := future.exception())]
            yield from (future.result() for future in ended if not future.exception())
    finally:
        ours.close()
        pool.shutdown(kill_workers=True)
        theirs.close()
    if errors and isinstance(errors[0], PicklingError):
        raise TypeError("cannot send the experiment to a worker: use one worker") from errors[0]
    if errors:
        cause = errors[0].__cause__ or errors[0]  # loky puts the worker's traceback there
        raise RuntimeError(f"a run failed in its worker process:\n{cause}")


def _start(pipe: Any) -> None:
    global _to_parent
    _to_parent = pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    warnings.filterwarnings("ignore", ".*installed without its C")  # The parent has said so.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """loky's workers would outlive a parent that is killed. Its end of the pipe does not."""
    with contextlib.suppress(EOFError, OSError):
        _to_parent.recv()
    os._exit(0)


def _work(job: Job) -> Any:
    return job(_to_parent.send)
