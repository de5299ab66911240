"""Values from outside, made safe for kernels that read raw memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy

from rlblocks.storage.by_slot import BySlot
from rlblocks.storage.devices import moved
from rlblocks.storage.fields import NUMPY_DTYPES, OPAQUE_DTYPES, TORCH_DTYPES, cast
from rlblocks.storage.indexing import concatenate
from rlblocks.storage.nesting import Key, label, path

_REALS = (torch.float32, torch.float64)


def plain(key: Key, tensor: Tensor) -> Tensor:
    """`tensor` without gradients and, on the CPU, of torch's own class with its values in memory.

    Raises `TypeError` for a tensor that has no such form.
    """
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"field {label(key)} must be a dense tensor, or declared an object")
    if is_dynamo_compiling():
        return tensor.detach()
    if type(tensor) is BySlot:
        return tensor.whole()
    if type(tensor) is not Tensor and is_lazy(tensor):
        raise TypeError(f"{label(key)} is an {type(tensor).__name__}, which has no values yet")
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if type(tensor) is not Tensor and not wraps_others:
        tensor = Tensor.as_subclass(tensor, Tensor)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if not tensor.is_cpu:
        return tensor
    if not wraps_others:
        if tensor._is_zerotensor() or not tensor.numel():  # some gradients are zeros with no memory
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
        spans = zip(tensor.shape, tensor.stride(), strict=True)
        last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in spans)
        if _has_memory(tensor, (last + 1) * tensor.itemsize):
            aligned = tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor
            return aligned.resolve_conj().resolve_neg()
    raise TypeError(
        f"{label(key)} is a {type(tensor).__name__} without memory of its own (it is fake, "
        "wrapped, freed or inside a torch.func transform); pass an ordinary tensor"
    )


def _has_memory(tensor: Tensor, nbytes: Any) -> bool:
    try:
        return tensor.untyped_storage().nbytes() >= nbytes and tensor.data_ptr() != 0
    except RuntimeError:
        return False


def is_ready(values: Any, device: torch.device) -> bool:
    """A quick yes for the usual tensor, which a kernel can read as it is."""
    if type(values) is not Tensor or values.device != device:
        return False
    try:
        if is_dynamo_compiling():
            return values.is_contiguous()
        if values.is_nested or values.is_neg() or not values.is_contiguous():
            return False
        start = values.storage_offset()
        end = values.nbytes + (start and start * values.itemsize)
        address = values.data_ptr()
        whole = address != 0 and values.untyped_storage().nbytes() >= end
        return whole and not address % values.itemsize and not values.is_conj()
    except RuntimeError:  # sparse and wrapped tensors have no such properties
        return False


def as_integers(name: str, values: Any, device: torch.device) -> Tensor:
    """`values` as a contiguous int64 tensor on `device`. Raises `TypeError` for other numbers."""
    if is_ready(values, device) and values.dtype is torch.int64:
        return values
    values = _converted(name, values, device, f"{name} must be integers")
    dtype = values.dtype
    if values.numel() and (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
        raise TypeError(f"{name} must be integers, got {dtype}")
    return values.long().contiguous()


def as_reals(name: str, values: Any, device: torch.device) -> Tensor:
    """`values` as a contiguous float32 or float64 tensor on `device`, without gradients."""
    if is_ready(values, device) and values.dtype in _REALS and not values.requires_grad:
        return values
    values = _converted(name, values, device, f"priority {name!r} must be numbers")
    if values.dtype.is_complex:
        raise TypeError(f"priority {name!r} must be real numbers, got {values.dtype}")
    return (values if values.dtype in _REALS else values.double()).contiguous()


def as_rows(name: str, values: Sequence[Any], device: torch.device) -> tuple[list[Tensor], int]:
    """Contiguous tensors on `device`, and the length of the first axis, which they must share."""
    tensors, counts = list(values), set()
    for at, value in enumerate(tensors):
        if not is_ready(value, device) or value.requires_grad or value.dtype.is_complex:
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be made of tensors, got a {type(value).__name__}")
            value = tensors[at] = as_tensor(plain(name, value), device).resolve_conj().contiguous()
        counts.add(value.shape[0] if value.ndim else -1)
    if len(counts) != 1 or -1 in counts:
        shapes = [list(value.shape) for value in tensors]
        raise ValueError(f"{name} must have one value for each row, got shapes {shapes}")
    return tensors, counts.pop()


def as_flags(name: str, values: Any, count: int, device: torch.device) -> Tensor:
    """`values` as a contiguous bool tensor `[count]` on `device`."""
    flags = as_tensor(cast(name, as_numbers(name, values), torch.bool), device)
    if flags.shape != (count,):
        raise ValueError(
            f"{name} must have shape [{count}], one flag a row; got {list(flags.shape)}"
        )
    return flags.contiguous()


def _converted(name: str, values: Any, device: torch.device, demand: str) -> Tensor:
    if isinstance(values, Tensor):
        values = plain(name, values)
        if values.dtype in OPAQUE_DTYPES:
            raise TypeError(f"{demand}, got {values.dtype}")
        return as_tensor(values, device)
    try:
        return as_tensor(as_numbers(name, values), device)
    except TypeError:
        raise TypeError(f"{demand}, got {str(values)[:60]!r} ({type(values).__name__})") from None


def as_numbers(key: Key, value: Any) -> Tensor | np.ndarray:
    """`value` as a numpy array if it is on the host and numpy has its dtype, else as a tensor."""
    if isinstance(value, list | tuple) and all(map(torch.is_tensor, value)):
        value = [plain(key, part) for part in value]
        if len({(part.shape, part.device) for part in value}) == 1:
            value = concatenate([part[None] for part in value])
    if isinstance(value, Tensor):
        value = plain(key, value)
        if value.is_cpu and value.dtype in NUMPY_DTYPES and not is_dynamo_compiling():
            return value.numpy()
        return value
    try:
        array = np.asarray(value)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
    except (ValueError, TypeError, RuntimeError):
        array = None
    if array is None or array.dtype not in TORCH_DTYPES or np.ma.is_masked(value):
        declaration = "object"
        for name in reversed(path(key)):
            declaration = f"{{{name!r}: {declaration}}}"
        raise TypeError(
            f"field {label(key)} must hold numbers of one shape, got {str(value)[:60]!r} "
            f"({type(value).__name__}); to store it as it is, pass fields={declaration}, or "
            "for arrays of any length declare it as Ragged(dtype)"
        )
    return array


def as_objects(key: Key, value: Any, single: bool) -> np.ndarray:
    """An array of shape `[rows]`."""
    if not single and (isinstance(value, str | bytes | dict) or not hasattr(value, "__len__")):
        raise TypeError(f"field {label(key)} must be a sequence of one object a row, got {value!r}")
    items = [value] if single else value
    items = [str(x) if type(x) is np.str_ else x for x in items]  # which `torch.load` accepts
    return np.fromiter(items, object, len(items))


def as_tensor(values: Any, device: torch.device) -> Tensor:
    """A result of `as_numbers` on `device`; a view of it where that is possible."""
    if type(values) is np.ndarray or not isinstance(values, Tensor):
        values = np.asarray(values)
        try:
            values = torch.from_numpy(values if values.flags.carray else values.copy())
        except ValueError:  # numpy calls an axis of length 1 contiguous whatever its stride
            values = torch.from_numpy(values.copy())
    return values if values.device == device else moved(values, device)
