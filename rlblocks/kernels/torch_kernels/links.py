"""The links between steps, and which rows they make drawable."""

import torch
from torch import Tensor

from rlblocks.kernels.structures import (
    ENDS,
    FILLER,
    FOLLOWS,
    MOST_STREAMS,
    NUMBER,
    POSITION,
    REMOVED,
    ROLE,
    STEP,
    STREAM,
    Ledger,
    Links,
)
from rlblocks.kernels.torch_kernels.placing import last_writers
from rlblocks.kernels.torch_kernels.sets import set_members
from rlblocks.storage.indexing import put, take

_WALKED_AT_ONCE = 2**19


def link(
    ledger: Ledger, links: Links, slots: Tensor, marks: Tensor, cut: Tensor | None, report: bool
) -> Tensor | None:
    """Unlinks the rows that `slots` held, and links in the new ones, which have their ids by now.

    Reviews them and the slots that were `cut`, and returns as `review` does if asked to `report`.
    Doing so twice does no harm.
    """
    spare, follows = ledger.spare, marks[FOLLOWS]
    earlier, later = take(links.previous, slots), take(links.next, slots)
    put(links.previous, later, later)
    put(links.next, earlier, earlier)
    previous = follows.remainder(spare)
    ids = take(ledger.ids, previous)
    held = (
        ids & ~REMOVED if links.shares_frames else ids
    ) == follows  # a removed step's frame stays
    previous = torch.where(held, previous, spare)
    if slots.shape[0] > 1:
        previous = torch.where(follows < -1, take(slots, (-2 - follows).clamp(min=0)), previous)
    joined = torch.maximum(previous, slots) < spare
    put(links.previous, slots, torch.where(joined, previous, slots))
    put(links.next, slots, slots)
    put(links.next, torch.where(joined, previous, spare), torch.where(joined, slots, spare))
    put(links.positions, slots, marks[POSITION])
    put(
        links.episodes,
        slots,
        marks[STREAM].add(marks[NUMBER] - marks[POSITION], alpha=MOST_STREAMS),
    )
    put(links.ended, slots, marks[ENDS] > 0)
    put(links.roles, slots, torch.where(slots < spare, marks[ROLE], FILLER).to(torch.int8))
    return review(
        ledger, links, torch.cat([slots, earlier, later, *([] if cut is None else [cut])])
    )


def held_ids(links: Links, slots: Tensor, ids: Tensor) -> Tensor:
    """`ids`, with -1 where the slot holds no step."""
    return torch.where(take(links.steps, slots), ids, -1)


def walk(neighbours: Tensor, slots: Tensor, hops: int) -> list[Tensor]:
    """The slots after 1, 2, ... `hops` hops."""
    path = [slots]
    for _ in range(hops):
        path.append(take(neighbours, path[-1]))
    return path[1:]


def review(ledger: Ledger, links: Links, slots: Tensor) -> Tensor:
    """Works out again which rows are drawable, in every window that holds one of `slots`.

    Returns slots that include the given ones, and all that changed.
    """
    width = links.width
    parts = slots.split(max(1, _WALKED_AT_ONCE // width))
    if slots.shape[0] * width <= ledger.capacity:
        touched = [_review(ledger, links, part) for part in parts]
        return touched[0] if len(touched) == 1 else torch.cat(touched)
    for part in parts:
        _review(ledger, links, part)
    return torch.arange(ledger.capacity, device=slots.device)


def _review(ledger: Ledger, links: Links, slots: Tensor) -> Tensor:
    reach = links.reach
    before, after, span = links.before, reach.after, links.before + reach.after
    past, future = walk(links.previous, slots, span), walk(links.next, slots, span)
    chain = torch.stack([*past[::-1], slots, *future])
    moves = chain[1:] != chain[:-1]
    behind, ahead = moves[:span].sum(0), moves[span:].sum(0)
    rows = chain[before : 2 * span + 1 - after].reshape(-1, slots.shape[0])
    offsets = (ledger.ramp(span + 1) - after)[:, None].clamp(-behind, ahead)
    positions, ahead = take(links.positions, rows), ahead - offsets
    if reach.crosses:
        ends = take(links.ended, chain).flip(0).cumsum(0).flip(0)
        closed = ends.gather(0, (offsets + span + reach.shortest).clamp(max=2 * span)) > 0
    else:
        closed = take(links.ended, chain[-1])
    on_stride = None if reach.crosses or reach.stride == 1 else positions % reach.stride == 0
    if reach.last_start and on_stride is not None:
        on_stride |= closed & (ahead == reach.shortest)
    if reach.shortest:
        long_enough = ahead >= reach.shortest
        closed = closed & (long_enough | (positions == 0) if reach.short_episodes else long_enough)
    drawable = (take(links.roles, rows) == STEP) & (closed | (ahead >= after))
    if before:
        drawable &= behind + offsets >= positions.clamp(max=reach.before) + links.shares_frames
    if on_stride is not None:
        drawable &= on_stride
    set_members(links.drawable, rows.view(-1), drawable.view(-1))
    steps = take(links.roles, slots) != FILLER
    if links.shares_frames:
        steps &= past[0] != slots
    if slots.is_cpu:
        once = last_writers(ledger, slots) == ledger.ramp(slots.shape[0])
        links.step_count.add_((steps & once).sum() - (take(links.steps, slots) & once).sum())
    put(links.steps, slots, steps)
    return rows.view(-1)
