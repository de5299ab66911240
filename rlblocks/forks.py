"""What a forked process inherits of a buffer."""

import os
import threading
import weakref
from typing import Any

process = os.getpid()
"""As `os.getpid()`, at the cost of reading a name."""

_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_forking = threading.local()
_PATIENCE = 10  # seconds, as a block may be waiting for the thread that forks


def new_lock() -> Any:
    """An `RLock` that a fork waits for, so that the child inherits no call half-way."""
    lock = threading.RLock()
    _locks[id(lock)] = lock
    return lock


def _take_locks() -> None:
    locks = (ref() for ref in _locks.valuerefs())
    _forking.held = [lock for lock in locks if lock and lock.acquire(timeout=_PATIENCE)]


def _release_locks() -> None:
    while _forking.held:
        _forking.held.pop().release()


def _enter_child() -> None:
    global process
    process = os.getpid()
    _release_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_locks, after_in_parent=_release_locks, after_in_child=_enter_child
    )


def refusal() -> ValueError:
    return ValueError(
        "a forked process cannot change the buffer that it inherited, as its parent would never "
        "see the rows, or has the same files. To collect in other processes, pass each a handle "
        "from buffer.writer(); for a buffer of its own, take copy.deepcopy(buffer)"
    )
