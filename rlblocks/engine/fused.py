"""The usual write on the CPU: one kernel before the blocks are asked, and one after.

It serves any blocks, and gives what `writing.write` gives. Rows that need more go that way: those
that must be converted, masked, compressed or joined on write, or that need a filler.
"""

from typing import Any

import numpy as np
from torch import Tensor, from_numpy

from rlblocks.engine import writing
from rlblocks.storage.incoming import Incoming
from rlblocks.table.store import Store
from rlblocks.time.direct import Direct
from rlblocks.time.linked import Linked
from rlblocks.view import TableView

_MOST_ROWS = 4096  # beyond this, Python's share of a write is too small to keep room for
_INT = np.dtype(np.int64)


class Fused:
    def __init__(self, store: Store, view: TableView, joiner: Direct | Linked) -> None:
        self._store, self._view, self._joiner, self._streams = store, view, joiner, joiner.streams
        self._plan: Any = None
        self._steps, self._arrays = store.steps, joiner.streams.arrays  # which the plan points into
        self._tickets = 0

    def _renew(self, room: int) -> None:
        store, joiner = self._store, self._joiner
        steps, arrays, plan = store.steps, self._streams.arrays, None
        flags_fit = all(steps.fields[flag].nbytes == 1 for flag in joiner.flags if flag in steps)
        if store.schema and steps.storage.all_tensors and flags_fit:
            table = store.ledger, store.links, steps.storage, steps.fields, joiner.flags
            has_newest = store.links is not None or joiner.time.truncated in steps.fields
            newest = arrays["newest"] if has_newest else None
            plan = store.kernels.WritePlan(*table, steps.frames, newest, arrays["length"], room)
        self._plan, self._steps, self._arrays = plan, steps, arrays

    def write(self, data: dict[str, Any], single: bool, streams: Any, eviction: Any) -> Any:
        """Returns the steps' ids, or `None` without having asked any block."""
        store = self._store
        if self._steps is not store.steps or self._arrays is not self._streams.arrays:
            self._renew(1)
        plan, values = self._plan, data.copy()
        if plan is None or store.rows_exposed:
            return None
        count = plan.check(plan.address, id(values), single, id(streams))
        if count < 1:
            if not count or -count > _MOST_ROWS:
                return None
            self._renew(-count)
            return self.write(values, single, streams, eviction)
        rows = Incoming(values, store.steps.fields, count, store.device, single, True)
        priorities, wanted, _ = writing.ask_blocks(store, self._view, rows, eviction)
        as_given = getattr(eviction, "fills_room", False) is True
        ids = store.ledger.reused["ids", count][0] if single else from_numpy(np.empty(count, _INT))
        ticket = self._tickets = self._tickets + 1
        bound = store.id_bound
        slots = store.ledger.reused["slots", count][0]
        given = (
            plan,
            ticket,
            values,
            single,
            streams,
            wanted,
            as_given,
            slots,
            ids,
            count,
            priorities,
        )
        store.commit(self._carry_out, given)
        if store.id_bound == bound:
            raise writing.refusal(store, wanted)
        return ids

    def _carry_out(self, given: tuple[Any, ...]) -> Tensor | None:
        plan, ticket, values, single, streams, wanted, as_given, slots, ids, count, priorities = (
            given
        )
        store = self._store
        result = plan.commit(
            plan.address,
            ticket,
            id(values),
            single,
            id(streams),
            wanted.data_ptr(),
            as_given,
            slots.data_ptr(),
            ids.data_ptr(),
            count,
        )
        if result < 0:
            return None
        store.id_bound += store.capacity
        if not result & 1:
            store.in_ring_order = False
        if priorities:
            writing.set_first_priorities(store, slots, priorities)
        report = store.indexes or store.freed or store.changes is not None
        if store.links is not None:
            return plan.changed(result >> 1) if report else None
        return slots if report or store.drawable else None
