"""The loops behind `numba_kernels`. Arguments named `*_at` are addresses; 0 stands for `None`."""

from typing import Any

import numpy as np

from rlblocks.kernels.pointers import compiled, copy, f32, f64, i8, i32, i64, prefetch, threaded
from rlblocks.kernels.structures import (
    EVERY_TAIL,
    GOLDEN,
    LEAST_MASS,
    MIX_1,
    MIX_2,
    MOST_MASS,
    SHORT_EPISODES,
    STEP,
)

WIDTH = 16  # children of a node: two cache lines of float64
AHEAD = 12  # rows to prefetch
SIZE, ARRIVED, ORIGIN, ID_FLOOR, KEY, DRAWS, IDS, ARRIVALS, SCRATCH, CAPACITY = range(10)
"""What `ledger_at` points to: nine addresses and the capacity."""


@compiled
def _counter(ledger_at: int, which: int) -> int:
    return i64(i64(ledger_at)[which])[0]


@compiled
def _real(values_at: int, double: bool, position: int) -> float:
    return f64(values_at)[position] if double else f32(values_at)[position]


# Random numbers


@compiled
def _wrapped(start: int, count: int, step: int) -> Any:
    """`start + count * step` modulo 2**64. The compiler assumes that signed numbers never wrap."""
    return np.int64(np.uint64(start) + np.uint64(count) * np.uint64(step))


@compiled
def _mix(bits: int) -> int:
    bits = _wrapped(0, bits ^ (bits >> 30), MIX_1)
    return _wrapped(0, bits ^ (bits >> 27), MIX_2)


@compiled
def _unit(bits: int) -> float:
    return 0.5 + (_mix(bits) >> 11) * 2.0**-53


@compiled
def _advance(ledger_at: int, count: int) -> int:
    """Claims `count` random numbers: the i-th is `_unit(result + i * GOLDEN)`."""
    draws = i64(i64(ledger_at)[DRAWS])
    state = draws[0]
    draws[0] = _wrapped(state, count, GOLDEN)
    return state


@compiled
def random(ledger_at: int, out_at: int, count: int) -> None:
    state = _advance(ledger_at, count)
    for i in range(count):
        f64(out_at)[i] = _unit(_wrapped(state, i, GOLDEN))


@compiled
def keyed_random(ledger_at: int, salt: int, arrivals_at: int, out_at: int, count: int) -> None:
    key = _wrapped(_counter(ledger_at, KEY), salt, 1)
    for i in range(count):
        f64(out_at)[i] = _unit(_wrapped(key, i64(arrivals_at)[i], GOLDEN))


@compiled
def random_slots(ledger_at: int, out_at: int, count: int) -> None:
    state, size = _advance(ledger_at, count), _counter(ledger_at, SIZE)
    for i in range(count):
        i64(out_at)[i] = int(_unit(_wrapped(state, i, GOLDEN)) * size)


@compiled
def shuffled_slots(ledger_at: int, progress_at: int, rounds: int, out_at: int, count: int) -> None:
    progress, out, held = i64(progress_at), i64(out_at), max(_counter(ledger_at, SIZE), 1)
    epoch, done, size = progress[0], progress[1], progress[2]
    start = 0
    while start < count:
        if done >= size or done < 0 or size > held:
            epoch, done, size = epoch + 1, 0, held
        stop = min(count, start + size - done)
        for i in range(start, stop):
            out[i] = done + i - start
        key = _mix(_wrapped(_counter(ledger_at, KEY), epoch, GOLDEN))
        for _ in range(rounds):
            key = _wrapped(key, 1, GOLDEN)
            bits = _mix(key)
            pivot = (bits >> 8) % size
            for i in range(start, stop):
                partner = pivot - out[i] + size * (pivot < out[i])
                swap = _mix(_wrapped(bits, max(out[i], partner), 1)) >> 63
                out[i] ^= (out[i] ^ partner) & swap
        done, start = done + stop - start, stop
    progress[0], progress[1], progress[2] = epoch, done, size


# Placing rows


