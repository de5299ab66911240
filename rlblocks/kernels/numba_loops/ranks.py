"""Rank trees: finding the lowest rows."""

import numpy as np

from rlblocks.kernels.numba_loops.common import (
    ARRIVALS,
    ARRIVED,
    CAPACITY,
    SIZE,
    WIDTH,
    counter,
    real_at,
)
from rlblocks.kernels.numba_loops.pointers import compiled, copy, f64, i8, i64, inner
from rlblocks.kernels.numba_loops.randomness import mix, wrapped
from rlblocks.kernels.structures import GOLDEN

# `tree_at` points to the addresses of the keys and arrivals by level, then of the
# leaves' groups, then of the levels' widths.


@inner
def _below(key: float, arrival: int, other_key: float, other_arrival: int) -> bool:
    return (key < other_key) | ((key == other_key) & (arrival < other_arrival))


@inner
def _level(tree_at: int, depth: int, level: int, group: int) -> tuple[int, int]:
    """The addresses of a group's keys and arrivals at one level. All groups share the leaves."""
    tree = i64(tree_at)
    offset = 8 * group * i64(tree[2 * depth + 1])[level]
    return tree[level] + offset, tree[depth + level] + offset


@inner
def _rerank(tree_at: int, depth: int, owners_at: int, level: int, group: int, node: int) -> bool:
    """Recomputes a node from its children, and says whether it changed."""
    keys_at, arrivals_at = _level(tree_at, depth, level - 1, group)
    key, arrival = np.inf, 2**62
    for child in range(node * WIDTH, (node + 1) * WIDTH):
        if owners_at == 0 or i64(owners_at)[child] == group:
            key = min(key, f64(keys_at)[child])
    for child in range(node * WIDTH, (node + 1) * WIDTH):
        if owners_at == 0 or i64(owners_at)[child] == group:
            arrival = min(arrival, i64(arrivals_at)[child] | (f64(keys_at)[child] != key) << 62)
    keys_at, arrivals_at = _level(tree_at, depth, level, group)
    changed = key != f64(keys_at)[node] or arrival != i64(arrivals_at)[node]
    f64(keys_at)[node], i64(arrivals_at)[node] = key, arrival
    return changed


@compiled
def rank(
    ledger_at: int,
    tree_at: int,
    depth: int,
    group_count: int,
    slots_at: int,
    count: int,
    values_at: int,
    exempt_at: int,
    groups_at: int,
    gate_at: int,
) -> None:
    ledger, tree, slots = i64(ledger_at), i64(tree_at), i64(slots_at)
    owners, work = i64(tree[2 * depth]), np.empty(4 * count, np.int64)
    nodes, groups, changed = work[: 2 * count], work[2 * count :], 0
    for i in range(count):
        slot = slots[i]
        absent = slot == ledger[CAPACITY] or i64(ledger[ARRIVALS])[slot] < 0
        absent |= exempt_at != 0 and i8(exempt_at)[slot] != 0
        absent |= gate_at != 0 and i8(gate_at)[slot] == 0
        earlier, key = f64(tree[0])[slot], np.inf if absent else f64(values_at)[slot]
        f64(tree[0])[slot], i64(tree[depth])[slot] = key, max(i64(ledger[ARRIVALS])[slot], 0)
        if not groups_at and min(earlier, key) > f64(tree[1])[slot >> 4]:
            continue  # it neither was nor becomes the lowest under its node
        group = min(i64(groups_at)[slot], group_count - 1) if groups_at else 0
        nodes[changed], groups[changed], changed = slot, group, changed + 1
        if groups_at and owners[slot] != group:  # a slot that changes group changes two paths
            nodes[changed], groups[changed], changed = slot, owners[slot], changed + 1
            owners[slot] = group
    for level in range(1, depth):
        owners_at = tree[2 * depth] if groups_at and level == 1 else 0
        below, changed, node, group = changed, 0, -1, -1
        for i in range(below):
            if nodes[i] >> 4 != node or groups[i] != group:
                node, group = nodes[i] >> 4, groups[i]
                if _rerank(tree_at, depth, owners_at, level, group, node):
                    nodes[changed], groups[changed], changed = node, group, changed + 1


