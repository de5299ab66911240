"""Joining on write: the rows of the windows that a call's steps close."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.kernels.streams import Stage
from rlblocks.kernels.structures import (
    CONTEXT,
    CUT,
    ENDS,
    FILLER,
    FOLLOWS,
    NUMBER,
    POSITION,
    REPEATED,
    ROLE,
    STEP,
)
from rlblocks.state.state import State
from rlblocks.state.time_fields import as_truncated
from rlblocks.storage.arrays import Storage, blank
from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import take
from rlblocks.storage.memory import zeros
from rlblocks.storage.nesting import Key, label
from rlblocks.time.reading import Reading
from rlblocks.time.window import Window

_BYTES_AT_ONCE = 2**24  # of the windows that are read together


@attrs.define
class Closed:
    """Attributes:
    marks: Of all that the stage received: any repeated steps, and then the call's.
    rows, row_marks: What is offered to the table, and for segments how it is linked.
    places: `[steps, rows]` in the stage, or -1. The last are those that end the rows' windows.
    centre: Which of those are the steps that the rows stand for.
    """

    marks: Tensor
    rows: Incoming | None
    places: Tensor
    centre: int = 0
    row_marks: Tensor | None = None


def close_windows(
    state: State, reading: Reading, steps: Incoming | None, marks: Any, cut: Tensor | None
) -> Closed:
    """Lays the last steps of the `cut` streams and then `steps` in the stage's room for a call."""
    kernels, stage, repeated = state.kernels, state.stage, 0
    assert stage is not None
    if cut is not None:
        repeated, again = cut.shape[0], _repeat_last_steps(state, stage, cut)
    if steps is not None:
        kernels.receive(stage, steps.ready_for(kernels, stage.storage), marks, repeated)
    if cut is not None:
        marks = again if steps is None else torch.cat([again, marks], 1)
    windows, real = kernels.closing_windows(state.ledger, stage, marks, steps.count if steps else 0)
    count = windows.shape[1]
    if not count:
        return Closed(marks, None, windows)
    at_once = _windows_at_once(state, stage)
    if state.links is not None:
        closed = _segments(state, stage, marks, windows)
        real = real if real is None else real.repeat_interleave(stage.reach.width)
    elif count <= at_once:
        places = kernels.waiting_window(stage, marks, windows)
        closed = Closed(marks, _rows(state, reading, places), places, reading.centre)
    else:

        def read(index: Tensor) -> Incoming:
            return _rows(
                state, reading, kernels.waiting_window(stage, marks, windows.index_select(1, index))
            )

        parts = (
            kernels.waiting_window(stage, marks, w.contiguous()) for w in windows.split(at_once, 1)
        )
        edges = [torch.stack([places[reading.centre], places[-1]]) for places in parts]
        closed = Closed(marks, ManyRows(state, count, read, at_once), torch.cat(edges, 1))
    assert closed.rows is not None
    closed.rows.mask = real
    if stage.carried:
        own = closed.places[closed.centre].clamp(min=0)
        closed.rows.carried = {name: take(values, own) for name, values in stage.carried.items()}
    return closed


