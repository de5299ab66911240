"""Random numbers, uniform slots and shuffles."""

from typing import Any

import numpy as np

from rlblocks.kernels.numba_loops.common import ARRIVED, DRAWS, KEY, SIZE, counter
from rlblocks.kernels.numba_loops.pointers import compiled, f64, i64, inner
from rlblocks.kernels.structures import GOLDEN, MIX_1, MIX_2


@inner
def wrapped(start: int, count: int, step: int) -> Any:
    """`start + count * step` modulo 2**64. The compiler assumes that signed numbers never wrap."""
    return np.int64(np.uint64(start) + np.uint64(count) * np.uint64(step))


@inner
def mix(bits: int) -> int:
    bits = wrapped(0, bits ^ (bits >> 30), MIX_1)
    return wrapped(0, bits ^ (bits >> 27), MIX_2)


@inner
def unit(bits: int) -> float:
    return 0.5 + (mix(bits) >> 11) * 2.0**-53


@inner
def claim(ledger_at: int, count: int) -> int:
    """Claims `count` random numbers: the i-th is `unit(result + i * GOLDEN)`."""
    draws = i64(i64(ledger_at)[DRAWS])
    state = draws[0]
    draws[0] = wrapped(state, count, GOLDEN)
    return state


@compiled
def random(ledger_at: int, out_at: int, count: int) -> None:
    state = claim(ledger_at, count)
    for i in range(count):
        f64(out_at)[i] = unit(wrapped(state, i, GOLDEN))


@compiled
def arrival_random(ledger_at: int, salt: int, out_at: int, count: int) -> None:
    key = wrapped(counter(ledger_at, KEY), salt, 1)
    for i in range(count):
        f64(out_at)[i] = unit(wrapped(key, counter(ledger_at, ARRIVED) + i, GOLDEN))


@compiled
def random_slots(ledger_at: int, out_at: int, count: int) -> None:
    state, size = claim(ledger_at, count), counter(ledger_at, SIZE)
    for i in range(count):
        i64(out_at)[i] = int(unit(wrapped(state, i, GOLDEN)) * size)


@inner
def shuffle(key: int, epoch: int, size: int, rounds: int, slots_at: int, count: int) -> None:
    slots, key = i64(slots_at), mix(wrapped(key, epoch, GOLDEN))
    for _ in range(rounds):
        key = wrapped(key, 1, GOLDEN)
        bits = mix(key)
        pivot = (bits >> 8) % size
        for i in range(count):
            partner = pivot - slots[i] + size * (pivot < slots[i])
            swap = mix(wrapped(bits, max(slots[i], partner), 1)) >> 63
            slots[i] ^= (slots[i] ^ partner) & swap


@compiled
def shuffled_slots(ledger_at: int, progress_at: int, rounds: int, out_at: int, count: int) -> None:
    progress, out, held = i64(progress_at), i64(out_at), max(counter(ledger_at, SIZE), 1)
    epoch, done, size = progress[0], progress[1], progress[2]
    start = 0
    while start < count:
        if done >= size or done < 0 or size > held:
            epoch, done, size = epoch + 1, 0, held
        stop = min(count, start + size - done)
        for i in range(start, stop):
            out[i] = done + i - start
        shuffle(counter(ledger_at, KEY), epoch, size, rounds, out_at + 8 * start, stop - start)
        done, start = done + stop - start, stop
    progress[0], progress[1], progress[2] = epoch, done, size