@inner
def _select(keys: np.ndarray, arrivals: np.ndarray, items: np.ndarray, count: int, k: int) -> None:
    """Quickselect: moves the k lowest of the first `count` to the front, the k-th lowest last."""
    low, high = 0, count - 1
    while low < high:
        pivot = low + (mix(wrapped(low, high, GOLDEN)) >> 20) % (high - low + 1)
        key, arrival, i, j = keys[pivot], arrivals[pivot], low, high
        while i <= j:
            while _below(keys[i], arrivals[i], key, arrival):
                i += 1
            while _below(key, arrival, keys[j], arrivals[j]):
                j -= 1
            if i <= j:
                keys[i], keys[j] = keys[j], keys[i]
                arrivals[i], arrivals[j] = arrivals[j], arrivals[i]
                items[i], items[j] = items[j], items[i]
                i, j = i + 1, j - 1
        if k - 1 <= j:
            high = j
        elif k - 1 >= i:
            low = i
        else:
            return


@inner
def _sort(slots: np.ndarray, count: int, capacity: int, scratch: np.ndarray) -> None:
    """Radix sort, as numba's own takes seconds to compile."""
    bits = 4 if count < 64 else 9
    starts, mask, shift = np.empty(1 + (1 << bits), np.int64), (1 << bits) - 1, 0
    while count > 1 and capacity >> shift:
        for digit in range(mask + 2):
            starts[digit] = 0
        for i in range(count):
            scratch[i] = slots[i]
            starts[(slots[i] >> shift & mask) + 1] += 1
        for digit in range(mask):
            starts[digit + 1] += starts[digit]
        for i in range(count):
            digit = scratch[i] >> shift & mask
            slots[starts[digit]] = scratch[i]
            starts[digit] += 1
        shift += bits


@inner
def _search(
    tree_at: int,
    depth: int,
    group_count: int,
    group: int,
    wanted: int,
    keys: np.ndarray,
    work: np.ndarray,
) -> int:
    """Puts the `wanted` lowest rows of a group in `keys`, and their arrivals and slots in the first
    two quarters of `work`. Returns how many there are.

    A group's k lowest rows lie under its k lowest nodes, and none is above the k-th of those.
    """
    room, owners = len(keys), i64(i64(tree_at)[2 * depth])
    arrivals, items, parents = work[:room], work[room : 2 * room], work[2 * room : 3 * room]
    found, items[0], most_key, most_arrival = 1, 0, np.inf, -1
    for level in range(depth - 1, -1, -1):
        for i in range(found):
            parents[i] = items[i]
        level_keys_at, level_arrivals_at = _level(tree_at, depth, level, group)
        parent_count, found = found, 0
        for i in range(parent_count):
            for child in range(parents[i] * WIDTH, (parents[i] + 1) * WIDTH):
                key = f64(level_keys_at)[child]
                if key <= most_key and (level or group_count == 1 or owners[child] == group):
                    arrival = i64(level_arrivals_at)[child]
                    if not _below(most_key, most_arrival, key, arrival):
                        keys[found], arrivals[found], items[found] = key, arrival, child
                        found += 1
        if found >= wanted:
            _select(keys, arrivals, items, found, wanted)
            found, most_key, most_arrival = wanted, keys[wanted - 1], arrivals[wanted - 1]
    return found


