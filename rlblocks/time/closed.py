"""The rows of more windows than should be in memory at once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rlblocks.storage.arrays import Storage, blank
from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import Key


class ManyRows(Incoming):
    """Reads a field only when a block asks for it, and in the end only the rows that are kept.

    `read(index)` gives the values of the rows `index`, which are at most `at_once`.
    """

    __slots__ = ("_at_once", "_read")

    def __init__(
        self,
        fields: Mapping[Key, Field],
        count: int,
        device: torch.device,
        read: Callable[[Tensor], dict[Key, Any]],
        at_once: int,
    ) -> None:
        super().__init__({}, fields, count, device)
        self._read, self._at_once = read, at_once

    def _in_parts(self, keys: list[Key], index: Tensor) -> dict[Key, Any]:
        values = {key: blank(index.shape[0], self.fields[key], self.device) for key in keys}
        for start in range(0, index.shape[0] if keys else 0, self._at_once):
            part = self._read(index[start : start + self._at_once])
            for key in keys:
                values[key][start : start + self._at_once] = part[key]
        return values

    def tensor(self, key: Key) -> Any:
        if key not in self.values:
            self.values |= self._in_parts([key], torch.arange(self.count, device=self.device))
        return self.values[key]

    def kept(self, storage: Storage, slots: Tensor) -> tuple[Incoming, Tensor]:
        """The rows that do not go to the spare slot, and their slots. Off the CPU, all."""
        index = torch.arange(self.count, device=self.device)
        index = index[slots < storage.count - 1] if slots.is_cpu else index
        values = {key: take(known, index) for key, known in self.values.items()}
        values |= self._in_parts([key for key in self.fields if key not in values], index)
        return Incoming(values, self.fields, index.shape[0], self.device), take(slots, index)
