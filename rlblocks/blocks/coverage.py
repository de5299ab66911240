"""What is a row worth, given the rows around it?"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlblocks.blocks.merging import HashPriority
from rlblocks.checks import setting, whole_number
from rlblocks.table.rows import Rows
from rlblocks.view import TableView

_RADIUS = (0.1, 0.3)  # its bounds, as shares of the mean distance between rows
_PROBES = 16  # rows that the radius is estimated from
_PAIRS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 4096
_FEW_ROWS = 64

Array = Any  # a tensor, or on the CPU its numpy view

# By table, then by the fields compared: the hash of each slot's row, or -1. Kept outside the
# blocks, which thus stay plain settings that buffers can share and pickle.
_hashes: weakref.WeakKeyDictionary[TableView, dict[Any, Tensor]] = weakref.WeakKeyDictionary()
_hash_of_all = HashPriority(lambda values: [*values.values()])


def _one_or_several(field: Any) -> Any:
    return field if isinstance(field, str) else HashPriority(field).required_fields


@attrs.frozen
class CoveragePriority:
    """Higher for a row with few rows like it: 1 / ((1 + twins) * (1 + neighbours)).

    Both are counted as in a full buffer. Twins are exactly equal, and all of them are found, by a
    pass over one hash for each row. Neighbours are estimated from a sample. They lie within the
    usual distance from a row to the nearest different one, but that radius is kept between a tenth
    and three tenths of the mean distance. Rows of one call count for each other.

    Args:
        field: What is compared: a name, or several. Nested fields are flattened and joined.
        embedding: Maps the field's values `[n, ...]`, or a dict of several, to vectors `[n, d]`.
        distance: Maps vectors `[n, d]` and `[m, d]` to distances `[n, m]`; Euclidean by default.
        max_compared: How many held rows, evenly spaced, each row is compared with at most.
    """

    field: str | Sequence[str] = attrs.field(default="obs", converter=_one_or_several)
    embedding: Callable[[Any], Tensor] | None = None
    distance: Callable[[Tensor, Tensor], Tensor] | None = None
    max_compared: int = setting(whole_number, default=512)

    @property
    def required_fields(self) -> tuple[str, ...]:
        """What it reads, so that rows without it are refused at once."""
        return (self.field,) if isinstance(self.field, str) else tuple(self.field)

    def on_change(self, slots: Tensor, table: TableView) -> None:
        """Keeps the hashes current."""
        xp = _namespace(slots)
        held, arrivals = _array(self._held_hashes(table)), _array(table.arrivals)
        parts = slots.split(_ROWS_AT_ONCE) if len(slots) > _ROWS_AT_ONCE else [slots]
        for part in parts if table.fields else ():
            hashes, at = _hash(table.rows(part, *self.required_fields), table), _array(part)
            if hashes is not None:
                held[at] = xp.where(arrivals[at] < 0, -1, hashes)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        values = {name: rows[name] for name in self.required_fields}
        vectors, hashes = self._vectors(values), _hash(values, table)
        xp, arrivals = _namespace(vectors), _array(table.arrivals)
        count = min(self.max_compared, table.capacity)
        order = np.arange(count) if xp is np else torch.arange(count, device=table.device)
        stride = (_array(table.size.double()) / count).clip(min=1)
        slots = _whole((order + _array(rows.random())[:1]) * stride).clip(max=table.capacity - 1)
        others = self._vectors(table.rows(_tensor(slots), *self.required_fields))
        counts = (arrivals[slots] >= 0) * stride  # how many rows each stands for
        held = _array(self._held_hashes(table))
        if hashes is None:  # Objects have no hash, so a row is the twin only of itself.
            hashes, held = _array(rows.arrivals.double()), _array(table.arrivals.double())
        twins, their_hashes = _occurrences(hashes, held) - 1, held[slots]
        if not rows.refreshing:
            step = -(-rows.count // self.max_compared)
            real = hashes >= 0 if rows.mask is None else _array(rows.mask)
            twins += _occurrences(hashes, xp.where(real, hashes, -1))
            others = torch.cat([others, vectors[::step]])
            their_hashes = xp.concatenate([their_hashes, hashes[::step]])
            counts = xp.concatenate([counts, real[::step] * step])
        near = self._neighbours(vectors, hashes, others, their_hashes, counts)
        scale = table.capacity / (counts.sum() - 1).clip(min=1)
        scores = 1 / ((1 + scale * twins.clip(min=0)) * (1 + scale * near))
        if xp is np and np.isnan(scores).any():
            raise ValueError(f"coverage needs finite distances, which {self.field!r} does not give")
        return _tensor(scores)

    def _neighbours(
        self, vectors: Tensor, hashes: Array, others: Tensor, their_hashes: Array, counts: Array
    ) -> Array:
        """`[n]`: how many rows lie near each vector, twins aside."""
        xp, counted = _namespace(vectors), counts > 0
        # One radius for all rows: a row's own would be larger in a rare region.
        ends = counts.cumsum(0)
        parts = np.arange(_PROBES) if xp is np else torch.arange(_PROBES, device=vectors.device)
        probes = xp.searchsorted(ends, (parts + 0.5) / _PROBES * ends[-1])
        probed = _tensor(_array(others)[probes])
        chunk, near, radius = max(1, _PAIRS_AT_ONCE // len(others)), [], None
        for start in range(0, len(vectors), chunk):
            own, part = hashes[start : start + chunk], vectors[start : start + chunk]
            distances = _array(self._distances(torch.cat([probed, part]), others))
            if not (xp is np and counted.all()):  # Empty slots may hold anything, NaN included.
                distances = xp.where(counted, distances, 0)
            if radius is None:
                mean = (distances[:_PROBES] @ counts).sum() / (_PROBES * ends[-1].clip(min=1))
                differs = counted & (their_hashes[probes, None] != their_hashes)
                nearest = xp.amin(xp.where(differs, distances[:_PROBES], np.inf), 1)
                radius = nearest[nearest.argsort()[_PROBES // 2 :][:1]]
                radius = radius.clip(_RADIUS[0] * mean, _RADIUS[1] * mean).clip(min=1e-30)
            # A soft edge: a row counts fully well inside the radius, and by half on it.
            edge = (distances[_PROBES:] / radius).clip(max=1e9)
            for _ in range(4):
                edge *= edge
            near.append(((own[:, None] != their_hashes) / (1 + edge)) @ counts)
        return xp.concatenate(near)

    def _held_hashes(self, table: TableView) -> Tensor:
        known = _hashes.setdefault(table, {})
        if self.field not in known:
            shape, device = (table.capacity,), table.device
            with torch.inference_mode(False):  # or it could not be written outside that mode
                known[self.field] = torch.full(shape, -1, dtype=torch.float64, device=device)
        return known[self.field]

    def _vectors(self, values: Mapping[str, Any]) -> Tensor:
        given = values[self.field] if isinstance(self.field, str) else values
        if self.embedding is not None:
            with torch.no_grad():
                given = self.embedding(given)
        leaves = [given] if isinstance(given, Tensor) else tree_leaves(given)
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise TypeError(f"coverage compares numbers: give {self.field!r} an embedding")
        parts = [leaf.detach().reshape(leaf.shape[0], -1).float() for leaf in leaves]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _distances(self, vectors: Tensor, others: Tensor) -> Tensor:
        if self.distance is None:
            # Centred, as the fast way to distances loses small ones far from the origin.
            ours, theirs = vectors - vectors[:1], others - vectors[:1]
            squares = (ours * ours).sum(1, keepdim=True) + (theirs * theirs).sum(1)
            return squares.addmm_(ours, theirs.T, alpha=-2).clamp_(min=0).sqrt_().double()
        with torch.no_grad():
            distances = self.distance(vectors, others)
        if distances.shape != (len(vectors), len(others)):
            wanted, got = [len(vectors), len(others)], list(distances.shape)
            raise ValueError(f"distance must return shape {wanted}, got {got}")
        return distances.double()


def _hash(values: Mapping[str, Any], table: TableView) -> Array | None:
    is_flat = all(isinstance(value, Tensor) for value in values.values())
    are_numbers = is_flat or all(isinstance(leaf, Tensor) for leaf in tree_leaves(values))
    return _array(_hash_of_all(values, table)) if are_numbers else None


def _occurrences(hashes: Array, among: Array) -> Array:
    """int64 `[n]`: how often each of `hashes` `[n]` is in `among`."""
    if isinstance(hashes, np.ndarray) and len(hashes) <= _FEW_ROWS:
        return np.array([np.count_nonzero(among == each) for each in hashes.tolist()])
    hashes, among = _tensor(hashes), _tensor(among)
    ordered = hashes.sort().values
    places = torch.searchsorted(ordered, among).clamp(max=len(ordered) - 1)
    found = (ordered[places] == among).long()
    totals = torch.zeros_like(ordered, dtype=torch.int64).index_add_(0, places, found)
    return _array(totals[torch.searchsorted(ordered, hashes)])


# On the CPU the arithmetic runs in numpy, whose calls cost a third of torch's.


def _namespace(values: Tensor) -> Any:
    return np if values.is_cpu and not torch.compiler.is_dynamo_compiling() else torch


def _array(values: Tensor) -> Array:
    return values.numpy() if _namespace(values) is np else values


def _tensor(values: Array) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def _whole(values: Array) -> Array:
    return values.long() if isinstance(values, Tensor) else values.astype(np.int64)
