"""Drawing an episode first, and then a slice of it."""

import torch
from torch import Tensor

from rlblocks.memory import zeros
from rlblocks.table.episodes import SlotSet
from rlblocks.table.store import Store


class EpisodeStarts:
    """An episode's last drawable start stands for it; jumps of 2**k steps back reach the others."""

    reads: frozenset[str] = frozenset()

    def __init__(self, store: Store) -> None:
        assert store.episodes is not None
        self._links = store.episodes.links
        self._last = SlotSet(store)
        shape = (store.capacity.bit_length(), store.capacity + 1)
        self._jumps = zeros(shape, torch.int32, store.device)

    def update(self, store: Store, slots: Tensor) -> None:
        links = self._links
        store.kernels.lift(store.ledger, links, self._jumps, slots)
        slots = torch.cat([slots, links.previous[slots]])
        following = links.next[slots]
        followed = links.drawable[following] & (following != slots)
        self._last.update(store, slots, links.drawable[slots] & ~followed)

    def draw(self, store: Store, count: int) -> Tensor:
        return store.kernels.random_ancestors(
            store.ledger, self._jumps, self._last.draw(store, count)
        )

    def clear(self) -> None:
        self._last.clear()
