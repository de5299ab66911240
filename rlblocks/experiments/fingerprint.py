"""Describes settings as JSON, so that a rerun can tell whether they have changed."""

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import math
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator

_PACKAGE = Path(__file__).parents[1]
# Lists and other objects in a closure are usually logs, which change as the function runs.
_SETTINGS = (int, float, str, tuple, dict, np.generic, functools.partial, type)


def fingerprint(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """`value` as plain data. A user's function or class brings a hash of its source files."""
    if id(value) in parents:
        return "..."
    nested = functools.partial(fingerprint, parents=(*parents, id(value)))
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        plain = nested(value.tolist())
        return plain if math.prod(value.shape) <= 100 else digest(repr(plain))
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
        keys = ("id", "kwargs", "max_episode_steps", "reward_threshold")
        return nested({key: getattr(value, key) for key in keys} | {"use": _definition(value)})
    if inspect.ismethod(value):
        return nested({"use": value.__func__, "self": value.__self__})
    if inspect.isroutine(value) or inspect.isclass(value):
        name = f"{_module_of(value)}:{getattr(value, '__qualname__', '')}"
        return nested({"use": name, **_own_source(value)}) if _is_users(value) else name
    if attrs.has(type(value)):
        return nested({"use": type(value), "state": attrs.asdict(value, recurse=False)})
    if hasattr(value, "__dict__") and not inspect.ismodule(value):
        return nested({"use": type(value), "state": vars(value)})
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def versions(factories: Iterable[Any], *packages: str) -> dict[str, str]:
    """The installed versions of `packages`, and of those that the factories come from or import."""
    modules = set(packages)
    for factory in map(_definition, factories):
        modules |= {_module_of(factory), *getattr(factory, "packages", ())}
        if _is_users(factory):
            modules |= _sources(_module_of(factory))[1]
    tops = {name.partition(".")[0] for name in modules} - {"rlblocks", *sys.stdlib_module_names}
    return {name: version for top in sorted(tops) for name, version in _distributions(top)}


@functools.cache
def own_code() -> str:
    """A hash of this package's source: any edit may change what a seed draws."""
    files = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".cpp", ".h"))
    return digest("".join(path.read_text(encoding="utf-8") for path in files))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _definition(factory: Any) -> Any:
    """The function or class behind a factory."""
    if isinstance(factory, EnvSpec):
        entry = factory.entry_point
        return load_env_creator(entry) if isinstance(entry, str) else entry
    return _definition(factory.func) if isinstance(factory, functools.partial) else factory


def _module_of(code: Any) -> str:
    return getattr(code, "__module__", None) or "builtins"


def _is_users(code: Any) -> bool:
    name = _module_of(code)
    if name.partition(".")[0] in ("rlblocks", *sys.stdlib_module_names) and name != "__main__":
        return False
    return not _is_installed(getattr(sys.modules.get(name), "__file__", None) or "")


def _is_installed(path: str) -> bool:
    folders = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
    return path.startswith((*folders, f"{_PACKAGE}{os.sep}")) or "site-packages" in path


def _own_source(code: Any) -> dict[str, Any]:
    texts = _sources(_module_of(code))[0]
    # A notebook has no file, and a lambda may stand in the part of one that is left out.
    members = vars(code).values() if inspect.isclass(code) else [code]
    for function in filter(inspect.isfunction, members):
        with contextlib.suppress(OSError):
            is_in_file = texts and function.__name__ != "<lambda>"
            texts += [] if is_in_file else [inspect.getsource(function)]
    if not inspect.isfunction(code):
        return {"source": digest("".join(texts))}
    closure = inspect.getclosurevars(code).nonlocals.items()
    uses = {k: v for k, v in closure if isinstance(v, _SETTINGS) or inspect.isfunction(v)}
    defaults = [code.__defaults__, code.__kwdefaults__]
    return {"source": digest("".join(texts)), "defaults": defaults, "uses": uses}


def _sources(module: str) -> tuple[list[str], set[str]]:
    """The code of a user's module and of their own that it imports; and its other imports."""
    texts, others, waiting = [], set(), [module]
    for name in waiting:
        path = _file_of(name)
        if not path.endswith(".py") or _is_installed(path) or not os.path.isfile(path):
            others |= {name} if path else set()
            continue
        package = name if path.endswith("__init__.py") else name.rpartition(".")[0]
        text, imports = _parsed(Path(path).read_bytes(), package)
        texts.append(text)
        waiting += [each for each in imports if each not in waiting]
    return texts, others


def _file_of(module: str) -> str:
    top = module.partition(".")[0]
    if top != module and _is_installed(path := _file_of(top)):
        return path
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None) or ""
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        return getattr(_spec_of(module), "origin", None) or ""
    return ""


def _spec_of(module: str) -> Any:
    """As `importlib.util.find_spec`, which would run the modules above this one."""
    above, _, name = module.rpartition(".")
    if not above:
        return importlib.util.find_spec(module)
    folders = getattr(_spec_of(above), "submodule_search_locations", None)
    return folders and importlib.machinery.PathFinder.find_spec(name, list(folders))


@functools.lru_cache(256)
def _parsed(source: bytes, package: str) -> tuple[str, list[str]]:
    """A file without its comments and the lists that a rerun may add to; and what it imports."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).lower().endswith("experiment"):
            node.keywords = [k for k in node.keywords if k.arg not in ("seeds", "methods")]
    return ast.unparse(tree), list(dict.fromkeys(_imports(tree, package)))


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (home, *(f"{home}.{alias.name}" for alias in node.names))


@functools.cache
def _distributions(module: str) -> list[tuple[str, str]]:
    try:
        return [(module, importlib.metadata.version(module))]
    except importlib.metadata.PackageNotFoundError:
        if not _is_installed(_file_of(module)):
            return []
        names = importlib.metadata.packages_distributions().get(module, [])
        return [(name, importlib.metadata.version(name)) for name in names]
