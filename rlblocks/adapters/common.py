"""What several adapters share. Nothing here is public."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from rlblocks import Buffer, NStep
from rlblocks.adapters.warm_up import WarmUp

_CHUNK_BYTES = 1 << 24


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


def feedback_column(buffer: Buffer, column: str | None) -> str | None:
    """The priority column that a learner's errors go to, or None if the buffer wants none."""
    if column is None:
        return "surprise" if "surprise" in buffer.columns else None
    if column not in buffer.columns:
        raise ValueError(f"the buffer has no priority column {column!r}; it has {buffer.columns}")
    return column


def n_step_and_gamma(buffer: Buffer) -> tuple[int, float | None]:
    """(1, None) for a buffer that adds no `discount`."""
    found = [(each.n, each.gamma) for each in buffer.readers if isinstance(each, NStep)]
    return found[0] if found else (1, None)


def steps_covered(discount: torch.Tensor, gamma: float) -> torch.Tensor:
    """The k of `discount == gamma ** k`, or 1 where every k gives the same target."""
    if gamma in (0, 1):
        return torch.ones_like(discount, dtype=torch.int64)
    return torch.where(discount > 0, discount.log() / math.log(gamma), 1).round().long()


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
    """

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
        self.stream_count, self._expected = stream_count, None

    def write(self, rows: Mapping[str, Any], streams: np.ndarray) -> np.ndarray:
        """Takes arrays `[len(streams), ...]`, and returns the streams that start afresh."""
        expected = self._expected
        if expected is None:
            restarted = streams
            expected = map_leaves(
                lambda leaf: np.zeros((self.stream_count, *leaf.shape[1:]), leaf.dtype),
                rows["next_obs"],
            )
        else:
            restarted = streams[differ(rows["obs"], take(expected, streams))]
        self.warm_up.write(rows, streams, restarted)
        map_leaves(lambda kept, leaf: kept.__setitem__(streams, leaf), expected, rows["next_obs"])
        self._expected = expected
        return restarted
