"""Noticing that a buffer was inherited by a forked process."""

import os

process = os.getpid()
"""As `os.getpid()`, at the cost of reading a name."""


def _note_fork() -> None:
    global process
    process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def refusal() -> ValueError:
    return ValueError(
        "a forked process cannot change the buffer that it inherited, as its parent would never "
        "see the rows, or has the same files. To collect in other processes, pass each a handle "
        "from buffer.writer(); for a buffer of its own, take copy.deepcopy(buffer)"
    )
