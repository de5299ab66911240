"""Joining on write: a step waits outside the table, and becomes a row when its window closes."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.kernels.structures import CONTEXT, FILLER, STEP
from rlblocks.storage.devices import moved
from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import chosen_first, put, take
from rlblocks.storage.nesting import Key, label
from rlblocks.table.steps import Steps
from rlblocks.table.store import Store
from rlblocks.time.closed import ManyRows
from rlblocks.time.direct import Offer, end_newest, try_readers
from rlblocks.time.fields import TimeFields
from rlblocks.time.flags import as_truncated, check_flags, episode_ends
from rlblocks.time.reading import Reading
from rlblocks.time.streams import Streams
from rlblocks.time.waiting import ENDED, MOST_IDLE_BYTES, POSITION, Waiting, waiting_steps
from rlblocks.time.window import Window

_BYTES_AT_ONCE = 2**24  # of the windows that are read together
_NAN = np.array([np.nan])


@attrs.define
class _Closed:
    """The rows of windows that closed."""

    rows: Incoming
    places: Tensor  # [steps, rows], -1 for none. The last are those that end the rows' windows
    centre: int  # and these, the steps that the rows stand for
    marks: tuple[Any, ...] = ()


class Staged:
    """With a `segment`, what is written is a run of that many linked steps, which is then read as
    any others are. Runs overlap just so that every slice lies in exactly one."""

    def __init__(
        self,
        store: Store,
        reading: Reading,
        time: TimeFields,
        streams: Streams,
        segment: int | None,
    ) -> None:
        self.store, self.reading, self.time, self.streams = store, reading, time, streams
        self.reach, self._segment = reading.reach, segment
        if segment is not None:
            store.link_steps(self.reach, False).whole_episodes = False
            hop, after = segment - self.reach.width + 1, segment - reading.centre - 1
            self.reach = attrs.evolve(self.reach, after=after, stride=hop)
        # Across episodes, windows close by a stream's steps, and the stride is applied later.
        self._closing = self.reach
        if self.reach.crosses and segment is None:
            self._closing = attrs.evolve(self.reach, stride=1)
        self.counter = "steps" if self.reach.crosses else "length"
        self.depth = max(self.reach.width - 1, 1)  # of the steps that wait
        self.waiting: Waiting | None = None
        self.carries = not store.on_host  # whether a waiting step may carry a priority
        self.flags: list[str] = []
        self.last_flags = True  # whether a row has its last step's flags, which a cut then sets
        self.windows_at_once = 0
        self.checks_rewards = bool(store.columns and self.reach.after)

    def prepare(self, fields: Mapping[Key, Field], sample: Incoming | None) -> Steps:
        """Checks the fields of the first steps. Returns the table's room for their rows."""
        store, reading = self.store, self.reading
        trial = try_readers(store, reading, self.time, fields, sample)
        self.flags = check_flags(
            self.time, fields, list(reading.readers) if reading.joins else None
        )
        self.last_flags = trial.last_flags or self._segment is not None
        self.waiting = Waiting(store, fields, self.depth)
        row_bytes = sum(field.nbytes for field in trial.fields.values())
        window_bytes = max(self.reach.width * self.waiting.row_bytes, row_bytes)
        self.windows_at_once = max(4, _BYTES_AT_ONCE // window_bytes)
        return store.new_steps(fields if self._segment else trial.fields, {})

    def join(self, rows: Incoming, streams: Tensor | int) -> Offer:
        store, state, waiting = self.store, self.streams.arrays, self.waiting
        kernels, ledger, count, mask = store.kernels, store.ledger, rows.count, rows.mask
        assert waiting is not None
        if store.on_host and self.checks_rewards:
            self._refuse_bad_rewards(rows)
        if isinstance(streams, int):
            streams = ledger.ids.new_full((count,), streams)
        streams = streams if mask is None else torch.where(mask, streams, self.streams.count)
        newest, lengths, counts = state["newest"], state["length"], state[self.counter]
        ends = breaks = episode_ends(ledger, self.flags, rows)
        follows, numbers = kernels.number_steps(ledger, newest, lengths, streams, ends, None, count)
        positions = numbers
        if self.reach.crosses:
            breaks, positions = torch.zeros_like(ends), positions.clone()
            numbers = kernels.number_steps(ledger, newest, counts, streams, breaks, None, count)[1]
        self.carries |= bool(rows.carried)
        extras: dict[Key, Any] = {POSITION: positions, ENDED: ends}
        if store.columns:
            absent = _NAN.repeat(count) if store.on_host else ledger.shared.nan.expand(count)
            extras |= {name: rows.carried.get(name, absent) for name in store.columns}
        self.reserve(count)
        waiting.receive(rows, extras)
        closed, base = self._close(streams, follows, numbers, breaks, mask, False), waiting.base

        def remember(ids: Tensor) -> None:
            kernels.keep_waiting(waiting.steps.storage, streams, numbers, base, waiting.depth)
            ending = kernels.spread_ids(ids, closed.places, -1, base, count)
            kept = newest if self.last_flags else None
            kernels.remember_steps(kept, lengths, streams, ending, positions, ends, None)
            if self.reach.crosses:
                kernels.remember_steps(None, counts, streams, ending, numbers, breaks, None)

        def step_ids(ids: Tensor) -> Tensor:
            if count * waiting.row_bytes > MOST_IDLE_BYTES:  # gives the call's room back
                self.reserve(1)
            return kernels.spread_ids(ids, closed.places, closed.centre, base, count)

        return Offer(
            closed.rows, None, 0, closed.marks, remember, None if rows.single else step_ids
        )

    def cut(self, streams: Tensor, discard: bool) -> Offer:
        """Takes in the streams' last steps once more, now as the ends of their episodes."""
        store, state, waiting, time = self.store, self.streams, self.waiting, self.time
        assert waiting is not None
        counts, named = state.arrays[self.counter], streams
        self.reserve(streams.shape[0])
        order, mask = chosen_first((take(counts, streams) > 0) & (streams < state.count))
        streams = (
            take(streams, order) if mask is None else torch.where(mask, streams[order], state.count)
        )
        numbers, storage = (take(counts, streams) - 1).clamp_(min=0), waiting.steps.storage
        last = {
            key: take(storage[key], streams * waiting.depth + numbers % waiting.depth)
            for key in storage.keys
        }
        ends = last[ENDED] = torch.ones_like(last[ENDED])
        if time.truncated in self.flags:
            last[time.truncated] = as_truncated(time, last)
        closed = None
        if streams.shape[0]:
            waiting.receive(Incoming(last, waiting.fields, streams.shape[0], store.device), {})
            if not (discard or self.reach.crosses):
                closed = self._close(
                    streams, torch.full_like(streams, -1), numbers, ends, mask, True
                )

        def remember(_: Tensor) -> Tensor | None:
            if not streams.shape[0]:
                return None
            in_slice = self.reading.slicer is not None and self._segment is None
            changed = end_newest(store, time, state, streams, in_slice)
            if self.reach.crosses:
                store.kernels.keep_waiting(storage, streams, numbers, waiting.base, waiting.depth)
            for name in ("newest", "length", *["steps"] * discard):
                state.reset(name, named)
            return changed

        if closed is None:
            return Offer(None, remember=remember)
        return Offer(closed.rows, marks=closed.marks, remember=remember)

    def reserve(self, room: int) -> None:
        """Makes room for every stream's waiting steps, and for a call of `room` steps."""
        waiting, count = self.waiting, self.streams.count
        assert waiting is not None
        try:
            waiting.reserve(self.streams.arrays[self.counter], room)
        except MemoryError as error:  # or every later call would ask for as much again
            self.streams.shrink(min(count, waiting.base // self.depth - 1))
            error.add_note(
                f"This is room for {self.depth} waiting steps on each of {count} streams, and for "
                "the call's own: number the streams from 0, or lower max_streams."
            )
            raise

    def resume(self, steps: Mapping[Key, Any]) -> None:
        """Takes the waiting steps of a checkpoint, once the streams have their counts again."""
        assert self.waiting is not None
        device, storage = self.store.device, self.waiting.steps.storage
        slots = waiting_steps(self.streams.arrays[self.counter][:-1].cpu(), self.depth)[0].to(
            device
        )
        for key, values in steps.items():
            put(storage[key], slots, values.to(device) if isinstance(values, Tensor) else values)
        self.carries |= any(not steps[name].isnan().all() for name in self.store.columns)

    def _refuse_bad_rewards(self, rows: Incoming) -> None:
        """Now, as an assigner would refuse them only when their windows close."""
        rewards = rows.values.get(self.time.reward, 0)
        if isinstance(rewards, Tensor):
            rewards = moved(rewards, self.store.device).float().numpy()
        # A false flag is a zero byte, which is found faster than `all` can start.
        if getattr(rewards, "dtype", None) != np.object_ and 0 in np.isfinite(rewards).tobytes():
            raise ValueError(f"field {self.time.reward!r} must be finite, as rows are ranked")

    def _close(
        self,
        streams: Tensor,
        follows: Tensor,
        numbers: Tensor,
        ends: Tensor,
        mask: Tensor | None,
        cut: bool,
    ) -> _Closed:
        """The rows that the steps at the stage's `base` complete, a bounded number at a time."""
        store, waiting, reach = self.store, self.waiting, self.reach
        assert waiting is not None
        closers, backs, real = store.kernels.closing_windows(
            store.ledger, self._closing, numbers, ends, mask, self.streams.count, cut
        )
        steps, room = (streams, follows, numbers), (waiting.base, waiting.depth)

        def windows(closers: Tensor, backs: Tensor) -> Tensor:
            return store.kernels.waiting_window(store.ledger, reach, *steps, closers, backs, *room)

        if self._closing is not reach and reach.stride > 1:
            positions = take(
                waiting.steps.storage[POSITION], windows(closers, backs)[self.reading.centre]
            )
            order, real = chosen_first(
                (positions % reach.stride == 0) & (True if real is None else real)
            )
            closers, backs = take(closers, order), take(backs, order)
        count, fields, at_once = closers.shape[0], store.steps.fields, self.windows_at_once
        if not count:
            closed = _Closed(Incoming({}, fields, 0, store.device), closers[None], 0)
        elif self._segment is not None:
            closed = self._segments(windows(closers, backs))
            real = real if real is None else real[:, None].expand(-1, self._segment).reshape(-1)
        elif count <= at_once:
            places = windows(closers, backs)
            closed = _Closed(self._rows(places, True), places, self.reading.centre)
        else:
            parts = (
                windows(*part)
                for part in zip(closers.split(at_once), backs.split(at_once), strict=True)
            )
            edges = [torch.stack([places[self.reading.centre], places[-1]]) for places in parts]

            def read(index: Tensor) -> dict[Key, Any]:
                return self._rows(windows(take(closers, index), take(backs, index)), False).values

            closed = _Closed(
                ManyRows(fields, count, store.device, read, at_once), torch.cat(edges, 1), 0
            )
        closed.rows.mask = real
        if self.carries and count:
            closed.rows.carried = self._carried(closed.places[closed.centre].clamp(min=0))
        return closed

    def rows_at(self, places: Tensor) -> Incoming:
        """The rows of windows `[steps, rows]` over the waiting steps, with what those carry."""
        rows = self._rows(places, True)
        if self.carries:
            rows.carried = self._carried(places[self.reading.centre])
        return rows

    def _carried(self, places: Tensor) -> dict[str, Tensor]:
        assert self.waiting is not None
        return {name: take(self.waiting.steps.storage[name], places) for name in self.store.columns}

    def _rows(self, places: Tensor, as_arrays: bool) -> Incoming:
        store, fields, centre = self.store, self.store.steps.fields, self.reading.centre
        assert self.waiting is not None
        window = Window(store, store.kernels, self.waiting.steps, self.time, places, centre)
        window._as_arrays = as_arrays
        values = self.reading.read(window, self.reach.crosses)[0]
        same_keys = values.keys() == fields.keys()
        for key in window._made if same_keys else values.keys() ^ fields.keys():
            value, field = values.get(key), fields.get(key)
            if value is None or field is None or not field.holds(value):
                got = None if value is None else Field.of(value)
                raise ValueError(
                    f"a reader must always return the same fields, shapes and dtypes; {label(key)} "
                    f"was {field or 'absent'} and is now {got or 'absent'}"
                )
        return Incoming(values, fields, window.count, store.device)

    def _segments(self, places: Tensor) -> _Closed:
        store, centre = self.store, self.reading.centre
        assert self.waiting is not None
        steps, places = self.waiting.steps, places.T.contiguous()
        moves, flat = places[:, 1:] != places[:, :-1], places.view(-1)
        real = torch.cat([moves[:, :centre], moves.new_ones(len(places), 1), moves[:, centre:]], 1)
        roles = torch.full_like(real, CONTEXT, dtype=torch.int8)
        roles[:, centre : centre + self.reach.stride].fill_(STEP)
        joined = (real & pad(real[:, :-1], (1, 0))).view(-1)
        marks = (
            torch.where(joined, -1 - store.ledger.ramp(len(flat)), -1),
            take(steps.storage[POSITION], flat),
            take(steps.storage[ENDED], flat),
            roles.masked_fill_(~real, FILLER).view(-1),
            None,
        )
        values = steps.read(store.kernels, flat, steps.keys)[0]
        own, closers = places.masked_fill(~real, -1), torch.full_like(places, -1)
        closers[:, -1] = own[:, -1]
        rows = Incoming(values, steps.fields, len(flat), store.device)
        return _Closed(rows, torch.stack([own, closers]).flatten(1), 0, marks)
