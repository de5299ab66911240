"""Links between steps, and windows around them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, float32

from rlblocks.kernels import torch_kernels
from rlblocks.kernels.numba_kernels.compressed import codec_address, span_of
from rlblocks.kernels.numba_kernels.outputs import FLOAT, at, empty, room_for_window
from rlblocks.kernels.numba_loops import links as link_loops
from rlblocks.kernels.numba_loops import values as value_loops
from rlblocks.kernels.numba_loops import windows as window_loops
from rlblocks.kernels.numba_loops.pointers import Entries
from rlblocks.kernels.structures import Ledger, Links, Marks
from rlblocks.storage.arrays import Storage
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.nesting import Key

_links, _values, _windows = map(Entries, (link_loops, value_loops, window_loops))
_ONE_BYTE = (torch.bool, torch.uint8, torch.int8)


def number_steps(
    ledger: Ledger,
    newest: Tensor,
    lengths: Tensor,
    streams: Any,
    ends: Tensor,
    starts: Tensor | None,
    count: int,
) -> tuple[Tensor, Tensor]:
    follows, follows_at = ledger.reused["follows", count]
    positions, positions_at = ledger.reused["positions", count]
    _links.number_steps(
        newest.data_ptr(),
        lengths.data_ptr(),
        streams if type(streams) is int else -streams.data_ptr(),
        ends.data_ptr(),
        0 if starts is None else starts.data_ptr(),
        follows_at,
        positions_at,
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
    streams = streams if type(streams) is int else -streams.data_ptr()
    rows = ids.data_ptr(), positions.data_ptr(), ends.data_ptr(), ids.numel()
    _links.remember_steps(at(newest), lengths.data_ptr(), streams, *rows)


def compare_frames(
    ledger: Ledger,
    storage: Storage,
    rows: Incoming,
    key: Key,
    next_key: Key,
    follows: Tensor,
    positions: Tensor,
) -> bool:
    frames, next_frames = rows.values[key], rows.values[next_key]
    span, codec_at, decoded = storage.spans.get(next_key), 0, None
    if span is None and (span := span_of(storage, next_key)) is not None:
        codec_at, decoded = codec_address(), ledger.reused["frame", span[2] // 8 + 1]
    if not (span and type(frames) is type(next_frames) is np.ndarray):
        return torch_kernels.compare_frames(
            ledger, storage, rows, key, next_key, follows, positions
        )
    frames, next_frames = np.ascontiguousarray(frames), np.ascontiguousarray(next_frames)
    stored_at, stride, width = span
    return _links.compare_frames(
        ledger.address,
        stored_at,
        stride,
        width,
        _values.data_of(id(frames)),
        _values.data_of(id(next_frames)),
        follows.data_ptr(),
        positions.data_ptr(),
        rows.count,
        codec_at,
        decoded[1] if decoded else 0,
    )


def step_ids(
    ledger: Ledger, links: Links, sources: Tensor | None, count: int, ids: Tensor
) -> Tensor:
    out = empty(count)
    _links.step_ids(links.address, ids.data_ptr(), at(sources), ids.numel(), out.data_ptr(), count)
    return out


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
    follows, positions, ends, roles, lengths = marks
    # Three slots a row are looked at, and no flag changes twice.
    most, chain = 3 * count * links.width, 2 * links.width
    work = ledger.reused["link", chain + 3 * count + min(most, ledger.capacity)]
    out_at = work[1] + 8 * chain
    touched = _links.link(
        ledger.address,
        links.address,
        slots.data_ptr(),
        follows.data_ptr(),
        positions.data_ptr(),
        ends.data_ptr(),
        0 if roles is None else roles.data_ptr(),
        0 if lengths is None else lengths.data_ptr(),
        streams if type(streams) is int else -streams.data_ptr(),
        count,
        work[1],
        out_at,
    )
    return work[0].narrow(0, chain, touched) if report else None


def review(ledger: Ledger, links: Links, slots: Tensor) -> Tensor:
    count, chain = slots.numel(), empty(2 * links.width)
    out = empty(count + min(count * links.width, ledger.capacity))
    return out[: _links.review(links.address, at(slots), count, at(chain), at(out))]


def window(links: Links, slots: Tensor, before: int, after: int) -> Tensor:
    count = slots.numel()
    out, out_at = room_for_window(links.reused, before + 1 + after, count)
    _windows.window(links.address, slots.data_ptr(), count, before, after, out_at)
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
    if stop is not None or field.dtype is not float32 or key not in storage.spans:
        return torch_kernels.discounted_sum(storage, key, places, start, steps, gamma, stop)
    (field_at, stride, width), count = storage.spans[key], places.shape[1]
    out = empty((count, *field.shape) if field.shape else count, FLOAT)
    first_at = places.data_ptr() + 8 * start * count
    _windows.discounted_sum(
        field_at, stride, width // 4, first_at, count, steps, gamma, out.data_ptr()
    )
    return out


def discount(
    storage: Storage, key: Key, places: Tensor, start: int, steps: int, gamma: float, crosses: bool
) -> Tensor:
    (flags_at, stride, width), count = storage.spans.get(key, (0, 0, 0)), places.shape[1]
    if width != 1 or storage.fields[key].dtype not in _ONE_BYTE or crosses or not count:
        return torch_kernels.discount(storage, key, places, start, steps, gamma, crosses)
    out, first_at = empty(count, FLOAT), places.data_ptr() + 8 * start * count
    _windows.discount(flags_at, stride, first_at, count, steps, gamma, out.data_ptr())
    return out


def pick_steps(
    ledger: Ledger, links: Links, among: Tensor, slots: Tensor, which: int, fractions: Tensor
) -> Tensor:
    out, given = empty(slots.numel()), (at(among), at(slots), which, at(fractions))
    _windows.pick_steps(links.address, *given, out.data_ptr(), slots.numel())
    return out
