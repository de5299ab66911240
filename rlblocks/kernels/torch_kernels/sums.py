"""Sum trees: weighing slots and drawing by mass."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import (
    FAINT_MASS,
    LEAST_MASS,
    MOST_MASS,
    Ledger,
    Priorities,
    SumTree,
)
from rlblocks.kernels.torch_kernels.checks import vouch
from rlblocks.kernels.torch_kernels.randomness import random, random_order
from rlblocks.storage.indexing import put, take

SUMMED_IN_A_LAUNCH = 2**21  # numbers that a GPU reads in about the time that a launch takes


def weigh(
    tree: SumTree, slots: Tensor, gate: Tensor | None, alpha: float, eps: float, unit: float
) -> None:
    """Gives `slots` the mass `((tree.values + eps) / unit) ** alpha`, or 0 where not `gate`."""
    base = take(tree.values, slots).add_(eps)
    masses = (base if unit == 1 else base / unit).pow(alpha).clamp_(FAINT_MASS, MOST_MASS)
    if alpha and not eps:
        masses.masked_fill_(base == 0, LEAST_MASS)
    set_masses(tree, slots, masses if gate is None else masses * take(gate, slots))


def set_masses(tree: SumTree, slots: Tensor, masses: Tensor, spare_is_0: bool = False) -> None:
    """Also updates the paths above them. Slots may repeat, each with one mass."""
    by_node, spare_leaf = tree.views()
    if spare_is_0:
        put(tree.sums[0], slots, masses)
    elif is_dynamo_compiling():  # where a write through a view would copy the whole level
        put(tree.sums[0], slots, masses * (slots < tree.count))
    else:
        put(tree.sums[0], slots, masses)
        spare_leaf.zero_()
    affordable = max(slots.shape[0] * tree.fan_out, 0 if slots.is_cpu else SUMMED_IN_A_LAUNCH)
    nodes = slots
    for level in range(1, len(tree.sums)):
        children = by_node[level - 1]
        # A whole level. That then holds for every level above, so `nodes` is done with.
        if children.numel() <= affordable and not tree.minima:
            sums = tree.sums[level][: children.shape[0]]
            sums.copy_(children.sum(1)) if is_dynamo_compiling() else torch.sum(
                children, 1, out=sums
            )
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
    """The leaf at each fraction in (0, 1] of the total mass: never one without mass."""
    if fractions.shape[0] == 1:  # see `SumTree.starts`
        return find(tree, fractions.expand(2))[:1]
    by_node, starts = tree.views()[0], tree.starts()
    targets = fractions * starts[-1]
    nodes = torch.searchsorted(starts[1:], targets)
    targets = targets.sub_(take(starts, nodes)).unsqueeze(1)
    for level in reversed(range(len(by_node))):
        ends = take(by_node[level], nodes).cumsum(1)
        targets.clamp_max_(ends.narrow(1, -1, 1))  # a parent's sum may round above these
        child = torch.searchsorted(ends, targets)
        if level:
            targets.sub_(torch.constant_pad_nd(ends, (1, 0)).gather(1, child))
        nodes = torch.add(child.squeeze(1), nodes, alpha=tree.fan_out)
    return nodes


def spread(ledger: Ledger, count: int, stratified: bool) -> Tensor:
    """Fractions in (0, 1]; if stratified, one in each of `count` equal parts, in random order."""
    if not stratified:
        return ledger.shared.whole - random(ledger, count)
    numbers, parts = random_order(ledger, count)
    return (ledger.shared.whole - numbers).add_(parts).div_(count)


def importance(tree: SumTree, slots: Tensor, beta: Tensor | float) -> Tensor:
    """float32 weights, scaled by the tree's least mass if it keeps minima, else by the batch's."""
    mass = take(tree.sums[0], slots)
    least = torch.minimum(tree.minima[-1].min(), mass) if tree.minima else mass.min()
    return torch.pow(least / mass, beta, out=torch.empty_like(mass, dtype=torch.float32))


def probabilities(tree: SumTree, slots: Tensor) -> Tensor:
    """float64: each slot's share of the total mass; 0 for a number that is no slot."""
    slots = slots.clamp(-1, tree.count).remainder(tree.count + 1)
    return take(tree.sums[0], slots) / tree.sums[-1].sum().clamp(min=LEAST_MASS)


def draw_slots(ledger: Ledger, tree: SumTree, count: int, stratified: bool) -> Tensor:
    """Slots in proportion to their mass."""
    return vouch(ledger, "slots", find(tree, spread(ledger, count, stratified)))


def draw(
    ledger: Ledger, tree: SumTree, count: int, stratified: bool, beta: Tensor | float
) -> tuple[Tensor, Tensor]:
    """As `draw_slots`, with their importance weights."""
    slots = draw_slots(ledger, tree, count, stratified)
    return slots, vouch(ledger, "weights", importance(tree, slots, beta))


def total(tree: SumTree) -> float:
    """The sum of all masses. For the CPU."""
    return float(tree.sums[-1].numpy().sum())


def ones(ledger: Ledger, count: int) -> Tensor:
    """float32 weights."""
    return ledger.shared.one.new_ones(count)


def repeat_highest(ledger: Ledger, column: Priorities, count: int) -> Tensor:
    """`count` copies of a column's highest priority, which need no new check."""
    return vouch(ledger, "priorities", column.highest.expand(count).clone())


def fan_out(leaves: int, device: torch.device) -> int:
    """A wide, shallow tree: each level costs a few launches whatever its width."""
    levels = max(2, math.ceil(math.log(leaves + 1, 128 if device.type == "cpu" else 1100)))
    return math.floor((leaves + 1) ** (1 / levels)) + 1
