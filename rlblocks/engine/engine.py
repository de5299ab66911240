"""A table with its timeline. A step goes down once: parse, join, assign, place, write."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from rlblocks.batch import Episode
from rlblocks.engine import forks, updates, writing
from rlblocks.engine.fused import DECLINED, Fused
from rlblocks.engine.fused_join import FusedJoin
from rlblocks.engine.layout import Layout
from rlblocks.engine.listeners import Listeners
from rlblocks.engine.replay import Replay
from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import chosen_first
from rlblocks.storage.inputs import as_flags
from rlblocks.storage.nesting import Key, MissingFieldError, keys_under
from rlblocks.storage.schema import Schema
from rlblocks.table.steps import Steps
from rlblocks.table.store import Store
from rlblocks.time.direct import Direct
from rlblocks.time.fields import TimeFields
from rlblocks.time.flags import flag_names
from rlblocks.time.linked import Linked
from rlblocks.time.reading import Reading
from rlblocks.time.staged import Staged
from rlblocks.time.streams import Streams


class Engine:
    """What `Buffer` and `Table` share. The eviction policy and the sampler come with each call.

    These are the calls that change the table; `replay` has those that read it.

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
        self.listeners = Listeners()
        self.replay = Replay(store, reading, layout, time, self.listeners)
        self.view = self.replay.view
        parts = store, reading, time, self.streams
        self.joiner: Direct | Linked | Staged
        if layout in (Layout.DIRECT, Layout.LINKED):
            self.joiner = Direct(*parts) if layout is Layout.DIRECT else Linked(*parts)
        else:
            self.joiner = Staged(*parts, segment if layout is Layout.SEGMENTS else None)
        self._fused: Fused | FusedJoin | None = None
        if hasattr(store.kernels, "WritePlan"):
            if not isinstance(self.joiner, Staged):
                self._fused = Fused(store, self.view, self.joiner)
            elif layout is Layout.STAGED and not reading.reach.crosses:
                self._fused = FusedJoin(store, self.joiner)
        self.joins_steps = reading.joins or store.links is not None
        self._fixed = flag_names(time) if self.joins_steps else []
        self._fixed += [time.obs, time.next_obs] * bool(store.links and store.links.shares_frames)
        self._required, self._process = required, forks.process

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
        store.stream_calls += 1
        if self._process != forks.process:
            self.note_change()
        fused = self._fused if store.on_host and mask is None else None
        if fused and type(data) is dict:
            ids = self._write_fused(fused, data, single, streams, eviction)
            if ids is not DECLINED:
                return ids
        schema = store.schema or Schema.infer(
            data, single, store.declared, store.columns, store.reward
        )
        rows = writing.parse(store, schema, data, single)
        count, order, converted = rows.count, None, not rows.plain
        if type(streams) is not int or not 0 <= streams < self.streams.count:
            converted |= type(streams) is not np.ndarray
            streams = self.streams.numbers(streams, count)
        if fused and converted and not rows.carried:  # and so perhaps plain now
            numbers = streams if type(streams) is int else streams.numpy()
            ids = self._write_fused(fused, rows.values, single, numbers, eviction)
            if ids is not DECLINED:
                return ids
        if mask is not None or not store.on_host:
            rows, streams, order = self._unmasked(rows, streams, mask)
        if not rows.count:
            return store.ledger.ids.new_full((count,), -1)
        ids = self._offer(schema, eviction, self.joiner.join, rows, streams)
        if order is None or single:
            return ids
        return ids.new_full((count,), -1).scatter_(0, order, ids)

    def _write_fused(
        self, fused: Any, data: dict[Any, Any], single: bool, streams: Any, eviction: Any
    ) -> Any:
        store = self.store
        if store.changes is not None:
            self.listeners.tell(store, self.view)
        if type(fused) is FusedJoin:
            if store.schema is None or not (counts := fused.receive(data, single, streams)):
                return DECLINED
            return self._offer(store.schema, eviction, fused.join, counts, single)
        bound, draws = store.id_bound, store.draws.item()
        try:
            ids = fused.write(data, single, streams, eviction)
        except BaseException as error:
            self._after_failure(error, store.steps, bound, draws)
            raise
        if store.changes:
            self.listeners.tell(store, self.view)
        return ids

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
        steps, bound, call = store.steps, store.id_bound, store.stream_calls
        draws = store.draws.item() if store.on_host else None
        try:
            if rows is not None and rows.carried:
                writing.screen_carried(store, rows)
            if store.schema is None:
                store.steps = self.prepare(schema.fields, rows)
            offer = join(given, option)
            ids = writing.write(store, self.view, schema, offer, eviction, call)
        except BaseException as error:
            self._after_failure(error, steps, bound, draws)
            raise
        if store.changes:
            self.listeners.tell(store, self.view)
        return ids if offer.step_ids is None else offer.step_ids(ids)

    def _after_failure(
        self, error: BaseException, steps: Steps, bound: int, draws: int | None
    ) -> None:
        """Takes back what a refused write has used, unless it had begun to change the table."""
        store, waits = self.store, isinstance(self.joiner, Staged) and self.joiner.reach.after
        if store.unfinished is not None or store.id_bound != bound:
            return
        if draws is not None:
            store.draws[...] = draws
        if (
            isinstance(error, MissingFieldError)
            and self.reading.readers
            and self.layout is not Layout.STAGED
        ):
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
        self.store.stream_calls += 1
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
        self.store.stream_calls += 1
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
