"""A writer's end of the connection: the queue of calls that the owner has not confirmed."""

import contextlib
import os
import time
from collections import deque
from typing import Any

import attrs

from rlblocks.writers.channel import Address, Channel
from rlblocks.writers.messages import CALL, HEARD, LEAVE, REPORT, RING, ROWS
from rlblocks.writers.pickling import pickled, unpack_error
from rlblocks.writers.ring import Layout, Ring, row_bytes, split

# The queue has four parts. A report is asked for after each, and its reply frees that part.
_PARTS = 4
_PART_BYTES, _PART_CALLS = 2**20, 256
_REPORT_SECONDS = 0.02  # or a slow collector would hear of a refusal only after hundreds of calls
_MOST_RINGS, _LARGEST_CALL = 8, 2**26  # beyond these, rows are pickled


@attrs.define
class _Queue:
    """A ring and how many of its places were ever filled, and freed again."""

    number: int
    ring: Ring
    filled: int = 0
    freed: int = 0


class Sender:
    """Not thread-safe. Close it after any exception, except one from `raise_refusal`."""

    def __init__(self, address: Address, takes_free_streams: bool) -> None:
        self._channel = Channel.connect(address)
        self._channel.send(takes_free_streams)
        self._queues: dict[Layout, _Queue] = {}
        self._may_share = True
        self._asked: deque[list[tuple[_Queue, int]]] = deque()  # what each reply will free
        self._bytes = self._calls = 0  # since a report was last asked for
        self._next_look = 0.0
        self._error: Exception | None = None
        self._refused = 0

    def send(self, method: str, streams: Any, arguments: dict[str, Any]) -> None:
        """Queues a call, or waits until it can. `streams` is an int, an array or `None`."""
        if not (
            self._may_share and "rows" in arguments and self._share(method, streams, arguments)
        ):
            try:
                payload = pickled(arguments)
            except TypeError as error:  # a refusal like any other
                method, payload = "refuse", pickled({"error": TypeError(str(error))})
            self._channel.send((CALL, method, streams, payload))
            self._bytes += len(payload)
            if method == "refuse":
                self.flush()
        self._calls += 1
        if self._bytes >= _PART_BYTES or self._calls >= _PART_CALLS:
            self._ask()
            while len(self._asked) >= _PARTS:
                self._hear()
        elif (now := time.monotonic()) > self._next_look:
            self._next_look = now + _REPORT_SECONDS
            while self._asked and (self._channel.has_unread or self._channel.poll()):
                self._hear()
            if not self._asked:
                self._ask()

    def _share(self, method: str, streams: Any, arguments: dict[str, Any]) -> bool:
        """Sends rows through a ring, if they suit one."""
        stream = streams if type(streams) is int else None
        tree = arguments | {"streams": streams} if stream is None else arguments
        if (rows := split(tree, method == "add")) is None:
            return False
        layout, values, count = rows
        queue = self._queues.get(layout)
        if queue is not None and 2 * count <= queue.ring.capacity:
            return self._put(queue, values, count, stream)
        taken = {other.number for other in self._queues.values() if other is not queue}
        if len(taken) == _MOST_RINGS or count * row_bytes(layout) > _LARGEST_CALL:
            return False
        # A ring's first call waits for its answer, so that wrong fields raise at once.
        self.flush()
        refused = self._refused
        queue = self._open(min(set(range(_MOST_RINGS)) - taken), layout, count)
        sent = self._put(queue, values, count, stream)
        self.flush()
        if self._refused > refused:
            self._queues.pop(layout, None)
        return sent

    def _open(self, number: int, layout: Layout, count: int) -> _Queue:
        capacity = max(_PARTS * _PART_BYTES // row_bytes(layout), 3 * count)
        self._channel.send((RING, number, layout, capacity))
        file = self._channel.recv_file()
        try:
            self._queues[layout] = _Queue(number, Ring(layout, capacity, file))
        finally:
            os.close(file)
        return self._queues[layout]

    def _put(self, queue: _Queue, values: list[Any], count: int, stream: int | None) -> bool:
        ring = queue.ring
        start = queue.filled % ring.capacity
        skipped = ring.capacity - start if start + count > ring.capacity else 0  # no call wraps
        while self._may_share and queue.filled + skipped + count - queue.freed > ring.capacity:
            if not self._asked:
                self._ask()
            self._hear()
        if not self._may_share:
            return False
        start = 0 if skipped else start
        ring.put(start, count, values)
        self._channel.send((ROWS, queue.number, stream, start, count))
        queue.filled += skipped + count
        self._bytes += count * ring.row_bytes
        return True

    def _ask(self) -> None:
        self._channel.send((REPORT,))
        self._asked.append([(queue, queue.filled) for queue in self._queues.values()])
        self._bytes = self._calls = 0

    def _hear(self) -> None:
        error, refused, may_share = self._channel.recv()
        for queue, filled in self._asked.popleft():
            queue.freed = filled
        if error is not None and self._error is None:
            self._error = unpack_error(error)
        self._refused += refused
        if not may_share:
            self._may_share = False
            self._queues.clear()

    def flush(self, leaving: bool = False) -> None:
        if leaving:
            self._channel.send((LEAVE,))
        self._ask()
        while self._asked:
            self._hear()

    @property
    def has_refusal(self) -> bool:
        return self._error is not None

    def raise_refusal(self) -> None:
        """Raises the first error that was reported since the last one raised."""
        if self._error is not None:
            error, count = self._error, self._refused
            self._error, self._refused = None, 0
            with contextlib.suppress(ConnectionError):
                self._channel.send((HEARD, count))
            more = f", and {count - 1} more" * (count > 1)
            error.add_note(
                f"This call or an earlier one failed after its rows were added{more}."
                if getattr(error, "rows_were_added", False)
                else f"This call or an earlier one was refused{more}. "
                "Its episodes were cut there; the writer's other calls stand."
            )
            raise error

    def close(self) -> None:
        self._channel.close()
        self._queues.clear()
        self._asked.clear()
