"""What is a row worth, given the rows around it?"""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

from rlblocks.blocks.merging import HashPriority
from rlblocks.checks import explains_settings, flag, refuse_under_graphs, setting, whole_number
from rlblocks.state.rows import Rows
from rlblocks.view import TableView


def _one_or_several(field: Any) -> Any:
    return field if isinstance(field, str) else HashPriority(field).required_fields


@explains_settings
@attrs.frozen
class CoveragePriority:
    """Higher for a row with few rows like it: 1 / ((1 + twins) * (1 + neighbours)).

    `TableView.rarity` says how both are counted.

    Args:
        field: What is compared: a name, or several. Nested fields are flattened and joined.
        embedding: Maps the field's values `[n, ...]`, or a dict of several, to vectors `[n, d]`.
        distance: Maps vectors `[n, d]` and `[m, d]` to distances `[n, m]`; Euclidean by default.
        max_compared: How many held rows, evenly spaced, each row is compared with at most.
    """

    field: str | tuple[str, ...] = attrs.field(default="obs", converter=_one_or_several)
    embedding: Callable[[Any], Tensor] | None = None
    distance: Callable[[Tensor, Tensor], Tensor] | None = None
    max_compared: int = setting(whole_number, default=512)

    @property
    def required_fields(self) -> tuple[str, ...]:
        """What it reads, so that rows without it are refused at once."""
        return (self.field,) if isinstance(self.field, str) else self.field

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        return table.rarity(rows, self.field, self.max_compared, self.embedding, self.distance)


@explains_settings
@attrs.define(eq=False)
class ActionCoveragePriority:
    """`CoveragePriority` of the field `obs` with `"action"`, or alone where rows have no action.

    Where states repeat, comparing them alone would drop the only try of an action.
    """

    obs: str = attrs.field(default="obs", on_setattr=attrs.setters.frozen)
    # Scores that were saved without the action cannot be compared with scores that count it.
    _counts_action: bool = attrs.field(default=True, init=False, repr=False)

    @property
    def required_fields(self) -> tuple[str, ...]:
        """What it reads, so that rows without it are refused at once."""
        return (self.obs,)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        both = self._counts_action and "action" in rows
        return table.rarity(rows, (self.obs, "action") if both else self.obs)

    def state_dict(self) -> dict[str, Any]:
        """Whether the held rows' scores count the action."""
        return {"counts_action": self._counts_action}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a `state_dict`."""
        counts_action = flag("counts_action", state["counts_action"])
        if counts_action != self._counts_action:
            refuse_under_graphs(self, "load scores of other fields")
        self._counts_action = counts_action
