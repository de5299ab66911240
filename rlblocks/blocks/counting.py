"""How many steps does a merged row stand for, and what does it weigh in a batch?"""

from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

from rlblocks.checks import (
    explains_settings,
    real_number,
    setting,
    state_tensor,
    whole_number,
)
from rlblocks.state.rows import Rows
from rlblocks.view import TableView

_HIGHEST_KEY = 1 - 2**-50


def _derived(assigner: Any) -> Any:
    assigner.derived = True
    return assigner


@explains_settings
@attrs.define(eq=False, on_setattr=attrs.setters.frozen)
class MergingReservoir:
    """Merges rows that are equal in the column `"hash"`, and keeps a weighted sample of them.

    It is an eviction policy, and its methods `merged_steps`, `recent_steps` and `random_key` are
    the assigners of the columns with those names, in that order. With `CountSampler`'s weights,
    every outcome is replayed as often as it occurred, however many rows have left.
    `TableView.tally` has the formulas.

    Args:
        keep_newest: Rows that were last seen within this many arrivals do not leave.
    """

    fills_room: ClassVar[bool] = True

    keep_newest: int = setting(whole_number)
    # The highest key that has left.
    _threshold: Tensor = attrs.field(
        init=False, repr=False, on_setattr=attrs.setters.NO_OP, factory=lambda: state_tensor(0.0)
    )

    _one: Tensor = attrs.field(
        init=False, repr=False, on_setattr=attrs.setters.NO_OP, factory=lambda: state_tensor(1.0)
    )
    # By column, another `keep_newest` that it was counted with before a load.
    _counted_with: dict[str, int] = attrs.field(init=False, repr=False, factory=dict)

    def setup(self, table: TableView) -> None:
        """Builds the indexes, and moves its state to the table's device."""
        table.keyed("hash")
        table.ranked("random_key", keep_newest=self.keep_newest)
        table.weighted("merged_steps")
        self._threshold = state_tensor(self._threshold, device=table.device)
        self._one = state_tensor(self._one, device=table.device)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        ranked = table.ranked("random_key", keep_newest=self.keep_newest)
        slots, dropped = ranked.place_merged(rows, "hash", self._threshold)
        if isinstance(dropped, Tensor):
            # With an axis, as torch.compile drops a write to a 0-d float64 on the CPU.
            self._threshold[None].clamp_(min=dropped.clamp(max=_HIGHEST_KEY))
        elif dropped > 0 and dropped > self._threshold.item():
            self._threshold.fill_(min(dropped, _HIGHEST_KEY))
        return slots

    @_derived
    def merged_steps(self, rows: Rows, table: TableView) -> Tensor:
        """How many steps each row stands for: those merged into it, and its part of those lost."""
        if rows.refreshing:
            steps, window = _as_held(rows, table), self._counted_with.pop(rows.column, None)
            return steps if window is None else steps / self._chance_to_stay(rows, table, window)
        tally = table.tally("merged_steps", self.keep_newest)
        return tally.steps(rows, "hash", "random_key", self._threshold)

    @_derived
    def recent_steps(self, rows: Rows, table: TableView) -> Tensor:
        """How many steps each row counts for while it is among the newest."""
        if not rows.refreshing:
            return table.tally("merged_steps", self.keep_newest).recent_steps(rows, "hash")
        steps, window = _as_held(rows, table), self._counted_with.pop(rows.column, None)
        if window is None:
            return steps
        growth = table.arrived.clamp(1, self.keep_newest) / table.arrived.clamp(1, window)
        steps = torch.where(steps > 1, steps * growth, steps).clamp(min=1)
        return steps / self._chance_to_stay(rows, table, window)

    def _chance_to_stay(self, rows: Rows, table: TableView, window: int) -> Tensor:
        """That of rows which are among the newest now, and were not within `window`; else 1."""
        ages = table.arrived - rows.arrivals
        chance = ((1 - self._threshold) * rows["merged_steps"]).clamp(max=1)
        is_sampled = (ages > window) & (rows["random_key"] > self._threshold)
        return chance.where(is_sampled & (ages <= self.keep_newest), 1)

    @property
    def stale_columns(self) -> list[str]:
        """Those that must be refreshed, after a load with another `keep_newest`."""
        return list(self._counted_with)

    @_derived
    def random_key(self, rows: Rows, table: TableView) -> Tensor:
        """A uniform key from `1 - 1 / steps` to 1, drawn anew each time that the row is seen."""
        if rows.refreshing:
            return _as_held(rows, table)
        return torch.addcdiv(self._one, rows.random(), rows["merged_steps"], value=-1)

    def weights(
        self, slots: Tensor, table: TableView, name: str, alpha: float, share: float
    ) -> Tensor:
        """float64 `[n]`: the weights of `slots`, which a `CountSampler` of these settings drew."""
        history = "recent_steps", "random_key", self._threshold
        tally = table.tally("merged_steps", self.keep_newest)
        return tally.weights(slots, name, alpha, share, history)

    def clear(self) -> None:
        """Forgets that rows have left."""
        self._threshold.zero_()
        self._counted_with.clear()

    def state_dict(self) -> dict[str, Any]:
        """The highest key that has left, and `keep_newest`."""
        return {"threshold": self._threshold.clone(), "keep_newest": self.keep_newest}

    def add_state(self, state: dict[str, Any]) -> None:
        """Takes in the rows that a load into a smaller capacity has dropped."""
        self._threshold.clamp_(min=state["threshold"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a `state_dict`."""
        self._threshold.fill_(real_number("threshold", state["threshold"], 0, _HIGHEST_KEY))
        window = whole_number("keep_newest", state.get("keep_newest", self.keep_newest))
        self._counted_with.clear()
        if window != self.keep_newest:
            self._counted_with.update(recent_steps=window, merged_steps=window)


@explains_settings
@attrs.frozen
class CountSampler:
    """Draws `share` of a batch from the last `short_term` steps, and the rest by `count ** alpha`.

    The weights average 1, and make each row count for the steps that it stands for. So a low
    `alpha` shows rare rows more often, without making them look more common.

    Args:
        name: The column of counts.
        memory: The buffer's eviction policy, which also knows of the steps that have left and of
            the recent ones. `share` is then the recent steps' part of the loss too. Without it, a
            row's part of the loss is its part of the counts.
    """

    name: str
    alpha: float = setting(real_number, default=0.5)
    short_term: int = setting(whole_number, default=1)
    share: float = setting(real_number, 0, 1, default=0.0)
    memory: MergingReservoir | None = attrs.field(default=None, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.memory is not None and self.memory.keep_newest != self.short_term:
            raise ValueError(f"short_term must be the keep_newest of {self.memory}")

    @property
    def needs_newest(self) -> int:
        """How many of the newest rows the eviction policy must hold."""
        return self.short_term if self.share else 0

    def setup(self, table: TableView) -> None:
        """Builds the sum trees, and the index of the newest rows."""
        table.weighted(self.name, self.alpha)
        table.weighted(self.name if self.memory is None else "merged_steps")
        table.split_by_age(self.short_term)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, Tensor]:
        by_count = table.weighted(self.name, self.alpha).draw(batch_size)
        slots = table.split_by_age(self.short_term)[0].mixed_into(by_count, self.share)
        if self.memory is not None:
            return slots, self.memory.weights(slots, table, self.name, self.alpha, self.share)
        tally = table.tally(self.name, self.short_term)
        return slots, tally.weights(slots, self.name, self.alpha, self.share)


def _as_held(rows: Rows, table: TableView) -> Tensor:
    return table[rows.column][table.keyed("hash").find(rows["hash"])]
