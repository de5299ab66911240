"""Stored steps, read as they were added."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels import torch_kernels
from rlblocks.kernels.structures import Ledger, Links
from rlblocks.storage.fields import Field
from rlblocks.storage.indexing import pick, take
from rlblocks.storage.nesting import (
    Key,
    MissingFieldError,
    label,
    names,
    nest,
    path,
    root,
)
from rlblocks.storage.objects import copied
from rlblocks.storage.ragged import PaddedRows, fill_entry, length_key, padded


class Steps:
    """The `fields` of the steps in a storage: a table's rows, or steps that wait to become rows.

    Attributes:
        positions: By slot, how many steps of its episode came before, where that is kept.
        paths: The keys at or under each name, and each path of a nested field.
        frames: For each key that is not stored, the key that holds it in the slot before.
        ragged: For each key of a ragged field, that of its lengths.
    """

    def __init__(
        self,
        storage: Any,
        fields: Mapping[Key, Field],
        *,
        kernels: ModuleType = torch_kernels,
        copy_objects: bool = False,
        ledger: Ledger | None = None,
        positions: Tensor | None = None,
        links: Links | None = None,
        frames: Mapping[Key, Key] | None = None,
    ) -> None:
        self.storage, self.fields, self.keys = storage, fields, tuple(fields)
        self.ids, self.ledger = ledger and ledger.ids, ledger
        self.positions, self.links, self.frames = positions, links, frames or {}
        self.nested = not all(isinstance(key, str) for key in fields)
        self.names, self.row_bytes = names(fields), sum(field.nbytes for field in fields.values())
        self.paths: dict[Key, tuple[Key, ...]] = {}
        for key in fields:
            inner: list[Key] = [path(key)[:n] for n in range(2, len(path(key)) + 1)]
            for above in [root(key), *inner]:
                self.paths[above] = (*self.paths.get(above, ()), key)
        self.ragged = {key: length_key(key) for key, field in fields.items() if field.ragged}
        for key, length in self.ragged.items():  # which go wherever their rows do
            self.paths[key] = key, length
        self._kernels = kernels
        self._padded = {
            key: PaddedRows(kernels, fields[key].ragged, blobs)
            for key, blobs in getattr(storage, "objects", {}).items()
            if key in self.ragged and fields[key].ragged.width
        }
        self._stacked: dict[Any, list[tuple[Any, ...]]] = {}
        self._summed: dict[Any, list[tuple[Any, ...]]] = {}
        objects = [key for key in fields if fields[key].dtype is None]
        self._copied = [key for key in objects if copy_objects and key not in self.ragged]
        self._apart = frozenset([*objects, *self.frames])  # from the fields that a kernel gathers

    def __contains__(self, name: Key) -> bool:
        return name in self.paths

    def keys_of(self, name: Key) -> tuple[Key, ...]:
        """Raises `MissingFieldError` if there is no such field."""
        try:
            return self.paths[name]
        except KeyError:
            raise MissingFieldError(name, self.names) from None

    def summed(self, name: str, flag: str) -> list[tuple[Any, ...]]:
        """Each key under `name`, with `flag` if both have an axis of agents and else `None`.

        Raises `ValueError` for a field that has no sum.
        """
        found = self._summed.get(name)
        if found is None:
            found, flags = [], self.fields.get(flag)
            agents = flags.shape if flags and math.prod(flags.shape) > 1 else ()
            for key in self.keys_of(name):
                field = self.fields[key]
                if field.kind != "numbers" or key in self.frames:
                    kind = "ragged rows" if field.ragged else "objects or frames"
                    raise ValueError(f"field {label(key)} holds {kind}, and has no sum")
                found.append(
                    (key, flag if agents and field.shape[: len(agents)] == agents else None)
                )
            if not is_dynamo_compiling():
                self._summed[name] = found
        return found

    def stacked(self, name: Key, next_name: Key | None) -> list[tuple[Any, ...]]:
        """Each key under `name`: itself, the key that stores it, the links if that is in the slot
        before, and its key under `next_name`. Raises `ValueError` if they are unlike."""
        found = self._stacked.get((name, next_name))
        if found is None:
            keys, other = self.keys_of(name), next_name or name
            ours, theirs = ([self.fields[key] for key in self.keys_of(n)] for n in (name, other))
            depth = len(path(name))
            twins = [(*path(other), *path(key)[depth:]) if key != name else other for key in keys]
            alike = [self.fields.get(twin) for twin in twins] == ours
            shared = next_name is not None and self.keys_of(other)[0] in self.frames
            numbers = all(field.kind == "numbers" for field in ours)
            if not alike or len(ours) != len(theirs) or shared or not numbers:
                got = " and ".join(", ".join(map(str, part)) for part in (ours, theirs))
                raise ValueError(
                    f"to be stacked, {name!r} and {other!r} must be numbers of the same shapes and "
                    f"dtypes, got {got}"
                )
            found = [
                (
                    key,
                    self.frames.get(key, key),
                    self.links if key in self.frames else None,
                    next_name and twin,
                )
                for key, twin in zip(keys, twins, strict=True)
            ]
            if not is_dynamo_compiling():
                self._stacked[name, next_name] = found
        return found

    def read(
        self,
        kernels: ModuleType,
        slots: Tensor,
        keys: tuple[Key, ...],
        rows: tuple[int, ...] = (),
        with_ids: bool = False,
    ) -> tuple[dict[Key, Any], Any]:
        """Copies of the fields `keys` at contiguous `slots`, and the ids. Nothing is `padded`.

        With `rows`, one for each key and a last for the ids, each is read at that row of `slots`.
        """
        ledger, apart = self.ledger if with_ids else None, self._apart
        if not apart or not [key for key in keys if key in apart]:
            values, ids = kernels.gather_rows(self.storage, keys, ledger, slots, rows)
        else:
            stored = tuple(key for key in keys if key not in apart)
            own = rows and (*(rows[keys.index(key)] for key in stored), rows[-1])
            values, ids = kernels.gather_rows(self.storage, stored, ledger, slots, own)
            for at, key in enumerate(keys):
                if key in apart:
                    values[key] = self._read_apart(kernels, key, slots[rows[at]] if rows else slots)
            values = {key: values[key] for key in keys}
        if self._copied:
            values |= {key: copied(values[key]) for key in self._copied if key in values}
        return values, ids

    def _read_apart(self, kernels: ModuleType, key: Key, slots: Tensor) -> Any:
        if self.links is not None and key in self.frames:
            key, slots = self.frames[key], take(self.links.previous, slots)
        if key in self.ragged and self.fields[key].dtype is None and is_dynamo_compiling():
            if key not in self._padded:
                raise ValueError(f"to be compiled, {label(key)} needs Ragged(dtype, width=...)")
            return take(self._padded[key], slots)
        if self.fields[key].dtype is None:
            return take(self.storage[key], slots)
        return kernels.gather_rows(self.storage, (key,), None, slots, ())[0][key]

    def padded(self, values: dict[Key, Any]) -> dict[Key, Any]:
        """`values` with ragged rows as tensors."""
        for key in self.ragged:
            if key in values and not isinstance(rows := values[key], Tensor):
                values = values | {key: padded(self._kernels, self.fields[key].ragged, rows)}
        return values

    def masked(self, values: dict[Key, Any], mask: Tensor) -> dict[Key, Any]:
        """`values` where `mask` holds, and elsewhere zeros, `None` or an empty ragged row."""
        fills = {
            key: fill_entry(ragged, mask.device)
            for key in self.ragged
            if getattr(values.get(key), "dtype", None) is (ragged := self.fields[key].ragged).dtype
        }
        return {key: pick(mask, each, fills.get(key)) for key, each in values.items()}

    def as_given(self, values: dict[Key, Any]) -> dict[str, Any]:
        """`values` by name, nested as the steps were."""
        values = self.padded(values) if self.ragged else values
        return nest(values) if self.nested else values  # type: ignore[return-value]
