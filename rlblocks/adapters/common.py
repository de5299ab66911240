"""What several adapters share. Nothing here is public."""

from __future__ import annotations

import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from rlblocks import Buffer
from rlblocks.adapters.warm_up import WarmUp

_CHUNK_BYTES = 1 << 24

# Adapters that version 0.1 pickled hold a `callers.Warner`, which had no state.
_stored = types.ModuleType("rlblocks.adapters.callers")
vars(_stored)["Warner"] = dict
sys.modules[_stored.__name__] = _stored


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` across equally nested mappings and tuples. A list is a leaf."""
    if isinstance(tree, Mapping):
        return {
            key: map_leaves(function, value, *(other[key] for other in others))
            for key, value in tree.items()
        }
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def take(tree: Any, index: Any) -> Any:
    return map_leaves(lambda leaf: leaf[index], tree)


def differ(first: Any, second: Any) -> Any:
    """Which rows `[n]` of two equally nested sets of arrays or tensors `[n, ...]` are unequal."""

    def compare(one: Any, other: Any) -> Any:
        unequal = (one != other) & ((one == one) | (other == other))  # Two NaNs are alike.
        return unequal.reshape(len(one), math.prod(one.shape[1:])).any(1)

    return functools.reduce(operator.or_, leaves(map_leaves(compare, first, second)))


def is_continuous(buffer: Any) -> bool:
    """Whether a step's `obs` is meant to be the `next_obs` of the one before."""
    return getattr(getattr(buffer, "time_fields", None), "continuous", True)


def to_numpy(leaf: Any) -> np.ndarray:
    return leaf.detach().cpu().numpy() if isinstance(leaf, torch.Tensor) else np.asarray(leaf)


def with_extra_fields(rows: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    if taken := sorted(rows.keys() & fields.keys()):
        raise ValueError(f"the extra fields {taken} would overwrite a step's own; rename them")
    return {**rows, **fields}


def per_row(value: Any, count: int) -> Any:
    """Repeats a single value `count` times; anything with an axis already has one value a row."""
    if np.ndim(value) > 0:
        return value
    if isinstance(value, torch.Tensor):
        return value.expand(count)
    return np.full(count, value, dtype=object if isinstance(value, str) else None)


def info_columns(infos: Iterable[Any], names: Iterable[str]) -> dict[str, np.ndarray]:
    """The entries `names` of each environment's info, stacked."""
    try:
        return {name: np.stack([info[name] for info in infos]) for name in names}
    except KeyError as error:
        raise ValueError(f"info_fields names {error}, which a step's info lacks") from None


def fill_in_lock_step(
    buffer: Buffer, read: Callable[[np.ndarray], dict[str, Any]], positions: np.ndarray
) -> int:
    """Copies another library's steps at `positions` `[time, streams]`, and returns their number.

    `read` gives the rows at flat positions. An episode is cut wherever an observation is not the
    one that the step before led to, and at the end.
    """
    time, width = positions.shape
    if not positions.size:
        return 0
    size = sum(np.asarray(leaf).nbytes for leaf in leaves(read(positions[0])))
    chunk = max(1, _CHUNK_BYTES // size)
    buffer.end_episode()
    for start in range(0, time, chunk):
        rows = read(positions[start : start + chunk + 1].reshape(-1))  # One more, to compare with.
        count = min(chunk, time - start) * width
        gap = np.ones(len(rows["terminated"]), dtype=bool)
        gap[:-width] = differ(
            take(rows["obs"], slice(width, None)), take(rows["next_obs"], slice(-width))
        )
        rows["truncated"] = rows["truncated"] | (gap & ~rows["terminated"])
        buffer.extend(take(rows, slice(count)), np.arange(count) % width)
    return positions.size


class EpisodeWriter:
    """Writes one step of several streams, and cuts the episodes that a step does not continue.

    SB3 and Tianshou reset their environments at the start of each training run and tell the
    buffer nothing. What gives it away is an `obs` that is not the stream's previous `next_obs`.
    Two such steps in a row are no reset, and are left to the buffer, which warns of them.
    """

    _restarted: Any = ()  # the streams that did so at the latest write

    def __init__(self, buffer: Buffer, stream_count: int) -> None:
        self.warm_up = WarmUp(buffer)
        self.stream_count = stream_count
        self._expected: Any = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "buffer" in state:  # Pickled by version 0.1.
            state["warm_up"] = WarmUp(state.pop("buffer"))
        vars(self).update(state)

    def restart(self, stream_count: int) -> None:
        """Cuts every open episode, for a new set of environments."""
        self.warm_up.buffer.end_episode()
        self.stream_count, self._expected, self._restarted = stream_count, None, ()

    def write(self, rows: Mapping[str, Any], streams: np.ndarray) -> np.ndarray:
        """Takes arrays `[len(streams), ...]`, and returns the streams that start afresh."""
        expected = self._expected
        if expected is None:
            restarted = streams
            expected = map_leaves(
                lambda leaf: np.zeros((self.stream_count, *leaf.shape[1:]), leaf.dtype),
                rows["next_obs"],
            )
        elif is_continuous(self.warm_up.buffer):
            restarted = streams[differ(rows["obs"], take(expected, streams))]
        else:
            restarted = streams[:0]
        cut = np.setdiff1d(restarted, self._restarted) if len(restarted) else restarted
        self.warm_up.write(rows, streams, cut)
        map_leaves(lambda kept, leaf: kept.__setitem__(streams, leaf), expected, rows["next_obs"])
        self._expected, self._restarted = expected, restarted
        return restarted
