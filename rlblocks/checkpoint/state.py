"""A buffer's state as a tree of plain values and tensors, and the way back from one."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rlblocks.checkpoint.encoding import CHUNK_BYTES, materialize
from rlblocks.checkpoint.file import FORMAT_VERSION, CheckpointError
from rlblocks.checkpoint.placement import place_rows
from rlblocks.checkpoint.saved import COUNTERS, Saved, encode_fields
from rlblocks.composition import Composition
from rlblocks.kernels.indexing import put
from rlblocks.kernels.structures import NO_ID
from rlblocks.table.fields import copied as copied_objects
from rlblocks.table.nesting import label
from rlblocks.table.schema import Schema
from rlblocks.table.store import Store
from rlblocks.time.timeline import Timeline


def signature(composition: Composition, timeline: Timeline) -> dict[str, str]:
    """What must be the same in the buffer that loads a state."""
    described = {role: _kind(block) for role, block in composition.blocks().items()}
    readers = ", ".join(sorted(map(repr, timeline.blocks))) or "none"
    return described | {"readers": readers, "layout": timeline.layout}


def _kind(block: Any) -> str:
    """The class, and the settings that give its rows their meaning. Sizes may differ."""
    settings = {name: getattr(block, name, None) for name in ("name", "field", "segment")}
    given = [f"{name}={value!r}" for name, value in settings.items() if type(value) in (str, int)]
    return f"{type(block).__name__}({', '.join(given)})"


def snapshot(composition: Composition, timeline: Timeline) -> dict[str, Any]:
    """The state, with views of the held rows. docs/checkpoints.md lists its entries."""
    store, streams = timeline.store, timeline.streams
    ledger, size = store.ledger, int(store.ledger.size)
    marks = store.episodes.marks if store.episodes else {}
    used = streams.in_use()
    kept = [name for name in streams.arrays if store.schema is not None or isinstance(name, str)]
    return {
        "version": FORMAT_VERSION,
        "capacity": store.capacity,
        "blocks": signature(composition, timeline),
        "counters": {name: int(getattr(ledger, name)) for name in COUNTERS},
        "incoming": encode_fields(store.schema.fields if store.schema else {}),
        "stored": encode_fields(store.storage.fields),
        "rows": [_plain(store.storage[key][:size]) for key in store.storage.keys],
        "ids": ledger.ids[:size],
        "arrivals": ledger.arrivals[:size],
        "columns": {
            name: {"values": c.values[:size], "highest": float(c.highest), "next": int(c.refreshed)}
            for name, c in store.columns.items()
        },
        "marks": {name: mark[:size] for name, mark in marks.items()},
        "streams": [[name, _plain(streams.arrays[name][:used])] for name in kept],
        "faults": {kind: int(count) for kind, count in store.faults.counts.items()},
        "block_states": block_states(composition),
    }


def _plain(values: Any) -> Any:
    """Objects as a flat list, which `torch.load` takes with `weights_only=True`."""
    return list(values.flat) if isinstance(values, np.ndarray) else values


def copied(state: dict[str, Any]) -> dict[str, Any]:
    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):  # a view would drag all its table's memory into `torch.save`
            return leaf.detach().clone(memory_format=torch.contiguous_format)
        return copy.deepcopy(leaf)

    return tree_map(copy_leaf, state)


def block_states(composition: Composition) -> dict[str, Any]:
    states = {role: block.state_dict() for role, block in composition.having("state_dict").items()}
    return copied(states)


def load_blocks(composition: Composition, device: torch.device, states: Mapping[str, Any]) -> None:
    for role, block in composition.having("state_dict").items():
        block.load_state_dict(_placed(materialize(states[role]), block.state_dict(), device))


def _placed(saved: Any, current: Any, device: torch.device) -> Any:
    """A copy of `saved` with its tensors on `device`, but for a generator's state."""
    if isinstance(saved, Tensor):
        generator = isinstance(current, Tensor) and current.is_cpu and saved.dtype == torch.uint8
        return saved.to("cpu" if generator else device, copy=True)
    if isinstance(saved, dict):
        known = current if isinstance(current, dict) else {}
        return type(saved)((k, _placed(v, known.get(k), device)) for k, v in saved.items())
    if type(saved) in (list, tuple):
        return type(saved)(_placed(item, None, device) for item in saved)
    return copy.deepcopy(saved)


