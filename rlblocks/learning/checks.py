"""Reads the tensors that the learning helpers are given."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def tensor_like(value: Any, like: Tensor) -> Tensor:
    """A tensor or array, with the dtype and device of `like`."""
    value = value.copy() if isinstance(value, np.ndarray) else value  # it may be reversed
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)


def one_a_row(name: str, value: Any, like: Tensor) -> Tensor:
    """`value` `[rows]` or `[rows, 1]` as `[rows]`, so that it cannot broadcast to a square."""
    value, rows = tensor_like(value, like), like.shape[0]
    if value.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must have shape [{rows}] or [{rows}, 1], got {list(value.shape)}")
    return value if value.ndim == 1 else value.squeeze(1)


def full_precision(values: Tensor) -> Tensor:
    """At least float32: half precision would round small rewards and differences away."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
