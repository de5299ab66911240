"""The actor that holds one buffer.

Each life of a shard adds its own offset to the buffer's ids, above all that earlier lives handed
out. So an old id finds no new row, and no bits are set aside for restarts that never happen.
"""

import contextlib
import math
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlblocks import FIFO, FrameStack, SliceSampler, TimeFields, UniformSampler, routing
from rlblocks.batch import Batch
from rlblocks.blocks.mixed import draw_part
from rlblocks.distributed import union
from rlblocks.distributed.cluster import Deadline, ray
from rlblocks.distributed.wire import pack
from rlblocks.view import TableView

_FOR_EVER = 1e9  # seconds. A shard waits for the coordinator; its callers have their own limit.


class Traits(NamedTuple):
    capacity: int | None
    columns: list[str]
    tracks_episodes: bool
    time_fields: TimeFields
    declared_fields: dict[str, Any]
    is_fifo: bool
    stacks: tuple[FrameStack, ...]
    has_other_sampler: bool  # than a uniform one, or one that tells its masses


class Status(NamedTuple):
    life: int
    size: int
    drawable: int
    mass: float  # the shard's claim on a batch
    least: float  # the least mass of a row, if weights are scaled by that; else infinite
    totals: dict[Any, float]  # that a plan needs


class Draw(NamedTuple):
    batch: Batch
    chances: Any = None  # each row's probability within the shard, if the sampler tells its masses
    beta: float = 0.0
    peaks: tuple[float, float] = 1.0, 1.0  # the largest weight to expect: here, and as it was given


