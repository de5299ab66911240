"""Rank trees: finding the lowest rows."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.kernels.structures import Grouping, Ledger, RankTree
from rlblocks.kernels.torch_kernels.evicting import empty_slots
from rlblocks.kernels.torch_kernels.groups import advance
from rlblocks.storage.indexing import lexical_order, put


def _children(tree: RankTree, level: int, groups: Tensor, nodes: Tensor) -> tuple[Tensor, ...]:
    """Positions, keys and arrivals `[n, fan_out]` at `level`, under the given nodes."""
    children = nodes[:, None] * tree.fan_out + torch.arange(tree.fan_out, device=nodes.device)
    if level:
        flat = children + groups[:, None] * (tree.keys[level].shape[0] // tree.group_count)
        return children, tree.keys[level][flat], tree.arrivals[level][flat]
    keys = torch.where(tree.groups[children] == groups[:, None], tree.keys[0][children], math.inf)
    return children, keys, tree.arrivals[0][children]


def rank(ledger: Ledger, tree: RankTree, slots: Tensor, moved: bool, gate: Tensor | None) -> None:
    """Ranks `slots`, except where not `gate`. `moved` says that rows came to them or left."""
    if tree.recent is not None and moved:
        slots = advance(ledger, tree.recent, slots)
    absent = (slots == ledger.capacity) | (ledger.arrivals[slots] < 0)
    absent = absent if tree.recent is None else absent | tree.recent.flags[slots]
    absent = absent if gate is None else absent | ~gate[slots]
    put(tree.keys[0], slots, tree.values[slots].masked_fill(absent, math.inf))
    put(tree.arrivals[0], slots, ledger.arrivals[slots])
    nodes, owners = slots, tree.groups[slots]
    if tree.grouping is not None:  # a slot that changes group changes two paths
        put(tree.groups, slots, tree.grouping.groups[slots].clamp(max=tree.group_count - 1))
        nodes, owners = slots.repeat(2), torch.cat([owners, tree.groups[slots]])
    for level in range(1, len(tree.keys)):
        nodes = nodes // tree.fan_out
        _, keys, arrivals = _children(tree, level - 1, owners, nodes)
        lowest = keys.amin(1, keepdim=True)
        flat = nodes + owners * (tree.keys[level].shape[0] // tree.group_count)
        put(tree.keys[level], flat, lowest[:, 0])
        put(tree.arrivals[level], flat, arrivals.masked_fill(keys > lowest, 2**62).amin(1))


def _search(
    ledger: Ledger, tree: RankTree, count: int, drops: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The lowest `drops[g]` rows of each group g, in order: slots, groups, keys and arrivals.

    Each is `[count]`. Entries that are left over have the spare slot and an infinite key.
    """
    # Walk down with one beam entry for each drop: a group's k lowest lie under its k lowest nodes.
    entry, ends = ledger.ramp(count), drops.cumsum(0)
    owners = torch.searchsorted(ends, entry, right=True).clamp(max=tree.group_count - 1)
    first = (ends - drops)[owners]
    nodes, alive = torch.zeros_like(entry), entry == first
    wide_owners = owners[:, None].expand(-1, tree.fan_out).reshape(-1)
    for level in reversed(range(len(tree.keys))):
        children, low_keys, low_arrivals = _children(tree, level, owners, nodes)
        low_keys = torch.where(alive[:, None], low_keys, math.inf).view(-1)
        order = lexical_order(wide_owners, low_keys, low_arrivals.view(-1))
        best = order[first * tree.fan_out + entry - first]
        alive = low_keys[best].isfinite()
        nodes = torch.where(alive, children.view(-1)[best], 0)
    slots = torch.where(alive, nodes, ledger.capacity)
    return slots, owners, low_keys[best], low_arrivals.view(-1)[best]


