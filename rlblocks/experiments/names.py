"""Checks of what a user typed, with the nearest match for a misspelt name."""

import difflib
import importlib
import numbers
import os
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import attrs


def unknown(kind: str, name: str, known: Iterable[str]) -> ValueError:
    """The error for a `name` that is not among `known`."""
    by_lower = {option.lower(): option for option in known}
    message = f"unknown {kind} {name!r}"
    if nearest := difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.5):
        message += f"; did you mean {by_lower[nearest[0]]!r}?"
    elif 0 < len(by_lower) <= 20:
        message += f"; choose from {', '.join(by_lower.values())}"
    return ValueError(message)


def count(value: Any, name: str, minimum: int = 1) -> int:
    """`value` as an int; 1e4 is one. Raises ValueError for anything else, or below `minimum`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and float(value).is_integer() and value >= minimum):
        raise ValueError(
            f"{name} must be a whole number of at least {minimum}, got {_shown(value)}"
        )
    return int(value)


def number(value: Any, name: str, low: float, high: float) -> float:
    """`value` as a float. Raises ValueError unless it is a number from `low` to `high`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        raise ValueError(f"{name} must be a number from {low} to {high}, got {_shown(value)}")
    return float(value)


def _shown(value: Any) -> str:
    return (
        f"the text {value!r}: write a number without quotes" if type(value) is str else repr(value)
    )


def count_field(minimum: int = 1, **options: Any) -> Any:
    """An attrs field that holds a count, or None if that is its default."""

    def convert(value: Any, field: Any) -> int | None:
        is_unset = value is None and field.default is None
        return None if is_unset else count(value, field.name, minimum)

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
