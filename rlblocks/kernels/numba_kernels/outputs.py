"""Memory for what loops write, and the addresses of what they read."""

import math
import sys
from typing import Any

import numpy as np
from torch import Tensor, from_numpy

INT, REAL, FLOAT = map(np.dtype, (np.int64, np.float64, np.float32))
KEPT = 4  # outputs of one kind: a loop still holds its last batch while it draws the next
MOST_KEPT_BYTES = 2**25
_IDLE = next(map(sys.getrefcount, [np.empty(0)]))  # of an array that only a list holds


def empty(shape: Any, dtype: np.dtype = INT) -> Tensor:
    """In half the time that `torch.empty` takes."""
    return from_numpy(np.empty(shape, dtype))


def at(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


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
