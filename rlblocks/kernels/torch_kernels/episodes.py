"""The links between steps, and the windows around them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.kernels.indexing import put, take
from rlblocks.kernels.structures import EVERY_TAIL, SHORT_EPISODES, STEP, Ledger, Links
from rlblocks.kernels.torch_kernels.randomness import random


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
    places = torch.cat([past[:, 1:].flip(1), future], 1)
    moves = places[:, 1:] != places[:, :-1]
    centre = moves.new_ones(slots.shape[0], 1)  # not `pad`, which inductor miscompiles for bools
    return places, torch.cat([moves[:, :before], centre, moves[:, before:]], 1)


def discount(rewards: Tensor, real: Tensor, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """For `rewards` `[n, steps, ...]` whose first k are `real`: their discounted sum, the last
    real step (0 if there is none), and `gamma ** k` as float32."""
    powers = gamma ** torch.arange(real.shape[1] + 1, dtype=torch.float64, device=real.device)
    axes, covered = (1,) * (rewards.ndim - 2), real.sum(1)
    terms = torch.where(real.view(*real.shape, *axes), rewards * powers[:-1].view(-1, *axes), 0)
    dtype = torch.promote_types(rewards.dtype, torch.float32)  # a sum may overflow float16
    return terms.sum(1).to(dtype), (covered - 1).clamp(min=0), take(powers, covered).float()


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
