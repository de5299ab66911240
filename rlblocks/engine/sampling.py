"""Asking a sampler for slots, and checking them."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.storage.inputs import as_integers, as_reals
from rlblocks.table.store import Store
from rlblocks.view import TableView


def draw(
    store: Store, view: TableView, sampler: Any, count: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Slots `[count]` that are safe to read, their weights, and off the CPU which are void.

    On the CPU, raises `ValueError` for a slot that is not drawable or a weight that is bad.
    """
    kernels, ledger, result = store.kernels, store.ledger, sampler(count, view)
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"a sampler must return (slots, weights), got {type(result).__name__}")
    slots, weights = as_integers("a sampler's slots", result[0], store.device), result[1]
    if slots.shape != (count,):
        raise ValueError(f"a sampler's slots must have shape [{count}], got {list(slots.shape)}")
    known_slots = kernels.is_vouched(ledger, "slots", slots)
    if weights is None:
        weights, known_weights = kernels.repeat(ledger.shared.one, count), True
    else:
        weights = as_reals("weights", weights, store.device)
        if weights.shape != (count,):
            shape = list(weights.shape)
            raise ValueError(f"a sampler's weights must have shape [{count}], got {shape}")
        known_weights = kernels.is_vouched(ledger, "weights", weights)
    if not store.on_host:
        return _counted(store, slots, weights, known_slots, known_weights)
    if not known_slots and (at := kernels.first_undrawable(ledger, store.gate, slots)) >= 0:
        raise _not_drawable(store, int(slots[at]))
    if not known_weights:
        weights, at = kernels.copy_weights(weights)
        if at >= 0:
            got = weights[at].item()
            raise ValueError(f"a sampler's weights must be finite and not negative; got {got}")
    return slots, weights, None


def _counted(
    store: Store, slots: Tensor, weights: Tensor, known_slots: bool, known_weights: bool
) -> tuple[Tensor, Tensor, Tensor]:
    void = empty = store.drawable_count() == 0
    store.faults.count("empty", empty)
    if not (known_slots and known_weights):
        weights = weights.to(torch.float32)
        bad = store.kernels.undrawable(store.ledger, store.gate, slots)
        bad = bad if known_weights else bad | store.kernels.bad_weights(weights)
        store.faults.count("slot", bad, ~empty)
        slots, void = slots.masked_fill(bad, 0), empty | bad
    return slots, weights.masked_fill(void, 0), void


def _not_drawable(store: Store, slot: int) -> ValueError:
    size = int(store.ledger.size)
    if not 0 <= slot < size:
        reason = f"the slots that hold rows go from 0 to {size - 1}; got {slot}"
    elif store.ledger.arrivals[slot] < 0:
        reason = f"the row in slot {slot} was removed"
    else:
        reason = (
            f"slot {slot} holds no step whose whole window is held. Draw with table.random_slots "
            "or "
            'table.weighted, or build the buffer with join="write", where every held row is '
            "drawable"
        )
    return ValueError(f"a sampler's slots must be true in table.drawable, but {reason}")
