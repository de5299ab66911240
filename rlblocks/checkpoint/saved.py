"""A saved state, once every part of it has been checked."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rlblocks.checkpoint.encoding import StoredTensor, materialize
from rlblocks.checkpoint.file import FORMAT_VERSION, CheckpointError
from rlblocks.table.fields import Field, as_dtype, copied, dtype_name
from rlblocks.table.nesting import Key
from rlblocks.time.streams import Streams
from rlblocks.time.timeline import Timeline

COUNTERS = ("size", "arrived", "origin", "id_floor", "key", "draws")
_NUMBER, _REAL = Field((), torch.int64), Field((), torch.float64)


def encode_fields(fields: Mapping[Key, Field]) -> list[Any]:
    return [[key, list(field.shape), dtype_name(field.dtype)] for key, field in fields.items()]


def _decode_fields(entries: Any) -> dict[Key, Field]:
    return {key: Field(tuple(map(int, shape)), as_dtype(key, kind)) for key, shape, kind in entries}


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise CheckpointError(f"the checkpoint is damaged: {what}")


def _checked(name: Any, values: Any, count: int, field: Field) -> Any:
    """`values`, which stay in their file if they are tensors."""
    shape = (count, *field.shape)
    if field.dtype is None:
        _require(type(values) is list and len(values) == math.prod(shape), f"{name} is no list")
        return np.fromiter(materialize(values), object, len(values)).reshape(shape)
    fits = isinstance(values, Tensor | StoredTensor) and values.dtype == field.dtype
    _require(fits and values.shape == shape, f"{name} is not {count} rows of {field}")
    return values


def _on_host(name: Any, values: Any, count: int, field: Field) -> Tensor:
    return materialize(_checked(name, values, count, field)).cpu()


@attrs.frozen
class SavedColumn:
    values: Tensor
    highest: float
    next: int


@attrs.frozen
class Saved:
    capacity: int
    size: int
    counters: dict[str, int]
    incoming: dict[Key, Field]
    stored: dict[Key, Field]
    rows: dict[Key, Any]
    ids: Tensor
    arrivals: Tensor
    columns: dict[str, SavedColumn]
    marks: dict[str, Tensor]
    streams: dict[Any, Any]
    faults: dict[str, int]
    block_states: Mapping[str, Any]

    @classmethod
    def read(cls, state: Any, blocks: dict[str, str], timeline: Timeline) -> "Saved":
        """Raises `CheckpointError` unless `state` is whole and from a buffer with `blocks`."""
        if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
            raise CheckpointError("this is not the state of an rlblocks Buffer")
        if state["version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"the checkpoint has a newer format (version {state['version']}) than this "
                f"rlblocks reads (version {FORMAT_VERSION}); upgrade rlblocks"
            )
        try:
            _compare_blocks(state["blocks"], blocks)
            saved = cls._read(state, timeline)
            saved._check(timeline)
        except CheckpointError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise CheckpointError(f"the checkpoint is damaged: {error!r}") from error
        return saved

    @classmethod
    def _read(cls, state: Mapping[str, Any], timeline: Timeline) -> "Saved":
        store = timeline.store
        counters = {name: int(state["counters"][name]) for name in COUNTERS}
        size, stored = counters["size"], _decode_fields(state["stored"])
        rows = dict(zip(stored, state["rows"], strict=True))
        columns = {name: state["columns"][name] for name in store.columns}
        marks = store.episodes.marks if store.episodes else {}
        return cls(
            int(state["capacity"]),
            size,
            counters,
            _decode_fields(state["incoming"]),
            stored,
            {key: _checked(key, rows[key], size, field) for key, field in stored.items()},
            _on_host("ids", state["ids"], size, _NUMBER),
            _on_host("arrivals", state["arrivals"], size, _NUMBER),
            {
                n: SavedColumn(
                    _on_host(n, c["values"], size, _REAL), float(c["highest"]), int(c["next"])
                )
                for n, c in columns.items()
            },
            {n: _on_host(n, state["marks"][n], size, Field.of(mark)) for n, mark in marks.items()},
            dict(state["streams"]),
            {kind: int(count) for kind, count in state["faults"].items()},
            dict(state["block_states"]),
        )

    def _check(self, timeline: Timeline) -> None:
        """Kernels trust these, so a state that was edited must not reach them."""
        numbers = [*self.counters.values(), *self.faults.values()]
        _require(all(-(2**63) <= number < 2**63 for number in numbers), "a counter is too large")
        arrived, floor = self.counters["arrived"], self.counters["id_floor"]
        _require(
            0 <= self.size <= min(self.capacity, arrived) and self.capacity, "its size is wrong"
        )
        _require(bool(self.incoming) == bool(self.stored) >= bool(self.size), "it has no fields")
        in_place = (self.ids % self.capacity == torch.arange(self.size)) & (self.ids >= 0)
        _require(in_place.all() and floor >= 0 == floor % self.capacity, "its ids are wrong")
        arrivals = self.arrivals.sort().values
        distinct = (arrivals[1:] > arrivals[:-1]).all()
        _require(distinct and ((arrivals >= 0) & (arrivals < arrived)).all(), "its ages are wrong")
        if getattr(timeline.intake.eviction, "keeps_order", False):
            ring = (self.arrivals - self.counters["origin"]) % self.capacity == torch.arange(
                self.size
            )
            following = (arrived - self.counters["origin"]) % self.capacity
            whole = ring.all() and (self.arrivals >= arrived - self.size).all()
            _require(whole and self.size in (self.capacity, following), "its ring is out of order")
        for name, column in self.columns.items():
            usable = column.values.isfinite() & (
                column.values >= timeline.store.columns[name].least
            )
            settings = math.isfinite(column.highest) and 0 <= column.next < 2**62
            _require(usable.all() and settings, f"priority {name!r} has a value out of range")
        for key, (shape, dtype) in timeline.store.declared.items():
            field = self.incoming.get(key)
            if self.incoming and not (
                field and field.dtype == dtype and shape in (None, field.shape)
            ):
                raise CheckpointError(
                    f"the checkpoint has other fields: {key!r} is declared as {dtype_name(dtype)} "
                    f"here, and is {field or 'missing'} there"
                )

    def stream_arrays(self, streams: Streams) -> dict[Any, Any]:
        """Each stream's state, checked against `streams`, in which this makes room for it."""
        expected = [name for name in streams.arrays if self.incoming or isinstance(name, str)]
        _require(set(expected) == set(self.streams), "the state of its streams is incomplete")
        count = len(
            _checked("streams", self.streams["newest"], len(self.streams["newest"]), _NUMBER)
        )
        if count > streams.limit:
            raise CheckpointError(f"the checkpoint has {count} streams; raise max_streams")
        arrays = {}
        for name in expected:
            values = _checked(name, self.streams[name], count, Field.of(streams.arrays[name]))
            arrays[name] = copied(values) if isinstance(values, np.ndarray) else materialize(values)
        _require(
            "steps" not in arrays or (arrays["steps"] >= 0).all(), "an episode's length is wrong"
        )
        streams.grow(count)
        return arrays


def _compare_blocks(theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    differences = [
        f"{role} is {theirs.get(role, 'absent')} there and {ours.get(role, 'absent')} here"
        for role in {**ours, **theirs}
        if theirs.get(role) != ours.get(role)
    ]
    if differences:
        raise CheckpointError(f"the checkpoint has other blocks: {'; '.join(differences)}")
