"""Stored steps, read as they were added."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from rlblocks.kernels.structures import Links
from rlblocks.storage.fields import Field
from rlblocks.storage.indexing import take
from rlblocks.storage.inputs import copied
from rlblocks.storage.nesting import Key, MissingFieldError, keys_under, names, nest


class Steps:
    """The `fields` of the steps in a storage: a table's rows, or steps that wait to become rows.

    Attributes:
        positions: By slot, how many slots of its episode came before, where that is kept.
        frames: For each key that is not stored, the key that holds it in the slot before.
    """

    def __init__(
        self,
        storage: Any,
        fields: Mapping[Key, Field],
        *,
        copy_objects: bool = False,
        ids: Tensor | None = None,
        positions: Tensor | None = None,
        links: Links | None = None,
        frames: Mapping[Key, Key] | None = None,
    ) -> None:
        self.storage, self.fields, self.keys = storage, fields, tuple(fields)
        self.ids, self.positions, self.links, self.frames = ids, positions, links, frames or {}
        self.nested = not all(isinstance(key, str) for key in fields)
        self.names = names(fields)
        self._keys_of: dict[Key, tuple[Key, ...]] = {key: (key,) for key in fields}
        self._keys_of |= {name: keys_under(name, fields) for name in self.names}
        self._copied = [key for key in fields if copy_objects and fields[key].dtype is None]

    def __contains__(self, name: Key) -> bool:
        return name in self._keys_of

    def keys_of(self, name: Key) -> tuple[Key, ...]:
        """Raises `MissingFieldError` if there is no such field."""
        try:
            return self._keys_of[name]
        except KeyError:
            raise MissingFieldError(name, self.names) from None

    def read(
        self,
        kernels: ModuleType,
        slots: Tensor,
        keys: tuple[Key, ...],
        row: int = -1,
        with_ids: bool = False,
    ) -> tuple[dict[Key, Any], Any]:
        """Copies of the fields `keys` at contiguous `slots`, or at `slots[row]`; and the ids."""
        ids, frames = self.ids if with_ids else None, self.frames
        if not frames or not [key for key in frames if key in keys]:
            values, ids = kernels.gather_rows(self.storage, keys, ids, slots, row)
        else:
            assert self.links is not None
            stored = tuple(key for key in keys if key not in frames)
            values, ids = kernels.gather_rows(self.storage, stored, ids, slots, row)
            earlier = take(self.links.previous, slots if row < 0 else slots[row])
            shared = tuple(frames[key] for key in keys if key in frames)
            held = kernels.gather_rows(self.storage, shared, None, earlier, -1)[0]
            values = {key: held[frames[key]] if key in frames else values[key] for key in keys}
        for key in self._copied:
            if key in values:
                values[key] = copied(values[key])
        return values, ids

    def as_given(self, values: dict[Key, Any]) -> dict[str, Any]:
        """`values` by name, nested as the steps were."""
        return nest(values) if self.nested else values  # type: ignore[return-value]
