"""Where the fields of the rows lie."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlblocks.storage.blobs import BLOB_BYTES, Blobs, Compressed, held_bytes
from rlblocks.storage.fields import NUMPY_DTYPES, Field, host_dtype
from rlblocks.storage.frames import SharedFrames
from rlblocks.storage.free_memory import require_room
from rlblocks.storage.memory import Twinned, host_bytes, zeros
from rlblocks.storage.nesting import Key, label, root

_POINTER_BYTES = 8  # a field no larger than this cannot shrink
_LINES_BYTES = 128  # a row no longer than this is two cache lines
_PACKED_BYTES = 512  # larger fields gain nothing from their neighbours' cache lines


def blank(count: int, field: Field, device: torch.device) -> Any:
    """Zeros `[count, *shape]`, or as many `None`."""
    if field.dtype is None:
        return np.full((count, *field.shape), None, object)
    return zeros((count, *field.shape), field.dtype, device)


def require_host(fields: Mapping[Key, Field], device: torch.device) -> None:
    """Raises `ValueError` for a field of objects off the CPU."""
    for key, field in fields.items():
        if field.dtype is None and field.ragged and device.type != "cpu":
            raise ValueError(
                f"field {label(key)} needs a fixed width to live on {device}: declare it as "
                'Ragged(dtype, width=...), or use device="cpu" with deliver_to='
            )
        if field.dtype is None and device.type != "cpu":
            raise ValueError(
                f"field {label(key)} holds objects, which cannot live on {device}; "
                'use device="cpu" with deliver_to='
            )


class Storage(Twinned):
    """A tensor `[count, ...]` for each field; for objects a numpy array, or else `Blobs`.

    With `packed`, a row's small fields lie side by side, so that reading it misses the cache once.
    `scalars_apart` packs rewards and flags by themselves, for windows that read only those.
    `pairs` are keys of `obs` and of `next_obs` whose equal frames are stored once, in memory.
    Raises `DoesNotFitError` before anything is allocated.
    """

    def __init__(
        self,
        fields: dict[Key, Field],
        count: int,
        device: torch.device,
        packed: bool,
        directory: Path | None = None,
        compress: Collection[str] = (),
        scalars_apart: bool = False,
        pairs: Mapping[Key, Key] = {},
    ) -> None:
        self.fields, self.keys, self.count = fields, tuple(fields), count
        self.tensors: dict[Key, torch.Tensor] = {}
        self.device = device
        self.numpy_dtypes = {key: NUMPY_DTYPES.get(field.dtype) for key, field in fields.items()}
        objects = [key for key in fields if fields[key].dtype is None]
        require_host(fields, device)
        if unfit := [key for key in objects if root(key) in compress]:
            raise ValueError(
                f"field {label(unfit[0])} holds {fields[unfit[0]].kind}, which cannot be compressed"
            )
        squeezed = [k for k in fields if root(k) in compress and fields[k].nbytes > _POINTER_BYTES]
        pairs = {
            key: next_key
            for key, next_key in pairs.items()
            if (key in squeezed) == (next_key in squeezed) and (key in squeezed or not directory)
        }
        images = [key for pair in pairs.items() for key in pair if key not in squeezed]
        self.others = (*objects, *squeezed, *images)
        numeric = [key for key in fields if key not in self.others]
        small = [key for key in numeric if packed and fields[key].nbytes <= _PACKED_BYTES]
        scalars = [key for key in small if scalars_apart and fields[key].nbytes <= _POINTER_BYTES]
        if sum(fields[key].nbytes for key in small) <= _LINES_BYTES or scalars == small:
            scalars = []
        small = [key for key in small if key not in scalars]
        groups = [group for group in (small, scalars) if group]
        groups += [[key] for key in numeric if key not in small and key not in scalars]
        self._fixed_bytes = count * (sum(map(self._row_bytes, groups)) + 8 * len(self.others))
        frame_bytes = sum(fields[key].nbytes + BLOB_BYTES for key in images if key in pairs)
        require_room(self._fixed_bytes + count * frame_bytes, device, directory)
        self.objects = {key: blank(count, fields[key], device) for key in objects}
        self.compressed = {k: Compressed(fields[k], np.empty(count, object)) for k in squeezed}
        self.blobs = {k: Blobs(fields[k], np.empty(count, object)) for k in images}
        self.blobs |= self.compressed
        self.shared = {
            pair: SharedFrames(self.blobs[pair[0]], self.blobs[pair[1]]) for pair in pairs.items()
        }
        with torch.inference_mode(False):
            for group in groups:
                if device.type == "cpu":
                    self._lay_out(group, count, directory)
                else:
                    self.tensors[group[0]] = blank(count, fields[group[0]], device)
        self._by_key: dict[Key, Any] = {**self.tensors, **self.objects, **self.blobs}

    def __getitem__(self, key: Key) -> Any:
        return self._by_key[key]

    @property
    def nbytes(self) -> int:
        """With a frame for each slot that has none yet. Takes a pass over any blobs."""
        arrays = [array for key, array in self.objects.items() if self.fields[key].ragged]
        total = self._fixed_bytes + held_bytes(arrays + [b.blobs for b in self.blobs.values()])
        for (key, _), frames in self.shared.items():
            empty = 0 if key in self.compressed else frames.obs.blobs[:-1].tolist().count(None)
            total += frames.hints.nbytes + empty * (frames.obs.row_bytes + BLOB_BYTES)
        return total

    def forget(self) -> None:
        """Frees the memory that objects and blobs take."""
        for array in [*self.objects.values(), *(each.blobs for each in self.blobs.values())]:
            array.fill(None)

    def _item_bytes(self, key: Key) -> int:
        return getattr(self.fields[key].dtype, "itemsize", 8)

    def _row_bytes(self, group: list[Key]) -> int:
        total = max(1, sum(self.fields[key].nbytes for key in group))
        return total + -total % max(map(self._item_bytes, group))

    def _lay_out(self, group: list[Key], count: int, directory: Path | None) -> None:
        stride, offset = self._row_bytes(group), 0
        memory = host_bytes(count * stride, directory).reshape(count, stride)
        for key in sorted(group, key=self._item_bytes, reverse=True):  # which aligns every field
            field = self.fields[key]
            assert field.dtype is not None
            dtype = host_dtype(field.dtype)
            part = memory[:, offset : offset + field.nbytes].view(dtype)
            values = torch.from_numpy(part.reshape(count, *field.shape))
            self.tensors[key] = values.view(field.dtype)
            offset += field.nbytes
