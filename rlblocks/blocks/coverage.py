"""What is a row worth, given the rows around it?"""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

from rlblocks.blocks.merging import HashPriority
from rlblocks.checks import setting, whole_number
from rlblocks.table.rows import Rows
from rlblocks.view import TableView


def _one_or_several(field: Any) -> Any:
    return field if isinstance(field, str) else HashPriority(field).required_fields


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
