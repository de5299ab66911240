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
from rlblocks.table.view import TableView

if TYPE_CHECKING:
    from rlblocks.table.store import Store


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


def placed_slots(store: "Store", slots: Any, rows: Rows, built_in: bool) -> Tensor:
    slots = _as_slots(store, "an eviction policy's slots", slots, rows.count)
    if store.eager:
        position = store.kernels.first_outside(slots, -1, store.capacity - 1)
        if position >= 0:
            raise ValueError(
                f"an eviction policy's slots must be from 0 to {store.capacity - 1}, or -1 to "
                f"reject a row; got {slots[position].item()}"
            )
    elif not built_in:
        bad = slots.clamp(-1, store.capacity - 1) != slots
        store.faults.count("slot", bad, rows.mask)
        slots = slots.masked_fill(bad, -1)
    return slots


def sample(
    store: "Store", sampler: Any, batch_size: int, read: Callable[..., Any], why_empty: str = ""
) -> Batch:
    """Asks `sampler` for slots, and `read(slots)` for the values by key and the ids there."""
    if type(batch_size) is not int or batch_size < 1:
        batch_size = whole_number("batch_size", batch_size)
    drawable = store.drawable_count()
    if not store.storage.keys or (store.eager and not drawable.item()):
        reason = why_empty if store.storage.keys and why_empty else "the buffer is empty"
        raise ValueError(f"cannot sample: {reason}; add rows until can_sample is true")
    result = sampler(batch_size, TableView(store))
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"a sampler must return (slots, weights), got {type(result).__name__}")
    slots, weights = _as_slots(store, "a sampler's slots", result[0], batch_size), result[1]
    built_in = getattr(sampler, "skips_undrawable", False)
    if weights is None:
        weights = store.kernels.repeat(store.ledger.one, batch_size)
    elif not built_in:
        weights = as_priorities("weights", weights, store.device).to(torch.float32, copy=True)
        if weights.shape != (batch_size,):
            shape = list(weights.shape)
            raise ValueError(f"a sampler's weights must have shape [{batch_size}], got {shape}")
    if store.eager:
        size = store.ledger.size.item()
        position = store.kernels.first_outside(slots, 0, size - 1)
        if position >= 0:
            got = slots[position].item()
            raise ValueError(f"a sampler's slots must hold rows, from 0 to {size - 1}; got {got}")
        values, ids = read(slots)
    else:
        void = drawable == 0
        store.faults.count("empty", void)
        if not built_in:
            bad = (slots < 0) | (slots >= store.ledger.size)
            store.faults.count("slot", bad, ~void)
            slots, void = slots.masked_fill(bad, 0), void | bad
        values, ids = read(slots)
        weights = weights.masked_fill(void, 0)
        ids = ids.masked_fill_(void.view(-1, *[1] * (ids.ndim - 1)), -1)
    return Batch(nest(values) if store.storage.nested else values, ids, weights)
