"""Rows by task, for tasks that are never declared."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from rlblocks.kernels.indexing import put, take
from rlblocks.kernels.structures import SumTree
from rlblocks.memory import zeros
from rlblocks.table.fields import Field
from rlblocks.table.nesting import Key, keys_under
from rlblocks.table.store import Store

_BLOCK = 64  # slots that share a count, so that the counts take a few bytes a row


def check_task_field(name: str, fields: Mapping[Key, Field | None]) -> None:
    """Raises unless the field `name` is one integer a row."""
    keys_under(name, fields)
    field = fields.get(name)
    whole = field and field.dtype and not (field.dtype.is_floating_point or field.dtype.is_complex)
    if not (field and whole and math.prod(field.shape) == 1):
        raise TypeError(f"field {name!r} must be one integer a row, the task's id; got {field}")


class Tasks:
    """Gives each task that is held one of `limit` groups. Group `limit` means none."""

    def __init__(self, store: Store, field: str, limit: int) -> None:
        self.reads = frozenset([field])
        self.field, self.limit = field, limit
        self.ids = zeros((limit + 1,), torch.int64, store.device)
        self.counts = zeros((limit + 1,), torch.int64, store.device)
        self.groups = zeros((store.capacity + 1,), torch.int64, store.device)

    def too_many(self) -> ValueError:
        return ValueError(
            f"field {self.field!r} names more than max_tasks={self.limit} tasks; raise it"
        )

    def update(self, store: Store, slots: Tensor) -> None:
        if self.field in store.storage.tensors:  # if not, the block that draws on it will say so
            tasks = take(store.storage[self.field], slots).reshape(len(slots), -1)[:, 0].long()
            store.kernels.regroup(store.ledger, self.counts, self.ids, self.groups, slots, tasks)

    def clear(self) -> None:
        self.groups.fill_(self.limit)
        self.counts.zero_()


class TaskRows:
    """How many rows each group has in each block of slots, for drawing within a task."""

    def __init__(self, store: Store, tasks: Tasks) -> None:
        self.reads, self._tasks = tasks.reads, tasks
        self._blocks = store.capacity // _BLOCK + 1
        self._groups = zeros((self._blocks * _BLOCK,), torch.int64, store.device)
        cells = tasks.limit * self._blocks  # group after group
        self._cells = zeros((cells + 1,), torch.float64, store.device)
        self._tree = SumTree(cells, store.kernels.fan_out(cells), store.device)

    def update(self, store: Store, slots: Tensor) -> None:
        groups = torch.cat([self._groups[slots], self._tasks.groups[slots]])
        put(self._groups, slots, groups[len(slots) :])
        blocks = (slots // _BLOCK).repeat(2)
        counts = (self._groups.view(-1, _BLOCK)[blocks] == groups[:, None]).sum(1)
        cells = (groups * self._blocks + blocks).clamp(max=self._tree.count)
        put(self._cells, cells, counts.double())
        store.kernels.weigh(self._tree, cells, self._cells, None, 1.0, 0.0)

    def draw(self, store: Store, groups: Tensor) -> Tensor:
        """A slot of each of `groups`, uniformly."""
        counts = self._tasks.counts[:-1]
        earlier = (counts.cumsum(0) - counts)[groups]
        within = (store.kernels.random(store.ledger, len(groups)) * counts[groups]).floor()
        cells = store.kernels.find(self._tree, (earlier + within + 0.5) / counts.sum().clamp(min=1))
        blocks = cells % self._blocks
        members = (self._groups.view(-1, _BLOCK)[blocks] == groups[:, None]).cumsum(1)
        # The block was drawn by its count, so any of its members will do.
        which = (store.kernels.random(store.ledger, len(groups)) * members[:, -1]).long()
        slots = blocks * _BLOCK + (members <= which[:, None]).sum(1)
        return slots.clamp(max=store.capacity - 1)

    def clear(self) -> None:
        self._groups.fill_(self._tasks.limit)
        self._cells.zero_()
        self._tree.clear()
