"""Which rows are replayed?"""

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rlblocks.checks import (
    explains_settings,
    flag,
    on_host,
    one_of,
    real_number,
    setting,
    state_tensor,
    whole_number,
)
from rlblocks.view import TableView

_CPU = torch.device("cpu")


@explains_settings
@attrs.frozen
class UniformSampler:
    """Every row is equally likely.

    Args:
        replace: Whether a batch may hold a row twice. Without, a batch of more rows than can be
            drawn raises `ValueError`, and off the CPU each batch takes a pass over the slots.
    """

    replace: bool = setting(flag, default=True, kw_only=True)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        if self.replace:
            return table.random_slots(batch_size), None
        found, _ = _first_distinct(batch_size, table.random_slots, table)
        if len(found) < batch_size:
            found, _ = _race(batch_size, found, table.drawable.double(), table)
        return found, None


def _first_distinct(
    count: int, draw: Callable[[int], Tensor], table: TableView, spare: int = 0
) -> tuple[Tensor, int]:
    """The first `count + spare` different slots of independent draws, and how many draws that took.

    It gives up where a few rows take nearly all draws, and off the CPU, where it cannot look.
    """
    drawable = table.drawable_count
    _require_rows(count, int(drawable) if on_host(drawable) else table.capacity)
    if not on_host(drawable):
        return drawable.new_zeros(0), 0
    count, drawn = count + spare, np.zeros(0, np.int64)
    while True:
        drawn = np.concatenate([drawn, draw(max(len(drawn), count + count // 8 + 4)).numpy()])
        firsts = np.sort(np.unique(drawn, return_index=True)[1])[:count]
        if len(firsts) == count:
            return torch.from_numpy(drawn[firsts]), int(firsts[-1]) + 1
        if len(drawn) > min(256 * count, table.capacity):
            return torch.from_numpy(drawn[firsts]), len(drawn)


def _race(
    count: int, found: Tensor, rates: Tensor, table: TableView, spare: int = 0
) -> tuple[Tensor, Tensor]:
    """`found`, filled up with the slots whose exponential clocks of these `rates` ring first.

    Also gives when the last one rang. A slot is -1, and that time infinite, if too few ever do.
    """
    # Logarithms, as a rate may be too small to divide by.
    times = (-(-table.random(table.capacity)).log1p()).log() - rates.log()
    times = times.masked_fill(rates == 0, math.inf)
    times = times.index_fill(0, found, math.inf) if len(found) else times
    times = torch.nn.functional.pad(times, (0, spare), value=math.inf)
    times, slots = times.topk(count + spare - len(found), largest=False)
    slots = torch.cat([found, slots.masked_fill(times == math.inf, -1)])
    if on_host(slots):
        _require_rows(count, int((slots >= 0).sum()))
    return slots, times[-1].exp()


def _require_rows(count: int, most: int) -> None:
    if count > most:
        raise ValueError(
            f"cannot sample {count} rows with replace=False, as at most {most} can be drawn: add "
            "rows, or ask for fewer"
        )


@explains_settings
@attrs.define(eq=False)
class SamplerWithoutReplacement:
    """Each row once an epoch, in a new order each time. `Buffer.epoch` iterates over one.

    An epoch covers the slots that were written when it began, and skips those that cannot be drawn.
    A batch that reaches past its end is completed from the next.
    """

    # The epoch's number, the rows yielded in it, and its size.
    _progress: Tensor = attrs.field(
        init=False, repr=False, factory=lambda: state_tensor([0, 0, 0], torch.int64)
    )

    def setup(self, table: TableView) -> None:
        """Moves its state to the table's device."""
        self._progress = state_tensor(self._progress, torch.int64, table.device)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        if self._progress.device != table.device:
            self.setup(table)
        return table.shuffled_slots(batch_size, self._progress), None

    def remaining(self) -> int:
        """How many slots the current epoch has left. Waits for the device."""
        _, done, size = self._progress.tolist()
        return size - done

    def upcoming(self, count: int, table: TableView) -> int:
        """How many drawable rows the current epoch has left, up to `count`. Waits for the
        device."""
        return int((table.shuffled_slots(count, self._progress, peek=True) >= 0).sum())

    def give_back(self, count: Tensor) -> None:
        """Yields the last row again, if `count` is 1 and not 0: a `MixedSampler` did not use it."""
        self._progress[1].sub_(count)

    def clear(self) -> None:
        """Ends the current epoch."""
        self._progress[1:].zero_()

    def state_dict(self) -> dict[str, Any]:
        """How far the current epoch has come."""
        return {"progress": self._progress.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a `state_dict`."""
        self._progress.copy_(state["progress"])


def _chances(probabilities: Tensor, time: Tensor) -> Tensor:
    """Of being drawn by then; 1 for a slot of -1, so that the others keep their weights."""
    return (-(-probabilities * time).expm1()).masked_fill(probabilities == 0, 1)


def _share_beta(sampler: "PrioritizedSampler", field: Any, beta: float) -> float:
    sampler._beta.fill_(beta)
    return beta


@explains_settings
@attrs.define(eq=False)
class PrioritizedSampler:
    """Draws a row with probability P proportional to `(priority + eps) ** alpha`.

    Uniform if that is 0 for every row. `alpha` and `beta` can be set at any time and then hold for
    all rows; a new `alpha` costs one pass over them. Under a graph only `beta` can.

    Args:
        name: The priority column, which must then never be negative.
        beta: Weights are `(N * P) ** -beta`, divided by the largest.
        normalize: Where that largest is taken: in the `"batch"` or the whole `"buffer"`.
        stratified: Takes one draw from each equal part of the total. Else they are independent, as
            they always are with `replace=False`.
        replace: As for `UniformSampler`. Without, each next row is drawn from the rest, and a row's
            chance of being in the batch takes the place of P in its weight.
    """

    name: str
    alpha: float = setting(real_number, default=0.6)
    beta: float = setting(real_number, default=0.4, on_setattr=[attrs.setters.convert, _share_beta])
    eps: float = setting(real_number, default=1e-6)
    normalize: str = setting(
        one_of, "batch", "buffer", default="batch", on_setattr=attrs.setters.frozen
    )
    stratified: bool = setting(flag, default=True)
    replace: bool = setting(flag, default=True, kw_only=True)
    # A tensor, so that a new beta reaches a compiled or captured step.
    _beta: Tensor = attrs.field(init=False, repr=False)

    @_beta.default
    def _first_beta(self) -> Tensor:
        return state_tensor(self.beta, torch.float64)

    def setup(self, table: TableView) -> None:
        """Builds the sum tree."""
        self._beta = state_tensor(self.beta, torch.float64, table.device)
        self._weighted(table)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, Tensor]:
        weighted = self._weighted(table)
        if self.replace:
            return weighted.draw_with_weights(batch_size, self._beta, self.stratified)
        slots, time = self._distinct(batch_size, table)
        chances = _chances(weighted.probabilities(slots), time)
        least = chances.min()
        if self.normalize == "buffer":
            least = least.fmin(_chances(weighted.least / weighted.total, time))
        return slots, ((least / chances) ** self._beta).float()

    def _distinct(self, count: int, table: TableView) -> tuple[Tensor, Tensor]:
        """Different slots in random order, and the time at which one more would have been drawn.

        Draws are the ticks of a Poisson process. So given that time, a row is among them with the
        chance `1 - exp(-P * time)`, whose inverse is an unbiased weight (Kool et al., 2019).
        """
        weighted = self._weighted(table)
        slots, draws = _first_distinct(count, weighted.draw, table, spare=1)
        time = -(-table.random(draws)).log1p().sum()
        if len(slots) <= count:
            rates = weighted.probabilities(torch.arange(table.capacity, device=table.device))
            if self.alpha and not self.eps:
                has_mass = (table[self.name] > 0) & (rates > 0)
                rates = rates * (has_mass | ~has_mass.any())
            slots, rest = _race(count, slots, rates, table, spare=1)
            time = time + rest
        return slots[table.random(count).argsort()], time

    def draw_part(self, count: int, table: TableView) -> tuple[Tensor, Tensor, Tensor]:
        """Slots, weights that average 1 over 256 further draws, and the largest of all those.

        For a part of a batch that is too small to scale its own weights.
        """
        weighted = self._weighted(table)
        may_repeat = self.replace or count == 1
        if may_repeat:
            slots = weighted.draw(count, self.stratified)
        else:
            slots, time = self._distinct(count, table)
        drawn = weighted.probabilities(torch.cat([slots, weighted.draw(256, True)]))
        chances = drawn if may_repeat else _chances(drawn, time)
        weights = (chances.min() / chances) ** self._beta
        mean = weights.mean()
        if not may_repeat:  # the further draws came by P, and not by these chances
            mean = (weights * chances / drawn).sum() / (chances / drawn).sum()
        return slots, (weights[:count] / mean).float(), (1 / mean).float()

    def total_mass(self, table: TableView) -> tuple[Tensor, Tensor]:
        """float64 `[]` each: the sum of the drawable rows' `(priority + eps) ** alpha`, and the
        least above 0, which is infinite unless `normalize="buffer"`. For drawing across buffers.
        """
        weighted = self._weighted(table)
        return weighted.total, weighted.least

    def mass_of(self, table: TableView, ids: Tensor) -> Tensor:
        """float64, shaped like `ids`: each row's part of that sum; 0 if it has left."""
        return self._weighted(table).masses(table.locate(ids))

    def _weighted(self, table: TableView) -> Any:
        if table.device != _CPU and self._beta.is_cpu:  # it came with a call, and was not set up
            self._beta = state_tensor(self._beta, torch.float64, table.device)
        return table.weighted(self.name, self.alpha, self.eps, self.normalize)

    def state_dict(self) -> dict[str, Any]:
        """`alpha`, `beta` and `eps`, which may have been annealed."""
        return {"alpha": self.alpha, "beta": self.beta, "eps": self.eps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a `state_dict`."""
        self.alpha, self.eps, self.beta = state["alpha"], state["eps"], state["beta"]


@explains_settings
@attrs.frozen
class DualSampler:
    """Draws `share` of a batch from the newest `short_term` rows, and the rest from the others.

    Uniform within each part, with weights of 1. All comes from the newest until there are others.
    The eviction policy must hold the newest rows: `FIFO`, or `DropLowest` with `keep_newest`.
    """

    short_term: int = setting(whole_number)
    share: float = setting(real_number, 0, 1, default=0.5)

    @property
    def needs_newest(self) -> int:
        """How many of the newest rows the eviction policy must hold."""
        return self.short_term

    def setup(self, table: TableView) -> None:
        """Builds the index of newer and older rows."""
        table.split_by_age(self.short_term)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        newer, older = table.split_by_age(self.short_term)
        return newer.mixed_into(older.draw(batch_size), self.share), None


@explains_settings
@attrs.frozen
class TaskSampler:
    """Every task that is held gets an equal part of a batch, drawn uniformly, with weights of 1."""

    field: str = "task"
    max_tasks: int = setting(whole_number, default=64)

    def setup(self, table: TableView) -> None:
        """Builds the index of tasks."""
        table.groups(self.field, self.max_tasks)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        return table.groups(self.field, self.max_tasks).draw_evenly(batch_size), None
