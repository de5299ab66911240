"""Batches drawn from several buffers in set proportions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlblocks import routing
from rlblocks.batch import Batch
from rlblocks.checks import fractions, not_among, optional, whole_number
from rlblocks.storage.inputs import as_integers


class Mix:
    """Replays several buffers as one. Rows are added to the buffers themselves.

    The shares are what the user wants to learn from, so the weights undo only the skew within each
    buffer. Each buffer scales its weights by a number of its own, which would shrink a prioritized
    buffer's part of the loss. So each buffer's weights are first divided by their mean, and then
    all by the largest in the batch.

    Args:
        buffers: Anything with `sample`, which returns a `Batch`, and `update_items`.
        shares: Each buffer's part of a batch, in any unit; equal by default. Can be set mid-run.
        loss_shares: Each buffer's part of the weighted loss, if that should differ from `shares`.
        seed: For rounding the shares. By default, taken from torch's global generator.
    """

    def __init__(
        self,
        buffers: Sequence[Any],
        shares: Iterable[float] | None = None,
        *,
        loss_shares: Iterable[float] | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(buffers, Sequence):
            raise TypeError(f"buffers must be a list of buffers, got {type(buffers).__name__}")
        if not buffers:
            raise ValueError("buffers must hold at least one buffer")
        for part, buffer in enumerate(buffers):
            if not (hasattr(buffer, "sample") and hasattr(buffer, "update_items")):
                kind = type(buffer).__name__
                raise TypeError(f"buffers[{part}] must have sample and update_items, got {kind}")
        self.buffers = tuple(buffers)
        self.shares = [1.0] * len(buffers) if shares is None else shares
        self.loss_shares = loss_shares
        self._allot = routing.Allotter(seed)

    @property
    def shares(self) -> tuple[float, ...]:
        """Scaled to a sum of 1. A buffer with a share of 0 is not sampled."""
        return self._shares

    @shares.setter
    def shares(self, shares: Iterable[float]) -> None:
        self._shares = fractions("shares", shares, len(self.buffers), "buffer")

    @property
    def loss_shares(self) -> tuple[float, ...] | None:
        """Scaled to a sum of 1, or `None` to follow `shares`. Can be set mid-run."""
        return self._loss_shares

    @loss_shares.setter
    def loss_shares(self, shares: Iterable[float] | None) -> None:
        self._loss_shares = optional(fractions)("loss_shares", shares, len(self.buffers), "buffer")

    def sample(self, batch_size: int) -> Batch:
        """Draws each buffer's share, rounded at random, and joins them in the buffers' order.

        Raises `ValueError` if a buffer has nothing to draw, or if the batches differ in their
        fields, shapes, dtypes or devices.
        """
        shares, loss_shares = self._shares, self._loss_shares or self._shares
        counts = self._allot(whole_number("batch_size", batch_size), shares)
        drawn = {
            f"buffers[{part}]": self._draw(part, count, loss_shares[part] / shares[part])
            for part, count in enumerate(counts)
            if count
        }
        batch = routing.join(drawn)
        return Batch(batch.fields, batch.ids, _divided(batch.weights, batch.weights.max()))

    def _draw(self, part: int, count: int, mean_weight: float) -> Batch:
        try:
            batch = self.buffers[part].sample(count)
        except ValueError as error:
            raise ValueError(f"buffers[{part}] of the mix: {error}") from error
        if not isinstance(batch, Batch):
            raise TypeError(f"buffers[{part}] must return a Batch, got {type(batch).__name__}")
        weights = torch.as_tensor(batch.weights, dtype=torch.float32)
        ids = as_integers("ids", batch.ids, weights.device)
        if weights.shape != (count,) or ids.shape[:1] != (count,):
            got = f"ids {list(ids.shape)} and weights {list(weights.shape)}"
            raise ValueError(f"buffers[{part}] was asked for {count} rows, but returned {got}")
        weights = _divided(weights, weights.mean()) * mean_weight
        return Batch(batch.fields, routing.outer_ids(ids, part, len(self.buffers)), weights)

    def update_items(self, ids: Any, values: Mapping[str, Any]) -> None:
        """Sends each value to the buffer that its id came from; see `Buffer.update_items`.

        A buffer without a column or field of some name does not get that name. Raises
        `ValueError` if no buffer has it.
        """
        ids = routing.as_ids(ids)
        if not isinstance(values, Mapping):
            raise TypeError(f"values must map names to values, got {type(values).__name__}")
        taken = [{n: v for n, v in values.items() if self._takes(b, n)} for b in self.buffers]
        for name in values.keys():  # noqa: SIM118 (a TensorDict iterates over its rows)
            if not any(name in given for given in taken):
                raise ValueError(not_among("field or column", name, self.columns))
        updates = []
        for part, (buffer, given) in enumerate(zip(self.buffers, taken, strict=True)):
            own = routing.inner_ids(ids, part, len(self.buffers))
            if given and (update := routing.own_update(own, given)):
                updates.append((buffer, update))
        for buffer, update in updates[1:]:  # so that a refusal comes before any write
            routing.rehearse(buffer, *update)
        for buffer, update in updates:
            buffer.update_items(*update)

    def _takes(self, buffer: Any, name: str) -> bool:
        if not hasattr(buffer, "columns") or name in buffer.columns:
            return True
        return name in buffer.table if hasattr(buffer, "table") else name not in self.columns

    @property
    def columns(self) -> list[str]:
        """The priority columns that any of the buffers lists."""
        return list(dict.fromkeys(n for b in self.buffers for n in getattr(b, "columns", ())))

    def source(self, ids: Any) -> Tensor:
        """int64, shaped like `ids`: the position in `buffers` that each came from; -1 for -1."""
        return routing.part_of(routing.as_ids(ids), len(self.buffers))

    def can_sample(self, batch_size: int) -> bool:
        """Whether each buffer that has `can_sample` can give its share."""
        size = whole_number("batch_size", batch_size)
        return all(
            buffer.can_sample(max(1, math.ceil(round(share * size, 9))))
            for buffer, share in zip(self.buffers, self._shares, strict=True)
            if share and hasattr(buffer, "can_sample")
        )

    def state_dict(self) -> dict[str, Any]:
        """The shares and the random state. The buffers are saved by their own calls."""
        shares = {"shares": self._shares, "loss_shares": self._loss_shares}
        return shares | {"seed": self._allot.seed, "draws": self._allot.draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError` and changes nothing if `state` is not of a mix of as many buffers."""
        if not isinstance(state, Mapping) or state.keys() != self.state_dict().keys():
            raise ValueError(f"the state of a Mix must have the keys {list(self.state_dict())}")
        seed, loss_shares = state["seed"], state["loss_shares"]
        loaded = Mix(self.buffers, state["shares"], loss_shares=loss_shares, seed=seed)
        loaded._allot.draws = whole_number("draws", state["draws"], 0)
        vars(self).update(vars(loaded))

    def __repr__(self) -> str:
        return f"Mix({list(self.buffers)}, shares={[round(share, 4) for share in self._shares]})"


def _divided(weights: Tensor, scale: Tensor) -> Tensor:
    """Weights of 0, which a device gives when nothing is drawable, stay 0."""
    return weights / scale.clamp(min=torch.finfo(torch.float32).tiny)
