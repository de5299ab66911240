"""rlblocks, through public calls only."""

from collections.abc import Callable
from typing import Any

import numpy as np

import rlblocks
from benchmarks.workloads import ALPHA, BETA, Learn, Step, Workload
from rlblocks import Buffer, presets


def uniform(workload: Workload) -> Step:
    return replaying(presets.fifo(workload.capacity, seed=0), workload)


def prioritized(workload: Workload, learn: Learn, backend: str = "auto") -> Step:
    buffer = presets.prioritized(workload.capacity, alpha=ALPHA, beta=BETA, seed=0, backend=backend)
    return learning(buffer, workload, learn)


def slices(workload: Workload) -> Step:
    return replaying(presets.slices(workload.capacity, length=workload.length, seed=0), workload)


def prioritized_slices(workload: Workload, learn: Learn) -> Step:
    buffer = presets.prioritized_slices(
        workload.capacity, length=workload.length, alpha=ALPHA, beta=BETA, seed=0
    )
    return learning(buffer, workload, learn)


def keep_best(workload: Workload) -> Step:
    buffer, winners = presets.reward(workload.capacity, seed=0), workload.winners()
    _fill(buffer, workload, by_stream=False)
    return lambda: buffer.extend(next(winners))


def replaying(buffer: Buffer, workload: Workload, by_stream: bool = False) -> Step:
    """Fills any buffer; a step adds and samples. Readers of time need `by_stream`."""
    add, feed = _fill(buffer, workload, by_stream), workload.feed()

    def step() -> Any:
        add(next(feed))
        return buffer.sample(workload.sampled).fields

    return step


def learning(buffer: Buffer, workload: Workload, learn: Learn) -> Step:
    """Fills any buffer with a surprise column; a step adds, samples and writes priorities back."""
    add, feed = _fill(buffer, workload, by_stream=False), workload.feed()

    def step() -> Any:
        add(next(feed))
        batch = buffer.sample(workload.sampled)
        fields = batch.fields
        buffer.update_items(batch.ids, {"surprise": learn(fields, batch.weights)})
        return fields

    return step


class Stored:
    """A small buffer over one kind of storage, with one kind of sampler."""

    def __init__(self, storage: str, sampler: str, capacity: int, batch: int, directory: str):
        storages: dict[str, dict[str, Any]] = {
            "in memory": {},
            "memory-mapped": {"directory": directory},
            "objects": {"fields": {"item": object}, "copy_objects": False},
        }
        samplers: dict[str, Callable[[], dict[str, Any]]] = {
            "uniform": dict,
            "without replacement": lambda: {"sampler": rlblocks.SamplerWithoutReplacement()},
            "prioritized": lambda: {
                "priorities": {"surprise": rlblocks.SurprisePriority()},
                "sampler": rlblocks.PrioritizedSampler("surprise", alpha=ALPHA, beta=BETA),
            },
        }
        self.objects, self.epochs = storage == "objects", sampler == "without replacement"
        self.batch, self.batches = batch, capacity // batch
        self.buffer = Buffer(capacity, seed=0, **storages[storage], **samplers[sampler]())

    def extend(self, rows: Any) -> Any:
        return self.buffer.extend({"item": rows} if self.objects else rows)

    def sample(self) -> Any:
        return self.buffer.sample(self.batch).fields

    def iterate(self) -> list[Any]:
        if self.epochs:
            return [batch.fields for batch in self.buffer.epoch(self.batch)]
        return [self.sample() for _ in range(self.batches)]


def _fill(buffer: Buffer, workload: Workload, by_stream: bool) -> Callable[[Any], Any]:
    """Returns the call that adds one step's rows."""
    streams = np.arange(workload.added)
    for rows in workload.filling():
        buffer.extend(rows, np.resize(streams, len(rows["obs"])) if by_stream else None)
    if workload.added == 1:
        return buffer.add
    return (lambda rows: buffer.extend(rows, streams)) if by_stream else buffer.extend
