"""cpprb: fields are declared with their dtypes, and samples become tensors without a copy.

It stores whole stacks with `next_of`, or uses `Nstep`, which takes one stream only.
"""

from typing import Any

import cpprb
import torch

from benchmarks.agents import GAMMA, Agent
from benchmarks.contenders import Unable
from benchmarks.workloads import ALPHA, BETA, Learn, Rows, Step, Workload


def agent(workload: Agent) -> Step:
    """Whole stacks with `next_of`, which is quicker than `stack_compress` but excludes `Nstep`."""
    if workload.streams > 1 or workload.length > 1:
        raise Unable("it has n-step returns for one stream only, and no slices")

    def renamed(rows: Rows) -> Rows:
        kept = {name: rows[name] for name in ("obs", "action", "reward", "next_obs")}
        return kept | {"done": rows["terminated"]}

    filling = [renamed({k: v[:, 0] for k, v in rows.items()}) for rows in workload.filling(True)]
    fields = {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in filling[0].items()}
    fields["done"] = {}  # float32, as `Nstep` adds the flags up
    options: dict[str, Any] = {"next_of": "obs"}
    if workload.n_step > 1:
        n_step = {"size": workload.n_step, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
        options = {"Nstep": n_step}
    else:
        del fields["next_obs"]
    kind = cpprb.PrioritizedReplayBuffer if workload.prioritized else cpprb.ReplayBuffer
    buffer = kind(
        workload.capacity, fields, **options, **{"alpha": ALPHA} if workload.prioritized else {}
    )
    for rows in filling:
        buffer.add(**rows | {"reward": rows["reward"].copy()})  # `Nstep` sums them in place
        buffer.on_episode_end()
    feed = workload.feed(renamed, stacked=True)

    def step() -> Any:
        for _ in range(workload.calls):
            buffer.add(**(row := next(feed)))
            if row["done"]:
                buffer.on_episode_end()
        if workload.prioritized:
            arrays = buffer.sample(workload.sampled, beta=BETA)
            buffer.update_priorities(arrays.pop("indexes"), workload.priorities.numpy())
        else:
            arrays = buffer.sample(workload.sampled)
        arrays["terminated"] = arrays.pop("done")
        return {name: torch.from_numpy(values) for name, values in arrays.items()}

    return step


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
