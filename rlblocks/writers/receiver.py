"""The owner's end of one connection: it makes a writer's calls, in their order."""

import contextlib
import os
import pickle
from collections.abc import Callable
from typing import Any

from rlblocks.writers.channel import Channel
from rlblocks.writers.messages import CALL, HEARD, LEAVE, REPORT, RING, ROWS
from rlblocks.writers.ring import Layout, Ring, unnamed_file
from rlblocks.writers.target import BufferGoneError, Collector, Target


class Receiver:
    def __init__(self, channel: Channel, target: Target) -> None:
        self._channel, self._target = channel, target
        self._collector = Collector(takes_free_streams=channel.recv())
        self._rings: dict[int, Ring] = {}
        self._waiting: list[tuple[Any, ...]] = []  # calls whose rows adjoin in one ring

    def run(self) -> None:
        """Serves until the connection ends, and then cuts the writer's episodes.

        Raises `BufferGoneError` at the first call that finds no buffer.
        """
        try:
            while True:
                self._handle(*self._channel.recv())
                if not self._channel.has_unread:
                    self._write_waiting()
        except ConnectionError:
            self._write_waiting()
        finally:
            self._target.release(self._collector)

    def _handle(self, kind: int, *message: Any) -> None:
        if not (kind == ROWS and self._adjoins(*message[:3])):
            self._write_waiting()
        if kind == ROWS:
            self._waiting.append(message)
        elif kind == CALL:
            self._call(message[0], message[1], lambda: pickle.loads(message[2]))
        elif kind == RING:
            self._open_ring(*message)
        elif kind == REPORT:
            self._report()
        elif kind == HEARD:
            self._collector.unheard -= message[0]
        elif kind == LEAVE:
            self._target.release(self._collector)

    def _open_ring(self, number: int, layout: Layout, capacity: int) -> None:
        file = unnamed_file()
        try:
            self._rings[number] = Ring(layout, capacity, file)
            self._channel.send_file(file)
        finally:
            os.close(file)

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
                return self._target.call(self._collector, "extend", streams, arguments)
            except Exception as error:
                if getattr(error, "rows_were_added", False):
                    return self._collector.note(error)
        # One by one, only the bad calls are refused.
        for number, stream, start, count in calls:
            ring = self._rings[number]
            arguments = ring.view(start if ring.single else slice(start, start + count))
            method = "add" if ring.single else "extend"
            self._call(method, arguments.pop("streams", stream), arguments.copy)

    def _call(self, method: str, streams: Any, load: Callable[[], dict[str, Any]]) -> None:
        try:
            arguments = load()
            if method == "refuse":
                raise arguments.pop("error")
            self._target.call(self._collector, method, streams, arguments)
        except BufferGoneError:
            raise
        except Exception as error:
            self._collector.note(error)
            if not getattr(error, "rows_were_added", False):
                self._target.cut(self._collector, streams)  # the writer has gone on to later steps

    def _report(self) -> None:
        # A buffer that stores objects without copying them keeps views of a ring.
        may_share = not any(ring.is_viewed() for ring in self._rings.values())
        with contextlib.suppress(ConnectionError):  # a dead writer's later calls are still made
            self._channel.send((*self._collector.news(), may_share))
