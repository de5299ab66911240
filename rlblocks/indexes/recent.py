"""The newest rows of a table that holds them all."""

import torch
from torch import Tensor

from rlblocks.kernels.indexing import put
from rlblocks.memory import zeros
from rlblocks.table.episodes import SlotSet
from rlblocks.table.store import Store


class Recent:
    """Which slots hold the newest `count` arrivals."""

    def __init__(self, store: Store, count: int) -> None:
        self.count = count
        self.flags = zeros((store.capacity + 1,), torch.bool, store.device)
        self._slots = zeros((count + 1,), torch.int64, store.device)  # by arrival, as a ring
        self._spare = store.capacity

    def slots_of(self, arrivals: Tensor) -> Tensor:
        return self._slots[arrivals % self.count]

    def advance(self, store: Store, slots: Tensor) -> Tensor:
        """Takes in written slots. Returns them, and those that they pushed out of the newest."""
        ledger = store.ledger
        oldest = ledger.arrived - self.count
        arrivals = ledger.arrivals[slots]
        recent = (arrivals >= oldest) & (slots < self._spare)
        places = torch.where(recent, arrivals % self.count, self.count)
        changed = torch.cat([slots, torch.where(recent, self._slots[places], self._spare)])
        put(self._slots, places, slots)
        put(self.flags, changed, ledger.arrivals[changed] >= oldest)
        return changed

    def clear(self) -> None:
        self.flags.zero_()
        self._slots.fill_(self._spare)


class Terms:
    """The newest `count` rows, and all others."""

    reads: frozenset[str] = frozenset()

    def __init__(self, store: Store, count: int) -> None:
        self._recent = Recent(store, count)
        self.short, self.long = SlotSet(store, self._recent.flags), SlotSet(store)

    def update(self, store: Store, slots: Tensor) -> None:
        changed = self._recent.advance(store, slots)
        self.short.update(store, changed)
        self.long.update(store, changed, ~self.short.flags[changed])

    def clear(self) -> None:
        self._recent.clear()
        self.short.clear()
        self.long.clear()
