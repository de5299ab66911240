"""The specification of every kernel: plain torch, any device, fixed shapes, no host reads."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.kernels.indexing import lexical_order, put, take
from rlblocks.kernels.structures import (
    EVERY_TAIL,
    GOLDEN,
    LEAST_MASS,
    MIX_1,
    MIX_2,
    MOST_MASS,
    SHORT_EPISODES,
    STEP,
    Ledger,
    Links,
    RankTree,
    Recent,
    SumTree,
    wrap,
)

if TYPE_CHECKING:
    from rlblocks.table.rows import Rows
    from rlblocks.table.storage import Storage

NAME = "torch"
PACKS_ROWS = False


def fan_out(leaves: int) -> int:
    """A wide, shallow tree: each level costs a few launches whatever its width."""
    levels = max(2, math.ceil(math.log(leaves + 1, 128)))
    return math.floor((leaves + 1) ** (1 / levels)) + 1


# Random numbers


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 30)) * MIX_1
    return (bits ^ (bits >> 27)) * MIX_2


def _unit(ledger: Ledger, bits: Tensor) -> Tensor:
    return torch.add(ledger.half, _mix(bits) >> 11, alpha=2.0**-53)


def random(ledger: Ledger, count: int) -> Tensor:
    """The next `count` numbers of the table's stream: float64 in [0, 1)."""
    bits = torch.add(ledger.draws, ledger.ramp(count), alpha=GOLDEN)
    ledger.draws.add_(wrap(count * GOLDEN))
    return _unit(ledger, bits)


def keyed_random(ledger: Ledger, salt: int, arrivals: Tensor) -> Tensor:
    """One number in [0, 1) for each arrival, the same however the calls were split."""
    return _unit(ledger, arrivals * GOLDEN + (ledger.key + salt))


def random_slots(ledger: Ledger, count: int) -> Tensor:
    return (random(ledger, count) * ledger.size).long()


