"""Runs jobs in processes of their own.

Unlike multiprocessing, this takes lambdas and a notebook's functions, never runs the user's
script again, and leaves no worker behind when the parent is killed.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any

import cloudpickle  # comes with Gymnasium

Progress = Callable[[int], object]
Job = Callable[[Progress], Any]

_START = (
    "import os, signal, sys;"
    "signal.signal(signal.SIGINT, signal.SIG_IGN);"  # The parent answers Ctrl-C.
    "channel = os.dup(1); os.dup2(2, 1);"  # Nothing printed may mix with the messages.
    f"sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve(channel)"
)


def run_jobs(jobs: Sequence[Job], workers: int, progress: Progress) -> Generator[Any, None, None]:
    """Yields the result of each `job(progress)` as it ends. One worker is this process itself.

    After a job fails, those under way still end and are yielded; then RuntimeError is raised.
    """
    if min(workers, len(jobs)) <= 1:
        yield from (job(progress) for job in jobs)
        return
    try:
        waiting = deque(cloudpickle.dumps(job) for job in jobs)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"cannot send the experiment to a worker ({error}): use one worker"
        ) from None
    messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        for _ in range(running := min(workers, len(jobs))):
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "OMP_NUM_THREADS": "1"},
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            threading.Thread(target=_drive, args=(process, waiting, messages), daemon=True).start()
        failures = []
        while running:
            kind, value = messages.get()
            if kind == "progress":
                progress(value)
            elif kind == "result":
                yield value
            elif kind == "failure":
                waiting.clear()
                failures.append(value)
            else:
                running -= 1
        if failures:
            raise RuntimeError(f"a run failed in its worker process:\n{failures[0]}")


def _drive(process: Any, waiting: deque[bytes], messages: queue.SimpleQueue) -> None:
    """Feeds one worker until no job is left, and passes on what it says."""
    try:
        with process.stdout, process.stdin, contextlib.suppress(IndexError):
            while True:
                pickle.dump(waiting.popleft(), process.stdin)
                process.stdin.flush()
                while (message := pickle.load(process.stdout))[0] == "progress":
                    messages.put(message)
                messages.put(message)
                if message[0] == "failure":
                    break
    except (EOFError, OSError, pickle.UnpicklingError):
        messages.put(("failure", f"the process ended with exit status {process.wait()}"))
    finally:
        messages.put(("done", None))


def _serve(descriptor: int) -> None:
    channel = os.fdopen(descriptor, "wb")

    def send(kind: str, value: Any) -> None:
        channel.write(pickle.dumps((kind, value)))
        channel.flush()

    with contextlib.suppress(EOFError, BrokenPipeError):  # The parent is finished, or gone.
        while True:
            job = pickle.load(sys.stdin.buffer)
            try:
                send("result", pickle.loads(job)(lambda steps: send("progress", steps)))
            except Exception:
                send("failure", traceback.format_exc())
