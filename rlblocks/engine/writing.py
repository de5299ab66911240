"""Offering rows to a table: assign their priorities, place them, and write them."""

import math
from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.structures import Admission
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.inputs import as_integers, as_reals, copied
from rlblocks.storage.nesting import Key
from rlblocks.storage.schema import Schema
from rlblocks.table.columns import Column
from rlblocks.table.rows import Rows
from rlblocks.table.store import Store
from rlblocks.time.direct import Offer
from rlblocks.view import TableView


def parse(store: Store, schema: Schema, data: Any, single: bool) -> Incoming:
    """Checks steps against the fields. The priorities that they carry are not yet screened."""
    values, carried, count = schema.parse(data, single)
    rows = Incoming(values, schema.fields, count, store.device, single)
    if schema.objects and store.copy_objects:
        values.update({key: copied(values[key]) for key in schema.objects})
    if store.exposed:
        rows.detach_from(store.steps.storage)
    if carried:
        given = {name: as_reals(name, value, store.device) for name, value in carried.items()}
        for name, priorities in given.items():
            if priorities.shape not in ((count,), (count, 1), () if single else (count,)):
                shape = list(priorities.shape)
                raise ValueError(f"priority {name!r} must have shape [{count}], got {shape}")
        rows.carried = {name: values.view(count).clone() for name, values in given.items()}
    return rows


def screen_carried(store: Store, rows: Incoming) -> None:
    """Off the CPU, a bad priority gives way to the assigner's."""
    for name, values in rows.carried.items():
        bad = store.screen(store.columns[name], values, rows.mask)
        if bad is not None:
            values.masked_fill_(bad, math.nan)


def write(store: Store, view: TableView, schema: Schema, offer: Offer, eviction: Any) -> Tensor:
    """Returns the rows' ids, -1 for one that is not held."""
    incoming = offer.rows
    if incoming is None or not incoming.count:
        none = store.ledger.ids.new_empty(0)
        store.commit(_carry_out, store, schema, offer, (none, none, ()), None, {})
        return none
    rows = Rows(store, incoming)
    for name, column in store.columns.items():
        rows._priorities[name] = _first_priorities(store, view, column, rows, incoming)
    rows._column = ""
    admission = _admit(store, eviction, eviction(rows, view), incoming)
    values = incoming.for_storage(store.steps.storage, admission[0])
    store.commit(_carry_out, store, schema, offer, admission, values, rows._priorities)
    return admission[1]


def assign(store: Store, view: TableView, column: Column, rows: Rows) -> Tensor:
    """What the column's assigner gives `rows`, in the right shape but not yet screened."""
    rows._column = column.name
    values = as_reals(column.name, column.assigner(rows, view), store.device)
    if values.shape != (rows.count,):
        if values.shape != (rows.count, 1):
            raise ValueError(
                f"the assigner of {column.name!r} must return one priority a row, of shape "
                f"[{rows.count}], got {list(values.shape)}"
            )
        values = values[:, 0]
    # It may be a view of a column, or a tensor that the next assigner fills again.
    return values.clone() if store.exposed or len(store.columns) > 1 else values


def _first_priorities(
    store: Store, view: TableView, column: Column, rows: Rows, incoming: Incoming
) -> Tensor:
    """The priorities that newcomers carry, or else the assigner's. Off the CPU a bad one is 0."""
    values = incoming.carried.get(column.name)
    if values is None:
        values = assign(store, view, column, rows)
        if store.kernels.is_vouched(store.ledger, "priorities", values):
            return values
    elif not store.on_host or values.isnan().any():
        values = torch.where(values.isnan(), assign(store, view, column, rows), values)
    bad, mask = store.screen(column, values, incoming.mask), incoming.mask
    return values if bad is None else values.masked_fill(bad if mask is None else bad | ~mask, 0)


def _admit(store: Store, eviction: Any, slots: Any, incoming: Incoming) -> Admission:
    kernels, ledger, last = store.kernels, store.ledger, store.capacity - 1
    slots = as_integers("an eviction policy's slots", slots, store.device)
    if slots.shape != (incoming.count,):
        raise ValueError(
            f"an eviction policy's slots must have shape [{incoming.count}], got "
            f"{list(slots.shape)}"
        )
    ring = kernels.is_vouched(ledger, "ring", slots) and store.in_ring_order
    if ring:
        pass
    elif not store.on_host:
        bad = slots.clamp(-1, last) != slots
        store.faults.count("slot", bad, incoming.mask)
        slots = slots.masked_fill(bad, -1)
    elif (position := kernels.first_outside(slots, -1, last)) >= 0:
        raise ValueError(
            f"an eviction policy's slots must be from 0 to {last}, or -1 to reject a row; got "
            f"{slots[position].item()}"
        )
    as_given = getattr(eviction, "fills_room", False) is True
    return kernels.admit(ledger, slots, incoming.mask, ring, as_given, store.freed is not None)


def _carry_out(
    store: Store,
    schema: Schema,
    offer: Offer,
    admission: Admission,
    values: dict[Key, Any] | None,
    priorities: dict[str, Tensor],
) -> Tensor | None:
    store.schema = schema
    kernels, ledger, (slots, ids, notes), moved = store.kernels, store.ledger, admission, None
    if values is not None and offer.rows is not None:
        store.id_bound += store.capacity
        store.in_ring_order &= notes[1]
        kernels.write_rows(store.steps.storage, slots, values, offer.rows.single, notes[0])
        for name, given in priorities.items():
            column = store.columns[name]
            kernels.set_priorities(ledger, column.values, column.highest, slots, given, True)
        kernels.stamp(ledger, admission)
        links = store.links
        moved = slots if links is None else kernels.link(ledger, links, slots, *offer.marks)
    others = offer.remember and offer.remember(ids)
    return moved if others is None else others if moved is None else torch.cat([moved, others])
