"""A hash of each row: the top of a sum of its bytes, each times a random number of 64 bits."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.structures import GOLDEN, MIX_1, MIX_2

_BYTES_AT_ONCE = 2**20


def hash_factors(count: int, device: torch.device | str) -> Tensor:
    """The first outputs of SplitMix64."""
    values = torch.arange(1, count + 1, device=device) * GOLDEN
    for shift, factor in (30, MIX_1), (27, MIX_2), (31, 1):
        values = (values ^ (values >> shift) & (2 ** (64 - shift) - 1)) * factor
    return values


def hashes_in_place(value: Any) -> bool:
    """Whether `hash_rows` takes a field's value as the caller gave it."""
    return False


def hash_rows(values: list[Any], count: int) -> Tensor:
    """float64 `[count]`, of contiguous tensors `[count, ...]` and any `hashes_in_place` arrays."""
    data = torch.cat([_bytes(value) for value in values], 1)
    factors = hash_factors(data.shape[1], data.device)
    parts = data.split(1 + _BYTES_AT_ONCE // (1 + data.shape[1]))
    sums = torch.cat([(part * factors).sum(1) for part in parts])
    return ((sums >> 11) & (2**53 - 1)).double()


def _bytes(value: Tensor) -> Tensor:
    flat = value[..., None].flatten(1)
    if flat.dtype == torch.bool:
        return flat.to(torch.uint8)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
