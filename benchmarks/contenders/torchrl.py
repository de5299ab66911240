"""TorchRL: a `ReplayBuffer` of TensorDicts, which is quicker than `TensorDictReplayBuffer`.

It uses its C++ tree, stores each observation once, and reads the steps around it with the
`Sequence` sample unit. Its stacks are views of one gather.
"""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data

from benchmarks.agents import GAMMA, Agent
from benchmarks.workloads import ALPHA, BETA, Learn, Rows, Step, Workload

logging.getLogger("torchrl").setLevel(logging.WARNING)  # it announces every new storage
warnings.filterwarnings("ignore", category=DeprecationWarning, module="torchrl")
data.PrioritizedSampler(1, ALPHA, BETA)  # raises if the C++ tree did not load


def agent(workload: Agent) -> Step:
    """Each observation stored once, and read with the steps around it by a `Sequence`."""
    stack, n, count = workload.stack, workload.n_step, workload.sampled
    window = data.Sequence(n + 1, "pad", "terminated", burn_in=stack - 1)
    buffer = data.ReplayBuffer(
        storage=data.LazyTensorStorage(workload.capacity, ndim=1 + (workload.streams > 1)),
        sampler=data.PrioritizedSampler(workload.capacity, ALPHA, BETA)
        if workload.prioritized
        else None,
        sample_unit=window if workload.length == 1 else _slices(workload.length),
        dim_extend=0,
    )

    def stored(rows: Rows) -> Rows:
        """With an axis for the streams only if there are several."""
        names = "obs", "action", "reward", "terminated"
        return {k: rows[k][:, 0] if workload.streams == 1 else rows[k] for k in names}

    lanes = [workload.streams] * (workload.streams > 1)
    for rows in workload.filling():
        buffer.extend(_tensordict(stored(rows), [workload.period, *lanes]))
    feed = workload.feed(lambda rows: stored({k: v[None] for k, v in rows.items()}), squeeze=False)
    powers, own = GAMMA ** torch.arange(n), slice(stack - 1, stack - 1 + n)

    def step() -> Any:
        for _ in range(workload.calls):
            buffer.extend(_tensordict(next(feed), [1, *lanes]))
        batch, info = buffer.sample(count, return_info=True)
        steps = {name: values.unflatten(0, (count, -1)) for name, values in batch.items()}
        if workload.length > 1:
            return steps
        real = info["validity_mask"].view(count, -1)[:, own]
        rows = {
            "obs": steps["obs"][:, :stack],  # views, which spares it a copy that the others make
            "action": steps["action"][:, stack - 1],
            "reward": (steps["reward"][:, own] * real) @ powers,
            "next_obs": steps["obs"][:, n:],
            "terminated": steps["terminated"][:, own.stop - 1],
        }
        if workload.prioritized:
            rows["weights"] = info["priority_weight"][:: stack + n]
            buffer.update_priority(info["anchor_index"][:: stack + n], workload.priorities)
        return rows

    return step


def uniform(workload: Workload) -> Step:
    buffer, add = _full(workload)

    def step() -> Any:
        add()
        return buffer.sample(workload.sampled)

    return step


def prioritized(workload: Workload, learn: Learn) -> Step:
    return _learning(
        workload, learn, sampler=data.PrioritizedSampler(workload.capacity, ALPHA, BETA)
    )


def slices(workload: Workload) -> Step:
    buffer, add = _full(workload, sample_unit=_slices(workload.length))

    def step() -> Any:
        add()
        return buffer.sample(workload.sampled)

    return step


def prioritized_slices(workload: Workload, learn: Learn) -> Step:
    sampler = data.PrioritizedSampler(workload.capacity, ALPHA, BETA)
    parts = {"sampler": sampler, "sample_unit": _slices(workload.length)}
    return _learning(workload, lambda batch, weights: learn(batch, weights).view(-1), **parts)


def _slices(length: int) -> Any:
    """Quicker than `SliceSampler`, and far quicker than `PrioritizedSliceSampler`."""
    return data.Sequence(length, "stop", "terminated")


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


def _learning(workload: Workload, learn: Learn, **parts: Any) -> Step:
    buffer, add = _full(workload, **parts)

    def step() -> Any:
        add()
        batch, info = buffer.sample(workload.sampled, return_info=True)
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
