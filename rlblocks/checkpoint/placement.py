"""Where saved rows go in a table of any capacity."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlblocks.checkpoint.encoding import materialize
from rlblocks.checkpoint.saved import Saved
from rlblocks.composition import Composition
from rlblocks.kernels.indexing import take
from rlblocks.table.nesting import MissingFieldError, names, root
from rlblocks.table.rows import Rows
from rlblocks.table.store import Store

_ROWS_AT_ONCE = 4096


def place_rows(
    composition: Composition, store: Store, saved: Saved, reset_blocks: Callable[[], None]
) -> Tensor:
    """The slot `[saved.size]` of each saved row, on the host; the spare slot if it must leave."""
    if saved.capacity == store.capacity:
        return torch.arange(saved.size)
    oldest_first = saved.arrivals.argsort()
    if saved.size <= store.capacity:
        return oldest_first.argsort()
    # Only the fields that the policy turns out to ask for are read: the rest may not fit in memory.
    wanted: set[str] = set()
    while True:
        try:
            return _replay(composition, store, saved, oldest_first, wanted)
        except MissingFieldError as error:
            if error.name in wanted or error.name not in names(saved.stored):
                raise
            wanted.add(error.name)
            reset_blocks()


def _replay(
    composition: Composition, store: Store, saved: Saved, oldest_first: Tensor, wanted: set[str]
) -> Tensor:
    """Offers the rows, oldest first, to the buffer's own eviction policy on a scratch table."""
    scratch = Store(store.capacity, composition.priorities, store.device, saved.counters["key"])
    fields: dict[Any, Any] = {k: materialize(v) for k, v in saved.rows.items() if root(k) in wanted}
    eviction: Any = composition.eviction
    if hasattr(eviction, "clear"):
        eviction.clear()
    for chunk in oldest_first.split(_ROWS_AT_ONCE * getattr(eviction, "segment", 1)):
        leaves = {key: _rows_at(values, chunk) for key, values in fields.items()}
        rows = Rows.of(scratch, leaves | {("", 0): chunk}, len(chunk))
        rows.carried = {n: c.values[chunk].to(store.device) for n, c in saved.columns.items()}
        scratch.write(rows, eviction)
    kept = scratch.storage["", 0][: int(scratch.ledger.size)].cpu()
    return torch.full((saved.size,), store.capacity).index_put_((kept,), torch.arange(len(kept)))


def _rows_at(values: Any, chunk: Tensor) -> Any:
    return take(values, chunk.to(values.device) if isinstance(values, Tensor) else chunk)
