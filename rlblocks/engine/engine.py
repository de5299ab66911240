"""A table with its timeline. A step goes down once: parse, join, assign, place, write."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rlblocks.batch import Batch, Episode, mapped, reshaped
from rlblocks.checks import whole_number
from rlblocks.engine import episodes, forks, sampling, updates, writing
from rlblocks.engine.layout import Layout, reading_for_call, with_slices
from rlblocks.engine.listeners import Listeners
from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import chosen_first, pick, take
from rlblocks.storage.inputs import as_flags, as_integers
from rlblocks.storage.nesting import Key, MissingFieldError, keys_under, nest
from rlblocks.storage.schema import Schema
from rlblocks.table.steps import Steps
from rlblocks.table.store import Store
from rlblocks.time.direct import Direct
from rlblocks.time.fields import TimeFields
from rlblocks.time.flags import check_flags, flag_names
from rlblocks.time.linked import Linked
from rlblocks.time.reading import Reading, checked_readers
from rlblocks.time.staged import Staged
from rlblocks.time.streams import Streams
from rlblocks.time.window import Window, named
from rlblocks.view import TableView


class Engine:
    """What `Buffer` and `Table` share. The eviction policy and the sampler come with each call.

    `required` are the fields that blocks will ask of the rows, perhaps only long after the first.
    """

    def __init__(
        self,
        store: Store,
        reading: Reading,
        layout: Layout,
        segment: int,
        time: TimeFields,
        max_streams: int,
        required: list[str],
    ) -> None:
        self.store, self.reading, self.layout, self.time = store, reading, layout, time
        self.streams = Streams(store.device, max_streams)
        self.view, self.listeners = TableView(store, reading.readers), Listeners()
        parts = store, reading, time, self.streams
        self.joiner: Direct | Linked | Staged
        if layout in (Layout.DIRECT, Layout.LINKED):
            self.joiner = Direct(*parts) if layout is Layout.DIRECT else Linked(*parts)
        else:
            self.joiner = Staged(*parts, segment if layout is Layout.SEGMENTS else None)
        self.joins_steps = reading.joins or store.links is not None
        self._on_read = None if layout is Layout.STAGED or not reading.readers else reading
        self._fixed = flag_names(time) if self.joins_steps else []
        self._fixed += [time.obs, time.next_obs] * bool(store.links and store.links.shares_frames)
        self._required, self._process = required, forks.process
        self.epoch: object = None  # the one that drew last
        # So that a refused call can take its random numbers back. A device's cannot be read.
        self._draws: Any = store.ledger.draws.numpy() if store.on_host else None

    # Writing

    def extend(self, data: Any, streams: Any, mask: Any, eviction: Any) -> Tensor:
        streams = 0 if streams is None else streams
        if type(data) is not Episode:
            return self.write(data, False, streams, mask, eviction)
        if self.store.schema is not None:  # so that a refusal comes before the first cut
            writing.parse(self.store, self.store.schema, data, False)
        self.cut(streams, False, eviction)
        ids = self.write(data, False, streams, mask, eviction)
        self.cut(streams, False, eviction)
        return ids

    def write(self, data: Any, single: bool, streams: Any, mask: Any, eviction: Any) -> Any:
        """Returns the steps' ids, unless there is a `single` one."""
        store = self.store
        if self._process != forks.process:
            self.note_change()
        schema = store.schema or Schema.infer(
            data, single, store.declared, store.columns, store.reward
        )
        rows = writing.parse(store, schema, data, single)
        count, order = rows.count, None
        if type(streams) is not int or not 0 <= streams < self.streams.count:
            streams = self.streams.numbers(streams, count)
        if mask is not None or not store.on_host:
            rows, streams, order = self._unmasked(rows, streams, mask)
        if not rows.count:
            return store.ledger.ids.new_full((count,), -1)
        ids = self._offer(schema, eviction, self.joiner.join, rows, streams)
        if order is None or single:
            return ids
        return ids.new_full((count,), -1).scatter_(0, order, ids)

    def _unmasked(self, rows: Incoming, streams: Any, mask: Any) -> tuple[Incoming, Any, Any]:
        """The rows that count, their streams, and where they stood if any were left out."""
        store = self.store
        if not store.on_host:  # each field crosses to the device once
            tensors = {key: rows.tensor(key) for key in rows.values}
            rows.values = {key: each[0] if rows.single else each for key, each in tensors.items()}
        mask = None if mask is None else as_flags("mask", mask, rows.count, store.device)
        if not store.on_host and isinstance(streams, Tensor):
            known = streams < self.streams.count
            store.faults.count("stream", ~known, mask)
            if self.layout is not Layout.DIRECT:
                mask = known if mask is None else mask & known
        if mask is None:
            return rows, streams, None
        order, real = chosen_first(mask)
        return rows.select(order, real), streams if type(streams) is int else streams[order], order

    def prepare(self, fields: Mapping[Key, Field], sample: Incoming | None) -> Steps:
        """Checks the fields of the first steps. Returns the table's room for their rows."""
        store, steps = self.store, self.joiner.prepare(fields, sample)
        for name in (*self._required, *store.compress):
            keys_under(name, [*steps.keys, *store.columns])
        for index in store.indexes.values():
            if hasattr(index, "check_fields"):
                index.check_fields(steps.fields)
        return steps

    def _offer(self, schema: Schema, eviction: Any, join: Any, given: Any, option: Any) -> Tensor:
        """Writes the rows that `join(given, option)` makes of new steps, or of a cut."""
        store, rows = self.store, given if type(given) is Incoming else None
        if store.changes is not None:
            self.listeners.tell(store, self.view)
        steps, bound = store.steps, store.id_bound
        draws = self._draws.item() if store.on_host else None
        try:
            if rows is not None and rows.carried:
                writing.screen_carried(store, rows)
            if store.schema is None:
                store.steps = self.prepare(schema.fields, rows)
            offer = join(given, option)
            ids = writing.write(store, self.view, schema, offer, eviction)
        except BaseException as error:
            if store.unfinished is None and store.id_bound == bound:
                self._after_refusal(error, steps, draws)
            raise
        if store.changes:
            self.listeners.tell(store, self.view)
        return ids if offer.step_ids is None or given.single else offer.step_ids(ids)

    def _after_refusal(self, error: BaseException, steps: Steps, draws: int | None) -> None:
        store, waits = self.store, isinstance(self.joiner, Staged) and self.joiner.reach.after
        if draws is not None:
            self._draws[...] = draws
        if isinstance(error, MissingFieldError) and self._on_read is not None:
            error.add_note('Blocks see the fields that a reader adds only with join="write".')
        if store.schema is None:
            store.steps = steps
        elif waits and isinstance(error, ValueError | TypeError):
            error.add_note(
                f"The cause may be one of a stream's last {waits} steps, which blocks see only "
                "now. end_episode(discard=True) drops the steps that wait."
            )

    def cut(self, streams: Any, discard: bool, eviction: Any) -> None:
        self.note_change()
        numbers = self.streams.named(streams)
        if self.store.schema is not None:
            self._offer(self.store.schema, eviction, self.joiner.cut, numbers, discard)

    def update(self, ids: Any, values: Mapping[str, Any], reduce: str | None) -> None:
        store = self.store
        if self._process != forks.process and store.directory:
            self.note_change()
        updates.update(store, ids, values, self._fixed, reduce)
        if store.changes:
            self.listeners.tell(store, self.view)

    def clear(self, clear_blocks: list[Callable[[], None]]) -> None:
        self.note_change()
        left = list(clear_blocks)

        def change() -> None:
            self.streams.clear()
            self.store.empty()
            while left:
                try:
                    left[0]()
                except Exception:  # trying a user's block again would fail every later call
                    del left[0]
                    raise
                del left[0]

        self.store.commit(change)
        self.listeners.tell(self.store, self.view)

    def refresh(self, name: str, ids: Any, limit: int | None) -> None:
        updates.refresh(self.store, self.view, name, ids, limit)
        self.listeners.tell(self.store, self.view)

    def remove(self, ids: Any) -> None:
        updates.remove(self.store, ids)
        self.listeners.tell(self.store, self.view)

    def note_change(self) -> None:
        """Raises or warns in a forked process, before a change to the rows."""
        if self._process != forks.process:
            forks.object_to_change(self.store.directory)
            self._process = forks.process

    # Reading

    def sample(
        self, batch_size: int, sampler: Any, readers: Any = None, batches: int | None = None
    ) -> Batch:
        """`readers` are those of the call, if they differ from the table's own."""
        store, view, reading = self.store, self.view, self._on_read
        if type(batch_size) is not int or batch_size < 1:
            batch_size = whole_number("batch_size", batch_size)
        if readers is not None:
            reading = reading_for_call(self.reading, self.layout, readers)
            view = TableView(store, readers)
        if not store.steps.keys or (store.on_host and not store.count_drawable()):
            raise ValueError(
                f"cannot sample: {self._why_empty()}; add rows until can_sample is true"
            )
        if store.changes is not None:
            self.listeners.tell(store, self.view)
        draws = self._draws.item() if store.on_host else None
        try:
            if batches is not None:
                return self._sample_many(batches, batch_size, sampler, view, reading)
            slots, weights, void = sampling.draw(store, view, sampler, batch_size)
            return self._read(slots, weights, void, reading)
        except BaseException:
            if draws is not None:
                self._draws[...] = draws
            raise

    def _sample_many(
        self, batches: int, size: int, sampler: Any, view: TableView, reading: Reading | None
    ) -> Batch:
        shape, slots, weights, voids = (whole_number("batches", batches), size), [], [], []
        for _ in range(shape[0]):
            drawn = sampling.draw(self.store, view, sampler, size)
            slots.append(drawn[0].clone())  # a sampler may fill one tensor again and again
            weights.append(drawn[1])
            if drawn[2] is not None:
                voids.append(drawn[2].expand(size))
        void = torch.cat(voids) if voids else None
        return reshaped(self._read(torch.cat(slots), torch.cat(weights), void, reading), shape)

    def readers_for(self, sampler: Any, readers: Any) -> tuple[Any, ...] | None:
        """The readers of a call with these blocks; `None` if they are the table's own."""
        own = self.reading
        if readers is not None:
            readers = with_slices(checked_readers(readers), sampler)
            if len([reader for reader in readers if hasattr(reader, "slice_ends")]) > 1:
                raise ValueError(
                    f"{sampler} brings its own slices; for others, pass a sampler too, as in "
                    "sample(n, sampler=SliceSampler(length))"
                )
            return readers
        brought = getattr(sampler, "slice_reader", None)
        if brought is None or brought in own.readers:
            return None
        return (*(reader for reader in own.readers if reader is not own.slicer), brought)

    def _read(
        self, slots: Tensor, weights: Tensor, void: Tensor | None, reading: Reading | None
    ) -> Batch:
        store, steps = self.store, self.store.steps
        if reading is None:
            values, ids = steps.read(store.kernels, slots, steps.keys, (), True)
            fields = nest(values) if steps.nested else values
        else:
            links, after = store.links, reading.reach.after
            if links is None:
                places = slots[None]
            else:
                places = store.kernels.window(links, slots, reading.centre, after)
            window = Window(store, store.kernels, steps, self.time, places, reading.centre)
            values, ids = reading(window, links is not None and links.reach.crosses)
            fields = named(values)
        if void is not None:
            ids = ids.masked_fill_(void.view(-1, *[1] * (ids.ndim - 1)), -1)
        return Batch(fields, ids, weights)  # type: ignore[arg-type]

    def get(self, ids: Any) -> Batch:
        store, reading = self.store, self._on_read
        ids = as_integers("ids", ids, store.device)
        slicer = reading and reading.slicer
        if slicer and ids.ndim > 1 and ids.shape[-1] == slicer.before + 1 + slicer.after:
            ids = ids[..., slicer.before]  # a batch's own ids name each slice by its first step
        slots = store.locate(ids).view(-1)
        if not store.steps.keys:
            raise ValueError("cannot get rows: the buffer has had none, and so has no fields")
        draws = self._draws.item() if store.on_host else None
        try:
            batch = self._read_or_zeros(slots)
        except BaseException:
            if draws is not None:
                self._draws[...] = draws
            raise
        return batch if ids.ndim == 1 else reshaped(batch, tuple(ids.shape))

    def _read_or_zeros(self, slots: Tensor) -> Batch:
        store, kernels = self.store, self.store.kernels
        weights = kernels.repeat(store.ledger.shared.one, slots.shape[0])
        if store.on_host and kernels.first_bad_draw(store.ledger, store.gate, slots, weights) < 0:
            return self._read(slots, weights, None, self._on_read)
        void = kernels.undrawable(store.ledger, store.gate, slots)
        batch = self._read(slots.masked_fill(void, 0), weights, void, self._on_read)
        zeroed = mapped(batch, lambda values: pick(~void, values))
        return Batch(zeroed.fields, batch.ids, zeroed.weights)

    def contents(self) -> Batch:
        store, held = self.store, self.store.step_slots()
        values = store.steps.read(store.kernels, held, store.steps.keys)[0]
        values |= {name: column.values[held] for name, column in store.columns.items()}
        weights = store.kernels.repeat(store.ledger.shared.one, len(held))
        return Batch(nest(values), store.ledger.ids[held], weights)

    def episode_ids(self) -> list[Tensor]:
        if self.layout is not Layout.LINKED:
            raise ValueError(
                "episodes need steps that are stored once and joined on read: build the buffer "
                "with "
                'join="read", and without segments'
            )
        if self.store.steps.keys:
            check_flags(self.time, self.store.steps.fields, "episodes()")
        return episodes.episode_ids(self.store)

    def episode(self, ids: Tensor) -> list[Batch]:
        """What is still held of the steps `ids`, in unbroken parts."""
        store, steps, parts = self.store, self.store.steps, []
        for slots in episodes.held_runs(store, ids):
            values = steps.as_given(steps.read(store.kernels, slots, steps.keys)[0])
            weights = store.kernels.repeat(store.ledger.shared.one, len(slots))
            parts.append(Episode(values, take(store.ledger.ids, slots), weights))
        return parts  # type: ignore[return-value]

    def _why_empty(self) -> str:
        store, reach, slicer = self.store, self.reading.reach, self.reading.slicer
        if not store.steps.keys or not self.reading.joins:
            return "the buffer is empty"
        scattered = store.links is not None and not store.in_ring_order
        advice = '; this eviction policy parts neighbours, which join="write" allows' * scattered
        if slicer is not None:
            return (
                f"there is no valid slice yet: no episode has {slicer.after + 1} consecutive steps "
                f'held (pad=True or ends="pad" also draws shorter episodes{advice})'
            )
        return (
            f"no step has its window of {reach.width} steps yet (on read, the capacity must hold "
            f"that many for every stream{advice})"
        )
