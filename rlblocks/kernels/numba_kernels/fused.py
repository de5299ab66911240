"""The addresses and the room that `numba_loops.fused` works with."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from rlblocks.kernels.numba_kernels.forms import Forms
from rlblocks.kernels.numba_kernels.outputs import at
from rlblocks.kernels.numba_loops import fused
from rlblocks.kernels.numba_loops.pointers import entry_of
from rlblocks.kernels.structures import Ledger, Links
from rlblocks.storage.arrays import Storage
from rlblocks.storage.fields import Field
from rlblocks.storage.nesting import Key

__all__ = ["WritePlan"]

_MOST_VIEWS = 64


class WritePlan:
    """For writes of up to `room` rows of `fields`, and of priorities to `columns`.

    Each column is its values and its highest. `check` and `commit` are the loops themselves, and
    their `plan_at` is `address`.
    """

    def __init__(
        self,
        ledger: Ledger,
        links: Links | None,
        storage: Storage,
        fields: Mapping[Key, Field],
        flags: list[str],
        frames: Mapping[Key, Key],
        columns: list[tuple[Tensor, Tensor]],
        newest: Tensor | None,
        lengths: Tensor,
        room: int,
    ) -> None:
        self.check, self.commit = entry_of(fused.check), entry_of(fused.commit)
        forms, stream_forms = Forms(fields, storage.spans), Forms({"": Field((), torch.int64)}, {})
        width, entries = links.width if links else 0, 2 * room if frames else room
        changed = 3 * entries + min(3 * entries * width, ledger.capacity)
        sizes = np.array([entries] * 9 + [2 * width, changed])
        work = np.empty(sizes.sum(), np.int64)
        words = [ledger.address, links.address if links else 0, forms.address, stream_forms.address]
        words += [at(newest), at(lengths), len(lengths) - 1]
        words += [*map(forms.address_of, flags), *[0] * (2 - len(flags)), len(columns), len(frames)]
        words += [room, *(work.ctypes.data + 8 * (sizes.cumsum() - sizes)).tolist(), 0, 0, 0]
        words += [word for values, highest in columns for word in (at(values), at(highest), 0, 0)]
        words += [forms.address_of(key) for pair in frames.items() for key in pair]
        array = np.array(words, np.int64)
        self.address, self._words = array.ctypes.data, array.data
        self._pointed_to = forms, stream_forms, storage, newest, lengths
        self._changed, self._views = work[-changed:], dict[int, Tensor]()
        self._sources = work[(fused.SOURCES - fused.STREAMS) * entries :]

    def sources(self, entries: int) -> np.ndarray | None:
        """The step of each of the last check's `entries`; `None` unless some are fillers."""
        return None if self._words[fused.STEP_COUNT] == entries else self._sources[:entries].copy()

    def give(self, priorities: Iterable[Tensor]) -> None:
        """Names the newcomers' priorities, column by column, for the next `commit`."""
        word = fused.COLUMNS + 2
        for values in priorities:
            self._words[word] = values.data_ptr()
            self._words[word + 1] = values.dtype is torch.float64
            word += 4

    def changed(self, count: int) -> Tensor:
        """The `count` slots that the last commit changed, for use before the next."""
        view = self._views.get(count)
        if view is None:
            view = torch.from_numpy(self._changed[:count])
            if len(self._views) < _MOST_VIEWS:
                self._views[count] = view
        return view
