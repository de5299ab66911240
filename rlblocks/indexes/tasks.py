"""Rows by task, for tasks that are never declared."""

import math
from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.indexing import lexical_order, put
from rlblocks.kernels.structures import SumTree
from rlblocks.memory import zeros
from rlblocks.table.store import Store
from rlblocks.table.view import TableView

_BLOCK = 64  # slots that share a count, so that the counts take a few bytes a row


def task_ids(field: str, values: Any) -> Tensor:
    """A field's values as int64 `[n]`. Raises `TypeError` unless they are one integer a row."""
    is_tensor = isinstance(values, Tensor)
    if not is_tensor or values.is_floating_point() or math.prod(values.shape[1:]) != 1:
        got = f"{values.dtype} of shape {list(values.shape[1:])}" if is_tensor else "no tensor"
        raise TypeError(f"field {field!r} must be one integer a row, the task's id; got {got}")
    return values.reshape(-1).long()


class Tasks:
    """Gives each task that is held one of `limit` groups. Group `limit` means none."""

    def __init__(self, store: Store, field: str, limit: int) -> None:
        self.reads = frozenset([field])
        self.field, self.limit = field, limit
        self.ids = zeros((limit + 1,), torch.int64, store.device)
        self.counts = zeros((limit + 1,), torch.int64, store.device)
        self._blocks = store.capacity // _BLOCK + 1
        self.groups = zeros((self._blocks * _BLOCK,), torch.int64, store.device)
        cells = limit * self._blocks  # a count for each group in each block, group after group
        self._cells = zeros((cells + 1,), torch.float64, store.device)
        self._tree = SumTree(cells, store.kernels.fan_out(cells), store.device)

    def group(self, store: Store, tasks: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        """The group of each task, and the id of each group once new tasks have taken free ones."""
        used = self.counts[:-1] > 0
        known, groups = ((tasks[:, None] == self.ids[:-1]) & used).max(1)
        new = ~known if real is None else ~known & real
        groups = torch.where(known, groups, self.limit)
        ids = self.ids
        if not store.eager or new.any():
            order = lexical_order((~new).byte(), tasks)
            distinct = torch.cat([new[order[:1]], tasks[order[1:]] != tasks[order[:-1]]])
            number = torch.empty_like(order).scatter_(0, order, distinct.cumsum(0) - 1)
            free = used.byte().argsort(stable=True)[number.clamp(0, self.limit - 1)]
            groups = torch.where(new & (number < (~used).sum()), free, groups)
            ids = ids.index_put((groups,), tasks)
        return groups if real is None else groups.masked_fill(~real, self.limit), ids

    def update(self, store: Store, slots: Tensor) -> None:
        values = TableView(store)[self.field]
        tasks = task_ids(self.field, values[slots.clamp(max=store.capacity - 1)])
        groups, ids = self.group(store, tasks, slots < store.capacity)
        former = self.groups[slots]
        once = (
            store.kernels.last_writers(store.ledger, slots) == store.ledger.ramp(len(slots))
        ).long()
        self.counts.index_add_(0, groups, once).index_add_(0, former, -once)
        self.ids.copy_(ids)
        put(self.groups, slots, groups)
        cells = torch.cat([former, groups]) * self._blocks + (slots // _BLOCK).repeat(2)
        cells = cells.clamp(max=self._tree.count)
        self._cells.index_add_(0, cells, torch.cat([-once, once]).double())
        store.kernels.weigh(self._tree, cells, self._cells, None, 1.0, 0.0)

    def draw(self, store: Store, groups: Tensor) -> Tensor:
        """A slot of each of `groups`, uniformly."""
        counts = self.counts[:-1]
        earlier = (counts.cumsum(0) - counts)[groups]
        within = (store.kernels.random(store.ledger, len(groups)) * counts[groups]).floor()
        cells = store.kernels.find(self._tree, (earlier + within + 0.5) / counts.sum().clamp(min=1))
        blocks = cells % self._blocks
        members = (self.groups.view(-1, _BLOCK)[blocks] == groups[:, None]).cumsum(1)
        # The block was drawn by its count, so any of its members will do.
        which = (store.kernels.random(store.ledger, len(groups)) * members[:, -1]).long()
        slots = blocks * _BLOCK + (members <= which[:, None]).sum(1)
        return slots.clamp(max=store.capacity - 1)

    def clear(self) -> None:
        self.groups.fill_(self.limit)
        self.counts.zero_()
        self._cells.zero_()
        self._tree.clear()
