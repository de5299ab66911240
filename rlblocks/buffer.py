"""The replay buffer: a table, and the blocks that it asks."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from rlblocks import held
from rlblocks.batch import Batch, as_batch
from rlblocks.blocks.evictions import FIFO
from rlblocks.blocks.mixed import innermost
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Reader, Sampler
from rlblocks.blocks.samplers import UniformSampler
from rlblocks.checkpoint.atomic import replace_atomically
from rlblocks.checkpoint.file import open_state, write_tree
from rlblocks.checks import optional, warn, whole_number
from rlblocks.composition import Composition
from rlblocks.epochs import Epoch
from rlblocks.state.seeds import usable_seed
from rlblocks.state.state import State
from rlblocks.state.time_fields import TimeFields
from rlblocks.storage.devices import usable_device
from rlblocks.summary import count_bytes, summarize
from rlblocks.table import Table
from rlblocks.view import TableView
from rlblocks.writers import Writer
from rlblocks.writers.server import serve
from rlblocks.writers.target import Target

_SETTINGS = """alpha beta eps stratified shares share length burn_in stride ends gamma n_step
    n_steps frame_stack seed join deliver_to priorities backend fields copy_objects directory
    compress max_streams normalize short_term short_term_share keep max_tasks refresh replace by
    segment strategy ignore""".split()  # noqa: SIM905


class Buffer:
    """A replay buffer. Every method may be called from any thread.

    Bad input raises `ValueError` or `TypeError` and changes nothing. Off the CPU, bad values are
    left out and counted instead, and a later call raises.

    Args:
        capacity: How many rows it holds at most. Each is a step, or a slice joined on write.
        priorities: The assigner of each priority column, by the column's name.
        eviction: Which row leaves; `FIFO()` by default.
        sampler: Which rows are replayed; `UniformSampler()` by default.
        readers: What a replayed row looks like, such as `[NStep(3, 0.99), FrameStack(4)]`.
        join: When readers join steps. `"read"` stores each step once, and draws a row while its
            whole window is held. `"write"` makes a self-contained row when its window closes. By
            default on read if the eviction policy keeps rows in order, as `FIFO` does.
        refresh: For a column, how many rows its assigner scores again after each write.
        device: Where the rows, priorities and random state live.
        seed: By default, taken from torch's global generator.
        backend: `"native"` (C++), `"torch"` or `"triton"`; `"auto"` is native on the CPU, and else
            torch.
        fields: A dtype, `(shape, dtype)`, a `Ragged` or `object` for fields that the first row
            should not fix.
        copy_objects: Whether objects are copied on the way in and out. Without, they are far
            faster, and whoever changes one changes the buffer's too.
        directory: Keeps the rows in memory-mapped scratch files there.
        compress: Fields to store compressed, without loss, on the CPU. Needs the extra `compress`.
        deliver_to: A device to move each sampled batch to.
        transform: Maps each sampled batch, once delivered, to a `Batch` or to new fields.
        time_fields: What the rows call `obs`, `reward`, `next_obs` and the flags.
        max_streams: A bound on the numbers of streams.
    """

    _writers: Target | None = None  # once it has handed out a writer

    def __init__(
        self,
        capacity: int,
        *,
        priorities: Mapping[str, PriorityAssigner] | None = None,
        eviction: EvictionPolicy | None = None,
        sampler: Sampler | None = None,
        readers: Iterable[Reader] = (),
        join: str | None = None,
        refresh: Mapping[str, int] | None = None,
        device: torch.device | str = "cpu",
        seed: int | None = None,
        backend: str = "auto",
        fields: Mapping[str, Any] | None = None,
        copy_objects: bool = True,
        directory: str | os.PathLike[str] | None = None,
        compress: Sequence[str] = (),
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
            join=join,
            refresh=refresh,
            backend=backend,
            fields=fields,
            copy_objects=copy_objects,
            directory=directory,
            compress=compress,
            deliver_to=None if deliver_to is None else usable_device(deliver_to),
            transform=transform,
            time_fields=time_fields,
            max_streams=max_streams,
        )
        self._composition, self._table = composition, Table._of(composition, device, seed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and type(self) is Buffer:  # a subclass may have a use for it
            raise AttributeError(
                f"buffer.{name} has no effect. Set a sampler's settings on it, as "
                f"buffer.sampler.{name}; give others for one call, as sample(n, sampler, "
                f"readers=[NStep(n_step, gamma), ...]); or build the buffer with {name}="
            )
        super().__setattr__(name, value)

    # The loop

    def add(self, row: Mapping[str, Any], stream: int = 0) -> None:
        """Adds one row: a mapping, nested or not, of tensors, arrays or numbers."""
        table, eviction = self._table, self._composition.eviction
        if self._writers is None:
            table._alone(table._write, row, True, stream, None, eviction)
        else:
            table._alone(self._after_others, stream, table._write, row, True, stream, None)

    def extend(
        self, rows: Mapping[str, Any] | Batch, streams: Any = None, *, mask: Any = None
    ) -> Tensor:
        """Adds rows `[n, ...]` in time order. Returns int64 ids `[n]`, -1 for a row not held now.

        `streams` is an int or one a row: the environment that it came from, 0 by default. Rows
        where the bool `mask` `[n]` is false are ignored. One of `episodes()` is joined with no
        other rows.
        """
        table, eviction = self._table, self._composition.eviction
        if self._writers is None:
            return table._alone(table._extend, rows, streams, mask, eviction)
        return table._alone(self._after_others, streams, table._extend, rows, streams, mask)

    def sample(
        self,
        batch_size: int,
        sampler: Sampler | None = None,
        readers: Iterable[Reader] | None = None,
        *,
        batches: int | None = None,
    ) -> Batch:
        """Draws a batch that shares no memory. Raises `ValueError` if nothing is drawable.

        Args:
            sampler: A sampler for this call, in place of the buffer's own.
            readers: The same for readers. Raises `ValueError` unless steps are joined on read, and
                these reach no further than the buffer's own.
            batches: How many batches to draw, each by itself: fields `[batches, batch_size, ...]`.
        """
        table, own = self._table, self._composition
        if self._writers is not None:
            self._writers.check()
        if sampler is None and readers is None:
            batch = table._alone(table._sample, batch_size, own.sampler, None, batches)
        else:
            sampler = own.sampler if sampler is None else sampler
            batch = table.sample(batch_size, sampler, readers, batches=batches)
        plain = own.deliver_to is own.transform is None
        return batch if plain else self._deliver(batch)

    def get(self, ids: Any) -> Batch:
        """The rows `ids`, as `sample` would read them, with weights of 1.

        A row that has left or is not drawable is zeros, with the id -1 and the weight 0. A slice is
        named by its first step. Raises `ValueError` for an id that no row ever had.
        """
        return self._deliver(self._table.get(ids))

    def remove(self, ids: Any) -> None:
        """Removes rows, whose slots the eviction policy can use again. Skips -1 and stale ids.

        Raises `ValueError` for an id that no row ever had.
        """
        self._table.remove(ids)

    def update_items(self, ids: Any, values: Mapping[str, Any], reduce: str | None = None) -> None:
        """Writes priority columns or fields by name.

        An id of -1 or of a row that has left is skipped, and of duplicates the last wins. Values
        are shaped like the ids, or with a last axis of 1. Ids `[batch, length]` also take one value
        a slice: a priority goes to its first step after the burn-in, and a field to all its steps.
        With `reduce`, `"add"` or `"max"`, the held value and
        all that are given for a row are combined. Raises `ValueError` for an id that no row ever
        had, an unknown name, a wrong shape, or a priority that is not finite, or negative if
        sampled.
        """
        table = self._table
        table._alone(table._update, ids, values, reduce)

    def can_sample(self, batch_size: int) -> bool:
        """Whether that many different rows, or slices, are drawable."""
        needed = whole_number("batch_size", batch_size)
        return self._table._look(State.count_drawable) >= needed

    def end_episode(self, streams: Any = None, *, discard: bool = False) -> None:
        """Cuts the open episode of these streams, all by default, as a truncation would.

        With `discard`, steps that still wait outside the capacity are dropped instead of added.
        """
        self._table.end_episode(self.eviction, streams, discard=discard)

    def writer(self, stream: int | None = None) -> Writer:
        """A handle through which another process of this machine writes.

        It takes free streams; or with a number, `stream` and those above.
        """
        # A refresh follows each write, so merged calls would refresh fewer rows.
        self._writers = serve(self, merges=not self._composition.refresh).target
        return Writer(self, stream)

    def epoch(self, batch_size: int, resume: bool = False) -> Iterator[Batch]:
        """Yields every row once, in a new order; the last batch may be smaller.

        With `resume`, yields what the current epoch has left, if anything. Raises `TypeError`
        unless the sampler has epochs, as `SamplerWithoutReplacement` does, and `ValueError` if
        another epoch or a call to `sample` comes between two batches.
        """
        epoch = Epoch(self.sampler, whole_number("batch_size", batch_size), resume)
        batches = iter(lambda: self._table._alone(epoch.next_batch, self._table), None)
        return (self._deliver(batch) for batch in batches)

    def episodes(self) -> Iterator[Batch]:
        """Yields each held episode, oldest first, as a batch of its steps as they were added.

        Of an episode that is partly held, each unbroken part comes by itself. Raises `ValueError`
        unless steps are joined on read.
        """
        look = self._table._look
        return (part for ids in look(held.episode_ids) for part in look(held.episode_parts, ids))

    def episode(self, id: Any) -> Batch:
        """The one of `episodes()` that has the step `id`. Raises `ValueError` if that has left."""
        return self._table._look(held.episode, id)

    def rollout(self) -> Batch:
        """Every held step as it was added: fields, ids and weights `[time, streams, ...]`.

        The streams that hold a step come in the order of their numbers. A shorter one is followed
        by zeros with the id -1, where the added field `mask` is false. The step before those, or
        before a step that has left, is `truncated`. Raises `ValueError` if the buffer is empty, or
        unless steps are joined on read.
        """
        return self._table._look(held.rollout)

    def reseed(self, seed: int) -> None:
        """Draws new random numbers from here on, as from a buffer with `seed`. Ends any epoch."""
        epochs = [each for each in innermost(self.sampler) if hasattr(each, "remaining")]
        self._table._alone(self._table._commit, self._table._reseed, (usable_seed(seed), epochs))

    def refresh(self, name: str, ids: Any = None, *, limit: int | None = None) -> None:
        """Has the assigner of column `name` score rows again: `ids`, or by default all.

        With `limit`, that many rows, going on where the last such call stopped.
        """
        if ids is not None and limit is not None:
            raise ValueError("refresh takes ids or a limit, not both")
        self._table._alone(self._table._refresh, name, ids, optional(whole_number)("limit", limit))

    def _after_others(self, streams: Any, write: Callable[..., Any], *arguments: Any) -> Any:
        """Writes, once the episodes that another source has left open on `streams` are cut."""
        if self._writers is not None and (passed := self._writers.before_write(streams)):
            self._table._cut(passed, False, self.eviction)
        return write(*arguments, self.eviction)

    def _deliver(self, batch: Batch) -> Batch:
        device, transform = self._composition.deliver_to, self._composition.transform
        if device is not None:
            batch = batch.to(device, non_blocking=True)
        return batch if transform is None else as_batch(transform(batch), batch)

    # What it holds

    @property
    def capacity(self) -> int:
        """How many rows it holds at most."""
        return self._composition.capacity

    @property
    def device(self) -> torch.device:
        """Where the rows, priorities and random state live."""
        return self._table._state.device

    @property
    def columns(self) -> list[str]:
        """The names of the priority columns."""
        return list(self._composition.priorities)

    @property
    def eviction(self) -> Any:
        """The eviction policy."""
        return self._composition.eviction

    @property
    def sampler(self) -> Any:
        """The sampler, whose settings such as `beta` can be changed mid-run."""
        return self._composition.sampler

    @property
    def readers(self) -> tuple[Reader, ...]:
        """The readers, as they were given."""
        return self._composition.readers

    @property
    def declared_fields(self) -> Mapping[str, Any]:
        """The `fields=` that it was built with."""
        return self._composition.fields or {}

    @property
    def transform(self) -> Callable[[Batch], Any] | None:
        """The `transform=` that it was built with."""
        return self._composition.transform

    @property
    def time_fields(self) -> TimeFields:
        """What the rows call `obs`, `reward`, `next_obs` and the flags."""
        return self._composition.time_fields

    @property
    def tracks_episodes(self) -> bool:
        """Whether it joins steps, so that a break in a stream needs `end_episode`."""
        return self._table._state.joins_steps

    @property
    def table(self) -> TableView:
        """The read-only view that blocks get."""
        return self._table._view

    @property
    def nbytes(self) -> int:
        """The bytes that it takes: rows, priorities, trees and waiting steps."""
        return self._table._look(count_bytes, self._table._composition)

    def __len__(self) -> int:
        return len(self._table)

    def contents(self) -> Batch:
        """Every held row as it is stored, oldest first, with the priority columns as fields."""
        return self._table.contents()

    def ages(self) -> Tensor:
        """int64 `[len]`, in the order of `contents`: how many rows were offered after each."""
        return self._table._look(lambda state: state.ages(state.step_slots()))

    def describe(self, by: str | None = None) -> str:
        """A summary: blocks, fields, bytes, ages, priorities, and the share of each value of `by`.

        `by` is a field with one value a row; by default `"task"`, if there is one.
        """
        return self._table._look(summarize, self._table._composition, by)

    def __repr__(self) -> str:
        return f"Buffer({self.capacity}, eviction={self.eviction}, sampler={self.sampler})"

    def check(self, *, wait: bool = True) -> None:
        """Raises `ValueError` for bad values that the device has counted, and no call has raised.

        Without `wait` it does not stall, and hears of them up to nine such calls later. That is for
        a loop that only replays a graph or a compiled step, which cannot raise.
        """
        if self._writers is not None:
            self._writers.check()
        self._table.check(wait=wait)

    def forget_graphs(self) -> None:
        """Promises that no CUDA graph with calls of this buffer is replayed again.

        Until then, what such a graph would miss is refused: see the manual's page on devices.
        """
        self._table.forget_graphs()

    def clear(self) -> None:
        """Drops every row and open episode. The fields stay fixed, and no id is used again."""
        self._table._alone(self._table._clear)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything that `load_state_dict` needs to go on exactly as from here."""
        return self._table.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the contents with those of a buffer with the same blocks, of any capacity.

        Raises `CheckpointError`, a `ValueError`, and changes nothing if the state does not fit.
        """
        with self._table._lock:
            self._table.load_state_dict(state)
            if self._writers is not None:
                self._writers.after_load()

    def save(self, path: str | os.PathLike[str], *, copy: bool = False) -> None:
        """Writes one file, which replaces any earlier one whole or not at all.

        Other threads wait while the rows go to the operating system, but not for the disk to sync.
        With `copy` they wait only for a copy in memory, which takes as much again as the held rows.
        Warns of what the device has counted. Raises `OSError` if the disk is full.
        """
        with replace_atomically(path) as file:
            if copy:
                write_tree(file, Buffer.state_dict(self))
            else:
                self._table._with_snapshot(lambda tree: write_tree(file, tree))
        if faults := self._table._look(lambda state: state.faults.report(), indexes=False):
            warn(f"saved, but on {self.device}, {faults}")

    def load(self, path: str | os.PathLike[str], trusted: bool = False) -> None:
        """As `load_state_dict`, from a file. Pickled objects in it load only if `trusted`."""
        with open_state(path, trusted) as state:
            self.load_state_dict(state)

    def to(self, device: torch.device | str) -> "Buffer":
        """Moves this buffer to `device`, with its ids and random state, and returns it."""
        self._table._alone(self._table._move, usable_device(device))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self._table._pickled(self, ("_composition", "_table"))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._table = object.__new__(Table)
        self._table._unpickle(self, saved)
        self._composition = self._table._composition

    def __copy__(self) -> "Buffer":
        return deepcopy(self)
