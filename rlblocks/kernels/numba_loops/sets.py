"""Sets of slots: keeping them, drawing from them, and looking slots up."""

import math

import numpy as np

from rlblocks.kernels.numba_loops.common import (
    ARRIVALS,
    ARRIVED,
    CAPACITY,
    KEY,
    ORIGIN,
    SIZE,
    counter,
)
from rlblocks.kernels.numba_loops.pointers import compiled, copy, f64, i8, i64, inner, prefetch
from rlblocks.kernels.numba_loops.randomness import claim, shuffle, unit, wrapped
from rlblocks.kernels.numba_loops.sums import find, total
from rlblocks.kernels.structures import GOLDEN

FLAGS, LEVELS, DEPTH = range(3)
"""What `set_at` points to: two addresses and a number."""


@inner
def set_member(set_at: int, slot: int, member: bool) -> bool:
    """Returns whether that is a change. Counts are whole numbers, so adding to them cannot
    drift."""
    parts = i64(set_at)
    if (i8(parts[FLAGS])[slot] != 0) == member:
        return False
    i8(parts[FLAGS])[slot] = member
    for level in range(parts[DEPTH]):
        f64(i64(parts[LEVELS])[level])[slot >> (4 * level)] += 1.0 if member else -1.0
    return True


@compiled
def mark_held(ledger_at: int, set_at: int, slots_at: int, count: int, held: bool) -> None:
    arrivals, size = i64(i64(ledger_at)[ARRIVALS]), counter(ledger_at, SIZE)
    for i in range(count):
        slot = i64(slots_at)[i]
        set_member(set_at, slot, slot < size and (arrivals[slot] >= 0) == held)


@compiled
def mark_flagged(
    ledger_at: int,
    set_at: int,
    slots_at: int,
    count: int,
    flags_at: int,
    wanted: bool,
    gate_at: int,
) -> None:
    for i in range(count):
        slot = i64(slots_at)[i]
        usable = i8(gate_at)[slot] != 0 if gate_at else slot < counter(ledger_at, SIZE)
        set_member(set_at, slot, usable and (i8(flags_at)[slot] != 0) == wanted)


@compiled
def random_members(ledger_at: int, set_at: int, work_at: int, out_at: int, count: int) -> None:
    """`work_at` is room for `3 * count` words."""
    _draw_members(ledger_at, set_at, work_at, out_at, count, claim(ledger_at, count), count)


@compiled
def mix_in(
    ledger_at: int, set_at: int, work_at: int, slots_at: int, share: float, out_at: int, count: int
) -> None:
    rounding, state = unit(claim(ledger_at, 1)), claim(ledger_at, count)
    copy(out_at, slots_at, 8 * count)
    if total(i64(set_at)[LEVELS], i64(set_at)[DEPTH]):
        first = math.ceil(share * count - rounding)
        _draw_members(ledger_at, set_at, work_at, out_at, count, state, first)


@inner
def _draw_members(
    ledger_at: int, set_at: int, work_at: int, out_at: int, count: int, state: int, first: int
) -> None:
    """For the `first` entries, and for any that is negative."""
    parts, out, size = i64(set_at), i64(out_at), counter(ledger_at, SIZE)
    found_at, drawn, draws, misses = work_at + 8 * count, i64(work_at + 16 * count), 0, 0
    for i in range(count):
        if i < first or out[i] < 0:
            out[i], drawn[draws], draws = int(unit(wrapped(state, i, GOLDEN)) * size), i, draws + 1
            prefetch(parts[FLAGS] + out[i])
    for k in range(draws):
        i = drawn[k]
        if not i8(parts[FLAGS])[out[i]]:
            bits = int(unit(wrapped(state, i, GOLDEN)) * 2.0**53)
            f64(work_at)[misses] = 1 - unit(wrapped(counter(ledger_at, KEY), bits, GOLDEN))
            drawn[misses], misses = i, misses + 1
    find(parts[LEVELS], parts[DEPTH], work_at, found_at, misses)
    for k in range(misses):
        out[drawn[k]] = i64(found_at)[k]


@compiled
def newest_in_ring(ledger_at: int, set_at: int, ranks_at: int, out_at: int, count: int) -> None:
    capacity, ranks, out = i64(ledger_at)[CAPACITY], i64(ranks_at), i64(out_at)
    head = (counter(ledger_at, ARRIVED) - counter(ledger_at, ORIGIN)) % capacity
    members, fractions = counter(ledger_at, SIZE), np.empty(count)
    if set_at:
        levels_at, depth, below = i64(set_at)[LEVELS], i64(set_at)[DEPTH], 0
        members = int(total(levels_at, depth))
        for level in range(depth):
            node = head >> (4 * level)
            for sibling in range(node & -16, node):
                below += int(f64(i64(levels_at)[level])[sibling])
        for i in range(count):
            fractions[i] = ((below - 1 - ranks[i]) % max(members, 1) + 0.5) / max(members, 1)
        find(levels_at, depth, np.int64(fractions.ctypes.data), out_at, count)
    for i in range(count):
        fractions[i] = 0  # keeps the array alive up to here
        if not 0 <= ranks[i] < members:
            out[i] = -1
        elif not set_at:
            out[i] = (head - 1 - ranks[i]) % capacity


@compiled
def shuffled_members(
    ledger_at: int, set_at: int, progress_at: int, rounds: int, out_at: int, count: int, one: bool
) -> None:
    progress, out, held = i64(progress_at), i64(out_at), counter(ledger_at, SIZE)
    epoch, done, size, found = progress[0], progress[1], progress[2], 0
    members = int(total(i64(set_at)[LEVELS], i64(set_at)[DEPTH]))
    for i in range(count):
        out[i] = -1
    renewed = False
    while found < count and members:
        if done >= size or done < 0 or size > held:
            if one:
                break
            if not renewed:
                epoch += 1 + (count - found - 1) // members
            done, size, renewed = 0, held, True
        out[found], done = done, done + 1
        shuffle(counter(ledger_at, KEY), epoch, size, rounds, out_at + 8 * found, 1)
        if i8(i64(set_at)[FLAGS])[out[found]]:
            found += 1
        else:
            out[found] = -1
    if not one:
        progress[0], progress[1], progress[2] = epoch, done, size
