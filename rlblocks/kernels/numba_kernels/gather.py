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

    def __init__(self, plan: list[int], sources: list[np.ndarray], shape: tuple[int, ...]) -> None:
        self.shape, self.count = shape, math.prod(shape)
        self.arrays = [np.empty((*shape, *each.shape[1:]), each.dtype) for each in sources]
        self.nbytes = sum(array.nbytes for array in self.arrays)
        self._plan = np.array(plan, np.int64)
        self._plan[5 : 2 + 4 * len(sources) : 4] = [array.ctypes.data for array in self.arrays]
        self.plan_at = self._plan.ctypes.data
        # A tensor's storage refers to its array, so these counts return only when all are gone.
        self.idle = sum(map(sys.getrefcount, self.arrays))


class Gather:
    """Fresh memory would cost a page fault for every 4 KB, which outweighs the copy."""

    def __init__(self, storage: Storage, keys: tuple[Any, ...], ids: Tensor | None) -> None:
        self._keys, self._with_ids = keys, ids is not None
        self._sources = [storage.arrays[key] for key in keys]
        self._foreign = {  # dtypes that numpy lacks, and holds as integers
            key: storage.tensors[key].dtype
            for key in keys
            if from_numpy(storage.arrays[key][:0]).dtype != storage.tensors[key].dtype
        }
        spans = [storage.spans[key] for key in keys]
        if ids is not None:
            self._sources.append(ids.numpy())
            spans.append((ids.data_ptr(), 8, 8))
        ranges = _merged(span for span in spans if span[2] <= _PREFETCHED_BYTES)
        self._plan = [len(spans), len(ranges), *(number for span in spans for number in (*span, 0))]
        self._plan += [number for each in ranges for number in each]
        self._kept: list[_Outputs] = []

    def __call__(self, slots: Tensor, row: int) -> tuple[dict[Any, Tensor], Tensor | None]:
        if not self._sources:
            return {}, None
        shape: Any = slots.shape
        slots_at = slots.data_ptr()
        if row >= 0:
            shape, slots_at = (shape[1],), slots_at + 8 * row * shape[1]
        for outputs in self._kept:
            if outputs.shape == shape and sum(map(sys.getrefcount, outputs.arrays)) == outputs.idle:
                break
        else:
            outputs = _Outputs(self._plan, self._sources, shape)
            if outputs.nbytes <= MOST_KEPT_BYTES:
                self._kept = [outputs, *self._kept[: KEPT - 1]]
        tensors = list(map(from_numpy, outputs.arrays))
        if outputs.nbytes < _SHARED_BYTES or torch.get_num_threads() == 1:
            row_loops.gather_rows(outputs.plan_at, slots_at, 0, outputs.count)
        else:
            self._in_two_threads(outputs, slots_at, [slots, *tensors])
        ids = tensors.pop() if self._with_ids else None
        values = dict(zip(self._keys, tensors))  # noqa: B905  (a keyword doubles its cost)
        if self._foreign:
            values |= {key: values[key].view(dtype) for key, dtype in self._foreign.items()}
        return values, ids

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


def _merged(spans: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Joins the spans that lie next to each other in one row."""
    merged: list[tuple[int, int, int]] = []
    for start, stride, width in sorted(spans):
        if merged and merged[-1][1] == stride and start <= merged[-1][0] + merged[-1][2] + 32:
            first = merged.pop()[0]
            start, width = first, start + width - first
        merged.append((start, stride, width))
    return merged


@functools.cache
def _helper(process: int) -> ThreadPoolExecutor:
    """By process, as a fork does not inherit threads."""
    return ThreadPoolExecutor(1, "rlblocks-gather")
