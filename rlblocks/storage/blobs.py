"""Fields whose rows are each one immutable `bytes`, which is freed with its last reference."""

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.extras import import_extra
from rlblocks.storage.fields import Field
from rlblocks.storage.free_memory import DoesNotFitError, require_room
from rlblocks.storage.opaque import Opaque

BLOB_BYTES = 41  # a bytes object's header, and its share of the allocator's rounding
_CPU = torch.device("cpu")
_CHECKED_EVERY = 64 << 20  # bytes written between two looks at the free memory


def as_bytes(values: Tensor | np.ndarray) -> np.ndarray:
    """The bytes of `values` on the host as a flat uint8 array; a view where that is possible."""
    if isinstance(values, np.ndarray):
        return values.ravel().view(np.uint8)
    if not values.numel():  # torch cannot view these as another dtype
        return np.empty(0, np.uint8)
    return values.contiguous().view(-1).view(torch.uint8).numpy()


def as_array(blobs: list[Any]) -> np.ndarray:
    return np.fromiter(blobs, object, len(blobs))


def held_bytes(arrays: Iterable[np.ndarray]) -> int:
    """Of the blobs in these arrays, each counted once. Takes a pass over them."""
    blobs = {id(blob): blob for array in arrays for blob in array.flat if blob}
    return sum(map(len, blobs.values())) + BLOB_BYTES * len(blobs)


class _Growth:
    """Watches memory that is taken row by row, so that a write fails before the process does."""

    _unchecked = 0

    def note(self, count: int) -> None:
        """Before making about `count` bytes. Raises `DoesNotFitError` if memory is running out."""
        self._unchecked += count
        if self._unchecked > _CHECKED_EVERY:
            with refusing_rows():
                require_room(2 * _CHECKED_EVERY, _CPU)
            self._unchecked = 0


GROWTH = _Growth()


@contextlib.contextmanager
def refusing_rows() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise DoesNotFitError(
            "the memory is running out, so these rows were not added; the buffer holds what it "
            "held, and needs a lower capacity"
        ) from None


class Blobs(Opaque):
    """Indexes like a tensor `[count, ...]`, and takes rows from `encode`. `None` reads as zeros.

    Attributes:
        decoder: For C++, the address of the function that decodes a short blob, or 0.
    """

    decoder = 0

    def __init__(self, field: Field, blobs: np.ndarray) -> None:
        assert field.dtype is not None
        self.blobs, self.dtype, self.shape = blobs, field.dtype, (len(blobs), *field.shape)
        super().__init__(torch.empty((0, *field.shape), dtype=field.dtype, device=_CPU))
        self.row_bytes = field.nbytes

    def __len__(self) -> int:
        return len(self.blobs)

    def rows(self, values: Tensor | np.ndarray) -> np.ndarray:
        """`values` `[n, ...]` as uint8 `[n, row_bytes]`."""
        return as_bytes(values).reshape(len(values), self.row_bytes)

    def encode(self, values: Tensor | np.ndarray, wanted: Any = None) -> np.ndarray:
        """The blobs of `values` `[n, ...]`; `None` where the flags `wanted` are false.

        Raises `DoesNotFitError` if memory is running out.
        """
        rows, blobs = self.rows(values), np.empty(len(values), object)
        GROWTH.note(rows.nbytes)
        with refusing_rows():
            for at in range(len(rows)):
                if wanted is None or wanted[at]:
                    blobs[at] = self.blob(rows[at])
        return blobs

    def blob(self, row: np.ndarray) -> bytes:
        return row.tobytes()

    def decode(self, blob: bytes) -> bytes:
        return blob

    def __setitem__(self, index: Any, blobs: np.ndarray) -> None:
        self.blobs[index] = blobs

    def __getitem__(self, index: Any) -> Tensor:
        blobs, width = self.blobs[index], self.row_bytes
        if not blobs.size:  # torch cannot view an empty array as a wider dtype
            return self.no_rows.new_empty((*blobs.shape, *self.shape[1:]))
        rows = np.empty(blobs.size * width, np.uint8)
        starts: dict[int, int] = {}
        target = rows.data
        for at, blob in enumerate(blobs.ravel().tolist()):
            start = at * width
            earlier = starts.setdefault(id(blob), start)  # stacks overlap and repeat frames
            if earlier != start:
                target[start : start + width] = target[earlier : earlier + width]
            else:
                target[start : start + width] = bytes(width) if blob is None else self.decode(blob)
        return torch.from_numpy(rows).view(self.dtype).view(*blobs.shape, *self.shape[1:])


class Compressed(Blobs):
    """A row is an LZ4 block, or its plain bytes where the block would be no shorter."""

    def __init__(self, field: Field, blobs: np.ndarray) -> None:
        super().__init__(field, blobs)
        codec = import_extra("lz4.block", "compress")
        self._compress, self._decompress = codec.compress, codec.decompress
        self._error, self.decoder = codec.LZ4BlockError, _decoder(codec._block.__file__)

    def blob(self, row: np.ndarray) -> bytes:
        block = self._compress(row, store_size=False)
        return block if len(block) < self.row_bytes else row.tobytes()

    def decode(self, blob: bytes) -> bytes:
        return blob if len(blob) == self.row_bytes else self._decompress(blob, self.row_bytes)

    def is_whole(self) -> bool:
        """Whether every row can be read. Takes a pass over them."""
        try:
            return all(
                type(blob) is bytes and len(blob) <= self.row_bytes == len(self.decode(blob))
                for blob in self.blobs
            )
        except self._error:
            return False


@functools.cache
def _decoder(library: str) -> int:
    """0 for a build that hides its functions, whose rows Python then decodes."""
    function = getattr(ctypes.CDLL(library), "LZ4_decompress_safe", None)
    return ctypes.cast(function or 0, ctypes.c_void_p).value or 0