@compiled
def number_rows(ledger_at: int, out_at: int, count: int) -> None:
    for i in range(count):
        i64(out_at)[i] = _counter(ledger_at, ARRIVED) + i


@compiled
def ring_slots(ledger_at: int, out_at: int, count: int) -> None:
    capacity = i64(ledger_at)[CAPACITY]
    slot = (_counter(ledger_at, ARRIVED) - _counter(ledger_at, ORIGIN)) % capacity
    for i in range(count):
        i64(out_at)[i] = slot
        slot = slot + 1 if slot + 1 < capacity else 0


@compiled
def reservoir_slots(ledger_at: int, run: int, out_at: int, count: int) -> None:
    capacity = i64(ledger_at)[CAPACITY]
    for i in range(count):
        slot = _counter(ledger_at, SIZE) + i
        if slot >= capacity:
            number, within = divmod(_counter(ledger_at, ARRIVED) + i, run)
            chance = _unit(_wrapped(_counter(ledger_at, KEY), number, GOLDEN))
            slot = int(chance * (number + 1)) * run + within
        i64(out_at)[i] = slot if slot < capacity else -1


@compiled
def admit(
    ledger_at: int, wanted_at: int, slots_at: int, ids_at: int, count: int
) -> tuple[int, int, int]:
    """Returns the first slot if all follow it (else -1), the new size and the first arrival."""
    ledger, wanted, slots, ids = i64(ledger_at), i64(wanted_at), i64(slots_at), i64(ids_at)
    capacity, size, writer = ledger[CAPACITY], _counter(ledger_at, SIZE), i32(ledger[SCRATCH])
    in_a_row = True
    for i in range(count):
        slot = wanted[i]
        if slot < 0:
            slot = capacity
        elif size < capacity:
            slot, size = size, size + 1
        slots[i] = slot
        in_a_row &= slot == slots[0] + i
    if not in_a_row:
        for i in range(count):
            writer[slots[i]] = i
    for i in range(count):
        slot = slots[i]
        if slot == capacity or not (in_a_row or writer[slot] == i):
            slots[i], ids[i] = capacity, -1
        else:
            ids[i] = max(i64(ledger[IDS])[slot] + capacity, slot + _counter(ledger_at, ID_FLOOR))
    return slots[0] if in_a_row else -1, size, _counter(ledger_at, ARRIVED)


@compiled
def stamp(ledger_at: int, slots_at: int, ids_at: int, count: int, size: int, first: int) -> None:
    ledger = i64(ledger_at)
    for i in range(count):
        i64(ledger[IDS])[i64(slots_at)[i]] = i64(ids_at)[i]
        i64(ledger[ARRIVALS])[i64(slots_at)[i]] = first + i
    i64(ledger[SIZE])[0], i64(ledger[ARRIVED])[0] = size, first + count


@compiled
def locate(ledger_at: int, ids_at: int, out_at: int, count: int) -> None:
    ids, out = i64(ids_at), i64(out_at)
    held_at, capacity = i64(ledger_at)[IDS], i64(ledger_at)[CAPACITY]
    for i in range(count):
        out[i] = ids[i] % capacity
        prefetch(held_at + 8 * out[i])
    for i in range(count):
        out[i] = out[i] if i64(held_at)[out[i]] == ids[i] else capacity


@compiled
def first_int_outside(values_at: int, count: int, least: int, most: int) -> int:
    for i in range(count):
        if not least <= i64(values_at)[i] <= most:
            return i
    return -1


@compiled
def first_real_outside(values_at: int, double: bool, count: int, least: float, most: float) -> int:
    for i in range(count):
        if not least <= _real(values_at, double, i) <= most:
            return i
    return -1


# Rows and columns


