"""The steps around rows. `places` `[steps, n]` are slots, and past an edge repeat the edge's."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import Links
from rlblocks.kernels.torch_kernels.links import walk
from rlblocks.storage.devices import kept, masked
from rlblocks.storage.indexing import concatenate, take, widened
from rlblocks.storage.nesting import Key


def window(links: Links | None, slots: Tensor, before: int, after: int) -> Tensor:
    """The places `[before + 1 + after, n]` around `slots`."""
    if links is None:
        return slots[None].clone()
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
    if values.is_floating_point() and values.itemsize == 1:  # which torch promotes to nothing
        values = values.float()
    terms = values * widened(kept(_powers, places.device, gamma, 0, steps, torch.float64), values)
    _fill_beyond(terms, places, 0)
    if stop is not None:
        stops = take(storage[stop], places).ne(0)
        terms.masked_fill_(widened(stops.cumsum(0) > stops, values), 0)
    return terms.sum(0).to(torch.promote_types(values.dtype, torch.float32))  # float16 may overflow


def discount(
    storage: Any, key: Key, places: Tensor, start: int, steps: int, gamma: float
) -> Tensor:
    """float32 `gamma ** k` for the k real ones of `steps` steps; 0 if one has flag `key` set."""
    places = places[start : start + steps]
    ended = take(storage[key], places).bool()
    if ended.shape[2:].numel() == 1:
        ended = ended.view(places.shape)
    powers = kept(_powers, places.device, gamma, 1, steps + 1, torch.float32)
    factors = masked(widened(powers, ended), ended, 0)
    if steps == 1:
        return factors[0]
    least = _fill_beyond(factors, places, gamma).amin(0)
    return least if gamma <= 1 else factors.amax(0) * (least > 0)


def _fill_beyond(values: Tensor, places: Tensor, number: float) -> Tensor:
    """Sets `values` `[steps, n, ...]` to `number` past the edge."""
    if is_dynamo_compiling():  # torch 2.11 compiles bad C++ for a part of a tensor, or a padding
        later = torch.arange(places.shape[0], device=places.device)[:, None] > 0
        return values.masked_fill_(widened((places == places.roll(1, 0)) & later, values), number)
    values[1:].masked_fill_(widened(_beyond(places), values), number)
    return values


def _powers(device: torch.device, gamma: float, start: int, stop: int, dtype: Any) -> Tensor:
    exponents = torch.arange(start, stop, device=device)
    return (gamma ** exponents.double()).to(dtype)


def stacks(
    storage: Any,
    key: Key,
    links: Links | None,
    places: Tensor,
    start: int,
    end: int,
    depth: int,
    next_key: Key | None,
) -> tuple[Tensor, Tensor | None]:
    """`[n, depth, ...]`: field `key` of the steps up to `start`; and with `next_key`, a second.

    That ends with `next_key` of the last real step up to `end`, after `key` of the steps up to it.
    With `links`, a step's value of `key` lies in the slot before it.
    """
    first = start + 1 - depth
    earlier = places[first : end + 1]
    earlier = earlier if links is None else take(links.previous, earlier)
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
