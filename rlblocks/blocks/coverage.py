"""What is a row worth, given the rows around it?"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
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
_FEW_ROWS = 8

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
        held = self._held_hashes(table)
        for part in slots.split(4096) if table.fields else ():
            hashes = self._hash(table.rows(part, *self.required_fields), table)
            if hashes is not None:
                held[part] = hashes.masked_fill(table.arrivals[part] < 0, -1)

    @torch.no_grad()
    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        vectors, hashes = self._vectors(rows), self._hash(rows, table)
        order = torch.arange(min(self.max_compared, table.capacity), device=table.device)
        stride = (table.size.double() / len(order)).clamp(min=1)
        slots = ((order + rows.random()[0]) * stride).long().clamp(max=table.capacity - 1)
        others = self._vectors(table.rows(slots, *self.required_fields))
        counts = (table.arrivals[slots] >= 0) * stride  # how many rows each stands for
        held = self._held_hashes(table)
        if hashes is None:  # Objects have no hash, so a row is the twin only of itself.
            hashes, held = rows.arrivals.double(), table.arrivals.double()
        twins, their_hashes = _occurrences(hashes, held) - 1, held[slots]
        if not rows.refreshing:
            step = -(-rows.count // self.max_compared)
            real = torch.ones_like(hashes, dtype=torch.bool) if rows.mask is None else rows.mask
            twins += _occurrences(hashes, hashes.masked_fill(~real, -1))
            others = torch.cat([others, vectors[::step]])
            their_hashes = torch.cat([their_hashes, hashes[::step]])
            counts = torch.cat([counts, real[::step] * step])
        near = self._neighbours(vectors, hashes, others, their_hashes, counts)
        scale = table.capacity / (counts.sum() - 1).clamp(min=1)
        scores = 1 / ((1 + scale * twins.clamp(min=0)) * (1 + scale * near))
        if scores.is_cpu and not torch.compiler.is_dynamo_compiling() and scores.isnan().any():
            raise ValueError(f"coverage needs finite distances, which {self.field!r} does not give")
        return scores

    def _neighbours(
        self, vectors: Tensor, hashes: Tensor, others: Tensor, their_hashes: Tensor, counts: Tensor
    ) -> Tensor:
        """`[n]`: how many rows lie near each vector, twins aside."""
        counted = counts > 0  # the other slots may hold anything, NaN included
        # One radius for all rows: a row's own would be larger in a rare region.
        ends = counts.cumsum(0)
        parts = (torch.arange(_PROBES, device=ends.device) + 0.5) / _PROBES
        probes = torch.searchsorted(ends, parts * ends[-1])
        chunk, near, radius = max(1, _PAIRS_AT_ONCE // len(others)), [], None
        for part, own in zip(vectors.split(chunk), hashes.split(chunk), strict=True):
            distances = self._distances(torch.cat([others[probes], part]), others)
            distances = torch.where(counted, distances, 0)
            if radius is None:
                mean = (distances[:_PROBES] * counts).sum() / (_PROBES * ends[-1].clamp(min=1))
                differs = counted & (their_hashes[probes, None] != their_hashes)
                nearest = torch.where(differs, distances[:_PROBES], torch.inf).amin(1)
                radius = nearest.sort().values[_PROBES // 2]
                radius = radius.clamp(_RADIUS[0] * mean, _RADIUS[1] * mean).clamp(min=1e-30)
            # A soft edge: a row counts fully well inside the radius, and by half on it.
            edge = (distances[_PROBES:] / radius).square_().square_().square_().square_().add_(1)
            near.append((counts * (own[:, None] != their_hashes) / edge).sum(1))
        return torch.cat(near)

    def _hash(self, rows: Mapping[str, Any], table: TableView) -> Tensor | None:
        values = {name: rows[name] for name in self.required_fields}
        are_numbers = all(isinstance(leaf, Tensor) for leaf in tree_leaves(values))
        return _hash_of_all(values, table) if are_numbers else None

    def _held_hashes(self, table: TableView) -> Tensor:
        known = _hashes.setdefault(table, {})
        if self.field not in known:
            shape, device = (table.capacity,), table.device
            known[self.field] = torch.full(shape, -1, dtype=torch.float64, device=device)
        return known[self.field]

    def _vectors(self, rows: Mapping[str, Any]) -> Tensor:
        is_one = isinstance(self.field, str)
        values: Any = {name: rows[name] for name in self.required_fields}
        values = values[self.field] if is_one else values
        leaves = tree_leaves(values if self.embedding is None else self.embedding(values))
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise TypeError(f"coverage compares numbers: give {self.field!r} an embedding")
        parts = [leaf.reshape(len(leaf), -1).float() for leaf in leaves]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _distances(self, vectors: Tensor, others: Tensor) -> Tensor:
        if self.distance is None:
            # Centred, as the fast way to distances loses small ones far from the origin.
            ours, theirs = vectors - vectors[:1], others - vectors[:1]
            squares = ours.norm(dim=1, keepdim=True).square() + theirs.norm(dim=1).square()
            return squares.addmm_(ours, theirs.T, alpha=-2).clamp_(min=0).sqrt_().double()
        distances = self.distance(vectors, others)
        if distances.shape != (len(vectors), len(others)):
            wanted, got = [len(vectors), len(others)], list(distances.shape)
            raise ValueError(f"distance must return shape {wanted}, got {got}")
        return distances.double()


def _occurrences(hashes: Tensor, among: Tensor) -> Tensor:
    """int64 `[n]`: how often each of `hashes` `[n]` is in `among`."""
    if len(hashes) <= _FEW_ROWS:
        return (hashes[:, None] == among).count_nonzero(1)
    ordered = hashes.sort().values
    places = torch.searchsorted(ordered, among).clamp(max=len(ordered) - 1)
    found = (ordered[places] == among).long()
    totals = torch.zeros_like(ordered, dtype=torch.int64).index_add_(0, places, found)
    return totals[torch.searchsorted(ordered, hashes)]
