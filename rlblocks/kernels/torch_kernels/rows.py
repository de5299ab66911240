"""Reading and writing rows and columns."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.indexing import put, take
from rlblocks.kernels.structures import Ledger
from rlblocks.kernels.torch_kernels.placing import last_writers

if TYPE_CHECKING:
    from rlblocks.table.rows import Rows
    from rlblocks.table.storage import Storage


def gather_rows(
    storage: "Storage", ledger: Ledger, slots: Tensor, keys: tuple[Any, ...]
) -> tuple[dict[Any, Tensor], Tensor]:
    """Copies of the fields `keys` at `slots` of any shape, and the ids there."""
    return {key: take(storage.tensors[key], slots) for key in keys}, take(ledger.ids, slots)


def write_rows(
    storage: "Storage", slots: Tensor, rows: "Rows", start: int, targets: list[Any] | None = None
) -> None:
    """Writes the `storage.targets` given, all by default.

    `start` is the first slot if the others are known to follow it, else -1.
    """
    leaves = rows.leaves
    where: Any = None
    if start >= 0:
        where = start if rows.single else slice(start, start + rows.count)
    for key, array in storage.targets if targets is None else targets:
        value = leaves[key]
        if array is None or type(value) is Tensor:
            put(storage[key], slots, rows.tensor(key))
        else:  # numpy assigns in a tenth of the time that it takes to make a tensor
            if where is None:
                where = slots.numpy()
            array[where] = value


def set_priorities(
    ledger: Ledger, column: Tensor, highest: Tensor, slots: Tensor, values: Tensor, fresh: bool
) -> None:
    """Writes float32 or float64 `values`, the last of duplicates winning, and raises `highest`.

    `fresh` says that they are newcomers': no slot repeats, and a rejected row's value counts too.
    """
    values = values.double()
    put(column, slots, values if fresh else take(values, last_writers(ledger, slots)))
    seen = values if fresh else values.masked_fill(slots.eq(ledger.spare), 0)
    if is_dynamo_compiling():  # which drops a write to a 0-d float64 on the CPU
        highest = highest[None]
    highest.clamp_min_(seen.max())


def remember(latest: Tensor, streams: Tensor | int, values: Tensor) -> None:
    """`latest[stream] = value`, the last of each stream winning."""
    if isinstance(streams, int):
        latest[streams].copy_(values[-1])
        return
    order = torch.arange(streams.shape[0], device=streams.device)
    last = torch.empty_like(latest).scatter_reduce_(0, streams, order, "amax", include_self=False)
    put(latest, streams, values[last[streams]])