@compiled
def lowest(
    ledger_at: int,
    tree_at: int,
    depth: int,
    empty_first: bool,
    freed_at: int,
    out_at: int,
    count: int,
) -> None:
    capacity, out, empty = i64(ledger_at)[CAPACITY], i64(out_at), 0
    while empty_first and empty < count:
        slot = counter(ledger_at, SIZE) + empty
        slot = i64(freed_at)[slot - capacity] if slot >= capacity and freed_at else slot
        if slot >= capacity:
            break
        out[empty], empty = slot, empty + 1
    room = min(count * WIDTH, capacity)
    keys, work = np.empty(room), np.empty(4 * room, np.int64)
    found = _search(tree_at, depth, 1, 0, count, keys, work)
    arrivals, items = work[:room], work[room : 2 * room]
    size = 1
    while size < found:
        size *= 2
    while size > 1:  # sorts by splitting every part at its middle
        for start in range(0, found, size):
            length = min(size, found - start)
            if length > size // 2:
                _select(keys[start:], arrivals[start:], items[start:], length, size // 2)
        size //= 2
    for i in range(count - empty):
        out[empty + i] = items[i] if i < found else -1


@compiled
def place_by_rank(
    ledger_at: int,
    tree_at: int,
    depth: int,
    group_count: int,
    keys_at: int,
    double: bool,
    entering_at: int,
    freed_at: int,
    newest: int,
    ring_at: int,
    column_at: int,
    groups_at: int,
    drops_at: int,
    out_at: int,
    count: int,
) -> None:
    """A contender is a held slot, or -1, -2, ... for a row of this call."""
    capacity, out = i64(ledger_at)[CAPACITY], i64(out_at)
    size, first = counter(ledger_at, SIZE), counter(ledger_at, ARRIVED)
    room = min(count * WIDTH, capacity) + 2 * count
    keys, work = np.empty(room), np.empty(4 * room, np.int64)
    arrivals, items, freed = work[:room], work[room : 2 * room], work[3 * room :]
    excess, freed_count, last = size - capacity, 0, 0
    for i in range(count):
        out[i] = -1
        if entering_at == 0 or i8(entering_at)[i]:
            out[i], excess, last = 0, excess + 1, i + 1
        if freed_at and i64(freed_at)[i] < capacity:
            freed[freed_count], freed_count, excess = i64(freed_at)[i], freed_count + 1, excess - 1
    for group in range(group_count):
        drops = min(i64(drops_at)[group] if drops_at else excess, count)
        if drops <= 0:
            continue
        found = _search(tree_at, depth, group_count, group, drops, keys, work)
        for i in range(last):
            arrival = first + i - newest
            if i >= newest:
                item, key = newest - 1 - i, real_at(keys_at, double, i - newest)
                present = entering_at == 0 or i8(entering_at)[i - newest] != 0
                present &= groups_at == 0 or i64(groups_at)[i] == group
            else:
                item = i64(ring_at)[arrival % newest]
                key, held = f64(column_at)[item], i64(i64(ledger_at)[ARRIVALS])[item]
                present = item < capacity and held == arrival and arrival >= 0
            if present:
                keys[found], arrivals[found], items[found] = key, arrival, item
                found += 1
        if found > drops:
            _select(keys, arrivals, items, found, drops)
        for i in range(min(found, drops)):
            if items[i] < 0:
                out[-1 - items[i]] = -1
            elif freed_count < 2 * count:
                freed[freed_count], freed_count = items[i], freed_count + 1
    _sort(freed, freed_count, capacity, items)
    for i in range(count):
        if out[i] == 0:
            reused = size - capacity
            out[i] = size if reused < 0 else freed[reused] if reused < freed_count else -1
            size += 1


@compiled
def fair_drops(
    capacity: int, held_at: int, values_at: int, limit: int, groups_at: int, count: int, out_at: int
) -> None:
    """For each group, how many of its held rows and its newcomers must go."""
    totals, values = i64(out_at), i64(values_at)
    copy(out_at, held_at, 8 * (limit + 1))
    for i in range(count):
        totals[i64(groups_at)[i]] += 1
    level = 0
    while True:  # each round raises the level until a group is whole, or no room is left for all
        left, wanting = capacity, 0
        for group in range(limit):
            left, wanting = left - min(totals[group], level), wanting + (totals[group] > level)
        if wanting == 0 or left < wanting:
            break
        level += left // wanting
    extra = np.zeros(limit, np.int64)
    for group in range(limit):
        if totals[group] > level:
            lower = 0
            for other in range(limit):
                lower += totals[other] > level and values[other] < values[group]
            extra[group] = lower < left
    for group in range(limit):
        totals[group] = max(totals[group] - level - extra[group], 0)
