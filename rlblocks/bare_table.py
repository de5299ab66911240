"""The table on its own, for those who write a whole buffer."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlblocks.batch import Batch
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Reader, Sampler
from rlblocks.checkpoint import pickling
from rlblocks.checkpoint import state as checkpoint
from rlblocks.composition import Composition
from rlblocks.engine.engine import Engine
from rlblocks.storage.tracing import with_real_tensors
from rlblocks.time.fields import TimeFields
from rlblocks.view import TableView


class Table:
    """Rows, their ids and priority columns, with the policy and sampler chosen on each call.

    The arguments, the checks and the errors are `Buffer`'s, and steps are joined on write unless
    `join` says otherwise. A table knows nothing of threads, and sets up and saves only its
    assigners and readers: the other blocks are the caller's.
    """

    @with_real_tensors
    def __init__(
        self,
        capacity: int,
        *,
        priorities: Mapping[str, PriorityAssigner] | None = None,
        device: torch.device | str = "cpu",
        seed: int | None = None,
        backend: str = "auto",
        fields: Mapping[str, Any] | None = None,
        directory: str | os.PathLike[str] | None = None,
        readers: Iterable[Reader] = (),
        join: str | None = None,
        compress: Sequence[str] = (),
        time_fields: TimeFields | None = None,
        max_streams: int = 4096,
    ) -> None:
        self._composition = Composition(
            capacity=capacity,
            priorities=priorities,
            eviction=_given_on_each_call,
            sampler=_given_on_each_call,
            readers=readers,
            join=join,
            backend=backend,
            fields=fields,
            directory=directory,
            compress=compress,
            time_fields=TimeFields() if time_fields is None else time_fields,
            max_streams=max_streams,
        )
        self._engine = self._composition.build(device, seed)
        self._composition.claim(self._engine)

    def _ready(self, block: Any = None) -> Engine:
        engine = self._engine
        engine.store.finish()
        if hasattr(block, "on_change"):
            engine.listeners.add(engine.store, block)
        return engine

    @property
    def view(self) -> TableView:
        """What blocks see."""
        return self._ready().view

    @with_real_tensors
    def __len__(self) -> int:
        return self._ready().store.step_count()

    @with_real_tensors
    def write(
        self,
        rows: Mapping[str, Any],
        eviction: EvictionPolicy,
        streams: Any = None,
        *,
        mask: Any = None,
    ) -> Tensor:
        """Writes rows `[n, ...]` where `eviction` says. Returns ids `[n]`, -1 if not held.

        `streams` and `mask` are as for `Buffer.extend`.
        """
        return self._ready(eviction).extend(rows, streams, mask, eviction)

    @with_real_tensors
    def end_episode(
        self, eviction: EvictionPolicy, streams: Any = None, *, discard: bool = False
    ) -> None:
        """As `Buffer.end_episode`. `eviction` places the rows whose windows close."""
        self._ready(eviction).cut(streams, discard, eviction)

    @with_real_tensors
    def sample(
        self,
        batch_size: int,
        sampler: Sampler,
        readers: Iterable[Reader] | None = None,
        *,
        batches: int | None = None,
    ) -> Batch:
        """As `Buffer.sample`."""
        replay = self._ready(sampler).replay
        return replay.sample(batch_size, sampler, replay.readers_for(sampler, readers), batches)

    @with_real_tensors
    def get(self, ids: Any) -> Batch:
        """As `Buffer.get`."""
        return self._ready().replay.get(ids)

    @with_real_tensors
    def update(self, ids: Any, values: Mapping[str, Any], reduce: str | None = None) -> None:
        """As `Buffer.update_items`."""
        self._ready().update(ids, values, reduce)

    @with_real_tensors
    def remove(self, ids: Any) -> None:
        """As `Buffer.remove`."""
        self._ready().remove(ids)

    @with_real_tensors
    def contents(self) -> Batch:
        """As `Buffer.contents`."""
        return self._ready().replay.contents()

    @with_real_tensors
    def state_dict(self) -> dict[str, Any]:
        """A copy of the rows, priorities and random state."""
        return checkpoint.copied(checkpoint.snapshot(self._composition, self._ready()))

    @with_real_tensors
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError`, and changes nothing, unless `state` is of a table like this one."""
        checkpoint.restore(self._composition, self._ready(), state)

    @with_real_tensors
    def __getstate__(self) -> dict[str, Any]:
        parts = self._composition, self._engine, Table.state_dict(self)
        return pickling.pickled(self, *parts, ("_composition", "_engine"))

    @with_real_tensors
    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._composition, self._engine = pickling.unpickled(self, saved)

    def __copy__(self) -> "Table":
        return copy.deepcopy(self)


def _given_on_each_call(*arguments: Any) -> Any:
    raise ValueError("a Table has no eviction policy of its own, so it needs room for every row")
