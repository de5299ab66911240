"""Drawing from the newest rows and from the others, in a table that holds all the newest."""

from torch import Tensor

from rlblocks.kernels.structures import Recent
from rlblocks.table.episodes import SlotSet
from rlblocks.table.store import Store


class Terms:
    """The newest `count` rows, and all others."""

    reads: frozenset[str] = frozenset()

    def __init__(self, store: Store, count: int) -> None:
        self._recent = Recent(store.ledger, count)
        self.short, self.long = SlotSet(store, self._recent.flags), SlotSet(store)

    def update(self, store: Store, slots: Tensor) -> None:
        changed = store.kernels.advance(store.ledger, self._recent, slots, self.long.flags)
        self.short.update(store, changed)
        self.long.update(store, changed)

    def clear(self) -> None:
        self._recent.clear()
        self.short.clear()
        self.long.clear()
