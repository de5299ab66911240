"""One batch from several samplers, each of which is its share of the loss."""

import copy
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from rlblocks.blocks.protocols import Sampler
from rlblocks.checks import (
    fractions,
    is_capturing,
    on_host,
    refuse_under_graphs,
    require_setting,
    state_tensor,
)
from rlblocks.view import TableView

FEWEST_TO_SCALE = 32
"""A part with fewer rows cannot be scaled by its own weights: a single row's would always be 1."""

SCALING_DRAWS = 256
"""How many draws scale it instead."""

TINY = torch.finfo(torch.float32).tiny

Part = tuple[Tensor, Tensor | None, Tensor | None]
"""Slots, weights that average 1, and the largest weight to expect; `None` for weights of 1."""


def draw_part(sampler: Any, count: int, table: TableView) -> Part:
    """`count` draws of `sampler`, without the scale that it chose for its weights."""
    if count < FEWEST_TO_SCALE and hasattr(sampler, "draw_part"):
        return sampler.draw_part(count, table)
    slots, weights = _checked_draw(sampler, count, table)
    if weights is None:
        return slots, None, None
    kept: Any = slice(None)
    if count < FEWEST_TO_SCALE:
        stride = SCALING_DRAWS // count
        slots, weights = _checked_draw(sampler, count * stride, table)
        kept = torch.arange(count, device=table.device) * stride + (table.random(1) * stride).long()
    weights = weights / weights.mean().clamp(min=TINY)
    return slots[kept], weights[kept], weights.max()


def _checked_draw(sampler: Any, count: int, table: TableView) -> tuple[Tensor, Any]:
    slots, weights = sampler(count, table)
    slots = torch.as_tensor(slots, device=table.device)
    if weights is not None:
        weights = torch.as_tensor(weights, device=table.device).detach().float()
    for name, given in ("slots", slots), ("weights", weights):
        if given is not None and given.shape != (count,):
            raise ValueError(f"{sampler} was asked for {count} {name}, and gave {[*given.shape]}")
    return slots, weights


def innermost(sampler: Any) -> Iterator[Any]:
    """The samplers that `sampler` is made of, or itself."""
    if not hasattr(sampler, "inner_blocks"):
        yield sampler
    for inner in getattr(sampler, "inner_blocks", ()):
        yield from innermost(inner)