def restore(composition: Composition, timeline: Timeline, state: Any) -> None:
    """Checks all of `state` first, and only then overwrites the table in place."""
    store = timeline.store
    saved = Saved.read(state, signature(composition, timeline), timeline)
    if store.schema is not None and saved.incoming and saved.incoming != store.schema.fields:
        ours, theirs = (
            ", ".join(f"{label(key)} {field}" for key, field in fields.items())
            for fields in (store.schema.fields, saved.incoming)
        )
        raise CheckpointError(f"the checkpoint has other fields: {theirs}; this buffer has {ours}")
    if saved.incoming and store.schema is None:
        timeline.prepare(saved.incoming)
    streams = saved.stream_arrays(timeline.streams)
    storage = store.storage if store.storage.keys else store.new_storage(saved.stored)
    if saved.stored and storage.fields != saved.stored:
        raise CheckpointError("the checkpoint is damaged: its stored fields do not fit its rows")
    before = block_states(composition)
    try:
        slots = place_rows(
            composition, store, saved, lambda: load_blocks(composition, store.device, before)
        )
        load_blocks(composition, store.device, saved.block_states)
    except BaseException as error:
        load_blocks(composition, store.device, before)
        if isinstance(error, KeyError | TypeError | RuntimeError | AttributeError):
            raise CheckpointError(f"a block cannot take its saved state: {error!r}") from error
        raise
    ids, floor = _ids(store, saved, slots)
    newest = streams["newest"].cpu()
    found = newest % saved.capacity
    held = (newest >= 0) & (found < saved.size)
    if saved.size:
        found = found.clamp(max=saved.size - 1)
        held &= (saved.ids[found] == newest) & (slots[found] < store.capacity)
        streams["newest"] = torch.where(held, ids[found], -1)

    def change() -> None:
        store.storage = storage
        if saved.incoming:
            store.schema = store.schema or Schema(saved.incoming, store.columns, store.reward)
        _overwrite(store, saved, slots, ids, floor)
        timeline.streams.clear()
        for name, array in streams.items():
            timeline.streams.arrays[name][: len(array)] = array
        store.rebuild()

    store.commit(change)
    if saved.capacity != store.capacity and hasattr(composition.sampler, "remaining"):
        composition.sampler.clear()  # type: ignore[attr-defined]  # its epoch was over other slots


def _ids(store: Store, saved: Saved, slots: Tensor) -> tuple[Tensor, int]:
    """The rows' ids, and the lowest id for a slot's first row."""
    if saved.capacity == store.capacity:
        return saved.ids, saved.counters["id_floor"]
    ledger = store.ledger
    used = [int(ledger.ids[:-1].max()), int(ledger.id_floor), saved.counters["id_floor"]]
    highest = max(*used, int(saved.ids.max()) if saved.size else 0)
    floor = (highest // store.capacity + 1) * store.capacity
    return slots + floor, floor


def _overwrite(store: Store, saved: Saved, slots: Tensor, ids: Tensor, floor: int) -> None:
    ledger, device = store.ledger, store.device
    ledger.ids.fill_(NO_ID)
    ledger.arrivals.fill_(-1)
    for objects in store.storage.objects.values():
        objects.fill(None)
    pairs = [(ledger.ids, ids), (ledger.arrivals, saved.arrivals)]
    pairs += [(store.storage[key], rows) for key, rows in saved.rows.items()]
    pairs += [(store.columns[name].values, column.values) for name, column in saved.columns.items()]
    if store.episodes is not None:
        pairs += [(store.episodes.marks[name], mark) for name, mark in saved.marks.items()]
    for target, source in pairs:
        step = max(1, CHUNK_BYTES // max(target[:1].nbytes, 1))
        for start in range(0, saved.size, step):
            part = source[start : start + step]
            part = copied_objects(part) if isinstance(part, np.ndarray) else part.to(device)
            if saved.capacity == store.capacity:
                target[start : start + len(part)] = part
            else:
                put(target, slots[start : start + step].to(device), part)
    counters = saved.counters | {"size": int((slots < store.capacity).sum()), "id_floor": floor}
    if saved.capacity != store.capacity:
        counters["origin"] = counters["arrived"] - saved.size
    for name, value in counters.items():
        getattr(ledger, name).fill_(value)
    for name, column in saved.columns.items():
        store.columns[name].highest.fill_(column.highest)
        store.columns[name].refreshed.fill_(column.next)
    for kind, count in store.faults.counts.items():
        count.fill_(saved.faults.get(kind, 0))
    highest = max(floor, int(ids.max()) if saved.size else 0)
    store.id_bound = max(store.id_bound, highest + store.capacity)
