"""The handle that collectors hold."""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from multiprocessing import parent_process
from multiprocessing.util import Finalize, is_exiting
from typing import Any, Self

import numpy as np
from torch import Tensor

from rlblocks.blocks.evictions import FIFO
from rlblocks.blocks.readers import FrameStack
from rlblocks.checks import optional, whole_number
from rlblocks.state.time_fields import TimeFields
from rlblocks.writers.channel import Address
from rlblocks.writers.sender import Sender
from rlblocks.writers.server import serve


class Writer:
    """Writes to a buffer from any process of its machine. `Buffer.writer` makes one.

    Pass it to a child process, started by any method. Its calls are those of the buffer, but are
    queued: they copy their rows, return no ids, and wait only while the queue is full. Each copy
    of it is a writer of its own, whose episodes are cut when it is dropped or its process ends.

    What the buffer raises for a call is raised by that call, a later one or `flush`. That call's
    episodes are cut, and all other calls stand. Every method raises `ConnectionError` once the
    buffer or its process is gone.

    Args:
        buffer: Any object with thread-safe `extend(rows, streams)` and `end_episode(streams)`.
        stream: With a number, its stream `j` is the buffer's `stream + j`. By default each of its
            streams is one that nobody else writes to.
        merges: Whether one `extend` may stand for several queued calls, which is far faster for
            small ones. The buffer's `extend` must then change nothing when it raises, or give
            the error the attribute `rows_were_added = True`.
    """

    def __init__(self, buffer: Any, stream: int | None = None, *, merges: bool = False) -> None:
        for method in ("extend", "end_episode"):
            if not hasattr(buffer, method):
                raise TypeError(f"expected a buffer with {method}, got {type(buffer).__name__}")
        self._stream = optional(whole_number)("stream", stream, 0)
        self._first = self._stream or 0
        self._declared_fields = dict(getattr(buffer, "declared_fields", {}))
        # Users' blocks stay behind, as they may be large or refuse to be pickled.
        self._capacity = getattr(buffer, "capacity", None)
        self._eviction = FIFO() if isinstance(getattr(buffer, "eviction", None), FIFO) else None
        readers = getattr(buffer, "readers", None)
        self._time_fields = getattr(buffer, "time_fields", None) or TimeFields()
        self._tracks_episodes = getattr(buffer, "tracks_episodes", True)
        self._readers = readers and tuple(each for each in readers if type(each) is FrameStack)
        self._address = serve(buffer, merges).address

    @property
    def stream(self) -> int | None:
        """The buffer's number for this writer's stream 0, if one was given."""
        return self._stream

    @property
    def declared_fields(self) -> dict[str, Any]:
        """The buffer's `fields=`, which tells a collector what is stored as a whole object."""
        return dict(self._declared_fields)

    @property
    def capacity(self) -> int | None:
        """The buffer's capacity, if it has one."""
        return self._capacity

    @property
    def eviction(self) -> FIFO | None:
        """The buffer's policy if that is `FIFO`, which tells a loader what would overflow."""
        return self._eviction

    @property
    def readers(self) -> tuple[FrameStack, ...] | None:
        """The `FrameStack` among the buffer's readers, for a recorder; `None` if it shows none."""
        return self._readers

    @property
    def time_fields(self) -> TimeFields:
        """The buffer's, which tell a loader whether observations must follow one another."""
        return self._time_fields

    @property
    def tracks_episodes(self) -> bool:
        """Whether the buffer joins steps."""
        return self._tracks_episodes

    def add(self, row: Mapping[str, Any], stream: int = 0) -> None:
        """Queues one row: a mapping, nested or not, of tensors, arrays or numbers."""
        number = self._in_buffer(stream)
        if type(number) is not int:
            raise ValueError(f"stream must be one int, got {stream!r}")
        self._run(Sender.send, "add", number, {"rows": row})

    def extend(self, rows: Any, streams: Any = None, *, mask: Any = None) -> None:
        """Queues rows `[n, ...]` in time order, which arrive together or not at all.

        `streams` is an int or one a row, 0 by default. Rows where the bool `mask` `[n]` is false
        are ignored.
        """
        arguments = {"rows": rows} if mask is None else {"rows": rows, "mask": mask}
        numbers = self._first if streams is None else self._in_buffer(streams)
        self._run(Sender.send, "extend", numbers, arguments)

    def end_episode(self, streams: Any = None, *, discard: bool = False) -> None:
        """Queues a cut of these streams' episodes; by default of all that this writer has written.

        With `discard`, steps that still wait outside the capacity are dropped instead of added.
        """
        numbers = None if streams is None else self._in_buffer(streams)
        self._run(Sender.send, "end_episode", numbers, {"discard": True} if discard else {})

    def flush(self) -> None:
        """Returns once the buffer has taken everything that this copy of the writer queued."""
        self._run(Sender.flush)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()

    def __repr__(self) -> str:
        return f"Writer(stream={self._stream})"

    def _in_buffer(self, streams: Any) -> int | np.ndarray:
        if type(streams) is int and streams >= 0:
            return self._first + streams
        if isinstance(streams, Tensor):
            streams = streams.numpy(force=True)
        numbers = np.asarray(sorted(streams) if isinstance(streams, set | frozenset) else streams)
        if numbers.size and numbers.dtype.kind not in "iu":
            raise TypeError(f"streams must be integers, got {numbers.dtype}")
        numbers = numbers.astype(np.int64)
        if numbers.ndim > 1:
            raise ValueError(f"streams must be one int or a list, got shape {list(numbers.shape)}")
        if numbers.size and numbers.min() < 0:
            raise ValueError(f"streams must not be negative, got {numbers.min()}")
        return numbers + self._first if numbers.ndim else int(numbers) + self._first

    def _run(self, method: Callable[..., None], *arguments: Any) -> None:
        if (link := _links.get(self)) is None:
            link = _links.setdefault(self, _Link(self._address, self._stream is None))
            # Unlike atexit, this runs in forked children too. It comes before our servers' end.
            Finalize(self, link.leave, exitpriority=2)
        link.run(method, *arguments)


