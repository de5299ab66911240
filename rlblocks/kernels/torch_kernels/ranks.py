"""Rank trees: finding the rows that leave."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.kernels.indexing import lexical_order, put
from rlblocks.kernels.structures import Ledger, RankTree, Recent

if TYPE_CHECKING:
    from rlblocks.table.rows import Rows


def _children(tree: RankTree, level: int, groups: Tensor, nodes: Tensor) -> tuple[Tensor, ...]:
    """Positions, keys and arrivals `[n, fan_out]` at `level`, under the given nodes."""
    children = nodes[:, None] * tree.fan_out + torch.arange(tree.fan_out, device=nodes.device)
    if level:
        flat = children + groups[:, None] * (tree.keys[level].shape[0] // tree.group_count)
        return children, tree.keys[level][flat], tree.arrivals[level][flat]
    keys = torch.where(tree.groups[children] == groups[:, None], tree.keys[0][children], math.inf)
    return children, keys, tree.arrivals[0][children]


def rank(
    ledger: Ledger,
    tree: RankTree,
    slots: Tensor,
    values: Tensor,
    exempt: Tensor | None,
    groups: Tensor | None,
) -> None:
    """Ranks `slots` by `values`, leaving out the `exempt`. All three others are by slot."""
    absent = slots == tree.count if exempt is None else (slots == tree.count) | exempt[slots]
    put(tree.keys[0], slots, values[slots].masked_fill(absent, math.inf))
    put(tree.arrivals[0], slots, ledger.arrivals[slots])
    nodes, owners = slots, tree.groups[slots]
    if groups is not None:  # a slot that changes group changes two paths
        put(tree.groups, slots, groups[slots].clamp(max=tree.group_count - 1))
        nodes, owners = slots.repeat(2), torch.cat([owners, tree.groups[slots]])
    for level in range(1, len(tree.keys)):
        nodes = nodes // tree.fan_out
        _, keys, arrivals = _children(tree, level - 1, owners, nodes)
        lowest = keys.amin(1, keepdim=True)
        flat = nodes + owners * (tree.keys[level].shape[0] // tree.group_count)
        put(tree.keys[level], flat, lowest[:, 0])
        put(tree.arrivals[level], flat, arrivals.masked_fill(keys > lowest, 2**62).amin(1))


def _outrank(
    ledger: Ledger, tree: RankTree, keys: Tensor, arrivals: Tensor, groups: Tensor, drops: Tensor
) -> tuple[Tensor, Tensor]:
    """Drops the lowest `drops[g]` of group g's ranked rows and contenders; the older on a tie.

    A contender with an infinite key takes no part. Returns the freed slots `[n]`, padded with the
    spare slot, and which contenders stay `[n]`.
    """
    count, keys = keys.shape[0], keys.double()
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
    owners, keys = torch.cat([owners, groups]), torch.cat([low_keys[best], keys])
    order = lexical_order(owners, keys, torch.cat([low_arrivals.view(-1)[best], arrivals]))
    owners = owners[order]
    losing = ledger.ramp(2 * count) - torch.searchsorted(owners, owners) < drops[owners]
    lost = torch.empty_like(losing).scatter_(0, order, losing) | keys.isinf()
    return torch.where(lost[:count] & alive, nodes, ledger.capacity), ~lost[count:]


def _fill(ledger: Ledger, staying: Tensor, freed: Tensor) -> Tensor:
    """Slots for the rows that stay, -1 for others: empty room first, then `freed` in order."""
    room = staying.cumsum(0) - 1 + ledger.size
    reused = freed.sort().values[(room - ledger.capacity).clamp(min=0)]
    return torch.where(staying, torch.where(room < ledger.capacity, room, reused), -1)


def _real(rows: "Rows", keys: Tensor) -> Tensor:
    return torch.ones_like(keys, dtype=torch.bool) if rows.mask is None else rows.mask


def _excess(ledger: Ledger, real: Tensor) -> Tensor:
    return (ledger.size + real.sum() - ledger.capacity).clamp(min=0)[None]


def drop_lowest(ledger: Ledger, tree: RankTree, rows: "Rows", keys: Tensor) -> Tensor:
    """Slots for newcomers with `keys`, -1 if rejected, such that the lowest rows leave."""
    real, groups = _real(rows, keys), torch.zeros_like(rows.arrivals)
    keys = keys.masked_fill(~real, math.inf)
    freed, staying = _outrank(ledger, tree, keys, rows.arrivals, groups, _excess(ledger, real))
    return _fill(ledger, staying, freed)


def drop_graduates(
    ledger: Ledger, tree: RankTree, recent: Recent, column: Tensor, rows: "Rows", keys: Tensor
) -> Tensor:
    """As `drop_lowest`, but each newcomer pushes the oldest `recent` row into the contest."""
    real, held = _real(rows, keys), min(recent.count, rows.count)
    arrivals = rows.arrivals - recent.count
    homes = recent.slots[arrivals[:held] % recent.count]
    # A checkpoint from a shorter short-term memory may lack some of the newest rows.
    found = (ledger.arrivals[homes] == arrivals[:held]) & (homes < ledger.capacity)
    present = torch.cat([found & real[:held], real[held:]])
    keys = torch.cat([column[homes], keys[: rows.count - held]]).masked_fill(~present, math.inf)
    groups = torch.zeros_like(arrivals)
    freed, staying = _outrank(ledger, tree, keys, arrivals, groups, _excess(ledger, real))
    lost = present & ~staying
    freed = torch.cat([freed, torch.where(lost[:held], homes, ledger.capacity)])
    return _fill(ledger, real & ~pad(lost[held:], (0, held)), freed)


def drop_fairly(
    ledger: Ledger,
    tree: RankTree,
    counts: Tensor,
    ids: Tensor,
    groups: Tensor,
    rows: "Rows",
    keys: Tensor,
) -> Tensor:
    """As `drop_lowest` within each group, with all filled to one level.

    The rows left over go to the tasks with the lowest `ids`. A row of no group is rejected.
    """
    limit = tree.group_count
    totals = counts.index_add(0, groups, torch.ones_like(groups))[:-1]
    ordered = totals.sort().values
    sharing = limit - ledger.ramp(limit)
    level = ((ledger.capacity - ordered.cumsum(0) + ordered) // sharing).max()
    shares, order = totals.clamp(max=level), ids[:-1].argsort(stable=True)
    wanting = (totals > level)[order]
    extra = wanting & (wanting.cumsum(0) <= ledger.capacity - shares.sum())
    drops = totals - shares.index_add(0, order, extra.long())
    keys, groups = keys.masked_fill(groups == limit, math.inf), groups.clamp(max=limit - 1)
    freed, staying = _outrank(ledger, tree, keys, rows.arrivals, groups, drops)
    return _fill(ledger, staying, freed)
