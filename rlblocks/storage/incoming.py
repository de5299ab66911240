"""Checked rows on their way into a storage."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.storage.arrays import Storage
from rlblocks.storage.fields import NUMPY_DTYPES, Field
from rlblocks.storage.indexing import take
from rlblocks.storage.inputs import as_tensor, host_array, plain
from rlblocks.storage.nesting import Key

_HOST_TYPES = {np.ndarray, float, int, bool, *(dtype.type for dtype in NUMPY_DTYPES.values())}
_NONE_CARRIED: Mapping[str, Tensor] = {}


class Incoming:
    """Values by key: arrays or tensors `[count, ...]`, or for a `single` row without that axis.

    Attributes:
        mask: `None`, or off the CPU which rows are real. The others come last.
        plain: Whether all values are known to be numpy's or Python's numbers.
        carried: By column, priorities that came with the rows; NaN where a row has none.
    """

    __slots__ = ("carried", "count", "device", "fields", "mask", "plain", "single", "values")

    def __init__(
        self,
        values: dict[Key, Any],
        fields: Mapping[Key, Field],
        count: int,
        device: torch.device,
        single: bool = False,
        plain: bool = False,
    ) -> None:
        self.values, self.fields, self.count = values, fields, count
        self.device, self.single, self.plain = device, single, plain
        self.mask: Tensor | None = None
        self.carried = _NONE_CARRIED

    def tensor(self, key: Key) -> Any:
        """One field as a tensor `[count, ...]` on the device, or as an array of objects."""
        value = self.values[key]
        if type(value) is not np.ndarray and not isinstance(value, Tensor):
            value = np.asarray(value, NUMPY_DTYPES[self.fields[key].dtype])
        if type(value) is np.ndarray and value.dtype.hasobject:
            return value
        return as_tensor(value[None] if self.single else value, self.device)

    def select(self, index: Tensor, mask: Tensor | None) -> "Incoming":
        values = {key: take(self.tensor(key), index) for key in self.values}
        rows = Incoming(values, self.fields, index.shape[0], self.device)
        rows.mask, rows.carried = mask, {n: take(v, index) for n, v in self.carried.items()}
        return rows

    def for_storage(self, storage: Storage, slots: Tensor | None = None) -> dict[Key, Any]:
        """The values in the form that `storage` takes, so that writing them cannot fail.

        Rows that go to the spare slot among `slots` are not compressed.
        """
        values, arrays = self.values, storage.arrays
        if len(arrays) == len(storage.keys) and (
            self.plain or _HOST_TYPES.issuperset(map(type, values.values()))
        ):
            return values
        ready: dict[Key, Any] = {}
        for key in storage.keys:
            if key in arrays:
                value = values[key]
                if type(value) not in _HOST_TYPES and isinstance(value, Tensor):
                    value = value if value.is_cpu else as_tensor(value, self.device)
                    value = host_array(key, value, arrays[key].dtype)
                ready[key] = value
            elif key in storage.compressed:
                rows = values[key]
                if type(rows) is not np.ndarray:
                    rows = plain(key, self.tensor(key))
                elif self.single:
                    rows = rows[None]
                wanted = None if slots is None or self.single else slots.numpy() < storage.count - 1
                ready[key] = storage.compressed[key].encode(rows, wanted)
            else:
                ready[key] = self.tensor(key)
        return ready

    def detach_from(self, storage: Storage) -> None:
        """Copies whatever may share memory with `storage`, and would change as it is written."""
        for key, value in self.values.items():
            if isinstance(value, Tensor):
                self.values[key] = value.clone()
            elif type(value) is np.ndarray and value.base is not None:
                held = [*storage.objects.values(), *storage.arrays.values()]
                if any(np.may_share_memory(value, array) for array in held):
                    self.values[key] = value.copy()
