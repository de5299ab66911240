"""Slots by a number, such as a hash.

`chains_at` points to the words named below. An entry is the next one, and the one before it or
else `-1 - bucket`; 0 stands for none.
"""

import math

import numpy as np

from rlblocks.kernels.numba_loops.common import ARRIVALS, CAPACITY, SIZE, counter, real_at
from rlblocks.kernels.numba_loops.pointers import compiled, f64, i64, inner
from rlblocks.kernels.numba_loops.randomness import mix

HEADS, ENTRIES, STALE, MASK = range(4)
_SLOTS_A_HOP = 256  # that are read in the time of one cache miss


@inner
def _bucket(chains_at: int, key: float) -> int:
    bits = np.float64(key + 0.0).view(np.int64)
    return (mix(mix(bits)) >> 20) & i64(chains_at)[MASK]


@inner
def _file(ledger_at: int, chains_at: int, slot: int, column_at: int) -> None:
    heads, entries, entry = i64(i64(chains_at)[HEADS]), i64(i64(chains_at)[ENTRIES]), slot + 1
    later, earlier = entries[2 * entry], entries[2 * entry + 1]
    if earlier:
        entries[2 * later + 1], entries[2 * entry + 1] = earlier, 0
        if earlier > 0:
            entries[2 * earlier] = later
        else:
            heads[-1 - earlier] = later
    if slot < i64(ledger_at)[CAPACITY] and i64(i64(ledger_at)[ARRIVALS])[slot] >= 0:
        bucket = _bucket(chains_at, f64(column_at)[slot])
        entries[2 * entry], entries[2 * entry + 1] = heads[bucket], -1 - bucket
        entries[2 * heads[bucket] + 1], heads[bucket] = entry, entry


@compiled
def rehash(
    ledger_at: int, chains_at: int, slots_at: int, count: int, column_at: int, new_at: int
) -> None:
    for i in range(count):
        if new_at:
            f64(column_at)[i64(slots_at)[i]] = f64(new_at)[i]
        _file(ledger_at, chains_at, i64(slots_at)[i], column_at)


@inner
def _first_entry(ledger_at: int, chains_at: int, column_at: int, key: float) -> int:
    chains = i64(chains_at)
    if i64(chains[STALE])[0]:
        for slot in range(i64(ledger_at)[CAPACITY]):
            _file(ledger_at, chains_at, slot, column_at)
        i64(chains[STALE])[0] = 0
    return i64(chains[HEADS])[_bucket(chains_at, key)]


@inner
def _newest_with(ledger_at: int, chains_at: int, column_at: int, key: float) -> int:
    """The slot of the newest row with a key, or -1."""
    entry, arrivals = _first_entry(ledger_at, chains_at, column_at, key), i64(ledger_at)[ARRIVALS]
    found, newest = -1, -1
    while entry:
        if f64(column_at)[entry - 1] == key and i64(arrivals)[entry - 1] > newest:
            found, newest = entry - 1, i64(arrivals)[entry - 1]
        entry = i64(i64(chains_at)[ENTRIES])[2 * entry]
    return found


@inner
def count_with(ledger_at: int, chains_at: int, column_at: int, key: float) -> int:
    """How many rows have a key. A long chain is slower to walk than the column is to read."""
    entry, size = _first_entry(ledger_at, chains_at, column_at, key), counter(ledger_at, SIZE)
    count = 0
    for _ in range(8 + size // _SLOTS_A_HOP):
        if not entry:
            return count
        count += f64(column_at)[entry - 1] == key
        entry = i64(i64(chains_at)[ENTRIES])[2 * entry]
    count, arrivals = 0, i64(i64(ledger_at)[ARRIVALS])
    for slot in range(size):
        count += (f64(column_at)[slot] == key) & (arrivals[slot] >= 0)
    return count


@compiled
def look_up(
    ledger_at: int, chains_at: int, column_at: int, keys_at: int, out_at: int, count: int
) -> None:
    for i in range(count):
        i64(out_at)[i] = _newest_with(ledger_at, chains_at, column_at, f64(keys_at)[i])


@compiled
def merge_alike(
    ledger_at: int,
    chains_at: int,
    held_keys_at: int,
    column_at: int,
    keys_at: int,
    own_at: int,
    double: bool,
    add: bool,
    out_at: int,
    count: int,
) -> None:
    keys = f64(keys_at)
    for i in range(count):
        merged = 0.0 if add else -math.inf
        for k in range(count):
            if keys[k] == keys[i]:
                value = real_at(own_at, double, k) if own_at else 1.0
                merged = merged + value if add else _higher(merged, value)
        twin = _newest_with(ledger_at, chains_at, held_keys_at, keys[i])
        if twin >= 0:
            held = f64(column_at)[twin]
            merged = merged + held if add else _higher(merged, held)
        f64(out_at)[i] = merged


@inner
def _higher(one: float, other: float) -> float:
    """Keeps a NaN, so that it is refused."""
    return other if other > one or other != other else one
