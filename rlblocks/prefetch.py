"""Draw batches in a background thread while the learner works."""

import atexit
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Generic, Self, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from rlblocks.checks import require_setting

T = TypeVar("T")

_EXIT_WAIT_SECONDS = 5.0


def prefetch(source: Iterable[T] | Callable[[], T], depth: int = 2) -> "Prefetcher[T]":
    """Iterate over `source` in order, with a thread keeping `depth` batches ready.

    `source` is an iterable, such as `buffer.epoch(64)`, or a function to call without end, such as
    `lambda: buffer.sample(64)`. An error in it is raised by the iterator, after the batches that
    came before. The thread stops at the end of the source, on `close()`, at the end of a `with`
    block, or when the iterator is dropped; batches drawn ahead are then discarded.

    Raises `ValueError` for a depth below 1 and `TypeError` for any other kind of source.
    """
    if isinstance(depth, bool) or not isinstance(depth, int) or depth < 1:
        raise ValueError(f"depth must be an int of at least 1, got {depth!r}")
    if isinstance(source, Iterable):
        return Prefetcher(iter(source).__next__, depth)
    if callable(source):
        return Prefetcher(source, depth)
    raise TypeError(
        "source must be an iterable of batches or a function such as "
        f"`lambda: buffer.sample(64)`, got {type(source).__name__}"
    )


class Prefetcher(Iterator[T]):
    """The iterator that `prefetch` returns. Also a context manager."""

    def __setattr__(self, name: str, value: Any) -> None:
        require_setting(self, Prefetcher, name, "call prefetch(source, depth) again")
        super().__setattr__(name, value)

    def __init__(self, draw: Callable[[], T], depth: int) -> None:
        self._worker = _Worker(draw, depth)
        # Only signals: the collector may run while this thread holds a lock that the source needs.
        weakref.finalize(self, self._worker.stop)
        self._worker.start()

    def __next__(self) -> T:
        worker = self._worker
        worker.orders.put(None)
        result = worker.results.get()
        if isinstance(result, BaseException):
            self.close()
            raise result
        batch, events = result
        for tensor, event in events:
            stream = torch.cuda.current_stream(tensor.device)
            stream.wait_event(event)
            tensor.record_stream(stream)  # or its memory could be reused while still being read
        return batch

    def close(self) -> None:
        """Stop the thread, and wait for the batch that it is drawing."""
        self._worker.stop()
        self._worker.join()
        with contextlib.suppress(Empty):
            while True:
                self._worker.results.get_nowait()
        self._worker.results.put(StopIteration())  # whoever takes this puts another

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Worker(threading.Thread, Generic[T]):
    """Draws one batch for each order. It never refers to its iterator, which can so be dropped."""

    def __init__(self, draw: Callable[[], T], depth: int) -> None:
        super().__init__(name="rlblocks-prefetch", daemon=True)
        self.draw = draw
        self.stopped = False
        self.orders: SimpleQueue[None] = SimpleQueue()
        self.results: SimpleQueue[tuple[T, list[Any]] | BaseException] = SimpleQueue()
        self.stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        for _ in range(depth):
            self.orders.put(None)

    def run(self) -> None:
        try:
            if self.stream is not None:
                torch.cuda.set_stream(self.stream)  # follow the work that the caller has queued
            while self.orders.get() is None and not self.stopped:
                self.results.put(_with_events(self.draw()))
            self.results.put(StopIteration())
        except BaseException as error:
            self.results.put(error)
        finally:
            del self.draw  # a finished iterator must not keep a buffer alive

    def stop(self) -> None:
        self.stopped = True
        self.orders.put(None)


def _with_events(batch: T) -> tuple[T, list[Any]]:
    """`batch`, and each of its CUDA tensors with an event that fires once it is written."""
    if not torch.cuda.is_initialized():
        return batch, []
    tensors = [x for x in tree_leaves(batch) if isinstance(x, torch.Tensor) and x.is_cuda]
    devices = {tensor.device for tensor in tensors}
    events = {device: torch.cuda.current_stream(device).record_event() for device in devices}
    return batch, [(tensor, events[tensor.device]) for tensor in tensors]


@atexit.register
def _stop_workers() -> None:
    # A daemon thread that is inside torch when the interpreter goes aborts the process.
    workers = [thread for thread in threading.enumerate() if isinstance(thread, _Worker)]
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.join(_EXIT_WAIT_SECONDS)