@compiled
def _gather_field(
    source_at: int, stride: int, width: int, target_at: int, slots_at: int, start: int, stop: int
) -> None:
    """A loop for each usual width, as a call to memcpy costs more than moving a few numbers."""
    slots = i64(slots_at)
    if width == 1:
        for i in range(start, stop):
            copy(target_at + i, source_at + slots[i] * stride, 1)
    elif width == 4:
        for i in range(start, stop):
            copy(target_at + i * 4, source_at + slots[i] * stride, 4)
    elif width == 8:
        for i in range(start, stop):
            copy(target_at + i * 8, source_at + slots[i] * stride, 8)
    elif 16 <= width <= 32:
        for i in range(start, stop):
            _copy_ends(target_at + i * width, source_at + slots[i] * stride, width, 16)
    elif 32 < width <= 64:
        for i in range(start, stop):
            _copy_ends(target_at + i * width, source_at + slots[i] * stride, width, 32)
    elif 64 < width <= 128:
        for i in range(start, stop):
            _copy_ends(target_at + i * width, source_at + slots[i] * stride, width, 64)
    else:
        for i in range(start, stop):
            copy(target_at + i * width, source_at + slots[i] * stride, width)


@compiled
def _copy_ends(target_at: int, source_at: int, width: int, part: int) -> None:
    copy(target_at, source_at, part)
    copy(target_at + width - part, source_at + width - part, part)


@threaded
def gather_rows(plan_at: int, slots_at: int, start: int, stop: int) -> None:
    """The plan: the count of fields; the address, stride and bytes to prefetch of a row; then the
    address, stride, bytes and target of the ids and of each field."""
    plan, slots = i64(plan_at), i64(slots_at)
    for block in range(start - AHEAD, stop, AHEAD):
        for i in range(block + AHEAD, min(block + 2 * AHEAD, stop)):
            prefetch(plan[4] + 8 * slots[i])
            row_at = plan[1] + plan[2] * slots[i]
            for line_at in range(row_at & -64, row_at + plan[3], 64):
                prefetch(line_at)
        if block >= start:
            end = min(block + AHEAD, stop)
            for k in range(4, 8 + 4 * plan[0], 4):
                _gather_field(plan[k], plan[k + 1], plan[k + 2], plan[k + 3], slots_at, block, end)


@compiled
def scatter(target_at: int, index_at: int, values_at: int, count: int) -> None:
    for i in range(count):
        i64(target_at)[i64(index_at)[i]] = i64(values_at)[i]


@compiled
def set_priorities(
    column_at: int,
    highest_at: int,
    slots_at: int,
    values_at: int,
    double: bool,
    count: int,
    skip: int,
) -> None:
    slots, highest = i64(slots_at), f64(highest_at)[0]
    for i in range(count):
        if slots[i] != skip:
            value = _real(values_at, double, i)
            f64(column_at)[slots[i]] = value
            highest = max(highest, value)
    f64(highest_at)[0] = highest


@compiled
def copy_last(target_at: int, values_at: int, count: int) -> None:
    i64(target_at)[0] = i64(values_at)[count - 1]


# Sum trees


@compiled
def _prefetch_node(level_at: int, node: int) -> None:
    prefetch(level_at + node * WIDTH * 8)
    prefetch(level_at + node * WIDTH * 8 + 64)


@compiled
def _sum_node(level_at: int, node: int) -> float:
    child = f64(level_at + node * WIDTH * 8)
    a, b, c, d = 0.0, 0.0, 0.0, 0.0
    for k in range(0, WIDTH, 4):
        a, b, c, d = a + child[k], b + child[k + 1], c + child[k + 2], d + child[k + 3]
    return (a + b) + (c + d)


@compiled
def _least_in_node(level_at: int, node: int) -> float:
    least = np.inf
    for k in range(node * WIDTH, (node + 1) * WIDTH):
        least = min(least, f64(level_at)[k] if f64(level_at)[k] > LEAST_MASS else np.inf)
    return least


