"""Reading rows on the CPU: one loop for all fields, into memory that is reused once it is free."""

import functools
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from rlblocks.kernels.numba_loops import row_loops
from rlblocks.kernels.structures import Ledger

if TYPE_CHECKING:
    from rlblocks.table.storage import Storage

_KEPT = 4  # sets of outputs: a loop still holds its last batch while it draws the next
_MOST_KEPT_BYTES = 2**25  # of one set
_SHARED_BYTES = 2**22  # from here a second thread saves more than waking it costs
_PREFETCHED_BYTES = 512


class _Outputs:
    """An array for the ids and one for each field, and the plan that fills them."""

    def __init__(self, plan: list[int], sources: list[np.ndarray], shape: torch.Size) -> None:
        self.shape, self.count = shape, math.prod(shape)
        self.arrays = [np.empty((*shape, *each.shape[1:]), each.dtype) for each in sources]
        self.nbytes = sum(array.nbytes for array in self.arrays)
        self._plan = np.array(plan, np.int64)
        self._plan[7::4] = [array.ctypes.data for array in self.arrays]
        self.plan_at = self._plan.ctypes.data
        # A tensor's storage refers to its array, so these counts return only when all are gone.
        self.idle = sum(map(sys.getrefcount, self.arrays))


class Gather:
    """Fresh memory would cost a page fault for every 4 KB, which outweighs the copy."""

    def __init__(self, storage: "Storage", ledger: Ledger, keys: tuple[Any, ...]) -> None:
        self._keys = keys
        self._sources = [ledger.ids.numpy(), *(storage.arrays[key] for key in keys)]
        self._foreign = {  # dtypes that numpy lacks, and holds as integers
            key: storage.tensors[key].dtype
            for key in keys
            if from_numpy(storage.arrays[key][:0]).dtype != storage.tensors[key].dtype
        }
        spans = [(a.ctypes.data, a.strides[0], a.nbytes // len(a)) for a in self._sources]
        # The fields with the least stride are the packed ones, if there are any.
        stride = min((span[1] for span in spans[1:]), default=8)
        packed = [span for span in spans[1:] if span[1] == stride] or spans
        start, stop = min(span[0] for span in packed), max(span[0] + span[2] for span in packed)
        self._plan = [len(keys), start, stride, min(stop - start, _PREFETCHED_BYTES)]
        self._plan += [number for span in spans for number in (*span, 0)]
        self._kept: list[_Outputs] = []

    def __call__(self, slots: Tensor) -> tuple[dict[Any, Tensor], Tensor]:
        shape = slots.shape
        for outputs in self._kept:
            if outputs.shape == shape and sum(map(sys.getrefcount, outputs.arrays)) == outputs.idle:
                break
        else:
            outputs = _Outputs(self._plan, self._sources, shape)
            if outputs.nbytes <= _MOST_KEPT_BYTES:
                self._kept = [outputs, *self._kept[: _KEPT - 1]]
        ids, *tensors = map(from_numpy, outputs.arrays)
        if outputs.nbytes < _SHARED_BYTES or torch.get_num_threads() == 1:
            row_loops.gather_rows(outputs.plan_at, slots.data_ptr(), 0, outputs.count)
        else:
            self._in_two_threads(outputs, slots, [ids, *tensors])
        values = dict(zip(self._keys, tensors))  # noqa: B905  (a keyword doubles its cost)
        if self._foreign:
            values |= {key: values[key].view(dtype) for key, dtype in self._foreign.items()}
        return values, ids

    def _in_two_threads(self, outputs: _Outputs, slots: Tensor, tensors: list[Tensor]) -> None:
        def fill(start: int, stop: int, *in_use: Any) -> None:
            row_loops.gather_rows(outputs.plan_at, slots.data_ptr(), start, stop)

        # The task holds all that it touches, which Ctrl-C here would otherwise free under it.
        half = outputs.count // 2
        try:
            other = _helper(os.getpid()).submit(fill, half, outputs.count, self, tensors)
        except RuntimeError:  # the interpreter is exiting
            return fill(0, outputs.count)
        fill(0, half)
        return other.result()


@functools.cache
def _helper(process: int) -> ThreadPoolExecutor:
    """By process, as a fork does not inherit threads."""
    return ThreadPoolExecutor(1, "rlblocks-gather")
