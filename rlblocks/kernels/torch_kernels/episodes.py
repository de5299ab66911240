"""Finding the other steps of a row's episode, and relabelling rows with them."""

import math

import torch
from torch import Tensor

from rlblocks.kernels.structures import ANY, FINAL, EpisodeOrder, Ledger, Links
from rlblocks.kernels.torch_kernels.randomness import random, random_pairs
from rlblocks.storage.indexing import lexical_order, pick, take
from rlblocks.storage.nesting import Key, label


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


def file_steps(order: EpisodeOrder, slots: Tensor) -> None:
    """Takes in that `slots` have changed."""
    order.stale.fill_(1)


def _sorted(links: Links, among: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slots by episode and position, with those not `among` last; their episodes; and where in
    that order each slot is."""
    episodes = links.episodes.masked_fill(~among, 2**63 - 1)
    slots = lexical_order(episodes, links.positions)
    every = torch.arange(slots.shape[0], device=slots.device)
    return slots, take(episodes, slots), torch.empty_like(slots).scatter_(0, slots, every)


def _span(labels: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The first place with the same of the sorted `labels` as each of `places`, and the last."""
    own = take(labels, places)
    return torch.searchsorted(labels, own), torch.searchsorted(labels, own, right=True) - 1


def pick_steps(
    ledger: Ledger,
    links: Links,
    order: EpisodeOrder | None,
    window: Tensor,
    centre: int,
    which: int,
    discount: float,
    offsets: Tensor | None,
) -> Tensor:
    """For each slot in row `centre` of a `window`, one in the unbroken run of steps around it.

    That is the one at any `offsets`, or the nearest. Else `which` is `FINAL` for the last, `ANY`
    for any, or `FUTURE` for the one k steps later, with a chance proportional to `discount ** k`.
    """
    slots, (ordered, episodes, places) = window[centre], _sorted(links, links.steps)
    positions, own = take(links.positions, ordered), take(places, slots)
    starts = (episodes != episodes.roll(1)) | (positions != positions.roll(1) + 1)
    first, last = _span(starts.cumsum(0), own)
    if offsets is not None:
        picked = own + offsets.clamp(first - own, last - own)
    elif which == FINAL:
        picked = last
    else:
        first = first if which == ANY else own
        fractions, choices = random(ledger, slots.shape[0]), (last - first + 1).double()
        if discount < 1:  # the inverse of a geometric distribution that is cut off at the last
            rate = math.log(max(discount, 1e-300))
            ahead = (fractions * (choices * rate).expm1()).log1p() / rate
        else:
            ahead = fractions * choices
        picked = (first + ahead.long()).minimum(last)
    return torch.where(take(links.steps, slots), take(ordered, picked), slots)


def episode_slots(ledger: Ledger, links: Links, order: EpisodeOrder | None, count: int) -> Tensor:
    """Drawable slots: of any episode that has one, and then any of its own."""
    drawable, (first, second) = links.drawable.flags, random_pairs(ledger, count)
    ordered, episodes, places = _sorted(links, drawable)
    heads = (take(episodes != episodes.roll(1), places) & drawable).cumsum(0)
    drawn = torch.searchsorted(heads, (first * heads[-1]).long() + heads[-1].clamp(max=1))
    start, last = _span(episodes, take(places, drawn))
    slots = take(ordered, start + (second * (last - start + 1)).long())
    return torch.where(heads[-1] > 0, slots, 0)


def replace_rows(
    old: dict[Key, Tensor], new: dict[Key, Tensor], numbers: Tensor, share: float
) -> dict[Key, Tensor]:
    """`old`, each `[n, steps, ...]`, with `new` in the rows whose number is below `share`.

    `new` has one value for each row, or for each of their steps. `old` may be overwritten.
    """
    chosen, replaced = numbers < share, {}
    for key, values in old.items():
        (count, steps, *shape), got = values.shape, list(new[key].shape)
        fits = got[1:] == shape or (len(got) == 1 and math.prod(shape) == 1)
        if got[:1] not in ([count], [count * steps]) or not fits:
            wanted = [count * steps, *shape]
            raise ValueError(f"new values of {label(key)} must have shape {wanted}, got {got}")
        given = new[key].detach().to(values).reshape(count, 1 if got[0] == count else steps, *shape)
        replaced[key] = pick(chosen, given.expand_as(values), values)
    return replaced
