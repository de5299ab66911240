"""Which slot each new row takes, and its id."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import NO_ID, REMOVED, Admission, Ledger
from rlblocks.kernels.torch_kernels.checks import first_outside, vouch
from rlblocks.kernels.torch_kernels.randomness import hashed
from rlblocks.storage.indexing import put, take


def number_rows(ledger: Ledger, count: int) -> Tensor:
    """The arrival numbers of the next rows."""
    return ledger.ramp(count) + ledger.arrived


def ring_slots(ledger: Ledger, count: int) -> Tensor:
    slots = (ledger.ramp(count) + (ledger.arrived - ledger.origin)).remainder_(ledger.spare)
    return vouch(ledger, "placed", slots)


def empty_slots(ledger: Ledger, count: int, freed: Tensor | None) -> Tensor:
    """Slots that were never written, then `freed` ones `[count]`, then the spare slot."""
    room = ledger.ramp(count) + ledger.size
    if freed is None:
        return room.clamp(max=ledger.capacity)
    reused = take(freed, (room - ledger.capacity).clamp(min=0))
    return torch.where(room < ledger.capacity, room, reused)


def reservoir_slots(ledger: Ledger, count: int, run: int, freed: Tensor | None) -> Tensor:
    """Algorithm R on runs of `run` rows: the k-th run takes one of k places, if that exists."""
    arrivals, empty = number_rows(ledger, count), empty_slots(ledger, count, freed)
    number, within = arrivals // run, arrivals % run
    place = (hashed(ledger, 0, number) * (number + 1)).long() * run + within
    return torch.where(
        empty < ledger.capacity, empty, torch.where(place < ledger.capacity, place, -1)
    )


def last_writers(ledger: Ledger, slots: Tensor) -> Tensor:
    """For each entry, the position of the last with the same slot. CUDA scatters in any order."""
    if is_dynamo_compiling():  # where a scatter would copy all of the scratch array
        ordered, order = slots.sort(stable=True)
        return take(order, torch.searchsorted(ordered, slots, right=True) - 1)
    order = ledger.ramp(slots.shape[0], short=True)
    return take(ledger.scratch.scatter_reduce_(0, slots, order, "amax", include_self=False), slots)


def admit(
    ledger: Ledger,
    slots: Tensor,
    count: int,
    mask: Tensor | None,
    ring: bool,
    as_given: bool,
    holes: bool,
    briefly: bool,
) -> Admission | None:
    """Plans a write to `count` `slots`. On the CPU, gives `None` if one is neither a slot nor -1.

    Accepted rows go to unwritten room first; with `as_given`, only those that name some. A row
    that is rejected, masked or overwritten by a later one gets the spare slot and the id -1.
    `ring` says that `slots` are known to be the ring's next, `holes` that rows have been removed,
    and `briefly` that the ids are not kept beyond the write.
    """
    if not ring and slots.is_cpu and not is_dynamo_compiling():  # noqa: SIM102
        if first_outside(slots, -1, ledger.capacity - 1) >= 0:
            return None
    capacity, spare = ledger.capacity, ledger.spare
    arrived = ledger.arrived + (count if mask is None else mask.sum())
    distinct = ring and count <= capacity
    if distinct:
        size = ledger.size + (count if mask is None else arrived - ledger.arrived)
        slots = slots if mask is None else torch.where(mask, slots, spare)
    else:
        kept = slots >= 0 if mask is None else (slots >= 0) & mask
        entering = kept & (slots >= ledger.size) if as_given else kept
        room = entering.cumsum(0) + (ledger.size - 1)
        size = room[-1] + 1
        slots = torch.where(entering & (room < capacity), room, torch.where(kept, slots, spare))
        slots = torch.where(last_writers(ledger, slots) == ledger.ramp(count), slots, spare)
    earlier = take(ledger.ids, slots)
    if holes:
        earlier = torch.where(earlier < NO_ID, earlier ^ REMOVED, earlier)
    ids = torch.maximum(earlier.add_(spare), slots + ledger.id_floor)
    if mask is not None or not distinct:
        ids = torch.where(slots < capacity, ids, ledger.shared.none)
    return slots, ids, (-1, ring, size, number_rows(ledger, count), arrived)


def remember(state: Tensor, streams: Tensor | int, values: Tensor, mask: Tensor | None) -> None:
    """`state[stream] = value`, for the last real row of each stream."""
    if isinstance(streams, int):
        entry = state[streams : streams + 1]
        if mask is None:
            entry.copy_(values[-1])
        else:
            entry.copy_(take(torch.cat([entry, values]), mask.sum(0, keepdim=True)))
        return
    streams = streams if mask is None else torch.where(mask, streams, state.shape[0] - 1)
    order = torch.arange(streams.shape[0], device=streams.device)
    last = torch.empty_like(state).scatter_reduce_(0, streams, order, "amax", include_self=False)
    put(state, streams, take(values, take(last, streams)))


def stamp(
    ledger: Ledger, admission: Admission, newest: Tensor | None, streams: Any, mask: Tensor | None
) -> None:
    """Carries out a plan from `admit`, and keeps each stream's last id in any `newest`.

    Doing so twice does no harm.
    """
    slots, ids, (_, _, size, arrivals, arrived) = admission
    put(ledger.ids, slots, ids)
    put(ledger.arrivals, slots, arrivals)
    torch.minimum(size, ledger.spare, out=ledger.size)
    ledger.arrived.copy_(arrived)
    ledger.vouched.clear()
    if newest is not None:
        remember(newest, streams, ids, mask)


def locate(ledger: Ledger, ids: Tensor, briefly: bool = False) -> tuple[Tensor, bool]:
    """The slot of each id, the spare if its row has left; and whether all are known to be held.

    `briefly` promises that the slots are not kept beyond the table's call.
    """
    slots = ids.remainder(ledger.spare)
    return torch.where(take(ledger.ids, slots).clamp_(min=-2).eq(ids), slots, ledger.spare), False
