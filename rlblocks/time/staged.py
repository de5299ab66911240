"""The timeline under selective eviction, where a row's neighbours would not survive.

Each stream's last few steps wait outside the table. As a window closes it becomes a self-contained
row, or a segment of rows, and only that competes for a place.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.blocks.slices import Slicing
from rlblocks.kernels.indexing import chosen_first, pick, put, take
from rlblocks.kernels.structures import CONTEXT, FILLER, STEP
from rlblocks.table.fields import Field
from rlblocks.table.nesting import Key
from rlblocks.table.rows import Rows
from rlblocks.table.store import Store
from rlblocks.time.direct import NUMBER, plan_truncation
from rlblocks.time.fields import TimeFields, as_truncated, episode_ends, flag_names
from rlblocks.time.streams import Streams
from rlblocks.time.window import Window, apply_readers, reach


@attrs.frozen
class Transitions:
    """Every step becomes one row, as `readers` make it."""

    readers: Sequence[Any]

    stride = shortest = 1
    keeps_short_episodes = True

    @property
    def reach(self) -> tuple[int, int]:
        return reach(self.readers)

    @property
    def holds_last_flags(self) -> bool:
        """Whether a row has the flags of its window's last step."""
        after = self.reach[1]
        return after == 0 or any(
            r.after == after and "terminated" in r.replaces for r in self.readers
        )

    def rows(
        self, window: Window, ended: Tensor
    ) -> tuple[dict[Key, Any], Tensor, dict[str, Tensor]]:
        """The rows' values, their places `[windows, rows]` and their marks."""
        return apply_readers(self.readers, window), window.centre[:, None], {}


@attrs.frozen
class Segments:
    """Runs of `size` steps that overlap just so that every slice lies in exactly one."""

    size: int
    slicing: Slicing

    holds_last_flags = True

    @property
    def reach(self) -> tuple[int, int]:
        return self.slicing.burn_in, self.size - self.slicing.burn_in - 1

    @property
    def stride(self) -> int:
        return self.size - self.slicing.burn_in - self.slicing.length + 1

    @property
    def shortest(self) -> int:
        return self.slicing.length

    @property
    def keeps_short_episodes(self) -> bool:
        return self.slicing.pad

    def rows(
        self, window: Window, ended: Tensor
    ) -> tuple[dict[Key, Any], Tensor, dict[str, Tensor]]:
        real = window.real
        roles = torch.full_like(real, STEP, dtype=torch.int8)
        roles[:, : window.before].fill_(CONTEXT)
        marks = {
            "gap": (real & pad(real[:, :-1], (1, 0))).long(),
            "ended": real & ~pad(real[:, 1:], (0, 1)) & ended[:, None],
            "role": roles.masked_fill_(~real, FILLER),
        }
        values = window.take(window.places.view(-1), tuple(window.keys))
        return values, window.places, {name: mark.view(-1) for name, mark in marks.items()}


@attrs.frozen
class _Steps:
    """Steps at which windows may close. Each is `[n]`."""

    streams: Tensor
    positions: Tensor  # in the episode
    ends: Tensor
    in_call: Tensor  # how many steps of its episode this call brought before it; -1 for a cut
    rank: Tensor  # where it stands in `by_stream`
    by_stream: Tensor  # the call's rows, stream after stream


