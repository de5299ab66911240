"""Checks of what a user typed, with the nearest match for a misspelt name."""

import difflib
import importlib
import math
import numbers
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import Any

import attrs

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


def count(value: Any, name: str, minimum: int = 1, maximum: int = _MOST) -> int:
    """`value` as an int; 1e4 is one. Raises ValueError for anything else, or out of bounds."""
    if _is_number(value) and value > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {_shown(value)}")
    if not (_is_number(value) and value >= minimum and value == int(value)):
        raise ValueError(
            f"{name} must be a whole number of at least {minimum}, got {_shown(value)}"
        )
    return int(value)


def number(value: Any, name: str, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float. Raises ValueError unless it is a finite number from `low` to `high`."""
    if not (_is_number(value) and low <= value <= high and abs(value) <= sys.float_info.max):
        kind = f"a number from {low} to {high}" if high < math.inf else "a finite number"
        kind += f" of at least {low}" if low > -math.inf and high == math.inf else ""
        raise ValueError(f"{name} must be {kind}, got {_shown(value)}")
    return float(value)


def layer_sizes(hidden: Any) -> list[int]:
    """The option `hidden` of an agent. Raises ValueError unless it lists widths within reason."""
    if not isinstance(hidden, list | tuple):
        raise ValueError(f"hidden must be a list of layer sizes, got {hidden!r}")
    return [count(size, "hidden", 1, _WIDEST_LAYER) for size in hidden]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _shown(value: Any) -> str:
    return (
        f"the text {value!r}: write a number without quotes" if type(value) is str else repr(value)
    )


def count_field(minimum: int = 1, maximum: int = _MOST, **options: Any) -> Any:
    """An attrs field that holds a count, or None if that is its default."""

    def convert(value: Any, field: Any) -> int | None:
        is_unset = value is None and field.default is None
        return None if is_unset else count(value, field.name, minimum, maximum)

    return attrs.field(converter=attrs.Converter(convert, takes_field=True), **options)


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
