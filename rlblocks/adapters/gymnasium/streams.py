"""The streams that a recorder holds of its buffer."""

import weakref
from typing import Any

import numpy as np

from rlblocks import claims

# For each buffer, the streams of each holder that has written. A dropped holder cannot cut its own
# episodes, as the garbage collector may run in the middle of a write. So the next one does.
_Written = dict[tuple[int, ...], weakref.ref[Any]]
_written: weakref.WeakKeyDictionary[Any, _Written] = weakref.WeakKeyDictionary()


def take_streams(buffer: Any, holder: Any, count: int, first: int | None) -> np.ndarray:
    """Takes `count` streams from `first` on, or the lowest free ones, in place of those it had."""
    claims.release(buffer, holder)
    cut_abandoned(buffer)
    if first is None:
        return np.array(claims.take_free(buffer, holder, count))
    try:
        claims.take(buffer, holder, range(first, first + count))
    except ValueError as error:
        raise ValueError(
            f"{error}; close that first, or leave out first_stream to take free streams"
        ) from None
    return first + np.arange(count)


def begin_writing(buffer: Any, holder: Any, streams: np.ndarray) -> None:
    _writers(buffer)[tuple(streams.tolist())] = weakref.ref(holder)


def end_writing(buffer: Any, streams: np.ndarray) -> None:
    _writers(buffer).pop(tuple(streams.tolist()), None)
    buffer.end_episode(streams)


def cut_abandoned(buffer: Any) -> None:
    """Cuts the episodes that dropped holders left open, so that their last steps can be drawn."""
    writers = _writers(buffer)
    for streams, holder in list(writers.items()):
        if holder() is None:
            writers.pop(streams, None)
            if free := [each for each in streams if claims.holder_of(buffer, each) is None]:
                buffer.end_episode(free)


def _writers(buffer: Any) -> _Written:
    try:
        return _written.setdefault(buffer, {})
    except TypeError:  # a user's stand-in that takes no weak reference
        return {}
