"""What all loops share."""

from rlblocks.kernels.numba_loops.pointers import compiled, f32, f64, i64

WIDTH = 16  # children of a node: two cache lines of float64
AHEAD = 12  # rows to prefetch
SIZE, ARRIVED, ORIGIN, ID_FLOOR, KEY, DRAWS, IDS, ARRIVALS, SCRATCH, CAPACITY = range(10)
"""What `ledger_at` points to: nine addresses and the capacity."""


@compiled
def counter(ledger_at: int, which: int) -> int:
    return i64(i64(ledger_at)[which])[0]


@compiled
def real_at(values_at: int, double: bool, position: int) -> float:
    return f64(values_at)[position] if double else f32(values_at)[position]
