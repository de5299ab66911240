"""What a dataset leaves open about its episodes, as its user settles it."""

import math
from numbers import Integral
from typing import Any

import attrs
import numpy as np

from rlblocks.adapters.offline.steps import Steps


@attrs.frozen
class Ends:
    """The arguments `dones` and `time_limit` of `fill_from_dataset`, and the buffer's rule."""

    dones: str | None = attrs.field()
    time_limit: float | None = attrs.field()
    continuous: bool  # Whether a `next_obs` is the following `obs` within an episode.

    @dones.validator
    def _check_dones(self, _: Any, value: Any) -> None:
        if not (value is None or (isinstance(value, str) and value in ("terminated", "truncated"))):
            raise ValueError(f"dones must be 'terminated' or 'truncated', got {value!r:.60}")

    @time_limit.validator
    def _check_time_limit(self, _: Any, value: Any) -> None:
        whole = isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
        if not (value is None or whole or (isinstance(value, float) and value == math.inf)):
            raise ValueError(
                "time_limit must be a whole number of steps, or math.inf if there is none, "
                f"got {value!r:.60}"
            )

    def cut_at_gaps(self, steps: Steps, marks_limits: bool) -> Steps:
        cut = steps.cut_at_gaps(marks_limits)  # In any case, as damage shows when they are read.
        return cut if self.continuous else steps

    def with_time_limits(self, steps: Steps, extra_rows: int) -> Steps:
        """For data that marks none. An episode has `extra_rows` more rows than steps."""
        ended = steps.terminated | steps.truncated
        shown = steps.next_obs is not None and self.continuous
        if self.time_limit is None and not shown and not ended[:-1].all():
            raise ValueError(
                "the dataset has neither 'timeouts' nor 'next_observations' that are the following "
                "steps', so it does not show where an episode hit a time limit; pass time_limit= "
                "with the most steps of an episode, or time_limit=math.inf if there was none"
            )
        at_limit = _counts(steps) % ((self.time_limit or math.inf) + extra_rows) == 0
        return attrs.evolve(steps, truncated=steps.truncated | (at_limit & ~steps.terminated))

    def settled(self, steps: Steps, usual: str | None) -> Steps:
        """With each `unexplained` end made one of the two kinds. `usual` is its layout's kind."""
        counts, limit = _counts(steps), self.time_limit or math.inf
        if (counts > limit).any():
            raise ValueError(
                f"time_limit is {limit}, but the episode at row {(counts > limit).argmax()} has "
                "more steps"
            )
        if steps.unexplained is None:
            if self.dones is not None:
                raise ValueError("the dataset says which ends are terminal, so leave out dones=")
            return steps
        kind = self.dones or ("terminated" if self.time_limit else usual)
        if kind is None and steps.unexplained.any():
            raise ValueError(
                f"an episode ends at row {steps.unexplained.argmax()}, and no flag says whether it "
                "terminated or hit a time limit; pass dones='terminated' or dones='truncated' if "
                "all ends are of one kind, or else time_limit= with the most steps of an episode"
            )
        early = (counts < limit) | (self.dones is not None)
        terminal = steps.unexplained & early & (kind == "terminated")
        return attrs.evolve(
            steps, terminated=steps.terminated | terminal, truncated=steps.truncated & ~terminal
        )


def _counts(steps: Steps) -> np.ndarray:
    """`[n]`: 1 at an episode's first step, 2 at its second, and so on."""
    rows = np.arange(len(steps))
    began = np.roll(steps.terminated | steps.truncated, 1)
    return rows - np.maximum.accumulate(rows * began) + 1
