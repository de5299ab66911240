"""Memory for what loops write, and the addresses of what they read."""

import ctypes
import math
import sys
from typing import Any

import numpy as np
from torch import Tensor, from_numpy

from rlblocks.kernels.structures import Ledger

INT, REAL, FLOAT = map(np.dtype, (np.int64, np.float64, np.float32))
KEPT = 4  # outputs of one kind: a loop still holds its last batch while it draws the next
MOST_KEPT_BYTES = 2**25
_MOST_REUSED = 256
_IDLE = next(map(sys.getrefcount, [np.empty(0)]))  # of an array that only a list holds


def empty(shape: Any, dtype: np.dtype = INT) -> Tensor:
    """In half the time that `torch.empty` takes."""
    return from_numpy(np.empty(shape, dtype))


def reused(ledger: Ledger, purpose: str, count: int) -> tuple[Tensor, Tensor]:
    """Two int64 tensors `[count]` that are the same at each call, as making one costs more than
    most loops. No block may see them."""
    pair = ledger.reused.get((purpose, count))
    if pair is None:
        pair = empty(count), empty(count)
        if count <= _MOST_REUSED:
            if len(ledger.reused) > 16:
                ledger.reused.clear()
            ledger.reused[purpose, count] = pair
    return pair


def at(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def address(array: np.ndarray) -> int:
    """Of a contiguous array, in a third of the time that its `ctypes` attribute takes."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # read-only or empty
        return array.ctypes.data


def recycled(kept: list[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    """An empty tensor, in one of the `kept` arrays if no tensor refers to that any more.

    Fresh memory would cost a page fault for every 4 KB, which outweighs filling it.
    """
    for position, references in enumerate(map(sys.getrefcount, kept)):
        if references == _IDLE and kept[position].shape == shape:
            return from_numpy(kept[position])
    array = np.empty(shape, dtype)
    if math.prod(shape) * dtype.itemsize <= MOST_KEPT_BYTES:
        kept[:] = [array, *kept[: KEPT - 1]]
    return from_numpy(array)
