"""Priority columns."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from rlblocks.declarations import Declarations
from rlblocks.kernels.structures import Priorities
from rlblocks.state.seeds import digest
from rlblocks.storage.memory import zeros

FINITE = sys.float_info.max


class Column(Priorities):
    """One float64 priority for each slot, and the assigner that gives a row its first."""

    def __init__(
        self, name: str, assigner: Callable[..., Any], capacity: int, device: torch.device
    ) -> None:
        super().__init__(capacity, device)
        self.name = name
        self.assigner = assigner
        self.derived = Declarations.of(assigner, "assigner").derived
        self.refreshed = zeros((), torch.int64, device)  # where the next partial refresh starts
        self.least = -FINITE  # 0 once a sampler draws by it
        self.ranked = False  # whether an index finds its lowest rows
        self.salt = digest(name)
