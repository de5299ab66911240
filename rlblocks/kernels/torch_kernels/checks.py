"""Checks of what users and blocks give. What fails one is converted or refused in Python.

In torch a check costs several launches. It is skipped for a tensor that a kernel made in this
call, and that nothing has written to since.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.streams import Streams
from rlblocks.kernels.structures import Ledger, SlotSet
from rlblocks.storage.arrays import Storage
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import take
from rlblocks.storage.inputs import is_ready
from rlblocks.storage.nesting import Key


def vouch(ledger: Ledger, kind: str, tensor: Tensor) -> Tensor:
    """Notes that `tensor` is right as `kind`. Returns it, or an equal one."""
    if not is_dynamo_compiling():  # there the check is fused, and costs nothing
        if tensor.is_inference():  # which would not count writes
            with torch.inference_mode(False):
                tensor = tensor.clone()
        ledger.vouched[kind] = tensor, tensor._version
    elif kind == "placed":  # a graph counts no writes, so it compares with a copy
        ledger.traced_ring = tensor, tensor.clone()
    return tensor


def is_vouched(ledger: Ledger, kind: str, tensor: Any, count: int) -> bool:
    if is_dynamo_compiling():
        return (
            kind == "placed" and ledger.traced_ring is not None and tensor is ledger.traced_ring[1]
        )
    known, version = ledger.vouched.pop(kind, (ledger, 0))
    return known is tensor and tensor._version == version and tensor.shape == (count,)


def are_integers(values: Any, device: torch.device) -> bool:
    """Whether a kernel can read them as int64, as they are."""
    return is_ready(values, device) and values.dtype is torch.int64


def are_reals(values: Any, device: torch.device) -> bool:
    """Whether a kernel can read them as float32 or float64, as they are."""
    ready = is_ready(values, device) and not values.requires_grad
    return ready and values.dtype in (torch.float32, torch.float64)


def count_rows(storage: Storage, values: dict[Key, Any], single: bool) -> int:
    """How many rows `values` has for each tensor of `storage`; -1 unless they can be copied."""
    count = -1
    for key, tensor in storage.tensors.items():
        value = values.get(key)
        if single or not is_ready(value, storage.device) or value is None or value.requires_grad:
            return -1
        if not value.ndim or (value.dtype, value.shape[1:]) != (tensor.dtype, tensor.shape[1:]):
            return -1
        if count not in (-1, value.shape[0]):
            return -1
        count = value.shape[0]
    return count


def right_streams(streams: Streams, given: Any, count: int) -> Tensor | None:
    """A copy of `given`, if it is seen to be int64 `[count]` of streams that have room."""
    if not (streams.device.type == "cpu" and are_integers(given, streams.device)):
        return None
    right = not is_dynamo_compiling() and given.shape == (count,)
    return given.clone() if right and first_outside(given, 0, streams.count - 1) < 0 else None


def is_finite(streams: Streams, steps: Incoming, key: Key) -> bool:
    """Whether all of the steps' values of a field are. For the CPU."""
    values = steps.tensor(key)
    return not values.is_floating_point() or bool(values.float().isfinite().all())


def right_priorities(ledger: Ledger, values: Any, count: int, least: float) -> Tensor | None:
    """`values` as float64 `[count]` that nobody else will change, if known to be priorities."""
    return values.clone() if is_vouched(ledger, "priorities", values, count) else None


def right_weights(
    ledger: Ledger, drawable: SlotSet | None, slots: Any, weights: Any, count: int
) -> Tensor | None:
    """The float32 weights of a draw, if its slots are known to be drawable and they to be right.

    Off the CPU, weights of 1 are shared, and the caller copies them.
    """
    if not is_vouched(ledger, "slots", slots, count):
        return None
    if weights is None:
        ones = ledger.shared.one.expand(count)
        return ones.clone() if slots.is_cpu else ones
    return weights if is_vouched(ledger, "weights", weights, count) else None


def first_outside(values: Tensor, least: float, most: float) -> int:
    """The position of the first value that is NaN or out of bounds, or -1. For the CPU."""
    array = values.numpy().ravel()
    # `argmin` finds a NaN too, and takes a fraction of the time that `min` does.
    if not array.size or least <= array.item(array.argmin()) <= array.item(array.argmax()) <= most:
        return -1
    return next(at for at, value in enumerate(array.tolist()) if not least <= value <= most)


def undrawable(ledger: Ledger, drawable: Tensor | None, slots: Tensor) -> Tensor:
    """Which of `slots`, any integers, cannot be drawn. Without flags, all written ones can."""
    if drawable is None:
        return (slots < 0) | (slots >= ledger.size)
    return ~take(drawable, slots.clamp(-1, ledger.capacity).remainder(ledger.capacity + 1))


def copy_reals(values: Tensor) -> Tensor:
    """A float64 copy of float32 or float64 `values` `[n]`."""
    return values.to(torch.float64, copy=True)
