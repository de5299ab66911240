"""Frame stacks on the CPU, from plain or compressed frames."""

import numpy as np
from torch import Tensor

from rlblocks.kernels import torch_kernels
from rlblocks.kernels.numba_kernels.compressed import codec_address, decoding, span_of
from rlblocks.kernels.numba_kernels.outputs import recycled
from rlblocks.kernels.numba_loops import windows
from rlblocks.kernels.numba_loops.pointers import Entries
from rlblocks.kernels.structures import Reused
from rlblocks.storage.arrays import Storage
from rlblocks.storage.nesting import Key

__all__ = ["stacks"]

_loops = Entries(windows)


def stacks(
    storage: Storage,
    key: Key,
    previous: Tensor | None,
    places: Tensor,
    start: int,
    end: int,
    depth: int,
    next_key: Key | None,
) -> tuple[Tensor, Tensor | None]:
    stacker = storage.plans.get((Stacker, key, next_key))
    if stacker is None:
        stacker = storage.plans[Stacker, key, next_key] = Stacker(storage, key, next_key)
    if not stacker.fits:
        return torch_kernels.stacks(storage, key, previous, places, start, end, depth, next_key)
    return stacker.read(previous, places, start, end, depth)


class Stacker:
    """`fits` unless only one of the two fields is compressed, or loops cannot call the codec."""

    def __init__(self, storage: Storage, key: Key, next_key: Key | None) -> None:
        self._field, self._two = storage.fields[key], next_key is not None
        self._width, self._compressed = self._field.nbytes, key in storage.compressed
        self._span, self._next_span = (
            (span_of(storage, each) if self._compressed else storage.spans.get(each)) or (0, 0, 0)
            for each in (key, key if next_key is None else next_key)
        )
        self.fits = bool(self._span[0] and self._next_span[0])
        self._kept: list[np.ndarray] = []
        self._reused = Reused()

    def read(
        self, previous: Tensor | None, places: Tensor, start: int, end: int, depth: int
    ) -> tuple[Tensor, Tensor | None]:
        field, count = self._field, places.shape[1]
        shape, moves = (count, depth, *field.shape), self._reused["moves", 6, count, depth]
        out = recycled(self._kept, shape, field)
        next_out = recycled(self._kept, shape, field) if self._two else None
        listed = _loops.plan_stacks(
            self._span[0],
            self._span[1],
            0 if previous is None else previous.data_ptr(),
            self._next_span[0],
            self._next_span[1],
            places.data_ptr(),
            count,
            start,
            end,
            depth,
            self._width,
            out.data_ptr(),
            0 if next_out is None else next_out.data_ptr(),
            moves[1],
        )
        if self._compressed:
            decoding.decode_frames(codec_address(), moves[1], listed, self._width)
        else:
            _loops.copy_frames(moves[1], listed, self._width)
        return out, next_out
