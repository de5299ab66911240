"""Blocks as a user writes them. Each does the job of a built-in one, so that the costs compare."""

import functools
import importlib.util
import inspect
import sys
from typing import Any

from torch import Tensor

from benchmarks.workloads import ALPHA, BETA
from rlblocks import (
    FIFO,
    Buffer,
    DropLowest,
    FrameStack,
    NStep,
    PrioritizedSampler,
    SurprisePriority,
    UniformSampler,
    presets,
)


def highest_so_far(rows: Any, table: Any) -> Tensor:
    return table.highest("surprise").expand(rows.count)


def by_reward(rows: Any, table: Any) -> Tensor:
    return rows["reward"].abs() + 1


def oldest(rows: Any, table: Any) -> Tensor:
    return rows.arrivals % table.capacity


def any_row(batch_size: int, table: Any) -> tuple[Tensor, None]:
    return (table.random(batch_size) * table.size).long(), None


def by_surprise(batch_size: int, table: Any) -> tuple[Tensor, Tensor]:
    mass = table.weighted("surprise", alpha=ALPHA, eps=1e-6)
    slots = mass.draw(batch_size)
    weights = mass.probabilities(slots) ** -BETA
    return slots, weights / weights.max()


def least_surprising(rows: Any, table: Any) -> Tensor:
    return table.ranked("surprise").lowest(rows.count)


@functools.cache
def copy_of(block: type) -> Any:
    """The block's class, from its source file run again as a module outside the package."""
    name = f"my_{block.__name__.lower()}"
    spec = importlib.util.spec_from_file_location(name, inspect.getfile(block))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, block.__name__)


def own_sampler(
    capacity: int, gamma: float, n_step: int, frame_stack: int, **options: Any
) -> Buffer:
    """The `fifo` preset with a user's sampler."""
    readers = [NStep(n_step, gamma), FrameStack(frame_stack)]
    return Buffer(
        capacity, sampler=lambda n, table: (table.random_slots(n), None), readers=readers, **options
    )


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


def dropping_lowest(capacity: int) -> Buffer:
    return composed(capacity, eviction=DropLowest("surprise"))


def copied(capacity: int, eviction: Any) -> Buffer:
    sampler = copy_of(PrioritizedSampler)("surprise", alpha=ALPHA, beta=BETA)
    return composed(capacity, eviction=eviction, sampler=sampler)


PAIRS: dict[str, tuple[Any, Any]] = {  # the built-in buffer, and the user's
    "by hand": (preset, composed),
    "copied blocks": (preset, lambda n: copied(n, copy_of(FIFO)())),
    "copied drop-lowest": (dropping_lowest, lambda n: copied(n, copy_of(DropLowest)("surprise"))),
    "six lines": (
        dropping_lowest,
        lambda n: composed(n, eviction=least_surprising, sampler=by_surprise),
    ),
    "own assigner": (preset, lambda n: composed(n, priorities={"surprise": highest_so_far})),
    "reward assigner": (preset, lambda n: composed(n, priorities={"surprise": by_reward})),
    "own eviction": (preset, lambda n: composed(n, eviction=oldest)),
    "own sampler": (
        lambda n: composed(n, sampler=UniformSampler()),
        lambda n: composed(n, sampler=any_row),
    ),
}
