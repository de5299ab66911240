"""What is a row worth?"""

import attrs
import torch
from torch import Tensor

from rlblocks.blocks.protocols import PriorityAssigner
from rlblocks.checks import explains_settings, optional, real_number, setting
from rlblocks.state.rows import Rows
from rlblocks.view import TableView


@explains_settings
@attrs.frozen
class AgePriority:
    """Newer is higher: the row's arrival number, exact up to 2**53.

    To sample by recency, give a `half_life` in rows and refresh the column: the priority is then
    1 for the newest row and halves with every `half_life` later arrivals.
    """

    half_life: float | None = setting(optional(real_number), 1e-9, default=None)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        if self.half_life is None:
            return rows.arrivals.double()
        later = (table.arrived - 1 - rows.arrivals).clamp(min=0)
        return torch.exp2(later.double() / -self.half_life)


@explains_settings
@attrs.frozen
class RandomPriority:
    """A uniform key in [0, 1), drawn anew on a refresh. Dropping the lowest makes a reservoir."""

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        return rows.random()


@explains_settings
@attrs.frozen
class RewardPriority:
    """The absolute value of `field`; for a vector, the sum of its absolute values."""

    field: str = "reward"

    @property
    def required_fields(self) -> tuple[str, ...]:
        """What it reads, so that rows without it are refused at once."""
        return (self.field,)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        magnitude = rows[self.field].abs()
        return magnitude if magnitude.ndim == 1 else magnitude.flatten(1).sum(1)


@explains_settings
@attrs.frozen
class SurprisePriority:
    """A column for the learner to write, usually with the absolute TD error.

    A new row gets the highest value that the column has seen, 1 at first, so that it is replayed
    soon; or what `initial(rows, table)` gives it.
    """

    initial: PriorityAssigner | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.is_callable())
    )

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        if self.initial is not None:
            return self.initial(rows, table)
        return table.highest(rows.column, rows.count)
