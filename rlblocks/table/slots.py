"""Checks of the slots that eviction policies and samplers return."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlblocks.batch import Batch
from rlblocks.checks import whole_number
from rlblocks.table.columns import as_priorities
from rlblocks.table.fields import as_numbers, as_tensor
from rlblocks.table.nesting import nest
from rlblocks.table.rows import Rows
from rlblocks.table.view import BUILT_IN, TableView

if TYPE_CHECKING:
    from rlblocks.table.store import Store

_MOST_WEIGHT = torch.finfo(torch.float32).max


def as_integers(name: str, values: Any, device: torch.device) -> Tensor:
    """`values` as a contiguous int64 tensor on `device`. Raises `TypeError` for other numbers."""
    if type(values) is not Tensor or values.dtype is not torch.int64 or values.device != device:
        try:
            values = values if isinstance(values, Tensor) else as_numbers(name, values)
        except TypeError:
            raise TypeError(f"{name} must be integers, got {str(values)[:60]!r}") from None
        values = as_tensor(values, device)
        dtype = values.dtype
        if values.numel() and (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
            raise TypeError(f"{name} must be integers, got {dtype}")
        values = values.long()
    return values.contiguous()


def _as_slots(store: "Store", name: str, slots: Any, count: int) -> Tensor:
    slots = as_integers(name, slots, store.device)
    if slots.shape != (count,):
        raise ValueError(f"{name} must have shape [{count}], got {list(slots.shape)}")
    return slots


def placed_slots(store: "Store", eviction: Any, rows: Rows) -> Tensor:
    rows.fleeting = type(eviction).__call__ in BUILT_IN
    slots = eviction(rows, TableView(store))
    if rows.fleeting:
        return slots
    slots = _as_slots(store, "an eviction policy's slots", slots, rows.count)
    if not store.eager:
        bad = slots.clamp(-1, store.capacity - 1) != slots
        store.faults.count("slot", bad, rows.mask)
        return slots.masked_fill(bad, -1)
    position = store.kernels.first_outside(slots, -1, store.capacity - 1)
    if position >= 0:
        raise ValueError(
            f"an eviction policy's slots must be from 0 to {store.capacity - 1}, or -1 to "
            f"reject a row; got {slots[position].item()}"
        )
    return slots.clone()  # which `admit` may overwrite


def sample(
    store: "Store", sampler: Any, batch_size: int, read: Callable[..., Any], why_empty: str = ""
) -> Batch:
    """Asks `sampler` for slots, and `read(slots)` for the values by key and the ids there."""
    if type(batch_size) is not int or batch_size < 1:
        batch_size = whole_number("batch_size", batch_size)
    drawable, storage = store.drawable_count(), store.storage
    if not storage.keys or (store.eager and not drawable.item()):
        reason = why_empty if storage.keys and why_empty else "the buffer is empty"
        raise ValueError(f"cannot sample: {reason}; add rows until can_sample is true")
    result, bad = sampler(batch_size, TableView(store)), None
    if type(sampler).__call__ in BUILT_IN:
        slots, weights = result
    else:
        slots, weights, bad = _checked_draw(store, result, batch_size)
    if weights is None:
        weights = store.kernels.repeat(store.ledger.shared.one, batch_size)
    values, ids = read(slots)
    if not store.eager:
        void = drawable == 0
        store.faults.count("empty", void)
        if bad is not None:
            store.faults.count("slot", bad, ~void)
            void = void | bad
        weights = weights.masked_fill(void, 0)
        ids = ids.masked_fill_(void.view(-1, *[1] * (ids.ndim - 1)), -1)
    return Batch(nest(values) if storage.nested else values, ids, weights)


def _checked_draw(
    store: "Store", result: Any, count: int
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A user's slots and weights, and off the CPU which of them are bad."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"a sampler must return (slots, weights), got {type(result).__name__}")
    slots, weights = _as_slots(store, "a sampler's slots", result[0], count), result[1]
    if weights is not None:
        weights = as_priorities("weights", weights, store.device).to(torch.float32, copy=True)
        if weights.shape != (count,):
            shape = list(weights.shape)
            raise ValueError(f"a sampler's weights must have shape [{count}], got {shape}")
    if not store.eager:
        bad = (slots < 0) | (slots >= store.ledger.size)
        if weights is not None:
            bad |= weights.clamp(0, _MOST_WEIGHT) != weights
        return slots.masked_fill(bad, 0), weights, bad
    size = store.ledger.size.item()
    if (position := store.kernels.first_outside(slots, 0, size - 1)) >= 0:
        got = slots[position].item()
        raise ValueError(f"a sampler's slots must hold rows, from 0 to {size - 1}; got {got}")
    if weights is not None and (at := store.kernels.first_outside(weights, 0.0, _MOST_WEIGHT)) >= 0:
        got = weights[at].item()
        raise ValueError(f"a sampler's weights must be finite and not negative; got {got}")
    return slots, weights, None
