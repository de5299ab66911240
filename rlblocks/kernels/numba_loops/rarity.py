"""How crowded a table is around some rows.

The sample that they are compared with is laid out by axis, so that a distance is a loop along it.
Beside it lie its hashes, and how many rows each of its entries stands for.
"""

import math

import numpy as np

from rlblocks.kernels.numba_loops.chains import count_with
from rlblocks.kernels.numba_loops.common import ARRIVALS, CAPACITY, SIZE, counter
from rlblocks.kernels.numba_loops.pointers import (
    compiled,
    f32,
    f64,
    i32,
    i64,
    inner,
    prefetch,
    vectorised,
)
from rlblocks.kernels.structures import PROBES, RADIUS

_AHEAD = 24  # rows to prefetch
_INFINITY_BITS = np.float32(np.inf).view(np.int32)


@compiled
def evenly_spaced(ledger_at: int, offset_at: int, out_at: int, count: int) -> None:
    stride, last = max(counter(ledger_at, SIZE) / count, 1.0), i64(ledger_at)[CAPACITY] - 1
    for i in range(count):
        i64(out_at)[i] = min(int((i + f64(offset_at)[0]) * stride), last)


@vectorised
def _squares(
    vector_at: int, stride: int, sample_at: int, size: int, length: int, out_at: int
) -> None:
    """Of the distances to a sample `[length, size]`, from a vector with numbers `stride` apart."""
    vector, out, rest = f32(vector_at), f32(out_at), length % 4
    for j in range(size):
        out[j] = 0
    for k in range(rest):
        a, axis = vector[k * stride], f32(sample_at + 4 * k * size)
        for j in range(size):
            out[j] += (axis[j] - a) * (axis[j] - a)
    for k in range(rest, length, 4):
        a, b, c = vector[k * stride], vector[(k + 1) * stride], vector[(k + 2) * stride]
        d, axes = vector[(k + 3) * stride], f32(sample_at + 4 * k * size)
        for j in range(size):
            p, q = axes[j] - a, axes[size + j] - b
            r, s = axes[2 * size + j] - c, axes[3 * size + j] - d
            out[j] += p * p + q * q + r * r + s * s


@vectorised
def _probe(
    squares_at: int, counts_at: int, hashes_at: int, own: float, size: int
) -> tuple[float, np.int32]:
    """The sum of the distances, and the bits of the least square to a row that is no twin."""
    total, least = 0.0, _INFINITY_BITS
    for j in range(size):
        total += f64(counts_at)[j] * np.sqrt(f32(squares_at)[j])
        bits = i32(squares_at)[j]  # such floats are in the order of their bits
        least = min(least, _INFINITY_BITS if f64(hashes_at)[j] == own else bits)
    return total, least


@vectorised
def _within(
    squares_at: int, counts_at: int, hashes_at: int, own: float, size: int, radius: float
) -> float:
    total, unit = 0.0, 1 / radius
    for j in range(size):
        edge = np.sqrt(f32(squares_at)[j]) * unit
        edge = 1e9 if edge > 1e9 else edge  # which keeps a NaN
        edge = edge * edge
        edge = edge * edge
        edge = edge * edge
        total += f64(counts_at)[j] * (f64(hashes_at)[j] != own) / (1 + edge * edge)
    return total


@inner
def _radius(
    sample_at: int,
    size: int,
    length: int,
    counts_at: int,
    hashes_at: int,
    total: float,
    work_at: int,
) -> float:
    """`work_at` has room for a float32 for each probe and each of the sample."""
    nearest, squares_at = i32(work_at), work_at + 4 * PROBES
    at, end, mean = 0, f64(counts_at)[0], 0.0
    for probe in range(PROBES):
        while end < (probe + 0.5) / PROBES * total and at + 1 < size:
            at, end = at + 1, end + f64(counts_at)[at + 1]
        _squares(sample_at + 4 * at, size, sample_at, size, length, squares_at)
        whole, least = _probe(squares_at, counts_at, hashes_at, f64(hashes_at)[at], size)
        mean, place = mean + whole / (PROBES * max(total, 1.0)), probe
        while place and nearest[place - 1] > least:
            nearest[place], place = nearest[place - 1], place - 1
        nearest[place] = least
    usual = np.sqrt(f32(work_at)[PROBES // 2])
    radius = min(max(usual, RADIUS[0] * mean), RADIUS[1] * mean)
    return max(radius, 1e-30) if math.isfinite(mean) else math.nan


@compiled
def count_twins(
    ledger_at: int,
    chains_at: int,
    held_hashes_at: int,
    hashes_at: int,
    count: int,
    newcomers: bool,
    out_at: int,
) -> None:
    hashes, out = f64(hashes_at), f64(out_at)
    for i in range(count):
        first, in_call = i, 0
        for k in range(count):
            if hashes[k] == hashes[i]:
                first, in_call = min(first, k), in_call + newcomers
        if first < i:  # counting many twins takes a pass
            out[i] = out[first]
        else:
            held = count_with(ledger_at, chains_at, held_hashes_at, hashes[i])
            out[i] = max(held + in_call - 1, 0)


@compiled
def rarity(
    ledger_at: int,
    chains_at: int,
    held_hashes_at: int,
    vectors_at: int,
    hashes_at: int,
    count: int,
    step: int,
    slots_at: int,
    others_at: int,
    others_stride: int,
    places_at: int,
    sampled: int,
    length: int,
    work_at: int,
    out_at: int,
) -> None:
    """`work_at` has room for `length + 5` float32 for each row and each sampled one, and one for
    each probe."""
    slots, hashes, arrivals = i64(slots_at), f64(hashes_at), i64(i64(ledger_at)[ARRIVALS])
    size = joining = (count + step - 1) // step if step else 0
    for i in range(sampled):
        size += arrivals[slots[i]] >= 0
    their_hashes_at, counts_at, sample_at = work_at, work_at + 8 * size, work_at + 16 * size
    rest_at, stride = sample_at + 4 * length * size, max(counter(ledger_at, SIZE) / sampled, 1.0)
    at, total = 0, 0.0
    for i in range(sampled + joining):
        if i + _AHEAD < sampled:
            prefetch(held_hashes_at + 8 * slots[i + _AHEAD])
            later_at = others_at + others_stride * i64(places_at)[i + _AHEAD]
            prefetch(later_at)
            prefetch(later_at + 4 * length - 1)
        if i >= sampled:
            row = (i - sampled) * step
            vector, own, stands_for = f32(vectors_at + 4 * length * row), hashes[row], float(step)
        elif arrivals[slots[i]] >= 0:
            vector = f32(others_at + others_stride * i64(places_at)[i])
            own, stands_for = f64(held_hashes_at)[slots[i]], stride
        else:
            continue
        f64(their_hashes_at)[at], f64(counts_at)[at] = own, stands_for
        for k in range(length):
            f32(sample_at)[k * size + at] = vector[k]
        at, total = at + 1, total + stands_for
    radius = 1.0
    if size:
        radius = _radius(sample_at, size, length, counts_at, their_hashes_at, total, rest_at)
    scale, out = i64(ledger_at)[CAPACITY] / max(total - 1, 1.0), f64(out_at)
    count_twins(ledger_at, chains_at, held_hashes_at, hashes_at, count, step > 0, out_at)
    for i in range(count):
        _squares(vectors_at + 4 * length * i, np.int64(1), sample_at, size, length, rest_at)
        near = _within(rest_at, counts_at, their_hashes_at, hashes[i], size, radius)
        out[i] = np.float32(1 / ((1 + scale * out[i]) * (1 + scale * near)))
