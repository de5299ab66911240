"""Rows by age."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.checks import real_number, whole_number
from rlblocks.indexes.ranked import Ranking
from rlblocks.kernels.structures import Recent, SlotSet
from rlblocks.storage.indexing import take
from rlblocks.storage.inputs import as_integers
from rlblocks.table.store import Store


class SplitByAge:
    """The drawable rows among the newest `count` arrivals, and all others."""

    reads: frozenset[str] = frozenset()

    def __init__(self, store: Store, count: int) -> None:
        self._recent = Recent(store.ledger, whole_number("count", count))
        self.newer, self.older = store.new_set(), store.new_set()

    def update(self, store: Store, slots: Tensor, moved: bool) -> None:
        kernels, ledger, flags = store.kernels, store.ledger, self._recent.flags
        changed = kernels.advance(ledger, self._recent, slots)
        kernels.mark_flagged(ledger, self.newer, changed, flags, True, store.gate)
        kernels.mark_flagged(ledger, self.older, changed, flags, False, store.gate)

    def clear(self) -> None:
        for part in (self._recent, self.newer, self.older):
            part.clear()


class Subset:
    """Some of the drawable rows."""

    __slots__ = ("_members", "_store")

    def __init__(self, store: Store, members: SlotSet) -> None:
        self._store, self._members = store, members

    @property
    def count(self) -> Tensor:
        """int64 `[]`: how many there are."""
        return self._members.count()

    def draw(self, count: int) -> Tensor:
        """int64 `[count]`: slots of them, uniformly and with replacement; -1 if there are none."""
        store, count = self._store, whole_number("count", count, 0)
        if store.on_host and not store.kernels.total(self._members.tree):
            return store.ledger.ids.new_full((count,), -1)
        slots = store.kernels.random_members(store.ledger, self._members, count)
        return slots if store.on_host else torch.where(self.count > 0, slots, -1)

    def mixed_into(self, slots: Any, share: float) -> Tensor:
        """int64 `[n]`: `slots` `[n]`, with uniform draws of these rows for the first `share`.

        A negative slot gets one too. The share is rounded at random, and so is exact on average.
        If there are no such rows, all slots stay.
        """
        store = self._store
        if type(share) is not float or not 0 <= share <= 1:
            share = real_number("share", share, 0, 1)
        slots = as_integers("slots", slots, store.device)
        if slots.ndim != 1:
            raise ValueError(f"slots must have shape [n], got {list(slots.shape)}")
        return store.kernels.mix_in(store.ledger, self._members, slots, share)


def newest(store: Store, ranks: Any) -> Tensor:
    ranks = as_integers("ranks", ranks, store.device)
    if store.on_host:
        count = store.count_drawable()
        if (position := store.kernels.first_outside(ranks, 0, count - 1)) >= 0:
            got = ranks.view(-1)[position].item()
            raise ValueError(
                f"ranks must be below the {count} drawable rows and not negative: {got}"
            )
    flat, ledger = ranks.view(-1), store.ledger
    if store.in_ring_order:
        members = None if store.gate is None else store.drawable
        return store.kernels.newest_in_ring(ledger, members, flat).view(ranks.shape)
    kept = [i.recent for i in store.indexes.values() if type(i) is Ranking and i.recent]
    if kept and store.on_host:  # a short-term memory has the answer, unless it has gaps
        arrivals = ledger.arrived - 1 - ledger.ramp(int(flat.max()) + 1 if len(flat) else 0)
        slots = take(kept[0].slots, arrivals % kept[0].count)
        if not store.kernels.undrawable(ledger, store.gate, slots).any() and torch.equal(
            take(ledger.arrivals, slots), arrivals
        ):
            return take(slots, ranks)
    arrivals = ledger.arrivals[:-1]
    arrivals = arrivals if store.gate is None else arrivals.masked_fill(~store.gate[:-1], -1)
    slots = take(arrivals.argsort(descending=True, stable=True), flat.clamp(0, store.capacity - 1))
    return torch.where((flat >= 0) & (flat < store.drawable_count()), slots, -1).view(ranks.shape)
