"""Blocks as a user writes them. Each does the job of a built-in one, so that the costs compare."""

from typing import Any

from torch import Tensor

from benchmarks.workloads import ALPHA, BETA
from rlblocks import FIFO, Buffer, PrioritizedSampler, SurprisePriority, UniformSampler, presets


def highest_so_far(rows: Any, table: Any) -> Tensor:
    return table.highest("surprise").expand(rows.count)


def oldest(rows: Any, table: Any) -> Tensor:
    return rows.arrivals % table.capacity


def any_row(batch_size: int, table: Any) -> tuple[Tensor, None]:
    return (table.random(batch_size) * table.size).long(), None


def preset(capacity: int) -> Buffer:
    return presets.prioritized(capacity, alpha=ALPHA, beta=BETA, seed=0)


def composed(capacity: int, **replaced: Any) -> Buffer:
    """The prioritized preset by hand, with some of its blocks `replaced`."""
    blocks: dict[str, Any] = {
        "priorities": {"surprise": SurprisePriority()},
        "eviction": FIFO(),
        "sampler": PrioritizedSampler("surprise", alpha=ALPHA, beta=BETA),
    }
    return Buffer(capacity, seed=0, **blocks | replaced)


PAIRS: dict[str, tuple[Any, Any]] = {  # the built-in buffer, and the user's
    "by hand": (preset, composed),
    "own assigner": (preset, lambda n: composed(n, priorities={"surprise": highest_so_far})),
    "own eviction": (preset, lambda n: composed(n, eviction=oldest)),
    "own sampler": (
        lambda n: composed(n, sampler=UniformSampler()),
        lambda n: composed(n, sampler=any_row),
    ),
}
