"""Tianshou: the plain buffers for one environment, the vector buffers for several."""

from typing import Any

import numpy as np
import torch
from tianshou import data

from benchmarks.workloads import ALPHA, BETA, Learn, Rows, Step, Workload, repeat_into

_NAMES = {
    "obs": "obs",
    "action": "act",
    "reward": "rew",
    "next_obs": "obs_next",
    "terminated": "terminated",
    "truncated": "truncated",
}


def uniform(workload: Workload) -> Step:
    buffer = _full(workload, data.ReplayBuffer, data.VectorReplayBuffer)
    feed = workload.feed(_renamed)

    def step() -> Any:
        buffer.add(data.Batch(next(feed)))
        return _tensors(buffer.sample(workload.sampled)[0])

    return step


def prioritized(workload: Workload, learn: Learn) -> Step:
    kinds = data.PrioritizedReplayBuffer, data.PrioritizedVectorReplayBuffer
    buffer = _full(workload, *kinds, alpha=ALPHA, beta=BETA)
    buffer.init_weight(np.arange(buffer.maxsize))
    feed = workload.feed(_renamed)

    def step() -> Any:
        buffer.add(data.Batch(next(feed)))
        arrays, indices = buffer.sample(workload.sampled)
        batch = _tensors(arrays)
        buffer.update_weight(indices, learn(batch, torch.from_numpy(arrays.weight)))
        return batch

    return step


def _full(workload: Workload, single: Any, vector: Any, **options: float) -> Any:
    """Fills the arrays in place: `add` and `update` walk over a million rows in Python."""
    if workload.added == 1:
        buffer = single(workload.capacity, **options)
        parts = [buffer]
    else:
        buffer = vector(workload.capacity, workload.added, **options)
        parts = buffer.buffers
    buffer.add(data.Batch(next(workload.feed(_renamed))))  # allocates
    for name, value in _renamed(workload.episodes()).items():
        repeat_into(getattr(buffer, name), value.swapaxes(0, 1))
    buffer.done[:] = buffer.terminated
    for part in parts:
        part._size = part.maxsize
    return buffer


def _renamed(rows: Rows) -> Rows:
    return {theirs: rows[ours] for ours, theirs in _NAMES.items()}


def _tensors(batch: Any) -> Rows:
    return {ours: torch.from_numpy(batch[theirs]) for ours, theirs in _NAMES.items()}
