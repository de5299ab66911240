"""Noticing that a buffer was inherited by a forked process."""

import os
from typing import Any

from rlblocks.checks import warn

process = os.getpid()
"""As `os.getpid()`, at the cost of reading a name."""


def _note_fork() -> None:
    global process
    process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def object_to_change(shares_rows: Any) -> None:
    """Raises `ValueError` if the child's change would reach the parent's rows, and else warns."""
    advice = "to collect in other processes, pass each a handle from buffer.writer(stream=i)"
    if shares_rows:
        raise ValueError(
            "a forked process cannot change this buffer, as its parent has the same files; "
            f"{advice}"
        )
    warn(
        f"this forked process is changing its own copy of the buffer, which its parent will never "
        f"see; {advice}"
    )
