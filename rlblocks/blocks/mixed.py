"""One batch from several samplers."""

import copy
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from rlblocks.blocks.protocols import Sampler
from rlblocks.checks import fractions
from rlblocks.view import TableView


class MixedSampler:
    """Draws a share of each batch with each of `samplers`, in their order.

    A share that is no whole number of rows is rounded at random, and so exact on average. Every
    row keeps the weight that its own sampler gave it.

    Args:
        shares: Each sampler's part of a batch, in any unit; equal by default. Can be set mid-run.
    """

    def __init__(self, samplers: Sequence[Sampler], shares: Iterable[float] | None = None) -> None:
        self.samplers: tuple[Any, ...] = tuple(samplers) if isinstance(samplers, Sequence) else ()
        if not self.samplers or any(isinstance(s, type) or not callable(s) for s in self.samplers):
            raise TypeError(
                f"samplers must list samplers such as UniformSampler(), got {samplers!r}"
            )
        self.shares = [1.0] * len(self.samplers) if shares is None else shares
        self.skips_undrawable = all(getattr(s, "skips_undrawable", False) for s in self.samplers)
        self.needs_newest = max(getattr(s, "needs_newest", 0) for s in self.samplers)
        readers = {s.slice_reader for s in self._having("slice_reader")} - {None}
        if len(readers) > 1:
            raise ValueError(f"the samplers must draw the same slices, got {list(readers)}")
        self.slice_reader = next(iter(readers), None)
        if self._having("on_change"):
            self.on_change = functools.partial(_tell, self.samplers)

    @property
    def shares(self) -> tuple[float, ...]:
        """Scaled to a sum of 1. A sampler with a share of 0 is not asked."""
        return self._shares

    @shares.setter
    def shares(self, shares: Iterable[float]) -> None:
        self._shares = fractions("shares", shares, len(self.samplers), "sampler")

    @property
    def inner_blocks(self) -> tuple[Any, ...]:
        """Its samplers, so that one with state is refused if another buffer has it."""
        return self.samplers

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, Tensor | None]:
        wanted = [round(share * batch_size, 9) for share in self._shares]
        counts = [math.ceil(each) for each in wanted]
        drawn = [s(count, table) for s, count in zip(self.samplers, counts, strict=True) if count]
        slots = torch.cat([torch.as_tensor(part, device=table.device) for part, _ in drawn])
        weights = None
        if slots.shape != (sum(counts),):
            raise ValueError(
                f"the samplers were asked for {counts} slots, and gave {list(slots.shape)}"
            )
        if any(given is not None for _, given in drawn):
            ones = torch.ones(batch_size, dtype=torch.float32, device=slots.device)
            weights = torch.cat([ones[: len(s)] if w is None else w.float() for s, w in drawn])
        if sum(counts) > batch_size:
            kept = _without_surplus(wanted, counts, batch_size, table)
            slots, weights = slots[kept], None if weights is None else weights[kept]
        return slots, weights

    def _having(self, name: str) -> list[Any]:
        return [sampler for sampler in self.samplers if hasattr(sampler, name)]

    def setup(self, table: TableView) -> None:
        """Sets up each sampler."""
        for sampler in self._having("setup"):
            sampler.setup(table)

    def clear(self) -> None:
        """Clears each sampler."""
        for sampler in self._having("clear"):
            sampler.clear()

    def state_dict(self) -> dict[str, Any]:
        """The shares, and the state of each sampler that has one."""
        states = [sampler.state_dict() for sampler in self._having("state_dict")]
        return {"shares": list(self._shares), "samplers": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a `state_dict`."""
        self.shares = state["shares"]
        for sampler, own in zip(self._having("state_dict"), state["samplers"], strict=True):
            sampler.load_state_dict(own)

    def __copy__(self) -> Self:
        """With copies of the samplers, so that it can serve another buffer."""
        twin, copies = object.__new__(type(self)), {id(s): copy.copy(s) for s in self.samplers}
        vars(twin).update(vars(self), samplers=tuple(copies[id(s)] for s in self.samplers))
        if "on_change" in vars(self):
            twin.on_change = functools.partial(_tell, twin.samplers)
        return twin

    def __repr__(self) -> str:
        shares = [round(share, 4) for share in self._shares]
        return f"MixedSampler({list(self.samplers)}, shares={shares})"


def _tell(samplers: tuple[Any, ...], slots: Tensor, table: TableView) -> None:
    for sampler in samplers:
        if hasattr(sampler, "on_change"):
            sampler.on_change(slots, table)


def _without_surplus(wanted: list[float], counts: list[int], size: int, table: TableView) -> Tensor:
    """The positions of `size` rows: a sampler that gave too much of a row loses one that often.

    Which parts lose one is decided on the device, as a count on the host would wait for it.
    """
    surplus = list(itertools.accumulate(n - each for n, each in zip(counts, wanted, strict=True)))
    total, starts = sum(counts) - size, [0, *itertools.accumulate(counts)]
    random = table.random(total + 1)
    points = random[0] + torch.arange(total, device=table.device)
    lost = random[1:] * counts[0]
    for edge, start, count in zip(surplus, starts[1:], counts[1:], strict=False):
        if count:
            lost = torch.where(points >= edge, random[1:] * count + start, lost)
    order = torch.arange(size, device=table.device)
    return order + torch.searchsorted(lost.long() - points.long(), order, right=True)
