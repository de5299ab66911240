"""Telling blocks that have `on_change` which slots have changed."""

import weakref
from typing import Any

import torch
from torch import Tensor

from rlblocks.state.state import State
from rlblocks.view import TableView


class Listeners:
    def __init__(self) -> None:
        self.blocks: dict[int, Any] = {}  # by identity, a function that gives the block or None
        self.untold: list[tuple[Any, Tensor]] = []

    def add(self, state: State, block: Any) -> None:
        """From now on `block` hears of every change, and first of the rows that are held."""
        if id(block) in self.blocks and self.blocks[id(block)]() is block:
            return
        state.graphs.refuse("tell a new block of changes", reads_miss_it=False)
        if state.steps.keys:
            count = int(state.ledger.size) if state.on_host else state.capacity
            self.untold.append((block, torch.arange(count, device=state.device)))
        try:
            self.blocks[id(block)] = weakref.ref(block)  # one that came with a call may end
        except TypeError:
            self.blocks[id(block)] = lambda: block

    def note(self, slots: Tensor) -> None:
        """`slots` may repeat, and may be the spare slot."""
        for key in [key for key, ref in self.blocks.items() if ref() is None]:
            del self.blocks[key]  # in place: dynamo would rebuild a new dict without weakrefs
        self.untold += [(ref(), slots) for ref in self.blocks.values()]

    def tell(self, state: State, view: TableView) -> None:
        """A block that raises has been told; the others then hear at the next call."""
        while self.untold:
            block, slots = self.untold[0]
            if state.on_host:
                given = slots.numpy()  # which picks faster
                slots = torch.from_numpy(given[given < state.capacity])
            else:
                slots = slots.masked_fill(slots == state.capacity, 0)
            try:
                if slots.shape[0]:
                    block.on_change(slots, view)
            except Exception:
                del self.untold[0]
                raise
            del self.untold[0]
