"""Checked rows on their way into a storage."""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.storage.arrays import Storage
from rlblocks.storage.fields import NUMPY_DTYPES, Field
from rlblocks.storage.indexing import take
from rlblocks.storage.inputs import as_tensor, plain
from rlblocks.storage.nesting import Key, label


class Incoming:
    """Values by key, each `[count, ...]`, or for a `single` row without that axis.

    They are tensors, arrays of objects, or whatever else the back end's `count_rows` accepts.

    Attributes:
        mask: `None`, or off the CPU which rows are real. The others come last.
        strays: `None`, or off the CPU which of a call's steps had a bad stream.
        carried: By column, priorities that came with the rows; NaN where a row has none.
        pieces: `None`, or for more rows than should be in memory, what yields them in parts.
    """

    mask: Tensor | None = None
    strays: Tensor | None = None
    carried: Mapping[str, Tensor] = {}
    pieces: Any = None

    def __init__(
        self,
        values: dict[Key, Any],
        fields: Mapping[Key, Field],
        count: int,
        device: torch.device,
        single: bool = False,
    ) -> None:
        self.values, self.fields, self.count = values, fields, count
        self.device, self.single = device, single

    def tensor(self, key: Key) -> Any:
        """One field as a tensor `[count, ...]` on the device, or as an array of objects."""
        value = self.values[key]
        if isinstance(value, Tensor):
            return value[None] if self.single else value
        dtype = self.fields[key].dtype
        if dtype is None:
            return value
        value = np.asarray(value, NUMPY_DTYPES[dtype])
        return as_tensor(value[None] if self.single else value, self.device)

    def tensors(self) -> "Incoming":
        """The same rows, with an axis of rows, and with values that can be replaced by tensors."""
        rows = Incoming(
            {k: self.tensor(k) for k in self.fields}, self.fields, self.count, self.device
        )
        rows.mask, rows.carried = self.mask, self.carried
        return rows

    def select(self, index: Tensor, mask: Tensor | None = None) -> "Incoming":
        """A copy of some rows."""
        values = {key: take(self.tensor(key), index) for key in self.fields}
        rows = Incoming(values, self.fields, index.shape[0], self.device)
        rows.mask, rows.carried = mask, {n: take(v, index) for n, v in self.carried.items()}
        return rows

    def copy_views(self) -> None:
        """Copies the values that may be views of a table, and would change as it is written."""
        for key, value in self.values.items():
            if isinstance(value, Tensor):
                self.values[key] = value.clone()
            elif isinstance(value, np.ndarray) and value.base is not None:
                self.values[key] = value.copy()

    def parts(
        self, kernels: ModuleType, storage: Storage, slots: Tensor
    ) -> Iterable[tuple[Tensor, "Incoming"]]:
        """What to write to `storage`: pairs of slots and rows that are `ready_for` it."""
        return ((slots, self.ready_for(kernels, storage, slots)),)

    def ready_for(self, kernels: ModuleType, storage: Storage, slots: Any = None) -> "Incoming":
        """The rows in the form that `storage` takes, so that writing them cannot fail.

        A storage with blobs needs their `slots`.
        """
        rows = self
        if kernels.count_rows(storage, self.values, self.single) != self.count:
            rows = self.checked()
        if storage.blobs:
            rows = Incoming(rows.values.copy(), self.fields, self.count, self.device, rows.single)
            given = {key: self._on_host(key) for key in storage.blobs}
            for (key, next_key), frames in storage.shared.items():
                blobs = frames.encode(given.pop(key), given.pop(next_key), slots.tolist())
                rows.values[key], rows.values[next_key] = blobs
            for key, values in given.items():
                wanted = slots.numpy() < storage.count - 1
                rows.values[key] = storage.blobs[key].encode(values, wanted)
        return rows

    def checked(self) -> "Incoming":
        """As contiguous tensors. Raises `ValueError` if a block has changed a field's shape."""
        values = {key: self._checked(key) for key in self.fields}
        rows = Incoming(values, self.fields, self.count, self.device)
        rows.carried = self.carried
        return rows

    def _on_host(self, key: Key) -> Any:
        """As `_checked`, but leaves a numpy array that is right as it is."""
        value, field = self.values[key], self.fields[key]
        if type(value) is np.ndarray and value.dtype is NUMPY_DTYPES.get(field.dtype):
            value = value[None] if self.single else value
            if value.shape == (self.count, *field.shape):
                return value
        return self._checked(key)

    def _checked(self, key: Key) -> Any:
        values = self.tensor(key)
        values = plain(key, values).contiguous() if isinstance(values, Tensor) else values
        if not (self.fields[key].holds(values) and values.shape[:1] == (self.count,)):
            raise ValueError(f"field {label(key)} changed while blocks were asked about its rows")
        return values