class MixedSampler:
    """Draws a share of each batch with each of `samplers`, in their order.

    A share that is no whole number of rows is rounded at random, and so exact on average. It is
    also that sampler's share of the loss: its weights are divided by their mean, and then all by
    the largest.

    Args:
        shares: Each sampler's part of a batch, in any unit; equal by default. Can be set mid-run.
    """

    samplers: tuple[Any, ...]

    def __init__(self, samplers: Sequence[Sampler], shares: Iterable[float] | None = None) -> None:
        given: tuple[Any, ...] = tuple(samplers) if isinstance(samplers, Sequence) else ()
        if not given or any(isinstance(s, type) or not callable(s) for s in given):
            raise TypeError(
                f"samplers must list samplers such as UniformSampler(), got {samplers!r}"
            )
        self.__setstate__({"samplers": given, "_shares": [1.0] * len(given)})
        self.shares = self._shares if shares is None else shares
        if len(readers := self._slice_readers()) > 1:
            raise ValueError(f"the samplers must draw the same slices, got {list(readers)}")

    @property
    def shares(self) -> tuple[float, ...]:
        """Scaled to a sum of 1."""
        return self._shares

    @shares.setter
    def shares(self, shares: Iterable[float]) -> None:
        given = fractions("shares", shares, len(self.samplers), "sampler")
        # A graph takes a fixed number of rows from a sampler that keeps its place.
        changed = not all(map(math.isclose, given, self._shares))
        if changed and any(map(_keeps_its_place, innermost(self))):
            refuse_under_graphs(self, "set the shares of a sampler that keeps its place")
        self._shares: tuple[float, ...] = given
        self._write_edges()

    def _write_edges(self) -> None:
        if self._edges is not None:
            for at, edge in enumerate(itertools.accumulate(self._shares)):
                self._edges[at].fill_(edge)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = f"set it on the sampler that has it, as in sampler.samplers[i].{name}"
        require_setting(self, MixedSampler, name, inner)
        super().__setattr__(name, value)

    @property
    def inner_blocks(self) -> tuple[Any, ...]:
        """Its samplers, so that one with state is refused if another buffer has it."""
        return self.samplers

    @property
    def needs_newest(self) -> int:
        """How many of the newest rows the eviction policy must hold."""
        return max(getattr(s, "needs_newest", 0) for s in self.samplers)

    @property
    def slice_reader(self) -> Any:
        """The reader that its samplers bring, if any."""
        return next(iter(self._slice_readers()), None)

    def _slice_readers(self) -> set[Any]:
        return {s.slice_reader for s in self._having("slice_reader")} - {None}

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, Tensor | None]:
        if len(self.samplers) == 1:
            return self.samplers[0](batch_size, table)
        slots, weights, largest = self.draw_part(batch_size, table)
        if weights is None or largest is None:
            return slots, None
        return slots, weights / largest.clamp(min=TINY)

    def draw_part(self, count: int, table: TableView) -> Part:
        """Slots, weights that average 1, and the largest weight to expect."""
        on_cpu = table.device.type == "cpu"
        in_a_graph = not on_cpu and (torch.compiler.is_dynamo_compiling() or is_capturing())
        if in_a_graph and not any(map(_keeps_its_place, innermost(self))):
            return self._draw_for_any_shares(count, table)
        counts = [math.ceil(round(share * count, 9)) for share in self._shares]
        if on_cpu and sum(counts) == count:
            return self._draw(counts, table)
        offset = table.random(1)
        if not on_host(offset):
            return self._draw_on_device(count, counts, offset, table)
        edges = (round(edge * count, 9) for edge in itertools.accumulate(self._shares))
        ends = [min(math.floor(edge + offset.item()), count) for edge in edges]
        return self._draw([end - start for start, end in itertools.pairwise([0, *ends])], table)

    def _draw(self, counts: list[int], table: TableView) -> Part:
        parts = []
        for sampler, count, share in zip(self.samplers, counts, self._shares, strict=True):
            if count:
                parts.append(draw_part(sampler, count, table))
            elif share and can_spare_draws(sampler):
                # Or the batches that lack a rare sampler would outweigh those that have it.
                slots, weights, largest = draw_part(sampler, 1, table)
                parts.append((slots[:0], None if weights is None else weights[:0], largest))
        return _joined(parts)

    def _draw_on_device(
        self, size: int, counts: list[int], offset: Tensor, table: TableView
    ) -> Part:
        """Draws the `counts`, which are rounded up, and drops the rows left over with no wait."""
        rows = picked = torch.arange(size, device=table.device)
        parts, start, ends = [], 0, self._ends(size, offset, table)
        for sampler, count, end in zip(self.samplers, counts, ends, strict=True):
            parts += [draw_part(sampler, count, table)] if count else []
            unused, start = count - (end - start), end
            picked = picked + (rows >= end) * unused
            if count and hasattr(sampler, "give_back"):
                sampler.give_back(unused)
        return _picked(_joined(parts), picked)

    def _draw_for_any_shares(self, size: int, table: TableView) -> Part:
        """A graph is replayed with other shares, so it picks from a whole batch of each sampler."""
        ends, order = self._ends(size, table.random(1), table), table.random(size).argsort()
        owners = torch.searchsorted(ends, torch.arange(size, device=table.device), right=True)
        parts = [draw_part(sampler, size, table) for sampler in self.samplers]
        return _picked(_joined(parts), owners * size + order)

    def _ends(self, size: int, offset: Tensor, table: TableView) -> Tensor:
        """Where each sampler's rows end, by the shares that are on the device."""
        if self._edges is None or self._edges.device != table.device:
            self._move_edges(table.device)
        return (self._edges * size).round(decimals=9).add(offset).floor().clamp(max=size).long()

    def _move_edges(self, device: torch.device) -> None:
        self._edges: Any = state_tensor([*itertools.accumulate(self._shares)], device=device)

    def _having(self, name: str) -> list[Any]:
        return [sampler for sampler in self.samplers if hasattr(sampler, name)]

    def setup(self, table: TableView) -> None:
        """Sets up each sampler."""
        self._move_edges(table.device)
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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_edges": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._edges = None
        vars(self).update(state)
        if self._having("on_change"):
            vars(self)["on_change"] = functools.partial(_tell, self.samplers)

    def __copy__(self) -> Self:
        """With copies of the samplers, so that it can serve another buffer."""
        twin, copies = object.__new__(type(self)), {id(s): copy.copy(s) for s in self.samplers}
        samplers = tuple(copies[id(s)] for s in self.samplers)
        twin.__setstate__(self.__getstate__() | {"samplers": samplers})
        return twin

    def __repr__(self) -> str:
        shares = [round(share, 4) for share in self._shares]
        return f"MixedSampler({list(self.samplers)}, shares={shares})"


def can_spare_draws(sampler: Any) -> bool:
    """Whether a call that goes unused is not missed later. Masses are settings, and no state."""
    return all(hasattr(s, "total_mass") or not hasattr(s, "state_dict") for s in innermost(sampler))


def _keeps_its_place(sampler: Any) -> bool:
    """Whether draws that go unused would be missed, later or within the batch."""
    return not (can_spare_draws(sampler) and getattr(sampler, "replace", True))


def _joined(parts: list[Part]) -> Part:
    slots = torch.cat([slots for slots, _, _ in parts])
    peaks = [largest for _, _, largest in parts if largest is not None]
    if not peaks:
        return slots, None, None
    weights = [peaks[0].new_ones(len(own)) if w is None else w for own, w, _ in parts]
    return slots, torch.cat(weights), functools.reduce(torch.maximum, peaks).clamp(min=1)


def _picked(part: Part, rows: Tensor) -> Part:
    slots, weights, largest = part
    return slots[rows], None if weights is None else weights[rows], largest


def _tell(samplers: tuple[Any, ...], slots: Tensor, table: TableView) -> None:
    for sampler in samplers:
        if hasattr(sampler, "on_change"):
            sampler.on_change(slots, table)
