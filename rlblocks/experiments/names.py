"""Checks of what a user typed, with the nearest match for a misspelt name."""

import difflib
import importlib
import os
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from rlblocks.checks import whole_number

_MOST = 10**12  # more steps, rows or episodes than any run could reach
_WIDEST_LAYER = 2**15


def unknown(kind: str, name: str, known: Iterable[str]) -> ValueError:
    """The error for a `name` that is not among `known`."""
    by_lower = {option.lower(): option for option in known}
    message = f"unknown {kind} {name!r}"
    if nearest := difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.5):
        message += f"; did you mean {by_lower[nearest[0]]!r}?"
    elif 0 < len(by_lower) <= 20:
        message += f"; choose from {', '.join(by_lower.values())}"
    return ValueError(message)


def count(name: str, value: Any, least: int = 1, most: int = _MOST) -> int:
    """`whole_number`, for which 1e4 is one too, with an upper bound."""
    is_whole = isinstance(value, float) and value.is_integer()
    if (number := whole_number(name, int(value) if is_whole else value, least)) > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value!r:.30}")
    return number


def layer_sizes(hidden: Any) -> list[int]:
    """The option `hidden` of an agent. Raises ValueError unless it lists widths within reason."""
    if not isinstance(hidden, list | tuple):
        raise ValueError(f"hidden must be a list of layer sizes, got {hidden!r}")
    return [count("hidden", size, 1, _WIDEST_LAYER) for size in hidden]


def function_option(name: str, value: Any) -> Callable[..., Any] | None:
    """An option that is a function or None. A file gives it as "module:function"."""
    if isinstance(value, str) and ":" in value:
        return import_callable(value)
    if not (value is None or callable(value)):
        raise ValueError(f"{name} must be a function or 'module:function', got {value!r}")
    return value


def import_module(name: str) -> Any:
    """The module called `name`. Raises ValueError if there is none."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        nearby = (module.name for module in pkgutil.iter_modules([os.getcwd()]))
        raise unknown("module", name, nearby) from None


def import_callable(path: str) -> Callable[..., Any]:
    """The function or class at `"module:name"`. Raises ValueError if there is none."""
    module_name, _, name = path.partition(":")
    module = import_module(module_name)
    found = getattr(module, name, None)
    if not callable(found):
        known = (key for key, value in vars(module).items() if callable(value))
        raise unknown(f"function in {module_name}:", name, known)
    return found
