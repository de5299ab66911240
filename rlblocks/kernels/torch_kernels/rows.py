"""Reading and writing rows and columns."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import Ledger
from rlblocks.kernels.torch_kernels.placing import last_writers
from rlblocks.storage.arrays import Storage
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import pick, put, take
from rlblocks.storage.nesting import Key
from rlblocks.storage.schema import Schema


def gather_rows(
    storage: Any,
    keys: tuple[Key, ...],
    ids: Tensor | None,
    slots: Tensor,
    rows: tuple[int, ...],
    as_arrays: bool = False,
) -> tuple[dict[Key, Any], Any]:
    """Copies of the fields `keys`, and of any `ids`, at `slots`.

    With `rows`, one for each key and a last for the ids, each is read at that row of `slots`.
    `as_arrays` lets the values be numpy arrays.
    """
    places = [slots[row] for row in rows] if rows else [slots] * (len(keys) + 1)
    values = {key: take(storage[key], places[at]) for at, key in enumerate(keys)}
    return values, None if ids is None else take(ids, places[-1])


def parse_rows(schema: Schema, data: Any, single: bool, device: torch.device) -> Incoming:
    """Checks rows against the fields. Any priorities that they carry are left as they came."""
    values, carried, count = schema.parse(data, single)
    rows = Incoming(values, schema.fields, count, device, single)
    rows.carried = carried
    return rows


def write_rows(
    storage: Storage,
    slots: Any,
    values: dict[Key, Any],
    count: int,
    single: bool,
    start: int,
    targets: list[Any] | None = None,
) -> None:
    """Writes the `storage.targets` given, all by default, from what `Incoming.for_storage` gives.

    The `count` rows go to `start` and onward or, if that is -1, to `slots`.
    """
    where: Any = None
    if start >= 0:
        where = start if single else slice(start, start + count)
    for key, array in storage.targets if targets is None else targets:
        if array is None and start >= 0:  # objects, compressed rows, or a device's
            storage[key][start : start + count] = values[key]
        elif array is None:
            put(storage[key], slots, values[key])
        else:  # numpy assigns in a tenth of the time that it takes to make a tensor
            if where is None:
                where = slots.numpy()
            array[where] = values[key]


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


def combine(ledger: Ledger, target: Any, slots: Tensor, values: Tensor, add: bool) -> Tensor:
    """For each entry, the sum or else the maximum of `target` and all `values` at its slot.

    Zeros at the spare slot.
    """
    last, held = last_writers(ledger, slots).long(), take(target, slots)
    index = last.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    held.scatter_reduce_(0, index, values.to(held.dtype), "sum" if add else "amax")
    return pick(slots < ledger.capacity, take(held, last))
