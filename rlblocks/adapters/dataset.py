"""A buffer as a `torch.utils.data.IterableDataset`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch.utils.data import IterableDataset, get_worker_info

if TYPE_CHECKING:
    from rlblocks import Batch, Buffer

__all__ = ["ReplayDataset"]


class ReplayDataset(IterableDataset["Batch"]):
    """Yields `buffer.sample(batch_size)`, `batches` times a pass or without end.

    Each batch is drawn when it is asked for, so it sees the latest rows and priorities. Give a
    `DataLoader` `batch_size=None` and no workers.

    Raises:
        ValueError: If `batches` is negative, or when iterated in a `DataLoader` worker.
    """

    def __init__(self, buffer: Buffer, batch_size: int, batches: int | None = None) -> None:
        if batches is not None and batches < 0:
            raise ValueError(f"batches must be None or at least 0, got {batches}")
        self.buffer = buffer
        self.batch_size = batch_size
        self.batches = batches

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            raise ValueError(
                "use num_workers=0: a worker's copy of the buffer would miss new rows and "
                "priorities, and every worker would draw the same batches"
            )
        for _ in itertools.islice(itertools.count(), self.batches):
            yield self.buffer.sample(self.batch_size)

    def __len__(self) -> int:
        if self.batches is None:
            raise TypeError("this ReplayDataset has no end; pass batches= to give it a length")
        return self.batches
