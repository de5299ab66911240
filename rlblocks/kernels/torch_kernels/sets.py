"""Sets of slots: keeping them, drawing from them, and looking slots up."""

import torch
from torch import Tensor

from rlblocks.kernels.structures import HashChains, Ledger, SlotSet, SumTree
from rlblocks.kernels.torch_kernels.checks import vouch
from rlblocks.kernels.torch_kernels.randomness import hashed, random, shuffle
from rlblocks.kernels.torch_kernels.sums import find, weigh
from rlblocks.storage.indexing import lexical_order, put, take


def set_members(members: SlotSet, slots: Tensor, flags: Tensor) -> None:
    put(members.flags, slots, flags)
    weigh(members.tree, slots, None, members.flags, 1.0, 0.0)


def mark_held(ledger: Ledger, members: SlotSet, slots: Tensor, held: bool) -> None:
    """Makes members of those of `slots` that hold a row or, if not `held`, whose row was
    removed."""
    set_members(
        members, slots, (take(ledger.arrivals, slots).ge(0) == held) & (slots < ledger.size)
    )


def mark_flagged(
    ledger: Ledger,
    members: SlotSet,
    slots: Tensor,
    flags: Tensor,
    wanted: bool,
    drawable: Tensor | None,
) -> None:
    """Makes members of those of `slots` that are drawable, and whose flag is as `wanted`."""
    usable = slots < ledger.size if drawable is None else take(drawable, slots)
    set_members(members, slots, usable & (take(flags, slots) == wanted))


def total(tree: SumTree) -> float:
    """The sum of all masses. For the CPU."""
    return float(tree.sums[-1].numpy().sum())


def select(members: SlotSet, ranks: Tensor) -> Tensor:
    """The members with these ranks by slot; the spare slot for a rank beyond them."""
    count = members.count()
    fractions = (ranks.double() + 0.5).div_(count.clamp(min=1)).clamp_(0, 1)
    return torch.where(
        (ranks >= 0) & (ranks < count), find(members.tree, fractions), members.tree.count
    )


def random_members(ledger: Ledger, members: SlotSet, count: int) -> Tensor:
    """Uniform draws. Most slots are usually members, so any slot is tried before the tree.

    If all written slots are, these are the draws of `random_slots`.
    """
    first = random(ledger, count)
    tried, second = (first * ledger.size).long(), hashed(ledger, 0, (first * 2.0**53).long())
    return torch.where(take(members.flags, tried), tried, find(members.tree, 1 - second))


def random_drawable(ledger: Ledger, drawable: SlotSet, count: int) -> Tensor:
    """As `random_members`, for the set of drawable slots, so that they need no new check."""
    return vouch(ledger, "slots", random_members(ledger, drawable, count))


def mix_in(ledger: Ledger, members: SlotSet, slots: Tensor, share: float) -> Tensor:
    """`slots`, with uniform draws of any members in the first `share` and for negative ones.

    The share is rounded at random, and so is exact on average.
    """
    count = slots.shape[0]
    first = ledger.ramp(count) < share * count - random(ledger, 1)
    drawn = random_members(ledger, members, count)
    return torch.where((first | (slots < 0)) & (members.count() > 0), drawn, slots)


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


def new_chains(ledger: Ledger) -> HashChains | None:
    """Chains have no fixed shape, so this back end sorts instead."""
    return None


def rehash(
    ledger: Ledger, chains: HashChains | None, slots: Tensor, column: Tensor, new: Tensor | None
) -> None:
    """Files `slots` under their values in `column`, after writing any `new` ones there."""
    if new is not None:
        put(column, slots, new)
    if chains is not None:  # numba's, which files them all at its next look
        chains.stale.fill_(1)


def look_up(ledger: Ledger, chains: HashChains | None, column: Tensor, keys: Tensor) -> Tensor:
    """The slot of the newest held row with each of float64 `keys` in `column`, or -1."""
    arrivals = ledger.arrivals[:-1]
    values = column[:-1].masked_fill(arrivals < 0, torch.inf)
    order = lexical_order(values, arrivals)
    slots = take(
        order, (torch.searchsorted(take(values, order), keys, right=True) - 1).clamp(min=0)
    )
    return torch.where((take(values, slots) == keys) & (take(arrivals, slots) >= 0), slots, -1)


def merge_alike(
    ledger: Ledger,
    chains: HashChains | None,
    held_keys: Tensor,
    column: Tensor,
    keys: Tensor,
    own: Tensor | None,
    mask: Tensor | None,
    add: bool,
) -> Tensor:
    """For each newcomer, the sum or else the maximum of `own` (1 if `None`) over those with its
    key, and of `column` at the newest held row that has it in `held_keys`."""
    twins = look_up(ledger, chains, held_keys, keys)
    return combine_alike(column, twins, keys, own, mask, add)


def combine_alike(
    column: Tensor, twins: Tensor, keys: Tensor, own: Tensor | None, mask: Tensor | None, add: bool
) -> Tensor:
    """As `merge_alike`, given the held rows' slots or -1."""
    keys = keys if mask is None else keys.masked_fill(~mask, torch.inf)
    ordered, order = keys.sort(stable=True)
    last = take(order, torch.searchsorted(ordered, keys, right=True) - 1)
    own = torch.ones_like(keys) if own is None else own.double().view(-1)
    own = take(own.scatter_reduce(0, last, own, "sum" if add else "amax", include_self=False), last)
    held = take(column, twins.clamp(min=0))
    return torch.where(twins >= 0, own + held if add else own.maximum(held), own)
