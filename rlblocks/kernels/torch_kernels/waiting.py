"""Steps that wait for their windows to close.

Stream s keeps its last `depth` steps in a ring at `s * depth`, and a call's rows lie from `base`.
"""

import torch
from torch import Tensor

from rlblocks.kernels.structures import Ledger, Reach
from rlblocks.storage.arrays import Storage
from rlblocks.storage.indexing import chosen_first, put, take


def closing_windows(
    ledger: Ledger,
    reach: Reach,
    positions: Tensor,
    ends: Tensor,
    mask: Tensor | None,
    stream_count: int,
    cut: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each window that closes: the row that closes it, and how far before that its own step is.

    For a `cut`, the rows are steps that came earlier, and have closed their full windows then.
    Off the CPU the results have a fixed length, and a third says which are real.
    """
    after, stride, count = reach.after, reach.stride, positions.shape[0]
    # A row closes a full window, and at an episode's end the shorter ones after that.
    furthest = positions.clamp(max=after - cut)
    furthest = furthest - (furthest - positions) % stride
    nearest = torch.where(ends, reach.shortest, after)
    counts = ((furthest - nearest) // stride + 1).clamp(min=0)
    if reach.short_episodes:
        counts = torch.where(ends & (positions < reach.shortest), 1, counts)
    counts = counts * (positions >= 0 if mask is None else (positions >= 0) & mask)
    totals = counts.cumsum(0)
    most = count + -(-after // stride) * min(count, stream_count)
    order, real = chosen_first(ledger.ramp(most) < totals[-1])
    closers = torch.searchsorted(totals, order, right=True).clamp(max=count - 1)
    backs = take(furthest, closers) - (order - take(totals - counts, closers)) * stride
    return closers, backs if real is None else backs * real, real


def waiting_window(
    ledger: Ledger,
    reach: Reach,
    streams: Tensor,
    follows: Tensor,
    positions: Tensor,
    closers: Tensor,
    backs: Tensor,
    base: int,
    depth: int,
) -> Tensor:
    """The places `[reach.width, n]` of windows from `closing_windows`."""
    columns = torch.arange(reach.width, device=closers.device)[:, None]
    position = take(positions, closers).clamp(min=0)
    distances = (backs + (reach.burn_in + reach.before) - columns).clamp_(min=0).minimum(position)
    in_ring = take(streams, closers) * depth + (position - distances) % depth
    ordered, by_stream = streams.sort(stable=True)
    order = torch.arange(streams.shape[0], device=streams.device)
    ranks = take(torch.empty_like(order).scatter_(0, by_stream, order), closers) - distances
    in_call = ranks >= torch.searchsorted(ordered, take(streams, closers))
    return torch.where(in_call, take(by_stream, ranks.clamp(min=0)) + base, in_ring)


def keep_waiting(
    storage: Storage, streams: Tensor, positions: Tensor, base: int, depth: int
) -> None:
    """Copies a call's rows into their streams' rings, where the last for a place stays."""
    targets = streams * depth + positions % depth
    order = torch.arange(targets.shape[0], device=targets.device)
    last = order.new_empty(base).scatter_reduce_(0, targets, order, "amax", include_self=False)
    sources = take(last, targets) + base
    for key in storage.keys:
        put(storage[key], targets, take(storage[key], sources))


def spread_ids(ids: Tensor, places: Tensor, step: int, base: int, count: int) -> Tensor:
    """For each of `count` places from `base`, the highest of the `ids` that it has, or -1.

    Row `step` of `places` `[steps, n]` has the place of each id.
    """
    at = (places[step] - base).masked_fill_(places[step] < base, count)
    return ids.new_full((count + 1,), -1).scatter_reduce_(0, at, ids, "amax")[:count]
