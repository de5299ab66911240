"""Sum trees: weighing slots and drawing by mass."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.kernels.indexing import put, take
from rlblocks.kernels.structures import LEAST_MASS, MOST_MASS, Ledger, SumTree
from rlblocks.kernels.torch_kernels.randomness import random


def weigh(
    tree: SumTree,
    slots: Tensor,
    values: Tensor | None,
    gate: Tensor | None,
    alpha: float,
    eps: float,
) -> None:
    """Sets the mass of `slots` to `(values + eps) ** alpha`, and updates the paths above them.

    `values` (1 if `None`) and `gate` (no mass where false) are by slot. Slots may repeat.
    """
    if values is None:
        mass = torch.ones_like(slots, dtype=torch.float64)
    else:
        mass = (take(values, slots) + eps).pow_(alpha).clamp_(LEAST_MASS, MOST_MASS)
    put(tree.sums[0], slots, mass if gate is None else torch.where(take(gate, slots), mass, 0))
    tree.sums[0][tree.count].zero_()
    nodes = slots
    for level in range(1, len(tree.sums)):
        nodes = nodes.div(tree.fan_out, rounding_mode="trunc")
        children = take(tree.sums[level - 1].view(-1, tree.fan_out), nodes)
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
    ends = tree.sums[-1].expand(2, -1).cumsum(1)[0]
    targets = fractions * ends[-1]
    nodes = child = torch.searchsorted(ends, targets)
    targets = (targets - take(pad(ends, (1, 0)), child))[:, None]
    for level in reversed(range(len(tree.sums) - 1)):
        ends = take(tree.sums[level].view(-1, tree.fan_out), nodes).cumsum(1)
        targets = torch.minimum(targets, ends[:, -1:])  # a parent's sum may round above these
        child = torch.searchsorted(ends, targets)
        if level:
            targets = targets - pad(ends, (1, 0)).gather(1, child)
        nodes = torch.add(child[:, 0], nodes, alpha=tree.fan_out)
    return nodes


def spread(ledger: Ledger, count: int, stratified: bool) -> Tensor:
    """Random fractions in (0, 1]; if stratified, one in each of `count` equal parts."""
    fractions = torch.rsub(random(ledger, count), 1)
    return fractions.add_(ledger.ramp(count)).div_(count) if stratified else fractions


def importance(tree: SumTree, slots: Tensor, beta: Tensor) -> Tensor:
    """float32 weights, scaled by the tree's least mass if it keeps minima, else by the batch's."""
    mass = take(tree.sums[0], slots)
    least = torch.minimum(tree.minima[-1].min(), mass) if tree.minima else mass.min()
    return (least / mass).pow_(beta).float()


def draw(
    ledger: Ledger, tree: SumTree, count: int, stratified: bool, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Slots in proportion to their mass, and their importance weights."""
    slots = find(tree, spread(ledger, count, stratified))
    return slots, importance(tree, slots, beta)


def repeat(value: Tensor, count: int) -> Tensor:
    """`count` copies of a 0-d float32 or float64 tensor."""
    return value.expand(count).clone()


def fan_out(leaves: int) -> int:
    """A wide, shallow tree: each level costs a few launches whatever its width."""
    levels = max(2, math.ceil(math.log(leaves + 1, 128)))
    return math.floor((leaves + 1) ** (1 / levels)) + 1
