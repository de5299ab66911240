"""Sets of slots: keeping them, and drawing from them."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import Ledger, SlotSet
from rlblocks.kernels.torch_kernels.checks import vouch
from rlblocks.kernels.torch_kernels.randomness import random_order, random_pairs, shuffle
from rlblocks.kernels.torch_kernels.sums import SUMMED_IN_A_LAUNCH, find, set_masses
from rlblocks.storage.indexing import put, take


def set_members(members: SlotSet, slots: Tensor, flags: Tensor) -> None:
    """Slots may repeat, each with one flag. The spare slot's is false."""
    put(members.flags, slots, flags)
    set_masses(members.tree, slots, flags.double(), spare_is_0=True)


def mark_held(ledger: Ledger, members: SlotSet, slots: Tensor, held: bool) -> None:
    """Makes members of those of `slots` that hold a row or, if not `held`, whose row was
    removed."""
    set_members(
        members, slots, (take(ledger.arrivals, slots).ge(0) == held) & (slots < ledger.size)
    )


def select(members: SlotSet, ranks: Tensor) -> Tensor:
    """The members with these ranks by slot; the spare slot for a rank beyond them."""
    count = members.count()
    fractions = (ranks.double() + 0.5).div_(count.clamp(min=1)).clamp_(0, 1)
    return torch.where(
        (ranks >= 0) & (ranks < count), find(members.tree, fractions), members.tree.count
    )


def _member_at(members: SlotSet, numbers: Tensor) -> Tensor:
    """As `find` of `1 - numbers`. Whole counts add up exactly, so a GPU can scan all leaves."""
    leaves = members.tree.sums[0]
    if leaves.is_cpu or leaves.shape[0] > SUMMED_IN_A_LAUNCH or is_dynamo_compiling():
        return find(members.tree, 1 - numbers)
    counts = leaves.cumsum(0)
    return torch.searchsorted(counts, torch.addcmul(counts[-1], numbers, counts[-1], value=-1))


def _any_members(ledger: Ledger, members: SlotSet, count: int) -> Tensor:
    """Uniform draws. Most slots are usually members, so any slot is tried before the tree.

    If all written slots are, these are the draws of `random_slots`.
    """
    first, second = random_pairs(ledger, count)
    tried, found = (first * ledger.size).long(), _member_at(members, second)
    return torch.where(take(members.flags, tried), tried, found)


def random_members(ledger: Ledger, members: SlotSet, count: int) -> Tensor:
    """Uniform draws; -1 if there are no members."""
    return torch.where(members.count() > 0, _any_members(ledger, members, count), -1)


def random_drawable(ledger: Ledger, drawable: SlotSet, count: int) -> Tensor:
    """Uniform draws of the drawable slots, which need no new check."""
    return vouch(ledger, "slots", _any_members(ledger, drawable, count))


def mix_in(ledger: Ledger, members: SlotSet, slots: Tensor, share: float) -> Tensor:
    """`slots`, with uniform draws of any members for a random `share`, and for negative ones.

    The share is rounded at random, and so is exact on average.
    """
    count = slots.shape[0]
    numbers, order = random_order(ledger, count)
    wanted = (order < share * count - numbers) | (slots < 0)
    return torch.where(wanted & (members.count() > 0), _any_members(ledger, members, count), slots)


def newest_in_ring(ledger: Ledger, members: SlotSet | None, ranks: Tensor) -> Tensor:
    """The members, or all rows, by age in a table that was written as a ring; -1 beyond them."""
    head = (ledger.arrived - ledger.origin).remainder(ledger.spare)
    if members is None:
        count = ledger.size
        slots = (head - 1 - ranks).remainder(ledger.spare)
    else:
        tree, count, node, below = members.tree, members.count(), head[None], 0
        for level in tree.sums:
            siblings = take(level.view(-1, tree.fan_out), node // tree.fan_out)
            below = below + (siblings * (ledger.ramp(tree.fan_out) < node % tree.fan_out)).sum()
            node = node // tree.fan_out
        slots = select(members, (below - 1 - ranks).long().remainder(count.clamp(min=1)))
    return torch.where((ranks >= 0) & (ranks < count), slots, -1)


def shuffled_members(
    ledger: Ledger, members: SlotSet, progress: Tensor, count: int, one_epoch: bool
) -> Tensor:
    """As `shuffled_slots`, skipping slots that are no members. Takes a pass over the table.

    With `one_epoch`, gives -1 past the current epoch's end. Whole epochs within one call share
    the order of the last.
    """
    epoch, done, size = progress.unbind()
    order, wanted = ledger.ramp(ledger.capacity), ledger.ramp(count)

    def pass_over(epoch: Tensor, start: Tensor | int, size: Tensor) -> tuple[Tensor, Tensor]:
        slots = shuffle(ledger, order % size.clamp(min=1), epoch, size.clamp(min=1))
        return slots, (take(members.flags, slots) & (order >= start) & (order < size)).cumsum(0)

    def place_of(counts: Tensor, ranks: Tensor) -> Tensor:
        return torch.searchsorted(counts, ranks + 1).clamp(max=ledger.capacity - 1)

    slots, counts = pass_over(epoch, done, torch.where(size > ledger.size, 0, size))
    places, beyond = place_of(counts, wanted), wanted - counts[-1]
    if one_epoch:
        return torch.where(beyond < 0, take(slots, places), -1)
    each = members.count().clamp(min=1)
    last_epoch = epoch + 1 + beyond[-1].clamp(min=0) // each
    later_slots, later_counts = pass_over(last_epoch, 0, ledger.size)
    later = place_of(later_counts, beyond % each)
    within = torch.stack([epoch, places[-1] + 1, size])
    progress.copy_(
        torch.where(beyond[-1] < 0, within, torch.stack([last_epoch, later[-1] + 1, ledger.size]))
    )
    return torch.where(beyond < 0, take(slots, places), take(later_slots, later))
