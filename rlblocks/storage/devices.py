"""Which devices can hold a buffer, the way onto them, and constants that stay there."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.checks import is_capturing

_MOST_PINNED = 2**26  # torch keeps pinned memory for reuse, so a whole data set takes none


def usable_device(device: torch.device | str) -> torch.device:
    """`device` with its index. Raises `ValueError` if it is absent or has no float64."""
    try:
        found = torch.empty(0, device=device).device
    except MemoryError:
        raise
    except Exception as error:  # torch raises many kinds, AssertionError among them
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"device {str(device)!r} is not available here: {reason}") from error
    return found


def require_float64(device: torch.device) -> None:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"device {str(device)!r} has no float64, which priorities and their sums need; "
            f'keep the buffer on the CPU and pass deliver_to="{device.type}"'
        ) from error


def moved(values: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. A plain copy from the host would wait for all that CUDA has queued."""
    if values.is_meta and device.type != "meta":
        raise TypeError('a tensor on the device "meta" has no values to store')
    uploads = device.type != "cpu" and values.is_cpu
    if uploads and is_capturing():
        raise ValueError(
            "a captured graph would repeat these values from the host for ever: give tensors on "
            f"{device}, and copy each step's values into them before the replay"
        )
    if not uploads or is_dynamo_compiling() or values.nbytes > _MOST_PINNED:
        return values.to(device)
    # Memory that is pinned already is copied too, as its owner may reuse it at once.
    pinned = device.type == "cuda"
    staged = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=pinned)
    return staged.copy_(values).to(device, non_blocking=True)


def release_later(*tensors: object) -> None:
    """Keeps CUDA memory that is about to be dropped from reuse until the current stream is done."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def kept(make: Callable[..., Tensor], device: torch.device, *arguments: Hashable) -> Tensor:
    """`make(device, *arguments)`, from earlier calls if possible. Never write to it or hand it out.

    A graph makes its own, as it would outlive the one that is kept. So does each CUDA stream, as it
    may run ahead of another.
    """
    if is_dynamo_compiling() or is_capturing():
        return make(device, *arguments)
    stream = torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
    return _kept(stream, make, device, *arguments)


@functools.lru_cache(256, typed=True)
def _kept(stream: int, make: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    with torch.inference_mode(False):
        return make(*arguments)


def tabulated(rule: Callable[..., list[Tensor]], flags: list[Tensor], *settings: Hashable) -> Any:
    """`rule(*flags, *settings)` for bool `flags` `[n]`, or those rows from its truth table.

    That takes three launches, however many operations the rule has.
    """
    if is_dynamo_compiling() or is_capturing():
        return rule(*flags, *settings)
    table = kept(_truth_table, flags[0].device, rule, len(flags), *settings)
    return table[(slice(None), *torch.stack(flags).long())]


def _truth_table(device: torch.device, rule: Any, count: int, *settings: Hashable) -> Tensor:
    cases = torch.arange(2**count, device=device)
    flags = [cases >> bit & 1 == 1 for bit in reversed(range(count))]
    return torch.stack(rule(*flags, *settings)).view(-1, *[2] * count)


def constant(number: float, like: Tensor) -> Tensor:
    """0-d, for `torch.where`, which would take a launch to make one of a Python number."""
    return kept(_constant, like.device, number, like.dtype)


def _constant(device: torch.device, number: Any, dtype: torch.dtype) -> Tensor:
    return torch.full((), number, dtype=dtype, device=device)


def masked(values: Tensor, mask: Tensor, number: float) -> Tensor:
    """`values.masked_fill(mask, number)`, in one launch and not two."""
    return torch.where(mask, constant(number, values), values)
