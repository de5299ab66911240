"""Rows by the value of an integer field, such as a task's id. Values are never declared."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.structures import SumTree
from rlblocks.storage.fields import Field
from rlblocks.storage.free_memory import require_room
from rlblocks.storage.indexing import put, take
from rlblocks.storage.inputs import as_integers
from rlblocks.storage.memory import zeros
from rlblocks.storage.nesting import Key, keys_under
from rlblocks.table.store import Store

_BLOCK = 64  # slots that share a count, so that the counts take a few bytes a row
LAST = 2**63 - 1


def flat_integers(values: Tensor) -> Tensor:
    """int64 `[n]`, contiguous, of one whole number a row."""
    if values.ndim != 1 or values.dtype is not torch.int64:
        values = values.reshape(-1).long()
    return values if values.is_contiguous() else values.contiguous()


class Membership:
    """Gives each value of `field` one of `room` groups. Group `room` means none.

    It counts the rows that are held or, if `drawable`, only those that can be drawn.
    """

    def __init__(self, store: Store, field: str, limit: int, drawable: bool) -> None:
        self.reads = frozenset([field])
        self.field, self.limit, self._drawable = field, limit, drawable
        self.fixed_field = field  # as an update could bring more values than there is room for
        # A table that small never holds too many values, but a call may bring as many again.
        self.room = 2 * store.capacity if store.capacity <= limit else limit
        require_room(256 * limit, store.device)
        self.values = zeros((self.room + 1,), torch.int64, store.device)
        self.counts = zeros((self.room + 1,), torch.int64, store.device)
        self.groups = zeros((store.capacity + 1,), torch.int64, store.device)
        if store.steps.keys:
            self.check_fields(store.steps.fields)

    def check_fields(self, fields: Mapping[Key, Field]) -> None:
        """Raises unless the field is one integer a row."""
        keys_under(self.field, fields)
        field = fields.get(self.field)
        dtype = field and field.dtype
        whole = dtype and not (dtype.is_floating_point or dtype.is_complex)
        if not (field and whole and math.prod(field.shape) == 1):
            raise TypeError(
                f"field {self.field!r} must be one integer a row, such as a task's id; got {field}"
            )

    def too_many(self) -> ValueError:
        return ValueError(
            f"field {self.field!r} has more values than max_tasks={self.limit} allows; raise it "
            "(in a block of your own, it is limit=)"
        )

    def update(self, store: Store, slots: Tensor, moved: bool) -> None:
        given = store.steps.read(store.kernels, slots, (self.field,))[0][self.field]
        state = (self.counts, self.values, self.groups)
        gate = store.gate if self._drawable else None
        store.kernels.regroup(store.ledger, *state, slots, flat_integers(given), gate)

    def clear(self) -> None:
        self.groups.fill_(self.room)
        self.counts.zero_()


class BlockCounts:
    """How many rows each group has in each block of slots, for drawing within a group."""

    def __init__(self, store: Store, membership: Membership) -> None:
        self.reads, self._membership = membership.reads, membership
        self._blocks = store.capacity // _BLOCK + 1
        self._groups = zeros((self._blocks * _BLOCK,), torch.int64, store.device)
        cells = membership.room * self._blocks  # group after group
        self._cells = zeros((cells + 1,), torch.float64, store.device)
        self._tree = SumTree(cells, store.kernels.fan_out(cells), store.device)

    def update(self, store: Store, slots: Tensor, moved: bool) -> None:
        groups = torch.cat([self._groups[slots], self._membership.groups[slots]])
        put(self._groups, slots, groups[len(slots) :])
        blocks = (slots // _BLOCK).repeat(2)
        counts = (self._groups.view(-1, _BLOCK)[blocks] == groups[:, None]).sum(1)
        cells = (groups * self._blocks + blocks).clamp(max=self._tree.count)
        put(self._cells, cells, counts.double())
        store.kernels.weigh(self._tree, cells, self._cells, None, 1.0, 0.0)

    def draw(self, store: Store, groups: Tensor) -> Tensor:
        """A slot of each of `groups`, uniformly."""
        counts = self._membership.counts[:-1]
        earlier = (counts.cumsum(0) - counts)[groups]
        within = (store.kernels.random(store.ledger, len(groups)) * counts[groups]).floor()
        fractions = (earlier + within + 0.5) / counts.sum().clamp(min=1)
        cells = store.kernels.find(self._tree, fractions.clamp_(max=1))
        blocks = cells % self._blocks
        members = (self._groups.view(-1, _BLOCK)[blocks] == groups[:, None]).cumsum(1)
        # The block was drawn by its count, so any of its members will do.
        which = (store.kernels.random(store.ledger, len(groups)) * members[:, -1]).long()
        return blocks * _BLOCK + (members <= which[:, None]).sum(1)

    def clear(self) -> None:
        self._groups.fill_(self._membership.room)
        self._cells.zero_()
        self._tree.clear()


class Groups:
    """The drawable rows by the value of an integer field.

    Raises `ValueError` if they have more values than the limit; off the CPU that is counted.

    Attributes:
        values, counts: int64 `[limit]` each: the values in rising order, and their numbers of
            rows. Entries with a count of 0 come last, and stand for no value.
    """

    def __init__(self, store: Store, field: str, limit: int) -> None:
        membership = store.index(Membership, field, limit, True)
        self._store, self._blocks = store, store.index(BlockCounts, membership)
        counts = membership.counts[:-1]
        left_out = counts.sum() < store.drawable_count()
        if not store.on_host:
            store.faults.count("task", left_out)
        elif left_out:
            raise membership.too_many()
        # By value, as the numbering of groups depends on history and checkpoints do not keep it.
        values, order = membership.values[:-1].masked_fill(counts == 0, LAST).sort(stable=True)
        order = take(order, (take(counts, order) == 0).byte().argsort(stable=True))
        self._order, self.values, self.counts = order[:limit], values[:limit], counts[order[:limit]]

    def draw(self, values: Any) -> Tensor:
        """int64 `[n]`: for each of `values` `[n]`, a slot with it, uniformly; -1 if there is
        none."""
        values = as_integers("values", values, self._store.device).view(-1)
        at = torch.searchsorted(self.values, values).clamp(max=self.values.shape[0] - 1)
        found = (take(self.values, at) == values) & (take(self.counts, at) > 0)
        return torch.where(found, self._blocks.draw(self._store, take(self._order, at)), -1)
