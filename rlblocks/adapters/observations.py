"""Observations and actions, from the forms that environments give to those that buffers take."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rlblocks import Ragged
from rlblocks.adapters.common import differ, leaves, map_leaves, to_numpy

STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_NESTED = (dict, tuple)
_UNCHANGING = (int, float, str, bytes, np.number, np.bool_, type(None))


def declared_fields(buffer: Any) -> Mapping[str, Any]:
    """The `fields=` that a buffer was built with."""
    return getattr(buffer, "declared_fields", None) or {}


def is_object(declared: Any) -> bool:
    """Whether values of this field differ in their shapes, and so travel as objects."""
    named = isinstance(declared, str) and declared == "object"
    return declared is object or named or isinstance(declared, Ragged)


def declared_part(declared: Any, key: Any) -> Any:
    """What is declared of one entry of a dict, or one position of a tuple."""
    if isinstance(declared, Mapping):
        return declared.get(key)
    if isinstance(declared, tuple) and isinstance(key, int) and key < len(declared):
        return declared[key]
    return None


def object_array(items: Any) -> np.ndarray:
    """`[len(items)]`, even where the items are sequences themselves."""
    return np.fromiter(items, object, len(items))


def copied(value: Any) -> Any:
    """A copy of the same types, without gradients, that later steps cannot change."""
    if isinstance(value, _UNCHANGING):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.copy()
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(copied, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(copied, value))
    if isinstance(value, Mapping):
        if kind not in (dict, OrderedDict):
            with contextlib.suppress(TypeError, RuntimeError):  # a view, or tensors with gradients
                return copy.deepcopy(value)
        parts = {key: copied(part) for key, part in value.items()}
        return OrderedDict(parts) if kind is OrderedDict else parts
    return copy.deepcopy(value)


def as_columns(value: Any, space: Any, declared: Any) -> Any:
    """A vector environment's batch with an array or tensor `[num_envs, ...]` at every leaf.

    Gymnasium batches a graph, a text or a sequence as a tuple with one item an environment. Only
    `space`, that of one environment if it is known, tells such a tuple from a `Tuple`'s parts.
    """
    if isinstance(value, np.ndarray | torch.Tensor):
        return value
    spaces: Any = getattr(space, "spaces", None)
    if isinstance(value, Mapping):
        spaces = spaces if isinstance(spaces, Mapping) else {}
        return {
            key: as_columns(part, spaces.get(key), declared_part(declared, str(key)))
            for key, part in value.items()
        }
    if not isinstance(value, tuple | list):
        return np.asarray(value) if hasattr(value, "__array__") else value
    if not any(kind.__name__ == "Tuple" for kind in type(space).__mro__):  # `OneOf` has parts too
        is_text = value and isinstance(value[0], str)
        if is_text or is_object(declared) or getattr(space, "shape", ()) is None:
            return object_array(value)
        if space is not None or isinstance(value, list):
            tensors = value and all(map(torch.is_tensor, value))
            return torch.stack(list(value)) if tensors else np.array(value)
        spaces = [None] * len(value)
    parts = enumerate(zip(value, spaces, strict=True))
    return tuple(as_columns(*pair, declared_part(declared, index)) for index, pair in parts)


def as_field(value: Any, declared: Any, batched: bool) -> Any:
    """`value` with strings for keys, but whole where it is declared as `object`."""
    if not isinstance(value, _NESTED):
        return value
    if is_object(declared):
        return object_array(unbatched(value)) if batched else value
    if isinstance(value, tuple):
        parts = (as_field(v, declared_part(declared, i), batched) for i, v in enumerate(value))
        return tuple(parts) if type(value) is tuple else value
    named = {
        str(key): as_field(part, declared_part(declared, str(key)), batched)
        for key, part in value.items()
    }
    if len(named) < len(value):
        raise ValueError(f"the keys {list(value)} are stored as strings, and two would be alike")
    return named


def unbatched(columns: Any) -> list[Any]:
    """One dict or tuple for each row."""
    count = len(leaves(columns)[0])
    return [map_leaves(lambda leaf, row=row: leaf[row], columns) for row in range(count)]


def rows_that_differ(first: Any, second: Any) -> np.ndarray:
    """bool `[n]` for two equally nested sets of columns `[n, ...]`, which may hold objects."""

    def compare(one: Any, other: Any) -> np.ndarray:
        if one.dtype == object or other.dtype == object:
            return ~np.fromiter(map(_alike, one, other), bool, len(one))
        if isinstance(one, np.ndarray) and one.dtype.kind == other.dtype.kind == "f":
            coarser = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
            one, other = one.astype(coarser, copy=False), other.astype(coarser, copy=False)
        return to_numpy(differ(one, other))

    return np.any(leaves(map_leaves(compare, first, second)), axis=0)


def _alike(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_alike(one[key], other[key]) for key in one)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(_alike, one, other))
    if isinstance(one, np.ndarray | torch.Tensor | float):
        one, other = to_numpy(one)[None], to_numpy(other)[None]
        if one.dtype == object:
            return _alike(one.tolist(), other.tolist())
        return one.shape == other.shape and not differ(one, other)[0]
    if type(one) is type(other) and hasattr(one, "__dict__"):  # its `==` may ask for identity
        return one is other or _alike(vars(one), vars(other))
    return bool(np.all(one == other))
