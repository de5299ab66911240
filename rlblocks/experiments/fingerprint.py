"""Describes settings as JSON, so that a rerun can tell whether they have changed."""

import functools
import hashlib
import inspect
import math
import os
import sysconfig
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec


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
    if str(code.__module__).partition(".")[0] in ("rlblocks", "builtins"):
        return True
    path = getattr(inspect.getmodule(code), "__file__", None) or ""
    folders = (sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
    return inspect.isbuiltin(code) or path.startswith(tuple(folders))


def _definition(code: Any) -> dict[str, Any]:
    if not inspect.isfunction(code):
        members = {k: v for k, v in vars(code).items() if not k.startswith("__") or callable(v)}
        return {"bases": getattr(code, "__bases__", ()), "members": _settings_among(members)}
    used = inspect.getclosurevars(code)
    return {
        "code": _hash(_instructions(code.__code__)),
        "defaults": [code.__defaults__, code.__kwdefaults__],
        "uses": _settings_among({**used.globals, **used.nonlocals}),
    }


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
    return {k: v for k, v in values.items() if isinstance(v, kinds) or inspect.isfunction(v)}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
