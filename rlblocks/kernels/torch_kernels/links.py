"""The links between steps, and which rows they make drawable."""

from functools import reduce
from operator import and_

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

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
from rlblocks.storage.indexing import put, put_rows, take

_WALKED_AT_ONCE = 2**19


def link(
    ledger: Ledger, links: Links, slots: Tensor, marks: Tensor, cut: Tensor | None, report: bool
) -> Tensor | None:
    """Unlinks the rows that `slots` held, and links in the new ones, which have their ids by now.

    Reviews them and the slots that were `cut`, and returns as `review` does if asked to `report`.
    Doing so twice does no harm.
    """
    spare, follows = ledger.spare, marks[FOLLOWS]
    neighbours = links.numbers[:2].index_select(1, slots).flip(0)
    put_rows(links.numbers, 0, neighbours, neighbours)
    previous = follows.remainder(spare)
    ids = take(ledger.ids, previous)
    ids = ids & ~REMOVED if links.shares_frames else ids  # a removed step's frame stays
    in_call = spare
    if slots.shape[0] > 1:
        in_call = take(_after_the_spare(ledger, slots), (-1 - follows).clamp_(min=0))
    previous, roles = torch.where(ids == follows, previous, in_call), marks[ROLE]
    if ledger.all_admitted:
        joined = previous < spare
    else:
        joined, roles = previous.maximum(slots) < spare, masked(roles, slots == spare, FILLER)
    episodes = marks[STREAM].add(marks[NUMBER] - marks[POSITION], alpha=MOST_STREAMS)
    numbers = [torch.where(joined, previous, slots), slots, marks[POSITION], episodes]
    put_rows(links.numbers, 0, slots, torch.stack(numbers))
    put_rows(links.numbers, 1, previous, slots.where(joined, previous)[None])
    put(links.ended, slots, marks[ENDS] > 0)
    put(links.roles, slots, roles.to(torch.int8))
    return review(
        ledger, links, torch.cat([slots, neighbours.view(-1), *([] if cut is None else [cut])])
    )


def _after_the_spare(ledger: Ledger, slots: Tensor) -> Tensor:
    if is_dynamo_compiling():  # which fuses a padding, and not a concatenation
        return torch.constant_pad_nd(slots, (1, 0), ledger.capacity)
    return torch.cat([ledger.spare[None], slots])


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
    reach = links.reach
    before, after, span = links.before, reach.after, links.before + reach.after
    both_ways = [slots.expand(2, -1)]
    for _ in range(span):
        both_ways.append(links.numbers[:2].gather(1, both_ways[-1]))
    chain = torch.stack([hop[0] for hop in both_ways[::-1]] + [hop[1] for hop in both_ways[1:]])
    stays = chain[1:] == chain[:-1]  # at an edge

    def by_row(values: Tensor, offset: int) -> Tensor:
        """For each row whose window holds the slot, the entry that lies `offset` after its own."""
        return values[before + offset : before + offset + span + 1]

    rows = by_row(chain, 0)
    if before or is_dynamo_compiling():
        never = ledger.shared.flags[0].expand_as(slots[None])
        unreal = torch.cat([stays[before:span], never, stays[span:][:before]])
        rows = torch.where(unreal, ledger.spare, rows)
    else:  # in place, as no row that is real looks back
        rows[:after].masked_fill_(stays[:after], ledger.capacity)
    roles = take(links.roles, rows)
    needs, positions = [], None
    if before or reach.stride > 1 or reach.short_episodes:
        positions = take(links.positions, rows)
    if reach.crosses:
        closed = by_row(take(links.ended, chain).flip(0).cumsum(0).flip(0), reach.shortest) > 0
    else:
        closed = take(links.ended, chain[-1])
    if after:
        needs.append(closed >= by_row(stays, after - 1))  # a short window must have closed
    if reach.shortest:
        long_enough = ~by_row(stays, reach.shortest - 1)
        needs.append(long_enough | (positions == 0) if reach.short_episodes else long_enough)
    if positions is not None and reach.stride > 1 and not reach.crosses:
        on_stride = positions % reach.stride == 0
        if reach.last_start:
            on_stride |= closed & (by_row(chain, reach.shortest) == chain[-1])
        needs.append(on_stride)
    if positions is not None and before:
        behind = by_row((~stays).cumsum(0), -1)
        needs.append(behind >= positions.clamp(max=reach.before) + links.shares_frames)
    drawable = roles < reduce(and_, needs) if needs else roles == STEP  # which alone is 0
    rows, steps = rows.view(-1), roles != FILLER
    set_members(links.drawable, rows, drawable.view(-1))
    steps = (steps > by_row(stays, -1) if links.shares_frames else steps).view(-1)
    if slots.is_cpu:
        once = last_writers(ledger, rows) == ledger.ramp(rows.shape[0])
        links.step_count.add_((steps & once).sum() - (take(links.steps, rows) & once).sum())
    put(links.steps, rows, steps)
    return rows
