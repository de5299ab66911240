"""One process's writes to a set: where each row goes, and the calls still in flight."""

import functools
import itertools
import secrets
import threading
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlblocks import routing
from rlblocks.batch import Batch, Episode
from rlblocks.distributed.cluster import DEATHS, Deadline, ray
from rlblocks.distributed.wire import pack
from rlblocks.plans.agents import with_axis_of_agents
from rlblocks.storage.inputs import as_integers


class ShardWarning(RuntimeWarning):
    """A shard is down, or rows were lost with it."""


class Part(NamedTuple):
    """What one shard gets of a write."""

    shard: int
    positions: np.ndarray
    rows: Any
    streams: np.ndarray | None


class Spread(NamedTuple):
    """Where the episodes go that come without streams."""

    shard: int  # of the open one
    loads: tuple[int, ...]  # the steps that each shard has had

    def after(self, steps: int, ended: bool) -> "Spread":
        loads = tuple(load + steps * (i == self.shard) for i, load in enumerate(self.loads))
        return Spread(loads.index(min(loads)) if ended else self.shard, loads)


class Writer:
    """`flags` are the fields that end an episode, or `None` if the buffers join no steps."""

    def __init__(
        self, actors: Sequence[Any], limiter: Any, max_in_flight: int, flags: list[str] | None
    ) -> None:
        self._flags, self._spread = flags, Spread(0, (0,) * len(actors))
        self._actors, self._limiter, self._max_in_flight = actors, limiter, max_in_flight
        self._name, self._numbers = secrets.token_hex(8), [0] * len(actors)
        self._in_flight: deque[list[tuple[Part, Any]]] = deque()
        self._down: set[int] = set()
        self._turn = 0
        self._fields_fixed = False
        self._lock = threading.RLock()

    def write(self, rows: Any, streams: Any, mask: Any, wait: bool, deadline: Deadline) -> Tensor:
        before = self._spread
        parts, count, spread = self._split(rows, streams, mask, before)
        ids = torch.full((count,), -1, device="cpu")
        if not parts:
            return ids
        self.settle(0 if wait else self._max_in_flight - 1, deadline)
        self._prepare(parts, deadline)
        if self._limiter is not None:  # outside the lock, which a learner that saves needs
            total = sum(len(part.positions) for part in parts)
            admit = self._limiter.admit_write.remote
            if not deadline.ask_coordinator(lambda: admit(total, deadline.left())):
                raise deadline.missed("learners to catch up with samples_per_insert; wrote nothing")
        with self._lock:
            calls = [(part, self._submit(part, wait)) for part in parts]
            if streams is None:
                self._spread = spread
            if not wait:
                self._in_flight.append([(part._replace(rows={}), call) for part, call in calls])
                return ids
        try:
            written = self._collect(calls, deadline)
        except (TypeError, ValueError):  # The rows were refused, so the open episode goes on.
            if streams is None:
                self._spread = before
            raise
        for part, answer in written:
            ids.numpy()[part.positions] = answer
        return ids

    def settle(self, most: int, deadline: Deadline) -> None:
        """Waits until at most so many writes are in flight, and raises what one of them raised."""
        with self._lock:
            while len(self._in_flight) > most:
                calls = [call for _, call in self._in_flight[0]]
                if ray.wait(calls, num_returns=len(calls), timeout=deadline.left())[1]:
                    raise deadline.missed("earlier writes to arrive; they are still in flight")
                try:
                    self._collect(self._in_flight.popleft(), deadline)
                except Exception as error:
                    error.add_note("An earlier send was refused. The present call did nothing.")
                    raise

    def _split(
        self, rows: Any, streams: Any, mask: Any, spread: Spread
    ) -> tuple[list[Part], int, Spread]:
        is_episode = isinstance(rows, Episode)
        rows = rows.fields if isinstance(rows, Batch) else rows
        rows = routing.map_leaves(lambda _, leaf: pack(leaf), "rows", rows)
        lengths = [n for leaf in routing.leaves(rows).values() for n in routing.length(leaf)]
        if not lengths:
            raise ValueError(
                "rows must have fields with a first axis of rows; for one row, use add"
            )
        count, shards = lengths[0], len(self._actors)
        kept = np.arange(count)
        if mask is not None:
            mask = np.asarray(pack(mask))
            if mask.dtype != bool or mask.shape != (count,):
                raise ValueError(
                    f"mask must be bool [{count}], got {mask.dtype} {list(mask.shape)}"
                )
            kept = kept[mask]
        if streams is None and self._flags is not None:
            ends = _episode_ends(rows, self._flags, count)[kept]
            ends[-1:] |= is_episode
            homes, streams = np.empty(len(kept), np.int64), np.zeros(count, np.int64)
            for start, stop in itertools.pairwise([0, *np.flatnonzero(ends) + 1, None]):
                homes[start:stop] = spread.shard
                spread = spread.after(len(homes[start:stop]), ended=stop is not None)
        elif streams is None:
            with self._lock:
                homes = (np.arange(len(kept)) + self._turn) % shards
                self._turn += len(kept)
        else:
            streams = as_streams(streams)
            if streams.shape not in ((), (count,)):
                shape = list(streams.shape)
                raise ValueError(f"streams must be one int or have shape [{count}], got {shape}")
            streams = np.broadcast_to(streams, (count,))
            homes = np.where(streams[kept] == 0, spread.shard, streams[kept] % shards)
        parts = []
        for shard in np.unique(homes).tolist():
            own = kept[homes == shard]
            part: Any = routing.select("rows", rows, own, count)
            if is_episode and self._flags is not None:
                part = Episode(part, torch.full([len(own)], -1), torch.ones(len(own)))
            parts.append(Part(shard, own, part, None if streams is None else streams[own]))
        return parts, count, spread

    def _prepare(self, parts: list[Part], deadline: Deadline) -> None:
        for shard in self._down & {part.shard for part in parts}:
            while not deadline.answers({shard: self._actors[shard].traits.remote()}):
                deadline.pause(f"shard {shard} to return; wrote nothing")
            self._down.discard(shard)
        if not self._fields_fixed:  # one shard after another, so that the first decides for all
            rows = parts[0].rows.fields if isinstance(parts[0].rows, Batch) else parts[0].rows
            row = routing.select("rows", rows, np.arange(1), len(parts[0].positions))
            for shard, actor in enumerate(self._actors):
                deadline.answers({shard: actor.fix_fields.remote(row)})
            self._fields_fixed = True

    def _submit(self, part: Part, wait: bool) -> Any:
        self._numbers[part.shard] += 1
        number, count = self._numbers[part.shard], len(part.positions)
        extend = self._actors[part.shard].extend
        return extend.remote(part.rows, part.streams, count, self._name, number, wait)

    def _collect(self, calls: list[tuple[Part, Any]], deadline: Deadline) -> list[tuple[Part, Any]]:
        """The parts that were written, with their ids."""
        written, lost, refusal = [], [], None
        for part, call in calls:
            try:
                written.append((part, deadline.answer(call, f"shard {part.shard}")))
                continue
            except DEATHS:
                self._down.add(part.shard)
                lost.append(f"shard {part.shard} is down: {len(part.positions):,} rows were lost")
            except TimeoutError:
                raise
            except Exception as error:
                refusal = refusal or error
            if self._limiter is not None:
                self._limiter.refund.remote(len(part.positions))
        for message in lost:
            warnings.warn(message, ShardWarning, stacklevel=4)
        if refusal is None:
            return written
        if written:
            for part, _ in calls:  # whether the writer repeats the call or not, steps are amiss
                if part.streams is not None:
                    self._actors[part.shard].end_episode.remote(part.streams)
            refusal.add_note(f"Shards {[part.shard for part, _ in written]} kept their rows.")
        raise refusal

    def end_episode(self, streams: Any, deadline: Deadline) -> None:
        count = len(self._actors)
        targets: Mapping[int, Any] = dict.fromkeys(range(count))
        if streams is not None:
            named = as_streams(streams).reshape(-1)
            targets = dict.fromkeys(range(count) if 0 in named else (named % count).tolist(), named)
        with self._lock:
            if streams is None or 0 in named:
                self._spread = self._spread.after(0, ended=True)
            calls = {i: self._actors[i].end_episode.remote(own) for i, own in targets.items()}
        for shard in calls.keys() - deadline.answers(calls).keys():
            self._numbers[shard] += 1  # if it was only out of reach, the gap makes it cut


def _episode_ends(rows: dict[str, Any], flags: list[str], count: int) -> np.ndarray:
    """bool `[count]`: every agent has a flag. None has, if the buffers will refuse the flags."""
    try:
        rows = with_axis_of_agents(rows, flags[0], flags[1:], 1)
        given = [np.asarray(rows[name], bool).reshape(count, -1) for name in flags if name in rows]
        return np.asarray(functools.reduce(np.logical_or, given).all(1))
    except (TypeError, ValueError):
        return np.zeros(count, bool)


def as_streams(streams: Any) -> np.ndarray:
    numbers = as_integers("streams", streams, torch.device("cpu")).numpy()
    if (numbers < 0).any():
        raise ValueError(f"streams must not be negative, got {numbers.min()}")
    return numbers
