"""Checks to run on your own block or buffer, from a script or any test runner.

Each function puts its subject through the checks named in `CHECKS`, and raises `CheckError` at the
first that fails, saying what to change. All take:

- `rows`: consecutive steps `[n, ...]` of one stream, as tensors or arrays, at least twice as many
  as the capacity. By default, `example_rows`.
- `capacity`: that of the buffers that are built.
- `device`: where they live.
- `skip`: the names of checks that do not apply.

The block checks pass any other keyword on to `Buffer`, such as the `priorities` that a block reads.
They work on deep copies of the blocks.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from rlblocks.blocks.priorities import SurprisePriority
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Reader, Sampler
from rlblocks.buffer import Buffer
from rlblocks.testing.checks import CHECKS, CheckError, run_checks
from rlblocks.testing.trial import Trial, example_rows
from rlblocks.testing.watched import Watched, WatchedReader

__all__ = [
    "CHECKS",
    "CheckError",
    "check_assigner",
    "check_buffer",
    "check_eviction",
    "check_reader",
    "check_sampler",
    "example_rows",
]


def check_assigner(assigner: PriorityAssigner, name: str = "priority", **options: Any) -> None:
    """Checks `assigner` as that of the column `name`, which follows any other `priorities`."""
    priorities = {**options.pop("priorities", {}), name: assigner}
    _check_blocks(priorities=priorities, **options)


def check_eviction(eviction: EvictionPolicy, **options: Any) -> None:
    """Checks an eviction policy. Without `priorities`, the table has a column `"surprise"`."""
    options.setdefault("priorities", {"surprise": SurprisePriority()})
    _check_blocks(eviction=eviction, **options)


def check_sampler(sampler: Sampler, **options: Any) -> None:
    """Checks a sampler. Without `priorities`, the table has a column `"surprise"`."""
    options.setdefault("priorities", {"surprise": SurprisePriority()})
    _check_blocks(sampler=sampler, **options)


def check_reader(reader: Reader, **options: Any) -> None:
    """Checks a reader, which follows any other `readers`, joined on read and then on write.

    `join=` checks only that one. A reader of whole episodes is checked only on read.
    """
    readers = [*options.pop("readers", ()), reader]
    on_read_only = any(getattr(each, "reads_episode", False) for each in readers)
    given = options.pop("join", "read" if on_read_only else None)
    for join in ("read", "write") if given is None else (given,):
        try:
            _check_blocks(readers=readers, join=join, **options)
        except CheckError as error:
            error.add_note(f"The steps were joined on {join}.")
            raise


def check_buffer(
    make: Callable[..., Any],
    *,
    rows: Mapping[str, Any] | None = None,
    capacity: int = 32,
    device: torch.device | str = "cpu",
    skip: str | Iterable[str] = (),
) -> None:
    """Checks the buffers that `make(capacity, seed=, device=)` returns: a preset, or any class.

    They need `extend`, `sample` and `update_items`; `contents` for the check `"split"`; and `save`
    and `load`, or `state_dict` and `load_state_dict`, for `"checkpoint"`. The priorities named in
    their `columns`, if any, are updated after each draw.
    """
    if not callable(make):
        raise TypeError(
            f"check_buffer needs a function of (capacity, seed=, device=) that builds a buffer, "
            f"such as presets.fifo; got {make!r}"
        )
    run_checks(Trial(make, rows, capacity, device), skip)


def _check_blocks(
    rows: Mapping[str, Any] | None = None,
    capacity: int = 32,
    device: torch.device | str = "cpu",
    skip: str | Iterable[str] = (),
    **options: Any,
) -> None:
    def make(capacity: int, watched: bool = False, **settings: Any) -> Buffer:
        given = copy.deepcopy(options)
        if watched:
            given["priorities"] = {
                name: Watched(block, f"the assigner of {name!r}")
                for name, block in (given.get("priorities") or {}).items()
            }
            for role in given.keys() & {"eviction", "sampler"}:
                given[role] = Watched(given[role], f"the {role} block")
            if "sampler" not in given:  # one that brings a Slice looks for it among the readers
                given["readers"] = [WatchedReader(each) for each in given.get("readers", ())]
        return Buffer(capacity, **given, **settings)

    run_checks(Trial(make, rows, capacity, device, functools.partial(make, watched=True)), skip)
