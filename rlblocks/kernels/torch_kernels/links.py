"""The links between steps, and which rows they make drawable.

A row's `follows` names the row before it in its stream: an id, -1 for none, or `-2 - i` for row
`i` of the same call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.kernels.structures import FILLER, REMOVED, STEP, Ledger, Links, Marks
from rlblocks.kernels.torch_kernels.placing import last_writers, remember
from rlblocks.kernels.torch_kernels.sets import set_members
from rlblocks.kernels.torch_kernels.waiting import spread_ids
from rlblocks.storage.arrays import Storage
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import chosen_first, pick, put, take
from rlblocks.storage.nesting import Key

_WALKED_AT_ONCE = 2**19


def number_steps(
    ledger: Ledger,
    newest: Tensor,
    lengths: Tensor,
    streams: Tensor | int,
    ends: Tensor,
    starts: Tensor | None,
    count: int,
) -> tuple[Tensor, Tensor]:
    """What each row follows, and its position in its episode.

    `newest` and `lengths` hold each stream's last id, and the rows of its open episode. An episode
    begins after a row that `ends` one, and at a row that `starts` one. The results, each
    `[count]`, last only until the next such call.
    """
    order = ledger.ramp(count)
    if isinstance(streams, int):
        if count == 1 and starts is None:
            return newest[streams, None].clone(), lengths[streams, None].clone()
        follows = torch.cat([newest[streams, None], -2 - order[:-1]])
        begins = pad(ends[:-1], (1, 0)) if starts is None else pad(ends[:-1], (1, 0)) | starts
        return follows, order - torch.where(begins, order, -lengths[streams]).cummax(0).values
    ordered, by_stream = streams.sort(stable=True)
    same = pad(ordered[1:] == ordered[:-1], (1, 0))
    follows = torch.where(same, -2 - by_stream.roll(1), take(newest, ordered))
    begins = take(ends, by_stream).roll(1) & same
    if starts is not None:
        begins |= take(starts, by_stream)
    firsts = order.masked_fill(same & ~begins, 0).cummax(0).values
    positions = order - firsts + take(take(lengths, ordered).masked_fill_(begins, 0), firsts)
    return tuple(torch.empty_like(order).scatter_(0, by_stream, x) for x in (follows, positions))  # type: ignore[return-value]


def remember_steps(
    newest: Tensor | None,
    lengths: Tensor,
    streams: Tensor | int,
    ids: Tensor,
    positions: Tensor,
    ends: Tensor,
    mask: Tensor | None,
) -> None:
    """Sets each stream's `lengths`, and any `newest`, from its last row."""
    remember(lengths, streams, (positions + 1).masked_fill_(ends, 0), mask)
    if newest is not None:
        remember(newest, streams, ids, mask)


def _held_slots(ledger: Ledger, follows: Tensor, or_removed: bool) -> tuple[Tensor, Tensor]:
    slots = follows.remainder(ledger.spare)
    ids = take(ledger.ids, slots)
    return slots, (ids & ~REMOVED if or_removed else ids) == follows


def compare_frames(
    ledger: Ledger,
    storage: Storage,
    rows: Incoming,
    key: Key,
    next_key: Key,
    follows: Tensor,
    positions: Tensor,
) -> bool:
    """Sets `positions` to -1 where a row's frame is not the previous row's next frame.

    Returns false only if it is known that no position is below 1.
    """
    count = rows.count
    frames = rows.tensor(key).reshape(count, -1)
    slots, known = _held_slots(ledger, follows, True)
    previous = take(storage[next_key], slots).reshape(count, -1)
    if count > 1:
        new = take(rows.tensor(next_key).reshape(count, -1), (-2 - follows).clamp(min=0))
        in_call = follows < -1
        previous, known = pick(in_call, new, previous), known | in_call
    differs = (_bytes(frames) != _bytes(previous)).any(1)
    positions.masked_fill_(differs & known & (positions > 0), -1)
    return not positions.is_cpu or bool(positions.numpy().min() < 1)


