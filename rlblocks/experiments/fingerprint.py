"""Describes settings as JSON, so that a rerun can tell whether they have changed."""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import math
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import attrs
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

SCHEME = 2  # Raised when a fingerprint comes to reach more code.


def fingerprint(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """`value` as plain data. A user's function or class brings a hash of its code."""
    if id(value) in parents:
        return "..."
    nested = functools.partial(fingerprint, parents=(*parents, id(value)))
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        plain = nested(value.tolist())
        return plain if math.prod(value.shape) <= 100 else _hash(repr(plain))
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): nested(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [nested(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(nested, value), key=repr)
    if isinstance(value, functools.partial):
        return nested({"use": value.func, "args": value.args, "options": value.keywords})
    if isinstance(value, EnvSpec):
        keys = ("id", "entry_point", "kwargs", "max_episode_steps", "reward_threshold")
        return nested({key: getattr(value, key) for key in keys})
    if inspect.ismethod(value):
        return nested({"use": value.__func__, "self": value.__self__})
    if inspect.isroutine(value) or inspect.isclass(value):
        name = f"{value.__module__}:{value.__qualname__}"
        return name if _is_installed(value) else nested({"use": name, **_definition(value)})
    if attrs.has(type(value)):
        return nested({"use": type(value), "state": attrs.asdict(value, recurse=False)})
    if hasattr(value, "__dict__") and not inspect.ismodule(value):
        return nested({"use": type(value), "state": vars(value)})
    return repr(value)


def _is_installed(code: Any) -> bool:
    module = code if inspect.ismodule(code) else inspect.getmodule(code)
    name = code.__name__ if inspect.ismodule(code) else code.__module__
    if str(name).partition(".")[0] in ("rlblocks", *sys.builtin_module_names):
        return True
    path = getattr(module, "__file__", None) or ""
    return inspect.isbuiltin(code) or path.startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


def _definition(code: Any) -> dict[str, Any]:
    if not inspect.isfunction(code):
        members = {k: v for k, v in vars(code).items() if _is_written(k, v)}
        return {"bases": getattr(code, "__bases__", ()), "members": _settings_among(members)}
    return {
        "code": _hash(_instructions(code.__code__)),
        "source": _source(code),
        "python": sys.implementation.cache_tag,
        "defaults": [code.__defaults__, code.__kwdefaults__],
        "uses": _settings_among(_reached(code)),
    }


def _is_written(name: str, member: Any) -> bool:
    """False for what Python itself puts in a class, which differs between its versions."""
    return not name.startswith("__") or (callable(member) and "annotate" not in name)


def _source(function: Any) -> str | None:
    """A hash of the text, which unlike the bytecode outlasts a new version of Python."""
    try:
        lines = inspect.getsourcelines(function.__code__)[0]
    except (OSError, SyntaxError):
        # What `dataclass` generates follows from the class's other members.
        return "generated" if function.__name__.startswith("__") else None
    return _hash(repr([line.rstrip() for line in lines if line.strip()[:1] not in ("", "#")]))


def _reached(function: Any) -> dict[str, Any]:
    """What a function may read: its closure, its globals, and names in the user's own modules."""
    steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
    names = [name for code in _nested(function.__code__) for name in code.co_names]
    loaded = (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    found = {name: function.__globals__[name] for name in loaded if name in function.__globals__}
    found |= inspect.getclosurevars(function).nonlocals
    for step in steps:
        if step.opname == "IMPORT_NAME":
            found |= _own_modules(step.argval, function.__globals__.get("__package__"))
    waiting, seen = list(found.items()), set()
    for path, value in waiting:
        if inspect.ismodule(value) and value not in seen and not _is_installed(value):
            seen.add(value)
            members = {f"{path}.{name}": vars(value)[name] for name in names if name in vars(value)}
            found |= members
            waiting += members.items()
    return found


def _own_modules(name: str, package: str | None) -> dict[str, Any]:
    """The user's module that a function imports in its body, where it may not have run yet."""
    for full in (name, f"{package}.{name}".rstrip(".")) if package else (name,):
        # An import that fails here fails in the run too, with a better message.
        with contextlib.suppress(ImportError, ValueError, AttributeError):
            top = importlib.util.find_spec(full.partition(".")[0])
            path = top and (top.origin or next(iter(top.submodule_search_locations or ()), None))
            if path and os.path.isabs(path) and not path.startswith(_installed_folders()):
                return {full: importlib.import_module(full)}
    return {}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for item in code.co_consts:
        if inspect.iscode(item):
            yield from _nested(item)


def _instructions(code: Any) -> str:
    # Unlike source text, this exists in a notebook or a shell, and ignores comments.
    constants = [
        _instructions(item) if inspect.iscode(item) else repr(fingerprint(item))
        for item in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))


def _settings_among(values: Mapping[str, Any]) -> dict[str, Any]:
    # Lists and other objects that a function reaches are usually logs, which change as it runs.
    kinds = (int, float, str, tuple, dict, np.generic, functools.partial, type)
    values = {name: _undecorated(value) for name, value in values.items()}
    return {k: v for k, v in values.items() if isinstance(v, kinds) or inspect.isfunction(v)}


def _undecorated(value: Any) -> Any:
    """The function inside a static method, a property or a cache."""
    if isinstance(value, property):
        return (value.fget, value.fset)
    if isinstance(value, functools.cached_property | functools.partialmethod):
        return value.func
    if isinstance(value, staticmethod | classmethod):
        return _undecorated(value.__func__)
    if callable(value) and not (inspect.isfunction(value) or inspect.isclass(value)):
        return getattr(value, "__dict__", {}).get("__wrapped__", value)
    return value


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
