"""Reading rows on the CPU: one loop for all fields, into memory that is reused once it is free."""

import functools
import math
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from rlblocks.kernels.numba_kernels.outputs import KEPT, MOST_KEPT_BYTES
from rlblocks.kernels.numba_loops import rows
from rlblocks.kernels.numba_loops.pointers import Entries
from rlblocks.storage.arrays import Storage

row_loops = Entries(rows)

_SHARED_BYTES = 2**22  # from here a second thread saves more than waking it costs
_PREFETCHED_BYTES = 512


class _Outputs:
    """An array for each source, and the plan that fills them."""

    def __init__(self, gather: "Gather", given: torch.Size) -> None:
        self.given, shape = given, given[1:] if gather.by_row else given
        self.count, sources = math.prod(shape), gather.sources
        self.arrays = [np.empty((*shape, *each.shape[1:]), each.dtype) for each in sources]
        self.nbytes = sum(array.nbytes for array in self.arrays)
        plan = [len(sources), len(gather.ranges)]
        for (row, *span), array in zip(gather.spans, self.arrays, strict=True):
            plan += [8 * row * self.count, *span, array.ctypes.data]
        del array
        for row, *span in gather.ranges:
            plan += [8 * row * self.count, *span]
        self._plan = np.array(plan, np.int64)
        self.plan_at = self._plan.ctypes.data
        # A tensor's storage refers to its array, so these counts return only when all are gone.
        self.idle = sum(map(sys.getrefcount, self.arrays))


class Gather:
    """Fresh memory would cost a page fault for every 4 KB, which outweighs the copy.

    A span is the row of the slots to read at, and a source's address, stride and bytes.
    """

    def __init__(
        self, storage: Storage, keys: tuple[Any, ...], ids: Tensor | None, rows: tuple[int, ...]
    ) -> None:
        self.by_row, rows = bool(rows), rows or (0,) * (len(keys) + 1)
        self._keys, self._with_ids = [key for key in keys if key in storage.spans], ids is not None
        self.sources = [storage.arrays[key] for key in self._keys]
        self.spans = [(rows[keys.index(key)], *storage.spans[key]) for key in self._keys]
        if ids is not None:
            self.sources.append(ids.numpy())
            self.spans.append((rows[-1], ids.data_ptr(), 8, 8))
        self.ranges = _merged(span for span in self.spans if span[3] <= _PREFETCHED_BYTES)
        self._foreign = {  # dtypes that numpy lacks, and holds as integers
            key: storage.tensors[key].dtype
            for key in self._keys
            if from_numpy(storage.arrays[key][:0]).dtype != storage.tensors[key].dtype
        }
        self._kept: list[_Outputs] = []

    def read(self, slots: Tensor, as_arrays: bool) -> tuple[dict[Any, Any], Any]:
        given = slots.shape
        for outputs in self._kept:
            if outputs.given == given and sum(map(sys.getrefcount, outputs.arrays)) == outputs.idle:
                break
        else:
            if not self.sources:
                return {}, None
            outputs = _Outputs(self, given)
            if outputs.nbytes <= MOST_KEPT_BYTES:
                self._kept = [outputs, *self._kept[: KEPT - 1]]
        tensors: list[Any] = list(
            outputs.arrays if as_arrays and not self._foreign else map(from_numpy, outputs.arrays)
        )
        if outputs.nbytes < _SHARED_BYTES or torch.get_num_threads() == 1:
            row_loops.gather_rows(outputs.plan_at, slots.data_ptr(), 0, outputs.count)
        else:
            self._in_two_threads(outputs, slots.data_ptr(), [slots, *tensors])
        values = dict(zip(self._keys, tensors))  # noqa: B905  (a keyword doubles its cost)
        if self._foreign:
            values |= {key: values[key].view(dtype) for key, dtype in self._foreign.items()}
        return values, tensors[-1] if self._with_ids else None

    def _in_two_threads(self, outputs: _Outputs, slots_at: int, tensors: list[Tensor]) -> None:
        def fill(start: int, stop: int, *in_use: Any) -> None:
            row_loops.gather_rows(outputs.plan_at, slots_at, start, stop)

        # The task holds all that it touches, which Ctrl-C here would otherwise free under it.
        half = outputs.count // 2
        try:
            other = _helper(os.getpid()).submit(fill, half, outputs.count, self, tensors)
        except RuntimeError:  # the interpreter is exiting
            return fill(0, outputs.count)
        fill(0, half)
        return other.result()


def _merged(spans: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Joins the spans that are read at the same slots, and lie next to each other."""
    merged: list[tuple[int, ...]] = []
    for row, start, stride, width in sorted(spans):
        last = merged[-1] if merged else (-1, 0, 0, 0)
        if (last[0], last[2]) == (row, stride) and start <= last[1] + last[3] + 64:
            start, width = last[1], start + width - last[1]
            merged.pop()
        merged.append((row, start, stride, width))
    return merged


@functools.cache
def _helper(process: int) -> ThreadPoolExecutor:
    """By process, as a fork does not inherit threads."""
    return ThreadPoolExecutor(1, "rlblocks-gather")
