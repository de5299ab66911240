"""The owner of a buffer's state: nothing else writes rows, ids, links, columns or counters.

Each change is planned first, which may refuse it, and is then committed by a method that can run
twice. After an interrupt or a failure it is run again, so that no row is ever half written.
"""

import contextlib
import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import attrs
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks import forks, held, replay
from rlblocks.batch import Batch, Episode
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Reader, Sampler
from rlblocks.checkpoint import pickling
from rlblocks.checkpoint.blocks import block_states, copied, load_blocks
from rlblocks.checkpoint.file import CheckpointError
from rlblocks.checkpoint.loading import Load, plan_load, was_joined_on_write
from rlblocks.checkpoint.snapshot import snapshot
from rlblocks.checks import whole_number
from rlblocks.composition import Composition
from rlblocks.joins import reading_for_call
from rlblocks.kernels import torch_kernels
from rlblocks.kernels.streams import INITIAL
from rlblocks.kernels.structures import FILLER, MIX_1, NO_ID
from rlblocks.listeners import Listeners
from rlblocks.plans import cuts, steps, updates, writes
from rlblocks.plans.agents import with_axis_of_agents
from rlblocks.plans.fields import MOST_IDLE_BYTES, Room, room_for, room_of, widened
from rlblocks.plans.gaps import Gaps
from rlblocks.state.seeds import digest
from rlblocks.state.state import State
from rlblocks.state.steps import Steps
from rlblocks.state.time_fields import TimeFields
from rlblocks.storage.indexing import fill, put
from rlblocks.storage.nesting import MissingFieldError, root
from rlblocks.storage.schema import Schema
from rlblocks.view import TableView

T = TypeVar("T")
_ONLY_INDEXES = (lambda _: None), None  # what is left of a change that has run
_IN_A_STEP = "_write", "_extend", "_sample", "_update"  # which raise for what a device counted


