"""Fixed-shape indexing that treats every dtype, objects and compressed rows alike."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.storage.fields import OPAQUE_DTYPES
from rlblocks.storage.opaque import Opaque

# torch stores these dtypes but does not index them on every device.
_SAME_BITS = {
    dtype: {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    for name, dtype in vars(torch).items()
    if name in ("uint16", "uint32", "uint64", "complex32") or name.startswith("float8_")
    if isinstance(dtype, torch.dtype)
}
_SAME_BITS |= {dtype: torch.int8 if dtype.itemsize == 1 else torch.int16 for dtype in OPAQUE_DTYPES}


def as_bits(tensor: Tensor) -> Tensor:
    """A view with a dtype that torch can index and pickle."""
    return tensor.view(_SAME_BITS[tensor.dtype]) if tensor.dtype in _SAME_BITS else tensor


def _typed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def take(source: Any, index: Tensor) -> Any:
    """A copy of `source[index]`."""
    if not isinstance(source, Tensor):
        is_traced = isinstance(source, Opaque) and is_dynamo_compiling()
        return source.traced(index) if is_traced else source[index.numpy()]
    if source.dtype in _SAME_BITS:
        return take(as_bits(source), index).view(source.dtype)
    if index.ndim == 1:
        return source.index_select(0, index)
    return source.index_select(0, index.reshape(-1)).view(index.shape + source.shape[1:])


def put(target: Any, index: Tensor, values: Any) -> None:
    """`target[index] = values`. A repeated index must get one value, or be the spare slot."""
    if not isinstance(target, Tensor):
        target[index.numpy()] = values
    elif target.dtype in _SAME_BITS:
        put(as_bits(target), index, as_bits(values))
    elif target.ndim == index.ndim == values.ndim == 1 and not is_dynamo_compiling():
        target.scatter_(0, index, values)  # a third faster, but a compiled one copies its target
    else:
        target.index_put_((index,), values)


def put_rows(target: Tensor, first: int, index: Tensor, values: Tensor) -> None:
    """As `put` to the rows of `target` from `first`, of `values` `[k, n]`, at `[n]` or `[k, n]`."""
    stop = first + values.shape[0]
    if is_dynamo_compiling():  # where a write through a view would copy its target
        target.index_put_((torch.arange(first, stop, device=index.device)[:, None], index), values)
    else:
        target[first:stop].scatter_(1, index.expand_as(values), values)


def fill(target: Tensor, index: Tensor, value: float) -> None:
    """`target[index] = value`."""
    if is_dynamo_compiling():  # where `index_fill_` would copy its target
        target.index_put_((index,), target.new_full(index.shape, value))
    else:
        target.index_fill_(0, index, value)


def pick(condition: Tensor, chosen: Any, other: Any = None) -> Any:
    """`chosen` where `condition` holds on the leading axes, else `other`, zeros or `None`."""
    if isinstance(chosen, np.ndarray):
        return np.where(widened(condition, chosen).numpy(), chosen, other)
    condition = widened(condition, chosen)
    other = as_bits(chosen).new_zeros(()) if other is None else as_bits(other)
    return _typed(torch.where(condition, as_bits(chosen), other), chosen.dtype)


def widened(condition: Tensor, values: Any) -> Tensor:
    """With trailing axes of 1, to broadcast against `values`."""
    missing = values.ndim - condition.ndim
    return condition.reshape(condition.shape + (1,) * missing) if missing else condition


def concatenate(parts: Any, axis: int = 0) -> Any:
    """Joins tensors, or arrays of objects, and keeps their dtype under autocast too."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts, axis)
    dtype = parts[0].dtype
    if dtype.itemsize == 2 and all(part.dtype == dtype for part in parts):
        return torch.cat([part.view(torch.int16) for part in parts], axis).view(dtype)
    return torch.cat(parts, axis)


def lexical_order(*keys: Tensor) -> Tensor:
    """The stable order by the first key, then the second, and so on."""
    order = keys[-1].argsort(stable=True)
    for key in reversed(keys[:-1]):
        order = order[key[order].argsort(stable=True)]
    return order


def can_look_at(values: Tensor) -> bool:
    """Whether reading them neither waits for a device nor breaks a compiled graph."""
    return values.is_cpu and not is_dynamo_compiling()


def chosen_first(mask: Tensor, limit: int | None = None) -> tuple[Tensor, Tensor | None]:
    """The positions where `mask` holds, in order, and which entries of the result are real.

    On the CPU all are, and the second result is `None`. Elsewhere counting them would stall the
    device, so the result keeps a fixed length: `limit`, or that of the mask.
    """
    if can_look_at(mask):
        return mask.nonzero()[:, 0], None
    real, order = mask.to(torch.int8).sort(descending=True, stable=True)
    return order[:limit], real[:limit].bool()
