"""Steps that wait in a stage for their windows to close. A call's steps lie from its `base`."""

import torch
from torch import Tensor

from rlblocks.kernels.streams import Stage
from rlblocks.kernels.structures import ENDS, NUMBER, POSITION, REPEATED, ROLE, STREAM, Ledger
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import chosen_first, put, take


def receive(stage: Stage, steps: Incoming, marks: Tensor, start: int) -> None:
    """Copies steps to `start` places after the base, which changes nothing that waits."""
    room = slice(stage.base + start, stage.base + start + steps.count)
    for key in stage.fields:
        stage.storage[key][room] = steps.tensor(key)
    stage.positions[room], stage.ended[room] = marks[POSITION], marks[ENDS] > 0
    for name, carried in stage.carried.items():
        if name in steps.carried:
            carried[room] = steps.carried[name]
        else:
            carried[room].fill_(torch.nan)


def closing_windows(
    ledger: Ledger, stage: Stage, marks: Tensor, new: int
) -> tuple[Tensor, Tensor | None]:
    """`[2, n]`: for each window that closes, the step that closes it and how far back its own is.

    `new` of the steps are not repeated. Off the CPU, n is fixed and a mask says which are real.
    """
    reach, count = stage.reach, marks.shape[1]
    after, stride, shortest = reach.after, reach.stride, reach.shortest
    positions = marks[NUMBER if reach.crosses else POSITION]
    ends = marks[ENDS] > (torch.inf if reach.crosses else 0)
    # A step closes a full window, unless it did so before. An episode's last closes shorter ones.
    furthest = positions.minimum(after - (marks[ROLE] == REPEATED).long())
    furthest = furthest - (furthest - positions) % stride
    counts = ((furthest - torch.where(ends, shortest, after)) // stride + 1).clamp(min=0)
    if reach.last_start:
        off_stride = (positions >= shortest) & ((positions - shortest) % stride > 0)
        waits = positions.clamp(max=shortest + reach.centre) <= marks[NUMBER]
        counts += ends & off_stride & waits
    if reach.short_episodes:
        counts = torch.where(ends & (positions < shortest), 1, counts)
    counts = counts * (marks[STREAM] < stage.stream_count)
    totals = counts.cumsum(0)
    most = new + (-(-after // stride) + reach.last_start) * min(new or count, stage.stream_count)
    order, real = chosen_first(ledger.ramp(most) < totals[-1])
    closers = torch.searchsorted(totals, order, right=True).clamp(max=count - 1)
    backs = take(furthest, closers) - (order - take(totals - counts, closers)) * stride
    backs = backs.maximum(take(positions, closers).clamp(max=shortest))
    return torch.stack([closers, backs if real is None else backs * real]), real


def waiting_window(stage: Stage, marks: Tensor, windows: Tensor) -> Tensor:
    """The places `[width, n]` of some of the `closing_windows`."""
    reach, (closers, backs), streams = stage.reach, windows, marks[STREAM]
    own = marks.index_select(1, closers)
    columns = torch.arange(reach.width, device=closers.device)[:, None]
    distances = (backs + reach.centre - columns).minimum(own[NUMBER if reach.crosses else POSITION])
    in_ring = own[STREAM] * stage.depth + (own[NUMBER] - distances.clamp_(min=0)) % stage.depth
    ordered, by_stream = streams.sort(stable=True)
    order = torch.arange(streams.shape[0], device=streams.device)
    ranks = take(torch.empty_like(order).scatter_(0, by_stream, order), closers) - distances
    in_call = ranks >= torch.searchsorted(ordered, own[STREAM])
    return torch.where(in_call, take(by_stream, ranks.clamp(min=0)) + stage.base, in_ring)


def keep_waiting(stage: Stage, marks: Tensor) -> None:
    """Copies a call's steps into their streams' rings, where the last for a place stays."""
    targets = marks[STREAM] * stage.depth + marks[NUMBER] % stage.depth
    order = torch.arange(targets.shape[0], device=targets.device)
    last = order.new_empty(stage.base).scatter_reduce_(
        0, targets, order, "amax", include_self=False
    )
    sources = take(last, targets) + stage.base
    for array in stage.arrays.values():
        put(array, targets, take(array, sources))


def spread_ids(
    ledger: Ledger, ids: Tensor | None, places: Tensor, step: int, base: int, count: int
) -> Tensor:
    """For each of `count` places from `base`, the highest of the `ids` that it has, or -1.

    Row `step` of `places` `[steps, n]` has the place of each id.
    """
    if ids is None:
        return ledger.ids.new_full((count,), -1)
    at = (places[step] - base).masked_fill_(places[step] < base, count)
    return ids.new_full((count + 1,), -1).scatter_reduce_(0, at, ids, "amax")[:count]
