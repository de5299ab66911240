"""The newest rows, and the rows of each group."""

from rlblocks.kernels.numba_loops.common import ARRIVALS, ARRIVED, CAPACITY, counter
from rlblocks.kernels.numba_loops.pointers import compiled, copy, i8, i64, inner


@compiled
def advance(
    ledger_at: int, newest: int, ring_at: int, flags_at: int, slots_at: int, out_at: int, count: int
) -> None:
    """Writes `3 * count` slots."""
    spare, arrivals = i64(ledger_at)[CAPACITY], i64(i64(ledger_at)[ARRIVALS])
    ring, out, arrived = i64(ring_at), i64(out_at), counter(ledger_at, ARRIVED)
    oldest = max(arrived - newest, 0)
    for i in range(count):
        out[2 * count + i] = ring[(arrived - 1 - i) % newest]
    for i in range(count):
        slot = out[i] = out[count + i] = i64(slots_at)[i]
        if slot < spare and arrivals[slot] >= oldest:
            out[count + i], ring[arrivals[slot] % newest] = ring[arrivals[slot] % newest], slot
    for i in range(3 * count):
        i8(flags_at)[out[i]] = arrivals[out[i]] >= oldest


@inner
def _group_of(counts_at: int, values_at: int, limit: int, value: int) -> int:
    """The group that has `value`, or else an empty one, which takes it; or else `limit`."""
    found = limit
    for group in range(limit):
        if i64(counts_at)[group] <= 0:
            found = min(found, group)
        elif i64(values_at)[group] == value:
            return group
    i64(values_at)[found] = value
    return found


@compiled
def assign_groups(
    held_counts_at: int,
    held_values_at: int,
    counts_at: int,
    values_at: int,
    limit: int,
    given_at: int,
    real_at: int,
    out_at: int,
    count: int,
) -> None:
    """Adds the rows to a copy of the held rows' counts and values."""
    copy(counts_at, held_counts_at, 8 * (limit + 1))
    copy(values_at, held_values_at, 8 * (limit + 1))
    for i in range(count):
        real = real_at == 0 or i8(real_at)[i] != 0
        group = _group_of(counts_at, values_at, limit, i64(given_at)[i]) if real else limit
        i64(counts_at)[group] += 1
        i64(out_at)[i] = group


@compiled
def regroup(
    ledger_at: int,
    counts_at: int,
    values_at: int,
    limit: int,
    groups_at: int,
    slots_at: int,
    given_at: int,
    gate_at: int,
    count: int,
) -> None:
    counts, groups, slots = i64(counts_at), i64(groups_at), i64(slots_at)
    for i in range(count):
        counts[groups[slots[i]]] -= 1
        groups[slots[i]] = limit
    for i in range(count):
        slot = slots[i]
        held = slot < i64(ledger_at)[CAPACITY] and i64(i64(ledger_at)[ARRIVALS])[slot] >= 0
        if groups[slot] == limit and (i8(gate_at)[slot] != 0 if gate_at else held):
            groups[slot] = _group_of(counts_at, values_at, limit, i64(given_at)[i])
            counts[groups[slot]] += 1
