"""rlblocks, through public calls only."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map

import rlblocks
from benchmarks.agents import GAMMA, Agent, Goals
from benchmarks.workloads import ALPHA, BETA, Learn, Step, Workload
from rlblocks import Buffer, presets


def agent(workload: Agent, **options: Any) -> Step:
    return stepping(agents_buffer(workload, **options), workload)


def agents_buffer(workload: Agent, preset: Any = None, **options: Any) -> Buffer:
    """An empty buffer that reads rows as the agent wants them; by default it keeps the newest."""
    if workload.length > 1:
        return presets.slices(workload.capacity, workload.length, ends="avoid", seed=0, **options)
    if workload.stack > 1:
        options["frame_stack"] = workload.stack
    if workload.stack > 1 or workload.n_step > 1:
        options |= {"gamma": GAMMA, "n_step": workload.n_step}
    preset = preset or (presets.prioritized if workload.prioritized else presets.fifo)
    return preset(workload.capacity, seed=0, **options)


def filled(buffer: Buffer, workload: Agent) -> Buffer:
    streams = np.tile(np.arange(workload.streams), workload.period)
    for rows in workload.filling():
        buffer.extend({k: v.reshape(-1, *v.shape[2:]) for k, v in rows.items()}, streams)
    return buffer


def stepping(buffer: Buffer, workload: Agent) -> Step:
    """Fills any buffer. A step writes priorities back if the buffer has a surprise column."""
    filled(buffer, workload)
    feed, streams = workload.feed(), np.arange(workload.streams)
    add = buffer.add if workload.streams == 1 else partial(buffer.extend, streams=streams)
    learns = "surprise" in buffer.columns

    def step() -> Any:
        for _ in range(workload.calls):
            add(next(feed))
        batch = buffer.sample(workload.sampled)
        if learns:
            buffer.update_items(batch.ids, {"surprise": workload.priorities})
        return batch.fields

    return step


def hindsight(workload: Goals) -> Step:
    buffer = presets.hindsight(workload.capacity, workload.compute_reward, seed=0)
    episode = workload.episode()
    buffer.extend(tree_map(lambda v: np.concatenate([v] * (workload.capacity // len(v))), episode))
    steps = [
        tree_map(lambda v, t=t: v[t] if v.ndim > 1 else v[t].item(), episode)
        for t in range(workload.length)
    ]
    feed = cycle(steps)

    def step() -> Any:
        buffer.add(next(feed))
        return buffer.sample(workload.sampled).fields

    return step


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
    _fill(buffer, workload)
    return lambda: buffer.extend(next(winners))


def replaying(buffer: Buffer, workload: Workload) -> Step:
    """Fills any buffer; a step adds and samples."""
    add, feed = _fill(buffer, workload), workload.feed()

    def step() -> Any:
        add(next(feed))
        return buffer.sample(workload.sampled).fields

    return step


def learning(buffer: Buffer, workload: Workload, learn: Learn) -> Step:
    """Fills any buffer with a surprise column; a step adds, samples and writes priorities back."""
    add, feed = _fill(buffer, workload), workload.feed()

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


def _fill(buffer: Buffer, workload: Workload) -> Callable[[Any], Any]:
    """Returns the call that adds one step's rows."""
    for rows in workload.filling():
        buffer.extend(rows)
    return buffer.add if workload.added == 1 else buffer.extend
