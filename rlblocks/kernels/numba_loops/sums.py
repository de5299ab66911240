"""Sum trees: weighing slots and drawing by mass."""

import numpy as np

from rlblocks.kernels.numba_loops.common import AHEAD, WIDTH
from rlblocks.kernels.numba_loops.pointers import compiled, f32, f64, i8, i64, inner, prefetch
from rlblocks.kernels.numba_loops.randomness import claim, unit, wrapped
from rlblocks.kernels.structures import GOLDEN, LEAST_MASS, MOST_MASS

_WALKED_TOGETHER = 64
_STEP = np.array([0.0, 0.0, 0.0, 1.0, 1.0, 1.0])


@inner
def _prefetch_node(level_at: int, node: int) -> None:
    prefetch(level_at + node * WIDTH * 8)
    prefetch(level_at + node * WIDTH * 8 + 64)


@inner
def _sum_node(level_at: int, node: int) -> float:
    child = f64(level_at + node * WIDTH * 8)
    a, b, c, d = 0.0, 0.0, 0.0, 0.0
    for k in range(0, WIDTH, 4):
        a, b, c, d = a + child[k], b + child[k + 1], c + child[k + 2], d + child[k + 3]
    return (a + b) + (c + d)


@compiled
def total(levels_at: int, depth: int) -> float:
    return _sum_node(i64(levels_at)[depth - 1], 0)


@compiled
def probabilities(
    levels_at: int, depth: int, spare: int, slots_at: int, out_at: int, count: int
) -> None:
    whole = max(total(levels_at, depth), LEAST_MASS)
    for i in range(count):
        slot = i64(slots_at)[i]
        f64(out_at)[i] = f64(i64(levels_at)[0])[slot] / whole if 0 <= slot < spare else 0.0


@inner
def _least_in_node(level_at: int, node: int) -> float:
    least = np.inf
    for k in range(node * WIDTH, (node + 1) * WIDTH):
        least = min(least, f64(level_at)[k] if f64(level_at)[k] > LEAST_MASS else np.inf)
    return least


@compiled
def weigh(
    levels_at: int,
    depth: int,
    minima: bool,
    spare: int,
    slots_at: int,
    count: int,
    values_at: int,
    gate_at: int,
    alpha: float,
    eps: float,
) -> None:
    levels, slots = i64(levels_at), i64(slots_at)
    for i in range(count):
        if i + AHEAD < count:
            _prefetch_node(levels[0], slots[i + AHEAD] >> 4)
            _prefetch_node(levels[1], slots[i + AHEAD] >> 8)
        slot, mass = slots[i], 1.0
        if slot == spare or (gate_at and not i8(gate_at)[slot]):
            mass = 0.0
        elif values_at:
            mass = min(max((f64(values_at)[slot] + eps) ** alpha, LEAST_MASS), MOST_MASS)
        f64(levels[0])[slot] = mass
    for level in range(1, depth):
        nodes = (spare >> (4 * level)) + 1
        previous = -1
        for i in range(min(count, nodes)):  # near the root, every node is fewer than every path
            node = i if nodes <= count else slots[i] >> (4 * level)
            if node != previous:
                f64(levels[level])[node] = _sum_node(levels[level - 1], node)
                if minima:
                    below_at = levels[0] if level == 1 else levels[depth + level - 2]
                    f64(levels[depth + level - 1])[node] = _least_in_node(below_at, node)
            previous = node


@inner
def _pick(first: float, second: float, third: float, target: float) -> tuple[int, float]:
    """Which of four masses `target` falls in, and how far.

    The factors come from a table, as the compiler would turn a choice into a mispredicted branch.
    """
    two = first + second
    passed = int(first < target) + int(two < target) + int(two + third < target)
    start = first * _STEP[passed + 2] + second * _STEP[passed + 1] + third * _STEP[passed]
    return passed, target - start


@inner
def _pick_carefully(node_at: int, target: float) -> tuple[int, float]:
    """For a target that rounding has left past a child's end: never a child that adds nothing."""
    child, start, end = 0, 0.0, 0.0
    for k in range(WIDTH):
        if end < target and end + f64(node_at)[k] > end:
            child, start = k, end
        end += f64(node_at)[k]
    return child, target - start


@compiled
def find(levels_at: int, depth: int, fractions_at: int, out_at: int, count: int) -> None:
    """Uses up the fractions. Walks one level at a time, so that the batch's misses overlap."""
    levels, targets, nodes = i64(levels_at), f64(fractions_at), i64(out_at)
    whole = total(levels_at, depth)
    for i in range(count):
        targets[i], nodes[i] = targets[i] * whole, 0
    for block in range(0, count, _WALKED_TOGETHER):
        for level in range(depth - 1, -1, -1):
            level_at, below_at = levels[level], levels[max(level - 1, 0)]
            for i in range(block, min(block + _WALKED_TOGETHER, count)):
                node_at = level_at + nodes[i] * WIDTH * 8
                m = f64(node_at)
                quarter, rest = _pick(
                    (m[0] + m[1]) + (m[2] + m[3]),
                    (m[4] + m[5]) + (m[6] + m[7]),
                    (m[8] + m[9]) + (m[10] + m[11]),
                    targets[i],
                )
                child, rest = _pick(m[4 * quarter], m[4 * quarter + 1], m[4 * quarter + 2], rest)
                child += 4 * quarter
                if rest > m[child]:
                    child, rest = _pick_carefully(node_at, targets[i])
                targets[i], nodes[i] = rest, nodes[i] * WIDTH + child
                if level:
                    _prefetch_node(below_at, nodes[i])


@compiled
def spread(ledger_at: int, stratified: bool, out_at: int, count: int) -> None:
    state = claim(ledger_at, count)
    for i in range(count):
        fraction = 1 - unit(wrapped(state, i, GOLDEN))
        f64(out_at)[i] = (fraction + i) / count if stratified else fraction


@compiled
def draw(
    ledger_at: int,
    levels_at: int,
    depth: int,
    minima: bool,
    stratified: bool,
    beta_at: int,
    work_at: int,
    slots_at: int,
    weights_at: int,
    count: int,
) -> None:
    levels, scratch = i64(levels_at), f64(work_at)
    spread(ledger_at, stratified, work_at, count)
    find(levels_at, depth, work_at, slots_at, count)
    least = _least_in_node(levels[2 * depth - 2], 0) if minima else np.inf
    for i in range(count):
        scratch[i] = f64(levels[0])[i64(slots_at)[i]]
        least = min(least, scratch[i])
    for i in range(count):
        f32(weights_at)[i] = (least / scratch[i]) ** f64(beta_at)[0]


@compiled
def repeat(value_at: int, out_at: int, count: int) -> None:
    for i in range(count):
        f64(out_at)[i] = f64(value_at)[0]
