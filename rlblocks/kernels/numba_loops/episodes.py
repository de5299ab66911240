"""The links between steps, and the windows around them."""

import numpy as np

from rlblocks.kernels.numba_loops.common import ARRIVALS, ARRIVED, CAPACITY, SIZE, counter
from rlblocks.kernels.numba_loops.randomness import claim, unit, wrapped
from rlblocks.kernels.pointers import compiled, f32, i8, i32, i64
from rlblocks.kernels.structures import EVERY_TAIL, GOLDEN, SHORT_EPISODES, STEP

# `links_at` points to the addresses of these:
GAP, PREVIOUS, NEXT, ROLE, ENDED, READY, BROKEN, DRAWABLE = range(8)


@compiled
def chain(
    latest_at: int,
    streams_at: int,
    stream: int,
    ends_at: int,
    arrivals_at: int,
    gaps_at: int,
    leaves_at: int,
    count: int,
) -> None:
    latest, gaps, leaves = i64(latest_at), i64(gaps_at), i64(leaves_at)
    for i in range(count):
        k = i64(streams_at)[i] if streams_at else stream
        gaps[i] = latest[k]
        latest[k] = leaves[i] = -1 if i8(ends_at)[i] else i64(arrivals_at)[i]
    for i in range(count - 1, -1, -1):  # puts `latest` back as it was
        latest[i64(streams_at)[i] if streams_at else stream] = gaps[i]
        gaps[i] = 0 if gaps[i] < 0 else i64(arrivals_at)[i] - gaps[i]


@compiled
def mark(
    links_at: int, slots_at: int, gaps_at: int, ends_at: int, roles_at: int, count: int
) -> None:
    links = i64(links_at)
    for i in range(count):
        slot = i64(slots_at)[i]
        i64(links[GAP])[slot], i8(links[ENDED])[slot] = i64(gaps_at)[i], i8(ends_at)[i]
        i8(links[ROLE])[slot] = i8(roles_at)[i] if roles_at else STEP


@compiled
def link(
    ledger_at: int,
    links_at: int,
    before: int,
    after: int,
    tail: int,
    slots_at: int,
    count: int,
    fresh: bool,
    out: np.ndarray,
) -> int:
    """Returns how many touched slots it wrote out."""
    links, slots, touched = i64(links_at), i64(slots_at), 0
    spare, arrivals = i64(ledger_at)[CAPACITY], i64(i64(ledger_at)[ARRIVALS])
    gap, previous, following = i64(links[GAP]), i64(links[PREVIOUS]), i64(links[NEXT])
    ready, broken = i8(links[READY]), i8(links[BROKEN])
    for i in range(count if fresh else 0):
        slot = following[slots[i]]
        previous[slot] = slot
        for _ in range(before):
            broken[slot], out[touched], touched = 1, slot, touched + 1
            slot = following[slot]
    for i in range(count):
        slot = slots[i]
        if slot == spare:
            continue
        if fresh:
            earlier = (slot - gap[slot]) % spare
            if arrivals[earlier] != arrivals[slot] - gap[slot]:
                earlier = slot
            previous[slot], following[slot], following[earlier], ready[slot] = (
                earlier,
                slot,
                slot,
                0,
            )
        out[touched], touched = slot, touched + 1
        broken[slot], step, ended = 0, slot, i8(links[ENDED])[slot] != 0
        for back in range(max(before, after) + 1):
            short = tail == EVERY_TAIL or (tail == SHORT_EPISODES and gap[step] == 0)
            if back == after or (back < after and ended and short):
                ready[step] = 1
                if back:
                    out[touched], touched = step, touched + 1
            if previous[step] == step:
                broken[slot] = back < before and gap[step] != 0
                break
            step = previous[step]
    for i in range(touched):
        slot = out[i]
        usable = ready[slot] != 0 and broken[slot] == 0 and i8(links[ROLE])[slot] == STEP
        i8(links[DRAWABLE])[slot] = usable and slot != spare
    return touched


@compiled
def window(
    links_at: int, slots_at: int, count: int, before: int, after: int, out_at: int, real_at: int
) -> None:
    out, real, width = i64(out_at), i8(real_at), before + 1 + after
    for i in range(count):
        out[i * width + before], real[i * width + before] = i64(slots_at)[i], 1
    for which, direction, steps in ((PREVIOUS, -1, before), (NEXT, 1, after)):
        neighbours = i64(i64(links_at)[which])
        for step in range(steps):  # a step at a time for all, so that misses overlap
            for here in range(before + step * direction, count * width, width):
                out[here + direction] = neighbours[out[here]]
                real[here + direction] = out[here + direction] != out[here]


@compiled
def discount(
    rewards_at: int,
    real_at: int,
    count: int,
    steps: int,
    gamma: float,
    sums_at: int,
    last_at: int,
    factors_at: int,
) -> None:
    powers = np.empty(steps + 1)
    for step in range(steps + 1):
        powers[step] = gamma ** float(step)
    for i in range(count):
        total, covered = 0.0, 0
        for step in range(steps):
            if i8(real_at)[i * steps + step]:
                total, covered = (
                    total + f32(rewards_at)[i * steps + step] * powers[step],
                    covered + 1,
                )
        f32(sums_at)[i], f32(factors_at)[i] = total, powers[covered]
        i64(last_at)[i] = max(covered - 1, 0)


@compiled
def _leap(ledger_at: int, jumps_at: int, level: int, slot: int) -> int:
    """The slot that a jump leads to, or -1 if that row is not held."""
    capacity = i64(ledger_at)[CAPACITY]
    gap = i32(jumps_at)[level * (capacity + 1) + slot]
    oldest = counter(ledger_at, ARRIVED) - counter(ledger_at, SIZE)
    if gap <= 0 or i64(i64(ledger_at)[ARRIVALS])[slot] - gap < oldest:
        return -1
    return (slot - gap) % capacity


@compiled
def lift(ledger_at: int, gap_at: int, jumps_at: int, depth: int, slots_at: int, count: int) -> None:
    jumps, width = i32(jumps_at), i64(ledger_at)[CAPACITY] + 1
    for level in range(depth):
        for i in range(count):
            slot, below, gap = i64(slots_at)[i], (level - 1) * width, 0
            if level == 0:
                gap = min(i64(gap_at)[slot], width - 1)
            else:
                middle = _leap(ledger_at, jumps_at, level - 1, slot)
                if middle >= 0 and _leap(ledger_at, jumps_at, level - 1, middle) >= 0:
                    gap = jumps[below + slot] + jumps[below + middle]
            jumps[level * width + slot] = gap


@compiled
def random_ancestors(
    ledger_at: int, jumps_at: int, depth: int, slots_at: int, out_at: int, count: int
) -> None:
    state = claim(ledger_at, count)
    for i in range(count):
        slot = oldest = i64(slots_at)[i]
        held = 0
        for level in range(depth - 1, -1, -1):
            earlier = _leap(ledger_at, jumps_at, level, oldest)
            if earlier >= 0:
                oldest, held = earlier, held + (1 << level)
        back = int(unit(wrapped(state, i, GOLDEN)) * (held + 1))
        for level in range(depth):
            if (back >> level) & 1:
                slot = max(_leap(ledger_at, jumps_at, level, slot), 0)
        i64(out_at)[i] = slot
