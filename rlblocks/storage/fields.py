"""One field's shape and dtype, and the casts that lose nothing."""

import math
import re
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rlblocks.storage.nesting import Key, label

_NUMPY_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64
    complex64 complex128"""
NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NUMPY_NAMES.split()}
TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}
OPAQUE_DTYPES = frozenset(
    dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and re.fullmatch(r"bits.*|float4.*|u?int[1-7]", name)
)
"""Torch can store these, but has no way to turn them into other numbers."""


@attrs.frozen
class Field:
    """A dtype of `None` means Python objects, one a row. `ragged` is its `Ragged`, if any."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    ragged: Any = None

    @classmethod
    def of(cls, values: Any, leading: int = 1) -> "Field":
        """The field that holds a tensor, or an array of objects, with `leading` axes of rows."""
        return cls(tuple(values.shape[leading:]), values.dtype if torch.is_tensor(values) else None)

    def holds(self, values: Any) -> bool:
        """Whether it is `Field.of(values)`."""
        dtype = values.dtype if isinstance(values, Tensor) else None
        return dtype is self.dtype and tuple(values.shape)[1:] == self.shape

    @property
    def kind(self) -> str:
        """What it holds, for messages."""
        return "ragged rows" if self.ragged else "objects" if self.dtype is None else "numbers"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.dtype.itemsize if self.dtype else 8)

    def __str__(self) -> str:
        if self.ragged:
            return repr(self.ragged)
        return dtype_name(self.dtype) + (str(list(self.shape)) if self.shape else "")


def dtype_name(dtype: Any) -> str:
    return "object" if dtype is None else str(dtype).removeprefix("torch.")


def as_dtype(key: Key, kind: Any) -> torch.dtype | None:
    """A declared dtype: torch's, numpy's, the name of one, or `object`."""
    found = getattr(torch, kind, kind) if isinstance(kind, str) else kind
    if isinstance(found, torch.dtype):
        return found
    if kind is object or kind == "object":
        return None
    try:
        return TORCH_DTYPES[np.dtype(kind if kind is not None else "none")]
    except (TypeError, KeyError, ValueError):
        raise TypeError(
            f"field {label(key)} is declared as {kind!r}: expected a numeric dtype, "
            "(shape, dtype), Ragged(dtype), or object"
        ) from None


def host_dtype(dtype: torch.dtype) -> np.dtype:
    """numpy's own for `dtype` or, if it has none, its integers of that size."""
    return np.dtype(NUMPY_DTYPES.get(dtype, f"i{dtype.itemsize}"))


def dtype_of(values: Tensor | np.ndarray) -> torch.dtype:
    return values.dtype if isinstance(values, Tensor) else TORCH_DTYPES[values.dtype]


def cast(key: Key, values: Any, dtype: torch.dtype, any_int: bool = False) -> Any:
    """`values` as `dtype`. Raises `ValueError` if more than a float's precision would be lost.

    Off the CPU only dtypes are compared. `any_int` lets every integer become a float.
    """
    given = dtype_of(values)
    if given == dtype:
        return values
    if given in OPAQUE_DTYPES or dtype in OPAQUE_DTYPES:
        raise _lossy(key, dtype, dtype_name(given))
    rounds = (given.is_floating_point or (any_int and not given.is_complex)) and (
        dtype.is_floating_point or dtype.is_complex
    )
    rounds |= given.is_complex and dtype.is_complex
    if isinstance(values, Tensor) and not values.is_cpu:
        if not (rounds or _always_fits(given, dtype)):
            raise _lossy(key, dtype, f"{dtype_name(given)} on {values.device}")
        return values.to(dtype)
    if given.is_complex and not dtype.is_complex:
        raise _lossy(key, dtype, "complex numbers")
    if isinstance(values, Tensor):
        values = values.float().numpy()
    with np.errstate(all="ignore"):
        if dtype in NUMPY_DTYPES:
            result = after = values.astype(NUMPY_DTYPES[dtype])
        else:
            result = torch.from_numpy(values.astype(np.float64)).to(dtype)
            after = result.double().numpy()
        if rounds:
            lost = np.isfinite(after) != np.isfinite(values)
        else:
            lost = (after != values) | (after.real.astype(values.dtype) != values)
    if lost.any():
        raise _lossy(key, dtype, f"{values[lost].flat[0]} ({dtype_name(given)})")
    return result


def _always_fits(given: torch.dtype, dtype: torch.dtype) -> bool:
    if given == torch.bool or dtype == torch.bool:
        return given == torch.bool
    if given.is_floating_point or given.is_complex:
        return False
    if dtype.is_floating_point or dtype.is_complex:
        return torch.iinfo(given).max <= 2 / torch.finfo(dtype).eps
    narrow, wide = torch.iinfo(given), torch.iinfo(dtype)
    return wide.min <= narrow.min and narrow.max <= wide.max


def _lossy(key: Key, dtype: torch.dtype, got: str) -> ValueError:
    return ValueError(
        f"field {label(key)} is stored as {dtype_name(dtype)}, which cannot hold {got}; "
        "cast the value, or declare the field's dtype with fields="
    )