class _Link:
    """The connection of one copy of a handle. It ends with that copy, or with the process."""

    def __init__(self, address: Address, takes_free_streams: bool) -> None:
        self._address, self._takes_free_streams = address, takes_free_streams
        self._sender: Sender | None = None
        self._lock = threading.RLock()

    def run(self, method: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            try:
                self._sender = self._sender or Sender(self._address, self._takes_free_streams)
                method(self._sender, *arguments)
            except BaseException as error:
                # An interrupt may have left half a message. The next call connects anew.
                self._disconnect()
                if isinstance(error, ConnectionError | FileNotFoundError):
                    # An owner that exits ends its daemon children next: spare them a traceback.
                    time.sleep(0.2)
                    raise ConnectionError(
                        "this writer's buffer is gone: it was dropped, or its process has ended"
                    ) from None
                raise
            self._sender.raise_refusal()

    def leave(self) -> None:
        with self._lock:
            # In the buffer's own process, the garbage collector may be holding up the buffer.
            if self._sender is not None and (is_exiting() or self._address.pid != os.getpid()):
                with contextlib.suppress(ConnectionError):
                    self._sender.flush(leaving=True)
                if self._sender.has_refusal and is_exiting() and parent_process() is not None:
                    Finalize(None, _fail, exitpriority=-1000)  # after all else has been tidied
            self._disconnect()

    def _disconnect(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.close()


def _fail() -> None:
    """An exception in a finalizer would leave the exit status at 0."""
    try:
        print("this collector fails, as its buffer refused one of its calls", file=sys.stderr)
        sys.stdout.flush()
    finally:
        os._exit(1)


_links: weakref.WeakKeyDictionary[Writer, _Link] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_links.clear)
