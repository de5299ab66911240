"""The steps around rows. `places` `[steps, n]` are slots, and past an edge repeat the edge's."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.structures import ANY, FINAL, Ledger, Links
from rlblocks.kernels.torch_kernels.links import walk
from rlblocks.storage.indexing import concatenate, put, take, widened
from rlblocks.storage.nesting import Key


def window(links: Links, slots: Tensor, before: int, after: int) -> Tensor:
    """The places `[before + 1 + after, n]` around `slots`."""
    past, future = walk(links.previous, slots, before), walk(links.next, slots, after)
    places = torch.stack([*past[::-1], slots, *future])
    if links.shares_frames and before:  # the earliest slot may hold only an observation
        return torch.where(take(links.steps, places), places, take(links.next, places))
    return places


def by_row(places: Tensor, start: int, stop: int) -> Tensor:
    """The steps from `start` to before `stop`, as `[n, steps]`."""
    return places[start:stop].T.contiguous()


def _beyond(places: Tensor) -> Tensor:
    """bool `[steps - 1, n]`: which steps after the first lie past the edge."""
    return places[1:] == places[:-1]


def discounted_sum(
    storage: Any, key: Key, places: Tensor, start: int, steps: int, gamma: float, stop: Key | None
) -> Tensor:
    """The sum of `gamma ** i` times field `key` at the real ones of `steps` steps from `start`.

    With `stop`, each agent's sum ends at the first step with its flag set.
    """
    places = places[start : start + steps]
    values = take(storage[key], places)
    order = torch.arange(steps, dtype=torch.float64, device=places.device)
    terms = values * widened(gamma**order, values)
    # Whole tensors are masked, as torch 2.11 compiles bad C++ for a part of `terms`, or a padding.
    terms.masked_fill_(widened((places == places.roll(1, 0)) & (order[:, None] > 0), values), 0)
    if stop is not None:
        stops = take(storage[stop], places).ne(0)
        terms.masked_fill_(widened(stops.cumsum(0) > stops, values), 0)
    return terms.sum(0).to(torch.promote_types(values.dtype, torch.float32))  # float16 may overflow


def discount(
    storage: Any, key: Key, places: Tensor, start: int, steps: int, gamma: float, crosses: bool
) -> Tensor:
    """float32 `gamma ** k` for the k real ones of `steps` steps; 0 if one has flag `key` set.

    `crosses` says that the places run on past the ends of episodes.
    """
    places = places[start : start + steps]
    going_on = take(storage[key], places).eq(0)
    going_on = going_on[0] if steps == 1 else going_on.all(0)
    if going_on.shape[1:].numel() == 1:
        going_on = going_on.view(-1)
    if steps == 1:
        return going_on.float().mul_(gamma)
    factors = gamma ** (steps - _beyond(places).sum(0, dtype=torch.float64))
    return widened(factors.float(), going_on) * going_on


def stacks(
    storage: Any,
    key: Key,
    previous: Tensor | None,
    places: Tensor,
    start: int,
    end: int,
    depth: int,
    next_key: Key | None,
) -> tuple[Tensor, Tensor | None]:
    """`[n, depth, ...]`: field `key` of the steps up to `start`; and with `next_key`, a second.

    That ends with `next_key` of the last real step up to `end`, after `key` of the steps up to it.
    With `previous`, a step's value of `key` lies in the slot before it.
    """
    first = start + 1 - depth
    earlier = places[first : end + 1]
    earlier = earlier if previous is None else take(previous, earlier)
    own = take(storage[key], earlier[:depth].T)
    if next_key is None:
        return own, None
    if end == start:
        slots = earlier[1:]
    else:
        rows = torch.arange(end + 2 - depth - first, end + 1 - first, device=places.device)
        slots = earlier.gather(0, rows[:, None] - _beyond(places[start : end + 1]).sum(0))
    if next_key == key:
        return own, take(storage[key], torch.cat([slots.T, places[end, :, None]], 1))
    parts = [take(storage[key], slots.T), take(storage[next_key], places[end, :, None])]
    return own, concatenate(parts, 1)


def rank_runs(following: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """For every slot: the last of its run of links, and the `counted` slots from itself to
    there."""
    slots = torch.arange(following.shape[0], device=following.device)
    last, ahead = following, (counted & (following != slots)).long()
    for _ in range(following.shape[0].bit_length()):  # each round doubles the reach
        further = take(last, last)
        if last.is_cpu and not torch.compiler.is_dynamo_compiling() and torch.equal(further, last):
            break
        last, ahead = further, ahead + take(ahead, last)
    return last, ahead + take(counted, last)


def pick_steps(
    ledger: Ledger, links: Links, among: Tensor, slots: Tensor, which: int, fractions: Tensor
) -> Tensor:
    """For each slot, one that is linked with it and flagged in `among`, chosen by a fraction.

    `which` is `FUTURE` for itself or a later one, `FINAL` for the last, and `ANY` for any. This
    back end takes a pass over the table; numba walks along the episodes.
    """
    last, ahead = rank_runs(links.next, among)
    spare = ledger.capacity
    totals = torch.zeros_like(ahead).scatter_reduce_(0, last, ahead, "amax")
    starts = take(totals.cumsum(0) - totals, last)
    newest_first = torch.full_like(ahead, spare)
    every = torch.arange(spare + 1, device=slots.device)
    put(
        newest_first,
        torch.where(among, starts + ahead - 1, spare),
        every.masked_fill(~among, spare),
    )
    choices = take(totals, take(last, slots)) if which == ANY else take(ahead, slots)
    back = 0 if which == FINAL else choices - 1 - (fractions * choices).long()
    picked = take(newest_first, (take(starts, slots) + back).clamp(0, spare))
    return torch.where(choices > 0, picked, slots)