@compiled
def weigh(
    levels_at: int,
    depth: int,
    minima: bool,
    spare: int,
    slots_at: int,
    count: int,
    values_at: int,
    gate_at: int,
    alpha: float,
    eps: float,
) -> None:
    levels, slots = i64(levels_at), i64(slots_at)
    for i in range(count):
        if i + AHEAD < count:
            _prefetch_node(levels[0], slots[i + AHEAD] >> 4)
        slot, mass = slots[i], 1.0
        if slot == spare or (gate_at and not i8(gate_at)[slot]):
            mass = 0.0
        elif values_at:
            mass = min(max((f64(values_at)[slot] + eps) ** alpha, LEAST_MASS), MOST_MASS)
        f64(levels[0])[slot] = mass
    for level in range(1, depth):
        nodes = (spare >> (4 * level)) + 1
        previous = -1
        for i in range(min(count, nodes)):  # near the root, every node is fewer than every path
            node = i if nodes <= count else slots[i] >> (4 * level)
            if node != previous:
                f64(levels[level])[node] = _sum_node(levels[level - 1], node)
                if minima:
                    below_at = levels[0] if level == 1 else levels[depth + level - 2]
                    f64(levels[depth + level - 1])[node] = _least_in_node(below_at, node)
            previous = node


@compiled
def _pick(first: float, second: float, third: float, target: float) -> tuple[int, float]:
    """Which of four masses `target` falls in, and how far; without branches to mispredict."""
    two = first + second
    three = two + third
    start = max(first * (first < target), two * (two < target), three * (three < target))
    return int(first < target) + int(two < target) + int(three < target), target - start


@compiled
def _pick_carefully(node_at: int, target: float) -> tuple[int, float]:
    """For a target that rounding has left past a child's end: never a child that adds nothing."""
    child, start, end = 0, 0.0, 0.0
    for k in range(WIDTH):
        if end < target and end + f64(node_at)[k] > end:
            child, start = k, end
        end += f64(node_at)[k]
    return child, target - start


@compiled
def find(levels_at: int, depth: int, fractions_at: int, out_at: int, count: int) -> None:
    """Uses up the fractions. Walks one level at a time, so that the batch's misses overlap."""
    levels, targets, nodes = i64(levels_at), f64(fractions_at), i64(out_at)
    total = _sum_node(levels[depth - 1], 0)
    for i in range(count):
        targets[i], nodes[i] = targets[i] * total, 0
    for level in range(depth - 1, -1, -1):
        for i in range(count):
            if i + AHEAD < count:
                _prefetch_node(levels[level], nodes[i + AHEAD])
            node_at = levels[level] + nodes[i] * WIDTH * 8
            m = f64(node_at)
            quarter, rest = _pick(
                (m[0] + m[1]) + (m[2] + m[3]),
                (m[4] + m[5]) + (m[6] + m[7]),
                (m[8] + m[9]) + (m[10] + m[11]),
                targets[i],
            )
            child, rest = _pick(m[4 * quarter], m[4 * quarter + 1], m[4 * quarter + 2], rest)
            child += 4 * quarter
            if rest > m[child]:
                child, rest = _pick_carefully(node_at, targets[i])
            targets[i], nodes[i] = rest, nodes[i] * WIDTH + child


@compiled
def spread(ledger_at: int, stratified: bool, out_at: int, count: int) -> None:
    state = _advance(ledger_at, count)
    for i in range(count):
        fraction = 1 - _unit(_wrapped(state, i, GOLDEN))
        f64(out_at)[i] = (fraction + i) / count if stratified else fraction


@compiled
def draw(
    ledger_at: int,
    levels_at: int,
    depth: int,
    minima: bool,
    stratified: bool,
    beta_at: int,
    slots_at: int,
    weights_at: int,
    count: int,
) -> None:
    levels, scratch = i64(levels_at), np.empty(count)
    spread(ledger_at, stratified, np.int64(scratch.ctypes.data), count)
    find(levels_at, depth, np.int64(scratch.ctypes.data), slots_at, count)
    least = _least_in_node(levels[2 * depth - 2], 0) if minima else np.inf
    for i in range(count):
        scratch[i] = f64(levels[0])[i64(slots_at)[i]]
        least = min(least, scratch[i])
    for i in range(count):
        f32(weights_at)[i] = (least / scratch[i]) ** f64(beta_at)[0]


# Rank trees. `tree_at` points to the addresses of the keys and arrivals by level, then of the
# leaves' groups, then of the levels' widths.


