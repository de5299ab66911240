"""The replay buffer: blocks composed around one table."""

import os
import pickle
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from rlblocks.batch import Batch, as_batch
from rlblocks.blocks.evictions import FIFO
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Sampler
from rlblocks.blocks.readers import Reader
from rlblocks.blocks.samplers import UniformSampler
from rlblocks.checkpoint import state as checkpoint
from rlblocks.checkpoint.file import open_state, write_state
from rlblocks.checks import optional, whole_number
from rlblocks.composition import Composition
from rlblocks.kernels import torch_kernels
from rlblocks.kernels.indexing import as_bits
from rlblocks.memory import usable_device
from rlblocks.summary import summarize
from rlblocks.table import slots, updates
from rlblocks.table.view import TableView
from rlblocks.time.fields import TimeFields
from rlblocks.time.timeline import Timeline
from rlblocks.writers import Writer

T = TypeVar("T")


class Buffer:
    """A replay buffer. Every method may be called from any thread.

    Bad input raises `ValueError` or `TypeError` and changes nothing. Off the CPU, bad values are
    left out and counted instead, for `check` to report.

    Args:
        capacity: How many steps it holds at most.
        priorities: The assigner of each priority column, by the column's name.
        eviction: Which row leaves; `FIFO()` by default.
        sampler: Which rows are replayed; `UniformSampler()` by default.
        readers: What a replayed row looks like, such as `[NStep(3, 0.99), FrameStack(4)]`.
        refresh: For a column, how many rows its assigner scores again after each write.
        device: Where the rows, priorities and random state live.
        seed: By default, taken from torch's global generator.
        backend: `"numba"`, `"torch"` or `"triton"`; `"auto"` is numba on the CPU if installed,
            else torch.
        fields: A dtype, `(shape, dtype)` or `object` for fields that the first row should not fix.
        copy_objects: Whether objects are copied on the way in and out. Without, they are far
            faster, and whoever changes one changes the buffer's too.
        directory: Keeps the rows in memory-mapped scratch files there.
        deliver_to: A device to move each sampled batch to.
        transform: Maps each sampled batch, once delivered, to a `Batch` or to new fields.
        time_fields: What the rows call `obs`, `reward`, `next_obs` and the flags.
        max_streams: A bound on the numbers of streams.
    """

    def __init__(
        self,
        capacity: int,
        *,
        priorities: Mapping[str, PriorityAssigner] | None = None,
        eviction: EvictionPolicy | None = None,
        sampler: Sampler | None = None,
        readers: Iterable[Reader] = (),
        refresh: Mapping[str, int] | None = None,
        device: torch.device | str = "cpu",
        seed: int | None = None,
        backend: str = "auto",
        fields: Mapping[str, Any] | None = None,
        copy_objects: bool = True,
        directory: str | os.PathLike[str] | None = None,
        deliver_to: torch.device | str | None = None,
        transform: Callable[[Batch], Any] | None = None,
        time_fields: TimeFields | None = None,
        max_streams: int = 4096,
    ) -> None:
        composition = Composition(
            capacity=capacity,
            priorities=priorities,
            eviction=FIFO() if eviction is None else eviction,
            sampler=UniformSampler() if sampler is None else sampler,
            readers=readers,
            refresh=refresh,
            backend=backend,
            fields=fields,
            copy_objects=copy_objects,
            directory=directory,
            deliver_to=None if deliver_to is None else usable_device(deliver_to),
            transform=transform,
            time_fields=TimeFields() if time_fields is None else time_fields,
            max_streams=max_streams,
        )
        timeline = composition.build(device, seed)
        composition.claim(timeline.store)
        self._lock = threading.RLock()
        self._adopt(composition, timeline)

    def _adopt(self, composition: Composition, timeline: Timeline) -> None:
        device = timeline.store.device
        self._composition, self._timeline, self._store = composition, timeline, timeline.store
        self._cuda_stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    # The loop

    def add(self, row: Mapping[str, Any], stream: int = 0) -> None:
        """Adds one row: a mapping, nested or not, of tensors, arrays or numbers."""
        self._alone(self._write, row, True, stream, None)

    def extend(
        self, rows: Mapping[str, Any] | Batch, streams: Any = None, *, mask: Any = None
    ) -> Tensor:
        """Adds rows `[n, ...]` in time order. Returns int64 ids `[n]`, -1 for a row not held now.

        `streams` is an int or one a row: the environment that it came from, 0 by default. Rows
        where the bool `mask` `[n]` is false are ignored.
        """
        return self._alone(self._write, rows, False, 0 if streams is None else streams, mask)

    def sample(self, batch_size: int) -> Batch:
        """Draws a batch that shares no memory. Raises `ValueError` if nothing is drawable."""
        return self._deliver(self._alone(self._sample, batch_size))

    def update_items(self, ids: Any, values: Mapping[str, Any]) -> None:
        """Writes priority columns or fields by name.

        An id of -1 or of a row that has left is skipped, and of duplicates the last wins. Values
        are shaped like the ids, or with a last axis of 1. Ids `[batch, length]` also take one value
        a slice, which goes to all its steps. Raises `ValueError` for an id that no row ever had,
        an unknown name, a wrong shape, or a priority that is not finite, or negative if sampled.
        """
        self._alone(self._update, ids, values)

    def can_sample(self, batch_size: int) -> bool:
        """Whether that many different rows, or slices, are drawable."""
        needed = whole_number("batch_size", batch_size)
        return self._alone(lambda: self._store.drawable_count().item() >= needed)

    def end_episode(self, streams: Any = None, *, discard: bool = False) -> None:
        """Cuts the open episode of these streams, all by default, as a truncation would.

        With `discard`, steps that still wait outside the capacity are dropped instead of added.
        """
        self._alone(lambda: self._timeline.cut(streams, discard))

    def writer(self, stream: int = 0) -> Writer:
        """A handle through which another process of this machine writes to `stream` and above."""
        # A refresh follows each write, and may raise after the rows are in.
        return Writer(self, stream, merges=not self._composition.refresh)

    def epoch(self, batch_size: int, resume: bool = False) -> Iterator[Batch]:
        """Yields every row once, in a new order; the last batch may be smaller.

        With `resume`, yields what the current epoch has left, if anything. Raises `TypeError`
        unless the sampler has epochs, as `SamplerWithoutReplacement` does.
        """
        sampler: Any = self.sampler
        size = whole_number("batch_size", batch_size)
        if not hasattr(sampler, "remaining"):
            raise TypeError(f"epoch needs sampler=SamplerWithoutReplacement(), got {sampler}")

        def first() -> tuple[Batch, int]:
            if not resume:
                sampler.clear()
            left = sampler.remaining() or len(self)
            return self._sample(max(min(size, left), 1)), left - size

        def batches() -> Iterator[Batch]:
            batch, left = self._alone(first)
            yield self._deliver(batch)
            for done in range(0, left, size):
                yield self.sample(min(size, left - done))

        return batches()

    def refresh(self, name: str, ids: Any = None, *, limit: int | None = None) -> None:
        """Has the assigner of column `name` score rows again: `ids`, or by default all.

        With `limit`, that many rows, going on where the last such call stopped.
        """
        if ids is not None and limit is not None:
            raise ValueError("refresh takes ids or a limit, not both")
        self._alone(self._refresh, name, ids, optional(whole_number)("limit", limit))

    def _write(self, rows: Any, single: bool, streams: Any, mask: Any) -> Tensor:
        ids = self._timeline.write(self._store.parse(rows, single), streams, mask)
        if self._composition.refresh:
            for name, limit in self._composition.refresh.items():
                try:
                    self._refresh(name, None, limit)
                except ValueError as error:
                    raise ValueError(f"the rows were added, but then {error}") from error
        return ids

    def _sample(self, batch_size: int) -> Batch:
        sampler, timeline = self._composition.sampler, self._timeline
        return slots.sample(self._store, sampler, batch_size, timeline.read, timeline.why_empty)

    def _deliver(self, batch: Batch) -> Batch:
        device, transform = self._composition.deliver_to, self._composition.transform
        if device is not None:
            batch = batch.to(device, non_blocking=True)
        return batch if transform is None else as_batch(transform(batch), batch)

    def _update(self, ids: Any, values: Mapping[str, Any]) -> None:
        updates.update(self._store, ids, values, self._timeline.fixed_fields)

    def _refresh(self, name: str, ids: Any, limit: int | None) -> None:
        updates.refresh(self._store, name, ids, limit, self._timeline.read.stored)

    def _alone(self, method: Callable[..., T], *arguments: Any) -> T:
        """Runs `method` after every earlier call, on the host and on the device."""
        if is_dynamo_compiling():  # `is_compiling` is also true while another thread compiles
            return self._traced(method, *arguments)
        with self._lock:
            if self._cuda_stream is not None:
                self._follow_earlier_stream(self._cuda_stream)
            if self._store.unfinished is not None:
                self._store.finish()
            return method(*arguments)

    def _traced(self, method: Callable[..., T], *arguments: Any) -> T:
        """A graph can hold no lock, no numba call and no look at a value."""
        store = self._store
        usual = store.kernels, store.eager
        store.kernels, store.eager = torch_kernels, False
        try:
            return method(*arguments)
        finally:
            store.kernels, store.eager = usual

    def _follow_earlier_stream(self, earlier: Any) -> None:
        stream = torch.cuda.current_stream(self._store.device)
        if stream != earlier and not torch.cuda.is_current_stream_capturing():
            stream.wait_stream(earlier)
            self._cuda_stream = stream

    # What it holds

    @property
    def capacity(self) -> int:
        return self._composition.capacity

    @property
    def device(self) -> torch.device:
        return self._store.device

    @property
    def columns(self) -> list[str]:
        """The names of the priority columns."""
        return list(self._store.columns)

    @property
    def eviction(self) -> Any:
        return self._composition.eviction

    @property
    def sampler(self) -> Any:
        return self._composition.sampler

    @property
    def readers(self) -> tuple[Reader, ...]:
        return self._composition.readers

    @property
    def tracks_episodes(self) -> bool:
        """Whether it joins steps, so that a break in a stream needs `end_episode`."""
        return self._timeline.joins_steps

    @property
    def table(self) -> TableView:
        """The read-only view that blocks get."""
        return TableView(self._store)

    @property
    def nbytes(self) -> int:
        """The bytes allotted so far: rows, priorities, trees and waiting steps."""
        return self._alone(lambda: self._timeline.nbytes())

    def __len__(self) -> int:
        return self._alone(lambda: self._store.step_count())

    def contents(self) -> Batch:
        """Every held row as it is stored, oldest first, with the priority columns as fields."""
        return self._alone(lambda: self._timeline.contents())

    def ages(self) -> Tensor:
        """int64 `[len]`, in the order of `contents`: how many rows were offered after each."""
        return self._alone(lambda: self._store.ages(self._store.step_slots()))

    def describe(self, by: str | None = None) -> str:
        """A summary: blocks, fields, bytes, ages, priorities, and the share of each value of `by`.

        `by` is a field with one value a row; by default `"task"`, if there is one.
        """
        return self._alone(lambda: summarize(self._composition, self._timeline, by))

    def __repr__(self) -> str:
        return f"Buffer({self.capacity}, eviction={self.eviction}, sampler={self.sampler})"

    def check(self) -> None:
        """Raises `ValueError` for what the device has counted since the last check."""

        def report() -> None:
            if faults := self._store.faults.report():
                self._store.faults.clear()
                raise ValueError(f"on {self.device}, {faults}")

        self._alone(report)

    def clear(self) -> None:
        """Drops every row and open episode. The fields stay fixed, and no id is used again."""

        def change() -> None:
            self._store.empty()
            self._timeline.streams.clear()
            for block in self._composition.having("clear").values():
                block.clear()

        self._alone(lambda: self._store.commit(change))

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything that `load_state_dict` needs to go on exactly as from here."""
        return self._alone(lambda: checkpoint.copied(self._snapshot()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the contents with those of a buffer with the same blocks, of any capacity.

        Raises `CheckpointError`, a `ValueError`, and changes nothing if the state does not fit.
        """
        self._alone(lambda: checkpoint.restore(self._composition, self._timeline, state))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces any earlier one whole or not at all.

        Warns of what the device has counted. Raises `OSError` if the disk is full.
        """

        def save() -> str:
            write_state(path, self._snapshot())
            return self._store.faults.report()

        if faults := self._alone(save):
            warnings.warn(f"saved, but on {self.device}, {faults}", stacklevel=2)

    def load(self, path: str | os.PathLike[str], trusted: bool = False) -> None:
        """As `load_state_dict`, from a file. Pickled objects in it load only if `trusted`."""
        with open_state(path, trusted) as state:
            self.load_state_dict(state)

    def to(self, device: torch.device | str) -> "Buffer":
        """Moves this buffer to `device`, with its ids and random state, and returns it."""

        def move() -> None:
            target, composition = usable_device(device), self._composition
            if target == self.device:
                return
            if composition.backend != "torch":
                composition = attrs.evolve(composition, backend="auto")
            state, timeline = self._snapshot(), composition.build(target, 0)
            try:
                composition.set_up(timeline.store)
                checkpoint.restore(composition, timeline, state)
            except BaseException:
                self._composition.set_up(self._store)
                checkpoint.load_blocks(self._composition, self.device, state["block_states"])
                raise
            self._adopt(composition, timeline)

        self._alone(move)
        return self

    def _snapshot(self) -> dict[str, Any]:
        return checkpoint.snapshot(self._composition, self._timeline)

    def __getstate__(self) -> dict[str, Any]:
        state = tree_map_only(Tensor, _ByValue, self.state_dict())
        return {"composition": self._composition, "device": self.device, "state": state}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        composition = saved["composition"]
        timeline = composition.build(saved["device"], 0)
        composition.claim(timeline.store)
        checkpoint.restore(composition, timeline, saved["state"])
        self._lock = threading.RLock()
        self._adopt(composition, timeline)


@attrs.frozen(eq=False)
class _ByValue:
    """Unpickles as its tensor. multiprocessing would share that by a handle which dies with it."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (pickle.dumps(as_bits(self.tensor)), self.tensor.dtype)


def _unpickled(bits: bytes, dtype: torch.dtype) -> Tensor:
    return pickle.loads(bits).view(dtype)
