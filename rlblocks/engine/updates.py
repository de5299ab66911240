"""Changing and removing rows that are held already."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.checks import not_among, one_of
from rlblocks.engine.writing import assign
from rlblocks.kernels.structures import FILLER, REMOVED
from rlblocks.storage.fields import cast
from rlblocks.storage.indexing import put, take
from rlblocks.storage.inputs import as_numbers, as_objects, as_reals, as_tensor, copied
from rlblocks.storage.nesting import Key, flatten, label, names, root
from rlblocks.table.columns import Column
from rlblocks.table.rows import HeldRows, Rows
from rlblocks.table.store import Store
from rlblocks.view import TableView

_TENSORS = {Tensor}
_REDUCIBLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8}
_REDUCIBLE |= {torch.int64, torch.int32, torch.int16, torch.int8}


def update(
    store: Store, ids: Any, values: Mapping[str, Any], fixed: Collection[str], reduce: str | None
) -> None:
    """Writes columns and fields by name, except for the `fixed` fields."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise TypeError(f"values must map names to values, got {type(values).__name__}")
    if reduce is not None:
        one_of("reduce", reduce, "add", "max")
    # Reading any other values may run the user's code, and that another update.
    briefly = type(values) is dict and _TENSORS.issuperset(map(type, values.values()))
    slots, priorities, fields = store.locate(ids, briefly and store.changes is None), [], {}
    for name, value in values.items():
        column = store.columns.get(name)
        if column is not None:
            at, given = _align(name, slots, as_reals(name, value, store.device), (), reduce)
            if reduce is not None:
                at, given = _screened(store, column, at, given, only_finite=True)[1:]
                given = store.kernels.combine(
                    store.ledger, column.values, at, given, reduce == "add"
                )
            given = given.clone() if store.exposed else given
            priorities.append(_screened(store, column, at, given))
        else:
            for key, leaf in flatten({name: value}, lambda k, _: k in store.steps.fields).items():
                fields[key] = _plan_field(store, key, slots, leaf, fixed, reduce)
    if slots.numel():
        store.commit(_write, store, priorities, fields)
        if store.changes is not None:
            fillers = [at for _, at, _ in priorities if at.numel() > slots.numel()]
            store.changes.append(fillers[0] if fillers else slots.view(-1))


def refresh(store: Store, view: TableView, name: str, ids: Any, limit: int | None) -> None:
    """Has a column's assigner score the rows `ids`, or else the next `limit`, or else all."""
    column, ledger, start = store.column(name), store.ledger, None
    if ids is not None:
        slots = store.locate(ids).view(-1)
    else:
        order = ledger.ramp(min(limit or store.capacity, store.capacity))
        size = ledger.size.clamp(min=1)
        slots = torch.where(order < ledger.size, (order + column.refreshed) % size, store.capacity)
        start = (column.refreshed + order.shape[0]) % size
    mask = slots < store.capacity
    if store.freed is not None:
        mask &= take(ledger.arrivals, slots) >= 0
    slots = slots[mask] if store.on_host else slots.masked_fill(~mask, store.capacity)
    priorities = []
    if slots.numel() and store.steps.keys:
        rows = Rows(store, HeldRows(store, slots, None if store.on_host else mask))
        rows._priorities = {other: take(c.values, slots) for other, c in store.columns.items()}
        draws = store.draws.item() if store.on_host else None
        try:
            scores = assign(store, view, column, rows)[0]
            priorities.append(_screened(store, column, slots, scores, rows.mask))
        except BaseException:
            if draws is not None:
                store.draws[...] = draws
            raise

    def change() -> None:
        _write(store, priorities, {})
        if start is not None and limit is not None:
            column.refreshed.copy_(start)
        if store.changes is not None:
            store.changes += [at for _, at, _ in priorities]

    store.commit(change)


def remove(store: Store, ids: Any) -> None:
    """Empties the slots of the rows `ids`."""
    slots = store.locate(ids).view(-1)
    ledger = store.ledger
    links = store.links
    spare = store.capacity
    if not slots.numel() or not store.steps.keys:
        return
    store.allow_holes()
    earlier = later = slots
    if links is not None:
        if links.shares_frames:  # a frame that only the removed step needed goes with it
            frames = take(links.previous, slots)
            slots = torch.cat(
                [slots, torch.where(take(links.roles, frames) == FILLER, frames, spare)]
            )
        earlier, later = take(links.previous, slots), take(links.next, slots)
        earlier = earlier.masked_fill(earlier == slots, spare)
    removed = take(ledger.ids, slots) | REMOVED

    def change() -> Tensor:
        put(ledger.ids, slots, removed)
        ledger.arrivals.index_fill_(0, slots, -1)
        ledger.vouched.clear()
        if links is None:
            return slots
        links.roles.index_fill_(0, slots, FILLER)
        put(links.previous, slots, slots)
        put(links.next, earlier, earlier)
        if not links.shares_frames:  # otherwise the next step's frame stays until it is overwritten
            put(links.previous, later, later)
            put(links.next, slots, slots)
        return store.kernels.review(ledger, links, torch.cat([slots, earlier, later]))

    store.commit(change)


