"""Writes a buffer's episodes as a Minari dataset."""

import itertools
import shutil
import string
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rlblocks import Batch
from rlblocks.adapters.common import map_leaves, to_numpy
from rlblocks.adapters.observations import STEP_FIELDS, rows_that_differ
from rlblocks.adapters.offline.files import located
from rlblocks.adapters.offline.steps import named_leaves, read, require_rows, require_shapes
from rlblocks.extras import import_extra

_LONGEST_TEXT = 1 << 16


def save_to_minari(episodes: Any, dataset_id: str, *, env: Any = None, **options: Any) -> Any:
    """Writes episodes as a new Minari dataset on this machine, and returns the `MinariDataset`.

    Images are stored without loss. Other fields than a step's own go to `infos`, `[steps, ...]`.
    An episode that is still open ends with a truncation. So does one with a gap, whose rest
    becomes a new episode.

    Args:
        episodes: A buffer that has `episodes()`, or an iterable of what that yields: a `Batch` or
            dict with `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`, each
            `[steps, ...]`.
        dataset_id: Such as `"cartpole/random-v0"`.
        env: The environment or its id, single or vector, which gives the spaces. Without it they
            are the widest `Box` or `Text` that fits each array, also for discrete actions.
        options: For `minari.create_dataset_from_buffers`, such as `author` or `jpeg_encoding`.

    Raises:
        ValueError: If the id is taken, there is no step, or an episode lacks a field, holds an
            object other than text, or does not fit the spaces. No dataset is left behind.
    """
    minari = import_extra("minari", "minari")
    if not dataset_id.rpartition("-v")[2].isdigit():
        raise ValueError(f"a Minari id ends in its version, as 'name-v0' does; got {dataset_id!r}")
    minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    pieces = _pieces(episodes.episodes() if hasattr(episodes, "episodes") else episodes)
    if (first := next(pieces, None)) is None:
        raise ValueError("there is no step to save")
    options = {"jpeg_encoding": False} | _environment(env) | options
    for name, field in ("observation_space", "obs"), ("action_space", "action"):
        if options.get(name) is None:
            options[name] = _widest_space(first[field])
        options[name] = _storable(options[name])
        shapes = {key: leaf.shape[1:] for key, leaf in named_leaves(first[field], field)}
        require_shapes(shapes, _shapes(options[name], field), f"the {name}")
    buffers = (_episode_buffer(minari, piece) for piece in itertools.chain([first], pieces))
    folder = minari.storage.get_dataset_path(dataset_id)
    if folder.exists():
        raise ValueError(
            f"the Minari dataset {dataset_id!r} exists, in {folder}; choose another id"
        )
    try:
        return minari.create_dataset_from_buffers(dataset_id, buffers, **options)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _pieces(episodes: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Runs of steps that follow one another: Minari stores each observation once."""
    expected = None
    for number, episode in enumerate(episodes):
        with located(f"episode {number}"):
            rows = _arrays(episode.fields if isinstance(episode, Batch) else episode)
            shapes = {name: leaf.shape[1:] for name, leaf in named_leaves(rows)}
            if not len(rows["reward"]):
                continue
            expected = expected or shapes
            require_shapes(shapes, expected, "the first episode")
        ends = rows["terminated"] | rows["truncated"]
        ends[-1] = True
        ends[:-1] |= rows_that_differ(
            read(rows["next_obs"], slice(-1)), read(rows["obs"], slice(1, None))
        )
        rows["truncated"] = rows["truncated"] | (ends & ~rows["terminated"])
        for start, stop in itertools.pairwise([0, *np.flatnonzero(ends) + 1]):
            yield read(rows, slice(start, stop))


def _arrays(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, Mapping):
        raise TypeError(f"an episode must be a Batch or a dict, got {type(fields).__name__}")
    if missing := [name for name in STEP_FIELDS if name not in fields]:
        raise ValueError(f"Minari needs the fields {missing}; the steps have {list(fields)}")
    rows = map_leaves(_array, fields)
    for name, leaf in named_leaves(rows):
        if leaf.dtype == object and not all(isinstance(item, str) for item in leaf):
            raise ValueError(f"{name!r} holds objects, and Minari stores only numbers and text")
    _require_plain_keys(rows)
    count = len(rows["reward"])
    require_rows(rows, count, f"'reward' has {count}")
    for name in "terminated", "truncated":
        if rows[name].size != count:
            raise ValueError(f"Minari takes one {name!r} a step, got {list(rows[name].shape)}")
        rows[name] = rows[name].reshape(-1).astype(bool)
    return rows


def _array(leaf: Any) -> np.ndarray:
    widen = isinstance(leaf, torch.Tensor) and leaf.dtype == torch.bfloat16
    array = to_numpy(leaf.float() if widen else leaf)
    return array.astype(object) if array.dtype.kind == "U" else array


def _require_plain_keys(tree: Any) -> None:
    if isinstance(tree, Mapping | tuple):
        for key, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            if "/" in str(key):
                raise ValueError(f"Minari cannot read back the key {key!r}, which has a slash")
            _require_plain_keys(part)


def _episode_buffer(minari: Any, rows: dict[str, Any]) -> Any:
    def column(leaf: np.ndarray) -> Any:
        return leaf.tolist() if leaf.dtype == object else leaf

    def with_last(obs: np.ndarray, next_obs: np.ndarray) -> Any:
        return column(np.concatenate([obs, next_obs[-1:]]))

    return minari.data_collector.EpisodeBuffer(
        observations=map_leaves(with_last, rows["obs"], rows["next_obs"]),
        actions=map_leaves(column, rows["action"]),
        rewards=rows["reward"],
        terminations=rows["terminated"],
        truncations=rows["truncated"],
        infos={name: map_leaves(column, rows[name]) for name in rows if name not in STEP_FIELDS},
    )


def _environment(env: Any) -> dict[str, Any]:
    """Minari's arguments for it. Minari itself takes no vector environment and no `Recorder`."""
    gymnasium = import_extra("gymnasium", "minari")
    if env is None:
        return {}
    if isinstance(env, str | gymnasium.envs.registration.EnvSpec):
        with gymnasium.make(env) as made:
            return _environment(made)
    names = "observation_space", "action_space"
    spaces = {name: getattr(env, f"single_{name}", getattr(env, name)) for name in names}
    while not isinstance(env, gymnasium.Env) and hasattr(env, "env"):
        env = env.env
    env = getattr(env, "envs", [env])[0]
    return spaces | ({"env": env} if isinstance(env, gymnasium.Env) else {})


def _widest_space(values: Any) -> Any:
    spaces = import_extra("gymnasium", "minari").spaces
    if isinstance(values, Mapping):
        return spaces.Dict({key: _widest_space(part) for key, part in values.items()})
    if isinstance(values, tuple):
        return spaces.Tuple(map(_widest_space, values))
    if values.dtype == object:
        characters = frozenset(string.printable).union(*values)
        return spaces.Text(_LONGEST_TEXT, min_length=0, charset=characters)
    low, high = (0, 1) if values.dtype == bool else (-np.inf, np.inf)
    if values.dtype.kind in "iu":
        low, high = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    return spaces.Box(low, high, values.shape[1:], values.dtype)


def _storable(space: Any) -> Any:
    """As the `Recorder` stores its keys. Text of any kind becomes `Text`, which Minari knows."""
    spaces = import_extra("gymnasium", "minari").spaces
    if isinstance(space, spaces.Dict):
        return spaces.Dict({str(key): _storable(part) for key, part in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_storable, space))
    if space.dtype is not None and space.dtype.kind == "U" and not isinstance(space, spaces.Text):
        return _widest_space(np.empty(0, object))
    return space


def _shapes(space: Any, name: str) -> dict[str, tuple[int, ...]]:
    if (parts := getattr(space, "spaces", None)) is None:
        return {name: space.shape or ()}
    named = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
    return {k: v for key, part in named for k, v in _shapes(part, f"{name}/{key}").items()}
