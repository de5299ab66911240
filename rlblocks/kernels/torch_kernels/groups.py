"""The newest rows, and the rows of each group."""

import torch
from torch import Tensor

from rlblocks.kernels.structures import BLOCK, GroupBlocks, Grouping, Ledger, Recent, SlotSet
from rlblocks.kernels.torch_kernels.placing import last_writers
from rlblocks.kernels.torch_kernels.randomness import random_order, random_pairs
from rlblocks.kernels.torch_kernels.sets import set_members
from rlblocks.kernels.torch_kernels.sums import find, set_masses
from rlblocks.storage.indexing import lexical_order, put, take


def advance(ledger: Ledger, recent: Recent, slots: Tensor) -> Tensor:
    """Takes in written or emptied slots. Returns them, and those that are no longer the newest."""
    oldest, arrivals = (ledger.arrived - recent.count).clamp(min=0), take(ledger.arrivals, slots)
    passed = (ledger.arrived - 1 - ledger.ramp(min(slots.shape[0], recent.count))) % recent.count
    new = (arrivals >= oldest) & (slots < ledger.capacity)
    places = torch.where(new, arrivals % recent.count, recent.count)
    changed = torch.cat([slots, take(recent.slots, torch.cat([passed, places]))])
    put(recent.slots, places, slots.masked_fill(~new, ledger.capacity))
    put(recent.flags, changed, take(ledger.arrivals, changed) >= oldest)
    return changed


def split_by_age(
    ledger: Ledger,
    recent: Recent,
    newer: SlotSet,
    older: SlotSet,
    slots: Tensor,
    gate: Tensor | None,
) -> None:
    """Takes in `slots`, and keeps the drawable rows that are `recent` apart from the others."""
    slots = advance(ledger, recent, slots)
    drawable = slots < ledger.size if gate is None else take(gate, slots)
    new = take(recent.flags, slots)
    set_members(newer, slots, drawable & new)
    set_members(older, slots, drawable & ~new)


def _group_of(grouping: Grouping, given: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each value has a group, and which."""
    known, groups = ((given[:, None] == grouping.values[:-1]) & (grouping.counts[:-1] > 0)).max(1)
    return known, groups


def assign_groups(grouping: Grouping, given: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The group of each `given` value, and the groups' `values` once new ones took empty groups.

    The last group means none: for a row that is not `real`, or a value that finds no empty group.
    """
    limit, used = grouping.room, grouping.counts[:-1] > 0
    known, groups = _group_of(grouping, given)
    new = ~known if real is None else ~known & real
    order = lexical_order((~new).byte(), given)
    distinct = torch.cat([new[order[:1]], given[order[1:]] != given[order[:-1]]])
    number = torch.empty_like(order).scatter_(0, order, distinct.cumsum(0) - 1)
    free = used.byte().argsort(stable=True)[number.clamp(0, limit - 1)]
    groups = torch.where(new & (number < (~used).sum()), free, groups.masked_fill(~known, limit))
    groups = groups if real is None else groups.masked_fill(~real, limit)
    return groups, grouping.values.index_put((groups,), given)


def regroup(
    ledger: Ledger, grouping: Grouping, slots: Tensor, given: Tensor, gate: Tensor | None
) -> None:
    """Takes in that `slots` hold `given`. Empty ones, and those where not `gate`, have no group."""
    once = (last_writers(ledger, slots) == ledger.ramp(slots.shape[0])).long()
    grouping.counts.index_add_(0, grouping.groups[slots], -once)
    held = (take(ledger.arrivals, slots) >= 0) & (slots < ledger.capacity)
    groups, values = assign_groups(grouping, given, held if gate is None else gate[slots])
    grouping.counts.index_add_(0, groups, once)
    grouping.values.copy_(values)
    put(grouping.groups, slots, groups)


def count_blocks(grouping: Grouping, blocks: GroupBlocks, slots: Tensor) -> None:
    """Counts again where `slots` have left a group or joined one."""
    groups = torch.cat([blocks.groups[slots], grouping.groups[slots]])
    put(blocks.groups, slots, groups[len(slots) :])
    numbers = (slots // BLOCK).repeat(2)
    counts = (blocks.groups.view(-1, BLOCK)[numbers] == groups[:, None]).sum(1)
    cells = (groups * blocks.count + numbers).clamp(max=blocks.tree.count)
    set_masses(blocks.tree, cells, counts.double())


def draw_in_groups(
    ledger: Ledger, grouping: Grouping, blocks: GroupBlocks, values: Tensor
) -> Tensor:
    """For each of `values`, a slot that has it, uniformly; -1 if there is none."""
    known, groups = _group_of(grouping, values)
    counts, (first, second) = grouping.counts[:-1], random_pairs(ledger, len(values))
    ranks = (counts.cumsum(0) - counts)[groups] + (first * counts[groups]).floor()
    fractions = (ranks + 0.5) / counts.sum().clamp(min=1)
    numbers = find(blocks.tree, fractions.clamp_(max=1)) % blocks.count
    # The block was drawn by its count, so any of its members will do.
    members = (blocks.groups.view(-1, BLOCK)[numbers] == groups[:, None]).cumsum(1)
    within = (members <= (second * members[:, -1]).long()[:, None]).sum(1)
    return torch.where(known, numbers * BLOCK + within, -1)


def ordered_groups(grouping: Grouping) -> tuple[Tensor, Tensor]:
    """The values in rising order, and their counts. Groups without rows come last.

    The numbers of the groups depend on history, which checkpoints do not keep; this does not.
    """
    counts = grouping.counts[:-1]
    values = grouping.values[:-1].masked_fill(counts == 0, 2**63 - 1)
    order = lexical_order((counts == 0).byte(), values)
    return take(values, order), take(counts, order)


def even_values(ledger: Ledger, grouping: Grouping, count: int) -> Tensor:
    """The groups' values in random order, each as often as any other, give or take one."""
    (values, counts), (numbers, order) = ordered_groups(grouping), random_order(ledger, count)
    used = (counts > 0).sum()
    return take(values, (order + (numbers[:1] * used).long()) % used.clamp(min=1))
