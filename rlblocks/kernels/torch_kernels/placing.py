"""Which slot each new row takes, and its id."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlblocks.kernels.indexing import put, take
from rlblocks.kernels.structures import Ledger
from rlblocks.kernels.torch_kernels.randomness import keyed_random

if TYPE_CHECKING:
    from rlblocks.table.rows import Rows


def number_rows(ledger: Ledger, count: int) -> Tensor:
    """The arrival numbers of the next rows."""
    return ledger.ramp(count) + ledger.arrived


def ring_slots(ledger: Ledger, rows: "Rows") -> Tensor:
    return (rows.arrivals - ledger.origin).remainder_(ledger.spare)


def reservoir_slots(ledger: Ledger, rows: "Rows", run: int) -> Tensor:
    """Algorithm R on runs of `run` rows: the k-th run takes one of k places, if that exists."""
    number, within = rows.arrivals // run, rows.arrivals % run
    place = (keyed_random(ledger, 0, number) * (number + 1)).long() * run + within
    room = ledger.ramp(rows.count) + ledger.size
    return torch.where(
        room < ledger.capacity, room, torch.where(place < ledger.capacity, place, -1)
    )


def last_writers(ledger: Ledger, slots: Tensor) -> Tensor:
    """For each entry, the position of the last with the same slot. CUDA scatters in any order."""
    order = ledger.ramp(slots.shape[0], short=True)
    return take(ledger.scratch.scatter_reduce_(0, slots, order, "amax", include_self=False), slots)


def admit(
    ledger: Ledger, rows: "Rows", slots: Tensor, in_order: bool
) -> tuple[Tensor, Tensor, Any]:
    """Plans a write: the final slots, the new ids, and a note for `stamp`. May overwrite `slots`.

    Accepted rows fill empty room first. A row that is rejected, masked or overwritten by a later
    one gets the spare slot and the id -1. `in_order` promises that `slots` are the ring's next.
    The note starts with the first slot if the others are known to follow it, else with -1.
    """
    capacity, count = ledger.capacity, rows.count
    simple = in_order and rows.mask is None and count <= capacity
    accepted: Tensor | int = count
    if not simple:
        kept = slots >= 0 if rows.mask is None else (slots >= 0) & rows.mask
        room = kept.cumsum(0) - 1 + ledger.size
        slots = torch.where(kept, torch.where(room < capacity, room, slots), capacity)
        slots = torch.where(last_writers(ledger, slots) == ledger.ramp(count), slots, capacity)
        accepted = kept.sum()
    ids = torch.maximum(take(ledger.ids, slots).add_(ledger.spare), slots + ledger.id_floor)
    if not simple:
        ids = torch.where(slots < capacity, ids, -1)
    arrived = ledger.arrived + (count if rows.mask is None else rows.mask.sum())
    return slots, ids, (-1, rows.arrivals, ledger.size + accepted, arrived)


def stamp(ledger: Ledger, slots: Tensor, ids: Tensor, note: Any) -> None:
    """Carries out a plan from `admit`. Doing so twice does no harm."""
    _, arrivals, size, arrived = note
    put(ledger.ids, slots, ids)
    put(ledger.arrivals, slots, arrivals)
    torch.minimum(size, ledger.spare, out=ledger.size)
    ledger.arrived.copy_(arrived)


def locate(ledger: Ledger, ids: Tensor, fleeting: bool = False) -> tuple[Tensor, bool]:
    """The slot of each id, the spare if its row has left; and whether all are known to be held.

    `fleeting` promises that the slots are not kept beyond the table's call.
    """
    slots = ids.remainder(ledger.spare)
    return torch.where(take(ledger.ids, slots).eq(ids), slots, ledger.spare), False


def first_outside(values: Tensor, least: float, most: float) -> int:
    """The position of the first value that is NaN or out of bounds, or -1. For the CPU."""
    array = values.numpy()
    # `argmin` finds a NaN too, and takes a fraction of the time that `min` does.
    if not array.size or least <= array.item(array.argmin()) <= array.item(array.argmax()) <= most:
        return -1
    return next(at for at, value in enumerate(array.ravel().tolist()) if not least <= value <= most)
