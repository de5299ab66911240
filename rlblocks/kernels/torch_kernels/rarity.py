"""How crowded a table is around some rows: by their twins, and their neighbours in a sample."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.structures import PROBES, RADIUS, HashChains, Ledger
from rlblocks.storage.indexing import take

_NUMBERS_AT_ONCE = 2**20
_COLUMNS_AT_ONCE = 1024

Vectors = list[Tensor]
"""Tensors `[n, ...]`, whose numbers together make one float32 vector for each row."""


def evenly_spaced(ledger: Ledger, offsets: Tensor, count: int) -> Tensor:
    """int64 `[count]`: slots spread over the written ones, shifted by the first of `offsets`.

    While fewer are written, the others follow.
    """
    places = (ledger.ramp(count) + offsets[:1]) * _stride(ledger, count)
    return places.long().clamp_(max=ledger.capacity - 1)


def _stride(ledger: Ledger, count: int) -> Tensor:
    return (ledger.size.double() / count).clamp_(min=1)


def rarity(
    ledger: Ledger,
    chains: HashChains,
    vectors: Vectors,
    hashes: Tensor,
    twins: Tensor,
    mask: Tensor | None,
    step: int,
    slots: Tensor,
    others: Vectors,
    distance: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    """float64 `[n]`: `1 / ((1 + twins) * (1 + neighbours))`, both scaled to a full table.

    The rows' `vectors` are compared with `others`, those of a sample of `slots`, and
    with every `step`-th of their own unless that is 0. A distance that is not finite gives NaN.
    Sums are float64 and the result is rounded to float32, so that rows with equal distances tie in
    any order of summing.
    """
    vectors, others = _flat(vectors), _flat(others)
    # How many rows each of the sample stands for.
    counts = (take(ledger.arrivals, slots) >= 0) * _stride(ledger, len(slots))
    their_hashes = take(chains.keys, slots)
    if step:
        real = torch.ones_like(hashes) if mask is None else mask
        others = [torch.cat([o, v[::step]]) for o, v in zip(others, vectors, strict=True)]
        their_hashes = torch.cat([their_hashes, hashes[::step]])
        counts = torch.cat([counts, real[::step] * step])
    near = _neighbours(vectors, hashes, others, their_hashes, counts, distance)
    scale = ledger.capacity / (counts.sum() - 1).clamp_(min=1)
    return ((1 + scale * twins) * (1 + scale * near)).reciprocal_().float().double()


def _flat(parts: Vectors) -> Vectors:
    """Long parts stay as they are, as float32 would take four times the memory of frames."""
    parts = [part[..., None].flatten(1) for part in parts]
    return parts if sum(part.shape[1] for part in parts) > _COLUMNS_AT_ONCE else [_joined(parts)]


def _joined(parts: Vectors) -> Tensor:
    return parts[0].float() if len(parts) == 1 else torch.cat([part.float() for part in parts], 1)


def _neighbours(
    vectors: Vectors,
    hashes: Tensor,
    others: Vectors,
    their_hashes: Tensor,
    counts: Tensor,
    distance: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    """`[n]`: how many rows lie near each vector, twins aside."""
    empty, ends = counts == 0, counts.cumsum(0)
    # One radius for all rows: a row's own would be larger in a rare region.
    parts = torch.arange(0.5, PROBES, dtype=torch.float64, device=ends.device) / PROBES
    probes = torch.searchsorted(ends, parts * ends[-1])
    probed, near, radius = [take(part, probes) for part in others], [], None
    numbers = max(len(counts), sum(part.shape[1] for part in others) // 8)
    for start in range(0, len(hashes), chunk := max(1, _NUMBERS_AT_ONCE // numbers)):
        rows, own = slice(start, start + chunk), hashes[start : start + chunk]
        ours = [torch.cat([first, part[rows]]) for first, part in zip(probed, vectors, strict=True)]
        found = distance(_joined(ours), _joined(others)) if distance else _euclidean(ours, others)
        distances = found.double().masked_fill(empty, 0)  # empty slots may hold even NaN
        if radius is None:
            mean = (distances[:PROBES] @ counts).sum() / (PROBES * ends[-1].clamp(min=1))
            same = empty | (take(their_hashes, probes)[:, None] == their_hashes)
            nearest = distances[:PROBES].masked_fill(same, torch.inf).amin(1)
            radius = nearest.sort().values[PROBES // 2].clamp(RADIUS[0] * mean, RADIUS[1] * mean)
            radius = radius.clamp_(min=1e-30)
        # A soft edge: a row counts fully well inside the radius, and by half on it.
        edge = distances[PROBES:].mul_(1 / radius).clamp_(max=1e9)
        edge = edge.square_().square_().square_().square_().add_(1).reciprocal_()
        near.append(edge.mul_(own[:, None] != their_hashes) @ counts)
    return torch.cat(near)


def _euclidean(vectors: Vectors, others: Vectors) -> Tensor:
    squares: Any = 0
    for part, other in zip(vectors, others, strict=True):
        for pair in zip(*(each.split(_COLUMNS_AT_ONCE, 1) for each in (part, other)), strict=True):
            # Centred, as the fast way to distances loses small ones far from the origin.
            ours, theirs = (each.float() - pair[0][:1].float() for each in pair)
            norms = (ours * ours).sum(1, keepdim=True) + (theirs * theirs).sum(1)
            squares = squares + norms.addmm_(ours, theirs.T, alpha=-2)
    # In float64, as float32 roots are not rounded alike everywhere.
    return squares.clamp_(min=0).double().sqrt_().float()
