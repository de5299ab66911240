"""Where saved rows go in a table of another capacity."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rlblocks.checkpoint.blocks import block_states, load_blocks
from rlblocks.checkpoint.rows import chunks
from rlblocks.checkpoint.saved import Saved
from rlblocks.composition import Composition
from rlblocks.kernels.structures import REMOVED
from rlblocks.state.state import State
from rlblocks.storage.fields import Field
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import MissingFieldError, names, nest, root

_ROWS_AT_ONCE = 4096
_SAVED_SLOT = "\0slot"  # an extra field, which no block will ask for


@attrs.frozen
class Placement:
    """Where each saved row goes. Its new id is `id_floor` plus its slot."""

    slots: Tensor  # `[saved.size]` on the host; the spare slot for a row that must leave
    size: int
    id_floor: int

    def in_order_of_age(self, saved: Saved) -> bool:
        arrivals = saved.arrivals.new_empty(
            max(self.size, int(self.slots.max()) + 1 if saved.size else 0)
        )
        arrivals = arrivals.scatter_(0, self.slots, saved.arrivals)[: self.size]
        return bool((arrivals[1:] > arrivals[:-1]).all())

    def translate(self, saved: Saved, ids: Tensor) -> Tensor:
        """The new ids of the few rows that had `ids`; -1 for those that are not held."""

        def new_id(old: int) -> int:
            slot = old % saved.capacity
            found = (saved.ids[slot : slot + 1] & ~REMOVED).tolist()
            held = found == [old] and self.slots[slot] < self.size
            return self.id_floor + int(self.slots[slot]) if held else -1

        return ids.new_tensor([new_id(old) for old in ids.tolist()])


def place_rows(
    composition: Composition, state: State, saved: Saved, new_table: Any
) -> Placement | None:
    """`None` at the saved capacity, where rows keep their slots and ids. May change the blocks."""
    if saved.capacity == state.capacity:
        return None
    order = _by_age(saved)
    if saved.in_ring_order and getattr(composition.eviction, "keeps_order", False):
        order = order[-state.capacity :]
    elif len(order) > state.capacity:
        order = _survivors(composition, state, saved, order, new_table)
    slots = order.new_full((saved.size,), state.capacity)
    for span, part in chunks(order):
        slots[part] = torch.arange(span.start, span.stop, device="cpu")
    # Above every id of both buffers, so that none of them finds a row.
    highest = max(saved.highest_id, int(state.highest_id()), int(state.ledger.id_floor))
    return Placement(slots, len(order), (highest // state.capacity + 1) * state.capacity)


def _by_age(saved: Saved) -> Tensor:
    """The slots of the held rows, and of removed ones whose frame the step after them needs."""
    ages = saved.arrivals.numpy()  # numpy sorts in a third of the memory that torch needs
    if saved.marks and (ages < 0).any():
        previous, ages = saved.marks["previous"][:].cpu().numpy(), 2 * ages + 1
        orphans = np.flatnonzero((ages[previous] < 0) & (ages >= 0))
        ages[previous[orphans]] = ages[orphans] - 1
    return torch.from_numpy(ages.argsort()[np.count_nonzero(ages < 0) :])


def _survivors(
    composition: Composition, state: State, saved: Saved, order: Tensor, new_table: Any
) -> Tensor:
    """The saved slots of the rows that the eviction policy keeps, by their new slot."""
    # Only the fields that the policy turns out to ask for are read: the rest may not fit in memory.
    wanted: set[str] = set()
    blocks = block_states(composition)
    while True:
        try:
            return _replay(composition, state, saved, order, wanted, new_table)
        except MissingFieldError as error:
            if error.name in wanted or error.name not in names(saved.rows):
                raise
            wanted.add(error.name)
            load_blocks(composition, state.device, blocks)


def _replay(
    composition: Composition,
    state: State,
    saved: Saved,
    order: Tensor,
    wanted: set[str],
    new_table: Any,
) -> Tensor:
    """Offers the rows in `order` to the eviction policy, on a scratch table."""
    values = {key: rows[:] for key, rows in saved.rows.items() if root(key) in wanted}
    values = saved.room.steps.padded(values)
    kinds = {key: Field.of(rows) for key, rows in values.items()}
    scratch = new_table(
        state.capacity,
        priorities=dict.fromkeys(saved.columns, _carried),
        device=state.device,
        seed=saved.counters["key"],
        backend=composition.backend,
        fields=nest({key: (f.shape, f.dtype) if f.dtype else object for key, f in kinds.items()}),
    )
    values |= {name: column.values[:] for name, column in saved.columns.items()}
    eviction: Any = composition.eviction
    if hasattr(eviction, "clear") and hasattr(eviction, "state_dict"):  # which can undo it
        eviction.clear()
    for chunk in order.split(_ROWS_AT_ONCE * getattr(eviction, "segment", 1)):
        rows = nest({key: _rows_at(each, chunk) for key, each in values.items()})
        scratch.write(rows | {_SAVED_SLOT: chunk}, eviction)
    return scratch.view[_SAVED_SLOT][: int(scratch.view.size)].cpu()


def _carried(rows: Any, table: Any) -> Tensor:
    """Stands in for the assigners, as the rows carry their priorities."""
    return torch.zeros(rows.count, device=table.device)


def _rows_at(values: Any, chunk: Tensor) -> Any:
    return take(values, chunk.to(values.device) if isinstance(values, Tensor) else chunk)
