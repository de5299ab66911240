"""Memory for what loops write, and the addresses of what they read."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from rlblocks.kernels.structures import Ledger, Reused
from rlblocks.storage.fields import NUMPY_DTYPES, Field, host_dtype

INT, REAL, FLOAT = map(np.dtype, (np.int64, np.float64, np.float32))
KEPT = 4  # outputs of one kind: a loop still holds its last batch while it draws the next
MOST_KEPT_BYTES = 2**25
_IDLE = next(map(sys.getrefcount, [np.empty(0)]))  # of an array that only a list holds
_users = torch._C._storage_Use_Count


def empty(shape: Any, dtype: np.dtype = INT) -> Tensor:
    """In half the time that `torch.empty` takes."""
    return from_numpy(np.empty(shape, dtype))


def at(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def recycled(kept: list[np.ndarray], shape: tuple[int, ...], field: Field) -> Tensor:
    """An empty tensor of the field's dtype, in a `kept` array if no tensor refers to one any more.

    Fresh memory would cost a page fault for every 4 KB, which outweighs filling it.
    """
    for position, references in enumerate(map(sys.getrefcount, kept)):
        if references == _IDLE and kept[position].shape == shape:
            array = kept[position]
            break
    else:
        assert field.dtype is not None
        array = np.empty(shape, host_dtype(field.dtype))
        if array.nbytes <= MOST_KEPT_BYTES:
            kept[:] = [array, *kept[: 2 * KEPT - 1]]  # a row may have two stacks
    return from_numpy(array) if field.dtype in NUMPY_DTYPES else from_numpy(array).view(field.dtype)  # type: ignore[arg-type]


def lent(ledger: Ledger, kind: str, count: int, dtype: np.dtype) -> tuple[Tensor, int]:
    """A tensor `[count]` that is vouched for as `kind`, and its address.

    It is the last such call's tensor, unless a block has kept that one or a view, or changed it.
    """
    kept = ledger.lent.get(kind)
    tensor: Any = kept and kept[0]  # held before it is counted, so that two threads see each other
    if (
        kept is None
        or kept[2] != count
        or sys.getrefcount(kept[0]) > 3
        or tensor._version
        or tensor.data_ptr() != kept[1]
        or _users(kept[3]) != kept[4]
    ):
        tensor = empty(count, dtype)
        if tensor.is_inference():  # which would not count writes
            with torch.inference_mode(False):
                tensor = empty(count, dtype)
        storage = tensor.untyped_storage()._cdata
        kept = ledger.lent[kind] = tensor, tensor.data_ptr(), count, storage, _users(storage)
    ledger.vouched[kind] = tensor
    return tensor, kept[1]


def room_for_window(reused: Reused, steps: int, count: int) -> tuple[Tensor, int]:
    """Places `[steps, count]` and their address: the last window's, unless a reader has kept it."""
    room = reused["window", steps, count]
    if sys.getrefcount(room[0]) == 2:
        return room
    reused.pop(("window", steps, count), None)
    return reused["window", steps, count]
