"""TorchRL: a `ReplayBuffer` of TensorDicts, which is quicker than `TensorDictReplayBuffer`."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data

from benchmarks.workloads import ALPHA, BETA, Learn, Rows, Step, Workload

logging.getLogger("torchrl").setLevel(logging.WARNING)  # it announces every new storage
warnings.filterwarnings("ignore", category=DeprecationWarning, module="torchrl")
data.PrioritizedSampler(1, ALPHA, BETA)  # raises if the C++ tree did not load


def uniform(workload: Workload) -> Step:
    buffer, add = _full(workload)

    def step() -> Any:
        add()
        return buffer.sample(workload.sampled)

    return step


def prioritized(workload: Workload, learn: Learn) -> Step:
    return _learning(workload, learn, data.PrioritizedSampler(workload.capacity, ALPHA, BETA))


def slices(workload: Workload) -> Step:
    # Its docs advise `end_key` over `traj_key` for speed, and `cache_values` for static data only.
    sampler = data.SliceSampler(slice_len=workload.length, end_key="terminated")
    buffer, add = _full(workload, sampler=sampler)

    def step() -> Any:
        add()
        return buffer.sample(workload.sampled * workload.length)

    return step


def prioritized_slices(workload: Workload, learn: Learn) -> Step:
    sampler = data.PrioritizedSliceSampler(
        workload.capacity, ALPHA, BETA, slice_len=workload.length, end_key="terminated"
    )
    return _learning(workload, lambda batch, weights: learn(batch, weights).view(-1), sampler)


def keep_best(workload: Workload) -> Step:
    buffer, _ = _full(workload, writer=data.TensorDictMaxValueWriter(rank_key="reward"))
    winners = workload.winners()
    return lambda: buffer.extend(_tensordict(next(winners), [workload.added]))


class Stored:
    """A small buffer over one kind of storage, with one kind of sampler."""

    def __init__(self, storage: str, sampler: str, capacity: int, batch: int, directory: str):
        storages = {
            "in memory": lambda: data.LazyTensorStorage(capacity),
            "memory-mapped": lambda: data.LazyMemmapStorage(capacity, scratch_dir=directory),
            "objects": lambda: data.ListStorage(capacity),
        }
        samplers = {
            "uniform": data.RandomSampler,
            "without replacement": data.SamplerWithoutReplacement,
            "prioritized": lambda: data.PrioritizedSampler(capacity, ALPHA, BETA),
        }
        self.objects, self.batches = storage == "objects", capacity // batch
        self.buffer = data.ReplayBuffer(
            storage=storages[storage](),
            sampler=samplers[sampler](),
            batch_size=batch,
            collate_fn=list if self.objects else None,
        )

    def extend(self, rows: Any) -> Any:
        return self.buffer.extend(rows if self.objects else _tensordict(rows, [len(rows["obs"])]))

    def sample(self) -> Any:
        return self.buffer.sample()

    def iterate(self) -> list[Any]:
        return [batch for _, batch in zip(range(self.batches), self.buffer, strict=False)]


def _learning(workload: Workload, learn: Learn, sampler: Any) -> Step:
    buffer, add = _full(workload, sampler=sampler)

    def step() -> Any:
        add()
        batch, info = buffer.sample(workload.sampled * workload.length, return_info=True)
        buffer.update_priority(info["index"], learn(batch, info["priority_weight"]))
        return batch

    return step


def _full(workload: Workload, **parts: Any) -> tuple[Any, Callable[[], Any]]:
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(workload.capacity), **parts)
    for rows in workload.filling():
        buffer.extend(_tensordict(rows, [len(rows["obs"])]))
    if workload.added == 1:
        feed = workload.feed(lambda rows: {k: v[0, ...] for k, v in rows.items()}, squeeze=False)
        return buffer, lambda: buffer.add(_tensordict(next(feed), []))
    feed = workload.feed()
    return buffer, lambda: buffer.extend(_tensordict(next(feed), [workload.added]))


def _tensordict(rows: Rows, shape: list[int]) -> TensorDict:
    return TensorDict({name: torch.from_numpy(value) for name, value in rows.items()}, shape)
