"""Links between steps, windows around them, and steps that wait."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from rlblocks.kernels import torch_kernels
from rlblocks.kernels.numba_kernels.compressed import codec_address, decoded, span_of
from rlblocks.kernels.numba_kernels.outputs import FLOAT, INT, address, at, empty, recycled, reused
from rlblocks.kernels.numba_loops import links as link_loops
from rlblocks.kernels.numba_loops import waiting as waiting_loops
from rlblocks.kernels.numba_loops import windows as window_loops
from rlblocks.kernels.numba_loops.pointers import Entries
from rlblocks.kernels.structures import Ledger, Links, Marks, Reach
from rlblocks.storage.arrays import Storage
from rlblocks.storage.nesting import Key

_links, _waiting, _windows = map(Entries, (link_loops, waiting_loops, window_loops))
_ONE_BYTE = (torch.bool, torch.uint8, torch.int8)


def number_steps(
    ledger: Ledger,
    newest: Tensor,
    lengths: Tensor,
    streams: Any,
    ends: Tensor,
    starts: Tensor | None,
    briefly: bool = False,
) -> tuple[Tensor, Tensor]:
    count = ends.numel()
    follows, positions = (
        reused(ledger, "number", count) if briefly else (empty(count), empty(count))
    )
    streams_at, stream = (0, streams) if type(streams) is int else (streams.data_ptr(), 0)
    _links.number_steps(
        newest.data_ptr(),
        lengths.data_ptr(),
        streams_at,
        stream,
        ends.data_ptr(),
        0 if starts is None else starts.data_ptr(),
        follows.data_ptr(),
        positions.data_ptr(),
        count,
    )
    return follows, positions


def remember_steps(
    newest: Tensor | None,
    lengths: Tensor,
    streams: Any,
    ids: Tensor,
    positions: Tensor,
    ends: Tensor,
    mask: Tensor | None,
) -> None:
    streams_at, stream = (0, streams) if type(streams) is int else (streams.data_ptr(), 0)
    rows = ids.data_ptr(), positions.data_ptr(), ends.data_ptr(), ids.numel()
    _links.remember_steps(at(newest), lengths.data_ptr(), streams_at, stream, *rows)


def compare_frames(
    ledger: Ledger,
    storage: Storage,
    next_key: Key,
    frames: np.ndarray,
    next_frames: np.ndarray,
    follows: Tensor,
    positions: Tensor,
) -> bool:
    span, codec_at = storage.spans.get(next_key), 0
    if span is None and (span := span_of(storage, next_key)) is not None:
        span, codec_at = (*span[:2], storage.fields[next_key].nbytes), codec_address()
    if not (span and type(frames) is type(next_frames) is np.ndarray):
        given = frames, next_frames, follows, positions
        return torch_kernels.compare_frames(ledger, storage, next_key, *given)
    count, frames, next_at = follows.numel(), np.ascontiguousarray(frames), 0
    if count > 1:
        next_frames = np.ascontiguousarray(next_frames)
        next_at = address(next_frames)
    rows = address(frames), next_at, follows.data_ptr(), positions.data_ptr(), count
    return _links.compare_frames(ledger.address, codec_at, *span, *rows)


def link(
    ledger: Ledger,
    links: Links,
    slots: Tensor,
    marks: Marks,
    streams: Any,
    mask: Tensor | None,
    report: bool,
) -> Tensor | None:
    count, (follows, positions, ends, roles, lengths) = slots.numel(), marks
    streams_at, stream = (0, streams) if type(streams) is int else (streams.data_ptr(), 0)
    # No flag changes twice, so at most every slot's does.
    out = np.empty(3 * count + min(3 * count * links.width, ledger.capacity), INT)
    touched = _links.link(
        ledger.address,
        links.address,
        slots.data_ptr(),
        follows.data_ptr(),
        positions.data_ptr(),
        ends.data_ptr(),
        0 if roles is None else roles.data_ptr(),
        0 if lengths is None else lengths.data_ptr(),
        streams_at,
        stream,
        count,
        out,
    )
    return from_numpy(out[:touched]) if report else None


def review(ledger: Ledger, links: Links, slots: Tensor) -> Tensor:
    count = slots.numel()
    out = np.empty(count + min(count * links.width, ledger.capacity), INT)
    return from_numpy(out[: _links.review(links.address, slots.data_ptr(), count, out)])


def window(links: Links, slots: Tensor, before: int, after: int) -> Tensor:
    count = slots.numel()
    out = empty((before + 1 + after, count))
    _windows.window(links.address, slots.data_ptr(), count, before, after, out.data_ptr())
    return out


def by_row(places: Tensor, start: int, stop: int) -> Tensor:
    count = places.shape[1]
    out = empty((count, stop - start))
    _windows.by_row(places.data_ptr() + 8 * start * count, count, stop - start, out.data_ptr())
    return out


def discounted_sum(
    storage: Storage,
    key: Key,
    places: Tensor,
    start: int,
    steps: int,
    gamma: float,
    stop: Key | None,
) -> Tensor:
    field = storage.fields[key]
    if stop is not None or field.dtype is not torch.float32 or key not in storage.spans:
        return torch_kernels.discounted_sum(storage, key, places, start, steps, gamma, stop)
    (field_at, stride, width), count = storage.spans[key], places.shape[1]
    out, first_at = empty((count, *field.shape), FLOAT), places.data_ptr() + 8 * start * count
    _windows.discounted_sum(
        field_at, stride, width // 4, first_at, count, steps, gamma, out.data_ptr()
    )
    return out


def discount(
    storage: Storage, key: Key, places: Tensor, start: int, steps: int, gamma: float
) -> Tensor:
    flags_at, stride, width = storage.spans.get(key, (0, 0, 0))
    if width != 1 or storage.fields[key].dtype not in _ONE_BYTE or not places.shape[1]:
        return torch_kernels.discount(storage, key, places, start, steps, gamma)
    count = places.shape[1]
    out, first_at = empty(count, FLOAT), places.data_ptr() + 8 * start * count
    _windows.discount(flags_at, stride, first_at, count, steps, gamma, out.data_ptr())
    return out


def stack(
    storage: Storage,
    key: Key,
    previous: Tensor | None,
    places: Tensor,
    start: int,
    end: int,
    count: int,
    next_key: Key | None,
) -> Tensor:
    field, rows, spans = storage.fields[key], places.shape[1], storage.spans
    if key not in spans:
        spans = {
            each: span for each in (key, next_key) if each and (span := span_of(storage, each))
        }
    if key not in spans or (next_key is not None and next_key not in spans):
        return torch_kernels.stack(storage, key, previous, places, start, end, count, next_key)
    newest = (0, 0) if next_key is None else spans[next_key][:2]
    given = *spans[key], at(previous), *newest, places.data_ptr(), rows, start, end, count
    if key in storage.compressed:
        blocks = np.empty((rows, count), INT)
        _windows.stack(*given, address(blocks))
        return decoded(storage, key, next_key, blocks)
    kept = storage.plans.setdefault(("stacks", key, next_key), [])
    out = recycled(kept, (rows, count, *field.shape), storage.arrays[key].dtype)
    _windows.stack(*given, out.data_ptr())
    return out if out.dtype is field.dtype else out.view(field.dtype)  # type: ignore[arg-type]


def pick_steps(
    ledger: Ledger, links: Links, among: Tensor, slots: Tensor, which: int, fractions: Tensor
) -> Tensor:
    out, given = empty(slots.numel()), (at(among), at(slots), which, at(fractions))
    _windows.pick_steps(links.address, *given, out.data_ptr(), slots.numel())
    return out


def closing_windows(
    ledger: Ledger,
    reach: Reach,
    positions: Tensor,
    ends: Tensor,
    mask: Tensor | None,
    stream_count: int,
    cut: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    count = positions.numel()
    closers, backs = np.empty((2, count + reach.after * min(count, stream_count)), INT)
    rules = reach.after, reach.shortest, reach.short_episodes, reach.stride
    found = _waiting.closing_windows(*rules, at(positions), at(ends), count, cut, closers, backs)
    return from_numpy(closers[:found]), from_numpy(backs[:found]), None


def waiting_window(
    reach: Reach,
    streams: Tensor,
    follows: Tensor,
    positions: Tensor,
    closers: Tensor,
    backs: Tensor,
    base: int,
    depth: int,
) -> Tensor:
    count, width = closers.numel(), reach.width
    out, rows = empty((width, count)), map(at, (streams, follows, positions, closers, backs))
    _waiting.waiting_window(reach.burn_in + reach.before, width, *rows, count, base, depth, at(out))
    return out


def keep_waiting(
    storage: Storage, streams: Tensor, positions: Tensor, base: int, depth: int
) -> None:
    if not storage.all_tensors:
        return torch_kernels.keep_waiting(storage, streams, positions, base, depth)
    rows = streams.data_ptr(), positions.data_ptr(), positions.numel(), base, depth
    for rows_at, width in storage.blocks:
        _waiting.keep_waiting(rows_at, width, *rows)


def spread_ids(ids: Tensor, places: Tensor, base: int, count: int) -> Tensor:
    out = empty(count)
    _waiting.spread_ids(ids.data_ptr(), places.data_ptr(), ids.numel(), base, out.data_ptr(), count)
    return out
