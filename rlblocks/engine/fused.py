"""The usual write on the CPU: one kernel before the blocks are asked, and one after.

It serves any blocks, and gives what `writing.write` gives. Rows that need more go that way: those
that must be converted, masked, compressed, warned of or joined on write.
"""

import itertools
from typing import Any

import numpy as np
from torch import Tensor, from_numpy

from rlblocks.engine import writing
from rlblocks.storage.incoming import Incoming
from rlblocks.table.store import Store
from rlblocks.time.direct import Direct
from rlblocks.time.linked import Linked, WithFillers
from rlblocks.view import TableView

DECLINED = object()
MOST_ROWS = 4096  # beyond this, Python's share of a write is too small to keep room for
_INT = np.dtype(np.int64)


class Fused:
    def __init__(self, store: Store, view: TableView, joiner: Direct | Linked) -> None:
        self._store, self._view, self._joiner, self._streams = store, view, joiner, joiner.streams
        self._plan: Any = None
        self._steps, self._arrays = store.steps, joiner.streams.arrays  # which the plan points into
        self._tickets = itertools.count(1)

    def _renew(self, room: int) -> None:
        store, joiner = self._store, self._joiner
        steps, arrays, plan = store.steps, self._streams.arrays, None
        flags_fit = all(steps.fields[flag].nbytes == 1 for flag in joiner.flags if flag in steps)
        if store.schema and steps.storage.all_tensors and flags_fit:
            rows = steps.storage, steps.fields, joiner.flags, steps.frames
            columns = [(column.values, column.highest) for column in store.columns.values()]
            has_newest = store.links is not None or joiner.time.truncated in steps.fields
            lengths = None if store.links is None else arrays["length"]
            streams = arrays["newest"] if has_newest else None, lengths, self._streams.count
            plan = store.kernels.WritePlan(
                store.ledger, store.links, *rows, columns, *streams, room
            )
        self._plan, self._steps, self._arrays = plan, steps, arrays

    def write(self, data: dict[Any, Any], single: bool, streams: Any, eviction: Any) -> Any:
        """Returns as `Engine.write` does; or `DECLINED`, without having asked any block."""
        store = self._store
        if self._steps is not store.steps or self._arrays is not self._streams.arrays:
            self._renew(1)
        plan, values = self._plan, data.copy()
        if plan is None or store.rows_exposed:
            return DECLINED
        count = plan.check(plan.address, id(values), single, id(streams))
        if count < 1:
            if not count or -count > MOST_ROWS:
                return DECLINED
            self._renew(-count)
            return self.write(values, single, streams, eviction)
        steps, sources = store.steps, plan.sources(count) if store.steps.frames else None
        step_count = count if sources is None else sources.item(-1) + 1
        rows = Incoming(values, steps.fields, step_count, store.device, single, True)
        if sources is not None:
            rows = WithFillers(rows, from_numpy(sources), steps.frames)
        priorities, slots, _ = writing.ask_blocks(store, self._view, rows, eviction)
        as_given, bound = getattr(eviction, "fills_room", False) is True, store.id_bound
        ids = None if single else from_numpy(np.empty(step_count, _INT))
        given = values, single, streams, slots, as_given, ids, count, step_count
        store.commit(self._carry_out, plan, next(self._tickets), priorities, given)
        if store.id_bound == bound:
            raise writing.refusal(store, slots)
        return ids

    def _carry_out(
        self, plan: Any, ticket: int, priorities: dict[str, Tensor], given: tuple[Any, ...]
    ) -> Tensor | None:
        store, (values, single, streams, slots, as_given, ids, count, steps) = self._store, given
        if priorities:
            plan.give(priorities.values())
        result = plan.commit(
            plan.address,
            ticket,
            id(values),
            single,
            id(streams),
            slots.data_ptr(),
            as_given,
            0 if single else ids.data_ptr(),
            count,
            steps,
        )
        if result < 0:
            return None
        store.id_bound += store.capacity
        if not result & 1:
            store.in_ring_order = False
        return plan.changed(result >> 1) if store.derives_from_slots() else None
