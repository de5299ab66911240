"""The four kinds of block. A plain function is enough for all but a reader.

A block may also have:

- `setup(table)`, called once when a buffer takes it, and again when the buffer changes device;
- `state_dict()` and `load_state_dict(state)`, so that checkpoints hold its state;
- `clear()`, called when the buffer is emptied;
- `on_change(slots, table)`, called after rows were written, updated or removed.

A block with `setup` or `state_dict` belongs to one buffer. docs/blocks.md lists what a block may
declare about itself.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from rlblocks.state.rows import Rows
from rlblocks.time.window import Window
from rlblocks.view import TableView


class PriorityAssigner(Protocol):
    """Says what a row is worth."""

    def __call__(self, rows: Rows, table: TableView, /) -> Tensor:
        """What each row is worth: finite numbers `[rows.count]`."""


class EvictionPolicy(Protocol):
    """Says which row leaves."""

    def __call__(self, rows: Rows, table: TableView, /) -> Tensor:
        """The slot that each newcomer takes, or -1 to reject it: integers `[rows.count]`.

        Until every slot has been written once, an accepted row goes to a new slot instead and
        nothing leaves. Of rows given the same slot, the last stays.
        """


class Sampler(Protocol):
    """Says which rows are replayed."""

    def __call__(self, batch_size: int, table: TableView, /) -> tuple[Tensor, Tensor | None]:
        """Drawable slots `[batch_size]`, and their importance weights, or `None` for ones."""


class Reader(Protocol):
    """Says what a replayed row looks like, from the steps around it."""

    @property
    def before(self) -> int:
        """How many steps before a row's own it reads."""

    @property
    def after(self) -> int:
        """How many steps after a row's own it reads."""

    def __call__(self, window: Window, /) -> Mapping[str, Any]:
        """Fields `[window.count, ...]`, which are added to the rows or replace their own."""
