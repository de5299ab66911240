"""The buffer as its writers share it: no episode ever holds the steps of two of them."""

import contextlib
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np


class BufferGoneError(Exception):
    """Not a `ConnectionError`, which a buffer may raise to refuse one call."""


@attrs.define(eq=False)
class Author:
    """One writer in one process."""

    streams: set[int] = attrs.Factory(set)  # whose newest step is its own
    lost: set[int] = attrs.Factory(set)  # that another has written since
    contested: set[int] = attrs.Factory(set)  # that it wrote again all the same
    warned: bool = False

    def news(self) -> list[int]:
        """Some of the contested streams, once."""
        if self.warned or not self.contested:
            return []
        self.warned = True
        return sorted(self.contested)[:8]


class Target:
    """Makes one call at a time on a buffer, which it does not keep alive.

    Args:
        merges: Whether one `extend` may stand for several calls. It must then leave the same rows,
            and change nothing if it raises.
    """

    def __init__(self, buffer: Any, merges: bool) -> None:
        self.buffer, self.merges = weakref.ref(buffer), merges
        self.stopped = False
        self._authors: dict[int, Author] = {}  # by stream
        self._lock = threading.Lock()

    def call(self, author: Author, method: str, streams: Any, arguments: dict[str, Any]) -> None:
        """`streams` is an int or an array; for `end_episode` also `None`, for all the author's."""
        with self._lock:
            buffer = self.buffer()
            if buffer is None or self.stopped:
                raise BufferGoneError
            if method == "end_episode":
                buffer.end_episode(sorted(_named(author, streams)), **arguments)
                return
            if not (named := _named(author, streams)) <= author.streams:
                self._take_over(buffer, author, named - author.streams)
            rows = arguments.pop("rows")
            if method == "extend":
                buffer.extend(rows, streams, **arguments)
            elif hasattr(buffer, "add"):
                buffer.add(rows, streams)
            else:
                buffer.extend(_as_rows(rows), streams)

    def _take_over(self, buffer: Any, author: Author, streams: set[int]) -> None:
        taken = streams & self._authors.keys()
        for stream in taken:
            self._authors[stream].streams.remove(stream)
            self._authors[stream].lost.add(stream)
        self._authors |= dict.fromkeys(streams, author)
        author.streams |= streams
        if getattr(buffer, "tracks_episodes", True):
            author.contested |= taken & author.lost
        _cut(buffer, taken)

    def cut(self, author: Author, streams: Any) -> None:
        with self._lock:
            if not self.stopped and (buffer := self.buffer()) is not None:
                _cut(buffer, _named(author, streams))

    def release(self, author: Author) -> None:
        """Cuts the episodes of an author that has gone."""
        with self._lock:
            streams, author.streams = author.streams, set()
            for stream in streams:
                del self._authors[stream]
            if not self.stopped and (buffer := self.buffer()) is not None:
                _cut(buffer, streams)


def _named(author: Author, streams: Any) -> set[int]:
    if streams is None:
        return author.streams
    return set(streams.ravel().tolist()) if isinstance(streams, np.ndarray) else {streams}


def _cut(buffer: Any, streams: set[int]) -> None:
    """Nobody is there to catch an error, and one stream's must not leave the others open."""
    for stream in sorted(streams):
        try:
            buffer.end_episode(stream)
        except Exception:  # there is no such stream, or a block refuses its last steps
            with contextlib.suppress(Exception):
                buffer.end_episode(stream, discard=True)


def _as_rows(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {name: _as_rows(value) for name, value in row.items()}
    return tuple(map(_as_rows, row)) if isinstance(row, tuple) else [row]
