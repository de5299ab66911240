"""Joining the batches of several buffers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.batch import Batch
from rlblocks.checks import on_host
from rlblocks.storage.indexing import concatenate

_PLAIN_DTYPES = {torch.float32, torch.int64, torch.bool, torch.uint8}  # which autocast leaves alone
_TINY = torch.finfo(torch.float32).tiny


def join_parts(
    batches: list[Any], counts: Sequence[int], means: list[Any], factors: Sequence[float]
) -> tuple[Batch, Any] | None:
    """One batch of all parts' rows, with ids `id * parts + part`, and the mean of its weights.

    A part with a count of 0 has no batch. Each other's weights are scaled to a mean of its factor,
    and then all to a largest of 1. Where a part has a mean, it is that of more weights than these,
    whose largest is 1. Weights of 0, which a device gives when nothing is drawable, stay 0.

    Gives `None` unless each is a batch in the usual form, and raises if their fields differ.
    """
    fields, ids, weights, peaks, parts = [], [], [], [], len(counts)
    for part, (batch, count, mean) in enumerate(zip(batches, counts, means, strict=True)):
        if not count:
            continue
        if not _is_usual(batch, count, parts):
            return None
        own, factor = batch.weights, factors[part]
        if mean is None:
            weights.append(own / own.mean().clamp(min=_TINY) * factor)
            peaks.append(weights[-1].max())
        else:
            mean = mean if torch.is_tensor(mean) else own.new_full((), mean)
            peaks.append(factor / mean.to(own, non_blocking=own.is_cuda).clamp(min=_TINY))
            weights.append(own * peaks[-1])
        fields.append(batch.fields)
        ids.append(torch.where(batch.ids < 0, -1, batch.ids * parts + part))
    largest = torch.stack(peaks).max().clamp(min=_TINY)
    return Batch(join_rows(fields), torch.cat(ids), torch.cat(weights) / largest), 1 / largest


def _is_usual(batch: Any, count: int, parts: int) -> bool:
    if not isinstance(batch, Batch):
        return False
    ids, weights = batch.ids, batch.weights
    return (
        isinstance(ids, Tensor)
        and isinstance(weights, Tensor)
        and (ids.dtype, ids.shape[:1], ids.device) == (torch.int64, (count,), weights.device)
        and (weights.dtype, weights.shape) == (torch.float32, (count,))
        and not weights.requires_grad
        and not (on_host(ids) and (ids > 2**63 // parts - 1).any())
    )


def join_rows(parts: Any) -> Any:
    """Concatenates nested fields. The concatenation itself checks their shapes and devices."""
    first = parts[0]
    if type(first) is Tensor or hasattr(first, "dtype"):
        dtype = first.dtype
        for part in parts:
            if part.dtype != dtype:
                raise TypeError("the batches differ in a dtype")
        return torch.cat(parts) if dtype in _PLAIN_DTYPES else concatenate(parts)
    if len(set(map(len, parts))) > 1:
        raise ValueError("the batches differ in their fields")
    if type(first) is dict or isinstance(first, Mapping):
        return {name: join_rows([part[name] for part in parts]) for name in first.keys()}  # noqa: SIM118
    if isinstance(first, tuple):
        return tuple(map(join_rows, zip(*parts, strict=True)))
    return np.concatenate(parts)
