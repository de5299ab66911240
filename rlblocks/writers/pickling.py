"""Pickles of the rows that no ring can hold, and of the errors that go back."""

import io
import pickle
import traceback
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LONGEST_ERROR = 8_000  # so that the owner's replies always fit the socket, read or not


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Tensors go by their values: torch's pickle of a view holds its whole storage."""
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return NotImplemented
        if value.is_nested or value.is_quantized:
            return NotImplemented
        plain = value.detach().as_subclass(Tensor).cpu()
        if plain.is_floating_point():  # numpy lacks some of these dtypes
            plain = plain.resolve_neg().view(_INTEGERS[plain.element_size()])
        return _tensor, (plain.numpy(force=True), value.dtype)


def _tensor(values: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(values).view(dtype)


def pickled(value: Any) -> bytes:
    """Raises `TypeError` if a part of `value` cannot be pickled."""
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception as error:
        raise TypeError(f"a writer can send only what can be pickled: {error}") from error
    return file.getvalue()


PackedError = tuple[bytes, bytes, str]


def pack_error(error: Exception) -> PackedError:
    """The error, the nearest built-in one in case that does not load, and where it was raised."""
    builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    text = f"{type(error).__name__}: {error}"[: _LONGEST_ERROR // 4]
    try:
        stand_in = builtin(text)
    except TypeError:  # it takes other arguments
        stand_in = RuntimeError(text)
    try:
        exact = pickle.dumps(error)
    except Exception:
        exact = b""
    where = "".join(traceback.format_tb(error.__traceback__, -2))[-_LONGEST_ERROR // 4 :]
    return exact * (len(exact) <= _LONGEST_ERROR), pickle.dumps(stand_in), where


def unpack_error(packed: PackedError) -> Exception:
    exact, stand_in, where = packed
    try:
        error = pickle.loads(exact)
    except Exception:
        error = pickle.loads(stand_in)
    error.add_note(f"Raised in the buffer's process, at:\n{where.rstrip()}")
    return error
