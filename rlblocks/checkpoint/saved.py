"""A saved state, once every part of it has been checked.

Kernels work on raw memory and trust what the table holds, so nothing unchecked may get past here.
Tensors stay in their file, and are looked at a chunk at a time.
"""

import contextlib
import math
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rlblocks.checkpoint.blocks import require_same_blocks, signature
from rlblocks.checkpoint.encoding import CHUNK_BYTES, StoredTensor, is_dense, materialize
from rlblocks.checkpoint.fields import read_fields, stored_fields
from rlblocks.checkpoint.file import FORMAT_VERSION, CheckpointError
from rlblocks.composition import Composition
from rlblocks.indexes.tasks import check_task_field
from rlblocks.kernels.structures import FILLER, STEP
from rlblocks.table.fields import Field, copied
from rlblocks.table.nesting import Key
from rlblocks.time.timeline import Timeline

COUNTERS = ("size", "arrived", "origin", "id_floor", "key", "draws")
_NUMBER, _REAL = Field((), torch.int64), Field((), torch.float64)
_MOST = 2**62  # for a count or an id, so that adding to it cannot overflow


@contextlib.contextmanager
def refusing_damage() -> Iterator[None]:
    """Turns the errors of looking into a malformed state into `CheckpointError`."""
    try:
        yield
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as e:
        raise CheckpointError(f"the checkpoint is damaged: {e!r}") from e


