"""The rows that an assigner or an eviction policy is asked about."""

from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.kernels.structures import MIX_2, wrap
from rlblocks.state.state import State
from rlblocks.storage.fields import NUMPY_DTYPES, Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import Key, keys_under, label, names, nest, path
from rlblocks.storage.ragged import length_key, padded


class HeldRows:
    """Stands in for `Incoming` with rows of the table, and reads only what is asked for."""

    values: Mapping[Key, Any] = {}
    pieces = None

    def __init__(self, state: State, slots: Tensor, mask: Tensor | None) -> None:
        self._state, self.slots, self.mask = state, slots, mask
        self.fields, self.count = state.steps.fields, slots.shape[0]

    def tensor(self, key: Key) -> Any:
        return self._state.steps.read(self._state.kernels, self.slots, (key,))[0][key]


class Rows(Mapping[str, Any]):
    """Maps field names to tensors `[count, ...]` on the table's device. Do not write to them.

    A priority column's name gives the rows' priorities, once they are assigned.

    Attributes:
        count: How many rows there are. (`len` counts the fields, as for any mapping.)
        mask: `None`, or off the CPU a bool `[count]` that is false for rows that only keep the
            shapes fixed. What a block returns for those is ignored.
        column: The column that is being assigned; empty for an eviction policy.
    """

    # Defaults live on the class, as most rows keep them and each assignment costs time.
    count: int = 0
    mask: Tensor | None = None
    column: str = ""
    _priorities: Mapping[str, Tensor] = {}
    _tensors: Mapping[str, Any] = {}
    _arrivals: Tensor | None = None
    _drawn = "", 0  # the column that `random` was last called for, and how often

    def __init__(self, state: State, source: Incoming | HeldRows) -> None:
        self._state, self._source, self.count, self.mask = state, source, source.count, source.mask

    @property
    def refreshing(self) -> bool:
        """Whether the table holds these rows already, and is having them scored again."""
        return type(self._source) is HeldRows

    @property
    def arrivals(self) -> Tensor:
        """int64 `[count]`: how many rows were offered to the table before each."""
        state, source = self._state, self._source
        if self._arrivals is None:
            if isinstance(source, HeldRows):
                self._arrivals = take(state.ledger.arrivals, source.slots)
            else:
                self._arrivals = state.kernels.number_rows(state.ledger, source.count)
        return self._arrivals

    def random(self) -> Tensor:
        """float64 `[count]` in [0, 1): a row's own number, however the calls were split.

        Each call in a block gives other numbers, each column has its own, and a refresh draws
        new ones.
        """
        state, count = self._state, self._source.count
        if self.refreshing:
            return state.kernels.random(state.ledger, count)
        column, (last, calls) = self.column, self._drawn
        calls = calls + 1 if column == last else 1
        self._drawn = column, calls
        salt = state.columns[column].salt - MIX_2 if column else 0
        return state.kernels.arrival_random(state.ledger, wrap(salt + calls * MIX_2), count)

    def hashes(self, *names: str) -> Tensor:
        """float64 `[count]`: what `table.hashes` gives for these fields, nested or not, or columns.

        Raises `TypeError` for a field of objects.
        """
        state, source = self._state, self._source
        if {*map(type, names)} != {str}:
            raise TypeError(f"hashes takes one or more names, got {names!r}")
        if all(map(source.fields.__contains__, names)):
            return hash_fields(state, source, names)
        values: dict[Key, Any] = {}
        for name in names:  # with its leaves in one order, however the first row was nested
            keys = [key for key in source.fields if path(key)[0] == name]
            leaves = {key: source.tensor(key) for key in keys} or {name: self[name]}
            values |= sorted(leaves.items(), key=lambda leaf: [*map(repr, path(leaf[0]))])
        keys, ragged = [*values], self._state.steps.ragged
        values |= {ragged[key]: source.tensor(ragged[key]) for key in keys if key in ragged}
        fields = {key: source.fields.get(key) or Field.of(value) for key, value in values.items()}
        return hash_fields(state, Incoming(values, fields, self.count, state.device), keys)

    def __getitem__(self, name: str) -> Any:
        source = self._source
        if name in self._tensors:
            return self._tensors[name]
        if name in source.fields:
            value = self._field(name)
        elif name in self._priorities:
            given = self._priorities[name]
            return self._state.kernels.copy_reals(given)
        elif name in self._state.columns:
            raise ValueError(
                f"the column {name!r} is not assigned yet: an assigner sees the columns that "
                "are listed before its own"
            )
        else:
            value = nest({key: self._field(key) for key in keys_under(name, source.fields)})[name]
        self._tensors = {**self._tensors, name: value}
        return value

    def _field(self, key: Key) -> Any:
        values, ragged = self._source.tensor(key), self._source.fields[key].ragged
        return padded(self._state.kernels, ragged, values) if ragged else values

    def __contains__(self, name: object) -> bool:
        return name in self._priorities or name in names(self._source.fields)

    def __iter__(self) -> Iterator[str]:
        return iter(names(self._source.fields))

    def __len__(self) -> int:
        return len(names(self._source.fields))


def _ragged_parts(state: State, rows: Incoming | HeldRows, key: Key) -> list[Any]:
    """What tells ragged rows apart, whatever others come with them, and alike on every device."""
    ragged, values = rows.fields[key].ragged, rows.tensor(key)
    if ragged.width:
        return [padded(state.kernels, ragged, values), rows.tensor(length_key(key))]
    digests = (blake2b(blob or b"", digest_size=8).digest() for blob in values.flat)
    return [np.frombuffer(bytearray().join(digests), np.int64)]


def hash_fields(state: State, rows: Incoming | HeldRows, keys: Sequence[Key]) -> Tensor:
    if rows.pieces is not None:
        return torch.cat([hash_fields(state, piece, keys) for piece in rows.pieces()])
    parts: list[Any] = []
    for key in keys:
        dtype, value = rows.fields[key].dtype, rows.values.get(key)
        if rows.fields[key].ragged:
            parts += _ragged_parts(state, rows, key)
            continue
        if dtype is None:
            raise TypeError(
                f"rows are compared by tensors of numbers, and {label(key)} holds objects: give a "
                "key that makes them"
            )
        if value is None or isinstance(value, Tensor):
            parts.append(rows.tensor(key))
        else:
            parts.append(np.ascontiguousarray(value, NUMPY_DTYPES[dtype]))
    return state.kernels.hash_rows(state.ledger, parts, rows.count)
