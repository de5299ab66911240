"""How crowded a table is around some rows: by their twins, and their neighbours in a sample."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlblocks.kernels.structures import PROBES, RADIUS, HashChains, Ledger
from rlblocks.storage.indexing import take

_NUMBERS_AT_ONCE = 2**20  # of the distances, and of the vectors that they are for


def evenly_spaced(ledger: Ledger, offsets: Tensor, count: int) -> Tensor:
    """int64 `[count]`: slots spread over the written ones, shifted by the first of `offsets`.

    While fewer are written, the others follow.
    """
    places = (ledger.ramp(count) + offsets[:1]) * _stride(ledger, count)
    return places.long().clamp_(max=ledger.capacity - 1)


def _stride(ledger: Ledger, count: int) -> Tensor:
    return (ledger.size.double() / count).clamp_(min=1)


def join_vectors(parts: list[Tensor]) -> Tensor:
    """Contiguous float32 `[n, d]`, of all the numbers in each row of tensors `[n, ...]`."""
    return torch.cat([part[..., None].flatten(1).float() for part in parts], 1)


def rarity(
    ledger: Ledger,
    chains: HashChains,
    vectors: Tensor,
    hashes: Tensor,
    twins: Tensor,
    mask: Tensor | None,
    step: int,
    slots: Tensor,
    others: Tensor,
    distance: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    """float64 `[n]`: `1 / ((1 + twins) * (1 + neighbours))`, both scaled to a full table.

    The rows' float32 `vectors` `[n, d]` are compared with `others`, those of a sample of `slots`,
    and with every `step`-th of their own unless that is 0. A distance that is not finite gives NaN.
    Sums are float64 and the result is rounded to float32, so that rows with equal distances tie in
    any order of summing.
    """
    # How many rows each of the sample stands for.
    counts = (take(ledger.arrivals, slots) >= 0) * _stride(ledger, len(slots))
    their_hashes = take(chains.keys, slots)
    if step:
        real = torch.ones_like(hashes) if mask is None else mask
        others = torch.cat([others, vectors[::step]])
        their_hashes = torch.cat([their_hashes, hashes[::step]])
        counts = torch.cat([counts, real[::step] * step])
    near = _neighbours(vectors, hashes, others, their_hashes, counts, distance or _euclidean)
    scale = ledger.capacity / (counts.sum() - 1).clamp_(min=1)
    return ((1 + scale * twins) * (1 + scale * near)).reciprocal_().float().double()


def _neighbours(
    vectors: Tensor,
    hashes: Tensor,
    others: Tensor,
    their_hashes: Tensor,
    counts: Tensor,
    distance: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """`[n]`: how many rows lie near each vector, twins aside."""
    empty, ends = counts == 0, counts.cumsum(0)
    # One radius for all rows: a row's own would be larger in a rare region.
    parts = torch.arange(0.5, PROBES, dtype=torch.float64, device=ends.device) / PROBES
    probes = torch.searchsorted(ends, parts * ends[-1])
    probed, chunk = take(others, probes), max(1, _NUMBERS_AT_ONCE // max(others.shape))
    near, radius = [], None
    for part, own in zip(vectors.split(chunk), hashes.split(chunk), strict=True):
        # Empty slots may hold anything, NaN included.
        distances = distance(torch.cat([probed, part]), others).double().masked_fill(empty, 0)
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


def _euclidean(vectors: Tensor, others: Tensor) -> Tensor:
    # Centred, as the fast way to distances loses small ones far from the origin.
    ours, theirs = vectors - vectors[:1], others - vectors[:1]
    products = ours @ theirs.T
    squares = ours.square_().sum(1, keepdim=True) + theirs.square_().sum(1)
    squares = squares.sub_(products, alpha=2).clamp_(min=0)
    return squares.double().sqrt_().float()  # as float32 roots are not rounded alike everywhere
