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
    records = [*saved.runs, *saved.scratch, *saved.failures]
    if not saved.runs and not saved.scratch:
        return Results(settings)
    # Methods may be added, and capacities to a list of them; a method that has runs may not change.
    names = {method_of(record) or record.get("reference") for record in records}
    ran = {name: each for name, each in saved.settings.get("buffers", {}).items() if name in names}
    before = {**saved.settings, "buffers": {**settings["buffers"], **ran}}
    after = {**settings, "buffers": {**ran, **settings["buffers"]}}
    if isinstance(before.get("capacity"), list) and isinstance(after["capacity"], list):
        before["capacity"] = after["capacity"] = sorted({*before["capacity"], *after["capacity"]})
    sees_less = before.get("fingerprints") != after["fingerprints"]
    if changes := list(_changes(_decisive(before), _decisive(after), (), sees_less)):
        raise ValueError(
            f"{path} holds runs with other settings ({'; '.join(changes[:3])}): "
            "choose another output folder, or delete that file"
        )
    return attrs.evolve(saved, settings=after)


def _decisive(settings: dict[str, Any]) -> dict[str, Any]:
    tasks = [{**task, "name": None} for task in settings["tasks"]]
    return {**settings, "tasks": tasks, "fingerprints": None}


def _changes(before: Any, after: Any, path: tuple[Any, ...], sees_less: bool) -> Iterator[str]:
    """With `sees_less`, `before` is from a release whose fingerprints reached less of the code."""
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        before, after = _comparable(before, after)
        only_saved = sees_less and path[-1:] in (("members",), ("uses",))
        for key in before if only_saved else {**before, **after}:
            was, now = before.get(key, "unset"), after.get(key, "unset")
            yield from _changes(was, now, (*path, key), sees_less)
    elif _without_our_modules(before) != _without_our_modules(after):
        yield f"{'.'.join(map(str, path))} was {str(before)[:60]}, is now {str(after)[:60]}"


def _comparable(before: dict[Any, Any], after: dict[Any, Any]) -> tuple[dict, dict]:
    ignored: tuple[str, ...] = ()
    if {"code", "source", "python"} <= after.keys():  # a function
        # Bytecode is what ran, but only one version of Python gives the same.
        by_text = before.get("python") != after["python"] and before.get("source")
        ignored = ("python", "code" if by_text else "source")
    elif {"options", "at_default"} <= after.keys() and isinstance(before.get("options"), dict):
        # An option that the saved runs did not have yet changes nothing at its default.
        added = {key: after["options"][key] for key in after["at_default"]}
        before, ignored = {**before, "options": added | before["options"]}, ("at_default",)
    return (
        {key: value for key, value in before.items() if key not in ignored},
        {key: value for key, value in after.items() if key not in ignored},
    )


def _without_our_modules(value: Any) -> Any:
    """A built-in that has moved to another file is the same."""
    is_ours = isinstance(value, str) and value.startswith("rlblocks.") and ":" in value
    return f"rlblocks:{value.partition(':')[2]}" if is_ours else value
