"""Which row leaves?"""

from collections.abc import Mapping
from typing import ClassVar

import attrs
from torch import Tensor

from rlblocks.checks import setting, whole_number
from rlblocks.indexes.ranking import Ranking
from rlblocks.indexes.tasks import Tasks, check_task_field
from rlblocks.table.fields import Field
from rlblocks.table.nesting import Key
from rlblocks.table.rows import Rows
from rlblocks.table.store import Store
from rlblocks.table.view import TableView, built_in, store_of


@attrs.frozen
class FIFO:
    """The oldest row leaves."""

    keeps_order: ClassVar[bool] = True

    @built_in
    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        store = store_of(table)
        return store.kernels.ring_slots(store.ledger, rows)


@attrs.frozen
class Reservoir:
    """Every row so far is equally likely to be held.

    For slice samplers, `segment` consecutive steps are kept or dropped together.
    """

    segment: int = setting(whole_number, default=1)

    @built_in
    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        store = store_of(table)
        return store.kernels.reservoir_slots(store.ledger, rows, self.segment)


@attrs.frozen
class DropLowest:
    """The row that is now lowest in the column `name` leaves, the older on a tie.

    A newcomer competes too, unless `keep_newest` makes the newest rows a short-term memory, whose
    rows compete only as they leave it.
    """

    name: str
    keep_newest: int = setting(whole_number, 0, default=0)

    def setup(self, table: TableView) -> None:
        if self.keep_newest >= table.capacity:
            raise ValueError(
                f"the short-term memory (keep_newest={self.keep_newest}) must be smaller than "
                f"the capacity, {table.capacity}"
            )
        store_of(table).index(Ranking, self.name, self.keep_newest, None)

    @built_in
    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        store = store_of(table)
        ranking = store.index(Ranking, self.name, self.keep_newest, None)
        keys, kernels = rows.priorities[self.name], store.kernels
        if ranking.recent is None:
            return kernels.drop_lowest(store.ledger, ranking.tree, rows, keys)
        column = store.columns[self.name].values
        return kernels.drop_graduates(
            store.ledger, ranking.tree, ranking.recent, column, rows, keys
        )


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

    def check_fields(self, fields: Mapping[Key, Field | None]) -> None:
        check_task_field(self.field, fields)

    def setup(self, table: TableView) -> None:
        self._indexes(store_of(table))

    @built_in
    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        store = store_of(table)
        tasks, ranking = self._indexes(store)
        self.check_fields(rows.fields)
        kernels, given = store.kernels, rows[self.field].reshape(-1).long().contiguous()
        groups, ids = kernels.group_tasks(tasks.counts, tasks.ids, given, rows.mask)
        if not store.eager:
            store.faults.count("task", groups == self.max_tasks, rows.mask)
        elif kernels.first_outside(groups, 0, self.max_tasks - 1) >= 0:
            raise tasks.too_many()
        keys = rows.priorities[self.name]
        return kernels.drop_fairly(
            store.ledger, ranking.tree, tasks.counts, ids, groups, rows, keys
        )

    def _indexes(self, store: Store) -> tuple[Tasks, Ranking]:
        tasks = store.index(Tasks, self.field, self.max_tasks)
        return tasks, store.index(Ranking, self.name, 0, tasks)
