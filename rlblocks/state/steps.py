"""Stored steps, read as they were added."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.kernels.structures import Ledger, Links
from rlblocks.storage.fields import Field
from rlblocks.storage.indexing import take
from rlblocks.storage.inputs import copied
from rlblocks.storage.nesting import (
    Key,
    MissingFieldError,
    label,
    names,
    nest,
    path,
    renamed,
    root,
)


class Steps:
    """The `fields` of the steps in a storage: a table's rows, or steps that wait to become rows.

    Attributes:
        positions: By slot, how many steps of its episode came before, where that is kept.
        paths: The keys at or under each name, and each path of a nested field.
        frames: For each key that is not stored, the key that holds it in the slot before.
    """

    def __init__(
        self,
        storage: Any,
        fields: Mapping[Key, Field],
        *,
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
        self._stacked: dict[Any, list[tuple[Any, ...]]] = {}
        self._summed: dict[Any, list[tuple[Any, ...]]] = {}
        self._copied = [key for key in fields if copy_objects and fields[key].dtype is None]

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
                if field.dtype is None or key in self.frames:
                    raise ValueError(f"field {label(key)} holds objects or frames, and has no sum")
                found.append(
                    (key, flag if agents and field.shape[: len(agents)] == agents else None)
                )
            if not is_dynamo_compiling():
                self._summed[name] = found
        return found

    def stacked(self, name: str, next_name: str | None) -> list[tuple[Any, ...]]:
        """Each key under `name`: itself, the key that stores it, the links if that is in the slot
        before, and its key under `next_name`. Raises `ValueError` if they are unlike."""
        found = self._stacked.get((name, next_name))
        if found is None:
            keys, other = self.keys_of(name), next_name or name
            ours, theirs = ([self.fields[key] for key in self.keys_of(n)] for n in (name, other))
            alike = [self.fields.get(renamed(key, other)) for key in keys] == ours
            shared = next_name is not None and self.keys_of(other)[0] in self.frames
            if not alike or len(ours) != len(theirs) or shared or not all(f.dtype for f in ours):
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
                    next_name and renamed(key, next_name),
                )
                for key in keys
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
        """Copies of the fields `keys` at contiguous `slots`, and the ids.

        With `rows`, one for each key and a last for the ids, each is read at that row of `slots`.
        """
        ledger, frames = self.ledger if with_ids else None, self.frames
        if not frames or not [key for key in frames if key in keys]:
            values, ids = kernels.gather_rows(self.storage, keys, ledger, slots, rows)
        else:
            assert self.links is not None
            stored = tuple(key for key in keys if key not in frames)
            own = rows and (*(rows[keys.index(key)] for key in stored), rows[-1])
            values, ids = kernels.gather_rows(self.storage, stored, ledger, slots, own)
            for at, key in enumerate(keys):
                if key in frames:
                    earlier = take(self.links.previous, slots[rows[at]] if rows else slots)
                    found = kernels.gather_rows(self.storage, (frames[key],), None, earlier, ())[0]
                    values[key] = found[frames[key]]
            values = {key: values[key] for key in keys}
        if self._copied:
            values |= {key: copied(values[key]) for key in self._copied if key in values}
        return values, ids

    def as_given(self, values: dict[Key, Any]) -> dict[str, Any]:
        """`values` by name, nested as the steps were."""
        return nest(values) if self.nested else values  # type: ignore[return-value]
