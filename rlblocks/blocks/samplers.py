"""Which rows are replayed?"""

from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

from rlblocks.checks import flag, one_of, real_number, setting, whole_number
from rlblocks.view import TableView


def _state(values: Any, dtype: torch.dtype, device: Any = "cpu") -> Tensor:
    """A copy that can be written in any autograd mode."""
    with torch.inference_mode(False):
        return torch.as_tensor(values, dtype=dtype, device=device).clone()


@attrs.frozen
class UniformSampler:
    """Every row is equally likely, with replacement."""

    skips_undrawable: ClassVar[bool] = True

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        return table.random_slots(batch_size), None


@attrs.define(eq=False)
class SamplerWithoutReplacement:
    """Each row once an epoch, in a new order each time. `Buffer.epoch` iterates over one.

    An epoch covers the slots that were written when it began, and skips those that cannot be drawn.
    A batch that reaches past its end is completed from the next.
    """

    # The epoch's number, the rows yielded in it, and its size.
    _progress: Tensor = attrs.field(
        init=False, repr=False, factory=lambda: _state([0, 0, 0], torch.int64)
    )

    def setup(self, table: TableView) -> None:
        """Moves its state to the table's device."""
        self._progress = _state(self._progress, torch.int64, table.device)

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

    def clear(self) -> None:
        """Ends the current epoch."""
        self._progress[1:].zero_()

    def state_dict(self) -> dict[str, Any]:
        """How far the current epoch has come."""
        return {"progress": self._progress.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a `state_dict`."""
        self._progress.copy_(state["progress"])


def _share_beta(sampler: "PrioritizedSampler", field: Any, beta: float) -> float:
    sampler._beta.fill_(beta)
    return beta


@attrs.define(eq=False)
class PrioritizedSampler:
    """Draws a row with probability P proportional to `(priority + eps) ** alpha`.

    Uniform if that is 0 for every row. `alpha` and `beta` can be set at any time and then hold for
    all rows; a new `alpha` costs one pass over them.

    Args:
        name: The priority column, which must then never be negative.
        beta: Weights are `(N * P) ** -beta`, divided by the largest.
        normalize: Where that largest is taken: in the `"batch"` or the whole `"buffer"`.
        stratified: Takes one draw from each equal part of the total, in the order of the slots.
            Otherwise draws are independent.
    """

    skips_undrawable: ClassVar[bool] = True

    name: str
    alpha: float = setting(real_number, default=0.6)
    beta: float = setting(real_number, default=0.4, on_setattr=[attrs.setters.convert, _share_beta])
    eps: float = setting(real_number, default=1e-6)
    normalize: str = setting(
        one_of, "batch", "buffer", default="batch", on_setattr=attrs.setters.frozen
    )
    stratified: bool = setting(flag, default=True)
    # A tensor, so that a new beta reaches a compiled or captured step.
    _beta: Tensor = attrs.field(init=False, repr=False)

    @_beta.default
    def _first_beta(self) -> Tensor:
        return _state(self.beta, torch.float64)

    def setup(self, table: TableView) -> None:
        """Builds the sum tree."""
        self._beta = _state(self.beta, torch.float64, table.device)
        self._weighted(table)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, Tensor]:
        weighted = table.weighted(self.name, self.alpha, self.eps, self.normalize)
        return weighted.draw_with_weights(batch_size, self._beta, self.stratified)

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
        return table.weighted(self.name, self.alpha, self.eps, self.normalize)

    def state_dict(self) -> dict[str, Any]:
        """`alpha`, `beta` and `eps`, which may have been annealed."""
        return {"alpha": self.alpha, "beta": self.beta, "eps": self.eps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a `state_dict`."""
        self.alpha, self.beta, self.eps = state["alpha"], state["beta"], state["eps"]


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


@attrs.frozen
class TaskSampler:
    """Every task that is held gets an equal part of a batch, drawn uniformly, with weights of 1."""

    field: str = "task"
    max_tasks: int = setting(whole_number, default=64)

    def setup(self, table: TableView) -> None:
        """Builds the index of tasks."""
        table.groups(self.field, self.max_tasks)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        tasks = table.groups(self.field, self.max_tasks)
        parts = (torch.arange(batch_size, device=table.device) + table.random(1)) / batch_size
        numbers = (parts.clamp(max=1 - 2**-50) * (tasks.counts > 0).sum()).long()
        return tasks.draw(tasks.values[numbers]), None
