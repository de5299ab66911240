"""Copies of Python objects that hold their own values, and nothing that lies behind them."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_IMMUTABLE = {str, bytes, int, float, bool, type(None)}


class _ValuesOnly(TorchFunctionMode):
    """Torch's own deep copy takes a slice's whole tensor, and refuses one with a gradient graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def copied(objects: np.ndarray) -> np.ndarray:
    items = objects.ravel().tolist()
    if not _IMMUTABLE.issuperset(map(type, items)):
        with _ValuesOnly():
            items = [item if type(item) in _IMMUTABLE else copy.deepcopy(item) for item in items]
    return np.fromiter(items, object, objects.size).reshape(objects.shape)


def kept(objects: np.ndarray, copies: bool) -> np.ndarray:
    """What a buffer stores of `objects` `[n]`. Without `copies`, only what must be is copied."""
    return copied(objects) if copies else np.fromiter(map(_alone, objects), object, len(objects))


def _alone(item: Any) -> Any:
    """`item` itself, unless it has a slice of a larger array or a gradient graph."""
    kind = type(item)
    if kind is Tensor:
        is_part = item.layout == torch.strided and item.untyped_storage().nbytes() > item.nbytes
        return item.detach().clone() if is_part or item.grad_fn is not None else item
    if kind is np.ndarray:
        return item.copy() if _viewed_bytes(item) > item.nbytes else item
    if kind in (list, tuple, dict):
        parts = list(item.values() if kind is dict else item)
        if not _IMMUTABLE.issuperset(map(type, parts)):
            own = [*map(_alone, parts)]
            if any(new is not old for new, old in zip(own, parts, strict=True)):
                return dict(zip(item, own, strict=True)) if kind is dict else kind(own)
    return item


def _viewed_bytes(array: np.ndarray) -> int:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base.untyped_storage().nbytes() if torch.is_tensor(array.base) else array.nbytes
