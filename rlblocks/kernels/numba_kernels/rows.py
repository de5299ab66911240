"""Reading and writing rows and columns."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels import torch_kernels
from rlblocks.kernels.numba_kernels.compressed import span_of, take_compressed
from rlblocks.kernels.numba_kernels.gather import Gather, row_loops
from rlblocks.kernels.numba_kernels.outputs import REAL, empty
from rlblocks.kernels.numba_kernels.scatter import Scatter
from rlblocks.kernels.structures import Ledger
from rlblocks.storage.arrays import Storage
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import Key


def gather_rows(
    storage: Storage,
    keys: tuple[Key, ...],
    ids: Tensor | None,
    slots: Tensor,
    rows: tuple[int, ...],
) -> tuple[dict[Key, Any], Any]:
    gather = storage.plans.get((keys, rows, ids is None))
    if gather is None:
        gather = storage.plans[keys, rows, ids is None] = Gather(storage, keys, ids, rows)
    if storage.all_tensors:
        return gather(slots)
    values, found = gather(slots)
    for at, key in enumerate(keys):
        if key in values:
            values[key] = values.pop(key)
        else:
            own, fast = slots[rows[at]] if rows else slots, span_of(storage, key)
            values[key] = take_compressed(storage, key, own) if fast else take(storage[key], own)
    return values, found


def write_rows(
    storage: Storage, slots: Tensor, values: dict[Key, Any], single: bool, start: int
) -> None:
    left = storage.targets
    if start < 0 and storage.packed_keys:
        if Scatter not in storage.plans:
            storage.plans[Scatter] = Scatter(storage)
        left = storage.plans[Scatter](slots, values)
    elif single and storage.all_tensors and start >= 0:
        for key, array in left:
            array[start] = values[key]  # type: ignore[index]
        return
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


def combine(ledger: Ledger, target: Any, slots: Tensor, values: Tensor, add: bool) -> Tensor:
    column = type(target) is Tensor and target.dtype is torch.float64 and target.stride() == (1,)
    if not (column and values.is_contiguous()):
        return torch_kernels.combine(ledger, target, slots, values, add)
    out, double = empty(slots.numel(), REAL), values.dtype is torch.float64
    given = target.data_ptr(), slots.data_ptr(), values.data_ptr(), double, add
    row_loops.combine(ledger.address, *given, out.data_ptr(), slots.numel())
    return out
