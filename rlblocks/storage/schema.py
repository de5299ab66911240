"""Which fields a row has, and the check of every row against them."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np
import torch

from rlblocks.batch import Batch
from rlblocks.storage.fields import (
    NUMPY_DTYPES,
    Field,
    as_dtype,
    cast,
    dtype_of,
)
from rlblocks.storage.inputs import as_numbers, as_objects
from rlblocks.storage.nesting import Key, flatten, label, path

_FLOAT32_MAX = float(np.finfo(np.float32).max)
PYTHON_NUMBERS: dict[Any, tuple[Any, float, float]] = {
    torch.float32: (float, -_FLOAT32_MAX, _FLOAT32_MAX),
    torch.float64: (float, -math.inf, math.inf),
    torch.int64: (int, -(2**63), 2**63 - 1),
    torch.bool: (bool, False, True),
}
"""For a dtype, the Python type and the range that it stores without a closer look."""

Declared = dict[Key, tuple[tuple[int, ...] | None, torch.dtype | None]]


def read_declarations(fields: Mapping[str, Any] | None) -> Declared:
    if not isinstance(fields, Mapping | None):
        raise TypeError(f"fields must map names to dtypes, got {type(fields).__name__}")
    declared: Declared = {}
    kinds = flatten(fields or {}, lambda _, value: _is_shaped(value), positions=True)
    for key, kind in kinds.items():
        shape, dtype = (tuple(kind[0]), kind[1]) if _is_shaped(kind) else (None, kind)
        declared[key] = shape, as_dtype(key, dtype)
    return declared


def _is_shaped(kind: Any) -> bool:
    shape = kind[0] if isinstance(kind, tuple) and len(kind) == 2 else None
    return isinstance(shape, tuple | list) and all(isinstance(n, numbers.Integral) for n in shape)


@attrs.define
class Schema:
    """The fields of incoming rows. Those named in `columns` are priorities, and may come or not."""

    fields: dict[Key, Field]
    columns: Collection[str]
    reward: str
    objects: list[Key] = attrs.field(init=False)
    plans: dict[Any, Any] = attrs.field(init=False, factory=dict, eq=False)  # for kernels to keep
    _keys: tuple[Key, ...] = attrs.field(init=False)
    _expected: list[tuple[Any, ...]] = attrs.field(init=False)
    _last: tuple[int, list[tuple[Any, ...]]] = attrs.field(init=False, default=(-1, []), eq=False)

    def __attrs_post_init__(self) -> None:
        self.objects = [key for key, field in self.fields.items() if field.dtype is None]
        self._keys, self._expected = tuple(self.fields), []
        for key, field in self.fields.items():
            python = PYTHON_NUMBERS.get(field.dtype) if not field.shape else None
            dtype = NUMPY_DTYPES.get(field.dtype)
            scalar = dtype.type if dtype is not None and not field.shape else None
            self._expected.append((key, field.shape, dtype, scalar, *(python or (None, 0, 0))))

    @classmethod
    def infer(
        cls, data: Any, single: bool, declared: Declared, columns: Collection[str], reward: str
    ) -> "Schema":
        """The schema that the first rows fix."""

        def numbers_by_row(value: Any) -> bool:
            return not single and isinstance(value, tuple) and all(map(_is_number, value))

        # A tuple of numbers comes from `zip(*rows)`, and then so do the tuples beside it.
        zipped = any(numbers_by_row(value) for _, value in _as_mapping(data).items())

        def is_leaf(key: Key, value: Any) -> bool:
            by_row = numbers_by_row(value) or (zipped and isinstance(value, tuple))
            return key in declared or key in columns or by_row

        fields = {}
        for key, value in flatten(_as_mapping(data), is_leaf).items():
            shape, dtype = declared.get(key, (None, None))
            if key in columns:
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
        return cls(fields, columns, reward)

    def parse(self, data: Any, single: bool) -> tuple[dict[Key, Any], dict[str, Any], int]:
        """The values by key in their stored dtypes, the priorities given, and the count of rows.

        A value is a numpy array, a tensor, or for a `single` row a number.
        """
        carried: dict[str, Any] = {}
        if type(data) is dict and (tuple(data) == self._keys or data.keys() == self.fields.keys()):
            leaves = data.copy()
        else:
            leaves = flatten(_as_mapping(data), lambda k, _: k in self.fields or k in self.columns)
            carried = {name: leaves.pop(name) for name in self.columns if name in leaves}
            if leaves.keys() != self.fields.keys():
                raise self._other_fields(leaves)
        if single:
            for key, shape, dtype, scalar, python, least, most in self._expected:
                value = leaves[key]
                kind = type(value)
                if kind is np.ndarray:
                    if value.dtype is dtype and value.shape == shape:
                        continue
                elif kind is scalar or (kind is python and least <= value <= most):
                    continue
                leaves[key] = self._convert(key, value, True)
            return leaves, carried, 1
        # Calls mostly repeat the last one's count, and then one comparison checks a whole shape.
        count, expected = self._last
        for key, shape, dtype in expected:
            value = leaves[key]
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                break
        else:
            if expected:
                return leaves, carried, count
        return leaves, carried, self._convert_rows(leaves)

    def _convert_rows(self, leaves: dict[Key, Any]) -> int:
        counts = set()
        for key, shape, dtype, _, _, _, _ in self._expected:
            value = leaves[key]
            given = value.shape if type(value) is np.ndarray and value.dtype is dtype else ()
            if not given or given[1:] != shape:
                value = leaves[key] = self._convert(key, value, False)
                given = value.shape
            counts.add(given[0])
        if len(counts) > 1:
            lengths = ", ".join(f"{label(key)} has {len(value)}" for key, value in leaves.items())
            hint = _tuple_hint(leaves)
            raise ValueError(f"every field needs the same number of rows, but {lengths}{hint}")
        count = counts.pop()
        if count != self._last[0]:
            self._last = (
                count,
                [(k, (count, *shape), dtype) for k, shape, dtype, *_ in self._expected],
            )
        return count

    def _convert(self, key: Key, value: Any, single: bool) -> Any:
        field = self.fields[key]
        if field.dtype is None:
            return as_objects(key, value, single)
        values = as_numbers(key, value)
        shape = tuple(values.shape)
        if shape == (0,) and not single:  # an empty list has no more axes
            return values.reshape(0, *field.shape)
        if (shape if single else shape[1:]) != field.shape or not (single or shape):
            wanted = (
                list(field.shape) if single else f"[{', '.join(['rows', *map(str, field.shape)])}]"
            )
            usage = "add takes one row" if single else "extend takes many rows"
            raise ValueError(
                f"field {label(key)} must have shape {wanted}, got {list(shape)} ({usage})"
            )
        return cast(key, values, field.dtype, any_int=path(key)[0] == self.reward)

    def _other_fields(self, given: Collection[Key]) -> ValueError:
        missing = [f"{label(key)} is missing" for key in self.fields if key not in given]
        extra = [f"{label(key)} is extra" for key in given if key not in self.fields]
        return ValueError(
            f"rows must have the fields {', '.join(map(label, self.fields))}, "
            f"but {', '.join(missing + extra)}{_tuple_hint([*self.fields, *given])}"
        )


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
    if not isinstance(data, Mapping):
        raise TypeError(f"rows must be a mapping of names to values, got {type(data).__name__}")
    return data