def shuffled_slots(ledger: Ledger, progress: Tensor, count: int) -> Tensor:
    """The next slots of a shuffle, and of new shuffles after it. `progress` is advanced.

    `progress` holds the epoch, the slots yielded in it, and its size. The shuffle is
    swap-or-not, which maps each position alone: no stored order, and any size.
    """
    epoch, done, size = progress.unbind()
    left = torch.where(size > ledger.size, 0, size - done).clamp(min=0)
    beyond = ledger.ramp(count) - left
    held = ledger.size.clamp(min=1)
    epochs = torch.where(beyond < 0, epoch, epoch + 1 + beyond // held)
    sizes = torch.where(beyond < 0, size, held)
    slots = torch.where(beyond < 0, size + beyond, beyond % held)
    progress.copy_(torch.stack([epochs[-1], slots[-1] + 1, sizes[-1]]))
    key = _mix(epochs * GOLDEN + ledger.key)
    for _ in range(ledger.capacity.bit_length() + 16):
        key = key + GOLDEN
        bits = _mix(key)
        partner = ((bits >> 8) - slots) % sizes
        slots = torch.where(_mix(torch.maximum(slots, partner) + bits) < 0, partner, slots)
    return slots


# Placing rows


def number_rows(ledger: Ledger, count: int) -> Tensor:
    """The arrival numbers of the next rows."""
    return ledger.ramp(count) + ledger.arrived


def ring_slots(ledger: Ledger, rows: "Rows") -> Tensor:
    return (rows.arrivals - ledger.origin) % ledger.capacity


def reservoir_slots(ledger: Ledger, rows: "Rows", run: int) -> Tensor:
    """Algorithm R on runs of `run` rows: the k-th run takes one of k places, if that exists."""
    number, within = rows.arrivals // run, rows.arrivals % run
    place = (keyed_random(ledger, 0, number) * (number + 1)).long() * run + within
    room = ledger.ramp(rows.count) + ledger.size
    return torch.where(
        room < ledger.capacity, room, torch.where(place < ledger.capacity, place, -1)
    )


def last_writers(ledger: Ledger, slots: Tensor) -> Tensor:
    """For each entry, the position of the last with the same slot. CUDA scatters in any order."""
    order = ledger.ramp(slots.shape[0], short=True)
    return take(ledger.scratch.scatter_reduce_(0, slots, order, "amax", include_self=False), slots)


def admit(
    ledger: Ledger, rows: "Rows", slots: Tensor, in_order: bool
) -> tuple[Tensor, Tensor, Any]:
    """Plans a write, changing nothing: the final slots, the new ids, and a note for `stamp`.

    Accepted rows fill empty room first. A row that is rejected, masked or overwritten by a later
    one gets the spare slot and the id -1. `in_order` promises that `slots` are the ring's next.
    The note starts with the first slot if the others are known to follow it, else with -1.
    """
    capacity, count = ledger.capacity, rows.count
    simple = in_order and rows.mask is None and count <= capacity
    accepted: Tensor | int = count
    if not simple:
        kept = slots >= 0 if rows.mask is None else (slots >= 0) & rows.mask
        room = kept.cumsum(0) - 1 + ledger.size
        slots = torch.where(kept, torch.where(room < capacity, room, slots), capacity)
        slots = torch.where(last_writers(ledger, slots) == ledger.ramp(count), slots, capacity)
        accepted = kept.sum()
    ids = torch.maximum(take(ledger.ids, slots) + capacity, slots + ledger.id_floor)
    if not simple:
        ids = torch.where(slots < capacity, ids, -1)
    arrived = ledger.arrived + (count if rows.mask is None else rows.mask.sum())
    return slots, ids, (-1, rows.arrivals, ledger.size + accepted, arrived)


def stamp(ledger: Ledger, slots: Tensor, ids: Tensor, note: Any) -> None:
    """Carries out a plan from `admit`. Doing so twice does no harm."""
    _, arrivals, size, arrived = note
    put(ledger.ids, slots, ids)
    put(ledger.arrivals, slots, arrivals)
    torch.clamp(size, max=ledger.capacity, out=ledger.size)
    ledger.arrived.copy_(arrived)


def locate(ledger: Ledger, ids: Tensor) -> Tensor:
    """The slot of each id, or the spare slot if its row has left."""
    slots = ids % ledger.capacity
    return slots.masked_fill_(take(ledger.ids, slots) != ids, ledger.capacity)


def first_outside(values: Tensor, least: float, most: float) -> int:
    """The position of the first value that is NaN or out of bounds, or -1. For the CPU."""
    array = values.numpy()
    if not array.size or (least <= array.min().item() and array.max().item() <= most):
        return -1
    return next(at for at, value in enumerate(array.ravel().tolist()) if not least <= value <= most)


# Rows and columns


def gather_rows(
    storage: "Storage", ledger: Ledger, slots: Tensor, keys: tuple[Any, ...]
) -> tuple[dict[Any, Tensor], Tensor]:
    """Copies of the fields `keys` at `slots` of any shape, and the ids there."""
    return {key: take(storage.tensors[key], slots) for key in keys}, take(ledger.ids, slots)


def set_priorities(
    ledger: Ledger, column: Tensor, highest: Tensor, slots: Tensor, values: Tensor, fresh: bool
) -> None:
    """Writes float32 or float64 `values`, the last of duplicates winning, and raises `highest`.

    `fresh` says that they are newcomers': no slot repeats, and a rejected row's value counts too.
    """
    values = values.double()
    put(column, slots, values if fresh else take(values, last_writers(ledger, slots)))
    seen = values if fresh else values.masked_fill(slots == ledger.capacity, 0)
    highest[None].clamp_(min=seen.max())  # torch.compile drops a write to a 0-d float64 on the CPU


def remember(latest: Tensor, streams: Tensor | int, values: Tensor) -> None:
    """`latest[stream] = value`, the last of each stream winning."""
    if isinstance(streams, int):
        latest[streams].copy_(values[-1])
        return
    order = torch.arange(streams.shape[0], device=streams.device)
    last = torch.empty_like(latest).scatter_reduce_(0, streams, order, "amax", include_self=False)
    put(latest, streams, values[last[streams]])


# Sum trees


def weigh(
    tree: SumTree,
    slots: Tensor,
    values: Tensor | None,
    gate: Tensor | None,
    alpha: float,
    eps: float,
) -> None:
    """Sets the mass of `slots` to `(values + eps) ** alpha`, and updates the paths above them.

    `values` (1 if `None`) and `gate` (no mass where false) are by slot. Slots may repeat.
    """
    if values is None:
        mass = torch.ones_like(slots, dtype=torch.float64)
    else:
        mass = (take(values, slots) + eps).pow_(alpha).clamp_(LEAST_MASS, MOST_MASS)
    put(tree.sums[0], slots, mass if gate is None else torch.where(take(gate, slots), mass, 0))
    tree.sums[0][tree.count].zero_()
    nodes = slots
    for level in range(1, len(tree.sums)):
        nodes = nodes.div(tree.fan_out, rounding_mode="trunc")
        children = take(tree.sums[level - 1].view(-1, tree.fan_out), nodes)
        put(tree.sums[level], nodes, children.sum(1))
        if tree.minima:
            if level == 1:
                children = torch.where(children > LEAST_MASS, children, math.inf)
            else:
                children = take(tree.minima[level - 2].view(-1, tree.fan_out), nodes)
            put(tree.minima[level - 1], nodes, children.amin(1))


def find(tree: SumTree, fractions: Tensor) -> Tensor:
    """The leaf at each fraction in (0, 1] of the total mass: never one without mass.

    May overwrite `fractions`.
    """
    # CUDA scans a lone row with CUB, whose sums can round up at a zero; several rows, never.
    if fractions.shape[0] == 1:
        return find(tree, fractions.expand(2))[:1]
    ends = tree.sums[-1].expand(2, -1).cumsum(1)[0]
    targets = fractions * ends[-1]
    nodes = child = torch.searchsorted(ends, targets)
    targets = (targets - take(pad(ends, (1, 0)), child))[:, None]
    for level in reversed(range(len(tree.sums) - 1)):
        ends = take(tree.sums[level].view(-1, tree.fan_out), nodes).cumsum(1)
        targets = torch.minimum(targets, ends[:, -1:])  # a parent's sum may round above these
        child = torch.searchsorted(ends, targets)
        if level:
            targets = targets - pad(ends, (1, 0)).gather(1, child)
        nodes = torch.add(child[:, 0], nodes, alpha=tree.fan_out)
    return nodes


def spread(ledger: Ledger, count: int, stratified: bool) -> Tensor:
    """Random fractions in (0, 1]; if stratified, one in each of `count` equal parts."""
    fractions = torch.rsub(random(ledger, count), 1)
    return fractions.add_(ledger.ramp(count)).div_(count) if stratified else fractions


def importance(tree: SumTree, slots: Tensor, beta: Tensor) -> Tensor:
    """float32 weights, scaled by the tree's least mass if it keeps minima, else by the batch's."""
    mass = take(tree.sums[0], slots)
    least = torch.minimum(tree.minima[-1].min(), mass) if tree.minima else mass.min()
    return (least / mass).pow_(beta).float()


def draw(
    ledger: Ledger, tree: SumTree, count: int, stratified: bool, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Slots in proportion to their mass, and their importance weights."""
    slots = find(tree, spread(ledger, count, stratified))
    return slots, importance(tree, slots, beta)


def repeat(value: Tensor, count: int) -> Tensor:
    """`count` copies of a 0-d float32 or float64 tensor."""
    return value.expand(count).clone()


# Rank trees


def _children(tree: RankTree, level: int, groups: Tensor, nodes: Tensor) -> tuple[Tensor, ...]:
    """Positions, keys and arrivals `[n, fan_out]` at `level`, under the given nodes."""
    children = nodes[:, None] * tree.fan_out + torch.arange(tree.fan_out, device=nodes.device)
    if level:
        flat = children + groups[:, None] * (tree.keys[level].shape[0] // tree.group_count)
        return children, tree.keys[level][flat], tree.arrivals[level][flat]
    keys = torch.where(tree.groups[children] == groups[:, None], tree.keys[0][children], math.inf)
    return children, keys, tree.arrivals[0][children]


def rank(
    ledger: Ledger,
    tree: RankTree,
    slots: Tensor,
    values: Tensor,
    exempt: Tensor | None,
    groups: Tensor | None,
) -> None:
    """Ranks `slots` by `values`, leaving out the `exempt`. All three others are by slot."""
    absent = slots == tree.count if exempt is None else (slots == tree.count) | exempt[slots]
    put(tree.keys[0], slots, values[slots].masked_fill(absent, math.inf))
    put(tree.arrivals[0], slots, ledger.arrivals[slots])
    nodes, owners = slots, tree.groups[slots]
    if groups is not None:  # a slot that changes group changes two paths
        put(tree.groups, slots, groups[slots].clamp(max=tree.group_count - 1))
        nodes, owners = slots.repeat(2), torch.cat([owners, tree.groups[slots]])
    for level in range(1, len(tree.keys)):
        nodes = nodes // tree.fan_out
        _, keys, arrivals = _children(tree, level - 1, owners, nodes)
        lowest = keys.amin(1, keepdim=True)
        flat = nodes + owners * (tree.keys[level].shape[0] // tree.group_count)
        put(tree.keys[level], flat, lowest[:, 0])
        put(tree.arrivals[level], flat, arrivals.masked_fill(keys > lowest, 2**62).amin(1))


def _outrank(
    ledger: Ledger, tree: RankTree, keys: Tensor, arrivals: Tensor, groups: Tensor, drops: Tensor
) -> tuple[Tensor, Tensor]:
    """Drops the lowest `drops[g]` of group g's ranked rows and contenders; the older on a tie.

    A contender with an infinite key takes no part. Returns the freed slots `[n]`, padded with the
    spare slot, and which contenders stay `[n]`.
    """
    count, keys = keys.shape[0], keys.double()
    # Walk down with one beam entry for each drop: a group's k lowest lie under its k lowest nodes.
    entry, ends = ledger.ramp(count), drops.cumsum(0)
    owners = torch.searchsorted(ends, entry, right=True).clamp(max=tree.group_count - 1)
    first = (ends - drops)[owners]
    nodes, alive = torch.zeros_like(entry), entry == first
    wide_owners = owners[:, None].expand(-1, tree.fan_out).reshape(-1)
    for level in reversed(range(len(tree.keys))):
        children, low_keys, low_arrivals = _children(tree, level, owners, nodes)
        low_keys = torch.where(alive[:, None], low_keys, math.inf).view(-1)
        order = lexical_order(wide_owners, low_keys, low_arrivals.view(-1))
        best = order[first * tree.fan_out + entry - first]
        alive = low_keys[best].isfinite()
        nodes = torch.where(alive, children.view(-1)[best], 0)
    owners, keys = torch.cat([owners, groups]), torch.cat([low_keys[best], keys])
    order = lexical_order(owners, keys, torch.cat([low_arrivals.view(-1)[best], arrivals]))
    owners = owners[order]
    losing = ledger.ramp(2 * count) - torch.searchsorted(owners, owners) < drops[owners]
    lost = torch.empty_like(losing).scatter_(0, order, losing) | keys.isinf()
    return torch.where(lost[:count] & alive, nodes, ledger.capacity), ~lost[count:]


def _fill(ledger: Ledger, staying: Tensor, freed: Tensor) -> Tensor:
    """Slots for the rows that stay, -1 for others: empty room first, then `freed` in order."""
    room = staying.cumsum(0) - 1 + ledger.size
    reused = freed.sort().values[(room - ledger.capacity).clamp(min=0)]
    return torch.where(staying, torch.where(room < ledger.capacity, room, reused), -1)


def _real(rows: "Rows", keys: Tensor) -> Tensor:
    return torch.ones_like(keys, dtype=torch.bool) if rows.mask is None else rows.mask


def _excess(ledger: Ledger, real: Tensor) -> Tensor:
    return (ledger.size + real.sum() - ledger.capacity).clamp(min=0)[None]


def drop_lowest(ledger: Ledger, tree: RankTree, rows: "Rows", keys: Tensor) -> Tensor:
    """Slots for newcomers with `keys`, -1 if rejected, such that the lowest rows leave."""
    real, groups = _real(rows, keys), torch.zeros_like(rows.arrivals)
    keys = keys.masked_fill(~real, math.inf)
    freed, staying = _outrank(ledger, tree, keys, rows.arrivals, groups, _excess(ledger, real))
    return _fill(ledger, staying, freed)


def drop_graduates(
    ledger: Ledger, tree: RankTree, recent: Recent, column: Tensor, rows: "Rows", keys: Tensor
) -> Tensor:
    """As `drop_lowest`, but each newcomer pushes the oldest of the `recent` rows into the contest."""
    real, held = _real(rows, keys), min(recent.count, rows.count)
    arrivals = rows.arrivals - recent.count
    homes = recent.slots[arrivals[:held] % recent.count]
    # A checkpoint from a shorter short-term memory may lack some of the newest rows.
    found = (ledger.arrivals[homes] == arrivals[:held]) & (homes < ledger.capacity)
    present = torch.cat([found & real[:held], real[held:]])
    keys = torch.cat([column[homes], keys[: rows.count - held]]).masked_fill(~present, math.inf)
    groups = torch.zeros_like(arrivals)
    freed, staying = _outrank(ledger, tree, keys, arrivals, groups, _excess(ledger, real))
    lost = present & ~staying
    freed = torch.cat([freed, torch.where(lost[:held], homes, ledger.capacity)])
    return _fill(ledger, real & ~pad(lost[held:], (0, held)), freed)


def drop_fairly(
    ledger: Ledger,
    tree: RankTree,
    counts: Tensor,
    ids: Tensor,
    groups: Tensor,
    rows: "Rows",
    keys: Tensor,
) -> Tensor:
    """As `drop_lowest` within each group, with all filled to one level.

    The rows left over go to the tasks with the lowest `ids`. A row of no group is rejected.
    """
    limit = tree.group_count
    totals = counts.index_add(0, groups, torch.ones_like(groups))[:-1]
    ordered = totals.sort().values
    sharing = limit - ledger.ramp(limit)
    level = ((ledger.capacity - ordered.cumsum(0) + ordered) // sharing).max()
    shares, order = totals.clamp(max=level), ids[:-1].argsort(stable=True)
    wanting = (totals > level)[order]
    extra = wanting & (wanting.cumsum(0) <= ledger.capacity - shares.sum())
    drops = totals - shares.index_add(0, order, extra.long())
    keys, groups = keys.masked_fill(groups == limit, math.inf), groups.clamp(max=limit - 1)
    freed, staying = _outrank(ledger, tree, keys, rows.arrivals, groups, drops)
    return _fill(ledger, staying, freed)


# Groups of rows


def advance(ledger: Ledger, recent: Recent, slots: Tensor, others: Tensor | None) -> Tensor:
    """Takes in written slots. Returns them, and those that they pushed out of the newest.

    `others` are flags by slot that are kept as the opposite of `recent.flags`.
    """
    oldest, arrivals = ledger.arrived - recent.count, ledger.arrivals[slots]
    new = (arrivals >= oldest) & (slots < ledger.capacity)
    places = torch.where(new, arrivals % recent.count, recent.count)
    changed = torch.cat([slots, torch.where(new, recent.slots[places], ledger.capacity)])
    put(recent.slots, places, slots)
    flags = ledger.arrivals[changed] >= oldest
    put(recent.flags, changed, flags)
    if others is not None:
        put(others, changed, ~flags)
    return changed


def group_tasks(
    counts: Tensor, ids: Tensor, tasks: Tensor, real: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The group of each task, and the `ids` of the groups once new tasks have taken empty ones.

    The last group means none: for a row that is not `real`, or a task that finds no empty group.
    """
    limit, used = counts.shape[0] - 1, counts[:-1] > 0
    known, groups = ((tasks[:, None] == ids[:-1]) & used).max(1)
    new = ~known if real is None else ~known & real
    order = lexical_order((~new).byte(), tasks)
    distinct = torch.cat([new[order[:1]], tasks[order[1:]] != tasks[order[:-1]]])
    number = torch.empty_like(order).scatter_(0, order, distinct.cumsum(0) - 1)
    free = used.byte().argsort(stable=True)[number.clamp(0, limit - 1)]
    groups = torch.where(new & (number < (~used).sum()), free, groups.masked_fill(~known, limit))
    groups = groups if real is None else groups.masked_fill(~real, limit)
    return groups, ids.index_put((groups,), tasks)


def regroup(
    ledger: Ledger, counts: Tensor, ids: Tensor, groups: Tensor, slots: Tensor, tasks: Tensor
) -> None:
    """Sets `groups` (by slot), `counts` and `ids` (by group) now that `slots` hold `tasks`."""
    new, new_ids = group_tasks(counts, ids, tasks, slots < ledger.capacity)
    once = (last_writers(ledger, slots) == ledger.ramp(slots.shape[0])).long()
    counts.index_add_(0, new, once).index_add_(0, groups[slots], -once)
    ids.copy_(new_ids)
    put(groups, slots, new)


# Episodes


def chain(
    latest: Tensor, streams: Tensor | int, ends: Tensor, arrivals: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's gap to the previous step of its episode, and what `latest` is after that row.

    `latest` holds the arrival of each stream's newest step, or -1 if its episode is over.
    """
    if isinstance(streams, int):
        streams = torch.full_like(arrivals, streams)
    leaves = torch.where(ends, -1, arrivals)
    ordered, order = streams.sort(stable=True)
    follows = pad(ordered[1:] == ordered[:-1], (1, 0))
    previous = torch.where(follows, leaves[order].roll(1), latest[ordered])
    previous = torch.empty_like(previous).scatter_(0, order, previous)
    return torch.where(previous < 0, 0, arrivals - previous), leaves


def mark(links: Links, slots: Tensor, gaps: Tensor, ends: Tensor, roles: Tensor | None) -> None:
    """Writes what new rows say of their place in time. Without `roles`, all are steps."""
    put(links.gap, slots, gaps)
    put(links.ended, slots, ends)
    put(links.role, slots, links.role.new_full(slots.shape, STEP) if roles is None else roles)


def _follow(neighbours: Tensor, slots: Tensor, steps: int) -> Tensor:
    path = [slots]
    for _ in range(steps):
        path.append(take(neighbours, path[-1]))
    return torch.stack(path, 1)


def link(ledger: Ledger, links: Links, slots: Tensor, fresh: bool) -> Tensor:
    """Links `fresh` rows in, or notes that older ones now end their episode.

    Returns slots, the given ones among them, that cover every change of `links.drawable`.
    """
    spare, touched = ledger.capacity, []
    if fresh:
        orphans = _follow(links.next, slots, max(links.before, 1))[:, 1:]
        put(links.previous, orphans[:, 0], orphans[:, 0])
        links.broken.index_fill_(0, orphans[:, : links.before].reshape(-1), True)
        gap = links.gap[slots]
        earlier = (slots - gap) % spare
        held = (ledger.arrivals[earlier] == ledger.arrivals[slots] - gap) & (slots < spare)
        earlier = torch.where(held, earlier, slots)
        put(links.previous, slots, earlier)
        put(links.next, slots, slots)
        joined = earlier != slots
        put(links.next, torch.where(joined, earlier, spare), torch.where(joined, slots, spare))
        links.ready.index_fill_(0, slots, False)
        touched.append(orphans)
    past = _follow(links.previous, slots, max(links.before, links.after))
    real = pad(past[:, 1:] != past[:, :-1], (1, 0), value=True)
    first = links.gap[past] == 0
    put(links.broken, slots, ~(real | first)[:, links.before])
    past, real, first = (part[:, : links.after + 1] for part in (past, real, first))
    ready = real & (ledger.ramp(links.after + 1) == links.after)
    if links.tail == EVERY_TAIL:
        ready = ready | links.ended[slots][:, None]
    elif links.tail == SHORT_EPISODES:
        ready = ready | (links.ended[slots][:, None] & first)
    links.ready.index_fill_(0, torch.where(ready, past, spare).view(-1), True)
    changed = torch.cat([*touched, past], 1).view(-1)
    usable = links.ready[changed] & ~links.broken[changed] & (links.role[changed] == STEP)
    put(links.drawable, changed, usable & (changed < spare))
    return changed


def window(links: Links, slots: Tensor, before: int, after: int) -> tuple[Tensor, Tensor]:
    """The slots `[n, before + 1 + after]` around each, the edge repeated, and which are real."""
    past, future = _follow(links.previous, slots, before), _follow(links.next, slots, after)
    real = [
        (past[:, 1:] != past[:, :-1]).flip(1),
        pad(future[:, 1:] != future[:, :-1], (1, 0), value=True),
    ]
    return torch.cat([past[:, 1:].flip(1), future], 1), torch.cat(real, 1)


def _leap(ledger: Ledger, jumps: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Where `jumps` (arrivals back, by slot) lead in a ring, and whether that row is still held."""
    gap = jumps[slots]
    held = (gap > 0) & (ledger.arrivals[slots] - gap >= ledger.arrived - ledger.size)
    return (slots - gap) % ledger.capacity, held


def lift(ledger: Ledger, links: Links, jumps: Tensor, slots: Tensor) -> None:
    """Sets `jumps[k, slot]`: the arrivals back to the step 2**k earlier, 0 if it is not held."""
    put(jumps[0], slots, links.gap[slots].clamp(max=ledger.capacity).to(jumps.dtype))
    for level in range(1, jumps.shape[0]):
        below = jumps[level - 1]
        middle, held = _leap(ledger, below, slots)
        held &= _leap(ledger, below, middle)[1]
        put(jumps[level], slots, torch.where(held, below[slots] + below[middle], 0))


def random_ancestors(ledger: Ledger, jumps: Tensor, slots: Tensor) -> Tensor:
    """For each slot, itself or an earlier held step of its episode, all equally likely."""
    depth, oldest = torch.zeros_like(slots), slots
    for level in reversed(range(jumps.shape[0])):
        earlier, held = _leap(ledger, jumps[level], oldest)
        oldest, depth = torch.where(held, earlier, oldest), depth * 2 + held
    back = (random(ledger, slots.shape[0]) * (depth + 1)).long()
    for level in range(jumps.shape[0]):
        slots = (slots - jumps[level][slots] * ((back >> level) & 1)) % ledger.capacity
    return slots
