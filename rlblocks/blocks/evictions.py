"""Which row leaves?"""

from typing import ClassVar

import attrs
from torch import Tensor

from rlblocks.checks import explains_settings, setting, whole_number
from rlblocks.state.rows import Rows
from rlblocks.view import TableView


@explains_settings
@attrs.frozen
class FIFO:
    """The oldest row leaves."""

    keeps_order: ClassVar[bool] = True

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        return table.ring_slots(rows.count)


@explains_settings
@attrs.frozen
class Reservoir:
    """Every row so far is equally likely to be held.

    For slices, `segment` consecutive steps are kept or dropped together.
    """

    segment: int = setting(whole_number, default=1)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        return table.reservoir_slots(rows.count, self.segment)


@explains_settings
@attrs.frozen
class DropLowest:
    """The row that is now lowest in the column `name` leaves, the older on a tie.

    A newcomer competes too, unless `keep_newest` makes the newest rows a short-term memory, whose
    rows compete only as they leave it.
    """

    fills_room: ClassVar[bool] = True

    name: str
    keep_newest: int = setting(whole_number, 0, default=0)

    def setup(self, table: TableView) -> None:
        """Builds the ranking."""
        table.ranked(self.name, keep_newest=self.keep_newest)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        return table.ranked(self.name, keep_newest=self.keep_newest).place(rows, fair=True)


@explains_settings
@attrs.frozen
class TaskBalanced:
    """Each task gets an equal share, and what a small task leaves unused goes to the others.

    Within a task, the row that is lowest in the column `name` leaves: `RandomPriority` makes each
    task a reservoir, `AgePriority` a FIFO. `field` holds any integer id for each row's task. A task
    beyond `max_tasks` raises `ValueError`; off the CPU its rows are left out and counted.
    """

    name: str
    field: str = "task"
    max_tasks: int = setting(whole_number, default=64)

    def setup(self, table: TableView) -> None:
        """Builds each task's ranking."""
        table.ranked(self.name, by=self.field, limit=self.max_tasks)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        return table.ranked(self.name, by=self.field, limit=self.max_tasks).place(rows, fair=True)
