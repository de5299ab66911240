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
from rlblocks.storage.devices import constant, masked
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
    in_call = spare
    if slots.shape[0] > 1:
        in_call = take(torch.cat([spare[None], slots]), (-1 - follows).clamp_(min=0))
    previous = torch.where(held, previous, in_call)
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
    put(links.roles, slots, masked(marks[ROLE], slots == spare, FILLER).to(torch.int8))
    return review(
        ledger, links, torch.cat([slots, earlier, later, *([] if cut is None else [cut])])
    )


def held_ids(links: Links, slots: Tensor, ids: Tensor) -> Tensor:
    """`ids`, with -1 where the slot holds no step."""
    return torch.where(take(links.steps, slots), ids, constant(-1, ids))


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
    reach, never = links.reach, ledger.shared.flags[0]
    before, after, span = links.before, reach.after, links.before + reach.after
    past, future = walk(links.previous, slots, span), walk(links.next, slots, span)
    chain = torch.stack([*past[::-1], slots, *future])
    stays = chain[1:] == chain[:-1]  # at an edge

    def by_row(values: Tensor, offset: int) -> Tensor:
        """For each row whose window holds the slot, the entry that lies `offset` after its own."""
        return values[before + offset : before + offset + span + 1]

    unreal = torch.cat([stays[before:span], never.expand_as(slots[None]), stays[span:][:before]])
    rows = torch.where(unreal, ledger.spare, by_row(chain, 0))
    roles = take(links.roles, rows)
    drawable, positions = roles == STEP, None
    if before or reach.stride > 1 or reach.short_episodes:
        positions = take(links.positions, rows)
    if reach.crosses:
        closed = by_row(take(links.ended, chain).flip(0).cumsum(0).flip(0), reach.shortest) > 0
    else:
        closed = take(links.ended, chain[-1])
    if after:
        drawable &= closed >= by_row(stays, after - 1)  # a short window must have closed
    if reach.shortest:
        long_enough = ~by_row(stays, reach.shortest - 1)
        drawable &= long_enough | (positions == 0) if reach.short_episodes else long_enough
    if positions is not None and reach.stride > 1 and not reach.crosses:
        on_stride = positions % reach.stride == 0
        if reach.last_start:
            on_stride |= closed & (by_row(chain, reach.shortest) == chain[-1])
        drawable &= on_stride
    if positions is not None and before:
        behind = by_row((~stays).cumsum(0), -1)
        drawable &= behind >= positions.clamp(max=reach.before) + links.shares_frames
    set_members(links.drawable, rows.view(-1), drawable.view(-1))
    steps = roles[after] != FILLER
    if links.shares_frames:
        steps &= ~stays[span - 1]
    if slots.is_cpu:
        once = last_writers(ledger, slots) == ledger.ramp(slots.shape[0])
        links.step_count.add_((steps & once).sum() - (take(links.steps, slots) & once).sum())
    put(links.steps, slots, steps)
    return rows.view(-1)
