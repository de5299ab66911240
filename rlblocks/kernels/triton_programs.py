"""The Triton programs behind `triton_kernels`.

No launch reads what another of its programs writes, and programs that write one address write one
value. Order comes from the sequence of launches alone, so there are no atomics and no barriers.
"""

import triton
import triton.language as tl

from rlblocks.kernels import structures

GOLDEN = tl.constexpr(structures.GOLDEN)
MIX_1 = tl.constexpr(structures.MIX_1)
MIX_2 = tl.constexpr(structures.MIX_2)
LEAST_MASS = tl.constexpr(structures.LEAST_MASS)
FAINT_MASS = tl.constexpr(structures.FAINT_MASS)
MOST_MASS = tl.constexpr(structures.MOST_MASS)
INFINITY = tl.constexpr(float("inf"))
UNIT = tl.constexpr(2.0**-53)

# Triton would compile anew for a size of 1, a multiple of 16, or a slice that starts elsewhere.
_program = triton.jit(do_not_specialize=["count", "spare", "span", "slots"])


@triton.jit
def _entries(count: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's positions in the batch, and which of them exist."""
    entries = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return entries, entries < count


@triton.jit
def _children(level: tl.tensor, nodes: tl.tensor, FAN_OUT: tl.constexpr) -> tl.tensor:
    return tl.load(level + nodes[:, None] * FAN_OUT + tl.arange(0, FAN_OUT)[None, :])


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Exact for the exponents 0 and 1, on which counts and uniform draws rely."""
    result = tl.where(exponent == 1, base, tl.exp(exponent * tl.log(base)))
    return tl.where(exponent == 0, 1, result)


@_program
def set_leaves(
    leaves: tl.tensor,
    slots: tl.tensor,
    values: tl.tensor,
    gate: tl.tensor,
    alpha: tl.float64,  # without this, Triton passes a Python float as float32
    eps: tl.float64,
    unit: tl.float64,
    spare: tl.int64,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    entries, real = _entries(count, BLOCK)
    slot = tl.load(slots + entries, real, 0)
    base, exponent = tl.load(values + slot) + eps, tl.full([BLOCK], 1, tl.float64) * alpha
    mass = tl.minimum(tl.maximum(_power(base / unit, exponent), FAINT_MASS), MOST_MASS)
    mass = tl.where((base == 0) & (exponent != 0), tl.full([BLOCK], LEAST_MASS, tl.float64), mass)
    if gate is not None:
        mass = tl.where(tl.load(gate + slot), mass, 0)
    tl.store(leaves + slot, mass, real & (slot != spare))


@_program
def set_parents(
    sums: tl.tensor,
    sums_below: tl.tensor,
    minima: tl.tensor,
    minima_below: tl.tensor,
    slots: tl.tensor,
    span: tl.int64,
    count: tl.int64,
    FAN_OUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Recomputes one level's nodes above `slots`. Each node covers `span` leaves."""
    entries, real = _entries(count, BLOCK)
    nodes = tl.load(slots + entries, real, 0) // span
    tl.store(sums + nodes, tl.sum(_children(sums_below, nodes, FAN_OUT), 1), real)
    if minima is not None:
        least = _children(minima_below, nodes, FAN_OUT)
        tl.store(minima + nodes, tl.min(tl.where(least > LEAST_MASS, least, INFINITY), 1), real)


@triton.jit
def _descend(levels: tl.tuple, targets: tl.tensor, FAN_OUT: tl.constexpr) -> tl.tensor:
    """The leaf at each fraction of the total. `levels` run from the top down."""
    lanes = tl.arange(0, FAN_OUT)[None, :]
    nodes = tl.zeros(targets.shape, tl.int64)
    for depth in tl.static_range(len(levels)):
        masses = _children(levels[depth], nodes, FAN_OUT)
        # A parallel scan may round upwards at a child without mass, so those are never candidates.
        ends = tl.where(masses > 0, tl.cumsum(masses, 1), 0)
        if depth == 0:
            targets *= tl.max(ends, 1)
        last = tl.max(tl.where(masses > 0, lanes, 0), 1)  # a parent's sum may round above `ends`
        reached = (masses > 0) & (ends >= targets[:, None])
        child = tl.min(tl.where(reached, lanes, last[:, None]), 1)
        targets -= tl.max(tl.where(lanes < child[:, None], ends, 0), 1)
        nodes = nodes * FAN_OUT + child
    return nodes


@triton.jit
def _random_bits(bits: tl.tensor) -> tl.tensor:
    """53 of them, with a sign."""
    bits = (bits ^ (bits >> 30)) * MIX_1
    return ((bits ^ (bits >> 27)) * MIX_2) >> 11


@_program
def set_keys(keys: tl.tensor, draws: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    """The numbers whose order is the `random_order`."""
    entries, real = _entries(count, BLOCK)
    tl.store(keys + entries, _random_bits(tl.load(draws) + entries * GOLDEN + MIX_1), real)


@_program
def draw_leaves(
    levels: tl.tuple,
    draws: tl.tensor,
    parts: tl.tensor,
    slots: tl.tensor,
    masses: tl.tensor,
    count: tl.int64,
    FAN_OUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Draws with the next numbers of the stream `draws`, which `set_weights` then advances."""
    entries, real = _entries(count, BLOCK)
    fractions = 0.5 - _random_bits(tl.load(draws) + entries * GOLDEN).to(tl.float64) * UNIT
    if parts is not None:
        part = tl.load(parts + entries, real, 0).to(tl.float64)
        fractions = (fractions + part) / count.to(tl.float64)
    found = _descend(levels, fractions, FAN_OUT)
    tl.store(slots + entries, found, real)
    tl.store(masses + entries, tl.load(levels[len(levels) - 1] + found), real)


@_program
def set_weights(
    weights: tl.tensor,
    masses: tl.tensor,
    least: tl.tensor,
    beta: tl.tensor,
    draws: tl.tensor,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    entries, real = _entries(count, BLOCK)
    mass = tl.load(masses + entries, real, 1)
    ratio = tl.minimum(tl.load(least), mass) / mass
    tl.store(weights + entries, _power(ratio, tl.load(beta)).to(tl.float32), real)
    first = entries == 0  # one lane reads and writes the stream
    stream = draws + tl.zeros_like(entries)
    tl.store(stream, tl.load(stream, first, 0) + count.to(tl.int64) * GOLDEN, first)
