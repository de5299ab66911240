"""Copies of nested values, and where two of them differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """The values of nested mappings and tuples, by their dotted names."""
    if not isinstance(tree, Mapping | tuple):
        return {path[1:]: tree}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {name: leaf for key, v in items for name, leaf in leaves(v, f"{path}.{key}").items()}


def snapshot(tree: Any) -> dict[str, Any]:
    """A copy of `leaves(tree)` in which all numbers are tensors."""
    return {name: copy_leaf(leaf) for name, leaf in leaves(tree).items()}


def copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    array = np.array(leaf)
    return torch.from_numpy(array) if array.dtype.kind in "biufc" else array


def first_difference(a: dict[str, Any], b: dict[str, Any], tolerance: float = 0) -> str | None:
    """The name of the first value that differs between two snapshots."""
    for name in a | b:
        if name not in a or name not in b or not _same(a[name], b[name], tolerance):
            return name
    return None


def _same(a: Any, b: Any, tolerance: float) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if not isinstance(a, Tensor):
        return bool(np.array_equal(a, b))
    if a.is_meta or torch.equal(a, b):
        return True
    return a.is_floating_point() and torch.allclose(a, b, tolerance, tolerance, equal_nan=True)
