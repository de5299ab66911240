"""Holds a contender's batches against rows worked out one at a time, so that all do one job."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from benchmarks.agents import GAMMA, Agent
from benchmarks.workloads import Rows, Step


def share_right(build: Callable[[Agent], Step], workload: Agent, steps: int = 20) -> float:
    """The share of right rows, at a size where a mistake at episode ends spoils a tenth of them."""
    streams = min(workload.streams, 3)
    small = replace(workload, shape=tuple(min(size, 3) for size in workload.shape), streams=streams)
    small = replace(
        small, capacity=2000 * streams, sampled=32, episode=10, length=min(small.length, 4)
    )
    step, right = build(small), []
    for _ in range(steps):
        batch = {name: np.asarray(values) for name, values in step().items()}
        rows = [{k: v[i] for k, v in batch.items()} for i in range(small.sampled)]
        right += [(_is_slice if small.length > 1 else _is_transition)(small, row) for row in rows]
    return float(np.mean(right))


@cache
def _step(workload: Agent, time: int, stream: int) -> Rows:
    return {name: values[0, stream] for name, values in workload.rows(np.array([time])).items()}


def _stack(workload: Agent, time: int, stream: int) -> list[np.ndarray]:
    frames = [_step(workload, time, stream)["obs"]]
    while len(frames) < workload.stack:
        time -= not _step(workload, time - 1, stream)["terminated"]
        frames.insert(0, _step(workload, time, stream)["obs"])
    return frames


def _is_transition(workload: Agent, row: Rows) -> bool:
    """After a termination `next_obs` does not count, and several contenders do not keep it."""
    time, stream = divmod(int(np.ravel(row["action"])[0]), workload.streams)
    reward, ended = 0.0, False
    for k in range(workload.n_step):
        if not ended:
            step = _step(workload, time + k, stream)
            reward, ended = reward + GAMMA**k * step["reward"], step["terminated"]
    discount = 0.0 if ended else GAMMA**workload.n_step
    return (
        _same(row["obs"], _stack(workload, time, stream))
        and _same(row["reward"], reward)
        and (
            _same(row["discount"], discount)
            if "discount" in row
            else bool(row["terminated"]) == ended
        )
        and (ended or _same(row["next_obs"], _stack(workload, time + workload.n_step, stream)))
    )


def _is_slice(workload: Agent, row: Rows) -> bool:
    """Consecutive steps. At an episode's start they may run on, or repeat its first step."""
    times = row["action"][:, 0].astype(int)
    moves = np.diff(times) % workload.period
    steps = [_step(workload, time, 0) for time in times]
    return all((moves == 1) | ((moves == 0) & (times[1:] == 0))) and all(
        _same(row[name], [step[name] for step in steps]) for name in ("obs", "reward", "terminated")
    )


def _same(got: np.ndarray, expected: object) -> bool:
    got, wanted = np.ravel(got), np.ravel(expected)
    return got.shape == wanted.shape and np.allclose(got, wanted, rtol=1e-5)
