"""Tianshou: the plain buffers for one environment, the vector buffers for several.

It uses `ignore_obs_next`, `stack_num` for stacks and slices, and its compiled n-step return. A
slice that reaches before its episode repeats the first step.
"""

from typing import Any

import numpy as np
import torch
from tianshou import data
from tianshou.algorithm.algorithm_base import _nstep_return

from benchmarks.agents import GAMMA, Agent
from benchmarks.workloads import ALPHA, BETA, Learn, Rows, Step, Workload, repeat_into

_NAMES = {
    "obs": "obs",
    "action": "act",
    "reward": "rew",
    "next_obs": "obs_next",
    "terminated": "terminated",
    "truncated": "truncated",
}


def agent(workload: Agent) -> Step:
    """Each observation stored once. Stacks and slices are its `get`, returns its n-step kernel."""
    kinds = data.ReplayBuffer, data.VectorReplayBuffer
    options: dict[str, Any] = {"ignore_obs_next": True, "stack_num": workload.stack}
    if workload.prioritized:
        kinds = data.PrioritizedReplayBuffer, data.PrioritizedVectorReplayBuffer
        options |= {"alpha": ALPHA, "beta": BETA}
    first = next(workload.feed(_renamed))
    buffer = _full(
        workload.capacity, workload.streams, first, workload.history(), *kinds, **options
    )
    feed, no_values = workload.feed(_renamed), np.zeros((workload.sampled, 1))

    def transitions(indices: np.ndarray) -> Rows:
        steps = [indices]
        for _ in range(workload.n_step):
            steps.append(buffer.next(steps[-1]))
        reward = buffer.rew[indices]
        if workload.n_step > 1:  # as `Algorithm.compute_nstep_return` does, less the network
            ends = buffer.done.copy()
            ends[buffer.unfinished_index()] = True
            reward = _nstep_return(
                buffer.rew, ends, no_values, np.stack(steps[:-1]), GAMMA, workload.n_step
            )
        return {
            "obs": buffer.get(indices, "obs"),
            "action": buffer.act[indices],
            "reward": reward,
            "next_obs": buffer.get(steps[-1], "obs"),
            "terminated": buffer.terminated[steps[-2]],
        }

    def slices(indices: np.ndarray) -> Rows:
        names = "obs", "action", "reward", "terminated"
        return {k: buffer.get(indices, _NAMES[k], stack_num=workload.length) for k in names}

    def step() -> Any:
        for _ in range(workload.calls):
            buffer.add(data.Batch(next(feed)))
        indices = buffer.sample_indices(workload.sampled)
        arrays = slices(indices) if workload.length > 1 else transitions(indices)
        if workload.prioritized:
            weights = buffer.get_weight(indices)
            arrays["weights"] = weights / weights.max()
            buffer.update_weight(indices, workload.priorities)
        return {name: torch.from_numpy(values) for name, values in arrays.items()}

    return step


def uniform(workload: Workload) -> Step:
    buffer = _full(*_contents(workload), data.ReplayBuffer, data.VectorReplayBuffer)
    feed = workload.feed(_renamed)

    def step() -> Any:
        buffer.add(data.Batch(next(feed)))
        return _tensors(buffer.sample(workload.sampled)[0])

    return step


def prioritized(workload: Workload, learn: Learn) -> Step:
    kinds = data.PrioritizedReplayBuffer, data.PrioritizedVectorReplayBuffer
    buffer = _full(*_contents(workload), *kinds, alpha=ALPHA, beta=BETA)
    feed = workload.feed(_renamed)

    def step() -> Any:
        buffer.add(data.Batch(next(feed)))
        arrays, indices = buffer.sample(workload.sampled)
        batch = _tensors(arrays)
        buffer.update_weight(indices, learn(batch, torch.from_numpy(arrays.weight)))
        return batch

    return step


def _contents(workload: Workload) -> tuple[int, int, Rows, Rows]:
    return workload.capacity, workload.added, next(workload.feed(_renamed)), workload.episodes()


def _full(
    capacity: int, streams: int, first: Rows, rows: Rows, single: Any, vector: Any, **options: Any
) -> Any:
    """Fills the arrays in place: `add` and `update` walk over a million rows in Python."""
    buffer = single(capacity, **options) if streams == 1 else vector(capacity, streams, **options)
    buffer.add(data.Batch(first))  # allocates
    for name, value in _renamed(rows).items():
        if name != "obs_next" or not options.get("ignore_obs_next"):
            repeat_into(getattr(buffer, name), value.swapaxes(0, 1))
    buffer.done[:] = buffer.terminated
    for part in [buffer] if streams == 1 else buffer.buffers:
        part._size, part._insertion_idx = part.maxsize, 0
    if "alpha" in options:
        buffer.init_weight(np.arange(buffer.maxsize))
    return buffer


def _renamed(rows: Rows) -> Rows:
    return {theirs: rows[ours] for ours, theirs in _NAMES.items() if ours in rows}


def _tensors(batch: Any) -> Rows:
    return {ours: torch.from_numpy(batch[theirs]) for ours, theirs in _NAMES.items()}
