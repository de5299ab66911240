"""One pass over a table's rows, batch by batch."""

import weakref
from typing import Any

from rlblocks.batch import Batch
from rlblocks.table import Table

_drew_last: weakref.WeakKeyDictionary[Table, "Epoch"] = weakref.WeakKeyDictionary()


class Epoch:
    def __init__(self, sampler: Any, batch_size: int, resume: bool) -> None:
        if not hasattr(sampler, "remaining"):
            raise TypeError(f"epoch needs sampler=SamplerWithoutReplacement(), got {sampler}")
        self._sampler, self._batch_size, self._resume = sampler, batch_size, resume
        self._left: int | None = None  # what the sampler had left after the last batch

    def next_batch(self, table: Table) -> Batch | None:
        """`None` at the end. Raises `ValueError` if something else has drawn from the epoch."""
        sampler, size, state = self._sampler, self._batch_size, table._state
        if self._left == 0:
            return None
        if self._left is None and not self._resume:
            sampler.clear()
        count = sampler.remaining()
        if self._left is not None and (_drew_last.get(table) is not self or count != self._left):
            raise ValueError(
                "another epoch, a sample or a load came between two batches of this epoch, which "
                "would repeat and miss rows; take one epoch at a time, as in list(buffer.epoch(n))"
            )
        if count and state.gate is not None:
            count = sampler.upcoming(size, table.view)
        if not count and self._left is not None:
            return None
        batch = table._sample(
            max(min(size, count or state.count_drawable()), 1), sampler, None, None
        )
        _drew_last[table], self._left = self, sampler.remaining()
        return batch
