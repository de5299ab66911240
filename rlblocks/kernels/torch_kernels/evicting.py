"""The slots that a ring and a reservoir give to new rows."""

import torch
from torch import Tensor

from rlblocks.kernels.structures import Ledger
from rlblocks.kernels.torch_kernels.checks import vouch
from rlblocks.kernels.torch_kernels.randomness import hashed
from rlblocks.storage.indexing import take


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
    """Algorithm R on runs of `run` rows: the k-th run takes one of k places, if that exists.

    Before that, room that was never written is filled at the ledger's rate, and then `freed` slots.
    """
    arrivals, capacity = number_rows(ledger, count), ledger.capacity
    number = arrivals // run
    chances = hashed(ledger, 0, number)
    slots = (chances * (number + 1)).long() * run + arrivals % run
    admitted = (chances < ledger.fill_rate).long()
    room = admitted.cumsum(0) - admitted + ledger.size
    if freed is not None:
        reused = take(freed, ((room >= capacity).cumsum(0) - 1).clamp(min=0))
        slots = torch.where(reused < capacity, reused, slots)
    slots = torch.where(room < capacity, torch.where(admitted > 0, room, capacity), slots)
    return slots.masked_fill_(slots >= capacity, -1)