def _bytes(frames: Tensor) -> Tensor:
    """`[n, bytes]`, in which NaN equals itself."""
    dense = frames if frames.stride(1) == 1 else frames.new_empty(frames.shape).copy_(frames)
    return dense.view(torch.uint8)


def insert_fillers(
    positions: Tensor, ends: Tensor, streams: Tensor | int, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | int, Tensor | None]:
    """Puts a filler before each row whose position is below 1.

    For each entry: its row, whether it is that row's filler, and its `ends`, `streams` and `mask`.
    """
    starts = positions < 1
    wanted = (starts, torch.ones_like(starts)) if mask is None else (starts & mask, mask)
    order, mask = chosen_first(torch.stack(wanted, 1).view(-1))
    sources, fillers = order >> 1, (order & 1) == 0
    streams = streams if isinstance(streams, int) else take(streams, sources)
    return sources, fillers, take(ends, sources) & ~fillers, streams, mask


def step_ids(
    ledger: Ledger, links: Links, sources: Tensor | None, count: int, ids: Tensor
) -> Tensor:
    """The ids of `count` steps, given those of their entries from any `insert_fillers`.

    A filler has none, nor a step whose frame has left with the slot before it.
    """
    ids = torch.where(take(links.steps, ids.remainder(ledger.spare)), ids, ledger.shared.none)
    return ids if sources is None else spread_ids(ids, sources[None], 0, 0, count)


def link(
    ledger: Ledger,
    links: Links,
    slots: Tensor,
    count: int,
    marks: Marks,
    streams: Any,
    mask: Tensor | None,
    report: bool,
) -> Tensor | None:
    """Unlinks the rows that `slots` held, and links in the new ones, which have their ids by now.

    Returns as `review` does, if asked to `report`, for use before the next write. Doing so twice
    does no harm.
    """
    spare, (follows, positions, ends, roles, lengths) = ledger.spare, marks
    if lengths is not None:
        remember_steps(None, lengths, streams, slots, positions, ends, mask)
    earlier, later = take(links.previous, slots), take(links.next, slots)
    put(links.previous, later, later)
    put(links.next, earlier, earlier)
    previous, held = _held_slots(ledger, follows, links.shares_frames)
    previous = torch.where(held, previous, spare)
    if count > 1:
        previous = torch.where(follows < -1, take(slots, (-2 - follows).clamp(min=0)), previous)
    joined = torch.maximum(previous, slots) < spare
    if not links.reach.crosses:
        joined &= positions > 0
    put(links.previous, slots, torch.where(joined, previous, slots))
    put(links.next, slots, slots)
    put(links.next, torch.where(joined, previous, spare), torch.where(joined, slots, spare))
    put(links.positions, slots, positions)
    put(links.ended, slots, ends)
    put(links.roles, slots, links.roles.new_full(slots.shape, STEP) if roles is None else roles)
    links.roles[-1:].fill_(FILLER)
    return review(ledger, links, torch.cat([slots, earlier, later]))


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
    reach, first = links.reach, int(links.shares_frames)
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
    if reach.shortest:
        long_enough = ahead >= reach.shortest
        closed = closed & (
            long_enough | (positions == first) if reach.short_episodes else long_enough
        )
    drawable = (take(links.roles, rows) == STEP) & (closed | (ahead >= after))
    if before:
        drawable &= behind + offsets >= positions.clamp(max=before)
    if reach.stride > 1:
        drawable &= (positions - first) % reach.stride == 0
    set_members(links.drawable, rows.view(-1), drawable.view(-1))
    steps = take(links.roles, slots) != FILLER
    if links.shares_frames:
        steps &= past[0] != slots
    if slots.is_cpu:
        once = last_writers(ledger, slots) == ledger.ramp(slots.shape[0])
        links.step_count.add_((steps & once).sum() - (take(links.steps, slots) & once).sum())
    put(links.steps, slots, steps)
    return rows.view(-1)
