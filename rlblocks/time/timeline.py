"""Picks the one way in which a buffer's blocks can keep time right, or refuses them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlblocks.batch import Batch
from rlblocks.blocks.readers import Reader
from rlblocks.blocks.slices import Slicing
from rlblocks.kernels.indexing import chosen_first
from rlblocks.kernels.structures import EVERY_TAIL, FULL_ONLY, SHORT_EPISODES
from rlblocks.memory import bytes_in
from rlblocks.table.fields import Field, as_numbers, as_tensor, cast
from rlblocks.table.nesting import Key, nest
from rlblocks.table.rows import Rows
from rlblocks.table.store import Store
from rlblocks.time.direct import DirectIntake, RowReading
from rlblocks.time.fields import TimeFields, check_fields, flag_names
from rlblocks.time.linked import LinkedIntake, LinkedReading, follow_episodes
from rlblocks.time.staged import Segments, StagedIntake, Transitions
from rlblocks.time.streams import Streams
from rlblocks.time.window import reach


class Timeline:
    """An intake, which turns steps into rows, and a reading, which turns slots into batches."""

    intake: DirectIntake | LinkedIntake | StagedIntake
    read: RowReading | LinkedReading

    def __init__(
        self,
        store: Store,
        eviction: Any,
        sampler: Any,
        readers: Sequence[Reader],
        names: TimeFields,
        max_streams: int,
    ) -> None:
        slicing: Slicing | None = getattr(sampler, "slicing", None)
        self.store, self.names = store, names
        self.streams = Streams(store.device, max_streams)
        self.blocks: list[Any] = [*readers, *[slicing] * (slicing is not None)]
        self._scorers = [*(column.assigner for column in store.columns.values()), eviction, sampler]
        before, after = reach(readers)
        self.joins_steps = bool(before or after or slicing)
        self.fixed_fields = flag_names(names) if self.joins_steps else []
        parts = store, eviction, names, self.streams
        in_order = getattr(eviction, "keeps_order", False)
        if slicing is not None:
            tail = SHORT_EPISODES if slicing.pad else FULL_ONLY
            follow_episodes(store, 0, slicing.length - 1, tail, not in_order, False)
            self.read = LinkedReading(store, names, readers, slicing, False)
            if in_order:
                self.intake = LinkedIntake(*parts, share_frames=False)
            else:
                self.intake = StagedIntake(*parts, Segments(eviction.segment, slicing))
        elif not self.joins_steps:
            self.intake, self.read = DirectIntake(*parts), RowReading(store, names, readers)
        elif (
            in_order
            and getattr(sampler, "skips_undrawable", False)
            and store.capacity > before + after + 1
        ):
            share = before > 0
            follow_episodes(store, before + share, after, EVERY_TAIL, False, share)
            self.intake = LinkedIntake(*parts, share_frames=share)
            self.read = LinkedReading(store, names, readers, None, share)
            self.fixed_fields += [names.obs, names.next_obs] * share
        else:
            self.intake = StagedIntake(*parts, Transitions(readers))
            self.read = RowReading(store, names, ())
        self.layout = self.intake.layout
        self.why_empty = _why_empty(slicing, before + after + 1) if self.joins_steps else ""

    def contents(self) -> Batch:
        store, held = self.store, self.store.step_slots()
        values = self.read.stored(held)
        values |= {name: column.values[held] for name, column in store.columns.items()}
        weights = store.kernels.repeat(store.ledger.shared.one, len(held))
        return Batch(nest(values), store.ledger.ids[held], weights)

    def nbytes(self) -> int:
        store = self.store
        parts = store.ledger, store.columns, store.episodes, store.indexes, self.streams.arrays
        return store.storage.nbytes + bytes_in(parts)

    def prepare(self, fields: dict[Key, Field]) -> None:
        """Checks the fields of the first rows, and makes room for them."""
        check_fields(self.names, fields, self.blocks, self.store.columns)
        added = [name for block in self.blocks for name in block.adds]
        for block in self._scorers:  # which may see a row only long after it was accepted
            if hasattr(block, "check_fields"):
                block.check_fields(fields | dict.fromkeys([*added, *self.store.columns]))
        self.intake.prepare(fields)

    def write(self, rows: Rows, streams: Any, mask: Any) -> Tensor:
        store, count = self.store, rows.count
        streams = self.streams.numbers(store, streams, count)
        if mask is not None:
            mask = _as_mask(mask, count, store.device)
        if not count:
            return store.ledger.ids.new_empty(0)
        if store.schema is None:
            self.prepare(rows.fields)
        if not store.eager and isinstance(streams, Tensor):
            known = streams < self.streams.count
            store.faults.count("stream", ~known, mask)
            if self.joins_steps:
                mask = known if mask is None else mask & known
        if mask is None:
            return self._write(rows, streams)
        ids = store.ledger.ids.new_full((count,), -1)
        order, real = chosen_first(mask)
        if len(order):
            streams = self.streams.select(streams, order, real)
            ids.scatter_(0, order, self._write(rows.select(order, real), streams))
        return ids

    def _write(self, rows: Rows, streams: Tensor | int) -> Tensor:
        if rows.carried:
            self.store.screen_carried(rows)
        return self.intake.write(rows, streams)

    def cut(self, streams: Any, discard: bool) -> None:
        store, state = self.store, self.streams
        streams = sorted(streams) if isinstance(streams, set | frozenset) else streams
        chosen = None if streams is None else state.numbers(store, streams, None)
        numbers = torch.arange(state.count, device=store.device)
        if isinstance(chosen, int):
            numbers = numbers[chosen : chosen + 1]
        elif chosen is not None:  # each stream once and in order, with the spare for the others
            named = torch.zeros(state.count + 1, dtype=torch.bool, device=store.device)
            numbers = numbers.masked_fill(~named.index_fill_(0, chosen, True)[:-1], state.count)
        if store.schema is not None:
            self.intake.cut(numbers, discard)


def usable_capacity(capacity: int, eviction: Any, sampler: Any, readers: Sequence[Any]) -> int:
    """The slots to allot. Raises `ValueError` if the blocks cannot work together."""
    claimed = [name for r in readers for name in (*r.adds, *["obs"] * ("obs" in r.replaces))]
    if len(set(claimed)) < len(claimed):
        raise ValueError(f"two of the readers {list(readers)} would write the same field")
    in_order, segment = getattr(eviction, "keeps_order", False), getattr(eviction, "segment", 1)
    newest = getattr(sampler, "needs_newest", 0)
    if newest > (capacity if in_order else getattr(eviction, "keep_newest", 0)):
        raise ValueError(
            f"{sampler} needs the newest {newest} rows to be held, which {eviction} does not "
            f"promise at capacity {capacity}; use FIFO() or DropLowest(name, keep_newest={newest})"
        )
    slicing = getattr(sampler, "slicing", None)
    if slicing is None:
        if segment > 1:
            raise ValueError(f"{eviction} keeps segments, which only a slice sampler can read")
        return capacity
    if any(reader.needs for reader in readers):
        raise ValueError(
            f"slices cannot be combined with {list(readers)}: a slice has the steps already, so "
            "use lambda_returns for returns and burn_in for earlier frames"
        )
    span = slicing.burn_in + slicing.length
    if max(span, segment) > capacity:
        what = f"a slice of {span}" if span > capacity else f"a segment of {segment}"
        raise ValueError(
            f"{what} steps is longer than the capacity, {capacity}; raise the capacity"
        )
    if in_order:
        return capacity
    if not hasattr(eviction, "segment") or segment < span:
        raise ValueError(
            f"{eviction} does not keep {span} consecutive steps together, so it has no slices; use "
            f"FIFO(), or Reservoir(segment={2 * span}) as presets.reservoir_slices does"
        )
    if getattr(sampler, "needs_order", False):
        raise ValueError('a reservoir holds segments, not episodes: use by="start", or FIFO()')
    return capacity - capacity % segment


def _why_empty(slicing: Slicing | None, span: int) -> str:
    if slicing is None:
        return (
            f"no step has its window of {span} steps yet (under FIFO, the capacity must hold that "
            "many for every stream)"
        )
    return (
        f"there is no valid slice yet: no episode has {slicing.length} consecutive steps held "
        "(pad=True also draws shorter episodes)"
    )


def _as_mask(mask: Any, count: int, device: torch.device) -> Tensor:
    flags = as_tensor(cast("mask", as_numbers("mask", mask), torch.bool), device)
    if flags.shape != (count,):
        raise ValueError(f"mask must have shape [{count}], one flag a row; got {list(flags.shape)}")
    return flags
