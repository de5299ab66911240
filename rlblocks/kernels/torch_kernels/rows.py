"""Reading and writing rows and columns."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import Ledger, Priorities
from rlblocks.kernels.torch_kernels.placing import last_writers
from rlblocks.storage.arrays import Storage
from rlblocks.storage.devices import masked
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import pick, put, take
from rlblocks.storage.nesting import Key


def gather_rows(
    storage: Any,
    keys: tuple[Key, ...],
    ledger: Ledger | None,
    slots: Tensor,
    rows: tuple[int, ...],
) -> tuple[dict[Key, Any], Any]:
    """Copies of the fields `keys`, and with a `ledger` of the ids, at `slots`.

    With `rows`, one for each key and a last for the ids, each is read at that row of `slots`.
    """
    places = [slots[row] for row in rows] if rows else [slots] * (len(keys) + 1)
    values = {key: take(storage[key], places[at]) for at, key in enumerate(keys)}
    return values, None if ledger is None else take(ledger.ids, places[-1])


def write_rows(storage: Storage, slots: Tensor, rows: Incoming) -> None:
    """Writes the fields that are stored as tensors, of rows that are `ready_for` the storage."""
    for key, tensor in storage.tensors.items():
        put(tensor, slots, rows.tensor(key))


def set_priorities(
    ledger: Ledger, column: Priorities, slots: Tensor, values: Tensor, fresh: bool
) -> None:
    """Writes float64 `values`, the last of duplicates winning, and raises the highest.

    `fresh` says that they are newcomers': no slot repeats, and a rejected row's value counts too.
    """
    highest = column.highest
    put(column.values, slots, values if fresh else take(values, last_writers(ledger, slots)))
    seen = values if fresh else masked(values, slots == ledger.spare, 0)
    if is_dynamo_compiling():  # which drops a write to a 0-d float64 on the CPU
        highest = highest[None]
    highest.clamp_min_(seen.max())


def combine(ledger: Ledger, target: Any, slots: Tensor, values: Tensor, add: bool) -> Tensor:
    """For each entry, the sum or else the maximum of `target` and all `values` at its slot.

    Zeros at the spare slot.
    """
    last, held = last_writers(ledger, slots).long(), take(target, slots)
    index = last.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    dtype = held.dtype
    if dtype is torch.bool:  # CUDA reduces no flags, and their sum is their maximum
        held, add = held.to(torch.uint8), False
    held.scatter_reduce_(0, index, values.to(held.dtype), "sum" if add else "amax")
    return pick(slots < ledger.capacity, take(held, last).to(dtype))
