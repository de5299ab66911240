"""Telling blocks that have `on_change` which slots have changed."""

import weakref
from typing import Any

import torch
from torch import Tensor

from rlblocks.table.store import Store
from rlblocks.view import TableView


class Listeners:
    def __init__(self) -> None:
        self._blocks: dict[int, Any] = {}  # by identity, a function that gives the block or None
        self._untold: list[tuple[Any, Tensor]] = []

    def add(self, store: Store, block: Any) -> None:
        """From now on `block` hears of every change, and first of the rows that are held."""
        if id(block) in self._blocks and self._blocks[id(block)]() is block:
            return
        if store.steps.keys:
            slots = torch.arange(store.capacity, device=store.device)
            self._untold.append(
                (block, slots[: int(store.ledger.size)] if store.on_host else slots)
            )
        store.changes = store.changes or []
        try:
            self._blocks[id(block)] = weakref.ref(block)  # one that came with a call may end
        except TypeError:
            self._blocks[id(block)] = lambda: block

    def tell(self, store: Store, view: TableView) -> None:
        """A block that raises has been told; the others then hear at the next call."""
        while store.changes:
            slots, spare = store.changes[0], store.capacity
            if store.on_host:
                given = slots.numpy()  # which picks faster
                slots = torch.from_numpy(given[given < spare])
            else:
                slots = slots.masked_fill(slots == spare, 0)
            for key in [key for key, ref in self._blocks.items() if ref() is None]:
                del self._blocks[key]  # in place: dynamo would rebuild a new dict without weakrefs
            self._untold += [(ref(), slots) for ref in self._blocks.values()]
            del store.changes[0]
        while self._untold:
            block, slots = self._untold[0]
            try:
                if slots.shape[0]:
                    block.on_change(slots.clone(), view)
            except Exception:
                del self._untold[0]
                raise
            del self._untold[0]
