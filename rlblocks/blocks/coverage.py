"""What is a row worth, given the rows around it?"""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlblocks.checks import setting, whole_number
from rlblocks.table.rows import Rows
from rlblocks.view import TableView

_RADIUS = 0.1  # of the mean distance between rows
_PROBES = 16  # rows that this mean is estimated from
_PAIRS_AT_ONCE = 2**22


@attrs.frozen
class CoveragePriority:
    """Higher for a row with few neighbours: about 1 / (1 + its neighbours in a full buffer).

    A neighbour lies within about a tenth of the mean distance between rows, so there is no
    radius to set. Rows of one call count as each other's neighbours.

    Args:
        field: What is compared. Nested fields are flattened and joined.
        embedding: Maps the field's values `[n, ...]` to vectors `[n, d]`.
        distance: Maps vectors `[n, d]` and `[m, d]` to distances `[n, m]`; Euclidean by default.
        max_compared: How many held rows, evenly spaced, each row is compared with at most.
    """

    field: str = "obs"
    embedding: Callable[[Any], Tensor] | None = None
    distance: Callable[[Tensor, Tensor], Tensor] | None = None
    max_compared: int = setting(whole_number, default=512)

    @property
    def required_fields(self) -> tuple[str, ...]:
        """What it reads, so that rows without it are refused at once."""
        return (self.field,)

    @torch.no_grad()
    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        vectors = self._vectors(rows[self.field])
        order = torch.arange(min(self.max_compared, table.capacity), device=table.device)
        stride = (table.size.double() / len(order)).clamp(min=1)
        slots = ((order + rows.random()[0]) * stride).long().clamp(max=table.capacity - 1)
        others = self._vectors(table.rows(slots, self.field)[self.field])
        arrivals = table.arrivals[slots]
        counts = (arrivals >= 0) * stride  # how many rows each stands for
        if not rows.held:
            step = -(-rows.count // self.max_compared)
            real = torch.ones_like(rows.arrivals) if rows.mask is None else rows.mask
            others = torch.cat([others, vectors[::step]])
            arrivals = torch.cat([arrivals, rows.arrivals[::step]])
            counts = torch.cat([counts, real[::step] * step])
        counted = counts > 0  # the other slots may hold anything, NaN included
        # One radius for all rows: a row's own mean distance would be larger in a rare region.
        ends = counts.cumsum(0)
        parts = (torch.arange(_PROBES, device=ends.device) + 0.5) / _PROBES
        probes = others[torch.searchsorted(ends, parts * ends[-1])]
        chunk, shares = max(1, _PAIRS_AT_ONCE // len(others)), []
        for part, own in zip(vectors.split(chunk), rows.arrivals.split(chunk), strict=True):
            distances = torch.where(counted, self._distances(torch.cat([probes, part]), others), 0)
            mean = (distances[:_PROBES] * counts).sum() / (_PROBES * ends[-1].clamp(min=1))
            scaled = distances[_PROBES:] / (_RADIUS * mean).clamp(min=1e-30)
            weights = counts * (own[:, None] != arrivals)
            near = weights / scaled.square_().square_().add_(1)
            shares.append(near.sum(1) / weights.sum(1).clamp(min=1))
        scores = 1 / (1 + table.capacity * torch.cat(shares))
        if scores.is_cpu and not torch.compiler.is_dynamo_compiling() and scores.isnan().any():
            raise ValueError(f"coverage needs finite distances, which {self.field!r} does not give")
        return scores

    def _vectors(self, values: Any) -> Tensor:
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
