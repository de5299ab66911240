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
    """The mean or interquartile mean of `values` `[seeds]`, with a percentile interval.

    NaNs are left out. The same values give the same interval. Raises ValueError for another
    shape or average.
    """
    sample = np.asarray(values, float)
    if sample.ndim != 1:
        raise ValueError(f"values must have shape [seeds], got {list(sample.shape)}")
    if average not in ("mean", "iqm"):
        raise ValueError(f"average must be 'mean' or 'iqm', got {average!r}")
    sample = np.sort(sample[~np.isnan(sample)])
    size = len(sample)
    if size < 2:
        return Estimate(float(sample[0]) if size else np.nan, np.nan, np.nan)
    cut = size // 4 if average == "iqm" else 0
    resampled = np.sort(np.random.default_rng(0).choice(sample, (_RESAMPLES, size)))
    low, high = np.quantile(resampled[:, cut : size - cut].mean(axis=1), [0.025, 0.975])
    return Estimate(float(sample[cut : size - cut].mean()), float(low), float(high))
