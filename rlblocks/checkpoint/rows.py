"""The saved forms of a field's rows. Those that are no tensor are made of lists and dicts, which
`torch.load` takes with `weights_only`."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.checkpoint.encoding import CHUNK_BYTES, StoredTensor, is_dense, materialize
from rlblocks.checkpoint.file import CheckpointError
from rlblocks.kernels import torch_kernels
from rlblocks.storage.arrays import Storage
from rlblocks.storage.blobs import Blobs, Compressed, as_array
from rlblocks.storage.fields import Field
from rlblocks.storage.inputs import plain
from rlblocks.storage.nesting import Key, label
from rlblocks.storage.objects import copied
from rlblocks.storage.ragged import fill_entry, length_key, padded, unpadded


def require(condition: Any, what: str) -> None:
    if not condition:
        raise CheckpointError(f"the checkpoint is damaged: {what}")


def chunks(values: Any) -> Iterator[tuple[slice, Any]]:
    """A few megabytes of rows at a time, each with its place."""
    row_bytes = math.prod(values.shape[1:]) * max(values.dtype.itemsize, 1)
    step = max(1, CHUNK_BYTES // max(row_bytes, 8))
    for start in range(0, len(values), step):
        span = slice(start, min(start + step, len(values)))
        yield span, values[span]


def stored_rows(storage: Storage, count: int) -> dict[Key, Any]:
    """The first `count` rows. An `obs` that is also some row's `next_obs` only names that row."""
    values = {}
    for key in storage.keys:
        rows = storage[key]
        is_blobs = isinstance(rows, Blobs)
        values[key] = (
            type(rows)(storage.fields[key], rows.blobs[:count]) if is_blobs else rows[:count]
        )
    entries = saved_rows(values, storage.fields)
    for (key, next_key), frames in storage.shared.items():
        sources, rows = frames.sources(count), values[key]
        own = _entry(type(rows)(storage.fields[key], rows.blobs[sources < 0]))
        entries[key] = {"of": next_key, "sources": torch.from_numpy(sources), "own": own}
    return entries


def saved_rows(values: Mapping[Key, Any], fields: Mapping[Key, Field]) -> dict[Key, Any]:
    """A ragged row is its bytes on every device, or `None` if it is empty."""
    entries = {key: _entry(rows) for key, rows in values.items()}
    for key in [key for key, field in fields.items() if field.ragged]:
        if isinstance(rows := entries[key], Tensor):
            lengths = values[length_key(key)]
            rows = [blob for span, part in chunks(rows) for blob in unpadded(part, lengths[span])]
        entries[key] = [blob or None for blob in rows]
    return entries


def _entry(rows: Any) -> Any:
    if isinstance(rows, Compressed):
        return {"lz4": rows.blobs.tolist()}
    return rows.ravel().tolist() if isinstance(rows, np.ndarray) else rows


def read_rows(
    entries: Mapping[Key, Any], count: int, fields: Mapping[Key, Field]
) -> dict[Key, Any]:
    """`count` rows of each field, checked: tensors, objects, or what reads a slice as a tensor."""
    shared = [key for key in fields if type(entries[key]) is dict and "of" in entries[key]]
    rows = {k: read_field(k, entries[k], count, f) for k, f in fields.items() if k not in shared}
    for key in shared:
        entry, field = entries[key], fields[key]
        sources = read_field(key, entry["sources"], count, Field((), torch.int64))[:].cpu().numpy()
        fits = fields[entry["of"]] == field and field.kind == "numbers"
        require(fits and ((sources >= -1) & (sources < count)).all(), "a shared frame is missing")
        own = read_field(key, entry["own"], int((sources < 0).sum()), field)
        rows[key] = _with_shared(field, own, rows[entry["of"]], sources.copy())
    for key in [key for key, field in fields.items() if field.ragged]:
        sizes = np.fromiter((len(blob or b"") for blob in entries[key]), np.int64)
        lengths, ragged = rows[length_key(key)][:].cpu().numpy().ravel(), fields[key].ragged
        entry_bytes = fill_entry(ragged).nbytes
        fits = not (sizes % entry_bytes).any() and np.array_equal(sizes // entry_bytes, lengths)
        require(fits, f"the rows of {label(key)} do not have their lengths")
        if ragged.width and lengths.max(initial=0) > ragged.width:
            raise CheckpointError(
                f"the checkpoint has {label(key)} of length {lengths.max()}; raise its width"
            )
    return {key: rows[key] for key in fields}


def read_field(name: Any, values: Any, count: int, field: Field) -> Any:
    """`values` as `count` rows of `field`. Objects are copied."""
    shape, problem = (count, *field.shape), f"{name!r} is not {count} rows of {field}"
    if field.ragged:
        shape = shape[: -1 - len(field.ragged.shape)] if field.dtype else shape
        require(type(values) is list and len(values) == math.prod(shape), problem)
        require({bytes, type(None)}.issuperset(map(type, values)), problem)
        blobs = as_array([blob or b"" for blob in values]).reshape(shape)
        return _Padded(field, blobs) if field.dtype else blobs
    if field.dtype is None:
        require(type(values) is list and len(values) == math.prod(shape), problem)
        return copied(as_array(materialize(values)).reshape(shape))
    if type(values) is dict:
        require(type(values["lz4"]) is list and len(values["lz4"]) == count, problem)
        rows = Compressed(field, as_array(values["lz4"]))
        require(rows.is_whole(), problem)
        return rows
    if isinstance(values, Tensor):
        require(is_dense(values) and not values.is_meta, problem)
        values = plain(name, values)
    fits = isinstance(values, Tensor | StoredTensor | Blobs) and values.dtype == field.dtype
    require(fits and values.shape == shape, problem)
    return values


def _with_shared(field: Field, own: Any, others: Any, sources: np.ndarray) -> Any:
    if isinstance(own, Compressed) and isinstance(others, Compressed):
        blobs = others.blobs[sources]
        blobs[sources < 0] = own.blobs
        return Compressed(field, blobs)
    return _Shared(field, own, others, sources)


class _Sliced:
    """`[a:b]` makes those rows as a tensor on the host."""

    def __init__(self, field: Field, count: int) -> None:
        self.field, self.shape, self.dtype = field, (count, *field.shape), field.dtype

    def __len__(self) -> int:
        return self.shape[0]


class _Padded(_Sliced):
    def __init__(self, field: Field, blobs: np.ndarray) -> None:
        super().__init__(field, len(blobs))
        self._blobs = blobs

    def __getitem__(self, span: slice) -> Tensor:
        return padded(torch_kernels, self.field.ragged, self._blobs[span])


class _Shared(_Sliced):
    def __init__(self, field: Field, own: Any, others: Any, sources: np.ndarray) -> None:
        super().__init__(field, len(sources))
        self._own, self._others, self._sources = own, others, sources
        self._places = np.where(sources < 0, np.cumsum(sources < 0) - 1, sources)

    def __getitem__(self, span: slice) -> Tensor:
        is_own, places = self._sources[span] < 0, self._places[span]
        rows = torch.empty((len(places), *self.field.shape), dtype=self.dtype, device="cpu")
        breaks = np.flatnonzero((np.diff(places) != 1) | np.diff(is_own)) + 1
        for start, stop in itertools.pairwise(
            [0, *breaks.tolist(), len(places)] if len(places) else []
        ):
            source, first = self._own if is_own[start] else self._others, int(places[start])
            rows[start:stop] = source[first : first + stop - start]
        return rows
