"""Which fields a row has, and the check of every row against them."""

import numbers
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

from rlblocks.batch import Batch
from rlblocks.storage.arrays import Storage, blank, require_host
from rlblocks.storage.fields import Field, as_dtype, cast, dtype_of
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.inputs import as_numbers, as_objects, as_tensor
from rlblocks.storage.nesting import Key, flatten, label, path
from rlblocks.storage.ragged import (
    LENGTH,
    Ragged,
    entry_shape,
    length_key,
    parse_ragged,
    ragged_field,
)

Declared = dict[Key, tuple[tuple[int, ...] | None, Any]]
"""Any shape; and a dtype, a `Ragged`, or `None` for objects."""


def read_declarations(
    fields: Mapping[str, Any] | None, device: torch.device | None = None
) -> Declared:
    if not isinstance(fields, Mapping | None):
        raise TypeError(f"fields must map names to dtypes, got {type(fields).__name__}")
    declared: Declared = {}
    kinds = flatten(fields or {}, lambda _, value: _is_shaped(value), positions=True)
    for key, kind in kinds.items():
        shape, dtype = (tuple(kind[0]), kind[1]) if _is_shaped(kind) else (None, kind)
        declared[key] = shape, kind if isinstance(kind, Ragged) else as_dtype(key, dtype)
        if isinstance(kind, Ragged) and (
            isinstance(path(key)[-1], int) or length_key(key) in kinds
        ):
            raise ValueError(
                f"the ragged field {label(key)} needs the name {label(length_key(key))} for its "
                "lengths, so it cannot be part of a tuple, and no other field may have that name"
            )
        if isinstance(kind, Ragged) and device is not None:
            require_host({key: ragged_field(kind, (), device)}, device)
    return declared


def _is_shaped(kind: Any) -> bool:
    shape = kind[0] if isinstance(kind, tuple) and len(kind) == 2 else None
    return isinstance(shape, tuple | list) and all(isinstance(n, numbers.Integral) for n in shape)


