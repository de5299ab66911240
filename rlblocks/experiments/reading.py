"""Reads an experiment from a TOML file, or from the name of a built-in curriculum."""

import os
import re
import sys
import tomllib
from pathlib import Path
from typing import Any

import attrs

from rlblocks.experiments.curricula import CURRICULA
from rlblocks.experiments.experiment import Experiment, from_table
from rlblocks.experiments.methods import is_only_options, parse_agent
from rlblocks.experiments.names import unknown

_DEEPEST = 32


def load_experiment(source: str | os.PathLike[str], **changes: Any) -> Experiment:
    """The built-in curriculum or TOML file `source`, with `changes` to its settings.

    Options of the same agent merge with those already there. A file's folder joins `sys.path`, so
    that "module:function" finds a module beside it. Raises ValueError or TypeError for a missing
    or bad file, or a bad setting.
    """
    if source in CURRICULA:
        return from_table(Experiment, _merged(CURRICULA[str(source)], changes))
    path = Path(source).expanduser()
    if not path.exists() or path.is_dir():
        nearby = map(str, path.parent.glob("*.toml"))
        raise unknown("curriculum or file", str(source), [*CURRICULA, *nearby])
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        return from_table(Experiment, _merged(_extend(_parse(path)), changes))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except TypeError as error:
        raise TypeError(f"{path}: {error}") from error


def _extend(table: dict[str, Any]) -> dict[str, Any]:
    """Fills in what the file leaves out from the curriculum that it names, if any."""
    known = [*attrs.fields_dict(Experiment), "curriculum"]
    for key in table:
        if key not in known:
            raise unknown("key", key, known)
    name = table.pop("curriculum", None)
    if name is not None and str(name) not in CURRICULA:
        raise unknown("curriculum", name, CURRICULA)
    base, agent = CURRICULA.get(name, {}), table.get("agent", {})
    is_default = is_only_options(agent)
    if strays := [key for key in known if is_default and key in agent and key != "device"]:
        raise ValueError(f"{strays[0]!r} is not an agent key: move it above the first [section]")
    return _merged(base, table)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`changes` over `base`. An agent's options merge, unless the change names another agent."""
    if "tasks" in changes:  # Orders name the tasks that they came with.
        base = {key: value for key, value in base.items() if key != "orders"}
    merged = {**base, **changes}
    if "agent" in base and "agent" in changes:
        was, now = parse_agent(base["agent"]), changes["agent"]
        if is_only_options(now):
            merged["agent"] = attrs.evolve(was, options={**was.options, **now})
        elif (now := parse_agent(now)).factory is was.factory:
            merged["agent"] = attrs.evolve(now, options={**was.options, **now.options})
    return merged


def _parse(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("not UTF-8: save the file as UTF-8") from None
    try:
        table = tomllib.loads(text, parse_float=_number)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1] if found else text.rstrip().split("\n")[-1]
        raise ValueError(f"not valid TOML: {error}: {line.strip()[:200]!r}{_hint(line)}") from None
    except RecursionError:
        table = None
    if table is None or _nests_deeper(table, _DEEPEST):
        raise ValueError(f"lists and tables may be nested at most {_DEEPEST} deep")
    return table


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(part, levels - 1) for part in parts)


def _number(text: str) -> int | float:
    """1e4 is an int, so that it serves as a count in anybody's options."""
    value = float(text)
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):  # Much of the world writes thousands so.
        raise ValueError(f"{text} is ambiguous: write {text.replace('.', '')} or {value:.0f}")
    return (
        int(value) if "e" in text.lower() and value.is_integer() and abs(value) < 2**53 else value
    )


def _hint(line: str) -> str:
    for pattern, hint in (
        ("\0", "save the file as UTF-8"),
        ("[\u2018\u2019\u201c\u201d]", 'use straight quotes (")'),
        ("[\u00a0\u200b\ufeff]", "it has a no-break or zero-width space: type it again"),
        ("^```", "remove the Markdown fence"),
        (r"=\s*\d+[, ]\d", "write numbers as 10000, 10_000 or 0.5, and lists in [brackets]"),
        (r"=\s*(True|False|TRUE|FALSE)\b", "write true or false in lower case"),
        (r"=\s*[A-Za-z]", "put text in quotes"),
    ):
        if re.search(pattern, line):
            return f"; {hint}"
    return ""
