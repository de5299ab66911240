"""The handle that collectors hold."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.util import Finalize
from typing import Any, Self

import numpy as np
from torch import Tensor

from rlblocks.checks import whole_number
from rlblocks.writers.channel import Address
from rlblocks.writers.sender import Sender
from rlblocks.writers.server import address_of


class Writer:
    """Writes to a buffer from any process of its machine. `Buffer.writer` makes one.

    Pass it to a child process, started by any method. Its calls are those of the buffer, but are
    queued: they copy their rows, return no ids, and wait only while the queue is full. Its streams
    count from `stream`, so its stream `j` is the buffer's `stream + j`.

    What the buffer raises for a call is raised by that call, a later one or `flush`. That call's
    episodes are cut, and all other calls stand. Every method raises `ConnectionError` once the
    buffer or its process is gone.

    Args:
        buffer: Any object with thread-safe `extend(rows, streams)` and `end_episode(streams)`.
        merges: Whether one `extend` may stand for several queued calls, which is far faster for
            small ones. The buffer's `extend` must then change nothing when it raises.
    """

    def __init__(self, buffer: Any, stream: int = 0, *, merges: bool = False) -> None:
        for method in ("extend", "end_episode"):
            if not hasattr(buffer, method):
                raise TypeError(f"expected a buffer with {method}, got {type(buffer).__name__}")
        self._stream = whole_number("stream", stream, 0)
        self._declared_fields = dict(getattr(buffer, "declared_fields", {}))
        self._address = address_of(buffer, merges)

    @property
    def stream(self) -> int:
        """The buffer's number for this writer's stream 0."""
        return self._stream

    @property
    def declared_fields(self) -> dict[str, Any]:
        """The buffer's `fields=`, which tells a collector what is stored as a whole object."""
        return dict(self._declared_fields)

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
        numbers = self._stream if streams is None else self._in_buffer(streams)
        self._run(Sender.send, "extend", numbers, arguments)

    def end_episode(self, streams: Any = None, *, discard: bool = False) -> None:
        """Queues a cut of these streams' episodes; by default of all that this writer has written.

        With `discard`, steps that still wait outside the capacity are dropped instead of added.
        """
        numbers = None if streams is None else self._in_buffer(streams)
        self._run(Sender.send, "end_episode", numbers, {"discard": True} if discard else {})

    def flush(self) -> None:
        """Returns once the buffer has taken everything that this writer queued in this process."""
        self._run(Sender.flush)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()

    def __repr__(self) -> str:
        return f"Writer(stream={self._stream})"

    def _in_buffer(self, streams: Any) -> int | np.ndarray:
        if type(streams) is int and streams >= 0:
            return self._stream + streams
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
        return numbers + self._stream if numbers.ndim else int(numbers) + self._stream

    def _run(self, method: Callable[..., None], *arguments: Any) -> None:
        key = self._address, self._stream
        if (link := _links.get(key)) is None:
            for other in _links.copy().values():  # a long-lived worker may see many buffers
                other.close_if_dead()
            link = _links.setdefault(key, _Link(self._address))
        link.run(method, *arguments)


class _Link:
    """This process's connection for one writer.

    It outlives the handle, of which a pool's worker gets a new copy with each task.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._sender: Sender | None = None
        self._at_exit: Any = None
        self._lock = threading.RLock()

    def run(self, method: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            try:
                sender = self._sender or self._connect()
                method(sender, *arguments)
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
            sender.raise_refusal()

    def close_if_dead(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._sender is not None and self._sender.is_hung_up():
                    self._disconnect()
            finally:
                self._lock.release()

    def _connect(self) -> Sender:
        self._sender = Sender(self._address)
        # Unlike atexit, this runs in forked children too. It comes before our own servers' end.
        self._at_exit = Finalize(None, self._leave, exitpriority=2)
        return self._sender

    def _disconnect(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.close()
        if self._at_exit is not None:
            self._at_exit.cancel()

    def _leave(self) -> None:
        with self._lock, contextlib.suppress(ConnectionError):
            if self._sender is not None:
                self._sender.flush(leaving=True)
                self._sender.raise_refusal()


_links: dict[tuple[Address, int], _Link] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_links.clear)
