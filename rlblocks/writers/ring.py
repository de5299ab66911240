"""Rows of numbers in shared memory, one array a field, which a writer fills and the owner reads.

The memory has no name, so the system frees it with the last process that maps it.
"""

import math
import mmap
import os
import sys
import tempfile
from typing import Any

import numpy as np
import torch
from torch import Tensor

Leaf = tuple[tuple[str, ...], type, np.dtype, tuple[int, ...]]
"""A field's path, the type that it was given as, its dtype, and its shape in one row."""

Layout = tuple[bool, tuple[Leaf, ...]]
"""Whether the rows come from `add`, one a call, and their leaves."""

_PYTHON_DTYPES = {float: np.dtype("f8"), int: np.dtype("i8"), bool: np.dtype("?")}
_ALIGNMENT = 64
_DEEPEST = 32  # deeper rows are pickled, and so is one that contains itself


def split(arguments: dict[str, Any], single: bool) -> tuple[Layout, list[Any], int] | None:
    """The layout, the values and the count of rows; `None` unless they are all plain numbers."""
    leaves: list[Leaf] = []
    values: list[Any] = []
    if not _collect(arguments, (), single, leaves, values):
        return None
    counts = {1} if single else set(map(len, values))
    if len(counts) > 1 or 0 in counts:
        return None
    return (single, tuple(leaves)), values, counts.pop()


def _collect(
    tree: dict[Any, Any],
    above: tuple[str, ...],
    single: bool,
    leaves: list[Leaf],
    values: list[Any],
) -> bool:
    for name, value in tree.items():
        kind, path = type(value), (*above, name)
        if type(name) is not str or len(path) > _DEEPEST:
            return False
        if kind is dict:
            if not _collect(value, path, single, leaves, values):
                return False
            continue
        if kind is Tensor:
            try:
                value = value.numpy(force=True)
            except (TypeError, RuntimeError):  # numpy lacks its dtype or layout
                return False
        if type(value) is np.ndarray or isinstance(value, np.generic):
            dtype, shape = value.dtype, value.shape
        elif kind in _PYTHON_DTYPES and (kind is not int or -(2**63) <= value < 2**63):
            dtype, shape = _PYTHON_DTYPES[kind], ()
        else:
            return False
        if dtype.kind not in "biufc" or not (single or shape):
            return False
        leaves.append((path, kind, dtype, shape if single else shape[1:]))
        values.append(value)
    return bool(tree)


def row_bytes(layout: Layout) -> int:
    return max(sum(dtype.itemsize * math.prod(shape) for *_, dtype, shape in layout[1]), 1)


def unnamed_file() -> int:
    if hasattr(os, "memfd_create"):  # unlike /dev/shm, not limited to 64 MB in a container
        return os.memfd_create("rlblocks-writer")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Ring:
    """`capacity` rows of one layout, in `file`."""

    def __init__(self, layout: Layout, capacity: int, file: int) -> None:
        self.single, self._leaves = layout
        self.capacity, self.row_bytes = capacity, row_bytes(layout)
        offsets = [0]
        for *_, dtype, shape in self._leaves:
            size = capacity * dtype.itemsize * math.prod(shape)
            offsets.append(offsets[-1] + size + _ALIGNMENT - size % _ALIGNMENT)
        os.ftruncate(file, offsets[-1])
        self._memory = np.frombuffer(mmap.mmap(file, offsets[-1]), np.uint8)
        self._columns: list[np.ndarray] = [
            np.ndarray((capacity, *shape), dtype, self._memory, offset)
            for (*_, dtype, shape), offset in zip(self._leaves, offsets, strict=False)
        ]
        self._references = sys.getrefcount(self._memory)

    def put(self, start: int, count: int, values: list[Any]) -> None:
        place = start if self.single else slice(start, start + count)
        for column, value in zip(self._columns, values, strict=True):
            column[place] = value

    def view(self, place: int | slice) -> dict[str, Any]:
        """One row or several, each leaf of the type that it was given as. Copies no array."""
        tree: dict[str, Any] = {}
        for (path, kind, _, _), column in zip(self._leaves, self._columns, strict=True):
            value: Any
            if kind is np.ndarray:
                value = column[place, ...]
            elif kind is Tensor:
                value = torch.from_numpy(column[place, ...])
            else:
                value = column[place].tolist() if kind in _PYTHON_DTYPES else column[place]
            node = tree
            for name in path[:-1]:
                node = node.setdefault(name, {})
            node[path[-1]] = value
        return tree

    def is_viewed(self) -> bool:
        """Whether someone still holds an array from `view`, which a later row would change."""
        return sys.getrefcount(self._memory) > self._references