def lowest(
    ledger: Ledger, tree: RankTree, count: int, empty_first: bool, freed: Tensor | None
) -> Tensor:
    """Any `empty_slots`, then those of the lowest rows of a tree with one group, then -1."""
    empty = empty_slots(ledger, count, freed) if empty_first else ledger.spare.expand(count)
    held = _search(ledger, tree, count, ledger.ids.new_full((1,), count))[0]
    ranks = ledger.ramp(count) - (empty < ledger.capacity).sum()
    slots = torch.where(ranks < 0, empty, held[ranks.clamp(min=0)])
    return slots.masked_fill_(slots == ledger.capacity, -1)


def place_by_rank(
    ledger: Ledger,
    tree: RankTree,
    keys: Tensor,
    entering: Tensor | None,
    freed: Tensor | None,
    groups: Tensor | None,
    drops: Tensor | None,
) -> Tensor:
    """Slots for the newcomers that are `entering`, -1 if rejected, so that the lowest rows leave.

    `freed` `[count]` are slots to use first, padded with the spare. If the tree has `recent` rows,
    a newcomer is exempt, and the row that it pushes out of those competes in its place. With
    `groups`, each group g loses `drops[g]` rows. On a tie the older row leaves.
    """
    count, spare, recent = keys.shape[0], ledger.capacity, tree.recent
    entering = torch.ones_like(keys, dtype=torch.bool) if entering is None else entering
    vacated = [] if freed is None else [freed]
    if drops is None:
        excess = ledger.size + entering.sum() - spare
        drops = (excess if freed is None else excess - (freed < spare).sum()).clamp(min=0)[None]
    groups = torch.zeros_like(entering, dtype=torch.int64) if groups is None else groups
    arrivals, keys, present, held = ledger.ramp(count) + ledger.arrived, keys.double(), entering, 0
    if recent is not None:
        arrivals, held = arrivals - recent.count, min(recent.count, count)
        homes = recent.slots[arrivals[:held] % recent.count]
        found = (
            (ledger.arrivals[homes] == arrivals[:held]) & (homes < spare) & (arrivals[:held] >= 0)
        )
        # What is pushed out after the last entering row has nothing to make room for.
        present = torch.cat([found, entering[: count - held]])
        present &= entering.flip(0).cumsum(0).flip(0) > 0
        keys = torch.cat([tree.values[homes], keys[: count - held]])
    slots, owners, low_keys, low_arrivals = _search(ledger, tree, count, drops)
    owners = torch.cat([owners, groups.clamp(max=tree.group_count - 1)])
    keys = torch.cat([low_keys, keys.masked_fill(~present, math.inf)])
    order = lexical_order(owners, keys, torch.cat([low_arrivals, arrivals]))
    owners = owners[order]
    losing = ledger.ramp(2 * count) - torch.searchsorted(owners, owners) < drops[owners]
    lost = torch.empty_like(losing).scatter_(0, order, losing)
    vacated.append(torch.where(lost[:count], slots, spare))
    lost = lost[count:] & present
    if recent is not None:
        vacated.append(torch.where(lost[:held], homes, spare))
    staying = entering & ~pad(lost[held:], (0, held))
    room = staying.cumsum(0) - 1 + ledger.size
    reused = torch.cat(vacated).sort().values[(room - spare).clamp(min=0)]
    slots = torch.where(room < spare, room, reused)
    return torch.where(staying & (slots < spare), slots, -1)


def fair_drops(ledger: Ledger, grouping: Grouping, values: Tensor, groups: Tensor) -> Tensor:
    """How many of each group's rows and newcomers must go, so that all are filled to one level.

    The room left over goes to the groups with the lowest `values`.
    """
    limit = grouping.room
    totals = grouping.counts.index_add(0, groups, torch.ones_like(groups))[:-1]
    ordered = totals.sort().values
    sharing = limit - ledger.ramp(limit)
    level = ((ledger.capacity - ordered.cumsum(0) + ordered) // sharing).max()
    shares, order = totals.clamp(max=level), values[:-1].argsort(stable=True)
    wanting = (totals > level)[order]
    extra = wanting & (wanting.cumsum(0) <= ledger.capacity - shares.sum())
    return totals - shares.index_add(0, order, extra.long())
