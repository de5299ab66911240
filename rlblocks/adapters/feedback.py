"""The priorities that a learner owes its buffer. Not public."""

from __future__ import annotations

import torch
from torch import Tensor

from rlblocks import Buffer, SurprisePriority

PATIENCE = 100  # batches in a row whose priorities nobody wrote


def feedback_column(buffer: Buffer, column: str | None) -> str | None:
    """The priority column that a learner's errors go to, or None if the buffer wants none."""
    if column is not None:
        if column not in buffer.columns:
            raise ValueError(
                f"the buffer has no priority column {column!r}; it has {buffer.columns}"
            )
        return column
    if "surprise" in buffer.columns:
        return "surprise"
    assigners = getattr(buffer, "priorities", {})
    waiting = [name for name, block in assigners.items() if isinstance(block, SurprisePriority)]
    if len(waiting) > 1:
        raise ValueError(f"pass column= to say which of {waiting} takes the learner's errors")
    return next(iter(waiting), None)


def no_errors(column: str, advice: str = "") -> ValueError:
    advice = advice and f"{advice}, or "
    return ValueError(
        f"this buffer ranks rows by {column!r}, but the learner sends no errors back: {advice}"
        "use a preset that needs no feedback, such as fifo or reservoir"
    )


class Feedback:
    """Notices a learner that never writes priorities, through the adapter or past it."""

    def __init__(self) -> None:
        self._latest: tuple[Tensor, Tensor] | None = None  # its ids, and their priorities then
        self._unanswered = 0

    def drawn(self, buffer: Buffer, column: str, ids: Tensor, advice: str = "") -> None:
        """Notes a batch. Raises `ValueError` once `PATIENCE` of them have gone unanswered."""
        self._unanswered = self._unanswered + 1 if self.is_owed(buffer, column) else 0
        if self._unanswered >= PATIENCE:
            raise no_errors(column, advice)
        self._latest = ids, _priorities(buffer, column, ids)

    def is_owed(self, buffer: Buffer, column: str) -> bool:
        """Whether the latest batch's rows still have the priorities that they were drawn with."""
        if self._latest is None:
            return False
        ids, then = self._latest
        now = _priorities(buffer, column, ids)
        return bool(((now == then) | now.isnan()).all() and not then.isnan().all())

    def write(self, buffer: Buffer, column: str, ids: Tensor, errors: Tensor) -> None:
        """`errors` are `[*ids.shape, ...]`, and the size of a row's largest counts."""
        buffer.update_items(ids, {column: errors.detach().abs().reshape(*ids.shape, -1).amax(-1)})
        self._latest = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Feedback, ()


def _priorities(buffer: Buffer, column: str, ids: Tensor) -> Tensor:
    """NaN for a row that is not held."""
    try:
        slots = buffer.table.locate(ids)
    except ValueError:  # An earlier state has been loaded since.
        return torch.full_like(ids, torch.nan, dtype=torch.float64)
    return buffer.table[column][slots].masked_fill(slots < 0, torch.nan)
