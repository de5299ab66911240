"""A buffer's state as a tree of plain values and tensors, and the way back from one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.checkpoint.blocks import block_states, copied, load_blocks, signature
from rlblocks.checkpoint.file import FORMAT_VERSION, CheckpointError
from rlblocks.checkpoint.placement import Placement, place_rows
from rlblocks.checkpoint.saved import COUNTERS, MARKS, Saved, chunks, refusing_damage
from rlblocks.checks import warn
from rlblocks.composition import Composition
from rlblocks.engine.engine import Engine
from rlblocks.kernels.structures import FILLER, NO_ID, REMOVED
from rlblocks.storage.compressed import Compressed
from rlblocks.storage.fields import dtype_name
from rlblocks.storage.indexing import put, take
from rlblocks.storage.schema import Schema
from rlblocks.table.store import Store
from rlblocks.time.staged import Staged
from rlblocks.time.waiting import waiting_steps

__all__ = ["copied", "load_blocks", "restore", "snapshot"]


def snapshot(composition: Composition, engine: Engine) -> dict[str, Any]:
    """The state, with views of the held rows. docs/checkpoints.md lists its entries."""
    store, joiner, used = engine.store, engine.joiner, engine.streams.in_use()
    ledger, size, storage = store.ledger, int(store.ledger.size), store.steps.storage
    fields = store.schema.fields if store.schema else {}
    streams, waiting = {name: array[:used] for name, array in engine.streams.arrays.items()}, {}
    if fields and isinstance(joiner, Staged) and joiner.waiting is not None:
        slots = waiting_steps(streams[joiner.counter].cpu(), joiner.depth)[0].to(store.device)
        steps = joiner.waiting.steps.storage
        waiting = {key: _first(take(steps[key], slots), len(slots)) for key in steps.keys}
    return {
        "version": FORMAT_VERSION,
        "capacity": store.capacity,
        "blocks": signature(composition, engine),
        "counters": {name: int(getattr(ledger, name)) for name in COUNTERS},
        "fields": {key: [list(f.shape), dtype_name(f.dtype)] for key, f in fields.items()},
        "rows": {key: _first(storage[key], size) for key in storage.keys if fields},
        "ids": ledger.ids[:size],
        "arrivals": ledger.arrivals[:size],
        "columns": {
            name: {"values": c.values[:size], "highest": float(c.highest), "next": int(c.refreshed)}
            for name, c in store.columns.items()
        },
        "marks": {name: getattr(store.links, name)[:size] for name in MARKS if store.links},
        "streams": streams,
        "waiting": waiting,
        "faults": {kind: int(count) for kind, count in store.faults.counts.items()},
        "block_states": block_states(composition),
    }


def _first(values: Any, count: int) -> Any:
    """Objects and compressed rows as flat lists, which `torch.load` takes with `weights_only`."""
    if isinstance(values, Compressed):
        return {"lz4": values.blocks[:count].tolist()}
    return list(values[:count].flat) if isinstance(values, np.ndarray) else values[:count]


def restore(composition: Composition, engine: Engine, state: Any) -> None:
    """Checks all of `state` first, and only then overwrites the table in place."""
    store, streams, joiner = engine.store, engine.streams, engine.joiner
    engine.note_change()
    with refusing_damage():
        saved = Saved.read(state, composition, engine)
    schema = store.schema or (
        Schema(saved.fields, store.columns, store.reward) if saved.fields else None
    )
    arrays = dict(saved.streams)
    streams.grow(len(arrays["newest"]))
    if isinstance(joiner, Staged) and joiner.waiting is not None:
        joiner.reserve(1)
    earlier_blocks, begun = block_states(composition), False
    has_rows = False

    def change() -> None:
        nonlocal begun, has_rows
        begun = True
        store.schema, store.steps = schema, saved.room
        streams.clear()
        try:
            if not has_rows:  # first and only once, as they may be in the caller's tensors
                _take_rows(store, saved, placement)
                has_rows = True
            _overwrite(store, saved, placement)
        except (OSError, CheckpointError) as error:  # trying again would fail every later call
            store.empty()
            store.unfinished = None
            raise CheckpointError(
                f"the checkpoint became unreadable in mid-load, and the buffer is empty: {error}"
            ) from error
        for name, array in arrays.items():
            streams.arrays[name][: len(array)] = array
        if isinstance(joiner, Staged) and saved.waiting:
            joiner.resume(saved.waiting)
        store.rebuild()

    try:
        placement = place_rows(composition, store, saved)
        if placement is not None:
            _warn_of_gained_room(store, saved, composition.eviction)
            arrays["newest"] = placement.translate(saved, arrays["newest"])
        load_blocks(composition, store.device, saved.block_states)
        if placement is not None and hasattr(composition.sampler, "remaining"):
            composition.sampler.clear()  # type: ignore[attr-defined]  # its epoch was over other slots
        store.commit(change)
    except BaseException:
        if not begun:
            load_blocks(composition, store.device, earlier_blocks)
        raise
    engine.listeners.tell(store, engine.view)


def _warn_of_gained_room(store: Store, saved: Saved, eviction: Any) -> None:
    left = saved.counters["arrived"] - saved.size
    # A reservoir's first few replacements may look like a ring's.
    ring = saved.in_ring_order and (getattr(eviction, "keeps_order", False) or left >= saved.size)
    if store.capacity > saved.capacity and left and not ring:
        warn(
            f"the checkpoint had dropped {left:,} rows, and the next rows will fill the larger "
            "capacity whatever the eviction policy says; a reservoir is then no longer a uniform "
            "sample of all history. Load it into the capacity that it had, or a smaller one, to "
            "keep that"
        )


def _take_rows(store: Store, saved: Saved, placement: Placement | None) -> None:
    storage = store.steps.storage
    storage.forget()
    for key, rows in saved.rows.items():
        if key in storage.compressed and isinstance(rows, Compressed):
            _copy(store, storage[key].blocks, rows.blocks, placement)
        else:
            _copy(store, storage[key], rows, placement)


def _copy(store: Store, target: Any, source: Any, placement: Placement | None) -> None:
    for span, part in chunks(source):
        if isinstance(target, Compressed):
            part = target.encode(part.cpu())
        part = part.to(store.device) if isinstance(part, Tensor) else part
        if placement is None:
            target[span] = part
        else:
            put(target, placement.slots[span].to(store.device), part)


def _overwrite(store: Store, saved: Saved, placement: Placement | None) -> None:
    """Everything but the rows."""
    ledger, counters, links = store.ledger, saved.counters, store.links
    ledger.ids.fill_(NO_ID)
    ledger.arrivals.fill_(-1)
    pairs: list[tuple[Any, Any]] = [(ledger.ids, saved.ids), (ledger.arrivals, saved.arrivals)]
    for name, column in store.columns.items():
        pairs.append((column.values.zero_(), saved.columns[name].values))
        column.highest.fill_(saved.columns[name].highest)
        column.refreshed.fill_(saved.columns[name].next)
    if links is not None:
        links.clear()
        pairs += [(getattr(links, name), mark) for name, mark in saved.marks.items()]
    for target, source in pairs:
        _copy(store, target, source, placement)
    store.in_ring_order, size = saved.in_ring_order, saved.size
    if placement is not None:
        size, floor = placement.size, placement.id_floor
        # A ring starts again at slot 0.
        counters = counters | {
            "size": size,
            "id_floor": floor,
            "origin": counters["arrived"] - size,
        }
        store.in_ring_order = _renumber(store, placement)
    if links is not None:
        _follow_links(store, size)
    for name, value in counters.items():
        getattr(ledger, name).fill_(value)
    for kind, count in store.faults.counts.items():
        count.fill_(saved.faults.get(kind, 0))
    if size and saved.arrivals.min() < 0:
        store.allow_holes()
    highest = max(saved.highest_id, counters["id_floor"])
    store.id_bound = max(store.id_bound, highest + store.capacity)


def _renumber(store: Store, placement: Placement) -> bool:
    """Gives rows that have moved new ids and links. Returns whether they lie in order of age."""
    ledger, links, size = store.ledger, store.links, placement.size
    for span, ids in chunks(ledger.ids[:size]):
        slots = torch.arange(span.start, span.stop, device=store.device)
        ids.copy_((ids & REMOVED) | (slots + placement.id_floor))
        if links is not None:
            previous = take(placement.slots, links.previous[span].cpu()).to(store.device)
            links.previous[span] = torch.where(previous < size, previous, slots)
    if links is not None:
        links.previous[-1:].fill_(store.capacity)
        links.roles[-1:].fill_(FILLER)
    arrivals = ledger.arrivals[:size]
    return bool((arrivals[1:] > arrivals[:-1]).all())


def _follow_links(store: Store, size: int) -> None:
    """Derives each step's next from the previous ones."""
    links = store.links
    assert links is not None
    for span, previous in chunks(links.previous[:size]):
        slots = torch.arange(span.start, span.stop, device=store.device)
        linked = previous != slots
        put(links.next, previous[linked], slots[linked])
