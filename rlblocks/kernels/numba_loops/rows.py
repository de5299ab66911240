"""Reading and writing rows and columns."""

import numpy as np

from rlblocks.kernels.numba_loops.common import BURST, CAPACITY, SCRATCH, real_at
from rlblocks.kernels.numba_loops.pointers import (
    compiled,
    copy,
    f64,
    i8,
    i32,
    i64,
    inner,
    prefetch,
    prefetch_far,
    threaded,
)

_PIECE, _LONG = 256, 4096  # bytes


@inner
def _prefetch_row(row_at: int, width: int) -> None:
    for line_at in range(row_at & -64, row_at + width, 64):
        prefetch_far(line_at)


@inner
def copy_row(target_at: int, second_at: int, source_at: int, width: int, next_at: int) -> None:
    """To a target and any second one, piece by piece, while it fetches the row at `next_at`.

    Where rows begin at nearly the same place in a page, memcpy can take four times as long.
    """
    if width < _PIECE:
        prefetch(next_at)
        copy(target_at, source_at, width)
        if second_at:
            copy(second_at, source_at, width)
        return
    for start in range(0, width, _PIECE):
        offset = min(start, width - _PIECE)
        for line in range(0, _PIECE, 64):
            prefetch_far(next_at + offset + line)
        copy(target_at + offset, source_at + offset, _PIECE)
        if second_at:
            copy(second_at + offset, source_at + offset, _PIECE)


@inner
def _gather_runs(
    source_at: int, width: int, target_at: int, slots_at: int, start: int, stop: int
) -> None:
    """One copy for each run of neighbouring rows, such as a slice's."""
    slots, first = i64(slots_at), start
    for i in range(start + 1, stop + 1):
        if i == stop or slots[i] != slots[i - 1] + 1:
            copy(target_at + first * width, source_at + slots[first] * width, (i - first) * width)
            first = i


@inner
def _gather_field(
    source_at: int,
    stride: int,
    width: int,
    target_at: int,
    slots_at: int,
    start: int,
    stop: int,
    end: int,
) -> None:
    """A loop for each usual width, as a call to memcpy costs more than moving a few numbers."""
    slots = i64(slots_at)
    if width == 1:
        for i in range(start, stop):
            copy(target_at + i, source_at + slots[i] * stride, 1)
    elif width == 4:
        for i in range(start, stop):
            copy(target_at + i * 4, source_at + slots[i] * stride, 4)
    elif width == 8:
        for i in range(start, stop):
            copy(target_at + i * 8, source_at + slots[i] * stride, 8)
    elif 16 <= width <= 32:
        for i in range(start, stop):
            _copy_ends(target_at + i * width, source_at + slots[i] * stride, width, 16)
    elif 32 < width <= 64:
        for i in range(start, stop):
            _copy_ends(target_at + i * width, source_at + slots[i] * stride, width, 32)
    elif 64 < width <= 128:
        for i in range(start, stop):
            _copy_ends(target_at + i * width, source_at + slots[i] * stride, width, 64)
    elif stride == width >= _LONG and slots[min(start + 1, stop - 1)] == slots[start] + 1:
        _gather_runs(source_at, width, target_at, slots_at, start, stop)
    elif width >= _LONG:
        for i in range(start, stop):
            next_at = source_at + slots[min(i + 1, end - 1)] * stride
            copy_row(
                target_at + i * width, np.int64(0), source_at + slots[i] * stride, width, next_at
            )
    else:
        for i in range(start, stop):
            copy(target_at + i * width, source_at + slots[i] * stride, width)


@inner
def _copy_ends(target_at: int, source_at: int, width: int, part: int) -> None:
    copy(target_at, source_at, part)
    copy(target_at + width - part, source_at + width - part, part)


@threaded
def gather_rows(plan_at: int, slots_at: int, start: int, stop: int) -> None:
    """The plan: the counts of arrays and of ranges to prefetch; then for each of both, the offset
    of its slots and its address, stride and bytes; and for an array, its target."""
    plan = i64(plan_at)
    ranges = 2 + 5 * plan[0]
    for block in range(start - BURST, stop, BURST):
        for k in range(ranges, ranges + 4 * plan[1], 4):
            slots = i64(slots_at + plan[k])
            for i in range(block + BURST, min(block + 2 * BURST, stop)):
                _prefetch_row(plan[k + 1] + plan[k + 2] * slots[i], plan[k + 3])
        if block >= start:
            end = min(block + BURST, stop)
            for k in range(2, ranges, 5):
                own_at = slots_at + plan[k]
                _gather_field(
                    plan[k + 1], plan[k + 2], plan[k + 3], plan[k + 4], own_at, block, end, stop
                )


@compiled
def set_priorities(
    column_at: int,
    highest_at: int,
    slots_at: int,
    values_at: int,
    double: bool,
    count: int,
    skip: int,
) -> None:
    slots, highest = i64(slots_at), f64(highest_at)[0]
    for i in range(count):
        if slots[i] != skip:
            value = real_at(values_at, double, i)
            f64(column_at)[slots[i]] = value
            highest = max(highest, value)
    f64(highest_at)[0] = highest


@compiled
def combine(
    ledger_at: int,
    column_at: int,
    slots_at: int,
    values_at: int,
    double: bool,
    add: bool,
    out_at: int,
    count: int,
) -> None:
    slots, out, last = i64(slots_at), f64(out_at), i32(i64(ledger_at)[SCRATCH])
    for i in range(count):
        last[slots[i]], out[i] = i, f64(column_at)[slots[i]]
    for i in range(count):
        at, value = last[slots[i]], real_at(values_at, double, i)
        out[at] = out[at] + value if add else max(out[at], value)
    for i in range(count):
        out[i] = out[last[slots[i]]] if slots[i] < i64(ledger_at)[CAPACITY] else 0.0


@compiled
def hash_rows(spans_at: int, parts: int, factors_at: int, out_at: int, count: int) -> None:
    """`spans_at` points to each part's address, its bytes a row, and whether it holds bools."""
    spans = i64(spans_at)
    for i in range(count):
        total, own_at = np.uint64(0), factors_at
        for part in range(0, 3 * parts, 3):
            width, highest = (
                spans[part + 1],
                1 if spans[part + 2] else 255,
            )  # any byte but 0 is true
            row, factors = i8(spans[part] + i * width), i64(own_at)
            for k in range(width):
                total += np.uint64(min(row[k] & 255, highest)) * np.uint64(factors[k])
            own_at += 8 * width
        f64(out_at)[i] = total >> np.uint64(11)
