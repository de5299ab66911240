"""What a table holds. Views, indexes and plans read it, and only its `Table` changes it."""

import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.checks import flag, not_among
from rlblocks.extras import import_extra
from rlblocks.kernels import choose_kernels
from rlblocks.kernels.streams import Stage, Streams
from rlblocks.kernels.structures import NO_ID, REMOVED, Ledger, Links, Reach, SlotSet
from rlblocks.state.columns import FINITE, Column
from rlblocks.state.faults import Faults
from rlblocks.state.graphs import Graphs
from rlblocks.state.indexes import SLOTS_AT_ONCE, AnIndex, Indexes
from rlblocks.state.seeds import digest, usable_seed
from rlblocks.state.steps import Steps
from rlblocks.state.time_fields import TimeFields
from rlblocks.storage.arrays import Storage
from rlblocks.storage.devices import require_float64, usable_device
from rlblocks.storage.fields import Field
from rlblocks.storage.free_memory import require_room
from rlblocks.storage.inputs import as_integers, as_reals
from rlblocks.storage.memory import Twinned
from rlblocks.storage.nesting import Key
from rlblocks.storage.schema import Schema, read_declarations


class State(Twinned):
    """Attributes:
    on_host: Whether values can be looked at, and raised on, without waiting for a device.
    joins_steps: Whether a row depends on the steps around it, or slots are linked.
    schema: The fields of incoming steps, once the first has fixed them.
    steps: The rows.
    links: Between slots, where steps are joined on read.
    stage, waiting: Where steps wait to be joined on write, and those steps.
    drawable, freed: The slots that a sampler may return, and those whose rows were removed.
        Neither exists until it is needed.
    gate: The flags of `drawable`, unless every written slot is drawable.
    rows_exposed: Whether a view of the rows was handed out, which may come back as input.
    in_ring_order: Whether every row so far took the oldest one's slot.
    has_rows: Off the CPU, whether a write has certainly left a row.
    """

    def __init__(
        self,
        capacity: int,
        priorities: Mapping[str, Callable[..., Any]],
        device: torch.device | str,
        seed: int | None,
        backend: str,
        *,
        reach: Reach | None,
        shares_frames: bool,
        joins_steps: bool,
        fields: Mapping[str, Any] | None,
        directory: str | os.PathLike[str] | None,
        compress: Collection[str],
        time: TimeFields,
        max_streams: int,
        copy_objects: bool,
    ) -> None:
        """With a `reach`, slots are linked, and a row is drawable while that much is held."""
        self.capacity, self.device = capacity, usable_device(device)
        require_float64(self.device)
        self.kernels = choose_kernels(backend, self.device)
        self.on_host = self.device.type == "cpu"
        self.declared = read_declarations(fields, self.device)
        self.time, self.max_streams = time, max_streams
        self.joins_steps = joins_steps
        self.copy_objects = flag("copy_objects", copy_objects)
        self.directory = _usable_directory(directory, self.device)
        self.compress = _usable_compression(compress, self.device)
        seed = usable_seed(seed)
        require_room(capacity * (20 + 17 * len(priorities)), self.device)
        self.ledger = Ledger(capacity, self.device)
        self.ledger.key.fill_(digest(("key", seed)))
        self.ledger.draws.fill_(digest(("draws", seed)))
        # For a refused call to take its random numbers back, which a device cannot.
        self.draws = self.ledger.draws.numpy() if self.on_host else np.zeros((), np.int64)
        self._size: Any = self.ledger.size.numpy() if self.on_host else self.ledger.size
        self.columns = {n: Column(n, a, capacity, self.device) for n, a in priorities.items()}
        self.faults, self.graphs = Faults(self.device, time), Graphs(self.ledger)
        self.links: Links | None = None
        self.drawable: SlotSet | None = None
        self.freed: SlotSet | None = None
        self.gate: Tensor | None = None
        if reach is not None:
            self.drawable = self.new_set()
            self.links = Links(self.ledger, reach, shares_frames, self.drawable)
            self.gate = self.drawable.flags
        self.schema: Schema | None = None
        self.steps = self.new_steps({}, {})
        self.streams = Streams(self.device)
        self.stage: Stage | None = None
        self.waiting = self.steps
        self.indexes = Indexes()
        self.rows_exposed, self.in_ring_order, self.has_rows = False, True, False
        self.id_bound = capacity  # above every id so far, but for those that a graph issued

    def __reduce__(self) -> tuple[Any, ...]:
        """Kernels borrow a table's memory, so only its buffer can copy it."""
        return Detached, ()

    def new_steps(
        self, fields: Mapping[Key, Field], frames: Mapping[Key, Key], pairs: Mapping[Key, Key] = {}
    ) -> Steps:
        """Room for rows of `fields`, of which `frames` are not stored, and `pairs` once."""
        stored = {key: field for key, field in fields.items() if key not in frames}
        layout = self.device, self.kernels.PACKS_ROWS, self.directory, self.compress
        return Steps(
            Storage(
                stored,
                self.capacity + 1,
                *layout,
                bool(self.links and self.links.reach.after),
                pairs,
            ),
            fields,
            kernels=self.kernels,
            copy_objects=self.copy_objects,
            ledger=self.ledger,
            links=self.links,
            frames=frames,
        )

    def new_set(self) -> SlotSet:
        return SlotSet(self.capacity, self.kernels.fan_out(self.capacity, self.device), self.device)

    def drawable_set(self) -> SlotSet:
        if self.drawable is not None:
            return self.drawable
        self.graphs.refuse_if_recording("build an index")
        drawable = self.new_set()
        for slots in self.written_slots():
            self.kernels.mark_held(self.ledger, drawable, slots, True)
        if not self.graphs.write:  # which would not keep it current
            self.drawable = drawable
        return drawable

    def column(self, name: str) -> Column:
        if name not in self.columns:
            reason = not_among("priority column", name, self.columns)
            raise ValueError(f"{reason} (columns come from priorities={{name: assigner}})")
        return self.columns[name]

    def as_integers(self, name: str, values: Any) -> Tensor:
        """`values` as contiguous int64 on the device. Raises `TypeError` for other numbers."""
        ready = self.kernels.are_integers(values, self.device)
        return values if ready else as_integers(name, values, self.device)

    def as_reals(self, name: str, values: Any) -> Tensor:
        """`values` as contiguous float32 or float64 on the device, without gradients."""
        ready = self.kernels.are_reals(values, self.device)
        return values if ready else as_reals(name, values, self.device)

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
        """The table's one `kind(state, *settings)`, built on first use."""
        return self.indexes.get(self, kind, settings)

    def written_slots(self) -> Iterator[Tensor]:
        """In parts. Off the CPU, the spare slot stands in for each of the others."""
        ledger = self.ledger
        count = int(ledger.size) if self.on_host else self.capacity
        for start in range(0, count if self.steps.keys else 0, SLOTS_AT_ONCE):
            slots = ledger.ramp(min(SLOTS_AT_ONCE, count - start)) + start
            yield slots.masked_fill_(slots >= ledger.size, self.capacity)

    def highest_id(self) -> Tensor:
        """int64 `[]`: of any row so far. Takes a pass over the slots."""
        ids = self.ledger.ids[:-1]
        return (ids if self.freed is None else torch.where(ids < NO_ID, ids ^ REMOVED, ids)).max()

    def locate(self, ids: Any) -> Tensor:
        """Slots shaped like `ids`; the spare slot for -1 and for rows that have left."""
        ids = self.as_integers("ids", ids)
        flat = ids if ids.ndim == 1 else ids.view(-1)
        slots, all_held = self.kernels.locate(self.ledger, flat)
        if self.on_host and not all_held:
            bound = min(self.id_bound, 2**63 - 1)
            position = self.kernels.first_outside(flat, -1, bound)
            if position >= 0:  # perhaps from a graph, or what `table.ids` has for an empty slot
                bound = max(bound, int(self.highest_id()), int(self.ledger.least_new_id))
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

    def is_known_to_have_rows(self) -> bool:
        """Without a look at the device. A graph may empty the table, or outlive its rows."""
        doubt = self.graphs.recording or self.graphs.write or self.gate is not None
        return not doubt and self.has_rows

    def has_any_to_draw(self) -> Tensor:
        """bool `[]`."""
        return (self.ledger.size if self.gate is None else self.drawable_set().tree.sums[-1]).any()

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
