"""Lets a learner update before the buffer's first n-step window has closed. Not public."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rlblocks import Batch, Buffer


class WarmUp:
    """Passes writes on to `buffer`, and keeps a copy of them until it has a row to draw.

    The libraries' own buffers give the newest steps a shorter horizon, so their trainers may update
    after a single step. Until then, batches come from a small stand-in with the same readers, whose
    episodes are cut. Cutting the buffer's own would shorten those rows for good, and break the
    frame stacks that follow.
    """

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._rearm()

    def _rearm(self) -> None:
        # A cut brings a slice no nearer, and the libraries' slice samplers wait too.
        joins = getattr(self.buffer, "tracks_episodes", False)  # A user's own class may not say.
        waits = joins and not hasattr(self.buffer.sampler, "length")
        self.writes: list[dict[str, Any]] | None = [] if waits else None
        self._stand_in: tuple[int, Buffer] | None = None

    def write(self, rows: Mapping[str, Any], streams: np.ndarray, cut: np.ndarray) -> torch.Tensor:
        """Cuts the open episodes of the streams `cut`, then adds `rows` and returns their ids."""
        buffer = self.buffer
        if len(cut):
            buffer.end_episode(cut)
        ids = buffer.extend(rows, streams)
        if self.writes is None:
            return ids
        steps = len(streams) + sum(len(write["streams"]) for write in self.writes)
        # A ring that has wrapped with nothing to draw is too small, which its own error explains.
        if buffer.can_sample(1) or (steps > buffer.capacity and len(buffer)):
            self.writes = self._stand_in = None
        else:
            write = {"rows": _copied(rows), "streams": streams.tolist(), "cut": cut.tolist()}
            self.writes = [*self.writes, write]  # A new list, as another thread may be sampling.
        return ids

    def can_sample(self) -> bool:
        return bool(self.writes) or self.buffer.can_sample(1)

    def sample(self, batch_size: int) -> Batch:
        """The buffer's batch, or the stand-in's, whose ids are -1 so that updates skip them."""
        writes = self.writes
        if not writes or self.buffer.can_sample(1):
            return self.buffer.sample(batch_size)
        built = self._stand_in
        if built is None or built[0] != len(writes):
            built = self._stand_in = len(writes), self._replay(writes)
        batch = built[1].sample(batch_size)
        return Batch(batch.fields, torch.full_like(batch.ids, -1), batch.weights)

    def clear(self) -> None:
        self.buffer.clear()
        self._rearm()

    def restore(self, writes: list[dict[str, Any]] | None) -> None:
        self.writes, self._stand_in = writes, None

    def _replay(self, writes: list[dict[str, Any]]) -> Buffer:
        streams = [stream for write in writes for stream in write["streams"]]
        stand_in = Buffer(
            2 * len(streams) + 1,  # With frames stored once, an episode takes one more slot.
            readers=copy.deepcopy(self.buffer.readers),
            fields=getattr(self.buffer, "declared_fields", None),
            time_fields=getattr(self.buffer, "time_fields", None),
            transform=getattr(self.buffer, "transform", None),
            device=self.buffer.device,
            seed=len(streams),
            max_streams=max(streams) + 1,
        )
        for write in writes:
            if cut := sorted(set(write["cut"]) & set(streams)):
                stand_in.end_episode(cut)
            stand_in.extend(write["rows"], write["streams"])
        stand_in.end_episode()
        return stand_in

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stand_in": None}


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(part) for key, part in value.items()}
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