class Schema:
    """The fields of incoming rows. Those named in `columns` are priorities, and may come or not."""

    def __init__(
        self, fields: dict[Key, Field], columns: Collection[str], reward: str, device: torch.device
    ) -> None:
        self.fields, self.columns, self.reward, self.device = fields, columns, reward, device
        self.no_rows = Storage(fields, 0, device, packed=False)  # what kernels hold rows against
        self.ragged = {key: length_key(key) for key, field in fields.items() if field.ragged}
        self.objects = [key for key in self.no_rows.objects if key not in self.ragged]
        self._converts = bool(self.objects or self.ragged)

    @staticmethod
    def infer(
        data: Any,
        single: bool,
        declared: Declared,
        columns: Collection[str],
        reward: str,
        device: torch.device,
    ) -> dict[Key, Field]:
        """The fields that the first rows fix."""

        def numbers_by_row(value: Any) -> bool:
            return not single and isinstance(value, tuple) and all(map(_is_number, value))

        # A tuple of numbers comes from `zip(*rows)`, and then so do the tuples beside it.
        zipped = any(numbers_by_row(value) for _, value in _as_mapping(data).items())

        lengths = {length_key(k) for k, (_, kind) in declared.items() if isinstance(kind, Ragged)}
        if taken := lengths & set(columns):
            raise ValueError(f"the column {taken.pop()!r} has the name of a ragged field's lengths")

        def is_leaf(key: Key, value: Any) -> bool:
            by_row = numbers_by_row(value) or (zipped and isinstance(value, tuple))
            return key in declared or key in columns or by_row

        fields: dict[Key, Field] = {}
        for key, value in flatten(_as_mapping(data), is_leaf).items():
            shape, dtype = declared.get(key, (None, None))
            if key in columns or key in lengths:
                continue
            if isinstance(dtype, Ragged):
                fields[key] = ragged_field(dtype, entry_shape(key, value, single), device)
                fields[length_key(key)] = LENGTH
                continue
            if key in declared and dtype is None:
                fields[key] = Field((), None)
                continue
            values = as_numbers(key, value)
            if dtype is None:
                dtype = dtype_of(values)
                if dtype == torch.float64 or (path(key)[0] == reward and not _is_real(dtype)):
                    dtype = torch.float32
            given = tuple(values.shape if single else values.shape[1:])
            fields[key] = Field(given if shape is None else shape, dtype)
        if missing := [label(key) for key in declared if key not in fields]:
            raise ValueError(f"the rows lack the declared fields {', '.join(missing)}")
        if not fields:
            raise ValueError("a row needs at least one field besides its priorities")
        return fields

    def parse(self, kernels: ModuleType, data: Any, single: bool) -> Incoming:
        """Checks rows against the fields. The priorities that they carry are left as they came."""
        fields, carried = self.fields, None
        if type(data) is dict and data.keys() == fields.keys():
            values = data.copy()
        else:
            values = flatten(_as_mapping(data), lambda key, _: key in fields or key in self.columns)
            carried = {name: values.pop(name) for name in self.columns if name in values}
            if values.keys() != fields.keys():
                given = values.keys() | self.ragged.values()  # lengths may be left out
                if given != fields.keys():
                    raise self._other_fields([*values, *self.ragged.values()])
        count = -1 if self._converts else kernels.count_rows(self.no_rows, values, single)
        if count < 0:
            made: dict[Key, Any] = {}
            for key in self.ragged:
                made |= parse_ragged(kernels, key, fields[key], values, 1 - single, self.device)
            values = {
                key: made[key] if key in made else self._convert(key, values[key], single)
                for key in fields
            }
            count, single = _common_length(values), False
        rows = Incoming(values, fields, count, self.device, single)
        if carried:
            rows.carried = carried
        return rows

    def _convert(self, key: Key, value: Any, single: bool) -> Any:
        """A contiguous tensor `[rows, ...]` on the device, or an array of objects."""
        field = self.fields[key]
        if field.dtype is None:
            return as_objects(key, value, single)
        values = as_numbers(key, value)
        shape = tuple(values.shape)
        if shape == (0,) and not single:  # an empty list has no more axes
            return blank(0, field, self.device)
        if (shape if single else shape[1:]) != field.shape or not (single or shape):
            wanted = (
                list(field.shape) if single else f"[{', '.join(['rows', *map(str, field.shape)])}]"
            )
            usage = "add takes one row" if single else "extend takes many rows"
            raise ValueError(
                f"field {label(key)} must have shape {wanted}, got {list(shape)} ({usage})"
            )
        values = cast(key, values, field.dtype, any_int=path(key)[0] == self.reward)
        return as_tensor(values[None] if single else values, self.device).contiguous()

    def _other_fields(self, given: Collection[Key]) -> ValueError:
        missing = [f"{label(key)} is missing" for key in self.fields if key not in given]
        extra = [f"{label(key)} is extra" for key in given if key not in self.fields]
        return ValueError(
            f"rows must have the fields {', '.join(map(label, self.fields))}, "
            f"but {', '.join(missing + extra)}{_tuple_hint([*self.fields, *given])}"
        )


def _common_length(values: dict[Key, Any]) -> int:
    lengths = [value.shape[0] for value in values.values()]
    if any(length != lengths[0] for length in lengths):
        each = ", ".join(f"{label(key)} has {len(value)}" for key, value in values.items())
        raise ValueError(
            f"every field needs the same number of rows, but {each}{_tuple_hint(values)}"
        )
    return lengths[0]


def _is_number(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "shape", None) == ()


def _tuple_hint(keys: Collection[Key]) -> str:
    nested = any(isinstance(part, int) for key in keys for part in path(key))
    return " (a tuple is a nested field; give vectors and rows as lists or arrays)" * nested


def _is_real(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _as_mapping(data: Any) -> Mapping[str, Any]:
    if isinstance(data, Batch):
        return data.fields
    if not isinstance(data, (dict, Mapping)):
        raise TypeError(f"rows must be a mapping of names to values, got {type(data).__name__}")
    return data
