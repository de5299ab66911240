"""Checks of what blocks return.

In torch a check costs several launches. It is skipped for a tensor that a kernel made in this
call, and that nothing has written to since.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import Ledger
from rlblocks.storage.indexing import take

_MOST_WEIGHT = torch.finfo(torch.float32).max


def vouch(ledger: Ledger, kind: str, tensor: Tensor) -> Tensor:
    """Notes that `tensor` is right as `kind`. Returns it, or an equal one."""
    if not is_dynamo_compiling():  # there the check is fused, and costs nothing
        if tensor.is_inference():  # which would not count writes
            with torch.inference_mode(False):
                tensor = tensor.clone()
        ledger.vouched[kind] = tensor, tensor._version
    return tensor


def is_vouched(ledger: Ledger, kind: str, tensor: Tensor) -> bool:
    if is_dynamo_compiling():
        return False
    known, version = ledger.vouched.pop(kind, (None, 0))
    return known is tensor and tensor._version == version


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


def first_undrawable(ledger: Ledger, drawable: Tensor | None, slots: Tensor) -> int:
    """The position of the first slot that cannot be drawn, or -1. For the CPU."""
    bad = undrawable(ledger, drawable, slots).numpy()
    return int(bad.argmax()) if bad.any() else -1


def bad_weights(weights: Tensor) -> Tensor:
    return weights.clamp(0, _MOST_WEIGHT) != weights


def copy_weights(weights: Tensor) -> tuple[Tensor, int]:
    """A float32 copy, and the position of the first that is negative or not finite, or -1."""
    weights = weights.to(torch.float32, copy=True)
    return weights, first_outside(weights, 0.0, _MOST_WEIGHT)
