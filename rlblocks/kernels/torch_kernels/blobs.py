"""Ragged rows, each a `bytes` or `None`. `entry` `[1, *shape]` is one step along their axis."""

from typing import Any

import numpy as np
from torch import Tensor

from rlblocks.storage.blobs import as_bytes


def ready_blobs(rows: list[Any], entry: Tensor, numpy_dtype: np.dtype | None) -> list[Any]:
    """The bytes of each row that needs no conversion, and `None` for the others."""
    return [
        row.tobytes()
        if type(row) is np.ndarray
        and row.dtype is numpy_dtype
        and row.ndim
        and row.shape[1:] == entry.shape[1:]
        else None
        for row in rows
    ]


def pad_blobs(blobs: list[Any], entry: Tensor, width: int) -> Tensor:
    """`[len(blobs), width, *shape]`, with `entry` beyond each row."""
    rows = entry.new_empty(len(blobs), width, *entry.shape[1:]).copy_(entry)
    target, row_bytes = as_bytes(rows).data, width * entry.nbytes
    for at, blob in enumerate(blobs):
        if blob:
            target[at * row_bytes : at * row_bytes + len(blob)] = blob
    return rows
