"""Reading rows, and writing columns."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlblocks.kernels.indexing import put, take
from rlblocks.kernels.structures import (
    Ledger,
)
from rlblocks.kernels.torch_kernels.placing import last_writers

if TYPE_CHECKING:
    from rlblocks.table.storage import Storage


def gather_rows(
    storage: "Storage", ledger: Ledger, slots: Tensor, keys: tuple[Any, ...]
) -> tuple[dict[Any, Tensor], Tensor]:
    """Copies of the fields `keys` at `slots` of any shape, and the ids there."""
    return {key: take(storage.tensors[key], slots) for key in keys}, take(ledger.ids, slots)


def set_priorities(
    ledger: Ledger, column: Tensor, highest: Tensor, slots: Tensor, values: Tensor, fresh: bool
) -> None:
    """Writes float32 or float64 `values`, the last of duplicates winning, and raises `highest`.

    `fresh` says that they are newcomers': no slot repeats, and a rejected row's value counts too.
    """
    values = values.double()
    put(column, slots, values if fresh else take(values, last_writers(ledger, slots)))
    seen = values if fresh else values.masked_fill(slots == ledger.capacity, 0)
    highest[None].clamp_(min=seen.max())  # torch.compile drops a write to a 0-d float64 on the CPU


def remember(latest: Tensor, streams: Tensor | int, values: Tensor) -> None:
    """`latest[stream] = value`, the last of each stream winning."""
    if isinstance(streams, int):
        latest[streams].copy_(values[-1])
        return
    order = torch.arange(streams.shape[0], device=streams.device)
    last = torch.empty_like(latest).scatter_reduce_(0, streams, order, "amax", include_self=False)
    put(latest, streams, values[last[streams]])
