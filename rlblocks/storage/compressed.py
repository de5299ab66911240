"""A field whose rows are each compressed without loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.extras import import_extra
from rlblocks.storage.fields import Field
from rlblocks.storage.free_memory import DoesNotFitError, require_room

_CPU = torch.device("cpu")
_OBJECT_BYTES = 41  # a bytes object's header, and its share of the allocator's rounding
_CHECKED_EVERY = 64 << 20  # bytes written between two looks at the free memory


class Compressed:
    """Indexes like a tensor `[count, ...]`, and takes rows from `encode`.

    A row is an LZ4 block; or its plain bytes, where the block would be no shorter; or `None`.
    """

    def __init__(self, field: Field, blocks: np.ndarray) -> None:
        assert field.dtype is not None
        self.blocks, self.dtype, self.shape = blocks, field.dtype, (len(blocks), *field.shape)
        self._width, self._unchecked = field.nbytes, 0
        self.no_rows = torch.empty((0, *field.shape), dtype=field.dtype, device=_CPU)
        codec = import_extra("lz4.block", "compress")
        self._compress, self._decompress = codec.compress, codec.decompress
        self._error = codec.LZ4BlockError

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def nbytes(self) -> int:
        """Takes a pass over the rows."""
        return self.blocks.nbytes + sum(len(each) + _OBJECT_BYTES for each in self.blocks if each)

    def encode(self, values: Tensor | np.ndarray, wanted: Any = None) -> np.ndarray:
        """The blocks of `values` `[n, ...]`; `None` where the flags `wanted` are false.

        Raises `DoesNotFitError` if memory is running out.
        """
        rows: np.ndarray
        if isinstance(values, np.ndarray):
            rows = values.ravel().view(np.uint8)
        else:
            rows = values.contiguous().view(-1).view(torch.uint8).numpy()
        rows = rows.reshape(len(values), self._width)
        if self._unchecked > _CHECKED_EVERY:
            require_room(2 * _CHECKED_EVERY, _CPU)
            self._unchecked = 0
        blocks = np.empty(len(rows), object)
        try:
            for at in range(len(rows)):
                if wanted is None or wanted[at]:
                    block = self._compress(row := rows[at], store_size=False)
                    blocks[at] = block if len(block) < self._width else row.tobytes()
                    self._unchecked += len(block)
        except MemoryError:
            raise DoesNotFitError(
                "the memory ran out while compressing these rows, so they were not added; the "
                "buffer holds what it held, and needs a lower capacity"
            ) from None
        return blocks

    def is_whole(self) -> bool:
        """Whether every row can be read. Takes a pass over them."""
        return all(map(self._is_readable, self.blocks))

    def _is_readable(self, block: Any) -> bool:
        width = self._width
        if type(block) is not bytes or len(block) > width:
            return False
        try:
            return len(block) == width or len(self._decompress(block, width)) == width
        except self._error:
            return False

    def __setitem__(self, index: Any, blocks: np.ndarray) -> None:
        self.blocks[index] = blocks

    def __getitem__(self, index: Any) -> Tensor:
        blocks, width = self.blocks[index], self._width
        if not blocks.size:  # torch cannot view an empty array as a wider dtype
            return torch.empty((*blocks.shape, *self.shape[1:]), dtype=self.dtype, device=_CPU)
        rows = np.empty(blocks.size * width, np.uint8)
        starts: dict[int, int] = {}
        target = rows.data
        for at, block in enumerate(blocks.ravel().tolist()):
            start = at * width
            earlier = starts.setdefault(id(block), start)  # stacks overlap and repeat frames
            if earlier != start:
                block = target[earlier : earlier + width]
            elif block is None:
                block = bytes(width)
            elif len(block) != width:
                block = self._decompress(block, width)
            target[start : start + width] = block
        return torch.from_numpy(rows).view(self.dtype).view(*blocks.shape, *self.shape[1:])
