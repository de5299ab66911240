"""How many held rows are like some others."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlblocks.kernels.structures import HashChains
from rlblocks.state.rows import Rows, hash_fields
from rlblocks.state.state import State
from rlblocks.storage.fields import Field
from rlblocks.storage.indexing import take
from rlblocks.storage.inputs import as_rows
from rlblocks.storage.memory import zeros
from rlblocks.storage.nesting import Key, keys_under

_BYTES_AT_ONCE = 2**24
Distance = Callable[[Tensor, Tensor], Tensor]


class Twins(HashChains):
    """A hash of some fields of each row. Objects have none, and no row is then another's twin."""

    def __init__(self, state: State, names: tuple[str, ...]) -> None:
        self.names, self.reads = names, frozenset(names)
        hashes = zeros((state.capacity + 1,), torch.float64, state.device)
        super().__init__(state.ledger, hashes, state.kernels.KEEPS_LISTS)
        self.compared: tuple[Key, ...] = ()
        self.row_bytes, self.has_objects = 0, False
        self.check_fields(state.steps.fields)

    def check_fields(self, fields: Mapping[Key, Field]) -> None:
        """Raises unless they have the names."""
        self.compared = tuple(key for name in self.names for key in keys_under(name, fields))
        self.row_bytes = sum(fields[key].nbytes for key in self.compared)
        self.has_objects = any(fields[key].dtype is None for key in self.compared)

    def update(self, state: State, slots: Tensor, moved: bool) -> None:
        steps, at_once = state.steps, 1 + _BYTES_AT_ONCE // (1 + self.row_bytes)
        for part in slots.split(at_once) if slots.shape[0] > at_once else (slots,):
            if self.has_objects:
                hashes = take(state.ledger.arrivals, part).double()
            else:
                values = steps.read(state.kernels, part, self.compared)[0]
                parts = [values[key] for key in self.compared]
                hashes = state.kernels.hash_rows(state.ledger, parts, part.shape[0])
            state.kernels.rehash(state.ledger, self, part, hashes)


def rarity(
    state: State,
    rows: Rows,
    field: str | tuple[str, ...],
    max_compared: int,
    embedding: Callable[[Any], Any] | None,
    distance: Distance | None,
) -> Tensor:
    """See `TableView.rarity`."""
    kernels, ledger, steps = state.kernels, state.ledger, state.steps
    twins = state.index(Twins, (field,) if isinstance(field, str) else field)
    if twins.has_objects:
        hashes = rows.arrivals.double()
    else:
        hashes = hash_fields(state, rows._source, twins.compared)
    slots = kernels.evenly_spaced(ledger, rows.random(), min(max_compared, state.capacity))
    held = steps.read(kernels, slots, twins.compared)[0]
    if embedding is None and not twins.has_objects:
        vectors = [rows._source.tensor(key) for key in twins.compared]
        others = [held[key] for key in twins.compared]
    else:
        vectors = _embedded(state, rows, field, rows.count, embedding)
        others = _embedded(state, steps.as_given(held), field, len(slots), embedding)
        ours, theirs = ([math.prod(p.shape[1:]) for p in parts] for parts in (vectors, others))
        if ours != theirs:
            got = f"{sum(ours)} and {sum(theirs)}"
            raise ValueError(f"an embedding must give each row a vector of one length, got {got}")
    step = 0 if rows.refreshing else -(-rows.count // max_compared)
    alike = kernels.count_twins(ledger, twins, hashes, rows.mask, step > 0)
    compared = vectors, hashes, alike, rows.mask, step, slots, others
    found = kernels.rarity(
        ledger, twins, *compared, None if distance is None else _checked(distance)
    )
    if state.on_host and kernels.first_outside(found, 0.0, 1.0) >= 0:
        raise ValueError(f"coverage needs finite distances, which {field!r} does not give")
    return found


def _embedded(
    state: State, rows: Mapping[str, Any], field: str | tuple[str, ...], count: int, embedding: Any
) -> list[Tensor]:
    """Tensors `[count, ...]`."""
    values = rows[field] if isinstance(field, str) else {name: rows[name] for name in field}
    if embedding is not None:
        with torch.no_grad():
            values = embedding(values)
    leaves = [values] if isinstance(values, Tensor) else tree_leaves(values)
    if type(values) is not Tensor and not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(f"coverage compares numbers: give {field!r} an embedding")
    parts, given = as_rows("an embedding", leaves, state.device)
    if given != count:
        raise ValueError(f"an embedding must have one value for each row, got {given} for {count}")
    return parts


def _checked(distance: Distance) -> Distance:
    def checked(vectors: Tensor, others: Tensor) -> Tensor:
        with torch.no_grad():
            distances = distance(vectors, others)
        if distances.shape != (len(vectors), len(others)):
            wanted, got = [len(vectors), len(others)], list(distances.shape)
            raise ValueError(f"distance must return shape {wanted}, got {got}")
        return distances

    return checked
