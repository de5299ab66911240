"""The order of steps in a table whose eviction keeps neighbours together."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlblocks.kernels.indexing import put
from rlblocks.kernels.structures import FILLER, Links, SumTree
from rlblocks.memory import zeros

if TYPE_CHECKING:
    from rlblocks.table.store import Store

_TOUCHED_AT_ONCE = 2**20


class SlotSet:
    """A flag for each slot, with a count and uniform draws."""

    def __init__(self, store: "Store", flags: Tensor | None = None) -> None:
        self.flags = (
            zeros((store.capacity + 1,), torch.bool, store.device) if flags is None else flags
        )
        self.tree = SumTree(store.capacity, store.kernels.fan_out(store.capacity), store.device)

    def update(self, store: "Store", slots: Tensor, flags: Tensor | None = None) -> None:
        """Sets the flags of `slots`, or takes note that they were set."""
        if flags is not None:
            put(self.flags, slots, flags)
        store.kernels.weigh(self.tree, slots, None, self.flags, 1.0, 0.0)

    def count(self) -> Tensor:
        return self.tree.sums[-1].sum()

    def draw(self, store: "Store", count: int) -> Tensor:
        return store.kernels.find(self.tree, store.kernels.spread(store.ledger, count, False))

    def clear(self) -> None:
        self.flags.zero_()
        self.tree.clear()


class Episodes:
    """Keeps `links` current, and with them which slots are drawable and which hold a step.

    `fillers` says that some slots hold no step, and `needs_previous` that a step counts only while
    the slot before it is held.
    """

    def __init__(self, store: "Store", links: Links, fillers: bool, needs_previous: bool) -> None:
        self.links = links
        self.drawable = SlotSet(store, links.drawable)
        self.steps = SlotSet(store) if fillers else None
        self.marks = {"gap": links.gap, "ended": links.ended, "role": links.role}
        self._needs_previous = needs_previous
        self._chunk = max(1, _TOUCHED_AT_ONCE // (links.before + links.after + 1))
        self.clear()

    def update(self, store: "Store", slots: Tensor, fresh: bool) -> list[Tensor]:
        """Takes in new rows, in order, or rows that now end an episode. Returns what changed."""
        links, changes = self.links, []
        for chunk in [slots] if slots.shape[0] <= self._chunk else slots.split(self._chunk):
            touched = store.kernels.link(store.ledger, links, chunk, fresh)
            self.drawable.update(store, touched)
            if self.steps is not None:
                whole = (links.role[touched] != FILLER) & (touched < store.capacity)
                if self._needs_previous:
                    whole &= links.previous[touched] != touched
                self.steps.update(store, touched, whole)
            changes.append(touched)
        return changes

    def clear(self) -> None:
        self.links.clear()
        self.drawable.clear()
        if self.steps is not None:
            self.steps.clear()
