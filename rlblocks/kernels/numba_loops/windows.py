"""The steps around rows. `places_at` points to `[steps, count]` slots."""

import numpy as np

from rlblocks.kernels.numba_loops.common import BURST
from rlblocks.kernels.numba_loops.links import NEXT, PREVIOUS, SHARES_FRAMES, SPARE, STEPS
from rlblocks.kernels.numba_loops.pointers import (
    compiled,
    copy,
    f32,
    f64,
    i8,
    i64,
    inner,
    prefetch,
    prefetch_far,
    threaded,
)
from rlblocks.kernels.numba_loops.rows import copy_row
from rlblocks.kernels.structures import ANY, FINAL

_PREFETCHED_STEPS = 8


@compiled
def window(links_at: int, slots_at: int, count: int, before: int, after: int, out_at: int) -> None:
    """A step at a time for all rows, so that their cache misses overlap."""
    links, out, lead = i64(links_at), i64(out_at), min(BURST, count)
    previous_at, next_at, steps = links[PREVIOUS], links[NEXT], i8(links[STEPS])
    copy(out_at + 8 * before * count, slots_at, 8 * count)
    for at in range(before * count - 1, -1, -1):
        prefetch(previous_at + 8 * out[at + count - lead + 1])
        earlier = i64(previous_at)[out[at + count]]
        is_step = not links[SHARES_FRAMES] or steps[earlier] != 0
        out[at] = earlier if is_step else out[at + count]
    for at in range(before * count, (before + after) * count):
        prefetch(next_at + 8 * out[at + lead - 1])
        out[at + count] = i64(next_at)[out[at]]


@compiled
def by_row(places_at: int, count: int, steps: int, out_at: int) -> None:
    for i in range(count):
        for step in range(steps):
            i64(out_at)[i * steps + step] = i64(places_at)[step * count + i]


@inner
def _prefetch_steps(
    field_at: int, stride: int, places_at: int, count: int, steps: int, first: int
) -> None:
    for step in range(min(steps, _PREFETCHED_STEPS)):
        for i in range(first, min(first + BURST, count)):
            prefetch_far(field_at + i64(places_at)[step * count + i] * stride)


@compiled
def discounted_sum(
    field_at: int,
    stride: int,
    width: int,
    places_at: int,
    count: int,
    steps: int,
    gamma: float,
    out_at: int,
) -> None:
    """For a field of `width` float32 numbers."""
    places = i64(places_at)
    for i in range(count):
        if i % BURST == 0:
            _prefetch_steps(field_at, stride, places_at, count, steps, i)
        for k in range(width):
            total, factor, at = np.float64(f32(field_at + places[i] * stride)[k]), gamma, i + count
            while at < steps * count and places[at - count] != places[(steps - 1) * count + i]:
                if places[at] != places[at - count]:  # a burn-in repeats its episode's first step
                    total += factor * f32(field_at + places[at] * stride)[k]
                factor, at = factor * gamma, at + count
            f32(out_at)[i * width + k] = total


@compiled
def discount(
    flags_at: int, stride: int, places_at: int, count: int, steps: int, gamma: float, out_at: int
) -> None:
    """For a flag of one byte, which ends an episode, and so can be set only at the last step."""
    places, last_at = i64(places_at), places_at + 8 * (steps - 1) * count
    for i in range(count):
        if i % BURST == 0:
            _prefetch_steps(flags_at, stride, last_at, count, 1, i)
        factor, at = gamma, i + count
        while at < steps * count and places[at - count] != i64(last_at)[i]:
            factor, at = factor * gamma if places[at] != places[at - count] else factor, at + count
        f32(out_at)[i] = factor * (i8(flags_at + i64(last_at)[i] * stride)[0] == 0)


@compiled
def plan_stacks(
    field_at: int,
    stride: int,
    previous_at: int,
    newest_at: int,
    newest_stride: int,
    places_at: int,
    count: int,
    start: int,
    end: int,
    depth: int,
    width: int,
    out_at: int,
    next_out_at: int,
    moves_at: int,
) -> int:
    """Lists the frames as `copy_frames` takes them, and returns how many there are.

    A frame that a row has in both of its stacks is listed once.
    """
    places, moves, listed = i64(places_at), i64(moves_at), 0
    for i in range(count):
        last = end
        while last > start and places[last * count + i] == places[(last - 1) * count + i]:
            last -= 1
        shift = min(last + 1 - start, depth) if next_out_at else 0
        for k in range(depth + shift):
            step = (start + 1 if k < depth else last + 2 - shift) - depth + k
            if step > last:
                moves[listed] = newest_at + places[last * count + i] * newest_stride
            else:
                slot = places[step * count + i]
                moves[listed] = (
                    field_at + (i64(previous_at)[slot] if previous_at else slot) * stride
                )
            second = next_out_at + (i * depth + k - shift) * width if k >= shift > 0 else 0
            moves[listed + 1] = out_at + (i * depth + k) * width if k < depth else second
            moves[listed + 2], listed = second if k < depth else 0, listed + 3
    return listed // 3


@threaded
def copy_frames(moves_at: int, count: int, width: int) -> None:
    """Each of the `count` moves is three addresses: a source, a target, and another or 0."""
    moves = i64(moves_at)
    for at in range(0, 3 * count, 3):
        next_at = moves[min(at + 3, 3 * count - 3)]
        copy_row(moves[at + 1], moves[at + 2], moves[at], width, next_at)


@inner
def _walk(links_at: int, way: int, among_at: int, at: np.ndarray, left: np.ndarray) -> None:
    """Moves each of `at` along its links, taking 1 from `left` at each slot flagged in `among`.

    Stops where that falls below 0, or at the last link. All move together, so that misses overlap.
    """
    neighbours, active, moving = i64(i64(links_at)[way]), np.arange(len(at)), len(at)
    for _ in range(i64(links_at)[SPARE] + 1):
        if not moving:
            break
        walking, moving = moving, 0
        for k in range(walking):
            i = active[k]
            slot = at[i]
            left[i] -= i8(among_at)[slot]
            if left[i] >= 0 and neighbours[slot] != slot:
                at[i], active[moving], moving = neighbours[slot], i, moving + 1


@compiled
def pick_steps(
    links_at: int,
    among_at: int,
    slots_at: int,
    which: int,
    fractions_at: int,
    out_at: int,
    count: int,
) -> None:
    at, left, endless = np.empty(count, np.int64), np.empty(count, np.int64), 2**62
    for i in range(count):
        at[i], left[i] = i64(slots_at)[i], endless
    if which == ANY:
        _walk(links_at, PREVIOUS, among_at, at, left)
        for i in range(count):
            left[i] = endless
    _walk(links_at, NEXT, among_at, at, left)
    for i in range(count):
        choices = endless - left[i]
        left[i] = 0 if which == FINAL else max(choices - 1 - int(f64(fractions_at)[i] * choices), 0)
    _walk(links_at, PREVIOUS, among_at, at, left)
    for i in range(count):
        i64(out_at)[i] = at[i] if left[i] < 0 else i64(slots_at)[i]
