"""A buffer's state as a tree of plain values and tensors, and the way back from one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.checkpoint.blocks import block_states, copied, load_blocks, signature
from rlblocks.checkpoint.file import FORMAT_VERSION, CheckpointError
from rlblocks.checkpoint.placement import Placement, place_rows
from rlblocks.checkpoint.saved import COUNTERS, Saved, chunks, refusing_damage
from rlblocks.composition import Composition
from rlblocks.kernels.indexing import put
from rlblocks.kernels.structures import NO_ID
from rlblocks.table.fields import dtype_name
from rlblocks.table.schema import Schema
from rlblocks.table.store import Store
from rlblocks.time.timeline import Timeline

__all__ = ["copied", "load_blocks", "restore", "snapshot"]


def snapshot(composition: Composition, timeline: Timeline) -> dict[str, Any]:
    """The state, with views of the held rows. docs/checkpoints.md lists its entries."""
    store, streams = timeline.store, timeline.streams
    ledger, size, used = store.ledger, int(store.ledger.size), streams.in_use()
    fields = store.schema.fields if store.schema else {}
    marks = store.episodes.marks if store.episodes else {}
    return {
        "version": FORMAT_VERSION,
        "capacity": store.capacity,
        "blocks": signature(composition, timeline),
        "counters": {name: int(getattr(ledger, name)) for name in COUNTERS},
        "fields": {key: [list(f.shape), dtype_name(f.dtype)] for key, f in fields.items()},
        "rows": {key: _plain(store.storage[key][:size]) for key in store.storage.keys if fields},
        "ids": ledger.ids[:size],
        "arrivals": ledger.arrivals[:size],
        "columns": {
            name: {"values": c.values[:size], "highest": float(c.highest), "next": int(c.refreshed)}
            for name, c in store.columns.items()
        },
        "marks": {name: mark[:size] for name, mark in marks.items()},
        # A refused first row leaves room for waiting steps behind, which is no state.
        "streams": {
            name: _plain(array[:used])
            for name, array in streams.arrays.items()
            if fields or isinstance(name, str)
        },
        "faults": {kind: int(count) for kind, count in store.faults.counts.items()},
        "block_states": block_states(composition),
    }


def _plain(values: Any) -> Any:
    """Objects as a flat list, which `torch.load` takes with `weights_only=True`."""
    return list(values.flat) if isinstance(values, np.ndarray) else values


def restore(composition: Composition, timeline: Timeline, state: Any) -> None:
    """Checks all of `state` first, and only then overwrites the table in place."""
    store, streams = timeline.store, timeline.streams
    with refusing_damage():
        saved = Saved.read(state, composition, timeline)
    schema, storage = store.schema, store.storage
    if schema is None and saved.fields:
        storage = store.new_storage(saved.stored)
        schema = Schema(saved.fields, store.columns, store.reward)
        timeline.prepare(saved.fields)
    with refusing_damage():
        arrays = saved.stream_arrays(timeline)
    streams.grow(len(arrays["newest"]))
    earlier_blocks, begun = block_states(composition), False

    def change() -> None:
        nonlocal begun
        begun = True
        store.schema, store.storage = schema, storage
        streams.clear()
        try:
            _overwrite(store, saved, placement)
        except (OSError, CheckpointError) as error:  # trying again would fail every later call
            store.empty()
            store.unfinished = None
            raise CheckpointError(
                f"the checkpoint became unreadable in mid-load, and the buffer is empty: {error}"
            ) from error
        for name, array in arrays.items():
            streams.arrays[name][: len(array)] = array
        store.rebuild()

    try:
        placement = place_rows(composition, store, saved)
        load_blocks(composition, store.device, saved.block_states)
        if placement is not None:
            arrays["newest"] = placement.translate(saved, arrays["newest"])
            if hasattr(composition.sampler, "remaining"):  # its epoch was over other slots
                composition.sampler.clear()  # type: ignore[attr-defined]
        store.commit(change)
    except BaseException:
        if not begun:
            load_blocks(composition, store.device, earlier_blocks)
        raise


def _overwrite(store: Store, saved: Saved, placement: Placement | None) -> None:
    ledger, counters = store.ledger, saved.counters
    ledger.ids.fill_(NO_ID)
    ledger.arrivals.fill_(-1)
    for objects in store.storage.objects.values():
        objects.fill(None)
    pairs = [(ledger.arrivals, saved.arrivals)]
    if placement is None:
        pairs.append((ledger.ids, saved.ids))
    else:
        size, floor = placement.size, placement.id_floor
        origin = counters["arrived"] - size  # a ring starts again at slot 0
        counters = counters | {"size": size, "id_floor": floor, "origin": origin}
        torch.arange(floor, floor + size, out=ledger.ids[:size])
    pairs += [(store.storage[key], rows) for key, rows in saved.rows.items()]
    for name, column in store.columns.items():
        pairs.append((column.values.zero_(), saved.columns[name].values))
        column.highest.fill_(saved.columns[name].highest)
        column.refreshed.fill_(saved.columns[name].next)
    if store.episodes is not None:
        pairs += [(store.episodes.marks[name], mark) for name, mark in saved.marks.items()]
    for target, source in pairs:
        for span, part in chunks(source):
            part = part.to(store.device) if isinstance(part, Tensor) else part
            if placement is None:
                target[span] = part
            else:
                put(target, placement.slots[span].to(store.device), part)
    for name, value in counters.items():
        getattr(ledger, name).fill_(value)
    for kind, count in store.faults.counts.items():
        count.fill_(saved.faults.get(kind, 0))
    store.id_bound = max(
        store.id_bound, max(saved.highest_id, counters["id_floor"]) + store.capacity
    )
