"""The table on its own, for those who write a whole buffer."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlblocks.batch import Batch
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Sampler
from rlblocks.checkpoint import state as checkpoint
from rlblocks.composition import Composition
from rlblocks.table import slots, updates
from rlblocks.table.view import TableView


class Table:
    """Rows, their ids and priority columns, with the policy and sampler chosen on each call.

    The arguments, the checks and the errors are `Buffer`'s. A table knows nothing of time or
    threads, and sets up and saves only its assigners: the other blocks are the caller's.
    """

    def __init__(
        self,
        capacity: int,
        *,
        priorities: Mapping[str, PriorityAssigner] | None = None,
        device: torch.device | str = "cpu",
        seed: int | None = None,
        backend: str = "auto",
        fields: Mapping[str, Any] | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._composition = Composition(
            capacity=capacity,
            priorities=priorities,
            eviction=_given_on_each_call,
            sampler=_given_on_each_call,
            backend=backend,
            fields=fields,
            directory=directory,
        )
        self._timeline = self._composition.build(device, seed)
        self._store = self._timeline.store
        self._composition.claim(self._store)

    @property
    def view(self) -> TableView:
        """What blocks see."""
        return TableView(self._store)

    def __len__(self) -> int:
        return len(self.view)

    def write(self, rows: Mapping[str, Any], eviction: EvictionPolicy) -> Tensor:
        """Writes rows `[n, ...]` where `eviction` says. Returns ids `[n]`, -1 if not held."""
        store = self._store
        store.finish()
        parsed = store.parse(rows)
        if not parsed.count:
            return store.ledger.ids.new_empty(0)
        store.screen_carried(parsed)
        # Wrapped, as the order that FIFO promises holds only if no other policy ever wrote.
        return store.write(parsed, lambda rows, table: eviction(rows, table))

    def sample(self, batch_size: int, sampler: Sampler) -> Batch:
        self._store.finish()
        return slots.sample(self._store, sampler, batch_size, self._store.read)

    def update(self, ids: Any, values: Mapping[str, Any]) -> None:
        """As `Buffer.update_items`."""
        self._store.finish()
        updates.update(self._store, ids, values)

    def contents(self) -> Batch:
        """As `Buffer.contents`."""
        self._store.finish()
        return self._timeline.contents()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the rows, priorities and random state."""
        self._store.finish()
        return checkpoint.copied(checkpoint.snapshot(self._composition, self._timeline))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError`, and changes nothing, unless `state` is of a table like this one."""
        self._store.finish()
        checkpoint.restore(self._composition, self._timeline, state)


def _given_on_each_call(*arguments: Any) -> Any:
    raise ValueError("a Table has no eviction policy of its own, so it needs room for every row")
