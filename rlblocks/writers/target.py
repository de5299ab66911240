"""The buffer as its writers share it: no episode ever holds the steps of two sources."""

import contextlib
import logging
import operator
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from rlblocks import claims
from rlblocks.writers.pickling import PackedError, pack_error, unpack_error


class BufferGoneError(Exception):
    """Not a `ConnectionError`, which a buffer may raise to refuse one call."""


@attrs.define(eq=False)
class Collector:
    """One copy of a writer, as the owner knows it."""

    takes_free_streams: bool = False
    streams: dict[int, int] = attrs.Factory(dict)  # the buffer's number for each that it has named
    error: PackedError | None = None  # the first since a report, or else the one reported last
    unreported: int = 0
    unheard: int = 0

    def note(self, error: Exception) -> None:
        if not self.unreported:
            self.error = pack_error(error)
        self.unreported, self.unheard = self.unreported + 1, self.unheard + 1

    def news(self) -> tuple[PackedError | None, int]:
        count, self.unreported = self.unreported, 0
        return self.error if count else None, count


_OWNER = Collector()  # whoever calls the buffer directly


class Target:
    """Makes one call at a time on a buffer, which it does not keep alive.

    Args:
        merges: Whether one `extend` may stand for several calls.
    """

    def __init__(self, buffer: Any, merges: bool) -> None:
        self.buffer, self.merges = weakref.ref(buffer), merges
        self.stopped = False
        self._joins_steps = getattr(buffer, "tracks_episodes", True)
        self._last: dict[int, Collector | None] = {}  # by stream; None if nobody may go on with it
        self._unheard: deque[Exception] = deque(maxlen=1)
        self._lock, self._serving = threading.Lock(), threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a buffer has no writers

    # What a `Buffer` calls, under its own lock

    def before_write(self, streams: Any) -> list[int]:
        """Which of these streams to cut first, as their last step is someone else's."""
        collector = getattr(self._serving, "collector", _OWNER)
        if collector is _OWNER:
            self.check()
        try:
            named = _distinct(0 if streams is None else streams)
        except (TypeError, ValueError):
            return []  # the write will say what is wrong with them
        passed = [stream for stream in named if self._last.get(stream, _OWNER) is not collector]
        self._last.update(dict.fromkeys(named, collector))
        return passed if self._joins_steps else []

    def after_load(self) -> None:
        """The writers have gone on since the loaded episodes were saved."""
        self._last.update({n: None for n, last in self._last.copy().items() if last is not _OWNER})

    def check(self) -> None:
        """Raises an error that no collector was left to hear."""
        if self._unheard:
            raise self._unheard.pop()

    # What the thread of each writer calls

    def call(
        self, collector: Collector, method: str, streams: Any, arguments: dict[str, Any]
    ) -> None:
        """`streams` is an int or an array; for `end_episode` also `None`, for all of its own."""
        with self._lock:
            buffer, self._serving.collector = self.buffer(), collector
            if buffer is None or self.stopped:
                raise BufferGoneError
            if method == "end_episode":
                buffer.end_episode(self._own(collector, streams), **arguments)
                return
            streams = self._in_buffer(buffer, collector, streams)
            rows = arguments.pop("rows")
            if method == "extend":
                buffer.extend(rows, streams, **arguments)
            elif hasattr(buffer, "add"):
                buffer.add(rows, streams)
            else:
                buffer.extend(_as_rows(rows), streams)

    def cut(self, collector: Collector, streams: Any) -> None:
        with self._lock:
            if not self.stopped and (buffer := self.buffer()) is not None:
                _cut(buffer, collector, self._own(collector, streams))

    def release(self, collector: Collector) -> None:
        """Cuts the episodes of a collector that has gone, and passes on what it has not heard."""
        with self._lock:
            if not self.stopped and (buffer := self.buffer()) is not None:
                _cut(buffer, collector, own := self._own(collector, None))
                self._last.update(dict.fromkeys(own))
                claims.release(buffer, collector)
            collector.streams.clear()
            if collector.unheard and collector.error is not None:
                error = unpack_error(collector.error)
                error.add_note(
                    f"A writer ended before it heard of this; {collector.unheard} of its calls "
                    "failed. Have your collectors call flush()."
                )
                logging.getLogger("rlblocks").error("a writer's call failed", exc_info=error)
                self._unheard.append(error)
            collector.unheard = 0

    def _own(self, collector: Collector, streams: Any) -> list[int]:
        """The buffer's numbers for these streams, unless someone else is writing there."""
        named = list(collector.streams) if streams is None else _distinct(streams)
        if collector.takes_free_streams:
            named = [collector.streams[name] for name in named if name in collector.streams]
        return sorted(stream for stream in named if self._last.get(stream) in (collector, None))

    def _in_buffer(self, buffer: Any, collector: Collector, streams: Any) -> Any:
        own, named = collector.streams, _distinct(streams)
        for name in named:
            if name not in own or self._last[own[name]] is not collector:
                self._take(buffer, collector, name)
        if not collector.takes_free_streams:
            return streams
        if type(streams) is int:
            return own[streams]
        return np.array([own[name] for name in named], np.int64)[np.searchsorted(named, streams)]

    def _take(self, buffer: Any, collector: Collector, name: int) -> None:
        stream = collector.streams.get(name)
        is_lost = stream is not None and self._last[stream] is not None
        if collector.takes_free_streams:
            if stream is None or is_lost:
                claims.release(buffer, collector, [] if stream is None else [stream])
                stream = self._take_free(buffer, collector)
        elif is_lost and self._joins_steps:  # at every turn their episodes would be cut
            raise ValueError(
                f"stream {name} is also being written by another writer or by the buffer's own "
                "process; use buffer.writer() without stream=, which takes free streams"
            )
        else:
            stream = name
            if (earlier := self._last.get(stream)) is not None:
                claims.release(buffer, earlier, [stream])
            with contextlib.suppress(ValueError):  # a recorder has it, which may have finished
                claims.take(buffer, collector, [stream])
        # Another source, or a load, may have left an episode open there.
        may_be_open = self._joins_steps or self._last.get(stream) not in (None, _OWNER)
        collector.streams[name], self._last[stream] = stream, collector
        if may_be_open:
            _cut(buffer, collector, [stream])

    def _take_free(self, buffer: Any, collector: Collector) -> int:
        stream = 0  # which is the owner's default
        while True:
            stream = claims.take_free(buffer, collector, least=stream + 1).start
            if self._last.get(stream) is None:
                return stream
            claims.release(buffer, collector, [stream])


def _distinct(streams: Any) -> list[int]:
    if type(streams) is int:
        return [streams]
    listed = streams.tolist() if hasattr(streams, "tolist") else streams
    return sorted(map(operator.index, set(listed) if isinstance(listed, Iterable) else [listed]))


def _cut(buffer: Any, collector: Collector, streams: list[int]) -> None:
    """One stream's error must not leave the others open."""
    for stream in streams:
        try:
            buffer.end_episode(stream)
        except Exception as error:
            with contextlib.suppress(Exception):  # there is no such stream, as its write says
                buffer.end_episode(stream, discard=True)
                collector.note(error)  # a block has refused its last steps


def _as_rows(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {name: _as_rows(value) for name, value in row.items()}
    return tuple(map(_as_rows, row)) if isinstance(row, tuple) else [row]
