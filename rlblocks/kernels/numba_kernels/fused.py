"""The addresses and the room that `numba_loops.fused` works with."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rlblocks.kernels.numba_kernels.forms import Forms
from rlblocks.kernels.numba_kernels.gather import row_loops
from rlblocks.kernels.numba_loops import fused
from rlblocks.kernels.numba_loops.pointers import entry_of
from rlblocks.kernels.structures import Ledger, Links
from rlblocks.storage.arrays import Storage
from rlblocks.storage.fields import Field
from rlblocks.storage.nesting import Key

__all__ = ["WritePlan"]


class WritePlan:
    """For writes of up to `room` rows of `fields`.

    `check` and `commit` are the loops themselves, whose `plan_at` is `address`.
    """

    def __init__(
        self,
        ledger: Ledger,
        links: Links | None,
        storage: Storage,
        fields: Mapping[Key, Field],
        flags: list[str],
        frames: Mapping[Key, Key],
        newest: Tensor | None,
        lengths: Tensor,
        room: int,
    ) -> None:
        self.check, self.commit, self._ledger = (
            entry_of(fused.check),
            entry_of(fused.commit),
            ledger,
        )
        forms = Forms(fields, storage.spans)
        stream_forms = Forms({"": Field((), torch.int64)}, {})
        width = links.width if links else 0
        changed = 3 * room + min(3 * room * width, ledger.capacity)
        sizes = np.array([room] * 4 + [2 * width, changed])
        work = np.empty(sizes.sum(), np.int64)
        words = [ledger.address, links.address if links else 0, forms.address, stream_forms.address]
        words += [0 if newest is None else newest.data_ptr(), lengths.data_ptr(), len(lengths) - 1]
        words += [*map(forms.address_of, flags), *[0] * (2 - len(flags)), len(frames)]
        words += [room, *(work.ctypes.data + 8 * (sizes.cumsum() - sizes)).tolist(), 0, 0]
        words += [forms.address_of(key) for pair in frames.items() for key in pair]
        self._memory = (
            np.array(words, np.int64),
            forms,
            stream_forms,
            work,
            storage,
            newest,
            lengths,
        )
        self.address, self._changed_at = self._memory[0].ctypes.data, words[fused.CHANGED]

    def changed(self, count: int) -> Tensor:
        """The `count` slots that the last commit changed, for use before the next."""
        slots, slots_at = self._ledger.reused["changed", count]
        row_loops.copy_bytes(slots_at, self._changed_at, 8 * count)
        return slots