@compiled
def _below(key: float, arrival: int, other_key: float, other_arrival: int) -> bool:
    return (key < other_key) | ((key == other_key) & (arrival < other_arrival))


@compiled
def _level(tree_at: int, depth: int, level: int, group: int) -> tuple[int, int]:
    """The addresses of a group's keys and arrivals at one level. All groups share the leaves."""
    tree = i64(tree_at)
    offset = 8 * group * i64(tree[2 * depth + 1])[level]
    return tree[level] + offset, tree[depth + level] + offset


@compiled
def _rerank(tree_at: int, depth: int, owners_at: int, group: int, node: int) -> None:
    """Recomputes the path above a leaf, as far as it changes."""
    keys_at, arrivals_at = _level(tree_at, depth, 0, group)
    for level in range(1, depth):
        node >>= 4
        key, arrival = np.inf, 2**62
        for child in range(node * WIDTH, (node + 1) * WIDTH):
            if level > 1 or owners_at == 0 or i64(owners_at)[child] == group:
                key = min(key, f64(keys_at)[child])
        for child in range(node * WIDTH, (node + 1) * WIDTH):
            if level > 1 or owners_at == 0 or i64(owners_at)[child] == group:
                arrival = min(arrival, i64(arrivals_at)[child] | (f64(keys_at)[child] != key) << 62)
        keys_at, arrivals_at = _level(tree_at, depth, level, group)
        if key == f64(keys_at)[node] and arrival == i64(arrivals_at)[node]:
            return
        f64(keys_at)[node], i64(arrivals_at)[node] = key, arrival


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
) -> None:
    ledger, tree, slots = i64(ledger_at), i64(tree_at), i64(slots_at)
    owners, formers = i64(tree[2 * depth]), np.empty(count, np.int64)
    for i in range(count):
        slot = slots[i]
        absent = slot == ledger[CAPACITY] or (exempt_at != 0 and i8(exempt_at)[slot] != 0)
        f64(tree[0])[slot] = np.inf if absent else f64(values_at)[slot]
        i64(tree[depth])[slot] = max(i64(ledger[ARRIVALS])[slot], 0)
        formers[i] = owners[slot]
        if groups_at:
            owners[slot] = min(i64(groups_at)[slot], group_count - 1)
    for i in range(count):
        slot = slots[i]
        if i == 0 or groups_at or slot >> 4 != slots[i - 1] >> 4:
            _rerank(tree_at, depth, tree[2 * depth] if groups_at else 0, owners[slot], slot)
        if formers[i] != owners[slot]:
            _rerank(tree_at, depth, tree[2 * depth], formers[i], slot)


@compiled
def _select(keys: np.ndarray, arrivals: np.ndarray, items: np.ndarray, count: int, k: int) -> None:
    """Quickselect: moves the k lowest of the first `count` to the front, the k-th lowest last."""
    low, high = 0, count - 1
    while low < high:
        pivot = low + (_mix(_wrapped(low, high, GOLDEN)) >> 20) % (high - low + 1)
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


@compiled
def _sort(items: np.ndarray, count: int) -> None:
    """Shell sort, as numba's own takes seconds to compile."""
    gap = count
    while gap > 1:
        gap = gap // 3 + 1 if gap > 2 else 1
        for i in range(gap, count):
            item, j = items[i], i
            while j >= gap and items[j - gap] > item:
                items[j], j = items[j - gap], j - gap
            items[j] = item


