"""Decides whether the runs in a results file may be continued with today's settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from rlblocks.experiments.records import method_of
from rlblocks.experiments.results import Results


def resume(path: Path, settings: dict[str, Any]) -> Results:
    """The saved results under `settings`. Raises ValueError if these would give other numbers."""
    saved = Results.load(path)
    if not saved.runs and not saved.scratch:
        return Results(settings)
    if saved.settings.get("rlblocks") != settings["rlblocks"]:
        raise ValueError(
            f"{path} was written by other code of rlblocks, whose runs cannot be mixed with new "
            "ones: choose another output folder. Results.load still opens it"
        )
    # Methods may be added, and capacities to a list of them; a method that has runs may not change.
    records = [*saved.runs, *saved.scratch, *saved.failures]
    names = {method_of(record) or record.get("reference") for record in records}
    ran = {name: each for name, each in saved.settings.get("buffers", {}).items() if name in names}
    before = {**saved.settings, "buffers": {**settings["buffers"], **ran}}
    after = {**settings, "buffers": {**ran, **settings["buffers"]}}
    if isinstance(before.get("capacity"), list) and isinstance(after["capacity"], list):
        before["capacity"] = after["capacity"] = sorted({*before["capacity"], *after["capacity"]})
    if changes := list(_changes(_decisive(before), _decisive(after), ())):
        raise ValueError(
            f"{path} holds runs with other settings ({'; '.join(changes[:3])}): "
            "choose another output folder, or delete that file"
        )
    return attrs.evolve(saved, settings=after)


def _decisive(settings: dict[str, Any]) -> dict[str, Any]:
    tasks = [{**task, "name": None} for task in settings["tasks"]]
    return {**settings, "tasks": tasks, "normalize": None}


def _changes(before: Any, after: Any, path: tuple[Any, ...]) -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            yield from _changes(before.get(key, "unset"), after.get(key, "unset"), (*path, key))
    elif before != after:
        yield f"{'.'.join(map(str, path))} was {str(before)[:60]}, is now {str(after)[:60]}"
