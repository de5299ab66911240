"""The table on its own, for those who write a whole buffer."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlblocks.batch import Batch
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Sampler
from rlblocks.table import slots, updates
from rlblocks.table.store import Store
from rlblocks.table.view import TableView


class Table:
    """Rows, their ids and priority columns, with the policy and sampler chosen on each call.

    The arguments, the checks and the errors are `Buffer`'s. A table knows nothing of time,
    threads or checkpoints.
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
        self._store = Store(capacity, priorities, device, seed, backend, fields, directory)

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
        return store.write(parsed, eviction)

    def sample(self, batch_size: int, sampler: Sampler) -> Batch:
        self._store.finish()
        return slots.sample(self._store, sampler, batch_size, self._store.read)

    def update(self, ids: Any, values: Mapping[str, Any]) -> None:
        """As `Buffer.update_items`."""
        self._store.finish()
        updates.update(self._store, ids, values)
