"""The three kinds of block that users write. A plain function is enough for each.

A block may also have:

- `setup(table)`, called once when a buffer takes it, and again when the buffer changes device;
- `state_dict()` and `load_state_dict(state)`, so that checkpoints hold its state;
- `clear()`, called when the buffer is emptied.

A block with `setup` or `state_dict` belongs to one buffer.
"""

from typing import Protocol

from torch import Tensor

from rlblocks.table.rows import Rows
from rlblocks.table.view import TableView


class PriorityAssigner(Protocol):
    def __call__(self, rows: Rows, table: TableView, /) -> Tensor:
        """What each row is worth: finite numbers `[rows.count]`."""


class EvictionPolicy(Protocol):
    def __call__(self, rows: Rows, table: TableView, /) -> Tensor:
        """The slot that each newcomer takes, or -1 to reject it: integers `[rows.count]`.

        While the table has room, an accepted row goes there instead and nothing leaves. Of rows
        given the same slot, the last stays.
        """


class Sampler(Protocol):
    def __call__(self, batch_size: int, table: TableView, /) -> tuple[Tensor, Tensor | None]:
        """Held slots `[batch_size]`, and their importance weights, or `None` for ones."""
