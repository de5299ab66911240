"""How many held rows are like some others."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlblocks.kernels.structures import Compared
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
    vectors = _vectors(store, rows, field, rows.count, embedding)
    sampled = min(max_compared, store.capacity)
    slots = places = kernels.evenly_spaced(ledger, rows.random(), sampled)
    others = steps.storage.tensors.get(field) if isinstance(field, str) else None
    if others is None or embedding is not None or not _are_vectors(others):
        theirs = steps.as_given(steps.read(kernels, slots, twins.keys)[0])
        others, places = _vectors(store, theirs, field, sampled, embedding), ledger.ramp(sampled)
    if others.shape[1] != vectors.shape[1]:
        lengths = f"{vectors.shape[1]} and {others.shape[1]}"
        raise ValueError(f"an embedding must give each row a vector of one length, got {lengths}")
    step = 0 if rows.refreshing else -(-rows.count // max_compared)
    compared = Compared(vectors, hashes, rows.mask, step, slots, others, places)
    distance = None if distance is None else _checked(distance)
    found = kernels.rarity(ledger, twins.chains, twins.hashes, compared, distance)
    if store.on_host and kernels.first_outside(found, 0.0, 1.0) >= 0:
        raise ValueError(f"coverage needs finite distances, which {field!r} does not give")
    return found


def _are_vectors(values: Tensor) -> bool:
    return values.ndim == 2 and values.dtype is torch.float32


def _vectors(
    store: Store, rows: Mapping[str, Any], field: str | tuple[str, ...], count: int, embedding: Any
) -> Tensor:
    """Contiguous float32 `[count, d]`."""
    values = rows[field] if isinstance(field, str) else {name: rows[name] for name in field}
    if embedding is not None:
        with torch.no_grad():
            values = embedding(values)
    leaves = [values] if isinstance(values, Tensor) else tree_leaves(values)
    if type(values) is not Tensor and not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(f"coverage compares numbers: give {field!r} an embedding")
    parts, given = as_rows("an embedding", leaves, store.device)
    if given != count:
        raise ValueError(f"an embedding must have one value for each row, got {given} for {count}")
    if len(parts) == 1 and _are_vectors(parts[0]):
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
