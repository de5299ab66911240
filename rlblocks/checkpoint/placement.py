"""Where saved rows go in a table of another capacity."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rlblocks.checkpoint.blocks import block_states, load_blocks
from rlblocks.checkpoint.saved import Saved, chunks
from rlblocks.composition import Composition
from rlblocks.engine import writing
from rlblocks.engine.listeners import Listeners
from rlblocks.kernels.structures import REMOVED
from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import MissingFieldError, names, root
from rlblocks.storage.schema import Schema
from rlblocks.table.store import Store
from rlblocks.time.direct import Offer
from rlblocks.view import TableView

_ROWS_AT_ONCE = 4096
_SAVED_SLOT = ("", 0)  # the key of an extra field, which no block will ask for


@attrs.frozen
class Placement:
    """Where each saved row goes. Its new id is `id_floor` plus its slot."""

    slots: Tensor  # `[saved.size]` on the host; the spare slot for a row that must leave
    size: int
    id_floor: int

    def translate(self, saved: Saved, ids: Tensor) -> Tensor:
        """The new ids of the few rows that had `ids`; -1 for those that are not held."""

        def new_id(old: int) -> int:
            slot = old % saved.capacity
            found = (saved.ids[slot : slot + 1] & ~REMOVED).tolist()
            held = found == [old] and self.slots[slot] < self.size
            return self.id_floor + int(self.slots[slot]) if held else -1

        return ids.new_tensor([new_id(old) for old in ids.tolist()])


def place_rows(composition: Composition, store: Store, saved: Saved) -> Placement | None:
    """`None` at the saved capacity, where rows keep their slots and ids. May change the blocks."""
    if saved.capacity == store.capacity:
        return None
    order = _by_age(saved)
    if saved.in_ring_order and getattr(composition.eviction, "keeps_order", False):
        order = order[-store.capacity :]
    elif len(order) > store.capacity:
        order = _survivors(composition, store, saved, order)
    slots = order.new_full((saved.size,), store.capacity)
    for span, part in chunks(order):
        slots[part] = torch.arange(span.start, span.stop, device="cpu")
    # Above every id of both buffers, so that none of them finds a row.
    highest = max(saved.highest_id, int(store.highest_id()), int(store.ledger.id_floor))
    return Placement(slots, len(order), (highest // store.capacity + 1) * store.capacity)


def _by_age(saved: Saved) -> Tensor:
    """The slots of the held rows, and of removed ones whose frame the step after them needs."""
    ages = saved.arrivals.numpy()  # numpy sorts in a third of the memory that torch needs
    if saved.marks and (ages < 0).any():
        previous, ages = saved.marks["previous"][:].cpu().numpy(), 2 * ages + 1
        orphans = np.flatnonzero((ages[previous] < 0) & (ages >= 0))
        ages[previous[orphans]] = ages[orphans] - 1
    return torch.from_numpy(ages.argsort()[np.count_nonzero(ages < 0) :])


def _survivors(composition: Composition, store: Store, saved: Saved, order: Tensor) -> Tensor:
    """The saved slots of the rows that the eviction policy keeps, by their new slot."""
    # Only the fields that the policy turns out to ask for are read: the rest may not fit in memory.
    wanted: set[str] = set()
    blocks = block_states(composition)
    while True:
        try:
            return _replay(composition, store, saved, order, wanted)
        except MissingFieldError as error:
            if error.name in wanted or error.name not in names(saved.rows):
                raise
            wanted.add(error.name)
            load_blocks(composition, store.device, blocks)
        finally:
            if hasattr(composition.eviction, "on_change"):  # it has heard of another table's slots
                store.changes = [torch.arange(store.capacity, device=store.device)]


def _replay(
    composition: Composition, store: Store, saved: Saved, order: Tensor, wanted: set[str]
) -> Tensor:
    """Offers the rows in `order` to the eviction policy, on a scratch table."""
    seed, backend = saved.counters["key"], composition.backend
    scratch = Store(store.capacity, composition.priorities, store.device, seed, backend)
    values = {key: rows[:] for key, rows in saved.rows.items() if root(key) in wanted}
    fields = {key: Field.of(rows) for key, rows in values.items()}
    fields[_SAVED_SLOT] = Field((), torch.int64)
    scratch.steps, schema = scratch.new_steps(fields, {}), Schema(fields, (), store.reward)
    columns = {name: column.values[:] for name, column in saved.columns.items()}
    eviction: Any = composition.eviction
    view, listeners = TableView(scratch), Listeners()
    if hasattr(eviction, "clear") and hasattr(eviction, "state_dict"):  # which can undo it
        eviction.clear()
    if hasattr(eviction, "on_change"):
        listeners.add(scratch, eviction)
    for chunk in order.split(_ROWS_AT_ONCE * getattr(eviction, "segment", 1)):
        given = {key: _rows_at(rows, chunk) for key, rows in values.items()}
        rows = Incoming(given | {_SAVED_SLOT: chunk}, fields, len(chunk), store.device)
        rows.carried = {n: _rows_at(v, chunk).to(store.device) for n, v in columns.items()}
        writing.write(scratch, view, schema, Offer(rows), eviction, scratch.stream_calls)
        listeners.tell(scratch, view)
    return scratch.steps.storage[_SAVED_SLOT][: int(scratch.ledger.size)].cpu()


def _rows_at(values: Any, chunk: Tensor) -> Any:
    return take(values, chunk.to(values.device) if isinstance(values, Tensor) else chunk)
