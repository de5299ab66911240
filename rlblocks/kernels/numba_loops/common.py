"""What all loops share."""

from rlblocks.kernels.numba_loops.pointers import f32, f64, i64, inner

WIDTH = 16  # children of a node: two cache lines of float64
AHEAD = 12  # rows to prefetch
BURST = 64  # scattered rows to prefetch in one go, which overlaps more misses than one at a time
SIZE, ARRIVED, ORIGIN, ID_FLOOR, KEY, DRAWS, IDS, ARRIVALS, SCRATCH, CAPACITY = range(10)
"""What `ledger_at` points to: nine addresses and the capacity."""


@inner
def counter(ledger_at: int, which: int) -> int:
    return i64(i64(ledger_at)[which])[0]


@inner
def real_at(values_at: int, double: bool, position: int) -> float:
    return f64(values_at)[position] if double else f32(values_at)[position]


@inner
def stream_of(streams: int, row: int) -> int:
    """`streams` is the one stream of all rows, or minus the address of one for each."""
    return streams if streams >= 0 else i64(-streams)[row]
