"""The owner of the rows, their ids and the priority columns.

A change is planned first, which may refuse it, and then carried out by a function that can run
twice. An interrupt therefore never leaves half a row: the function is run again.
"""

import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlblocks.checks import flag, not_among, whole_number
from rlblocks.free_memory import require_room
from rlblocks.kernels import choose_kernels
from rlblocks.kernels.indexing import take
from rlblocks.kernels.structures import MIX_1, NO_ID, Ledger
from rlblocks.memory import require_float64, usable_device
from rlblocks.table.columns import Column, as_priorities
from rlblocks.table.episodes import Episodes
from rlblocks.table.faults import Faults
from rlblocks.table.fields import Field, copied
from rlblocks.table.nesting import Key
from rlblocks.table.rows import Rows, digest
from rlblocks.table.schema import Schema, read_declarations
from rlblocks.table.slots import placed_slots
from rlblocks.table.storage import Storage

_CHUNK = 2**16


class Index(Protocol):
    """Something derived from the table that a block looks up. It is rebuilt, never saved."""

    reads: frozenset[str]
    """The columns and fields that it depends on."""

    def update(self, store: "Store", slots: Tensor) -> None:
        """Catches up with `slots`, which may repeat and may be the spare slot."""

    def clear(self) -> None: ...


AnIndex = TypeVar("AnIndex", bound=Index)