def _screened(
    store: Store,
    column: Column,
    slots: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    only_finite: bool = False,
) -> tuple[Column, Tensor, Tensor]:
    bad = store.screen(column, values, mask, only_finite)
    slots = slots if bad is None else slots.masked_fill(bad, store.capacity)
    links = store.links
    if column.ranked and links is not None and links.shares_frames and not only_finite:
        # An episode's first frame is worth what its first step is, so that they leave together.
        frames = take(links.previous, slots)
        fillers = torch.where(take(links.positions, frames) == 0, frames, store.capacity)
        return column, torch.cat([fillers, slots]), values.repeat(2)
    return column, slots, values


def _align(
    key: Key, slots: Tensor, values: Any, shape: tuple[int, ...], reduce: str | None
) -> tuple[Tensor, Any]:
    """Flat slots, and a value of `shape` for each."""
    leading, given = slots.shape, values.shape
    if len(leading) == 1 and given == leading + shape:
        return slots, values
    if reduce is not None and not given:  # one number for all, as in counting visits
        return slots.view(-1), values.expand(slots.numel(), *shape).contiguous()
    if given in (leading + shape, leading + shape + (1,)) or (shape == (1,) and given == leading):
        return slots.view(-1), values.reshape(slots.numel(), *shape)
    if len(leading) > 1 and given in (leading[:-1] + shape, leading[:-1] + shape + (1,)):
        # Earlier steps go last and so win: a slice is drawn by its first step.
        count = leading[:-1].numel()
        each = torch.arange(count, device=slots.device).repeat(leading[-1])
        slots = slots.reshape(count, leading[-1]).flip(1).T.reshape(-1)
        return slots, take(values.reshape(count, *shape), each)
    raise ValueError(
        f"{label(key)} must have shape {list(leading + shape)} to match the ids, got {list(given)}"
    )


def _plan_field(
    store: Store, key: Key, slots: Tensor, value: Any, fixed: Collection[str], reduce: str | None
) -> tuple[Tensor, Any]:
    storage = store.steps.storage
    grouped = [getattr(index, "fixed_field", None) for index in store.indexes.values()]
    if root(key) in fixed or root(key) in grouped:
        raise ValueError(
            f"field {label(key)} cannot be updated: the buffer's episodes or tasks are built on it"
        )
    if key not in storage.fields:
        known = [*store.columns, *names(storage.keys)]
        reason = not_among("field or column", label(key).strip("'"), known)
        raise ValueError(f"{reason} (a field to fill in later needs a placeholder in the rows)")
    field = storage.fields[key]
    values: Any
    if reduce is not None and field.dtype not in _REDUCIBLE:
        raise TypeError(f"field {label(key)} is {field}, for which torch has no {reduce!r}")
    if field.dtype is None:
        values = as_objects(key, value, single=slots.ndim == 0)
        values = copied(values) if store.copy_objects else values
    else:
        numbers = cast(key, as_numbers(key, value), field.dtype, root(key) == store.reward)
        values = as_tensor(numbers, store.device)
    slots, values = _align(key, slots, values, field.shape, reduce)
    if reduce is None:
        values = take(values, store.kernels.last_writers(store.ledger, slots))
    else:
        values = store.kernels.combine(store.ledger, storage[key], slots, values, reduce == "add")
    return slots, storage.compressed[key].encode(values) if key in storage.compressed else values


def _write(
    store: Store,
    priorities: list[tuple[Column, Tensor, Tensor]],
    fields: dict[Key, tuple[Tensor, Tensor | np.ndarray]],
) -> None:
    for key, (slots, values) in fields.items():
        put(store.steps.storage[key], slots, values)
        store.revalue(root(key), slots)
    for column, slots, values in priorities:
        store.kernels.set_priorities(
            store.ledger, column.values, column.highest, slots, values, False
        )
        store.revalue(column.name, slots)
