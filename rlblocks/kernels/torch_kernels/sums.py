"""Sum trees: weighing slots and drawing by mass."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import LEAST_MASS, MOST_MASS, Ledger, SumTree
from rlblocks.kernels.torch_kernels.checks import vouch
from rlblocks.kernels.torch_kernels.randomness import random
from rlblocks.storage.indexing import put, take


def weigh(
    tree: SumTree,
    slots: Tensor,
    values: Tensor | None,
    gate: Tensor | None,
    alpha: float,
    eps: float,
) -> None:
    """Sets the mass of `slots` to `(values + eps) ** alpha`, and updates the paths above them.

    `values` (1 if `None`) and `gate` (no mass where false) are by slot.
    Slots may repeat.
    """
    if values is not None:
        mass = take(values, slots).add_(eps).pow_(alpha).clamp_(LEAST_MASS, MOST_MASS)
        mass = mass if gate is None else mass * take(gate, slots)
    else:
        mass = (torch.ones_like(slots) if gate is None else take(gate, slots)).double()
    by_node, _, spare_leaf = tree.views()
    if is_dynamo_compiling():  # where a write through a view would copy the whole level
        put(tree.sums[0], slots, mass * (slots < tree.count))
    else:
        put(tree.sums[0], slots, mass)
        spare_leaf.zero_()
    nodes = slots
    for level in range(1, len(tree.sums)):
        children = by_node[level - 1]
        # Fewer nodes than paths. That then holds for every level above, so `nodes` is done with.
        if children.shape[0] <= slots.shape[0] and not tree.minima:
            tree.sums[level][: children.shape[0]] = children.sum(1)
            continue
        nodes = nodes.div(tree.width, rounding_mode="trunc")
        children = take(children, nodes)
        put(tree.sums[level], nodes, children.sum(1))
        if tree.minima:
            if level == 1:
                children = torch.where(children > LEAST_MASS, children, math.inf)
            else:
                children = take(tree.minima[level - 2].view(-1, tree.fan_out), nodes)
            put(tree.minima[level - 1], nodes, children.amin(1))


def find(tree: SumTree, fractions: Tensor) -> Tensor:
    """The leaf at each fraction in (0, 1] of the total mass: never one without mass.

    May overwrite `fractions`.
    """
    # CUDA scans a lone row with CUB, whose sums can round up at a zero; several rows, never.
    if fractions.shape[0] == 1:
        return find(tree, fractions.expand(2))[:1]
    by_node, top, _ = tree.views()
    ends = top.cumsum(1)[0]
    targets = fractions * ends[-1]
    nodes = torch.searchsorted(ends, targets)
    targets = targets.sub_(take(_starts(ends), nodes)).unsqueeze(1)
    for level in reversed(range(len(by_node))):
        ends = take(by_node[level], nodes).cumsum(1)
        targets.clamp_max_(ends.narrow(1, -1, 1))  # a parent's sum may round above these
        child = torch.searchsorted(ends, targets)
        if level:
            targets.sub_(_starts(ends).gather(1, child))
        nodes = torch.add(child.squeeze(1), nodes, alpha=tree.fan_out)
    return nodes


def _starts(ends: Tensor) -> Tensor:
    return torch.constant_pad_nd(ends, (1, 0))


def spread(ledger: Ledger, count: int, stratified: bool) -> Tensor:
    """Random fractions in (0, 1]; if stratified, one in each of `count` equal parts."""
    fractions = ledger.shared.whole - random(ledger, count)
    return fractions.add_(ledger.ramp(count)).div_(count) if stratified else fractions


def importance(tree: SumTree, slots: Tensor, beta: Tensor) -> Tensor:
    """float32 weights, scaled by the tree's least mass if it keeps minima, else by the batch's."""
    mass = take(tree.sums[0], slots)
    least = torch.minimum(tree.minima[-1].min(), mass) if tree.minima else mass.min()
    return (least / mass).pow_(beta).float()


def probabilities(tree: SumTree, slots: Tensor) -> Tensor:
    """float64: each slot's share of the total mass; 0 for a number that is no slot."""
    slots = slots.clamp(-1, tree.count).remainder(tree.count + 1)
    return take(tree.sums[0], slots) / tree.sums[-1].sum().clamp(min=LEAST_MASS)


def draw(
    ledger: Ledger, tree: SumTree, count: int, stratified: bool, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Slots in proportion to their mass, and their importance weights."""
    slots = find(tree, spread(ledger, count, stratified))
    return vouch(ledger, "slots", slots), vouch(ledger, "weights", importance(tree, slots, beta))


def repeat(value: Tensor, count: int) -> Tensor:
    """`count` copies of a 0-d float32 or float64 tensor."""
    return value.expand(count).clone()


def ones(ledger: Ledger, count: int) -> Tensor:
    """float32 weights."""
    return repeat(ledger.shared.one, count)


def repeat_highest(ledger: Ledger, highest: Tensor, count: int) -> Tensor:
    """As `repeat`, for a column's highest priority, which needs no new check."""
    return vouch(ledger, "priorities", repeat(highest, count))


def fan_out(leaves: int) -> int:
    """A wide, shallow tree: each level costs a few launches whatever its width."""
    levels = max(2, math.ceil(math.log(leaves + 1, 128)))
    return math.floor((leaves + 1) ** (1 / levels)) + 1
