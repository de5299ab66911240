"""Times contenders in alternating turns, so that a busy moment hits them all alike."""

import gc
import random
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import Step

Clock = Callable[[], float]


class Spread(NamedTuple):
    """The median and the quartiles on either side of it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(*np.quantile(values, [0.5, 0.25, 0.75]).tolist())

    def __str__(self) -> str:
        return f"{figure(self.median)} ±{(self.high - self.low) / 2 / self.median:.0%}"


def figure(value: float) -> str:
    """Three digits or so, never an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def race(
    steps: Mapping[str, Step], rounds: int, turn: float, clock: Clock = perf_counter
) -> dict[str, Spread]:
    """Microseconds a step, over `rounds` turns of `turn` seconds, in a new order every round."""
    counts = {name: _steps_a_turn(step, turn, clock) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    order = random.Random(0)
    gc.freeze()  # the collector stays on, but nobody pays for scanning another library's objects
    try:
        for _ in range(rounds):
            for name in order.sample(list(steps), len(steps)):
                step, count = steps[name], counts[name]
                _seconds(step, 1 + count // 4, clock)  # win the caches back, untimed
                times[name].append(1e6 * _seconds(step, count, clock) / count)
    finally:
        gc.unfreeze()
    return {name: Spread.of(values) for name, values in times.items()}


def _steps_a_turn(step: Step, turn: float, clock: Clock) -> int:
    _seconds(step, 3, clock)  # compiles what is compiled on first use
    count = 1
    while (seconds := _seconds(step, count, clock)) < turn / 2:
        count *= 2
    return max(1, round(count * turn / seconds))


def _seconds(step: Step, count: int, clock: Clock) -> float:
    start = clock()
    for _ in range(count):
        step()
    return clock() - start
