"""Who holds which of a buffer's streams, so that two sources never write to one by accident.

Neither a buffer nor a holder is kept alive: a claim ends with either of them.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

_Holders = weakref.WeakValueDictionary[int, Any]  # by stream

_claims: dict[int, _Holders] = {}  # by the id of the buffer, which need not be hashable
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _holders(buffer: Any) -> _Holders:
    if id(buffer) not in _claims:
        _claims[id(buffer)] = weakref.WeakValueDictionary()
        with contextlib.suppress(TypeError):  # it takes no weak reference
            weakref.finalize(buffer, _claims.pop, id(buffer)).atexit = False
    return _claims[id(buffer)]


def holder_of(buffer: Any, stream: int) -> Any:
    """Whoever holds `stream`, or `None`."""
    with _lock:
        return _holders(buffer).get(stream)


def take_free(buffer: Any, holder: Any, count: int = 1, least: int = 0) -> range:
    """Takes the lowest `count` free streams in a row, from `least` on."""
    with _lock:
        first = least
        for held in sorted(_holders(buffer)):
            if first <= held < first + count:
                first = held + 1
        streams = range(first, first + count)
        take(buffer, holder, streams)
        return streams


def take(buffer: Any, holder: Any, streams: Iterable[int]) -> None:
    """Takes all of `streams`, or none: raises `ValueError` if someone else holds one."""
    with _lock:
        holders, wanted = _holders(buffer), list(map(int, streams))
        for stream in wanted:
            if (other := holders.get(stream, holder)) is not holder:
                raise ValueError(f"stream {stream} is in use by a {type(other).__name__}")
        holders.update(dict.fromkeys(wanted, holder))


def release(buffer: Any, holder: Any, streams: Iterable[int] | None = None) -> None:
    """Frees those of `streams` that `holder` holds; by default all that it holds."""
    with _lock:
        holders = _holders(buffer)
        for stream in list(holders if streams is None else streams):
            if holders.get(stream) is holder:
                del holders[stream]
