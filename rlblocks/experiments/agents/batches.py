"""Reads a batch of any buffer: a dict, or an object with attributes, of tensors or arrays."""

import math
from typing import Any

import torch
from torch import Tensor

from rlblocks.learning.checks import one_a_row, tensor_like


def find_field(batch: Any, name: str) -> Any:
    """A field of a dict or an attribute of any other batch; None if it is absent."""
    if isinstance(batch, dict):
        return batch.get(name)
    fields = getattr(batch, "fields", None)
    if isinstance(fields, dict) and name not in ("ids", "weights"):
        return fields.get(name)  # A `Batch` would search for the nearest name first.
    return getattr(batch, name, None)


class Transitions:
    """A batch's fields as float32 tensors on `device`, for observations of `shape`."""

    def __init__(self, batch: Any, shape: tuple[int, ...], device: torch.device) -> None:
        self._batch, self._like = batch, torch.empty(0, device=device, dtype=torch.float32)
        self.obs = self["obs"]
        if self.obs.numel() != len(self.obs) * math.prod(shape):
            raise ValueError(
                f"this agent learns from single steps of {math.prod(shape)} numbers, not from "
                f"slices or frame stacks: obs has shape {list(self.obs.shape)}"
            )

    def __len__(self) -> int:
        return len(self.obs)

    def __contains__(self, name: str) -> bool:
        return find_field(self._batch, name) is not None

    def __getitem__(self, name: str) -> Tensor:
        value = self.stored(name)
        if isinstance(value, Tensor) and value.dtype == torch.bool:
            value = value.view(torch.uint8)  # which torch casts four times as fast
        return tensor_like(value, self._like)

    def stored(self, name: str) -> Any:
        """A field as the buffer gave it."""
        if (value := find_field(self._batch, name)) is None:
            raise ValueError(f"the batch has no field {name!r}")
        return value

    def matrix(self, name: str) -> Tensor:
        """A field as `[rows, numbers]`."""
        return self[name].reshape(len(self), -1)

    def vector(self, name: str) -> Tensor:
        """A field as `[rows]`."""
        return one_a_row(name, self[name], self.obs)

    def weights(self) -> Tensor:
        """The importance weights `[rows]`; ones if the batch has none."""
        return self.vector("weights") if "weights" in self else self.obs.new_ones(len(self))

    def discount(self, gamma: float) -> Tensor:
        """`[rows]`: the buffer's own discount, or else `gamma` until termination."""
        if "discount" in self:
            return self.vector("discount")
        return gamma * (1 - self.vector("terminated"))
