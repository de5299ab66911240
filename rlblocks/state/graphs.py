"""What must stay as it is while a graph repeats a table's calls.

A CUDA graph holds addresses and the host's choices, and runs no Python. So a change that needs new
tensors or another choice is refused while there may be one. A compiled step on a device counts as
one, as it can be captured without our knowing.
"""

import threading
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from rlblocks.checks import guard_settings, is_capturing
from rlblocks.kernels.structures import Ledger


class Graphs:
    """Attributes:
    read, write: Whether a graph may hold any call of the table, and one that changes it.
    tracing: Whether the current call is being compiled.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._on_device = ledger, ledger.device.type != "cpu"
        self.read = self.write = self.tracing = False
        self._thread = 0
        if self._on_device:  # not at import, as it loads the compiler
            torch.compiler.assume_constant_result(_this_thread)

    def note_call(self, writes: bool = False) -> bool:
        """Returns whether the current call goes into a graph on a device."""
        if not (self._on_device and self.recording):
            return False
        self.read, self._thread, self._ledger.looks_ahead = True, _this_thread(), False
        if writes:
            self.write = True
        return True

    def refuse_other_threads(self) -> None:
        """A graph holds no lock, so its replay could fall in the middle of their calls."""
        if self.read and self._thread != _this_thread():
            raise ValueError(
                "another thread has compiled or captured calls of this buffer, which take no lock: "
                "make every call from that thread, or keep the buffer's calls out of the graph"
            )

    def forget(self) -> None:
        self.read = self.write = False

    @property
    def recording(self) -> bool:
        """Whether the current call goes into a graph."""
        return self.tracing or (self._on_device and is_capturing())

    def refuse_if_recording(self, change: str) -> None:
        if self.recording:
            raise ValueError(
                f"a compiled or captured step cannot {change}: run the same step once outside the "
                "graph first" + ", after forget_graphs()" * self.write
            )

    def refuse(self, change: str, earlier: str = "", *, reads_miss_it: bool = True) -> None:
        """Raises `ValueError` if a graph would miss the `change`, which `earlier` can spare."""
        self.refuse_if_recording(change)
        if self.read if reads_miss_it else self.write:
            raise ValueError(
                f"cannot {change}, as a compiled or captured step would go on without. {earlier}"
                f"{' Or c' if earlier else 'C'}all forget_graphs() first, then run the step once "
                "outside the graph, and capture it again"
            )

    def guard(self, block: Any) -> None:
        """Refuses new settings of `block` and those within it, while there are graphs."""
        if self._on_device and not is_dynamo_compiling():
            for each in block, *getattr(block, "__dict__", {}).values():
                guard_settings(each, self)
            for inner in getattr(block, "inner_blocks", ()):
                self.guard(inner)


def _this_thread() -> int:
    return threading.get_ident()
