"""Checks of what blocks return. A check gives the position of the first bad value, or -1."""

from rlblocks.kernels.numba_loops.common import SIZE, counter, real_at
from rlblocks.kernels.numba_loops.pointers import compiled, f32, f64, i8, i64
from rlblocks.kernels.structures import MOST_WEIGHT


@compiled
def first_int_outside(values_at: int, count: int, least: int, most: int) -> int:
    for i in range(count):
        if not least <= i64(values_at)[i] <= most:
            return i
    return -1


@compiled
def first_real_outside(values_at: int, double: bool, count: int, least: float, most: float) -> int:
    for i in range(count):
        if not least <= real_at(values_at, double, i) <= most:
            return i
    return -1


@compiled
def first_bad_draw(
    ledger_at: int, drawable_at: int, slots_at: int, weights_at: int, count: int
) -> int:
    size = counter(ledger_at, SIZE)
    for i in range(count):
        slot = i64(slots_at)[i]
        if not 0 <= slot < size or (drawable_at and not i8(drawable_at)[slot]):
            return i
    for i in range(count):
        if not 0 <= f32(weights_at)[i] <= MOST_WEIGHT:
            return i
    return -1


@compiled
def copy_reals(values_at: int, was_double: bool, out_at: int, double: bool, count: int) -> None:
    for i in range(count):
        if double:
            f64(out_at)[i] = real_at(values_at, was_double, i)
        else:
            f32(out_at)[i] = real_at(values_at, was_double, i)