def chunks(values: Any) -> Iterator[tuple[slice, Any]]:
    """A few megabytes of rows at a time, each with its place."""
    row_bytes = math.prod(values.shape[1:]) * max(values.dtype.itemsize, 1)
    step = max(1, CHUNK_BYTES // max(row_bytes, 8))
    for start in range(0, len(values), step):
        span = slice(start, min(start + step, len(values)))
        yield span, values[span]


@attrs.frozen
class SavedColumn:
    values: Any
    highest: float
    next: int


@attrs.frozen
class Saved:
    """What is by slot is a tensor, a `StoredTensor` or an array of objects, `[size, ...]`."""

    capacity: int
    size: int
    counters: dict[str, int]
    fields: dict[Key, Field]  # of incoming rows; none if no row has come yet
    stored: dict[Key, Field]
    rows: dict[Key, Any]
    ids: Any
    highest_id: int
    arrivals: Any
    columns: dict[str, SavedColumn]
    marks: dict[str, Any]
    streams: dict[Any, Any]
    faults: dict[str, int]
    block_states: dict[str, Any]

    @classmethod
    def read(cls, state: Any, composition: Composition, timeline: Timeline) -> "Saved":
        """Changes nothing. Raises unless `state` is whole and suits the buffer."""
        if not isinstance(state, Mapping) or type(state.get("version")) is not int:
            raise CheckpointError("this is not the state of an rlblocks Buffer")
        if state["version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"the checkpoint has a newer format (version {state['version']}) than this "
                f"rlblocks reads (version {FORMAT_VERSION}); upgrade rlblocks"
            )
        require_same_blocks(state["blocks"], signature(composition, timeline))
        store, capacity = timeline.store, _number("its capacity", state["capacity"], 1)
        counters = {n: _number(n, state["counters"][n]) for n in COUNTERS[:4]}
        counters |= {n: _number(n, state["counters"][n], -(2**63), 2**63 - 1) for n in COUNTERS[4:]}
        size = _number("its size", counters["size"], 0, min(capacity, counters["arrived"]))
        fields = read_fields(state["fields"], timeline)
        stored = stored_fields(fields, timeline) if fields else {}
        _require(state["rows"].keys() == stored.keys() and (fields or not size), "it lacks rows")
        ids = _rows("ids", state["ids"], size, _NUMBER)
        saved = cls(
            capacity,
            size,
            counters,
            fields,
            stored,
            {key: _rows(key, state["rows"][key], size, field) for key, field in stored.items()},
            ids,
            max([counters["id_floor"], *(int(part.max()) for _, part in chunks(ids))]),
            _rows("arrivals", state["arrivals"], size, _NUMBER),
            {n: _column(n, state["columns"][n], size, c.least) for n, c in store.columns.items()},
            {
                name: _rows(name, state["marks"][name], size, Field.of(mark))
                for name, mark in (store.episodes.marks if store.episodes else {}).items()
            },
            dict(state["streams"]),
            {kind: _number("a fault count", count) for kind, count in state["faults"].items()},
            dict(state["block_states"]),
        )
        saved._check_ids()
        saved._check_order(getattr(composition.eviction, "keeps_order", False))
        saved._check_segments(getattr(composition.eviction, "segment", 1) if saved.marks else 1)
        for block in composition.having("max_tasks").values():
            saved._check_tasks(block)
        return saved

    def _check_ids(self) -> None:
        _within("an id", self.ids, 0, _MOST)
        _require(self.counters["id_floor"] % self.capacity == 0, "its lowest id is wrong")
        for span, ids in chunks(self.ids):
            _require(_are_slots(ids % self.capacity, span), "an id is not its slot's")

    def _check_order(self, ring: bool) -> None:
        arrived, origin = self.counters["arrived"], self.counters["origin"]
        _within("an age", self.arrivals, arrived - self.size if ring else 0, arrived - 1)
        if self.marks:
            _within("a link between steps", self.marks["gap"], 0, arrived)
            _within("the role of a slot", self.marks["role"], STEP, FILLER)
        if ring:
            whole = self.size in (self.capacity, (arrived - origin) % self.capacity)
            for span, arrivals in chunks(self.arrivals):
                whole &= _are_slots((arrivals - origin) % self.capacity, span)
            _require(whole, "its ring is out of order")
        else:
            ordered = np.empty(self.size, np.int64)
            for span, arrivals in chunks(self.arrivals):
                ordered[span] = arrivals.cpu().numpy()
            ordered.sort()
            _require((ordered[1:] > ordered[:-1]).all(), "two rows have the same age")

    def _check_segments(self, segment: int) -> None:
        whole = not any(self.counters[name] % segment for name in ("size", "arrived", "origin"))
        for span, arrivals in chunks(self.arrivals) if segment > 1 else ():
            slots = torch.arange(span.start, span.stop, device=arrivals.device)
            whole &= not ((arrivals - slots) % segment).any()
        _require(whole, "its segments are not whole")

    def _check_tasks(self, block: Any) -> None:
        tasks: set[int] = set()
        if self.size and hasattr(block, "field"):
            check_task_field(block.field, self.fields)
            for _, values in chunks(self.rows[block.field]):
                tasks.update(values.long().unique().tolist())
        if len(tasks) > block.max_tasks:
            raise CheckpointError(f"the checkpoint has {len(tasks)} tasks; raise max_tasks")

    def stream_arrays(self, timeline: Timeline) -> dict[Any, Any]:
        """Each stream's state, on the host. `timeline` must be prepared for the fields."""
        streams, count = timeline.streams, len(self.streams["newest"])
        expected = {n: a for n, a in streams.arrays.items() if self.fields or isinstance(n, str)}
        _require(expected.keys() == self.streams.keys(), "the state of its streams is incomplete")
        if count > streams.limit:
            raise CheckpointError(f"the checkpoint has {count} streams; raise max_streams")
        arrays = {}
        for name, ours in expected.items():
            values = _rows(name, self.streams[name], count, Field.of(ours))[:]
            arrays[name] = values.cpu() if isinstance(values, Tensor) else values
        bounds = {
            "newest": (-1, _MOST),
            "open": (-1, self.counters["arrived"] - 1),
            "steps": (0, _MOST if self.fields else 0),
        }
        for name in bounds.keys() & arrays.keys():
            _within(f"a stream's {name!r}", arrays[name], *bounds[name])
        for name, column in timeline.store.columns.items():
            if (waiting := arrays.get(("waiting", name))) is not None:  # NaN: the row carries none
                _within(f"priority {name!r}", waiting[~waiting.isnan()], column.least)
        return arrays


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise CheckpointError(f"the checkpoint is damaged: {what}")


def _number(name: str, value: Any, least: int = 0, most: int = _MOST) -> int:
    _require(least <= operator.index(value) <= most, f"{name} is out of range")
    return operator.index(value)


def _within(name: str, values: Any, least: float, most: float = sys.float_info.max) -> None:
    for _, part in chunks(values):
        _require(((part >= least) & (part <= most)).all(), f"{name} is out of range")


def _are_slots(slots: Tensor, span: slice) -> bool:
    return torch.equal(slots, torch.arange(span.start, span.stop, device=slots.device))


def _rows(name: Any, values: Any, count: int, field: Field) -> Any:
    """`values` as `count` rows of `field`. Objects are copied."""
    shape, problem = (count, *field.shape), f"{name!r} is not {count} rows of {field}"
    if field.dtype is None:
        _require(type(values) is list and len(values) == math.prod(shape), problem)
        return copied(np.fromiter(materialize(values), object, len(values)).reshape(shape))
    if isinstance(values, Tensor):
        _require(is_dense(values) and not values.is_meta, problem)
        values = values.detach()
    fits = isinstance(values, Tensor | StoredTensor) and values.dtype == field.dtype
    _require(fits and values.shape == shape, problem)
    return values


def _column(name: str, entry: Any, size: int, least: float) -> SavedColumn:
    values, highest = _rows(name, entry["values"], size, _REAL), float(entry["highest"])
    _within(f"priority {name!r}", values, least)
    _require(1 <= highest < math.inf, f"the highest priority of {name!r} is out of range")
    return SavedColumn(values, highest, _number(f"the next refresh of {name!r}", entry["next"]))
