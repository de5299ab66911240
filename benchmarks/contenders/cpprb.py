"""cpprb: fields are declared with their dtypes, and samples become tensors without a copy."""

from typing import Any

import cpprb
import torch

from benchmarks.workloads import ALPHA, BETA, Learn, Step, Workload


def uniform(workload: Workload) -> Step:
    buffer, feed = _full(cpprb.ReplayBuffer, workload), workload.feed()

    def step() -> Any:
        buffer.add(**next(feed))
        return {k: torch.from_numpy(v) for k, v in buffer.sample(workload.sampled).items()}

    return step


def prioritized(workload: Workload, learn: Learn) -> Step:
    buffer, feed = _full(cpprb.PrioritizedReplayBuffer, workload, alpha=ALPHA), workload.feed()

    def step() -> Any:
        buffer.add(**next(feed))
        arrays = buffer.sample(workload.sampled, beta=BETA)
        indexes = arrays.pop("indexes")
        batch = {name: torch.from_numpy(value) for name, value in arrays.items()}
        buffer.update_priorities(indexes, learn(batch, batch["weights"]).numpy())
        return batch

    return step


def _full(kind: Any, workload: Workload, **options: float) -> Any:
    filling = workload.filling()
    fields = {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in filling[0].items()}
    buffer = kind(workload.capacity, fields, **options)
    for rows in filling:
        buffer.add(**rows)
    return buffer
