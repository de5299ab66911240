"""Which slot each new row takes, and its id."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import NO_ID, REMOVED, Admission, Ledger
from rlblocks.kernels.torch_kernels.checks import are_integers, first_outside, is_vouched
from rlblocks.storage.indexing import can_look_at, put, take


def last_writers(ledger: Ledger, slots: Tensor) -> Tensor:
    """For each entry, the position of the last with the same slot. CUDA scatters in any order."""
    if is_dynamo_compiling():  # where a scatter would copy all of the scratch array
        ordered, order = slots.sort(stable=True)
        return take(order, torch.searchsorted(ordered, slots, right=True) - 1)
    order = ledger.ramp(slots.shape[0], short=True)
    return take(ledger.scratch.scatter_reduce_(0, slots, order, "amax", include_self=False), slots)


def admit(
    ledger: Ledger,
    slots: Any,
    count: int,
    mask: Tensor | None,
    screened: bool,
    in_ring_order: bool,
    fills_room: bool,
    holes: bool,
) -> Admission | None:
    """Plans a write to the `slots` that a policy named; `None` unless each is a slot or -1.

    Off the CPU that is not known until they were `screened`. Accepted rows go to unwritten room
    first; with `fills_room`, only those that name some. A row that is rejected, masked or
    overwritten by a later one gets the spare slot and the id -1. `holes` says that rows have been
    removed.
    """
    capacity, spare = ledger.capacity, ledger.spare
    ring = is_vouched(ledger, "placed", slots, count)
    if not (ring or screened):
        plain = are_integers(slots, ledger.device) and slots.shape == (count,)
        if not (plain and can_look_at(slots)) or first_outside(slots, -1, capacity - 1) >= 0:
            return None
    ring = ring and in_ring_order
    arrivals = ledger.ramp(count + 1) + ledger.arrived
    offered = count if mask is None else mask.sum()
    distinct = ring and count <= capacity
    if distinct:
        size = ledger.size + offered
        slots = slots if mask is None else torch.where(mask, slots, spare)
    else:
        kept = slots >= 0 if mask is None else (slots >= 0) & mask
        entering = kept & (slots >= ledger.size) if fills_room else kept
        room = entering.cumsum(0) + (ledger.size - 1)
        size = room[-1] + 1
        slots = torch.where(entering & (room < capacity), room, torch.where(kept, slots, spare))
        slots = torch.where(last_writers(ledger, slots) == ledger.ramp(count), slots, spare)
    earlier = take(ledger.ids, slots)
    if holes:
        earlier = torch.where(earlier < NO_ID, earlier ^ REMOVED, earlier)
    ids = torch.maximum(earlier.add_(spare), slots + ledger.least_new_id)
    if mask is not None or not distinct:
        ids = torch.where(slots < capacity, ids, ledger.shared.none)
    return slots, ids, ring, size, arrivals, None if mask is None else ledger.arrived + offered


def stamp(ledger: Ledger, admission: Admission) -> None:
    """Carries out a plan from `admit`. Doing so twice does no harm."""
    slots, ids, ring, size, arrivals, arrived = admission
    ledger.all_admitted = ring and arrived is None and slots.shape[0] <= ledger.capacity
    put(ledger.ids, slots, ids)
    put(ledger.arrivals, slots, arrivals[:-1])
    torch.minimum(size, ledger.spare, out=ledger.size)
    ledger.arrived.copy_(arrivals[-1] if arrived is None else arrived)
    if not is_dynamo_compiling():
        ledger.vouched.clear()


def locate(ledger: Ledger, ids: Tensor) -> tuple[Tensor, bool]:
    """The slot of each id, the spare if its row has left; and whether all are known to be held."""
    slots = ids.remainder(ledger.spare)
    return torch.where(take(ledger.ids, slots).clamp_(min=-2).eq(ids), slots, ledger.spare), False
