"""From slots or ids to a batch: draw, find the windows, read."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.batch import Batch, Episode, mapped, reshaped
from rlblocks.checks import whole_number
from rlblocks.engine import episodes, sampling
from rlblocks.engine.layout import Layout, reading_for_call, with_slices
from rlblocks.engine.listeners import Listeners
from rlblocks.storage.indexing import pick, take
from rlblocks.storage.inputs import as_integers
from rlblocks.storage.nesting import nest
from rlblocks.table.store import Store
from rlblocks.time.fields import TimeFields
from rlblocks.time.flags import check_flags
from rlblocks.time.reading import Reading, checked_readers
from rlblocks.time.window import Window, named
from rlblocks.view import TableView


class Replay:
    """The calls that read a table."""

    def __init__(
        self, store: Store, reading: Reading, layout: Layout, time: TimeFields, listeners: Listeners
    ) -> None:
        self.store, self.reading, self.layout, self.time = store, reading, layout, time
        self.view, self.listeners = TableView(store, reading.readers), listeners
        self.epoch: object = None  # the one that drew last
        self._on_read = None if layout is Layout.STAGED or not reading.readers else reading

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
        draws = store.draws.item() if store.on_host else None
        try:
            if batches is not None:
                return self._sample_many(batches, batch_size, sampler, view, reading)
            slots, weights, void = sampling.draw(store, view, sampler, batch_size)
            return self._read(slots, weights, void, reading)
        except BaseException:
            if draws is not None:
                store.draws[...] = draws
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
            values, ids = reading.read(window, links is not None and links.reach.crosses)
            fields = values if window._is_flat else named(values)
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
        draws = store.draws.item() if store.on_host else None
        try:
            batch = self._read_or_zeros(slots)
        except BaseException:
            if draws is not None:
                store.draws[...] = draws
            raise
        return batch if ids.ndim == 1 else reshaped(batch, tuple(ids.shape))

    def _read_or_zeros(self, slots: Tensor) -> Batch:
        store, kernels = self.store, self.store.kernels
        weights = kernels.ones(store.ledger, slots.shape[0])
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
        weights = store.kernels.ones(store.ledger, len(held))
        return Batch(nest(values), store.ledger.ids[held], weights)

    def episode_ids(self) -> list[Tensor]:
        if self.layout is not Layout.LINKED:
            raise ValueError(
                "episodes need steps that are stored once and joined on read: build the buffer "
                'with join="read", and without segments'
            )
        if self.store.steps.keys:
            check_flags(self.time, self.store.steps.fields, "episodes()")
        return episodes.episode_ids(self.store)

    def episode(self, ids: Tensor) -> list[Batch]:
        """What is still held of the steps `ids`, in unbroken parts."""
        store, steps, parts = self.store, self.store.steps, []
        for slots in episodes.held_runs(store, ids):
            values = steps.as_given(steps.read(store.kernels, slots, steps.keys)[0])
            weights = store.kernels.ones(store.ledger, len(slots))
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
