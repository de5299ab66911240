"""Which row leaves?"""

import math
from typing import ClassVar

import attrs
import torch
from torch import Tensor

from rlblocks.checks import setting, whole_number
from rlblocks.indexes.ranking import Ranking
from rlblocks.indexes.recent import Recent
from rlblocks.indexes.tasks import Tasks, task_ids
from rlblocks.table.rows import Rows
from rlblocks.table.slots import built_in
from rlblocks.table.store import Store
from rlblocks.table.view import TableView, store_of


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
        keys = rows.priorities[self.name]
        if ranking.recent is not None:
            return self._graduate(store, ranking, ranking.recent, rows, keys)
        if rows.mask is not None:
            keys = keys.masked_fill(~rows.mask, math.inf)
        kernels, ledger = store.kernels, store.ledger
        freed, staying = kernels.outrank(ledger, ranking.tree, keys, rows.arrivals, None, None)
        return kernels.fill(ledger, staying, freed)

    def _graduate(
        self, store: Store, ranking: Ranking, recent: Recent, rows: Rows, keys: Tensor
    ) -> Tensor:
        """Each newcomer pushes the row `keep_newest` arrivals before it into the contest."""
        kernels, ledger, held = store.kernels, store.ledger, min(recent.count, rows.count)
        real = torch.ones_like(keys, dtype=torch.bool) if rows.mask is None else rows.mask
        arrivals = rows.arrivals - recent.count
        homes = recent.slots_of(arrivals[:held])
        # A checkpoint from a shorter short-term memory may lack some of the newest rows.
        present = torch.cat([ledger.arrivals[homes] == arrivals[:held], real[held:]])
        present[:held] &= (homes < store.capacity) & real[:held]
        keys = torch.cat([store.columns[self.name].values[homes], keys[: rows.count - held]])
        drops = (ledger.size + real.sum() - store.capacity).clamp(min=0)[None]
        keys = keys.masked_fill(~present, math.inf)
        freed, staying = kernels.outrank(ledger, ranking.tree, keys, arrivals, None, drops)
        lost = present & ~staying
        freed = torch.cat([freed, torch.where(lost[:held], homes, store.capacity)])
        staying = real & ~torch.cat([lost[held:], torch.zeros_like(lost[:held])])
        return kernels.fill(ledger, staying, freed)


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
        self._indexes(store_of(table))

    @built_in
    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        store = store_of(table)
        tasks, ranking = self._indexes(store)
        groups, ids = tasks.group(store, task_ids(self.field, rows[self.field]), rows.mask)
        outside = groups == self.max_tasks
        if not store.eager:
            store.faults.count("task", outside, rows.mask)
        elif outside.any():
            raise ValueError(
                f"field {self.field!r} names more than max_tasks={self.max_tasks} tasks; raise it"
            )
        totals = tasks.counts.index_add(0, groups, torch.ones_like(groups))[:-1]
        drops = totals - _fair_shares(totals, ids[:-1], store.capacity)
        keys = rows.priorities[self.name].masked_fill(outside, math.inf)
        groups = groups.clamp(max=self.max_tasks - 1)
        kernels, ledger = store.kernels, store.ledger
        freed, staying = kernels.outrank(ledger, ranking.tree, keys, rows.arrivals, groups, drops)
        return kernels.fill(ledger, staying, freed)

    def _indexes(self, store: Store) -> tuple[Tasks, Ranking]:
        tasks = store.index(Tasks, self.field, self.max_tasks)
        return tasks, store.index(Ranking, self.name, 0, tasks)


def _fair_shares(totals: Tensor, ids: Tensor, capacity: int) -> Tensor:
    """Fills every task to one level. The rows left over go to the tasks with the lowest ids."""
    ordered = totals.sort().values
    sharing = torch.arange(len(totals), 0, -1, device=totals.device)
    level = ((capacity - ordered.cumsum(0) + ordered) // sharing).max()
    shares, order = totals.clamp(max=level), ids.argsort(stable=True)
    wanting = (totals > level)[order]
    extra = wanting & (wanting.cumsum(0) <= capacity - shares.sum())
    return shares.index_add(0, order, extra.long())
