"""Where the fields of the rows lie."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlblocks.free_memory import require_room
from rlblocks.memory import host_bytes, zeros
from rlblocks.table.fields import NUMPY_DTYPES, Field
from rlblocks.table.nesting import Key, label

_PACKED_BYTES = 512  # larger fields gain nothing from their neighbours' cache lines


def blank(count: int, field: Field, device: torch.device) -> Any:
    """Zeros `[count, *shape]`, or as many `None`."""
    if field.dtype is None:
        return np.full((count, *field.shape), None, object)
    return zeros((count, *field.shape), field.dtype, device)


class Storage:
    """A tensor `[count, ...]` for each field; for a field of objects, a numpy array.

    With `packed`, a row's small fields lie side by side, so that reading it misses the cache once.
    Raises `DoesNotFitError` before anything is allocated.
    """

    def __init__(
        self,
        fields: dict[Key, Field],
        count: int,
        device: torch.device,
        packed: bool,
        directory: Path | None,
    ) -> None:
        self.fields = fields
        self.keys = tuple(fields)
        self.nested = not all(isinstance(key, str) for key in fields)
        self.objects = {key: np.empty(0, object) for key in fields if fields[key].dtype is None}
        self.tensors: dict[Key, torch.Tensor] = {}
        self.arrays: dict[Key, np.ndarray] = {}  # the tensors' memory, on the CPU
        self.plans: dict[Any, Any] = {}  # for kernels to keep what they work out from the layout
        if self.objects and device.type != "cpu":
            raise ValueError(
                f"field {label(next(iter(self.objects)))} holds objects, which cannot live on "
                f'{device}; use device="cpu" with deliver_to='
            )
        numeric = [key for key in fields if key not in self.objects]
        small = [key for key in numeric if packed and fields[key].nbytes <= _PACKED_BYTES]
        self.packed_keys, self.packed = small, np.empty((0, 0), np.uint8)  # their bytes by row
        groups = [small] * bool(small) + [[key] for key in numeric if key not in small]
        self.nbytes = count * (sum(map(self._row_bytes, groups)) + 8 * len(self.objects))
        require_room(self.nbytes, device, directory)
        self.objects = {key: blank(count, fields[key], device) for key in self.objects}
        with torch.inference_mode(False):
            for group in groups:
                if device.type == "cpu":
                    self._lay_out(group, count, directory)
                else:
                    self.tensors[group[0]] = blank(count, fields[group[0]], device)
        self.targets = [(key, self.arrays.get(key)) for key in fields]

    def __getitem__(self, key: Key) -> Any:
        return self.objects[key] if key in self.objects else self.tensors[key]

    def _item_bytes(self, key: Key) -> int:
        return getattr(self.fields[key].dtype, "itemsize", 8)

    def _row_bytes(self, group: list[Key]) -> int:
        total = max(1, sum(self.fields[key].nbytes for key in group))
        return total + -total % max(map(self._item_bytes, group))

    def _lay_out(self, group: list[Key], count: int, directory: Path | None) -> None:
        stride, offset = self._row_bytes(group), 0
        memory = host_bytes(count * stride, directory).reshape(count, stride)
        if group is self.packed_keys:
            self.packed = memory
        for key in sorted(group, key=self._item_bytes, reverse=True):  # which aligns every field
            field = self.fields[key]
            assert field.dtype is not None
            dtype = NUMPY_DTYPES.get(field.dtype, f"i{field.dtype.itemsize}")
            part = memory[:, offset : offset + field.nbytes].view(dtype)
            self.arrays[key] = part.reshape(count, *field.shape)
            self.tensors[key] = torch.from_numpy(self.arrays[key]).view(field.dtype)
            offset += field.nbytes
