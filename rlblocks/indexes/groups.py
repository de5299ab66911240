"""Rows by the value of an integer field, such as a task's id. Values are never declared."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlblocks.checks import whole_number
from rlblocks.kernels.structures import GroupBlocks, Grouping
from rlblocks.state.state import State
from rlblocks.storage.fields import Field
from rlblocks.storage.free_memory import require_room
from rlblocks.storage.nesting import Key, keys_under


def flat_integers(values: Tensor) -> Tensor:
    """int64 `[n]`, contiguous, of one whole number a row."""
    if values.ndim != 1 or values.dtype is not torch.int64:
        values = values.reshape(-1).long()
    return values if values.is_contiguous() else values.contiguous()


class Membership(Grouping):
    """Groups the rows that are held or, if `drawable`, only those that can be drawn."""

    def __init__(self, state: State, field: str, limit: int, drawable: bool = False) -> None:
        self.reads = frozenset([field])
        self.field, self.limit, self._drawable = field, limit, drawable
        self.fixed_field = field  # as an update could bring more values than there is room for
        self.stays = not drawable  # a ranking reads it
        require_room(256 * limit, state.device)
        # A table that small never holds too many values, but a call may bring as many again.
        super().__init__(state.ledger, 2 * state.capacity if state.capacity <= limit else limit)
        if state.steps.keys:
            self.check_fields(state.steps.fields)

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

    def update(self, state: State, slots: Tensor, moved: bool) -> None:
        given = state.steps.read(state.kernels, slots, (self.field,))[0][self.field]
        gate = state.gate if self._drawable else None
        state.kernels.regroup(state.ledger, self, slots, flat_integers(given), gate)


class DrawableGroups(Membership):
    """The drawable rows of each group, and where they lie."""

    def __init__(self, state: State, field: str, limit: int) -> None:
        super().__init__(state, field, limit, True)
        self.blocks = GroupBlocks(state.ledger, self.room, state.kernels.fan_out)

    def update(self, state: State, slots: Tensor, moved: bool) -> None:
        super().update(state, slots, moved)
        state.kernels.count_blocks(self, self.blocks, slots)

    def clear(self) -> None:
        super().clear()
        self.blocks.clear()


class Groups:
    """The drawable rows by the value of an integer field.

    Raises `ValueError` if they have more values than the limit; off the CPU that is counted.
    """

    __slots__ = ("_settings", "_state")

    def __init__(self, state: State, field: str, limit: int) -> None:
        self._state, self._settings = state, (field, limit)
        index = self._index()
        if not state.on_host:
            state.faults.count("task", index.counts[:-1].sum() < state.drawable_count())

    def _index(self) -> DrawableGroups:
        state = self._state
        index = state.indexes.get(state, DrawableGroups, self._settings)
        if state.on_host and state.kernels.total(index.blocks.tree) < state.count_drawable():
            raise index.too_many()
        return index

    @property
    def values(self) -> Tensor:
        """int64 `[limit]`: the values in rising order, and then entries that stand for none."""
        return self._state.kernels.ordered_groups(self._index())[0][: self._settings[1]]

    @property
    def counts(self) -> Tensor:
        """int64 `[limit]`: how many rows have each of `values`; 0 where that stands for none."""
        return self._state.kernels.ordered_groups(self._index())[1][: self._settings[1]]

    def draw(self, values: Any) -> Tensor:
        """int64 `[n]`: for each of `values` `[n]`, a slot with it, uniformly; or else -1."""
        state, index = self._state, self._index()
        values = state.as_integers("values", values).view(-1)
        return state.kernels.draw_in_groups(state.ledger, index, index.blocks, values)

    def draw_evenly(self, count: int) -> Tensor:
        """int64 `[count]`: as many slots with each value, give or take one, in random order."""
        state, index = self._state, self._index()
        values = state.kernels.even_values(state.ledger, index, whole_number("count", count, 0))
        return state.kernels.draw_in_groups(state.ledger, index, index.blocks, values)
