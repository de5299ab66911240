"""Rows that each stand for several steps."""

from typing import Any

from torch import Tensor

from rlblocks.checks import real_number, whole_number
from rlblocks.indexes.keyed import KeyIndex
from rlblocks.indexes.recent import SplitByAge
from rlblocks.indexes.weighted import Mass
from rlblocks.state.rows import Rows
from rlblocks.state.state import State


class Tally:
    """The held rows as a sample of all steps, where a column says how many each stands for.

    The rows that were seen within the last `keep_newest` arrivals are the newest. Of the older
    ones, those have stayed whose key is above a `threshold`, which is float64 `[]`. If `p` is one
    minus that, a row of `steps` has stayed with the chance `min(1, p * steps)`, and so counts for
    `max(steps, 1 / p)`. This is priority sampling (Duffield et al., 2007).
    """

    __slots__ = ("_name", "_newest", "_state")

    def __init__(self, state: State, name: str, keep_newest: int) -> None:
        if type(keep_newest) is not int or keep_newest < 1:
            keep_newest = whole_number("keep_newest", keep_newest)
        self._state, self._name, self._newest = state, name, keep_newest

    def steps(self, rows: Rows, by: str, key: str, threshold: Tensor) -> Tensor:
        """float64 `[rows.count]`: how many newcomers are equal to each in the column `by`, plus
        what their held twin counts for. `key` is the column of keys."""
        state = self._state
        columns = state.column(self._name), state.column(key)
        return state.kernels.count_steps(
            *self._twins(rows, by), *columns, state.as_reals("threshold", threshold), self._newest
        )

    def recent_steps(self, rows: Rows, by: str) -> Tensor:
        """float64 `[rows.count]`, for an assigner: what each counts for among the newest.

        Each step is owed `keep_newest` arrivals there. A row that is seen again passes on what is
        left of that: `1 + earlier * max(0, 1 - gap / keep_newest)`.
        """
        state = self._state
        column = state.column(rows.column)
        return state.kernels.count_recent(*self._twins(rows, by), column, self._newest)

    def _twins(self, rows: Rows, by: str) -> tuple[Any, ...]:
        state, hashes = self._state, rows._priorities.get(by)
        if hashes is None or rows.refreshing:
            raise ValueError(f"a tally needs newcomers that have their {by!r}")
        return state.ledger, state.index(KeyIndex, by), hashes, rows.mask

    def weights(
        self,
        slots: Any,
        name: str,
        alpha: float,
        share: float,
        history: tuple[str, str, Tensor] | None = None,
    ) -> Tensor:
        """float64 `[n]`, with a mean of 1: what makes each of `slots` count for its steps.

        They were drawn from the newest rows with the chance `share`, and else by the column `name`
        to the power `alpha`. With a `history`, which is the column of recent steps, that of keys
        and the threshold, the recent steps are that share of the total weight too.
        """
        state, recent, keys, threshold = self._state, None, None, None
        if type(share) is not float or not 0 <= share <= 1:
            share = real_number("share", share, 0, 1)
        if history is not None:
            recent, keys = state.column(history[0]), state.column(history[1])
            threshold = state.as_reals("threshold", history[2])
        return state.kernels.weigh_by_steps(
            state.ledger,
            state.as_integers("slots", slots),
            state.index(Mass, name, alpha, 0.0, False),
            *state.index(SplitByAge, self._newest).parts,
            share,
            self._newest,
            state.index(Mass, self._name, 1.0, 0.0, False),
            recent,
            keys,
            threshold,
        )
