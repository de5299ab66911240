"""Seeds, and well-mixed numbers made from them."""

import hashlib
from typing import Any

import torch

from rlblocks.checks import whole_number


def digest(value: Any) -> int:
    """64 well-mixed bits of a seed or a name, the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], "little", signed=True)


def usable_seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return whole_number("seed", seed, least=-(2**63))
