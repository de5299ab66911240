"""Averages over seeds, with intervals."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 10_000


class Estimate(NamedTuple):
    """An average and its 95% interval. From a single seed, the interval is NaN."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if np.isnan(self.value):
            return "-"
        value, low, high = (f"{round(number, 3) + 0.0:.3f}" for number in self)
        return value if np.isnan(self.low) else f"{value} [{low}, {high}]"


def bootstrap(values: ArrayLike, average: Literal["mean", "iqm"] = "mean") -> Estimate:
    """The mean or interquartile mean of `values`, with a percentile interval.

    `values` are `[seeds]`, or `[seeds, tasks]` for a stratified interval, which resamples each
    task's seeds by themselves (Agarwal et al., 2021). NaNs are left out. The same values give the
    same interval. Raises ValueError for another shape or average.
    """
    table = np.asarray(values, float)
    if table.ndim not in (1, 2):
        raise ValueError(
            f"values must have shape [seeds] or [seeds, tasks], got {list(table.shape)}"
        )
    if average not in ("mean", "iqm"):
        raise ValueError(f"average must be 'mean' or 'iqm', got {average!r}")
    strata = [np.sort(task[~np.isnan(task)]) for task in np.atleast_2d(table.T)]
    if not (size := sum(map(len, strata))):
        return Estimate(np.nan, np.nan, np.nan)
    cut = size // 4 if average == "iqm" else 0
    value = float(np.sort(np.concatenate(strata))[cut : size - cut].mean())
    if max(map(len, strata)) < 2:
        return Estimate(value, np.nan, np.nan)
    random = np.random.default_rng(0)
    draws = [random.choice(task, (_RESAMPLES, len(task))) for task in strata if len(task)]
    resampled = np.sort(np.concatenate(draws, axis=1))[:, cut : size - cut].mean(axis=1)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return Estimate(value, float(low), float(high))
