"""The owner of the rows, their ids and links, the priority columns, and the indexes over them.

A change is planned first, which may refuse it, and then carried out by a function that can run
twice. An interrupt or a failure therefore never leaves half a row: the function is run again.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlblocks.checks import flag, not_among
from rlblocks.extras import import_extra
from rlblocks.kernels import choose_kernels
from rlblocks.kernels.structures import MIX_1, NO_ID, REMOVED, Ledger, Links, Reach, SlotSet
from rlblocks.storage.arrays import Storage
from rlblocks.storage.devices import require_float64, usable_device
from rlblocks.storage.fields import Field
from rlblocks.storage.free_memory import require_room
from rlblocks.storage.inputs import as_integers
from rlblocks.storage.nesting import Key
from rlblocks.storage.schema import Schema, read_declarations
from rlblocks.table.columns import FINITE, Column
from rlblocks.table.faults import Faults
from rlblocks.table.seeds import digest, usable_seed
from rlblocks.table.steps import Steps

_SLOTS_AT_ONCE = 2**15  # torch's index updates take up to a kilobyte a slot
_ONLY_INDEXES = (lambda: None), ()  # what is left of a change that has run


class Index(Protocol):
    """Something derived from the table that blocks look up. It is rebuilt, never saved."""

    reads: frozenset[str]
    """The columns and fields that it depends on."""

    def update(self, store: "Store", slots: Tensor, moved: bool) -> None:
        """Catches up with `slots`, which may repeat and may be the spare slot.

        `moved` is false if only their priorities or fields have changed.
        """

    def clear(self) -> None: ...


AnIndex = TypeVar("AnIndex", bound=Index)


class Store:
    """Attributes:
    on_host: Whether values can be looked at, and raised on, without waiting for a device.
    drawable, freed: The slots that a sampler may return, and those whose rows were removed.
        Neither exists until it is needed.
    gate: The flags of `drawable`, unless every written slot is drawable.
    changes: The slots that blocks with `on_change` have yet to hear of; `None` if none listens.
    exposed: Whether a view of the rows or columns was handed out, which may come back as input.
    rows_exposed: Whether one of the rows was.
    in_ring_order: Whether every row so far took the oldest one's slot.
    """

    def __init__(
        self,
        capacity: int,
        priorities: Mapping[str, Callable[..., Any]],
        device: torch.device | str,
        seed: int | None,
        backend: str,
        *,
        fields: Mapping[str, Any] | None = None,
        directory: str | os.PathLike[str] | None = None,
        compress: Collection[str] = (),
        reward: str = "reward",
        copy_objects: bool = True,
    ) -> None:
        self.capacity, self.device = capacity, usable_device(device)
        require_float64(self.device)
        self.kernels = choose_kernels(backend, self.device)
        self.on_host = self.device.type == "cpu"
        self.declared, self.reward = read_declarations(fields), reward
        self.copy_objects = flag("copy_objects", copy_objects)
        self.directory = _usable_directory(directory, self.device)
        self.compress = _usable_compression(compress, self.device)
        seed = usable_seed(seed)
        require_room(capacity * (20 + 17 * len(priorities)), self.device)
        self.ledger = Ledger(capacity, self.device)
        self.ledger.key.fill_(digest(("key", seed)))
        self.ledger.draws.fill_(digest(("draws", seed)))
        # So that a refused call can take its random numbers back. A device's cannot be read.
        self.draws: Any = self.ledger.draws.numpy() if self.on_host else None
        self._size: Any = self.ledger.size.numpy() if self.on_host else self.ledger.size
        self.columns = {n: Column(n, a, capacity, self.device) for n, a in priorities.items()}
        self.faults = Faults(self.device)
        self.links: Links | None = None
        self.drawable: SlotSet | None = None
        self.freed: SlotSet | None = None
        self.gate: Tensor | None = None
        self.schema: Schema | None = None
        self.steps = self.new_steps({}, {})
        self.indexes: dict[Any, Any] = {}
        self.changes: list[Tensor] | None = None
        self.exposed, self.rows_exposed, self.in_ring_order = False, False, True
        self.id_bound = capacity  # above every id so far, and known without the device
        self.stream_calls = 0  # that began to write, cut or clear the streams
        self.unfinished: tuple[Callable[..., Any], tuple[Any, ...]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Kernels know a table by its addresses, so only its buffer can copy it."""
        return Detached, ()

    def new_steps(self, fields: Mapping[Key, Field], frames: Mapping[Key, Key]) -> Steps:
        """Room for rows of `fields`, of which `frames` are not stored."""
        stored = {key: field for key, field in fields.items() if key not in frames}
        layout = self.device, self.kernels.PACKS_ROWS, self.directory, self.compress
        return Steps(
            Storage(
                stored, self.capacity + 1, *layout, bool(self.links and self.links.reach.after)
            ),
            fields,
            copy_objects=self.copy_objects,
            ids=self.ledger.ids,
            positions=self.links.positions if self.links else None,
            links=self.links,
            frames=frames,
        )

    def new_set(self) -> SlotSet:
        return SlotSet(self.capacity, self.kernels.fan_out(self.capacity), self.device)

    def link_steps(self, reach: Reach, shares_frames: bool) -> Links:
        """Makes an empty table keep links, and draw only the rows whose `reach` is held."""
        self.drawable = self.new_set()
        self.links = Links(self.ledger, reach, shares_frames, self.drawable)
        self.gate = self.drawable.flags
        return self.links

    def drawable_set(self) -> SlotSet:
        if self.drawable is None:
            drawable = self.new_set()
            for slots in self._written_slots():
                self.kernels.mark_held(self.ledger, drawable, slots, True)
            self.drawable = drawable
        return self.drawable

    def allow_holes(self) -> None:
        """Prepares for empty slots among the written ones, which costs every later call a
        little."""
        self.gate = self.drawable_set().flags
        self.freed = self.freed or self.new_set()

    def column(self, name: str) -> Column:
        if name not in self.columns:
            reason = not_among("priority column", name, self.columns)
            raise ValueError(f"{reason} (columns come from priorities={{name: assigner}})")
        return self.columns[name]

    def screen(
        self, column: Column, values: Tensor, mask: Tensor | None = None, only_finite: bool = False
    ) -> Tensor | None:
        """On the CPU, raises `ValueError` for a bad priority. Elsewhere counts and flags the
        bad."""
        least = -FINITE if only_finite else column.least
        if self.on_host:
            position = self.kernels.first_outside(values, least, FINITE)
            if position >= 0:
                needs = "finite and not negative, as a sampler draws by it"
                raise ValueError(
                    f"priority {column.name!r} must be {'finite' if least else needs}; "
                    f"got {values.view(-1)[position].item()} at position {position}"
                )
            return None
        most = torch.finfo(values.dtype).max
        bad = values.clamp(max(least, -most), most) != values
        self.faults.count("priority", bad, mask)
        return bad

    def index(self, kind: Callable[..., AnIndex], *settings: Hashable) -> AnIndex:
        """The table's one `kind(store, *settings)`, built on first use."""
        index = self.indexes.get((kind, settings))
        if index is None:
            index = kind(self, *settings)
            self.fill(index)
            self.indexes[kind, settings] = index
        return index

    # Changes

    def commit(self, change: Callable[..., Tensor | None], *arguments: Any) -> None:
        """Runs `change(*arguments)`, which returns the slots where rows came or went, if any."""
        try:
            self.unfinished = change, arguments
            moved = change(*arguments)
            if moved is not None:
                self.unfinished = _ONLY_INDEXES
                self.reindex(moved)
            self.unfinished = None
        except BaseException:
            try:
                self.finish()
            except BaseException:  # left to the next call, when the caller's arrays may differ
                if self.unfinished is not None:
                    change, given = self.unfinished
                    self.unfinished = change, tree_map_only((Tensor, np.ndarray), _copy, given)
            raise

    def finish(self, with_indexes: bool = True) -> None:
        """Completes an interrupted change."""
        if self.unfinished is not None:
            change, arguments = self.unfinished
            change(*arguments)
            self.unfinished = _ONLY_INDEXES
            if with_indexes:
                self.rebuild()
                self.unfinished = None

    def derives_from_slots(self) -> bool:
        """Whether `reindex` has anything to do."""
        members = self.drawable if self.links is None else self.freed
        return bool(self.indexes) or members is not None or self.changes is not None

    def reindex(self, slots: Tensor) -> None:
        """After rows came to `slots` or left them, or became drawable or ceased to be."""
        if self.links is None and self.drawable is not None:
            self.kernels.mark_held(self.ledger, self.drawable, slots, True)
        if self.freed is not None:
            self.kernels.mark_held(self.ledger, self.freed, slots, False)
        if self.indexes:
            whole = slots.numel() <= _SLOTS_AT_ONCE
            for part in (slots,) if whole else slots.split(_SLOTS_AT_ONCE):
                for index in self.indexes.values():
                    index.update(self, part, True)
        if self.changes is not None:
            self.changes.append(slots)

    def revalue(self, name: str, slots: Tensor) -> None:
        """After a column or field was written at `slots`."""
        for index in self.indexes.values():
            if name in index.reads:
                index.update(self, slots, False)

    def fill(self, index: Index) -> None:
        index.clear()
        for slots in self._written_slots():
            index.update(self, slots, True)

    def rebuild(self) -> None:
        """Derives anew everything that is derived."""
        self.ledger.vouched.clear()
        for derived in (self.drawable, self.freed, *self.indexes.values()):
            if derived is not None:
                derived.clear()
        if self.links is not None:
            self.links.steps.zero_()
            self.links.step_count.zero_()
            for slots in self._written_slots():
                self.kernels.review(self.ledger, self.links, slots)
        for slots in self._written_slots():
            self.reindex(slots)
        if self.changes is not None:
            self.changes = [torch.arange(self.capacity, device=self.device)]

    def _written_slots(self) -> Iterator[Tensor]:
        """In parts. Off the CPU, the spare slot stands in for each of the others."""
        ledger = self.ledger
        count = int(ledger.size) if self.on_host else self.capacity
        for start in range(0, count if self.steps.keys else 0, _SLOTS_AT_ONCE):
            slots = ledger.ramp(min(_SLOTS_AT_ONCE, count - start)) + start
            yield slots.masked_fill_(slots >= ledger.size, self.capacity)

    def highest_id(self) -> Tensor:
        """int64 `[]`: of any row so far. Takes a pass over the slots."""
        ids = self.ledger.ids[:-1]
        return (ids if self.freed is None else torch.where(ids < NO_ID, ids ^ REMOVED, ids)).max()

    def empty(self) -> None:
        """Forgets every row, but no id. Part of a change."""
        ledger = self.ledger
        ledger.id_floor.clamp_(min=(self.highest_id() // self.capacity + 1) * self.capacity)
        ledger.ids.fill_(NO_ID)
        ledger.arrivals.fill_(-1)
        for counter in (ledger.size, ledger.arrived, ledger.origin):
            counter.zero_()
        ledger.key.copy_((ledger.draws + ledger.id_floor) * MIX_1)  # new, yet the same if run twice
        self.id_bound += self.capacity
        self.in_ring_order = True
        for column in self.columns.values():
            column.highest.fill_(1)
            column.refreshed.zero_()
        self.steps.storage.forget()
        if self.links is not None:
            self.links.clear()
        self.rebuild()

    # Looking up

    def locate(self, ids: Any, briefly: bool = False) -> Tensor:
        """Slots shaped like `ids`; the spare slot for -1 and for rows that have left."""
        ids = as_integers("ids", ids, self.device)
        flat = ids if ids.ndim == 1 else ids.view(-1)
        slots, all_held = self.kernels.locate(self.ledger, flat, briefly)
        if self.on_host and not all_held:
            bound = min(self.id_bound, 2**63 - 1)
            position = self.kernels.first_outside(flat, -1, bound)
            if position >= 0:  # perhaps only what `table.ids` has for an empty slot
                empty = (flat == NO_ID) | ((flat < NO_ID) & (flat ^ REMOVED <= bound))
                slots = slots.masked_fill(empty, self.capacity)
                position = self.kernels.first_outside(flat.masked_fill(empty, -1), -1, bound)
            if position >= 0:
                raise ValueError(f"no row of this buffer ever had the id {flat[position].item()}")
        return slots if ids is flat else slots.view(ids.shape)

    def freed_slots(self, count: int) -> Tensor | None:
        """The first `count` slots whose rows were removed, padded with the spare slot."""
        if self.freed is None or (self.on_host and not self.kernels.total(self.freed.tree)):
            return None
        return self.kernels.select(self.freed, self.ledger.ramp(count))

    def step_slots(self) -> Tensor:
        """The slots that hold a step, oldest first. Waits for the device."""
        arrivals = self.ledger.arrivals[: int(self.ledger.size)]
        slots = arrivals.argsort()
        if self.links is not None:
            return slots[self.links.steps[slots]]
        return slots if self.freed is None else slots[arrivals[slots] >= 0]

    def step_count(self) -> int:
        if self.links is None:
            return self.count_drawable()
        return int(self.links.step_count if self.on_host else self.links.steps.sum())

    def ages(self, slots: Tensor) -> Tensor:
        return self.ledger.arrived - 1 - self.ledger.arrivals[slots]

    def drawable_count(self) -> Tensor:
        """int64 `[]`, which may be the table's own counter."""
        return self.ledger.size if self.gate is None else self.drawable_set().count()

    def count_drawable(self) -> int:
        """Waits for the device."""
        if self.gate is None:
            return self._size.item()
        drawable: Any = self.drawable
        return int(self.kernels.total(drawable.tree) if self.on_host else drawable.count())


class Detached:
    """What a block's reference to its table becomes in a copy, until `setup` gives it the new
    one."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ValueError(
            "this is a copy of a view of a table, which has no rows. Copy the buffer itself, and "
            "let a block keep only the table that its setup(table) is given"
        )


def _copy(values: Any) -> Any:
    """Memory may be short: numpy may find some where torch found none, and for a small value."""
    if isinstance(values, Tensor):
        with contextlib.suppress(Exception):
            return values.clone()
        with contextlib.suppress(Exception):
            return torch.from_numpy(values.numpy().copy())
    with contextlib.suppress(Exception):
        return values.copy()
    return values


def _usable_directory(directory: Any, device: torch.device) -> Path | None:
    if directory is None:
        return None
    _require_host("directory", device)
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot keep rows in {directory}: {error.strerror}") from error
    return Path(directory).resolve()


def _usable_compression(compress: Collection[str], device: torch.device) -> Collection[str]:
    if compress:
        _require_host("compress", device)
        import_extra("lz4.block", "compress")
    return compress


def _require_host(option: str, device: torch.device) -> None:
    if device.type != "cpu":
        raise ValueError(
            f'{option}= keeps rows on the host: use device="cpu", deliver_to="{device}"'
        )