class StagedIntake:
    """A place at or above 0 is a row of the call; -1, -2, ... count through the waiting steps."""

    layout = "self-contained rows"

    def __init__(
        self,
        store: Store,
        eviction: Any,
        names: TimeFields,
        streams: Streams,
        output: Transitions | Segments,
    ) -> None:
        self.store, self.eviction, self.names, self.streams = store, eviction, names, streams
        self.output = output
        self._before, self._after = output.reach
        self._depth = max(self._before + self._after, 1)
        self._keys: list[Key] = []
        streams.keep("newest", NUMBER, -1)
        streams.keep("steps", NUMBER, 0)  # of the open episode

    def prepare(self, fields: dict[Key, Field]) -> None:
        for key in self._keys:
            self.streams.drop(("waiting", key))
        self._keys = list(fields)
        for key, field in (
            fields | dict.fromkeys(self.store.columns, Field((), torch.float64))
        ).items():
            self.streams.keep(("waiting", key), Field((self._depth, *field.shape), field.dtype))

    def _waiting(self, key: Key) -> Any:
        steps = self.streams.arrays["waiting", key]
        return steps.reshape(steps.shape[0] * self._depth, *steps.shape[2:])

    def write(self, rows: Rows, streams: Tensor | int) -> Tensor:
        state, kernels, count = self.streams.arrays, self.store.kernels, rows.count
        if isinstance(streams, int):
            streams = torch.full_like(rows.arrivals, streams)
        if self.store.eager and self.store.columns and self._after:
            self._refuse_bad_rewards(rows)
        steps = self._number(streams, episode_ends(self.names, rows))
        absent = torch.full_like(streams, math.nan, dtype=torch.float64)
        new: dict[Key, Any] = {key: rows.tensor(key) for key in self._keys}
        new |= {name: rows.carried.get(name, absent).double() for name in self.store.columns}
        waiting = {key: self._waiting(key) for key in new}

        def fetch(places: Tensor, keys: tuple[Key, ...]) -> dict[Key, Any]:
            here, earlier = places.clamp(min=0), (-1 - places).clamp(min=0)
            return {
                k: pick(places >= 0, take(new[k], here), take(waiting[k], earlier)) for k in keys
            }

        ready, places, closers = self._close(steps, fetch, rows.mask)
        ready.schema = rows.schema
        # Of the steps that share a waiting place, the last stays; the others go to the spare.
        targets = streams * self._depth + steps.positions % self._depth
        order = self.store.ledger.ramp(count)
        last = order.new_empty((self.streams.count + 1) * self._depth)
        kernels.remember(last, targets, order)
        targets = targets.masked_fill(last[targets] != order, len(last) - 1)
        lengths = (steps.positions + 1).masked_fill(steps.ends, 0)

        def then(ids: Tensor) -> None:
            for key, values in new.items():
                put(waiting[key], targets, values)
            kernels.remember(state["steps"], streams, lengths)
            if self.output.holds_last_flags:
                newest = _spread_ids(ids.view(places.shape)[:, -1], closers, count)
                kernels.remember(state["newest"], streams, newest)

        ids = self._offer(ready, then)
        return _spread_ids(ids, places.view(-1), count)

    def cut(self, streams: Tensor, discard: bool) -> None:
        state, names = self.streams.arrays, self.names
        positions = state["steps"][streams] - 1
        waiting = {key: self._waiting(key) for key in [*self.store.columns, *self._keys]}
        if names.truncated is not None:
            last = streams * self._depth + positions % self._depth
            flags = as_truncated(names, {n: take(waiting[n], last) for n in flag_names(names)})
            waiting[names.truncated] = waiting[names.truncated].index_put((last,), flags)

        def fetch(places: Tensor, keys: tuple[Key, ...]) -> dict[Key, Any]:
            return {key: take(waiting[key], (-1 - places).clamp(min=0)) for key in keys}

        none = torch.zeros_like(streams)
        steps = _Steps(streams, positions, none == 0, none - 1, none, none)
        ready, _, _ = self._close(steps, fetch, streams < self.streams.count)
        ready.schema = self.store.schema

        def then(ids: Tensor) -> None:
            # Planned only now, as the write may have evicted the rows that it marks.
            plan_truncation(self.store, names, self.streams, streams)[1]()
            self.streams.reset("steps", streams)

        if discard:
            self.store.commit(then, none)
        else:
            self._offer(ready, then)

    def _offer(self, rows: Rows, then: Callable[[Tensor], None]) -> Tensor:
        try:
            return self.store.write(rows, self.eviction, then)
        except (ValueError, TypeError) as error:
            if self._after and self.store.schema is not None:
                error.add_note(
                    f"The cause may be one of a stream's last {self._after} steps, which blocks "
                    "see only now. end_episode(discard=True) drops the steps that wait."
                )
            raise

    def _refuse_bad_rewards(self, rows: Rows) -> None:
        """Now, as an assigner would refuse them only when their windows close."""
        rewards = rows.tensor(self.names.reward) if self.names.reward in rows.fields else None
        if isinstance(rewards, Tensor) and not rewards.isfinite().all():
            raise ValueError(f"field {self.names.reward!r} must be finite, as rows are ranked")

    def _number(self, streams: Tensor, ends: Tensor) -> _Steps:
        ordered, by_stream = streams.sort(stable=True)
        order = self.store.ledger.ramp(len(streams))
        follows = pad(ordered[1:] == ordered[:-1], (1, 0))
        continues = follows & ~ends[by_stream].roll(1)
        run_starts = order.masked_fill(continues, 0).cummax(0).values
        earlier = self.streams.arrays["steps"][ordered].masked_fill(follows, 0)[run_starts]
        rank = torch.empty_like(order).scatter_(0, by_stream, order)
        in_call = (order - run_starts)[rank]
        return _Steps(streams, in_call + earlier[rank], ends, in_call, rank, by_stream)

    def _close(
        self, steps: _Steps, fetch: Callable[..., dict[Key, Any]], mask: Tensor | None
    ) -> tuple[Rows, Tensor, Tensor]:
        """The rows that `steps` complete, their places, and the step that filled each window."""
        store, output, after, count = self.store, self.output, self._after, len(steps.ends)
        back = after - store.ledger.ramp(after + 1)  # from a step to a window's centre
        positions = steps.positions[:, None]
        enough = back >= output.shortest - 1
        if output.keeps_short_episodes:
            enough = enough | (back == positions)
        closing = torch.where(
            back == after, steps.in_call[:, None] >= 0, steps.ends[:, None] & enough
        )
        closing &= (back <= positions) & (back % output.stride == positions % output.stride)
        if mask is not None:
            closing &= mask[:, None]
        most = count + math.ceil(after / output.stride) * min(count, self.streams.count)
        chosen, real = chosen_first(closing.view(-1), most)
        closer, back = (chosen // (after + 1))[:, None], back[chosen % (after + 1)][:, None]
        distance = back + self._before - store.ledger.ramp(self._before + 1 + after)
        positions = steps.positions[closer]
        clamped = torch.minimum(distance.clamp(min=0), positions)
        places = torch.where(
            clamped <= steps.in_call[closer],
            steps.by_stream[(steps.rank[closer] - clamped).clamp(0, count - 1)],
            -1 - (steps.streams[closer] * self._depth + (positions - clamped) % self._depth),
        )
        window = Window(
            store.kernels, self.names, self._keys, fetch, places, clamped == distance, self._before
        )
        values, places, marks = output.rows(window, steps.ends[closer[:, 0]])
        rows = Rows.of(store, values, places.numel())
        rows.marks = tuple(marks.values())
        if real is not None:
            rows.mask = real[:, None].expand(places.shape).reshape(-1)
        carried = fetch(places.view(-1), tuple(store.columns))
        rows.carried = {
            name: carried[name]
            for name in store.columns
            if not (store.eager and carried[name].isnan().all())
        }
        rows.partly_carried = not store.eager or any(v.isnan().any() for v in rows.carried.values())
        if "role" in marks:
            places = places.masked_fill(marks["role"].view(places.shape) == FILLER, -1)
        return rows, places, closer.masked_fill(back != after, -1)[:, 0]


def _spread_ids(ids: Tensor, places: Tensor, count: int) -> Tensor:
    """For each of the call's `count` rows, the id that has it as its place, or -1."""
    spread = ids.new_full((count + 1,), -1)
    return spread.scatter_reduce_(0, places.masked_fill(places < 0, count), ids, "amax")[:count]
