"""The timeline of a buffer whose rows stand alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.indexing import put
from rlblocks.table.fields import Field
from rlblocks.table.nesting import Key
from rlblocks.table.rows import Rows
from rlblocks.table.store import Store
from rlblocks.time.fields import TimeFields, as_truncated, flag_names
from rlblocks.time.streams import Streams
from rlblocks.time.window import Window, apply_readers

NUMBER = Field((), torch.int64)


class DirectIntake:
    """Writes rows as they come."""

    layout = "rows as they came"

    def __init__(self, store: Store, eviction: Any, names: TimeFields, streams: Streams) -> None:
        self.store, self.eviction, self.names, self.streams = store, eviction, names, streams
        streams.keep("newest", NUMBER, -1)  # the id of the row with the flags of the newest step

    def prepare(self, fields: dict[Key, Field]) -> None:
        """Called when the fields of incoming rows become known."""

    def write(self, rows: Rows, streams: Tensor | int) -> Tensor:
        if self.names.truncated not in rows.fields:
            return self.store.write(rows, self.eviction)
        remember, newest = self.store.kernels.remember, self.streams.arrays["newest"]
        return self.store.write(rows, self.eviction, lambda ids: remember(newest, streams, ids))

    def cut(self, streams: Tensor, discard: bool) -> None:
        self.store.commit(plan_truncation(self.store, self.names, self.streams, streams)[1])


def plan_truncation(
    store: Store, names: TimeFields, state: Streams, streams: Tensor
) -> tuple[Tensor, Callable[[], None]]:
    """The slots of the streams' newest rows, and the change that marks those as truncated."""
    slots, _ = store.kernels.locate(store.ledger, state.arrays["newest"][streams])
    stored = tuple(name for name in flag_names(names) if name in store.storage.tensors)
    flags = as_truncated(names, store.read(slots, stored)[0]) if names.truncated in stored else None

    def change() -> None:
        if names.truncated is not None and flags is not None:
            put(store.storage[names.truncated], slots, flags)
        state.reset("newest", streams)

    return slots, change


class RowReading:
    """Reads rows as they are stored, through readers that need no other step."""

    def __init__(self, store: Store, names: TimeFields, readers: Sequence[Any]) -> None:
        self.store, self.names, self.readers = store, names, readers

    def stored(self, slots: Tensor, keys: tuple[Key, ...] | None = None) -> dict[Key, Any]:
        return self.store.read(slots, keys)[0]

    def __call__(self, slots: Tensor) -> tuple[dict[Key, Any], Tensor]:
        values, ids = self.store.read(slots)
        if self.readers:
            values = read_each(self.store, self.readers, self.names, values, ids)
        return values, ids


def read_each(
    store: Store, readers: Sequence[Any], names: TimeFields, values: dict[Key, Any], ids: Tensor
) -> dict[Key, Any]:
    """Applies readers that look at one step only to steps `[*ids.shape, ...]`."""
    if ids.ndim > 1:
        steps = {k: v.reshape(ids.numel(), *v.shape[ids.ndim :]) for k, v in values.items()}
        read = read_each(store, readers, names, steps, ids.view(-1))
        return {key: value.reshape(*ids.shape, *value.shape[1:]) for key, value in read.items()}

    def take(places: Tensor, keys: tuple[Key, ...]) -> dict[Key, Any]:
        if places.ndim == 1:  # the only place that such a window has is the row's own
            return {key: values[key] for key in keys}
        return {key: values[key][:, None][:, : places.shape[1]] for key in keys}

    places = ids.unsqueeze(1)
    window = Window(store.kernels, names, list(values), take, places, places.eq(places), 0)
    return apply_readers(readers, window)
