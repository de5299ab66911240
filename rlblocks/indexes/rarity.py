"""How many held rows are like some others."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import take
from rlblocks.storage.inputs import as_rows
from rlblocks.storage.memory import zeros
from rlblocks.storage.nesting import Key, keys_under
from rlblocks.table.rows import Rows, hash_fields
from rlblocks.table.store import Store

_BYTES_AT_ONCE = 2**24
Distance = Callable[[Tensor, Tensor], Tensor]


class Twins:
    """A hash of some fields of each row. Objects have none, and no row is then another's twin."""

    def __init__(self, store: Store, names: tuple[str, ...]) -> None:
        self.names, self.reads = names, frozenset(names)
        self.hashes = zeros((store.capacity + 1,), torch.float64, store.device)
        self.chains = store.kernels.new_chains(store.ledger)
        self.keys: tuple[Key, ...] = ()
        self.row_bytes, self.has_objects = 0, False
        self.check_fields(store.steps.fields)

    def check_fields(self, fields: Mapping[Key, Field]) -> None:
        """Raises unless they have the names."""
        self.keys = tuple(key for name in self.names for key in keys_under(name, fields))
        self.row_bytes = sum(fields[key].nbytes for key in self.keys)
        self.has_objects = any(fields[key].dtype is None for key in self.keys)

    def update(self, store: Store, slots: Tensor, moved: bool) -> None:
        steps, at_once = store.steps, 1 + _BYTES_AT_ONCE // (1 + self.row_bytes)
        for part in slots.split(at_once) if slots.shape[0] > at_once else (slots,):
            if self.has_objects:
                hashes = take(store.ledger.arrivals, part).double()
            else:
                values = steps.read(store.kernels, part, self.keys, as_arrays=True)[0]
                rows = Incoming(values, steps.fields, part.shape[0], store.device)
                hashes = hash_fields(store, rows, self.keys)
            store.kernels.rehash(store.ledger, self.chains, part, self.hashes, hashes)

    def clear(self) -> None:
        if self.chains is not None:
            self.chains.clear()


def rarity(
    store: Store,
    rows: Rows,
    field: str | tuple[str, ...],
    max_compared: int,
    embedding: Callable[[Any], Any] | None,
    distance: Distance | None,
) -> Tensor:
    """See `TableView.rarity`."""
    kernels, ledger, steps = store.kernels, store.ledger, store.steps
    twins = store.index(Twins, (field,) if isinstance(field, str) else field)
    if twins.has_objects:
        hashes = rows.arrivals.double()
    else:
        hashes = hash_fields(store, rows._source, twins.keys)
    ours = rows[field] if isinstance(field, str) else {name: rows[name] for name in field}
    vectors = _vectors(store, field, ours, embedding)
    slots = kernels.evenly_spaced(ledger, rows.random(), min(max_compared, store.capacity))
    theirs = steps.as_given(steps.read(kernels, slots, twins.keys)[0])
    others: Any = theirs[field] if isinstance(field, str) else theirs
    if vectors is not ours or embedding is not None:  # else they are vectors as they are stored
        others = _vectors(store, field, others, embedding)
    length = vectors.shape[1]
    if vectors.shape[0] != rows.count or others.shape != (slots.shape[0], length):
        raise ValueError(
            f"an embedding must give each row a vector of one length; got {list(vectors.shape)} "
            f"for {rows.count} rows and {list(others.shape)} for {slots.shape[0]}"
        )
    step = 0 if rows.refreshing else -(-rows.count // max_compared)
    compared = vectors, hashes, rows.mask, others, slots, step
    distance = distance and _checked(distance)
    found = kernels.rarity(ledger, twins.chains, twins.hashes, compared, distance)
    if store.on_host and kernels.first_outside(found, 0.0, 1.0) >= 0:
        raise ValueError(f"coverage needs finite distances, which {field!r} does not give")
    return found


def _vectors(store: Store, field: Any, values: Any, embedding: Any) -> Tensor:
    """Contiguous float32 `[n, d]`."""
    if embedding is not None:
        with torch.no_grad():
            values = embedding(values)
    leaves = [values] if isinstance(values, Tensor) else tree_leaves(values)
    if type(values) is not Tensor and not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(f"coverage compares numbers: give {field!r} an embedding")
    parts, count = as_rows("an embedding", leaves, store.device)
    if len(parts) == 1 and parts[0].ndim == 2 and parts[0].dtype is torch.float32:
        return parts[0]
    return torch.cat([part.reshape(count, -1).float() for part in parts], 1)


def _checked(distance: Distance) -> Distance:
    def checked(vectors: Tensor, others: Tensor) -> Tensor:
        with torch.no_grad():
            distances = distance(vectors, others)
        if distances.shape != (len(vectors), len(others)):
            wanted, got = [len(vectors), len(others)], list(distances.shape)
            raise ValueError(f"distance must return shape {wanted}, got {got}")
        return distances

    return checked
