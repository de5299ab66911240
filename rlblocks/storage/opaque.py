"""Rows that only Python can read, which a compiled graph reads through one operation."""

import weakref
from typing import Any

import torch
from torch import Tensor

_SOURCES: "weakref.WeakValueDictionary[int, Opaque]" = weakref.WeakValueDictionary()


class Opaque:
    """`self[slots]` takes a numpy array, and gives rows like those of the empty `no_rows`."""

    def __init__(self, no_rows: Tensor) -> None:
        self.no_rows, _SOURCES[id(self)] = no_rows, self
        self._handle = torch.tensor(id(self), device="cpu")

    def __getitem__(self, index: Any) -> Tensor:
        raise NotImplementedError

    def traced(self, slots: Tensor) -> Tensor:
        return _read(self._handle, slots, self.no_rows)


@torch.library.custom_op("rlblocks::read", mutates_args=())
def _read(handle: Tensor, slots: Tensor, no_rows: Tensor) -> Tensor:
    return _SOURCES[int(handle)][slots.contiguous().numpy()]


@_read.register_fake
def _(handle: Tensor, slots: Tensor, no_rows: Tensor) -> Tensor:
    return no_rows.new_empty(*slots.shape, *no_rows.shape[1:])