class Store:
    def __init__(
        self,
        capacity: int,
        priorities: Mapping[str, Callable[..., Any]] | None = None,
        device: torch.device | str = "cpu",
        seed: int | None = None,
        backend: str = "auto",
        fields: Mapping[str, Any] | None = None,
        directory: str | os.PathLike[str] | None = None,
        reward: str = "reward",
        copy_objects: bool = True,
    ) -> None:
        self.capacity = whole_number("capacity", capacity)
        self.device = usable_device(device)
        require_float64(self.device)
        self.kernels = choose_kernels(backend, self.device)
        self.eager = self.device.type == "cpu"  # whether values can be looked at, and raised on
        self.declared, self.reward = read_declarations(fields), reward
        self.copy_objects = flag("copy_objects", copy_objects)
        self.directory = _usable_directory(directory, self.device)
        assigners = checked_assigners(priorities)
        seed = usable_seed(seed)
        require_room(self.capacity * (20 + 17 * len(assigners)), self.device)
        self.ledger = Ledger(self.capacity, self.device)
        self.ledger.key.fill_(digest(("key", seed)))
        self.ledger.draws.fill_(digest(("draws", seed)))
        self.columns = {n: Column(n, a, self.capacity, self.device) for n, a in assigners.items()}
        self.faults = Faults(self.device)
        self.schema: Schema | None = None
        self.storage = self.new_storage({})
        self.episodes: Episodes | None = None
        self.indexes: dict[Hashable, Any] = {}
        self.id_bound = self.capacity  # above every id so far, and known without the device
        self.unfinished: tuple[Callable[..., None], tuple[Any, ...]] | None = None

    def new_storage(self, fields: dict[Key, Field]) -> Storage:
        packed = self.kernels.PACKS_ROWS
        return Storage(fields, self.capacity + 1, self.device, packed, self.directory)

    def column(self, name: str) -> Column:
        if name not in self.columns:
            reason = not_among("priority column", name, self.columns)
            raise ValueError(f"{reason} (columns come from priorities={{name: assigner}})")
        return self.columns[name]

    def index(self, kind: Callable[..., AnIndex], *settings: Hashable) -> AnIndex:
        """The table's one `kind(store, *settings)`, built on first use."""
        index = self.indexes.get((kind, settings))
        if index is None:
            index = kind(self, *settings)
            self.rebuild(index)
            self.indexes[kind, settings] = index
        return index

    # Writing

    def parse(self, data: Any, single: bool = False) -> Rows:
        """Checks rows against the fields. The priorities that they carry are not yet screened."""
        schema = self.schema or Schema.infer(data, single, self.declared, self.columns, self.reward)
        leaves, carried, count = schema.parse(data, single)
        for key in schema.objects:
            leaves[key] = self.own(leaves[key])
        rows = Rows(self, leaves, schema.fields, count)
        rows.schema, rows.single = schema, single
        if carried:
            rows.carried = {n: as_priorities(n, v, self.device) for n, v in carried.items()}
            for name, values in rows.carried.items():
                if values.shape not in ((count,), (count, 1), () if single else (count,)):
                    shape = list(values.shape)
                    raise ValueError(f"priority {name!r} must have shape [{count}], got {shape}")
            rows.carried = {name: values.view(count) for name, values in rows.carried.items()}
        return rows

    def own(self, objects: np.ndarray) -> np.ndarray:
        """Objects that cross the buffer's edge, as copies unless the user wants references."""
        return copied(objects) if self.copy_objects else objects

    def screen_carried(self, rows: Rows) -> None:
        carried = dict(rows.carried)
        for name, values in rows.carried.items():
            bad = self.columns[name].screen(self, values, rows.mask)
            if bad is not None:
                carried[name], rows.partly_carried = values.masked_fill(bad, math.nan), True
        rows.carried = carried

    def write(
        self, rows: Rows, eviction: Any, then: Callable[[Tensor], None] | None = None
    ) -> Tensor:
        """Assigns, places and writes `rows`. `then(ids)` is carried out with the write."""
        storage = self.storage
        try:
            if self.schema is None and storage.fields != rows.fields:  # blocks may read them
                self.storage = self.new_storage(rows.fields)
            if rows.count:
                if self.columns:
                    self._assign(rows)
                wanted = placed_slots(self, eviction, rows)
                in_order = getattr(eviction, "keeps_order", False)
                slots, ids, note = self.kernels.admit(self.ledger, rows, wanted, in_order)
            else:
                slots = ids = note = self.ledger.ids.new_empty(0)
        except BaseException:
            self.storage = storage
            raise
        self.commit(self._carry_out, rows, slots, ids, note, then)
        return ids

    def _assign(self, rows: Rows) -> None:
        priorities = rows.priorities = {}
        for name, column in self.columns.items():
            priorities[name] = column.first_priorities(self, rows)
        rows.column, rows.salt = "", 0

    def _carry_out(self, rows: Rows, slots: Tensor, ids: Tensor, note: Any, then: Any) -> None:
        self.schema = rows.schema
        if rows.count:
            kernels, ledger = self.kernels, self.ledger
            self.id_bound += self.capacity
            kernels.write_rows(self.storage, slots, rows, note[0])
            for name, values in rows.priorities.items():
                column = self.columns[name]
                kernels.set_priorities(ledger, column.values, column.highest, slots, values, True)
            if self.episodes is not None:
                kernels.mark(self.episodes.links, slots, *rows.marks)
            kernels.stamp(ledger, slots, ids, note)
            if self.indexes or self.episodes is not None:
                self.reindex(slots, True)
        if then is not None:
            then(ids)

    def reindex(self, slots: Tensor, fresh: bool) -> None:
        """After `fresh` rows were written, or older ones were marked as ending an episode."""
        for touched in (
            (slots,) if self.episodes is None else self.episodes.update(self, slots, fresh)
        ):
            for index in self.indexes.values():
                index.update(self, touched)

    def commit(self, change: Callable[..., None], *arguments: Any) -> None:
        try:
            self.unfinished = change, arguments
            change(*arguments)
            self.unfinished = None
        except BaseException:
            self.finish()  # now, before the caller reuses its arrays; else at the next call
            raise

    def finish(self) -> None:
        """Completes an interrupted change."""
        if self.unfinished is not None:
            change, arguments = self.unfinished
            change(*arguments)
            self.rebuild()
            self.unfinished = None

    def rebuild(self, only: Index | None = None) -> None:
        """Derives one index anew, or everything that is derived."""
        indexes = list(self.indexes.values()) if only is None else [only]
        for index in indexes:
            index.clear()
        if only is None and self.episodes is not None:
            self.episodes.clear()
        if self.storage.keys:
            for slots in self._held_chunks():
                if only is None:
                    self.reindex(slots, True)
                else:
                    only.update(self, slots)

    def _held_chunks(self) -> Iterator[Tensor]:
        """The held slots, each step after the one before it: a ring starts at its oldest row.

        Off the CPU, followed by the spare slot in place of each empty one.
        """
        ledger = self.ledger
        count = int(ledger.size) if self.eager else self.capacity
        first = (ledger.arrived - ledger.origin) % self.capacity
        for start in range(0, count, _CHUNK):
            order = ledger.ramp(min(_CHUNK, count - start)) + start
            slots = (order + first) % ledger.size.clamp(min=1)
            yield slots.masked_fill_(order >= ledger.size, self.capacity)

    def empty(self) -> None:
        """Forgets every row, but no id. Part of a change."""
        ledger = self.ledger
        beyond = (ledger.ids[:-1].max() // self.capacity + 1) * self.capacity
        ledger.id_floor.clamp_(min=beyond)
        ledger.ids.fill_(NO_ID)
        ledger.arrivals.fill_(-1)
        for counter in (ledger.size, ledger.arrived, ledger.origin):
            counter.zero_()
        ledger.key.copy_((ledger.draws + ledger.id_floor) * MIX_1)  # new, yet the same if run twice
        self.id_bound += self.capacity
        for column in self.columns.values():
            column.highest.fill_(1)
            column.refreshed.zero_()
        for objects in self.storage.objects.values():
            objects.fill(None)
        self.rebuild()

    # Reading

    def step_slots(self) -> Tensor:
        """The slots that hold a step, oldest first. Waits for the device."""
        slots = self.ledger.arrivals[: int(self.ledger.size)].argsort()
        if self.episodes is None or self.episodes.steps is None:
            return slots
        return slots[self.episodes.steps.flags[slots]]

    def step_count(self) -> int:
        steps = self.episodes.steps if self.episodes else None
        return int(self.ledger.size if steps is None else steps.count())

    def ages(self, slots: Tensor) -> Tensor:
        return self.ledger.arrived - 1 - self.ledger.arrivals[slots]

    def drawable_count(self) -> Tensor:
        return self.ledger.size if self.episodes is None else self.episodes.drawable.count()

    def read(
        self, slots: Tensor, keys: tuple[Key, ...] | None = None
    ) -> tuple[dict[Key, Any], Tensor]:
        """Copies of the fields, all by default, at contiguous `slots` of any shape; and the ids."""
        storage = self.storage
        keys = storage.keys if keys is None else keys
        if not storage.objects:
            return self.kernels.gather_rows(storage, self.ledger, slots, keys)
        numeric = tuple(key for key in keys if key not in storage.objects)
        values, ids = self.kernels.gather_rows(storage, self.ledger, slots, numeric)
        return {
            k: values[k] if k in values else self.own(take(storage[k], slots)) for k in keys
        }, ids


def checked_assigners(priorities: Any) -> Mapping[str, Callable[..., Any]]:
    if not isinstance(priorities, Mapping | None):
        raise TypeError(f"priorities must map column names to assigners, got {priorities!r}")
    for name, assigner in (priorities or {}).items():
        if not isinstance(name, str) or not callable(assigner) or isinstance(assigner, type):
            raise TypeError(
                "priorities must map names to assigners such as SurprisePriority() or a function "
                f"of (rows, table), got {name!r}: {assigner!r}"
            )
    return dict(priorities or {})


def usable_seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return whole_number("seed", seed, least=-(2**63))


def _usable_directory(directory: Any, device: torch.device) -> Path | None:
    if directory is None:
        return None
    if device.type != "cpu":
        raise ValueError(
            f'directory= keeps rows on the host: use device="cpu", deliver_to="{device}"'
        )
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot keep rows in {directory}: {error.strerror}") from error
    return Path(directory).resolve()
