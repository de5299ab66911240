"""Offering rows to a table: assign their priorities, place them, and write them."""

import math
from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.structures import RIGHT, UNKNOWN, Admission
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.inputs import as_integers, as_reals, copied
from rlblocks.storage.nesting import Key
from rlblocks.storage.schema import Schema
from rlblocks.table.columns import Column
from rlblocks.table.rows import Rows
from rlblocks.table.store import Store
from rlblocks.time.closed import ManyRows
from rlblocks.time.direct import Offer
from rlblocks.view import TableView


def parse(store: Store, schema: Schema, data: Any, single: bool) -> Incoming:
    """Checks steps against the fields. The priorities that they carry are not yet screened."""
    rows = store.kernels.parse_rows(schema, data, single, store.device)
    if schema.objects and store.copy_objects:
        rows.values.update({key: copied(rows.values[key]) for key in schema.objects})
    if store.rows_exposed:
        rows.detach_from(store.steps.storage)
    if rows.carried:
        carried, count = rows.carried, rows.count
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


def write(
    store: Store, view: TableView, schema: Schema, offer: Offer, eviction: Any, call: int
) -> Tensor:
    """Returns the rows' ids, -1 for one that is not held. `call` is the one that made the offer."""
    incoming, kernels, ledger = offer.rows, store.kernels, store.ledger
    if incoming is None or not incoming.count:
        none = ledger.ids.new_empty(0)
        store.commit(_carry_out, store, schema, offer, (none, none, ()), None, {})
        return none
    priorities, slots, known = ask_blocks(store, view, incoming, eviction)
    if store.stream_calls != call and (offer.marks or offer.remember):
        raise ValueError(
            "a block added or cut steps while it was being asked about others, which were already "
            "joined and so are refused; make that call after this one has returned"
        )
    admission = kernels.admit(
        ledger,
        slots,
        incoming.count,
        incoming.mask,
        known == RIGHT and store.in_ring_order,
        getattr(eviction, "fills_room", False) is True,
        store.freed is not None,
        incoming.single,
    )
    if admission is None:
        raise refusal(store, slots)
    storage, (targets, ids, notes) = store.steps.storage, admission
    start = notes[0]
    if type(incoming) is ManyRows:
        (incoming, targets), start = incoming.kept(storage, targets), -1
    fields = targets, incoming.for_storage(storage, targets), incoming.count, incoming.single, start
    store.commit(_carry_out, store, schema, offer, admission, fields, priorities)
    return ids


def ask_blocks(
    store: Store, view: TableView, incoming: Incoming, eviction: Any
) -> tuple[dict[str, Tensor], Tensor, int]:
    """The newcomers' priorities, the slots that the policy names, and what is known of those."""
    rows = Rows(store, incoming)
    priorities: dict[str, Tensor] = {}
    if store.columns:
        rows._priorities = priorities
        for name, column in store.columns.items():
            priorities[name] = _first_priorities(store, view, column, rows, incoming)
        rows.column = ""
    slots = eviction(rows, view)
    known = store.kernels.trust(store.ledger, "placed", slots)
    if known == UNKNOWN or slots.shape != (incoming.count,):
        return priorities, _checked_slots(store, slots, incoming), UNKNOWN
    return priorities, slots, known


def refusal(store: Store, slots: Tensor) -> ValueError:
    """Why a kernel would not write rows to the `slots` that a policy named."""
    last = store.capacity - 1
    position = store.kernels.first_outside(slots, -1, last)
    if position < 0:
        return ValueError("the rows or their streams changed while blocks were asked about them")
    return ValueError(
        f"an eviction policy's slots must be from 0 to {last}, or -1 to reject a row; got "
        f"{slots[position].item()}"
    )


def assign(store: Store, view: TableView, column: Column, rows: Rows) -> tuple[Tensor, bool]:
    """What the column's assigner gives `rows`, and whether that is known to need no screening."""
    rows.column = column.name
    values = column.assigner(rows, view)
    known = store.kernels.trust(store.ledger, "priorities", values)
    if known == UNKNOWN:
        values = as_reals(column.name, values, store.device)
    if values.shape != (rows.count,):
        if values.shape != (rows.count, 1):
            raise ValueError(
                f"the assigner of {column.name!r} must return one priority a row, of shape "
                f"[{rows.count}], got {list(values.shape)}"
            )
        values = values[:, 0]
    # It may be a view of a column, or a tensor that the next assigner fills again.
    shared = known == UNKNOWN and (store.exposed or len(store.columns) > 1)
    return values.clone() if shared else values, known == RIGHT


def _first_priorities(
    store: Store, view: TableView, column: Column, rows: Rows, incoming: Incoming
) -> Tensor:
    """The priorities that newcomers carry, or else the assigner's. Off the CPU a bad one is 0."""
    values = incoming.carried.get(column.name)
    if values is None:
        values, right = assign(store, view, column, rows)
        if right:
            return values
    elif not store.on_host or values.isnan().any():
        values = torch.where(values.isnan(), assign(store, view, column, rows)[0], values)
    bad, mask = store.screen(column, values, incoming.mask), incoming.mask
    return values if bad is None else values.masked_fill(bad if mask is None else bad | ~mask, 0)


def _checked_slots(store: Store, slots: Any, incoming: Incoming) -> Tensor:
    """In the right form. Off the CPU, a number that is no slot is counted and becomes -1."""
    slots, count = as_integers("an eviction policy's slots", slots, store.device), incoming.count
    if slots.shape != (count,):
        got = list(slots.shape)
        raise ValueError(f"an eviction policy's slots must have shape [{count}], got {got}")
    if store.on_host:
        return slots
    bad = slots.clamp(-1, store.capacity - 1) != slots
    store.faults.count("slot", bad, incoming.mask)
    return slots.masked_fill(bad, -1)


def _carry_out(
    store: Store,
    schema: Schema,
    offer: Offer,
    admission: Admission,
    fields: tuple[Tensor, dict[Key, Any], int, bool, int] | None,
    priorities: dict[str, Tensor],
) -> Tensor | None:
    store.schema = schema
    rows, (slots, ids, notes), moved = offer.rows, admission, None
    if fields is not None and rows is not None:
        targets, values, count, single, start = fields
        kernels, ledger, links = store.kernels, store.ledger, store.links
        store.id_bound += store.capacity
        store.in_ring_order &= notes[1]
        if values:  # the caller's own arrays, which a second run must not read
            kernels.write_rows(store.steps.storage, targets, values, count, single, start)
            values.clear()
        for name, given in priorities.items():
            column = store.columns[name]
            kernels.set_priorities(ledger, column.values, column.highest, slots, given, True)
        kernels.stamp(ledger, admission, offer.newest, offer.streams, rows.mask)
        report = store.derives_from_slots()
        if links is not None:
            moved = kernels.link(
                ledger, links, slots, rows.count, offer.marks, offer.streams, rows.mask, report
            )
        elif report:
            moved = slots
    others = None if offer.remember is None else offer.remember(ids)
    return moved if others is None else others if moved is None else torch.cat([moved, others])
