"""The owner's end of one connection: it makes a writer's calls, in their order."""

import contextlib
import os
import pickle
from collections.abc import Callable
from typing import Any

from rlblocks.writers.channel import Channel
from rlblocks.writers.messages import CALL, LEAVE, REPORT, RING, ROWS
from rlblocks.writers.pickling import PackedError, pack_error
from rlblocks.writers.ring import Ring
from rlblocks.writers.target import Author, BufferGoneError, Target


class Receiver:
    def __init__(self, channel: Channel, target: Target) -> None:
        self._channel, self._target = channel, target
        self._author = Author()
        self._rings: dict[int, Ring] = {}
        self._waiting: list[tuple[Any, ...]] = []  # calls whose rows adjoin in one ring
        self._error: PackedError | None = None
        self._refused = 0

    def run(self) -> None:
        """Serves until the connection ends, and then cuts the writer's episodes.

        Raises `BufferGoneError` at the first call that finds no buffer.
        """
        try:
            while True:
                self._handle(*self._channel.receive())
                if not self._channel.has_unread:
                    self._write_waiting()
        except ConnectionError:
            self._write_waiting()
        finally:
            self._target.release(self._author)

    def _handle(self, message: tuple[Any, ...], payload: bytearray) -> None:
        kind = message[0]
        if not (kind == ROWS and self._adjoins(*message[1:4])):
            self._write_waiting()
        if kind == ROWS:
            self._waiting.append(message[1:])
        elif kind == CALL:
            self._call(message[1], message[2], lambda: pickle.loads(payload))
        elif kind == RING:
            file = self._channel.files.popleft()
            try:
                self._rings[message[1]] = Ring(pickle.loads(payload), message[2], file)
            finally:
                os.close(file)
        elif kind == REPORT:
            self._report()
        elif kind == LEAVE:
            self._target.release(self._author)

    def _adjoins(self, ring: int, stream: int | None, start: int) -> bool:
        if not (self._waiting and self._target.merges):
            return False
        last_ring, last_stream, last_start, last_count = self._waiting[-1]
        return (ring, stream, start) == (last_ring, last_stream, last_start + last_count)

    def _write_waiting(self) -> None:
        """One `extend` for all, since each call may wait long for a busy main thread's turn."""
        calls, self._waiting = self._waiting, []
        if len(calls) > 1:
            (number, stream, start, _), (_, _, last, count) = calls[0], calls[-1]
            arguments = self._rings[number].view(slice(start, last + count))
            streams = arguments.pop("streams", stream)
            try:
                return self._target.call(self._author, "extend", streams, arguments)
            except Exception:
                pass  # one by one, only the bad calls are refused
        for number, stream, start, count in calls:
            ring = self._rings[number]
            arguments = ring.view(start if ring.single else slice(start, start + count))
            method = "add" if ring.single else "extend"
            self._call(method, arguments.pop("streams", stream), arguments.copy)

    def _call(self, method: str, streams: Any, load: Callable[[], dict[str, Any]]) -> None:
        try:
            self._target.call(self._author, method, streams, load())
        except BufferGoneError:
            raise
        except Exception as error:
            self._error, self._refused = self._error or pack_error(error), self._refused + 1
            self._target.cut(self._author, streams)  # the writer has gone on to later steps

    def _report(self) -> None:
        # A buffer that stores objects without copying them keeps views of a ring.
        may_share = not any(ring.is_viewed() for ring in self._rings.values())
        reply = self._error, self._refused, self._author.news(), may_share
        self._error, self._refused = None, 0
        with contextlib.suppress(ConnectionError):  # a dead writer's later calls are still made
            self._channel.send(reply)
