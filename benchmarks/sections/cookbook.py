"""The rules of tutorials/cookbook, each beside the built-in prioritized step."""

from collections.abc import Callable, Iterator
from itertools import count, cycle
from typing import Any

import numpy as np
import torch

from benchmarks.agents import Agent
from benchmarks.run import Row, Run, ratio
from benchmarks.workloads import Step
from rlblocks import Batch, Buffer, Slice, presets
from tutorials.cookbook import (
    bbf,
    best_episodes,
    combined,
    curious,
    dqfd,
    dreamer,
    loss_adjusted,
    r2d2,
    rank_based,
    recent_experience,
    rollout_queue,
    self_imitation,
)

CAPACITIES = 100_000, 1_000_000
_BATCH = 32
_ROWS = Agent((17,), 0, _BATCH, episode=200, episodes_a_period=8)
_STATE = np.zeros((_ROWS.period, 32), np.float32)
_ERRORS = _ROWS.priorities * 4
Built = tuple[Buffer, Step]


def cookbook(run: Run) -> Iterator[Row]:
    """Each published rule beside `presets.prioritized` with the same readers and rows."""
    for name in filter(run.wants, _RULES):
        row: Row = {"Rule": name}
        for capacity in CAPACITIES:
            times = run.time(_steps(name, min(capacity, run.max_capacity)))
            row[f"{capacity:,} rows"] = times["rule"]
            row[f"Over built-in, {capacity:,}"] = ratio(times, "rule", "built in")
        yield row


def _steps(name: str, capacity: int) -> dict[str, Step]:
    rule, fields = _RULES[name]
    rows = _rows(fields)
    buffer, step = rule(capacity, rows)
    join = "write" if rule is _self_imitation else None
    other = presets.prioritized(capacity, readers=buffer.table.readers, join=join, seed=0)
    add = _filled(other, rows)
    slices = [reader for reader in other.readers if isinstance(reader, Slice)]

    def built_in() -> None:
        add()
        ids = other.sample(_BATCH).ids
        other.update_items(ids[:, slices[0].burn_in] if slices else ids, {"surprise": _ERRORS})

    return {"rule": step, "built in": built_in}


def _rows(fields: dict[str, Any]) -> dict[str, Any]:
    return {k: v[:, 0] for k, v in _ROWS.rows(np.arange(_ROWS.period)).items()} | fields


def _filled(buffer: Buffer, rows: dict[str, Any]) -> Callable[[], None]:
    """Fills and wraps the buffer. Returns the call that adds the next row."""
    for _ in range(buffer.capacity // _ROWS.period + 1):
        buffer.extend(rows)
    times = range(_ROWS.period)
    feed = cycle([{k: v[t] if v.ndim > 1 else v[t].item() for k, v in rows.items()} for t in times])
    return lambda: buffer.add(next(feed))


def _replaying(buffer: Buffer, rows: Any, update: Callable[[Buffer, Batch], Any]) -> Built:
    add = _filled(buffer, rows)
    return buffer, lambda: (add(), update(buffer, buffer.sample(_BATCH)))


def _writing(rule: Any, values: torch.Tensor) -> Callable[[int, Any], Built]:
    """For a rule whose `update` takes the batch and the learner's `values`."""
    return lambda capacity, rows: _replaying(
        rule.make(capacity, seed=0), rows, lambda buffer, batch: rule.update(buffer, batch, values)
    )


_self_imitation = _writing(self_imitation, _ERRORS)


def _combined(capacity: int, rows: Any) -> Built:
    return _replaying(combined.make(capacity, seed=0), rows, lambda *_: None)


def _recent_experience(capacity: int, rows: Any) -> Built:
    buffer, updates = recent_experience.make(capacity, seed=0), cycle(range(200))
    add = _filled(buffer, rows)
    return buffer, lambda: (add(), recent_experience.sample(buffer, _BATCH, next(updates), 200))


def _rank_based(capacity: int, rows: Any) -> Built:
    buffer = rank_based.make(capacity, seed=0)
    add = _filled(buffer, rows)
    errors = 4 * torch.rand(capacity, generator=torch.Generator().manual_seed(0))
    buffer.update_items(buffer.table.ids, {"error": errors})
    ladder, later = rank_based.renew(buffer), cycle(errors[: _BATCH * 50].split(_BATCH))

    def step() -> None:
        add()
        rank_based.update(buffer, buffer.sample(_BATCH).ids, next(later), ladder)

    return buffer, step


def _r2d2(capacity: int, rows: Any) -> Built:
    errors = _ERRORS[:, None].repeat(1, 80)

    def update(buffer: Buffer, batch: Batch) -> None:
        r2d2.first_state(batch)
        r2d2.update(buffer, batch, errors)

    return _replaying(r2d2.make(capacity, seed=0), rows, update)


def _bbf(capacity: int, rows: Any) -> Built:
    buffer, updates = bbf.make(capacity, seed=0), cycle(range(10_000))
    add = _filled(buffer, rows)

    def step() -> None:
        add()
        buffer.update_items(bbf.sample(buffer, _BATCH, next(updates)).ids, {"surprise": _ERRORS})

    return buffer, step


def _best_episodes(capacity: int, rows: Any) -> Built:
    """Every episode is the best so far, so that each one evicts another."""
    buffer, length = best_episodes.make(capacity, seed=0), _ROWS.episode
    episode = {name: torch.as_tensor(values[:length]) for name, values in rows.items()}
    scores, times = count(), cycle(range(length))

    def add() -> None:
        reward = torch.full([length], float(next(scores)))
        best_episodes.add_episode(buffer, episode | {"reward": reward})

    for _ in range(capacity // length + 1):
        add()
    return buffer, lambda: (next(times) or add(), buffer.sample(_BATCH))


def _rollout_queue(capacity: int, rows: Any) -> Built:
    """A step adds as many rows as it takes, from a queue that is full."""
    buffer, added = rollout_queue.make(capacity, seed=0), {k: v[:_BATCH] for k, v in rows.items()}
    _filled(buffer, rows)
    return buffer, lambda: (buffer.extend(added), rollout_queue.take(buffer, _BATCH, 0))


_TIMES = np.arange(_ROWS.period)
_RULES: dict[str, tuple[Callable[[int, Any], Built], dict[str, Any]]] = {  # with its own fields
    "combined": (_combined, {}),
    "recent_experience": (_recent_experience, {}),
    "loss_adjusted": (_writing(loss_adjusted, _ERRORS), {}),
    "rank_based": (_rank_based, {}),
    "r2d2": (_r2d2, {"state": _STATE}),
    "dreamer": (_writing(dreamer, torch.ones(_BATCH, 64, 32)), {"step": _TIMES, "latent": _STATE}),
    "curious": (_writing(curious, _ERRORS), {}),
    "bbf": (_bbf, {}),
    "self_imitation": (_self_imitation, {}),
    "dqfd": (_writing(dqfd, _ERRORS), {"demo": _TIMES < 0}),
    "best_episodes": (_best_episodes, {}),
    "rollout_queue": (_rollout_queue, {"version": _TIMES}),
}
