"""Nested rows as flat dicts. A top-level field's key is its name, a nested one's is its path."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from rlblocks.checks import not_among

Key = str | tuple[str | int, ...]
"""A str names an entry of a mapping, an int a position in a tuple."""

_LEAVES = {np.ndarray, Tensor, float, int, bool, np.float32, np.bool_}  # faster than asking Mapping
_BRANCHES = dict, tuple, Mapping
_FLAT = {str}
_DEEPEST = 100


class MissingFieldError(KeyError, ValueError):
    """A block asked for a field or column that is not there."""

    def __init__(self, name: Any, known: Iterable[str] = ()) -> None:
        super().__init__(name, list(known))
        self.name = name

    def __str__(self) -> str:
        return not_among("field or column", *self.args)


def path(key: Key) -> tuple[Any, ...]:
    return (key,) if isinstance(key, str) else key


def root(key: Key) -> str:
    return path(key)[0]


def label(key: Key) -> str:
    return repr(".".join(map(str, path(key))))


def renamed(key: Key, name: str) -> Key:
    """`key` under another top-level name."""
    return name if isinstance(key, str) else (name, *key[1:])


def is_flat(keys: Iterable[Key]) -> bool:
    """Whether none of the keys is of a nested field."""
    return _FLAT.issuperset(map(type, keys))


def names(keys: Iterable[Key]) -> list[str]:
    found: list[Any] = list(keys)
    return found if is_flat(found) else list(dict.fromkeys(map(root, found)))


def keys_under(name: str, keys: Iterable[Key]) -> tuple[Key, ...]:
    """Raises `MissingFieldError` if there are none."""
    found = tuple(key for key in keys if root(key) == name)
    if not found:
        raise MissingFieldError(name, names(keys))
    return found


def flatten(
    tree: Any,
    is_leaf: Callable[[Key, Any], bool],
    above: tuple[Any, ...] = (),
    positions: bool = False,
) -> dict[Key, Any]:
    """Raises `TypeError` for a name that is not a str, and `ValueError` for an empty part.

    With `positions`, an inner mapping may stand for some positions of a tuple.
    """
    if len(above) > _DEEPEST:
        raise ValueError(
            f"field {label(above[:3])} contains itself, or is nested more than {_DEEPEST} deep"
        )
    flat: dict[Key, Any] = {}
    is_tuple = isinstance(tree, tuple)
    for name, value in enumerate(tree) if is_tuple else tree.items():
        if not (type(name) is str or is_tuple or isinstance(name, str) or (positions and above)):
            raise TypeError(f"field names must be strings, got {label((*above, name))}")
        key: Any = (*above, name) if above else name
        if type(value) in _LEAVES or not isinstance(value, _BRANCHES) or is_leaf(key, value):
            flat[key] = value
        elif not (parts := flatten(value, is_leaf, path(key), positions)):
            raise ValueError(f"field {label(key)} is empty: leave it out, or declare it an object")
        else:
            flat |= parts
    return flat


def nest(flat: Mapping[Key, Any]) -> dict[str, Any]:
    tree: dict[Any, Any] = {}
    tuples = False
    for key, value in flat.items():
        if isinstance(key, str):
            tree[key] = value
            continue
        node, tuples = tree, tuples or 0 in key
        for name in key[:-1]:
            node = node.get(name) or node.setdefault(name, {})
        node[key[-1]] = value
    return {name: _with_tuples(value) for name, value in tree.items()} if tuples else tree


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    parts = {name: _with_tuples(value) for name, value in node.items()}
    return tuple(parts[i] for i in range(len(parts))) if 0 in parts else parts
