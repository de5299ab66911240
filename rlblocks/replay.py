"""The one way out: ask the sampler, check its slots, find their windows, and run the readers."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.batch import Batch, reshaped
from rlblocks.checks import whole_number
from rlblocks.kernels.structures import MOST_WEIGHT
from rlblocks.state.state import State
from rlblocks.storage.devices import masked
from rlblocks.storage.free_memory import require_room_to_sample
from rlblocks.time.reading import Reading
from rlblocks.time.window import Window, named
from rlblocks.view import TableView


def sample(
    state: State,
    view: TableView,
    reading: Reading | None,
    sampler: Any,
    count: int,
    batches: int | None,
) -> Batch:
    """Without a `reading`, rows are read as they are stored."""
    if batches is None:
        return _read(state, reading, *_checked(state, sampler(count, view), count))
    shape, slots, weights, voids = (int(batches), count), [], [], []
    for _ in range(shape[0]):
        drawn = _checked(state, sampler(count, view), count)
        slots.append(drawn[0].clone())  # a sampler may fill one tensor again and again
        weights.append(drawn[1])
        if drawn[2] is not None:
            voids.append(drawn[2].expand(count))
    void = torch.cat(voids) if voids else None
    return reshaped(_read(state, reading, torch.cat(slots), torch.cat(weights), void), shape)


def _checked(state: State, result: Any, count: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Slots `[count]` that are safe to read, their weights, and off the CPU which are void."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"a sampler must return (slots, weights), got {type(result).__name__}")
    slots, given = result
    weights = state.kernels.right_weights(state.ledger, state.drawable, slots, given, count)
    if weights is None:
        return _screened(state, slots, given, count)
    if state.on_host:
        return slots, weights, None
    if state.is_known_to_have_rows():
        return slots, weights.clone() if given is None else weights, None
    state.faults.count("empty", empty := ~state.has_any_to_draw())
    return slots, masked(weights, empty, 0), empty


def _screened(
    state: State, slots: Any, weights: Any, count: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """On the CPU, raises `ValueError` for a slot that is not drawable or a weight that is bad."""
    slots = state.as_integers("a sampler's slots", slots)
    if slots.shape != (count,):
        raise ValueError(f"a sampler's slots must have shape [{count}], got {list(slots.shape)}")
    bad = undrawable = state.kernels.undrawable(state.ledger, state.gate, slots)
    if weights is None:
        weights = state.kernels.ones(state.ledger, count)
    else:
        weights = state.as_reals("weights", weights).to(torch.float32, copy=True)
        if weights.shape != (count,):
            shape = list(weights.shape)
            raise ValueError(f"a sampler's weights must have shape [{count}], got {shape}")
        bad = bad | (weights.clamp(0, MOST_WEIGHT) != weights)
    if not state.on_host:
        state.faults.count("empty", empty := ~state.has_any_to_draw())
        state.faults.count("slot", bad, ~empty)
        return slots.masked_fill(bad, 0), weights.masked_fill(empty | bad, 0), empty | bad
    if undrawable.any():
        raise _not_drawable(state, int(slots[undrawable][0]))
    if bad.any():
        got = weights[bad][0].item()
        raise ValueError(f"a sampler's weights must be finite and not negative; got {got}")
    return slots, weights, None


def _read(
    state: State,
    reading: Reading | None,
    slots: Tensor,
    weights: Tensor,
    void: Tensor | None,
    blanks: bool = False,
) -> Batch:
    """Rows that are `void` get the id -1, and with `blanks` no values."""
    steps, kernels, links = state.steps, state.kernels, state.links
    if reading is None:
        values, ids = steps.read(kernels, slots, steps.keys, (), True)
        is_flat = not steps.nested
    else:
        places = kernels.window(links, slots, reading.centre, reading.reach.after)
        window = Window(state, kernels, steps, state.time, places, reading.centre, slots.shape[0])
        values, ids = reading.read(window, links is not None and links.reach.crosses)
        is_flat = window._is_flat
    if blanks and void is not None:
        values, weights = steps.masked(values, ~void), weights.masked_fill(void, 0)
    if steps.ragged:
        values = steps.padded(values)
    fields: Any = values if is_flat else named(values)
    if void is not None:
        ids = ids.masked_fill_(void.view(-1, *[1] * (ids.ndim - 1)), -1)
    return Batch(fields, ids, weights)


def get(state: State, reading: Reading | None, ids: Any) -> Batch:
    ids, slicer = state.as_integers("ids", ids), reading and reading.slicer
    if slicer and ids.ndim > 1 and ids.shape[-1] == slicer.before + 1 + slicer.after:
        ids = ids[..., slicer.before]  # a batch's own ids name each slice by its first step
    slots = state.locate(ids).view(-1)
    if not state.steps.keys:
        raise ValueError("cannot get rows: the buffer has had none, and so has no fields")
    weights = state.kernels.ones(state.ledger, slots.shape[0])
    void = state.kernels.undrawable(state.ledger, state.gate, slots)
    if state.on_host and not void.any():
        batch = _read(state, reading, slots, weights, None)
    else:
        batch = _read(state, reading, slots.masked_fill(void, 0), weights, void, blanks=True)
    return batch if ids.ndim == 1 else reshaped(batch, tuple(ids.shape))


def require_room(state: State, reading: Reading | None, size: int, batches: int | None) -> None:
    count = 1 if batches is None else whole_number("batches", batches)
    steps = 1 if reading is None or reading.slicer is None else reading.slicer.after + 1
    batch_bytes = size * (steps * state.steps.row_bytes + 32) + 512
    require_room_to_sample(count * size, count * batch_bytes, state.device)


def _not_drawable(state: State, slot: int) -> ValueError:
    size = int(state.ledger.size)
    if not 0 <= slot < size:
        reason = f"the slots that hold rows go from 0 to {size - 1}; got {slot}"
    elif state.ledger.arrivals[slot] < 0:
        reason = f"the row in slot {slot} was removed"
    else:
        reason = (
            f"slot {slot} holds no step whose whole window is held. Draw with table.random_slots "
            'or table.weighted, or build the buffer with join="write", where every held row is '
            "drawable"
        )
    return ValueError(f"a sampler's slots must be true in table.drawable, but {reason}")


def nothing_drawable(state: State, reading: Reading) -> ValueError:
    scattered = state.links is not None and not state.in_ring_order
    advice = '; this eviction policy parts neighbours, which join="write" allows' * scattered
    if not state.steps.keys or not reading.joins:
        reason = "the buffer is empty"
    elif reading.slicer is not None:
        reason = (
            f"there is no valid slice yet: no episode has {reading.slicer.after + 1} consecutive "
            f'steps held (ends="pad_short" or "pad" also draws shorter episodes{advice})'
        )
    else:
        reason = (
            f"no step has its window of {reading.reach.width} steps yet (on read, the capacity "
            f"must hold that many for every stream{advice})"
        )
    return ValueError(f"cannot sample: {reason}; add rows until can_sample is true")
