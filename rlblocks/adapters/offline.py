"""Fills a buffer from a recorded dataset, with its episodes intact."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rlblocks.adapters.common import differ, map_leaves, per_row, with_extra_fields
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    from rlblocks import Buffer

__all__ = ["fill_from_d4rl", "fill_from_minari"]

_CHUNK_ROWS = 4096  # Bounds the copies made of a dataset that lives on disk.


def fill_from_minari(buffer: Buffer, dataset: Any, *, stream: int = 0, **fields: Any) -> int:
    """Writes every episode of a Minari dataset, and returns the number of steps written.

    `dataset` is a `MinariDataset`, some of its episodes, or the id of one on this machine. Each of
    `fields` is one value, stored with every row. An episode that just stops is marked truncated.
    """
    if isinstance(dataset, str):
        dataset = import_extra("minari", "minari").load_dataset(dataset)
    written = 0
    for episode in dataset:
        count = len(episode.rewards)
        if count == 0:
            continue
        terminated = np.asarray(episode.terminations, dtype=bool)
        truncated = np.array(episode.truncations, dtype=bool)
        truncated[-1] |= ~terminated[-1]
        obs = map_leaves(_text_as_objects, episode.observations)
        rows = {
            "obs": map_leaves(lambda leaf: leaf[:-1], obs),
            "action": map_leaves(_text_as_objects, episode.actions),
            "reward": episode.rewards,
            "next_obs": map_leaves(lambda leaf: leaf[1:], obs),
            "terminated": terminated,
            "truncated": truncated,
        }
        extra = map_leaves(lambda value, n=count: np.repeat([value], n, axis=0), fields)
        rows = with_extra_fields(rows, extra)
        buffer.end_episode(stream)
        buffer.extend(rows, stream)
        written += count
    return written


def fill_from_d4rl(
    buffer: Buffer, arrays: Mapping[str, Any], *, stream: int = 0, **fields: Any
) -> int:
    """Writes D4RL-style arrays (or an open HDF5 file), and returns the number of steps written.

    `arrays` has `observations` and `actions` `[n, ...]`, `rewards` and `terminals` `[n]` or
    `[n, 1]`, and may have `timeouts` and `next_observations`. Each of `fields` is one number, or
    has shape `[n, ...]`.

    Without `next_observations`, the last step before a timeout or the end of the data has no known
    outcome: it is left out, and the step before it is marked truncated. A terminal step is kept,
    with its own observation as `next_obs`. Without `timeouts`, an episode is cut wherever
    `next_observations[i]` is not `observations[i + 1]`.

    Raises:
        ValueError: Before anything is written, if an array is missing or has another length, or a
            flag is neither 0 nor 1.
    """
    required = ("observations", "actions", "rewards", "terminals")
    if missing := [name for name in required if name not in arrays]:
        raise ValueError(f"the dataset lacks {missing}; it has {list(arrays)}")
    known = (*required, "timeouts", "next_observations")
    arrays = {name: arrays[name] for name in known if name in arrays}  # An .npz reads at each [].
    count = len(arrays["rewards"])
    fields = {name: per_row(value, count) for name, value in fields.items()}
    for name, array in [*arrays.items(), *fields.items()]:
        if len(array) != count:
            raise ValueError(f"{name!r} has {len(array)} rows, but 'rewards' has {count}")
    if count == 0:
        return 0

    obs, next_obs = arrays["observations"], arrays.get("next_observations")
    terminated = _flags(arrays, "terminals")
    truncated = _timeouts(arrays) & ~terminated
    truncated[-1] = ~terminated[-1]
    kept = np.ones(count, dtype=bool)
    if next_obs is None:
        kept = ~truncated
        truncated = np.append(truncated[1:], False) & ~terminated
    columns = {
        "obs": obs,
        "action": arrays["actions"],
        "reward": _column(arrays, "rewards"),
        "next_obs": obs if next_obs is None else next_obs,
        "terminated": terminated,
        "truncated": truncated,
    }
    columns = with_extra_fields(columns, fields)

    buffer.end_episode(stream)
    for start in range(0, count, _CHUNK_ROWS):
        span = slice(start, start + _CHUNK_ROWS)
        rows = {name: np.asarray(column[span]) for name, column in columns.items()}
        if next_obs is None:
            ahead = np.asarray(obs[start : span.stop + 1])
            following = np.arange(len(rows["obs"])) + ~terminated[span]
            rows["next_obs"] = ahead[np.minimum(following, len(ahead) - 1)]
        buffer.extend(rows, stream, mask=kept[span])
    return int(kept.sum())


def _text_as_objects(leaf: Any) -> Any:
    return np.array(leaf, dtype=object) if isinstance(leaf, list) else leaf


def _column(arrays: Mapping[str, Any], name: str) -> np.ndarray:
    column = np.asarray(arrays[name])
    if column.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name!r} must have shape [n] or [n, 1], got {list(column.shape)}")
    return column.reshape(-1)


def _flags(arrays: Mapping[str, Any], name: str) -> np.ndarray:
    column = _column(arrays, name)
    if len(odd := column[(column != 0) & (column != 1)]):
        raise ValueError(f"{name!r} must hold only 0 and 1, but holds {odd[0]}")
    return column.astype(bool)


def _timeouts(arrays: Mapping[str, Any]) -> np.ndarray:
    if "timeouts" in arrays:
        return _flags(arrays, "timeouts")
    cuts = np.zeros(len(arrays["rewards"]), dtype=bool)
    if "next_observations" not in arrays:
        warnings.warn(
            "the dataset has neither 'timeouts' nor 'next_observations', so episodes that hit a "
            "time limit will be joined; if none did, pass zeros as 'timeouts'",
            stacklevel=3,
        )
        return cuts
    obs, next_obs = arrays["observations"], arrays["next_observations"]
    for start in range(0, len(cuts) - 1, _CHUNK_ROWS):
        stop = min(start + _CHUNK_ROWS, len(cuts) - 1)
        reached, resumed = next_obs[start:stop], obs[start + 1 : stop + 1]
        cuts[start:stop] = differ(np.asarray(reached), np.asarray(resumed))
    return cuts