@compiled
def drop(
    ledger_at: int,
    tree_at: int,
    depth: int,
    group_count: int,
    keys_at: int,
    double: bool,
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
    size, first = _counter(ledger_at, SIZE), _counter(ledger_at, ARRIVED)
    room, owners = min(count * WIDTH, capacity) + count, i64(i64(tree_at)[2 * depth])
    keys, work = np.empty(room), np.empty(4 * room, np.int64)
    arrivals, items = work[:room], work[room : 2 * room]
    parents, freed, freed_count = work[2 * room : 3 * room], work[3 * room :], 0
    for i in range(count):
        out[i] = 0
    for group in range(group_count):
        drops = i64(drops_at)[group] if drops_at else size + count - capacity
        if drops <= 0:
            continue
        # A group's k lowest rows lie under its k lowest nodes, and none is above the k-th of those.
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
            for i in range(count if level == 0 else 0):
                arrival = first + i - newest
                if i >= newest:
                    item, key = newest - 1 - i, _real(keys_at, double, i - newest)
                    present = groups_at == 0 or i64(groups_at)[i] == group
                else:
                    item = i64(ring_at)[arrival % newest]
                    key = f64(column_at)[item]
                    present = item < capacity and i64(i64(ledger_at)[ARRIVALS])[item] == arrival
                if present and not _below(most_key, most_arrival, key, arrival):
                    keys[found], arrivals[found], items[found] = key, arrival, item
                    found += 1
            if found >= drops:
                _select(keys, arrivals, items, found, drops)
                found, most_key, most_arrival = drops, keys[drops - 1], arrivals[drops - 1]
        for i in range(found):
            if items[i] < 0:
                out[-1 - items[i]] = -1
            elif freed_count < count:
                freed[freed_count], freed_count = items[i], freed_count + 1
    _sort(freed, freed_count)
    for i in range(count):
        if out[i] == 0:
            reused = size - capacity
            out[i] = size if reused < 0 else freed[reused] if reused < freed_count else -1
            size += 1


@compiled
def fair_drops(
    capacity: int, totals_at: int, ids_at: int, limit: int, groups_at: int, count: int
) -> None:
    """Turns each group's count of held rows into how many of those and its newcomers must go."""
    totals, ids = i64(totals_at), i64(ids_at)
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
                lower += totals[other] > level and ids[other] < ids[group]
            extra[group] = lower < left
    for group in range(limit):
        totals[group] = max(totals[group] - level - extra[group], 0)


# Groups of rows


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
    ring, out, oldest = i64(ring_at), i64(out_at), _counter(ledger_at, ARRIVED) - newest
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


# Episodes. `links_at` points to the addresses of these:
GAP, PREVIOUS, NEXT, ROLE, ENDED, READY, BROKEN, DRAWABLE = range(8)


@compiled
def chain(
    latest_at: int,
    streams_at: int,
    stream: int,
    ends_at: int,
    arrivals_at: int,
    gaps_at: int,
    leaves_at: int,
    count: int,
) -> None:
    latest, gaps, leaves = i64(latest_at), i64(gaps_at), i64(leaves_at)
    for i in range(count):
        k = i64(streams_at)[i] if streams_at else stream
        gaps[i] = latest[k]
        latest[k] = leaves[i] = -1 if i8(ends_at)[i] else i64(arrivals_at)[i]
    for i in range(count - 1, -1, -1):  # puts `latest` back as it was
        latest[i64(streams_at)[i] if streams_at else stream] = gaps[i]
        gaps[i] = 0 if gaps[i] < 0 else i64(arrivals_at)[i] - gaps[i]


@compiled
def mark(
    links_at: int, slots_at: int, gaps_at: int, ends_at: int, roles_at: int, count: int
) -> None:
    links = i64(links_at)
    for i in range(count):
        slot = i64(slots_at)[i]
        i64(links[GAP])[slot], i8(links[ENDED])[slot] = i64(gaps_at)[i], i8(ends_at)[i]
        i8(links[ROLE])[slot] = i8(roles_at)[i] if roles_at else STEP


@compiled
def link(
    ledger_at: int,
    links_at: int,
    before: int,
    after: int,
    tail: int,
    slots_at: int,
    count: int,
    fresh: bool,
    out: np.ndarray,
) -> int:
    """Returns how many touched slots it wrote out."""
    links, slots, touched = i64(links_at), i64(slots_at), 0
    spare, arrivals = i64(ledger_at)[CAPACITY], i64(i64(ledger_at)[ARRIVALS])
    gap, previous, following = i64(links[GAP]), i64(links[PREVIOUS]), i64(links[NEXT])
    ready, broken = i8(links[READY]), i8(links[BROKEN])
    for i in range(count if fresh else 0):
        slot = following[slots[i]]
        previous[slot] = slot
        for _ in range(before):
            broken[slot], out[touched], touched = 1, slot, touched + 1
            slot = following[slot]
    for i in range(count):
        slot = slots[i]
        if slot == spare:
            continue
        if fresh:
            earlier = (slot - gap[slot]) % spare
            if arrivals[earlier] != arrivals[slot] - gap[slot]:
                earlier = slot
            previous[slot], following[slot], following[earlier], ready[slot] = (
                earlier,
                slot,
                slot,
                0,
            )
        out[touched], touched = slot, touched + 1
        broken[slot], step, ended = 0, slot, i8(links[ENDED])[slot] != 0
        for back in range(max(before, after) + 1):
            short = tail == EVERY_TAIL or (tail == SHORT_EPISODES and gap[step] == 0)
            if back == after or (back < after and ended and short):
                ready[step] = 1
                if back:
                    out[touched], touched = step, touched + 1
            if previous[step] == step:
                broken[slot] = back < before and gap[step] != 0
                break
            step = previous[step]
    for i in range(touched):
        slot = out[i]
        usable = ready[slot] != 0 and broken[slot] == 0 and i8(links[ROLE])[slot] == STEP
        i8(links[DRAWABLE])[slot] = usable and slot != spare
    return touched


@compiled
def window(
    links_at: int, slots_at: int, count: int, before: int, after: int, out_at: int, real_at: int
) -> None:
    out, real, width = i64(out_at), i8(real_at), before + 1 + after
    for i in range(count):
        out[i * width + before], real[i * width + before] = i64(slots_at)[i], 1
    for which, direction, steps in ((PREVIOUS, -1, before), (NEXT, 1, after)):
        neighbours = i64(i64(links_at)[which])
        for step in range(steps):  # a step at a time for all, so that misses overlap
            for here in range(before + step * direction, count * width, width):
                out[here + direction] = neighbours[out[here]]
                real[here + direction] = out[here + direction] != out[here]


@compiled
def _leap(ledger_at: int, jumps_at: int, level: int, slot: int) -> int:
    """The slot that a jump leads to, or -1 if that row is not held."""
    capacity = i64(ledger_at)[CAPACITY]
    gap = i32(jumps_at)[level * (capacity + 1) + slot]
    oldest = _counter(ledger_at, ARRIVED) - _counter(ledger_at, SIZE)
    if gap <= 0 or i64(i64(ledger_at)[ARRIVALS])[slot] - gap < oldest:
        return -1
    return (slot - gap) % capacity


@compiled
def lift(ledger_at: int, gap_at: int, jumps_at: int, depth: int, slots_at: int, count: int) -> None:
    jumps, width = i32(jumps_at), i64(ledger_at)[CAPACITY] + 1
    for level in range(depth):
        for i in range(count):
            slot, below, gap = i64(slots_at)[i], (level - 1) * width, 0
            if level == 0:
                gap = min(i64(gap_at)[slot], width - 1)
            else:
                middle = _leap(ledger_at, jumps_at, level - 1, slot)
                if middle >= 0 and _leap(ledger_at, jumps_at, level - 1, middle) >= 0:
                    gap = jumps[below + slot] + jumps[below + middle]
            jumps[level * width + slot] = gap


@compiled
def random_ancestors(
    ledger_at: int, jumps_at: int, depth: int, slots_at: int, out_at: int, count: int
) -> None:
    state = _advance(ledger_at, count)
    for i in range(count):
        slot = oldest = i64(slots_at)[i]
        held = 0
        for level in range(depth - 1, -1, -1):
            earlier = _leap(ledger_at, jumps_at, level, oldest)
            if earlier >= 0:
                oldest, held = earlier, held + (1 << level)
        back = int(_unit(_wrapped(state, i, GOLDEN)) * (held + 1))
        for level in range(depth):
            if (back >> level) & 1:
                slot = max(_leap(ledger_at, jumps_at, level, slot), 0)
        i64(out_at)[i] = slot
