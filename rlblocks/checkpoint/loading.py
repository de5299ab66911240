"""The plan of a load: what to copy where. The rows stay in their file until they are copied."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from rlblocks.blocks.merging import HashPriority
from rlblocks.checkpoint.blocks import ON_READ, ON_WRITE, copied, load_blocks, signature
from rlblocks.checkpoint.placement import Placement, place_rows
from rlblocks.checkpoint.rows import chunks
from rlblocks.checkpoint.saved import Saved, refusing_damage
from rlblocks.composition import Composition
from rlblocks.kernels.structures import FILLER, REMOVED
from rlblocks.plans.fields import Room, widened
from rlblocks.plans.updates import refuse_first_holes
from rlblocks.state.state import State
from rlblocks.storage.blobs import Blobs, Compressed, as_array
from rlblocks.storage.indexing import take

Copies = Iterator[tuple[Any, slice | Tensor, Any]]
"""Each a target, a place in it, and a few megabytes of values."""


@attrs.define
class Load:
    """Attributes:
    rows, others: The copies of the rows' values, and of everything else by slot or by stream.
    numbers: Tensors, each with the number to fill it with.
    rescored: The columns that their assigners must fill anew.
    """

    room: Room
    rows: Callable[[], Copies] | None
    others: Callable[[], Copies]
    numbers: list[tuple[Tensor, float]]
    in_ring_order: bool
    has_holes: bool
    id_bound: int
    rescored: list[str]


def was_joined_on_write(tree: Any, composition: Composition) -> bool:
    """Whether only the choice of join, which the user left open, keeps `tree` from loading."""
    blocks = tree.get("blocks") if isinstance(tree, Mapping) else None
    reading, ours = composition.reading, signature(composition)
    may_choose = (
        composition.join is None and ours["layout"] == ON_READ and not reading.reads_episode
    )
    return may_choose and blocks == ours | {"layout": ON_WRITE}


def plan_load(composition: Composition, state: State, tree: Any, new_table: Any) -> Load:
    """Checks all of `tree`, and gives the blocks their states. `new_table` makes a scratch one."""
    with refusing_damage():
        saved = Saved.read(tree, composition, state)
    carries = any(not saved.waiting[n].isnan().all() for n in state.columns if saved.waiting)
    room = widened(state, saved.room, len(saved.streams["newest"]), 0, carries)
    placement = place_rows(composition, state, saved, new_table)
    eviction: Any = composition.eviction
    adds = placement is not None and hasattr(eviction, "add_state")
    has_dropped = adds and (saved.arrivals >= 0).sum() > state.capacity
    of_dropping = copied(eviction.state_dict()) if has_dropped else None
    load_blocks(composition, state.device, saved.block_states)
    if of_dropping is not None:
        eviction.add_state(of_dropping)
    counters, in_ring_order = dict(saved.counters), saved.in_ring_order
    if placement is not None:
        if hasattr(composition.sampler, "remaining"):  # its epoch was over other slots
            composition.sampler.clear()  # type: ignore[attr-defined]
        origin = counters["arrived"] - placement.size  # a ring starts again at slot 0
        counters |= {"size": placement.size, "id_floor": placement.id_floor, "origin": origin}
        in_ring_order = placement.in_order_of_age(saved)
    counters["least_new_id"] = max(counters["id_floor"], _above_undone_ids(state, saved, placement))
    numbers: list[Any] = [(getattr(state.ledger, name), value) for name, value in counters.items()]
    numbers.append((state.ledger.fill_rate, _fill_rate(state, saved)))
    numbers += state.faults.loaded(saved.faults)
    for name, column in state.columns.items():
        numbers += [
            (column.highest, saved.columns[name].highest),
            (column.refreshed, saved.columns[name].next),
        ]
    if state.links is not None:  # the spare slot took the rows that had to leave
        numbers.append((state.links.roles[-1:], FILLER))
    has_holes = bool(saved.size and saved.arrivals.min() < 0)
    if has_holes and state.freed is None:
        refuse_first_holes(state)
    if state.in_ring_order and not in_ring_order:
        state.graphs.refuse("load rows that are not in the order of a ring")
    if _fill_rate(state, saved) < 1 and not state.ledger.fills_slowly:
        state.graphs.refuse("load a smaller reservoir", reads_miss_it=False)
    hashed = [n for n, block in composition.priorities.items() if isinstance(block, HashPriority)]
    stale = hashed if tree["version"] <= 2 else []  # whose hash was another
    return Load(
        room,
        lambda: _rows(state, room, saved, placement),
        lambda: _others(state, room, saved, placement),
        numbers,
        in_ring_order and (state.in_ring_order or not state.graphs.write),
        has_holes,
        max(state.id_bound, max(saved.highest_id, counters["least_new_id"]) + state.capacity),
        [*stale, *getattr(eviction, "stale_columns", ())],
    )


def _above_undone_ids(state: State, saved: Saved, placement: Placement | None) -> int:
    """The least new id, so that those of the rows that this load undoes stay stale."""
    least, highest = int(state.ledger.least_new_id), int(state.highest_id())
    if placement is None and highest >= 0:
        ours = state.ledger.ids[: int(state.ledger.size)]
        undone = len(ours) > saved.size or any(
            ((ours[span] & ~REMOVED) > (ids.to(state.device) & ~REMOVED)[: len(ours[span])]).any()
            for span, ids in chunks(saved.ids)
        )
        least = max(least, (highest // state.capacity + 1) * state.capacity * undone)
    return least


def _fill_rate(state: State, saved: Saved) -> float:
    """A reservoir that gains room fills it at the rate at which it has kept rows so far."""
    if state.capacity <= saved.capacity or saved.size < saved.capacity:
        return saved.fill_rate
    return min(saved.fill_rate, saved.size / saved.counters["arrived"])


def _by_slot(state: State, target: Any, source: Any, placement: Placement | None) -> Copies:
    for span, part in chunks(source):
        place = span if placement is None else placement.slots[span].to(state.device)
        if isinstance(target, Blobs):
            wanted = None if isinstance(place, slice) else place.numpy() < state.capacity
            part = target.encode(part.cpu(), wanted)
        yield target, place, _on(state, part)


def _on(state: State, values: Any) -> Any:
    return values.to(state.device) if isinstance(values, Tensor) else values


def _rows(state: State, room: Room, saved: Saved, placement: Placement | None) -> Copies:
    frames: dict[bytes, bytes] = {}
    storage = room.steps.storage
    shared = [key for pair in storage.shared for key in pair]
    for key, rows in saved.rows.items():
        target = storage[key]
        if isinstance(target, Compressed) and isinstance(rows, Compressed):
            target, rows = target.blobs, rows.blobs
        for _, place, values in _by_slot(state, target, rows, placement):
            if key in shared:  # equal frames become one blob, however they were saved
                values = as_array([frames.setdefault(blob, blob) for blob in values])
            yield target, place, values


def _others(state: State, room: Room, saved: Saved, placement: Placement | None) -> Copies:
    ledger, links, streams = state.ledger, state.links, dict(saved.streams)
    pairs = [(column.values, saved.columns[name].values) for name, column in state.columns.items()]
    pairs += [
        (getattr(links, name), mark) for name, mark in saved.marks.items() if name != "previous"
    ]
    for target, source in [(ledger.arrivals, saved.arrivals), *pairs]:
        yield from _by_slot(state, target, source, placement)
    for target, place, ids in _by_slot(state, ledger.ids, saved.ids, placement):
        if placement is not None and isinstance(place, Tensor):
            ids = (ids & REMOVED) | (place + placement.id_floor)
        yield target, place, ids
    for span, previous in chunks(saved.marks["previous"]) if links else ():
        assert links is not None
        slots, previous = torch.arange(span.start, span.stop, device="cpu"), previous.cpu()
        if placement is not None:
            slots, previous = placement.slots[span], take(placement.slots, previous)
        linked = (previous != slots) & (torch.maximum(previous, slots) < state.capacity)
        yield links.previous, _on(state, slots[linked]), _on(state, previous[linked])
        yield links.next, _on(state, previous[linked]), _on(state, slots[linked])
    if placement is not None:
        streams["newest"] = placement.translate(saved, streams["newest"])
    for name, array in streams.items():
        yield room.streams.arrays[name], slice(len(array)), _on(state, array)
    for key, frames in saved.last_frames.items():
        yield (
            room.streams.last_frames[key],
            _on(state, streams["length"].nonzero()[:, 0]),
            _on(state, frames),
        )
    if room.stage is not None and saved.waiting:
        places = _on(state, room.stage.places(streams["length"], streams["steps"]))
        yield from (
            (each, places, _on(state, saved.waiting[key]))
            for key, each in room.stage.arrays.items()
        )
