"""Checks of what blocks return.

In torch a check costs several launches. It is skipped for a tensor that a kernel made in this
call, and that nothing has written to since.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import MOST_WEIGHT, RIGHT, UNKNOWN, Ledger
from rlblocks.storage.indexing import take


def vouch(ledger: Ledger, kind: str, tensor: Tensor) -> Tensor:
    """Notes that `tensor` is right as `kind`. Returns it, or an equal one."""
    if not is_dynamo_compiling():  # there the check is fused, and costs nothing
        if tensor.is_inference():  # which would not count writes
            with torch.inference_mode(False):
                tensor = tensor.clone()
        ledger.vouched[kind] = tensor, tensor._version
    return tensor


def trust(ledger: Ledger, kind: str, tensor: Any) -> int:
    if is_dynamo_compiling():
        return UNKNOWN
    known, version = ledger.vouched.pop(kind, (ledger, 0))
    return RIGHT if known is tensor and tensor._version == version else UNKNOWN


def first_outside(values: Tensor, least: float, most: float) -> int:
    """The position of the first value that is NaN or out of bounds, or -1. For the CPU."""
    array = values.numpy()
    # `argmin` finds a NaN too, and takes a fraction of the time that `min` does.
    if not array.size or least <= array.item(array.argmin()) <= array.item(array.argmax()) <= most:
        return -1
    return next(at for at, value in enumerate(array.ravel().tolist()) if not least <= value <= most)


def undrawable(ledger: Ledger, drawable: Tensor | None, slots: Tensor) -> Tensor:
    """Which of `slots`, any integers, cannot be drawn. Without flags, all written ones can."""
    if drawable is None:
        return (slots < 0) | (slots >= ledger.size)
    return ~take(drawable, slots.clamp(-1, ledger.capacity).remainder(ledger.capacity + 1))


def first_bad_draw(ledger: Ledger, drawable: Tensor | None, slots: Tensor, weights: Tensor) -> int:
    """The position of the first undrawable slot or else bad float32 weight, or -1. For the CPU."""
    bad = undrawable(ledger, drawable, slots).numpy()
    return int(bad.argmax()) if bad.any() else first_outside(weights, 0.0, MOST_WEIGHT)


def copy_reals(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of `values` `[n]` as `dtype`. Each is float32 or float64."""
    return values.to(dtype, copy=True)