def _windows_at_once(state: State, stage: Stage) -> int:
    return max(4, _BYTES_AT_ONCE // max(stage.window_bytes, state.steps.row_bytes))


def usual_call(state: State) -> int:
    """The most steps that the C++ twin takes: plain ones that fit, and are read at once."""
    stage = state.stage
    if not stage or state.links or stage.carried or stage.storage.others:
        return 0
    return min(stage.room // 2, _windows_at_once(state, stage) // (stage.reach.after + 2))


def _repeat_last_steps(state: State, stage: Stage, cut: Tensor) -> Tensor:
    """Receives the streams' last steps once more, as the ends of their episodes."""
    streams, time = state.streams, state.time
    numbers = (take(streams.steps, cut) - 1).clamp_(min=0)
    places = cut * stage.depth + numbers % stage.depth
    values = {key: take(stage.storage[key], places) for key in stage.fields}
    if time.truncated is not None and time.truncated in streams.flags:
        values[time.truncated] = as_truncated(time, values)
    steps = Incoming(values, stage.fields, cut.shape[0], state.device)
    steps.carried = {name: take(carried, places) for name, carried in stage.carried.items()}
    spare, none, ends, role, gap = (
        torch.full_like(cut, x) for x in (streams.count, -1, CUT, REPEATED, 0)
    )
    marks = torch.stack([cut, spare, none, take(stage.positions, places), numbers, ends, role, gap])
    state.kernels.receive(stage, steps, marks, 0)
    return marks


def _rows(state: State, reading: Reading, places: Tensor) -> Incoming:
    fields = state.steps.fields
    window = Window(
        state, state.kernels, state.waiting, state.time, places, reading.centre, places.shape[1]
    )
    values = reading.read(window, reading.reach.crosses)[0]
    for key in window._made if values.keys() == fields.keys() else values.keys() ^ fields.keys():
        value, field = values.get(key), fields.get(key)
        if value is None or field is None or not field.holds(value):
            got = None if value is None else Field.of(value)
            raise ValueError(
                f"a reader must always return the same fields, shapes and dtypes; {label(key)} "
                f"was {field or 'absent'} and is now {got or 'absent'}"
            )
    return Incoming(values, fields, window.count, state.device)


def _segments(state: State, stage: Stage, marks: Tensor, windows: Tensor) -> Closed:
    """Each window's steps are rows, linked to one another. Slices start at the first few."""
    assert state.links is not None
    places = state.kernels.waiting_window(stage, marks, windows).T.contiguous()
    slices, centre, flat = state.links.reach, stage.reach.centre, places.view(-1)
    moves = places[:, 1:] != places[:, :-1]
    real = torch.cat([moves[:, :centre], moves.new_ones(len(places), 1), moves[:, centre:]], 1)
    offsets = state.ledger.ramp(places.shape[1]) - centre
    starts = (offsets >= 0) & (offsets < stage.reach.stride)
    if slices.crosses:
        numbers = (take(marks[NUMBER], windows[0]) - windows[1])[:, None] + offsets
        starts = starts & (numbers % slices.stride == 0)
    joined, count = (real & pad(real[:, :-1], (1, 0))).view(-1), len(flat)
    at_once, shape = _windows_at_once(state, stage) * places.shape[1], (len(marks), count)
    is_large = state.on_host and count > at_once  # and then the marks that stay 0 take no memory
    row_marks = zeros(shape, flat.dtype, state.device) if is_large else flat.new_zeros(shape)
    row_marks[ROLE].fill_(CONTEXT).view_as(real).masked_fill_(starts, STEP)
    row_marks[ROLE].masked_fill_(~real.view(-1), FILLER)
    row_marks[FOLLOWS].sub_(state.ledger.ramp(count)).mul_(joined).sub_(1)
    row_marks[POSITION], row_marks[ENDS] = take(stage.positions, flat), take(stage.ended, flat)
    edges = places.new_full((2, *places.shape), -1)  # each step's own place, and the closers'
    edges[0].copy_(places).masked_fill_(~real, -1)
    edges[1, :, -1] = edges[0, :, -1]

    def read(places: Tensor) -> Incoming:
        values = state.waiting.read(state.kernels, places, state.waiting.keys)[0]
        return Incoming(values, stage.fields, len(places), state.device)

    if count <= at_once:
        rows = read(flat)
    else:
        rows = ManyRows(state, count, lambda index: read(take(flat, index)), at_once)
    return Closed(marks, rows, edges.flatten(1), 0, row_marks)


class ManyRows(Incoming):
    """More rows than should be in memory at once. A field is read whole only if a block asks."""

    def __init__(
        self, state: State, count: int, read: Callable[[Tensor], Incoming], at_once: int
    ) -> None:
        super().__init__({}, state.steps.fields, count, state.device)
        self._read, self._at_once, self._kernels = read, at_once, state.kernels

    def pieces(self) -> Iterator[Incoming]:
        return map(self._read, torch.arange(self.count, device=self.device).split(self._at_once))

    def tensor(self, key: Key) -> Any:
        if key not in self.values:
            values = blank(self.count, self.fields[key], self.device)
            for start, piece in zip(itertools.count(0, self._at_once), self.pieces()):
                values[start : start + piece.count] = piece.values[key]
            self.values[key] = values
        return self.values[key]

    def parts(self, kernels: Any, storage: Storage, slots: Tensor) -> Any:
        parts = _Parts(lambda: self._parts(storage, slots))
        for _ in parts:  # so that a reader's error comes before anything is written
            pass
        return parts

    def _parts(self, storage: Storage, slots: Tensor) -> Iterator[tuple[Tensor, Incoming]]:
        kept = torch.arange(self.count, device=self.device)
        for index in (kept[slots < storage.count - 1] if slots.is_cpu else kept).split(
            self._at_once
        ):
            if index.shape[0]:
                rows = self._read(index)
                rows.values.update({key: take(known, index) for key, known in self.values.items()})
                yield (own := take(slots, index)), rows.ready_for(self._kernels, storage, own)


@attrs.frozen
class _Parts:
    """Can be gone through again."""

    make: Callable[[], Iterator[tuple[Tensor, Incoming]]]

    def __iter__(self) -> Iterator[tuple[Tensor, Incoming]]:
        return self.make()
