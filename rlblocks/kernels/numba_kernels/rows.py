"""Reading and writing rows and columns."""

import array
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.kernels import torch_kernels
from rlblocks.kernels.numba_kernels.compressed import span_of, take_compressed
from rlblocks.kernels.numba_kernels.forms import Forms
from rlblocks.kernels.numba_kernels.gather import Gather, row_loops
from rlblocks.kernels.numba_kernels.outputs import REAL, empty
from rlblocks.kernels.numba_loops import values as value_loops
from rlblocks.kernels.numba_loops.pointers import Entries
from rlblocks.kernels.structures import Ledger
from rlblocks.storage.arrays import Storage
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import Key
from rlblocks.storage.schema import Schema

_values = Entries(value_loops)


def parse_rows(schema: Schema, data: Any, single: bool, device: torch.device) -> Incoming:
    forms = schema.plans.get(Forms)
    if forms and type(data) is dict:
        values = data.copy()
        count = _values.count_rows(forms.address, id(values), single)
        if count >= 0 and len(values) == len(schema.fields):
            return Incoming(values, schema.fields, count, device, single, True)
    rows = torch_kernels.parse_rows(schema, data, single, device)
    if not forms and rows.count:  # which shows that such fields can exist
        schema.plans[Forms] = Forms(schema.fields, {})
    return rows


def gather_rows(
    storage: Storage,
    keys: tuple[Key, ...],
    ids: Tensor | None,
    slots: Tensor,
    rows: tuple[int, ...],
    as_arrays: bool = False,
) -> tuple[dict[Key, Any], Any]:
    gather = storage.plans.get((keys, rows, ids is None))
    if gather is None:
        gather = storage.plans[keys, rows, ids is None] = Gather(storage, keys, ids, rows)
    if storage.all_tensors:
        return gather.read(slots, as_arrays)
    values, found = gather.read(slots, as_arrays)
    for at, key in enumerate(keys):
        if key in values:
            values[key] = values.pop(key)
        else:
            own, fast = slots[rows[at]] if rows else slots, span_of(storage, key)
            values[key] = take_compressed(storage, key, own) if fast else take(storage[key], own)
    return values, found


def write_rows(
    storage: Storage,
    slots: Tensor | None,
    values: dict[Key, Any],
    count: int,
    single: bool,
    start: int,
) -> None:
    forms = storage.plans.get(Forms)
    if forms is None:
        fields = {key: storage.fields[key] for key in storage.spans}
        forms = storage.plans[Forms] = Forms(fields, storage.spans)
    slots_at, spare = (0, -1) if start >= 0 else (slots.data_ptr(), storage.count - 1)  # type: ignore[union-attr]
    if _values.count_rows(forms.address, id(values), single) != count:
        return torch_kernels.write_rows(storage, slots, values, count, single, start)
    _values.copy_rows(forms.address, start, slots_at, count, spare)
    if not storage.all_tensors:
        others = [pair for pair in storage.targets if pair[1] is None]
        torch_kernels.write_rows(storage, slots, values, count, single, start, others)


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


_hash_factors = functools.lru_cache(8)(torch_kernels.hash_factors)


def hashes_in_place(value: Any) -> bool:
    return type(value) is np.ndarray and value.flags.c_contiguous


def hash_rows(values: list[Any], count: int) -> Tensor:
    words: list[int] = []
    total = 0
    for value in values:
        width = value.nbytes // (count or 1)
        if type(value) is np.ndarray:
            words += _values.data_of(id(value)), width, value.dtype.kind == "b"
        else:
            words += value.data_ptr(), width, value.dtype is torch.bool
        total += width
    spans, factors, out = array.array("q", words), _hash_factors(total, "cpu"), empty(count, REAL)
    given = spans.buffer_info()[0], len(values), factors.data_ptr()
    row_loops.hash_rows(*given, out.data_ptr(), count)
    return out
