"""Writing priorities and fields of rows that are held already."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.checks import not_among
from rlblocks.kernels.indexing import put, take
from rlblocks.table.columns import Column, as_priorities
from rlblocks.table.fields import as_numbers, as_objects, as_tensor, cast
from rlblocks.table.nesting import Key, flatten, label, names, root
from rlblocks.table.rows import Rows
from rlblocks.table.slots import as_integers
from rlblocks.table.store import Store

_TENSORS = {Tensor}


def locate(store: Store, ids: Any, fleeting: bool = False) -> Tensor:
    """Slots shaped like `ids`; the spare slot for -1 and for rows that have left."""
    ids = as_integers("ids", ids, store.device)
    flat = ids if ids.ndim == 1 else ids.view(-1)
    slots, all_held = store.kernels.locate(store.ledger, flat, fleeting)
    if store.eager and not all_held:
        position = store.kernels.first_outside(flat, -1, min(store.id_bound, 2**63 - 1))
        if position >= 0:
            raise ValueError(f"no row of this buffer ever had the id {flat[position].item()}")
    return slots if ids is flat else slots.view(ids.shape)


def update(store: Store, ids: Any, values: Mapping[str, Any], fixed: Collection[str] = ()) -> None:
    """Writes columns and fields by name, except for the `fixed` fields."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise TypeError(f"values must map names to values, got {type(values).__name__}")
    # Reading any other values may run the user's code, and that another call.
    fleeting = type(values) is dict and _TENSORS.issuperset(map(type, values.values()))
    slots = locate(store, ids, fleeting)
    priorities, fields = [], {}
    for name, value in values.items():
        if name in store.columns:
            given = as_priorities(name, value, store.device)
            at, given = _align(name, slots, given, ())
            priorities.append(_screened(store, store.columns[name], at, given))
        else:
            for key, leaf in flatten({name: value}, lambda k, _: k in store.storage.fields).items():
                fields[key] = _plan_field(store, key, slots, leaf, fixed)
    if slots.numel():
        store.commit(_write, store, priorities, fields)


def refresh(store: Store, name: str, ids: Any, limit: int | None, read: Callable[..., Any]) -> None:
    """Has a column's assigner score the rows `ids`, or else the next `limit`, or else all."""
    column, ledger, start = store.column(name), store.ledger, None
    if ids is not None:
        slots = locate(store, ids).view(-1)
    else:
        order = ledger.ramp(min(limit or store.capacity, store.capacity))
        size = ledger.size.clamp(min=1)
        slots = torch.where(order < ledger.size, (order + column.refreshed) % size, store.capacity)
        start = (column.refreshed + order.shape[0]) % size
    mask = slots < store.capacity
    if store.eager:
        slots = slots[mask]
    if slots.numel() and store.storage.keys:
        rows = Rows.at(store, read(slots), slots)
        rows.mask = None if store.eager else mask
        rows.priorities = {other: store.columns[other].values[slots] for other in store.columns}
        values = column.assign(store, rows)
        store.commit(_write, store, [_screened(store, column, slots, values, rows.mask)], {})
        if start is not None and limit is not None:
            column.refreshed.copy_(start)


def _screened(
    store: Store, column: Column, slots: Tensor, values: Tensor, mask: Tensor | None = None
) -> tuple[Column, Tensor, Tensor]:
    bad = column.screen(store, values, mask)
    return column, slots if bad is None else slots.masked_fill(bad, store.capacity), values


def _align(key: Key, slots: Tensor, values: Any, shape: tuple[int, ...]) -> tuple[Tensor, Any]:
    """Flat slots, and a value of `shape` for each."""
    leading, given = slots.shape, values.shape
    if len(leading) == 1 and given == leading + shape:
        return slots, values
    if given in (leading + shape, leading + shape + (1,)) or (shape == (1,) and given == leading):
        return slots.view(-1), values.reshape(slots.numel(), *shape)
    if len(leading) == 2 and given in (leading[:1] + shape, leading[:1] + shape + (1,)):
        # Earlier steps go last and so win: a slice is drawn by its first step.
        each = torch.arange(leading[0], device=slots.device).repeat(leading[1])
        return slots.flip(1).T.reshape(-1), take(values.reshape(leading[0], *shape), each)
    raise ValueError(
        f"{label(key)} must have shape {list(leading + shape)} to match the ids, got {list(given)}"
    )


def _plan_field(
    store: Store, key: Key, slots: Tensor, value: Any, fixed: Collection[str]
) -> tuple[Tensor, Any]:
    if root(key) in fixed or any(root(key) in index.reads for index in store.indexes.values()):
        raise ValueError(
            f"field {label(key)} cannot be updated: the buffer's episodes or tasks are built on it"
        )
    if key not in store.storage.fields:
        known = [*store.columns, *names(store.storage.keys)]
        reason = not_among("field or column", label(key).strip("'"), known)
        raise ValueError(f"{reason} (a field to fill in later needs a placeholder in the rows)")
    field = store.storage.fields[key]
    values: Tensor | np.ndarray
    if field.dtype is None:
        values = store.own(as_objects(key, value, single=slots.ndim == 0))
    else:
        numbers = cast(key, as_numbers(key, value), field.dtype, root(key) == store.reward)
        values = as_tensor(numbers, store.device)
    slots, values = _align(key, slots, values, field.shape)
    return slots, take(values, store.kernels.last_writers(store.ledger, slots))


def _write(
    store: Store,
    priorities: list[tuple[Column, Tensor, Tensor]],
    fields: dict[Key, tuple[Tensor, Any]],
) -> None:
    for key, (slots, values) in fields.items():
        put(store.storage[key], slots, values)
    for column, slots, values in priorities:
        store.kernels.set_priorities(
            store.ledger, column.values, column.highest, slots, values, False
        )
        for index in store.indexes.values():
            if column.name in index.reads:
                index.update(store, slots)
