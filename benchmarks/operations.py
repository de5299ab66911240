"""Steps whose rows are on a device already, and the torch operations that they take there."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.agents import Agent
from benchmarks.contenders import ours
from benchmarks.workloads import Rows, Step, Workload
from rlblocks import Buffer, presets


def on_device(device: str, rows: Rows) -> Rows:
    return {name: torch.from_numpy(values).to(device) for name, values in rows.items()}


def adding(buffer: Buffer, workload: Agent, together: bool = False) -> Step:
    """Makes one step's calls of `extend`; or for one stream, `together`, a single call."""
    device = str(buffer.device)
    if together:
        rows = workload.rows(np.arange(workload.period))
        rows = on_device(device, {name: values[:, 0] for name, values in rows.items()})
        starts = range(0, workload.period, workload.calls)
        calls = cycle([{k: v[at : at + workload.calls] for k, v in rows.items()} for at in starts])
        return lambda: buffer.extend(next(calls))
    feed = workload.feed(lambda rows: on_device(device, rows), squeeze=False)
    streams = torch.arange(workload.streams, device=device) if workload.streams > 1 else 0
    return lambda: [buffer.extend(next(feed), streams) for _ in range(workload.calls)]


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view
        return op(*args, **kwargs or {})


def operations_a_step(workload: Workload, device: str) -> dict[str, int]:
    """The torch operations, views aside, in each call of a prioritized step."""
    buffer = presets.prioritized(workload.capacity, device=device, backend="torch", seed=0)
    rows = on_device(device, next(workload.feed(squeeze=False)))
    return _count(buffer, lambda: buffer.extend(rows), workload.no_learner()(None, None).to(device))


def operations_an_agents_step(
    workload: Agent, device: str, together: bool = False
) -> dict[str, int]:
    """The same for an agent, with all of a step's calls of `extend` counted together."""
    buffer = ours.agents_buffer(workload, device=device, backend="torch")
    add = adding(buffer, workload, together)
    for _ in range(workload.stack + workload.n_step):
        add()
    return _count(buffer, add, workload.priorities.to(device))


def _count(buffer: Buffer, add: Callable[[], Any], priorities: torch.Tensor) -> dict[str, int]:
    for _ in range(2):  # the first step also builds the indexes
        with _Counting() as extend:
            add()
        with _Counting() as sample:
            batch = buffer.sample(len(priorities))
        with _Counting() as update:
            if buffer.columns:
                buffer.update_items(batch.ids, {"surprise": priorities})
    return {"extend": extend.count, "sample": sample.count, "update_items": update.count}
