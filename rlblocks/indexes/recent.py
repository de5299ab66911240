"""Rows by age."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.checks import real_number, whole_number
from rlblocks.indexes.ranked import Ranking
from rlblocks.kernels.structures import Recent, SlotSet
from rlblocks.state.state import State
from rlblocks.storage.indexing import take


class SplitByAge:
    """The drawable rows among the newest `count` arrivals, and all others."""

    reads: frozenset[str] = frozenset()

    def __init__(self, state: State, count: int) -> None:
        self._recent = Recent(state.ledger, whole_number("count", count))
        self.parts = state.new_set(), state.new_set()

    def update(self, state: State, slots: Tensor, moved: bool) -> None:
        state.kernels.split_by_age(state.ledger, self._recent, *self.parts, slots, state.gate)

    def clear(self) -> None:
        for part in (self._recent, *self.parts):
            part.clear()


class Subset:
    """Some of the drawable rows."""

    __slots__ = ("_newest", "_part", "_state")

    def __init__(self, state: State, newest: int, part: int) -> None:
        self._state, self._newest, self._part = state, newest, part

    def _members(self) -> SlotSet:
        return self._state.index(SplitByAge, self._newest).parts[self._part]

    @property
    def count(self) -> Tensor:
        """int64 `[]`: how many there are."""
        return self._members().count()

    def draw(self, count: int) -> Tensor:
        """int64 `[count]`: slots of them, uniformly and with replacement; -1 if there are none."""
        state = self._state
        if type(count) is not int or count < 0:
            count = whole_number("count", count, 0)
        return state.kernels.random_members(state.ledger, self._members(), count)

    def mixed_into(self, slots: Any, share: float) -> Tensor:
        """int64 `[n]`: `slots` `[n]`, with uniform draws of these rows for a random `share`.

        A negative slot gets one too. The share is rounded at random, and so is exact on average.
        If there are no such rows, all slots stay.
        """
        state = self._state
        if type(share) is not float or not 0 <= share <= 1:
            share = real_number("share", share, 0, 1)
        slots = state.as_integers("slots", slots)
        if slots.ndim != 1:
            raise ValueError(f"slots must have shape [n], got {list(slots.shape)}")
        return state.kernels.mix_in(state.ledger, self._members(), slots, share)


def newest(state: State, ranks: Any) -> Tensor:
    ranks = state.as_integers("ranks", ranks)
    if state.on_host:
        count = state.count_drawable()
        if (position := state.kernels.first_outside(ranks, 0, count - 1)) >= 0:
            got = ranks.view(-1)[position].item()
            raise ValueError(
                f"ranks must be below the {count} drawable rows and not negative: {got}"
            )
    flat, ledger = ranks.view(-1), state.ledger
    if state.in_ring_order:
        members = None if state.gate is None else state.drawable
        return state.kernels.newest_in_ring(ledger, members, flat).view(ranks.shape)
    kept = [i.recent for i in state.indexes.built.values() if type(i) is Ranking and i.recent]
    if kept and state.on_host:  # a short-term memory has the answer, unless it has gaps
        arrivals = ledger.arrived - 1 - ledger.ramp(int(flat.max()) + 1 if len(flat) else 0)
        slots = take(kept[0].slots, arrivals % kept[0].count)
        if not state.kernels.undrawable(ledger, state.gate, slots).any() and torch.equal(
            take(ledger.arrivals, slots), arrivals
        ):
            return take(slots, ranks)
    arrivals = ledger.arrivals[:-1]
    arrivals = arrivals if state.gate is None else arrivals.masked_fill(~state.gate[:-1], -1)
    slots = take(arrivals.argsort(descending=True, stable=True), flat.clamp(0, state.capacity - 1))
    return torch.where((flat >= 0) & (flat < state.drawable_count()), slots, -1).view(ranks.shape)
