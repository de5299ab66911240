"""Which rows are replayed?"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

from rlblocks.checks import flag, one_of, real_number, setting, whole_number
from rlblocks.indexes.mass import Mass
from rlblocks.indexes.recent import Terms
from rlblocks.indexes.tasks import TaskRows, Tasks, check_task_field
from rlblocks.memory import filled, zeros
from rlblocks.table.fields import Field
from rlblocks.table.nesting import Key
from rlblocks.table.store import Store
from rlblocks.table.updates import locate
from rlblocks.table.view import TableView, built_in, store_of

_CPU = torch.device("cpu")


@attrs.frozen
class UniformSampler:
    """Every row is equally likely, with replacement."""

    skips_undrawable: ClassVar[bool] = True

    @built_in
    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        return table.random_slots(batch_size), None


@attrs.define(eq=False)
class SamplerWithoutReplacement:
    """Each row once an epoch, in a new order each time. `Buffer.epoch` iterates over one.

    An epoch covers the slots that were held when it began. A batch that reaches past its end is
    completed from the next.
    """

    # The epoch's number, the rows yielded in it, and its size.
    _progress: Tensor = attrs.field(
        init=False, repr=False, factory=lambda: zeros((3,), torch.int64, _CPU)
    )

    def setup(self, table: TableView) -> None:
        self._progress = zeros((3,), torch.int64, table.device).copy_(self._progress)

    @built_in
    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        store = store_of(table)
        if self._progress.device != store.device:
            self.setup(table)
        return store.kernels.shuffled_slots(store.ledger, self._progress, batch_size), None

    def remaining(self) -> int:
        """How many rows the current epoch has left. Waits for the device."""
        _, done, size = self._progress.tolist()
        return size - done

    def clear(self) -> None:
        """Ends the current epoch."""
        self._progress[1:].zero_()

    def state_dict(self) -> dict[str, Any]:
        return {"progress": self._progress.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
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
        return filled((), self.beta, torch.float64, _CPU)

    def setup(self, table: TableView) -> None:
        self._beta = filled((), self.beta, torch.float64, table.device)
        self._mass(table)

    @built_in
    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, Tensor]:
        store, tree = store_of(table), self._mass(table).tree
        return store.kernels.draw(store.ledger, tree, batch_size, self.stratified, self._beta)

    def total_mass(self, table: TableView) -> tuple[Tensor, Tensor]:
        """float64 `[]` each: the sum of the drawable rows' `(priority + eps) ** alpha`, and the
        least above 0, which is infinite unless `normalize="buffer"`. For drawing across buffers.
        """
        tree = self._mass(table).tree
        total = tree.sums[-1].sum()
        return total, tree.minima[-1].min() if tree.minima else torch.full_like(total, math.inf)

    def mass_of(self, table: TableView, ids: Tensor) -> Tensor:
        """float64, shaped like `ids`: each row's part of that sum; 0 if it has left."""
        return self._mass(table).tree.sums[0][locate(store_of(table), ids)]

    def _mass(self, table: TableView) -> Mass:
        store = store_of(table)
        mass = store.index(Mass, self.name, self.normalize == "buffer")
        mass.reshape(store, self.alpha, self.eps)
        return mass

    def state_dict(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "beta": self.beta, "eps": self.eps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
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
        return self.short_term

    def setup(self, table: TableView) -> None:
        store_of(table).index(Terms, self.short_term)

    @built_in
    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        store = store_of(table)
        terms = store.index(Terms, self.short_term)
        # Rounded at random, so that the share is exact on average for any batch size.
        recent = store.ledger.ramp(batch_size) + table.random(1) < self.share * batch_size
        recent = (recent & (terms.short.count() > 0)) | (terms.long.count() == 0)
        short, long = terms.short.draw(store, batch_size), terms.long.draw(store, batch_size)
        return torch.where(recent, short, long), None


@attrs.frozen
class TaskSampler:
    """Every task that is held gets an equal part of a batch, drawn uniformly, with weights of 1."""

    field: str = "task"
    max_tasks: int = setting(whole_number, default=64)

    def check_fields(self, fields: Mapping[Key, Field | None]) -> None:
        check_task_field(self.field, fields)

    def setup(self, table: TableView) -> None:
        self._indexes(store_of(table))

    @built_in
    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        store = store_of(table)
        self.check_fields(store.storage.fields)
        tasks, rows = self._indexes(store)
        counts = tasks.counts[:-1]
        if not store.eager:
            store.faults.count("task", counts.sum() < store.ledger.size)
        elif counts.sum() < store.ledger.size:
            raise tasks.too_many()
        # By id, as the numbering of groups depends on history and checkpoints do not keep it.
        order = tasks.ids[:-1].masked_fill(counts == 0, 2**63 - 1).argsort(stable=True)
        parts = (store.ledger.ramp(batch_size) + table.random(1)) / batch_size
        numbers = (parts.clamp(max=1 - 2**-50) * (counts > 0).sum()).long()
        return rows.draw(store, order[numbers]), None

    def _indexes(self, store: Store) -> tuple[Tasks, TaskRows]:
        tasks = store.index(Tasks, self.field, self.max_tasks)
        return tasks, store.index(TaskRows, tasks)
