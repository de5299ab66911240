"""Asking a sampler for slots, and checking them."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.structures import MOST_WEIGHT, RIGHT, UNKNOWN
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
    slots, weights = result
    known_slots = kernels.trust(ledger, "slots", slots)
    if known_slots == UNKNOWN:
        slots = as_integers("a sampler's slots", slots, store.device)
    if slots.shape != (count,):
        raise ValueError(f"a sampler's slots must have shape [{count}], got {list(slots.shape)}")
    if weights is None:
        weights, known_weights = kernels.ones(ledger, count), RIGHT
    else:
        known_weights = kernels.trust(ledger, "weights", weights)
        if known_weights == UNKNOWN:
            weights = as_reals("weights", weights, store.device)
        if weights.shape != (count,):
            shape = list(weights.shape)
            raise ValueError(f"a sampler's weights must have shape [{count}], got {shape}")
    if not store.on_host:
        return _counted(store, slots, weights, known_slots == RIGHT, known_weights == RIGHT)
    if known_weights == UNKNOWN:
        weights = kernels.copy_reals(weights, torch.float32)
    right = known_slots == known_weights == RIGHT
    if not right and (at := kernels.first_bad_draw(ledger, store.gate, slots, weights)) >= 0:
        if kernels.undrawable(ledger, store.gate, slots)[at]:
            raise _not_drawable(store, int(slots[at]))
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
        bad = bad if known_weights else bad | (weights.clamp(0, MOST_WEIGHT) != weights)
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
            'or table.weighted, or build the buffer with join="write", where every held row is '
            "drawable"
        )
    return ValueError(f"a sampler's slots must be true in table.drawable, but {reason}")
