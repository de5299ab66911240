"""Writing scattered rows on the CPU: packed first, so that each misses the cache once."""

from typing import Any

import numpy as np
from torch import Tensor

from rlblocks.kernels.numba_kernels.gather import row_loops
from rlblocks.storage.arrays import Storage

_MOST_STAGED_BYTES = 2**20


class Scatter:
    """Lays the packed fields of a call's rows out as the storage does, then moves whole rows."""

    def __init__(self, storage: Storage) -> None:
        self._stride = storage.packed.shape[1]
        self._target_at = storage.packed.ctypes.data
        self._fields = [(key, storage.arrays[key]) for key in storage.packed_keys]
        self._offsets = [array.ctypes.data - self._target_at for _, array in self._fields]
        self._stage: tuple[int, int, list[tuple[Any, np.ndarray]]] = 0, 0, []
        self._others = [pair for pair in storage.targets if pair[0] not in storage.packed_keys]
        self._all = storage.targets

    def __call__(self, slots: Tensor, values: dict[Any, Any]) -> list[Any]:
        """Returns the storage's `targets` that are still to be written."""
        count = slots.numel()
        if not count:
            return []
        if count != self._stage[0]:
            if count * self._stride > _MOST_STAGED_BYTES:
                return self._all
            self._stage = self._new_stage(count)
        _, stage_at, views = self._stage
        for key, view in views:
            view[...] = values[key]
        row_loops.scatter_rows(self._target_at, slots.data_ptr(), stage_at, self._stride, count)
        return self._others

    def _new_stage(self, count: int) -> tuple[int, int, list[tuple[Any, np.ndarray]]]:
        stage = np.zeros((count, self._stride), np.uint8)
        views = [
            (key, np.ndarray((count, *like.shape[1:]), like.dtype, stage, offset, like.strides))
            for (key, like), offset in zip(self._fields, self._offsets, strict=True)
        ]
        return count, stage.ctypes.data, views
