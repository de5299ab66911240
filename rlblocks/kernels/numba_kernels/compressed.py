"""Reading compressed rows in one loop, as a Python call for each would cost more than decoding."""

import ctypes
import functools
import importlib

import numpy as np
from torch import Tensor

from rlblocks.kernels.numba_kernels.outputs import recycled
from rlblocks.kernels.numba_loops import compressed
from rlblocks.kernels.numba_loops.pointers import Entries
from rlblocks.storage.arrays import Storage
from rlblocks.storage.nesting import Key

decoding = Entries(compressed)


@functools.cache
def _codec() -> np.ndarray | None:
    try:
        library = ctypes.CDLL(importlib.import_module("lz4.block._block").__file__)
        functions = ctypes.pythonapi.PyBytes_Size, ctypes.pythonapi.PyBytes_AsString
        addresses = [
            ctypes.cast(f, ctypes.c_void_p).value for f in (*functions, library.LZ4_decompress_safe)
        ]
    except (ImportError, AttributeError, OSError):  # a build that hides its functions
        return None
    return np.array([*addresses, id(None)], np.int64)


@functools.cache
def codec_address() -> int:
    """What the loops take as `codec_at`; 0 if they cannot call the codec."""
    codec = _codec()
    return 0 if codec is None else codec.ctypes.data


def span_of(storage: Storage, key: Key) -> tuple[int, int, int] | None:
    """As `storage.spans`, for the addresses of a compressed field's blocks, if loops can read
    it."""
    if key not in storage.compressed or not codec_address():
        return None
    return storage.compressed[key].span


def take_compressed(storage: Storage, key: Key, slots: Tensor) -> Tensor:
    field, blocks = storage.fields[key], storage.compressed[key].blocks[slots.numpy().ravel()]
    kept = storage.plans.setdefault(("decoded", key), [])
    out = recycled(kept, (*slots.shape, *field.shape), field)
    decoding.decode(codec_address(), blocks.ctypes.data, blocks.size, field.nbytes, out.data_ptr())
    return out
