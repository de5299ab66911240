"""The buffers that an experiment can name: the presets, and a few more."""

import inspect
from collections.abc import Callable
from typing import Any

from rlblocks import presets


def unlimited(capacity: int, *, total_steps: int, **options: Any) -> Any:
    """Keeps every step of the curriculum, whatever `capacity` is."""
    return presets.fifo(total_steps, **options)


def rehearsal(capacity: int, short_term: int | None = None, **options: Any) -> Any:
    """Dual memory, whose newest three tenths make up half of a batch."""
    short_term = max(1, capacity * 3 // 10) if short_term is None else short_term
    return presets.dual_memory(capacity, short_term, **options)


def arrival_surprise(capacity: int, *, agent: Any, **options: Any) -> Any:
    """Dual memory that ranks a row by its absolute TD error on arrival, `agent.td_error(rows)`."""
    return presets.dual_memory(
        capacity,
        keep=lambda rows, table: agent.td_error(dict(rows)).abs().to(table.device),
        **options,
    )


def built_in_buffers() -> dict[str, Callable[..., Any]]:
    """Every buffer that has a name."""
    found = {
        name: function
        for name, function in inspect.getmembers(presets, inspect.isfunction)
        if function.__module__.startswith(presets.__name__) and not name.startswith("_")
    }
    return {**found, "unlimited": unlimited, "arrival_surprise": arrival_surprise}
