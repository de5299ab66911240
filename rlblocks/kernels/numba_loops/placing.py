"""Which slot each new row takes, and its id."""

from rlblocks.kernels.numba_loops.common import (
    ARRIVALS,
    ARRIVED,
    CAPACITY,
    ID_FLOOR,
    IDS,
    KEY,
    ORIGIN,
    SCRATCH,
    SIZE,
    counter,
    stream_of,
)
from rlblocks.kernels.numba_loops.pointers import compiled, i32, i64, prefetch
from rlblocks.kernels.numba_loops.randomness import unit, wrapped
from rlblocks.kernels.structures import GOLDEN, NO_ID, REMOVED


@compiled
def number_rows(ledger_at: int, out_at: int, count: int) -> None:
    for i in range(count):
        i64(out_at)[i] = counter(ledger_at, ARRIVED) + i


@compiled
def ring_slots(ledger_at: int, out_at: int, count: int) -> None:
    capacity = i64(ledger_at)[CAPACITY]
    slot = (counter(ledger_at, ARRIVED) - counter(ledger_at, ORIGIN)) % capacity
    for i in range(count):
        i64(out_at)[i] = slot
        slot = slot + 1 if slot + 1 < capacity else 0


@compiled
def reservoir_slots(ledger_at: int, run: int, freed_at: int, out_at: int, count: int) -> None:
    capacity = i64(ledger_at)[CAPACITY]
    for i in range(count):
        slot = counter(ledger_at, SIZE) + i
        if slot >= capacity and freed_at:
            slot = i64(freed_at)[slot - capacity]
        if slot >= capacity:
            number, within = divmod(counter(ledger_at, ARRIVED) + i, run)
            chance = unit(wrapped(counter(ledger_at, KEY), number, GOLDEN))
            slot = int(chance * (number + 1)) * run + within
        i64(out_at)[i] = slot if slot < capacity else -1


@compiled
def admit(
    ledger_at: int, wanted_at: int, as_given: bool, slots_at: int, ids_at: int, count: int
) -> tuple[int, bool, int, int, int]:
    """Returns the first slot if all follow it (else -1), whether they are the ring's next, the new
    size (-1 for a number that is no slot), the first arrival, and the count."""
    ledger, slots, ids = i64(ledger_at), i64(slots_at), i64(ids_at)
    capacity, size, writer = ledger[CAPACITY], counter(ledger_at, SIZE), i32(ledger[SCRATCH])
    head = (counter(ledger_at, ARRIVED) - counter(ledger_at, ORIGIN)) % capacity
    in_a_row = in_ring = True
    for i in range(count):
        slot = i64(wanted_at)[i]
        if not -1 <= slot < capacity:
            return -1, False, -1, -1, count
        if slot < 0:
            slot = capacity
        elif size < capacity and (slot >= counter(ledger_at, SIZE) or not as_given):
            slot, size = size, size + 1
        slots[i] = slot
        in_a_row &= slot == slots[0] + i
        in_ring, head = in_ring & (slot == head), head + 1 if head + 1 < capacity else 0
    if not in_a_row:
        for i in range(count):
            writer[slots[i]] = i
    for i in range(count):
        slot = slots[i]
        if slot == capacity or not (in_a_row or writer[slot] == i):
            slots[i], ids[i] = capacity, -1
        else:
            earlier = i64(ledger[IDS])[slot]
            earlier = earlier ^ REMOVED if earlier < NO_ID else earlier
            ids[i] = max(earlier + capacity, slot + counter(ledger_at, ID_FLOOR))
    return slots[0] if in_a_row else -1, in_ring, size, counter(ledger_at, ARRIVED), count


@compiled
def stamp(
    ledger_at: int,
    slots_at: int,
    ids_at: int,
    count: int,
    size: int,
    first: int,
    newest_at: int,
    streams: int,
) -> None:
    ledger = i64(ledger_at)
    for i in range(count):
        i64(ledger[IDS])[i64(slots_at)[i]] = i64(ids_at)[i]
        i64(ledger[ARRIVALS])[i64(slots_at)[i]] = first + i
        if newest_at:
            i64(newest_at)[stream_of(streams, i)] = i64(ids_at)[i]
    i64(ledger[SIZE])[0], i64(ledger[ARRIVED])[0] = size, first + count


@compiled
def locate(ledger_at: int, ids_at: int, out_at: int, count: int) -> bool:
    ids, out, all_held = i64(ids_at), i64(out_at), True
    held_at, capacity = i64(ledger_at)[IDS], i64(ledger_at)[CAPACITY]
    for i in range(count):
        out[i] = ids[i] % capacity
        prefetch(held_at + 8 * out[i])
    for i in range(count):
        if i64(held_at)[out[i]] != ids[i] or ids[i] < 0:
            out[i], all_held = capacity, False
    return all_held