class Table:
    """Rows, their ids and priority columns, with the policy and sampler chosen on each call.

    The arguments, the checks and the errors are `Buffer`'s, and steps are joined on write unless
    `join` says otherwise. A table sets up and saves only its assigners and readers: the other
    blocks are the caller's.
    """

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
        composition = Composition(
            capacity=capacity,
            priorities=priorities,
            readers=readers,
            join=join,
            backend=backend,
            fields=fields,
            directory=directory,
            compress=compress,
            time_fields=time_fields,
            max_streams=max_streams,
        )
        self._start(composition, device, seed, composition.claim)

    @classmethod
    def _of(cls, composition: Composition, device: torch.device | str, seed: int | None) -> Self:
        table = object.__new__(cls)
        table._start(composition, device, seed, composition.claim)
        return table

    def _start(
        self, composition: Composition, device: Any, seed: int | None, set_up: Callable[..., None]
    ) -> None:
        self._composition, self._reading = composition, composition.reading
        self._on_read = composition.reading_on_sample()
        state = self._state = composition.new_state(device, seed)
        self._view, self._gaps = TableView(state, self._reading.readers), Gaps()
        self._listeners, self._process = Listeners(), forks.process
        self._cuda_stream = (
            torch.cuda.current_stream(state.device) if state.device.type == "cuda" else None
        )
        self._lock, self._busy, self._committed = forks.new_lock(), False, False
        self._unfinished: tuple[Callable[[Any], Tensor | None], Any] | None = None
        set_up(self._view)
        for block in composition.having("on_change").values():
            self._listeners.add(state, block)
        for block in composition.blocks().values():
            state.graphs.guard(block)

    # What users call

    @property
    def view(self) -> TableView:
        """What blocks see."""
        return self._look(lambda _: self._view)

    def __len__(self) -> int:
        return self._look(State.step_count)

    def write(
        self,
        rows: Mapping[str, Any] | Batch,
        eviction: EvictionPolicy,
        streams: Any = None,
        *,
        mask: Any = None,
    ) -> Tensor:
        """Writes rows `[n, ...]` where `eviction` says. Returns ids `[n]`, -1 if not held.

        `streams` and `mask` are as for `Buffer.extend`.
        """
        self._listen(eviction)
        return self._alone(self._extend, rows, streams, mask, eviction)

    def end_episode(
        self, eviction: EvictionPolicy, streams: Any = None, *, discard: bool = False
    ) -> None:
        """As `Buffer.end_episode`. `eviction` places the rows whose windows close."""
        self._listen(eviction)
        self._alone(self._cut, streams, discard, eviction)

    def sample(
        self,
        batch_size: int,
        sampler: Sampler,
        readers: Iterable[Reader] | None = None,
        *,
        batches: int | None = None,
    ) -> Batch:
        """As `Buffer.sample`."""
        readers = self._composition.readers_for_call(sampler, readers)
        self._listen(sampler)
        self._state.graphs.guard(sampler)
        return self._alone(self._sample, batch_size, sampler, readers, batches)

    def get(self, ids: Any) -> Batch:
        """As `Buffer.get`."""
        return self._alone(lambda: replay.get(self._state, self._on_read, ids))

    def update(self, ids: Any, values: Mapping[str, Any], reduce: str | None = None) -> None:
        """As `Buffer.update_items`."""
        self._alone(self._update, ids, values, reduce)

    def remove(self, ids: Any) -> None:
        """As `Buffer.remove`."""
        self._alone(self._remove, ids)

    def contents(self) -> Batch:
        """As `Buffer.contents`."""
        return self._look(held.contents)

    def check(self, *, wait: bool = True) -> None:
        """As `Buffer.check`."""
        self._look(lambda state: state.faults.check(wait))

    def forget_graphs(self) -> None:
        """As `Buffer.forget_graphs`."""
        with self._lock:
            self._state.graphs.forget()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the rows, priorities and random state."""
        return self._with_snapshot(copied)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError`, and changes nothing, unless `state` is of a table like this one."""
        self._alone(self._load, state)

    def __getstate__(self) -> dict[str, Any]:
        return self._pickled(self, _OWN)

    def _pickled(self, owner: Any, own: Iterable[str]) -> dict[str, Any]:
        state = Table.state_dict(self)
        return pickling.pickled(owner, own, self._composition, self._state.device, state)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._unpickle(self, saved)

    def _unpickle(self, owner: Any, saved: dict[str, Any]) -> None:
        composition = pickling.unpickled(owner, saved)
        self._start(composition, saved["device"], 0, composition.claim)
        self._load(saved["state"])

    def __copy__(self) -> "Table":
        return copy.deepcopy(self)

    # One call at a time

    def _alone(self, method: Callable[..., T], *arguments: Any) -> T:
        """Runs a call that changes the table or draws from it."""
        if is_dynamo_compiling():  # `is_compiling` is also true while another thread compiles
            return self._traced(method, *arguments)
        with self._lock:
            if self._busy:
                raise ValueError(
                    "a block called the buffer that is busy asking it; a block may look at its "
                    "table, but add, sample or update only after that call has returned"
                )
            self._committed, draws = False, self._state.draws.item()
            try:
                self._busy = True
                if self._unfinished is not None or not self._state.on_host:
                    self._catch_up(True)
                    looks = not (self._state.on_host or self._state.graphs.note_call())
                    if looks and method.__name__ in _IN_A_STEP:
                        self._state.faults.look()
                result = method(*arguments)
                self._busy = False
            except BaseException:  # unlike `finally`, this also meets an interrupt of that line
                self._busy = False
                if not self._committed:  # a refusal changes nothing
                    self._state.draws[...] = draws
                raise
            return result

    def _look(self, function: Callable[..., T], *arguments: Any, indexes: bool = True) -> T:
        """Runs `function(state, ...)`, which only reads. A block may make such a call too."""
        if is_dynamo_compiling():
            return self._traced(function, self._state, *arguments)
        with self._lock:
            if not self._busy:
                self._catch_up(indexes)
            return function(self._state, *arguments)

    def _traced(self, function: Callable[..., T], *arguments: Any) -> T:
        """A graph can hold no lock, no C++ call and no look at a value."""
        state = self._state
        if self._unfinished is not None:
            raise ValueError("the last change was interrupted: call len(buffer) to complete it")
        usual = state.kernels, state.on_host, state.graphs.tracing
        state.kernels, state.on_host, state.graphs.tracing = torch_kernels, False, True
        try:
            state.graphs.note_call()
            return function(*arguments)
        finally:
            state.kernels, state.on_host, state.graphs.tracing = usual
            state.ledger.traced_ring = None

    def _catch_up(self, indexes: bool) -> None:
        """Follows the last call's CUDA stream, and completes a change that was interrupted."""
        if self._state.graphs.read:
            self._state.graphs.refuse_other_threads()
        if self._cuda_stream is not None:
            stream = torch.cuda.current_stream(self._state.device)
            if stream != self._cuda_stream and not torch.cuda.is_current_stream_capturing():
                stream.wait_stream(self._cuda_stream)
                self._cuda_stream = stream
        if self._unfinished is not None:
            change, plan = self._unfinished
            change(plan)
            self._unfinished = _ONLY_INDEXES
            if indexes:
                self._rebuild()
                self._unfinished = None

    def _listen(self, block: Any) -> None:
        if hasattr(block, "on_change"):
            self._look(self._listeners.add, block)

    # Planning

    def _extend(self, data: Any, streams: Any, mask: Any, eviction: Any) -> Tensor:
        streams = 0 if streams is None else streams
        if type(data) is not Episode:
            return self._write(data, False, streams, mask, eviction)
        if self._state.schema is not None:  # so that a refusal comes before the first cut
            steps.parse(self._state, self._state.schema, data, False)
        if 0 < len(data) < self._reading.least_episode:
            raise cuts.short_episode(self._reading, len(data))
        self._cut(streams, False, eviction)
        ids = self._write(data, False, streams, mask, eviction)
        self._cut(streams, False, eviction)
        return ids

    def _write(self, data: Any, single: bool, streams: Any, mask: Any, eviction: Any) -> Any:
        """Returns the steps' ids, unless there is a `single` one."""
        kernels, self._committed = self._state.kernels, False
        if self._process != forks.process:
            raise forks.refusal()
        if self._listeners.untold:
            self._listeners.tell(self._state, self._view)
        try:
            ids = kernels.add_steps(self, data, single, streams, mask, eviction)
            if ids is NotImplemented:
                ids = self._add_steps(data, single, streams, mask, eviction)
            if self._listeners.untold or self._composition.refresh:
                self._after_write()
        except BaseException as error:
            if self._committed:
                error.rows_were_added = True  # type: ignore[attr-defined]  # so that nobody retries
            if isinstance(error, MissingFieldError) and self._on_read is not None:
                error.add_note('Blocks see the fields that a reader adds only with join="write".')
            raise
        return ids

    def _add_steps(self, data: Any, single: bool, streams: Any, mask: Any, eviction: Any) -> Any:
        state, earlier = self._state, None
        schema, time = state.schema, state.time
        if state.joins_steps or self._reading.discounts:
            others = time.truncated, time.reward
            data = with_axis_of_agents(data, time.terminated, others, 0 if single else 1)
        if schema is None:
            state.graphs.refuse_if_recording("take a buffer's first rows")
            fields = Schema.infer(
                data, single, state.declared, state.columns, state.time.reward, state.device
            )
            schema = Schema(fields, state.columns, state.time.reward, state.device)
        new = steps.parse(state, schema, data, single)
        count, order, stream_count = new.count, None, 0
        if type(streams) is not int or not 0 <= streams < state.streams.count or mask is not None:
            new, streams, order, stream_count = steps.on_streams(state, new, streams, mask)
        if not new.count:
            return state.ledger.ids.new_full((count,), -1)
        if new.carried:
            steps.screen_carried(state, new)
        try:
            if state.schema is None:
                earlier = room_of(state)
                self._adopt(room_for(state, self._composition, schema.fields, new))
            if stream_count or state.stage is not None:
                self._widen(stream_count, new.count, bool(new.carried))
            plan = writes.plan_write(
                state, self._reading, self._gaps, self._view, new, streams, eviction
            )
            self._commit(self._write_rows, plan)
        except BaseException:
            if earlier is not None and not self._committed:
                self._adopt(earlier)
            raise
        ids = None if single else writes.step_ids(state, plan, order, count)
        if state.on_host and state.stage and new.count * state.stage.row_bytes > MOST_IDLE_BYTES:
            self._widen(0, 0, False)
        return ids

    def _after_write(self) -> None:
        self._listeners.tell(self._state, self._view)
        for name, limit in self._composition.refresh.items():
            try:
                self._refresh(name, None, limit)
            except ValueError as error:
                raise ValueError(f"the rows were added, but then {error}") from error

    def _cut(self, streams: Any, discard: bool, eviction: Any) -> None:
        state = self._state
        if self._process != forks.process:
            raise forks.refusal()
        named = steps.named_streams(state, streams)
        if state.schema is not None:
            self._listeners.tell(state, self._view)
            plan = writes.plan_end(state, self._reading, self._view, named, discard, eviction)
            self._commit(self._write_rows, plan)
            self._listeners.tell(state, self._view)

    def _sample(self, count: int, sampler: Any, readers: Any, batches: int | None) -> Batch:
        """`readers` are those of the call, if they differ from the table's own."""
        state, view, reading = self._state, self._view, self._on_read
        if type(count) is not int or count < 1:
            count = whole_number("batch_size", count)
        if readers is not None:
            reading = reading_for_call(self._reading, self._composition.layout, readers)
            view = TableView(state, readers)
        if self._listeners.untold:
            self._listeners.tell(state, self._view)
        if count > 4096 or batches is not None:
            replay.require_room(state, reading, count, batches)
        batch = state.kernels.sample(state, view, reading, sampler, count, batches)
        if batch is not NotImplemented:
            return batch
        if not state.steps.keys or (state.on_host and not state.count_drawable()):
            raise replay.nothing_drawable(state, self._reading)
        return replay.sample(state, view, reading, sampler, count, batches)

    def _update(self, ids: Any, values: Mapping[str, Any], reduce: str | None) -> None:
        if self._state.kernels.update_items(self, ids, values, reduce) is NotImplemented:
            self._change(self._update_rows, updates.plan_update(self._state, ids, values, reduce))

    def _refresh(self, name: str, ids: Any, limit: int | None) -> None:
        self._change(
            self._update_rows, updates.plan_refresh(self._state, self._view, name, ids, limit)
        )

    def _remove(self, ids: Any) -> None:
        if (plan := updates.plan_removal(self._state, ids)) is not None:
            self._change(self._remove_rows, plan)

    def _change(self, change: Callable[[Any], Tensor | None], plan: Any) -> None:
        """Of rows that are held. A forked process may change its own copy of those."""
        if self._process != forks.process and self._state.directory:
            raise forks.refusal()
        self._commit(change, plan)
        if self._listeners.untold:
            self._listeners.tell(self._state, self._view)

    def _clear(self) -> None:
        if self._process != forks.process:
            raise forks.refusal()
        self._change(self._empty, [b.clear for b in self._composition.having("clear").values()])

    def _with_snapshot(self, use: Callable[[dict[str, Any]], T]) -> T:
        return self._look(lambda state: use(snapshot(self._composition, state)), indexes=False)

    def _load(self, tree: Any) -> None:
        state, composition, self._committed = self._state, self._composition, False
        if self._process != forks.process:
            raise forks.refusal()
        if was_joined_on_write(tree, composition):
            return self._replace(attrs.evolve(composition, join="write"), state.device, tree)
        earlier = block_states(composition)
        try:
            plan = plan_load(composition, state, tree, Table)
            self._commit(self._overwrite, plan)
        except BaseException:
            if not self._committed:
                load_blocks(composition, state.device, earlier)
                self._listeners.note(torch.arange(state.capacity, device=state.device))
            raise
        for name in plan.rescored:
            self._refresh(name, None, None)
        self._listeners.tell(state, self._view)

    def _move(self, device: torch.device) -> None:
        state, composition = self._state, self._composition
        if device != state.device:
            if composition.backend != "torch":
                composition = attrs.evolve(composition, backend="auto")
            self._replace(composition, device, snapshot(self._composition, state))

    def _replace(self, composition: Composition, device: torch.device, tree: Any) -> None:
        """Becomes a new table that has loaded `tree`."""
        self._state.graphs.refuse("move the rows to new memory")
        new, state, earlier = object.__new__(Table), self._state, block_states(composition)
        try:
            new._start(composition, device, 0, composition.set_up)
            new._load(tree)
        except BaseException:
            composition.set_up(self._view)
            load_blocks(composition, state.device, earlier)
            raise
        if state.device.type == "cuda":  # its memory is about to be free for any stream
            torch.cuda.current_stream(state.device).synchronize()
        vars(self).update(vars(new), _lock=self._lock, _busy=self._busy)

    # Committing

    def _commit(self, change: Callable[[Any], Tensor | None], plan: Any) -> None:
        """Runs `change(plan)`, which returns the slots where rows came or went, if any."""
        if not self._state.on_host:
            self._state.graphs.note_call(writes=True)
        try:
            self._unfinished, self._committed = (change, plan), True
            moved = change(plan)
            if moved is not None:
                self._unfinished = _ONLY_INDEXES
                self._reindex(moved)
            self._unfinished = None
        except BaseException:
            with contextlib.suppress(BaseException):  # the next call tries again
                self._catch_up(True)
            raise

    def _widen(self, stream_count: int, call: int, carries: bool) -> None:
        state, stage = self._state, self._state.stage
        fits = stage is None or (2 * call <= stage.room and call and (stage.carried or not carries))
        if stream_count > state.streams.count or not fits:
            self._adopt(widened(state, room_of(state), stream_count, call, carries))

    def _adopt(self, room: Room) -> None:
        stage = room.stage
        waiting = (
            Steps(stage.storage, stage.fields, positions=stage.positions) if stage else room.steps
        )
        vars(self._state).update(room._asdict(), waiting=waiting, twin=None)

    def _write_rows(self, plan: writes.Write) -> Tensor | None:
        state, cut, marks, admission = self._state, plan.cut, plan.marks, plan.admission
        kernels, ledger, links, streams = state.kernels, state.ledger, state.links, state.streams
        if plan.parts is not None:  # first and only once, as the values may be the caller's own
            self._write_values(plan, plan.parts)
            plan.parts = None
        if cut is not None:
            self._end_episodes(cut, marks is None)
        moved = None
        if admission is not None:
            slots = admission[0]
            if state.on_host:  # a graph counts nothing in Python
                state.id_bound += state.capacity
            elif not state.graphs.write:  # a ring takes every row that is not masked
                state.has_rows = admission[2] and admission[5] is None
            if not admission[2]:
                state.in_ring_order = False
            for column, values in plan.priorities:
                kernels.set_priorities(ledger, column, slots, values, True)
            kernels.stamp(ledger, admission)
            report = bool(state.indexes.built or self._listeners.blocks or state.freed)
            if links is not None:
                moved = kernels.link(
                    ledger, links, slots, plan.row_marks, cut and cut.slots, report
                )
            elif report or state.drawable:
                moved = slots
        elif cut is not None and links is not None:
            moved = kernels.review(ledger, links, cut.slots)
        if plan.closed is not None:
            kernels.keep_waiting(state.stage, plan.closed.marks)
        if marks is not None:
            kernels.remember_steps(streams, marks, writes.newest_ids(state, plan))
        return moved

    def _write_values(self, plan: writes.Write, parts: Iterable[Any]) -> None:
        state, storage = self._state, self._state.steps.storage
        if plan.cut is not None and plan.cut.truncated is not None:
            put(storage[state.time.truncated], plan.cut.slots, plan.cut.truncated)
        for slots, rows in parts:
            state.kernels.write_rows(storage, slots, rows)
            for key in storage.others:
                put(storage[key], slots, rows.values[key])
        if state.streams.frames and plan.steps is not None:
            state.kernels.keep_frames(state.streams, plan.marks, plan.steps)

    def _end_episodes(self, cut: cuts.Cut, no_steps: bool) -> None:
        state, streams = self._state, self._state.streams
        if no_steps:  # which would say anew where their streams stand
            streams.length.index_fill_(0, cut.streams, 0)
        if state.links is not None:
            fill(state.links.ended, cut.slots, True)
        if state.links is None or state.stage is not None:
            streams.newest.index_fill_(0, cut.streams, -1)
        if cut.discarded is not None:
            streams.steps.index_fill_(0, cut.discarded, 0)
        if cut.truncated is not None:
            state.indexes.revalued(state, state.time.truncated or "", cut.slots)

    def _update_rows(self, plan: updates.Update) -> None:
        state, listeners = self._state, self._listeners
        for key, slots, values in plan.fields:
            put(state.steps.storage[key], slots, values)
            state.indexes.revalued(state, root(key), slots)
        for column, slots, values in plan.priorities:
            state.kernels.set_priorities(state.ledger, column, slots, values, False)
            state.indexes.revalued(state, column.name, slots)
        if plan.refreshed is not None:
            plan.refreshed[0].refreshed.copy_(plan.refreshed[1])
        if listeners.blocks and (written := [each[1] for each in (*plan.priorities, *plan.fields)]):
            listeners.note(max(written, key=len))

    def _remove_rows(self, plan: updates.Removal) -> Tensor:
        state, slots, earlier, later = self._state, plan.slots, plan.earlier, plan.later
        ledger, links = state.ledger, state.links
        self._allow_holes()
        put(ledger.ids, slots, plan.ids)
        ledger.arrivals.index_fill_(0, slots, -1)
        ledger.vouched.clear()
        for key, length in state.steps.ragged.items():
            if key not in state.steps.storage.fields or key in state.steps.frames.values():
                continue  # the next step's `obs`
            state.steps.storage[length].index_fill_(0, slots, 0)
            if key in state.steps.storage.objects:
                put(state.steps.storage[key], slots, None)
        if links is None:
            return slots
        links.roles.index_fill_(0, slots, FILLER)
        put(links.previous, slots, slots)
        put(links.next, earlier, earlier)
        if not links.shares_frames:  # otherwise the next step's frame stays until it is overwritten
            put(links.previous, later, later)
            put(links.next, slots, slots)
        return state.kernels.review(ledger, links, torch.cat([slots, earlier, later]))

    def _allow_holes(self) -> None:
        """For empty slots among the written ones, which costs every later call a little."""
        state = self._state
        state.gate, state.freed = state.drawable_set().flags, state.freed or state.new_set()

    def _empty(self, clear_blocks: list[Callable[[], None]]) -> None:
        """Forgets every row, but no id."""
        state, ledger = self._state, self._state.ledger
        ledger.id_floor.clamp_(min=(state.highest_id() // state.capacity + 1) * state.capacity)
        ledger.least_new_id.clamp_(min=ledger.id_floor)
        ledger.key.copy_((ledger.draws + ledger.id_floor) * MIX_1)  # new, yet the same if run twice
        for counter in (ledger.size, ledger.arrived, ledger.origin):
            counter.zero_()
        ledger.fill_rate.fill_(1)
        ledger.fills_slowly = False
        state.steps.storage.forget()
        self._blank()
        state.id_bound += state.capacity
        state.in_ring_order |= not state.graphs.write  # whose rows may follow no ring
        self._rebuild()
        while clear_blocks:
            try:
                clear_blocks[0]()
            except Exception:  # trying a user's block again would fail every later call
                del clear_blocks[0]
                raise
            del clear_blocks[0]

    def _reseed(self, plan: tuple[int, list[Any]]) -> None:
        seed, epochs = plan
        for name in ("key", "draws"):
            getattr(self._state.ledger, name).fill_(digest((name, seed)))
        for sampler in epochs:  # the rest of its order came from the old key
            sampler.clear()

    def _blank(self) -> None:
        state = self._state
        state.has_rows = False
        state.ledger.ids.fill_(NO_ID)
        state.ledger.arrivals.fill_(-1)
        for name, array in state.streams.arrays.items():
            array.fill_(INITIAL[name])
        for column in state.columns.values():
            column.highest.fill_(1)
            column.refreshed.zero_()
        if state.links is not None:
            state.links.clear()

    def _overwrite(self, plan: Load) -> None:
        state = self._state
        self._adopt(plan.room)
        try:
            if plan.rows is not None:  # first and only once, as they may be the caller's tensors
                state.steps.storage.forget()
                self._copy(plan.rows())
                plan.rows = None
            self._blank()
            self._copy(plan.others())
        except (OSError, CheckpointError) as error:
            self._unfinished = self._empty, []  # trying again would fail every later call
            raise CheckpointError(
                f"the checkpoint became unreadable in mid-load, and the buffer is empty: {error}"
            ) from error
        for tensor, value in plan.numbers:
            tensor.fill_(value)
        state.ledger.fills_slowly = bool(state.ledger.fill_rate < 1)
        state.in_ring_order, state.id_bound = plan.in_ring_order, plan.id_bound
        if plan.has_holes:
            self._allow_holes()
        self._rebuild()

    @staticmethod
    def _copy(parts: Iterable[tuple[Any, slice | Tensor, Any]]) -> None:
        for target, place, values in parts:
            if isinstance(place, slice):
                target[place] = values
            else:
                put(target, place, values)

    def _reindex(self, slots: Tensor) -> None:
        """After rows came to `slots` or left them, or became drawable or ceased to be."""
        state = self._state
        if state.links is None and state.drawable is not None:
            state.kernels.mark_held(state.ledger, state.drawable, slots, True)
        if state.freed is not None:
            state.kernels.mark_held(state.ledger, state.freed, slots, False)
        state.indexes.moved(state, slots)
        if self._listeners.blocks:
            self._listeners.note(slots)

    def _rebuild(self) -> None:
        """Derives anew everything that is derived."""
        state = self._state
        state.ledger.vouched.clear()
        for derived in (state.drawable, state.freed, *state.indexes.built.values()):
            if derived is not None:
                derived.clear()
        if state.links is not None:
            state.links.steps.zero_()
            state.links.step_count.zero_()
            for slots in state.written_slots():
                state.kernels.review(state.ledger, state.links, slots)
        for slots in state.written_slots():
            self._reindex(slots)
        self._listeners.untold.clear()
        if self._listeners.blocks:
            self._listeners.note(torch.arange(state.capacity, device=state.device))


_OWN = """_composition _reading _on_read _state _view _gaps _listeners _process _cuda_stream _lock
    _busy _committed _unfinished""".split()  # noqa: SIM905
