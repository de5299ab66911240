"""Reading and writing rows and columns."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels import torch_kernels
from rlblocks.kernels.numba_kernels.gather import Gather, row_loops
from rlblocks.kernels.numba_kernels.scatter import Scatter
from rlblocks.kernels.structures import Ledger
from rlblocks.storage.arrays import Storage
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import Key


def gather_rows(
    storage: Storage, keys: tuple[Key, ...], ids: Tensor | None, slots: Tensor, row: int
) -> tuple[dict[Key, Any], Any]:
    gather = storage.plans.get((keys, ids is None))
    if gather is None:
        numeric = tuple(key for key in keys if key in storage.tensors)
        gather = storage.plans[keys, ids is None] = Gather(storage, numeric, ids)
    values, found = gather(slots, row)
    if len(values) < len(keys):
        slots = slots if row < 0 else slots[row]
        values = {key: values[key] if key in values else take(storage[key], slots) for key in keys}
    return values, found


def write_rows(
    storage: Storage, slots: Tensor, values: dict[Key, Any], single: bool, start: int
) -> None:
    left = storage.targets
    if start < 0 and storage.packed_keys:
        if Scatter not in storage.plans:
            storage.plans[Scatter] = Scatter(storage)
        left = storage.plans[Scatter](slots, values)
    if left:
        torch_kernels.write_rows(storage, slots, values, single, start, left)


def set_priorities(
    ledger: Ledger, column: Tensor, highest: Tensor, slots: Tensor, values: Tensor, fresh: bool
) -> None:
    row_loops.set_priorities(
        column.data_ptr(),
        highest.data_ptr(),
        slots.data_ptr(),
        values.data_ptr(),
        values.dtype is torch.float64,
        slots.numel(),
        -1 if fresh else ledger.capacity,
    )
