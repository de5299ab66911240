"""Room for each stream's last steps, and for the steps of one call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlblocks.storage.arrays import Storage
from rlblocks.storage.devices import release_later
from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import put, take
from rlblocks.storage.nesting import Key
from rlblocks.table.steps import Steps
from rlblocks.table.store import Store

POSITION, ENDED = ("", "position"), ("", "ended")
"""Keys that no step has, for its number in its episode and whether it is the last."""
MOST_IDLE_BYTES = 2**20


def waiting_steps(counts: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """The slots of the steps that wait and their numbers, given each stream's count. For the
    CPU."""
    waiting = counts.clamp(0, depth)
    streams = torch.repeat_interleave(waiting)
    later = take(waiting.cumsum(0), streams) - torch.arange(len(streams), device="cpu")
    numbers = take(counts, streams) - later
    return streams * depth + numbers % depth, numbers


class Waiting:
    """Stream s has a ring of `depth` slots at `s * depth`, and a call's steps lie from `base`.

    Beside its fields a step has the priorities that it carries, under their columns' names.
    """

    def __init__(self, store: Store, fields: Mapping[Key, Field], depth: int) -> None:
        self._store, self._own, self.depth = store, fields, depth
        extras: dict[Key, Field] = {POSITION: Field((), torch.int64), ENDED: Field((), torch.bool)}
        extras |= {name: Field((), torch.float64) for name in store.columns}
        self.fields = {**fields, **extras}
        self.row_bytes = sum(field.nbytes for field in self.fields.values())
        self.steps, self.base = self._new(1, 1)

    def _new(self, stream_count: int, room: int) -> tuple[Steps, int]:
        store, base = self._store, (stream_count + 1) * self.depth
        storage = Storage(self.fields, base + room, store.device, store.kernels.PACKS_ROWS)
        return Steps(storage, self._own, positions=storage[POSITION]), base

    def reserve(self, counts: Tensor, room: int) -> None:
        """Makes room for the streams of `counts` and the spare, and for a call of `room` steps."""
        stream_count, storage = counts.shape[0] - 1, self.steps.storage
        has = storage.count - self.base
        wasteful = (
            self._store.on_host
            and (has - max(room, stream_count)) * self.row_bytes > MOST_IDLE_BYTES
        )
        if self.base == (stream_count + 1) * self.depth and has >= room and not wasteful:
            return
        steps, base = self._new(stream_count, max(room, stream_count))
        kept = torch.arange(self.base - self.depth, device=self._store.device)
        if self._store.on_host:  # memory that is never written takes no room
            kept = waiting_steps(counts[: self.base // self.depth - 1], self.depth)[0]
        for key in storage.keys:
            put(steps.storage[key], kept, take(storage[key], kept))
        release_later(*storage.tensors.values())
        self.steps, self.base = steps, base

    def receive(self, rows: Incoming, extras: dict[Key, Any]) -> None:
        """Copies a call's steps to `base`, which changes nothing that waits."""
        store, storage = self._store, self.steps.storage
        values = rows.values | extras
        for key, extra in extras.items():
            extra = extra.numpy() if store.on_host and type(extra) is Tensor else extra
            values[key] = extra[0] if rows.single else extra
        given = Incoming(values, self.fields, rows.count, store.device, rows.single, rows.plain)
        ready = given.for_storage(storage)
        store.kernels.write_rows(storage, None, ready, rows.count, rows.single, self.base)
