"""The newest rows, and the rows of each task."""

import numpy as np

from rlblocks.kernels.numba_loops.common import ARRIVALS, ARRIVED, CAPACITY, counter
from rlblocks.kernels.pointers import compiled, i8, i64


@compiled
def advance(
    ledger_at: int,
    newest: int,
    ring_at: int,
    flags_at: int,
    others_at: int,
    slots_at: int,
    out_at: int,
    count: int,
) -> None:
    spare, arrivals = i64(ledger_at)[CAPACITY], i64(i64(ledger_at)[ARRIVALS])
    ring, out, oldest = i64(ring_at), i64(out_at), counter(ledger_at, ARRIVED) - newest
    for i in range(count):
        slot = i64(slots_at)[i]
        out[i], out[count + i] = slot, spare
        if slot < spare and arrivals[slot] >= oldest:
            out[count + i], ring[arrivals[slot] % newest] = ring[arrivals[slot] % newest], slot
    for i in range(2 * count):
        i8(flags_at)[out[i]] = arrivals[out[i]] >= oldest
        if others_at:
            i8(others_at)[out[i]] = arrivals[out[i]] < oldest


@compiled
def group_tasks(
    counts_at: int,
    ids_at: int,
    limit: int,
    tasks_at: int,
    slots_at: int,
    spare: int,
    out_at: int,
    count: int,
) -> None:
    ids, used = i64(ids_at), np.zeros(limit, np.int64)
    for group in range(limit):
        used[group] = i64(counts_at)[group] > 0
    for i in range(count):
        task, found = i64(tasks_at)[i], limit
        for group in range(limit if slots_at == 0 or i64(slots_at)[i] != spare else 0):
            if used[group] and ids[group] == task:
                found = group
                break
            if not used[group]:
                found = min(found, group)
        if found < limit:
            used[found], ids[found] = 1, task
        i64(out_at)[i] = found


@compiled
def regroup(
    counts_at: int,
    ids_at: int,
    limit: int,
    tasks_at: int,
    slots_at: int,
    spare: int,
    groups_at: int,
    count: int,
) -> None:
    new, groups = np.empty(count, np.int64), i64(groups_at)
    group_tasks(
        counts_at, ids_at, limit, tasks_at, slots_at, spare, np.int64(new.ctypes.data), count
    )
    for i in range(count):
        slot = i64(slots_at)[i]
        i64(counts_at)[groups[slot]] -= 1
        i64(counts_at)[new[i]] += 1
        groups[slot] = new[i]