class Shard:
    def __init__(self, factory: Callable[[int], Any], index: int, count: int, coordinator: str):
        self._factory, self._index, self._count = factory, index, count
        # By name: Ray does not promise to restart an actor that has a handle among its arguments.
        self._coordinator = ray.get_actor(coordinator)
        self._numbers: dict[str, int] = {}  # of each writer's last write
        self._streams: dict[int, int] = {}  # the buffer's number for each of the set's
        self._staged: Any = None
        self._written_to = False
        self._error: Exception | None = None
        try:
            self._buffer = self._build()
            record, settings = self._begin(loaded=False)
        except Exception as error:  # kept for callers: Ray would report only a dead actor
            self._error = error
            return
        if record.checkpoint is not None:
            try:
                self._buffer = self._restored(record.checkpoint, record.trusted)
            except (OSError, ValueError) as error:
                self._tell("unreadable", str(error))
        self.set_sampler(settings)
        threading.Thread(target=self._report, daemon=True).start()

    def _build(self) -> Any:
        buffer = self._factory(self._index)
        for method in ("extend", "sample", "update_items", "__len__"):
            if not hasattr(buffer, method):
                kind = type(buffer).__name__
                raise TypeError(f"the factory must return a buffer with {method}, got {kind}")
        return buffer

    def _tell(self, method: str, *arguments: Any) -> Any:
        submit = getattr(self._coordinator, method).remote
        return Deadline(_FOR_EVER).ask_coordinator(lambda: submit(self._index, *arguments))

    def _begin(self, loaded: bool) -> Any:
        record, settings = self._tell("begin", loaded, secrets.token_hex(8))
        self._offset = self._reserved = record.reserved
        self._progress = record.life, 0  # and rows written; one value, as a thread reads it
        return record, settings

    def _report(self) -> None:
        reported = None
        while True:
            time.sleep(0.1)
            if reported != self._progress:
                reported = self._progress
                self._tell("note", *reported)

    def _outer(self, ids: Any) -> Tensor:
        """The buffer's ids as ids of the set, reserved before anyone sees them."""
        ids = routing.as_ids(ids).cpu()
        bound = int(ids.max()) + 1 if ids.numel() else 0
        room = routing.most_id(self._count) + 1 - self._offset
        if bound > room:
            raise OverflowError(f"shard {self._index} has used up its ids")
        if self._offset + bound > self._reserved:
            reserved = self._offset + min(bound + bound // 8 + 2**30, room)  # ahead, so rarely
            self._tell("reserve", self._progress[0], reserved)
            self._reserved = reserved
        ids = torch.where(ids < 0, -1, ids + self._offset)
        return routing.outer_ids(ids, self._index, self._count)

    @property
    def _table(self) -> TableView | None:
        table = getattr(self._buffer, "table", None)
        return table if isinstance(table, TableView) else None

    @property
    def _prioritized(self) -> bool:
        return hasattr(getattr(self._buffer, "sampler", None), "total_mass")

    @property
    def _has_other_sampler(self) -> bool:
        sampler = getattr(self._buffer, "sampler", None)
        if sampler is None or self._table is None or self._prioritized or self._count == 1:
            return False
        by_start = type(sampler) is SliceSampler and sampler.by == "start"
        return not (by_start or type(sampler) is UniformSampler)

    def _require_start(self) -> None:
        if self._error is not None:
            raise self._error

    def traits(self) -> Traits:
        self._require_start()
        buffer = self._buffer
        return Traits(
            getattr(buffer, "capacity", None),
            list(getattr(buffer, "columns", ())),
            getattr(buffer, "tracks_episodes", False),
            getattr(buffer, "time_fields", TimeFields()),
            dict(getattr(buffer, "declared_fields", {})),
            isinstance(getattr(buffer, "eviction", None), FIFO),
            tuple(each for each in getattr(buffer, "readers", ()) if isinstance(each, FrameStack)),
            self._has_other_sampler,
        )

    def status(self, plan: union.Plan | None = None) -> Status:
        self._require_start()
        size, table = len(self._buffer), self._table
        drawable = size if table is None else int(table.drawable_count)
        mass, least = float(drawable), math.inf
        if self._prioritized:
            mass, least = map(float, self._buffer.sampler.total_mass(self._buffer.table))
        totals = {} if plan is None else union.totals_of(self._buffer.table, plan)
        return Status(self._progress[0], size, drawable, mass, least, totals)

    # Writing

    def fix_fields(self, row: Any) -> None:
        """Checks one row against the fields, or fixes them by it, without keeping it."""
        if self._table is None:
            return
        if self._written_to or len(self._buffer):
            self._buffer.extend(row, mask=[False])
        else:
            self._buffer.extend(row)
            self._buffer.clear()
            self._written_to = True

    def extend(
        self, rows: Any, streams: Any, count: int, writer: str, number: int, awaited: bool
    ) -> Any:
        """`streams` are the set's. `rows` may be an `Episode`."""
        self._require_start()
        if number != self._numbers.get(writer, number - 1) + 1:
            self.end_episode(None)  # a write went missing on its way, with steps of some streams
        self._numbers[writer] = number
        try:
            ids = self._buffer.extend(rows, *[] if streams is None else [self._own(streams)])
        except Exception:
            if not awaited and streams is not None:  # the writer has gone on to later steps
                with contextlib.suppress(ValueError):
                    self.end_episode(streams)
            raise
        self._progress, self._written_to = (self._progress[0], self._progress[1] + count), True
        return pack(self._outer(ids)) if awaited else None

    def _own(self, streams: np.ndarray) -> np.ndarray:
        """Numbered as they first come, as stream 0 may visit any shard."""
        named, places = np.unique(streams, return_inverse=True)
        own = [self._streams.setdefault(stream, len(self._streams)) for stream in named.tolist()]
        return np.array(own)[places]

    def end_episode(self, streams: Any) -> None:
        if streams is not None:
            streams = [self._streams[s] for s in set(streams.tolist()) & self._streams.keys()]
        if streams != [] and hasattr(self._buffer, "end_episode"):
            self._buffer.end_episode(streams)

    def update_items(self, ids: Any, values: Any) -> None:
        """Gets the whole update, so that a bad value in it is refused by every shard alike."""
        ids = routing.inner_ids(routing.as_ids(ids), self._index, self._count)
        ids = (ids - self._offset).clamp(min=-1)
        if self._table is not None:
            self._buffer.update_items(ids, values)
        elif update := routing.own_update(ids, values):
            self._buffer.update_items(*update)

    def set_sampler(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if not hasattr(self._buffer.sampler, name):
                raise AttributeError(f"{self._buffer.sampler} has no setting {name!r}")
            setattr(self._buffer.sampler, name, value)

    # Reading

    def sample(self, count: int) -> Draw | None:
        status = self.status()
        if not status.drawable:  # it has restarted since the learner asked
            return None
        if self._has_other_sampler:
            part = _Part(self._buffer.sampler)
            return Draw(self._packed(self._buffer.sample(count, part)), peaks=part.peaks)
        batch = self._buffer.sample(count)
        if not self._prioritized:
            return Draw(self._packed(batch))
        sampler = self._buffer.sampler
        chances = sampler.mass_of(self._buffer.table, batch.ids) / status.mass
        return Draw(self._packed(batch), pack(chances), sampler.beta)

    def draw(self, plan: union.Plan, source: union.Source, count: int) -> tuple[Batch, Any] | None:
        """Rows for a pool, and what the plan wants to know of them."""
        values = {}

        def sampler(count: int, table: TableView) -> tuple[Tensor, None]:
            slots = union.draw_by(source, count, table)
            values.update(union.values_of(table, plan, slots))
            return slots, None

        if not self.status().drawable:
            return None
        return self._packed(self._buffer.sample(count, sampler)), pack(values)

    def choose(self, count: int, pool: union.Pool) -> union.Choice:
        return union.choose(self._buffer.sampler, count, pool, self._buffer.table)

    def contents(self) -> Batch:
        return self._packed(self._buffer.contents())

    def _packed(self, batch: Batch) -> Batch:
        weights = torch.as_tensor(batch.weights, dtype=torch.float32)
        return pack(Batch(batch.fields, self._outer(batch.ids), weights))

    # Checkpoints

    def save(self, file: str) -> tuple[tuple[int, int], int]:
        self._buffer.save(file)
        return self._progress, self._reserved

    def stage(self, file: str | None, trusted: bool = False) -> None:
        """Loads beside the buffer in use, so that a set loads whole or not at all."""
        self._staged = None if file is None else self._restored(file, trusted)

    def adopt(self) -> None:
        if self._staged is not None:  # else it has restarted, from that very file
            self._begin(loaded=True)
            self._buffer, self._staged, self._written_to = self._staged, None, False

    def _restored(self, file: str, trusted: bool) -> Any:
        buffer = self._build()
        if self._table is None:
            buffer.load(file)
        else:
            buffer.load(file, trusted)
        if hasattr(buffer, "end_episode"):
            buffer.end_episode()  # the streams have moved on since the save
        return buffer


class _Part:
    """A sampler whose weights average 1, as it has scaled them within one shard only."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.peaks = sampler, (1.0, 1.0)
        self.slice_reader = getattr(sampler, "slice_reader", None)

    def __call__(self, count: int, table: TableView) -> tuple[Tensor, Tensor | None]:
        given = []

        def noting(count: int, table: TableView) -> Any:
            slots, weights = self.sampler(count, table)
            given.append(weights)
            return slots, weights

        slots, weights, largest = draw_part(noting, count, table)
        if largest is not None:
            self.peaks = float(largest), float(torch.as_tensor(given[-1]).max())
        return slots, weights
