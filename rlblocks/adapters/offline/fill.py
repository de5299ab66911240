"""Checks a whole dataset, and then writes it to a buffer."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from rlblocks.adapters.common import map_leaves, per_row, with_extra_fields
from rlblocks.adapters.observations import as_field, declared_fields
from rlblocks.adapters.offline.files import as_tree, located, minari_folder, opened
from rlblocks.adapters.offline.layouts import Layouts
from rlblocks.adapters.offline.steps import Steps, read, require_rows, require_shapes
from rlblocks.checks import warn
from rlblocks.extras import import_extra


def fill_from_dataset(buffer: Any, dataset: Any, *, stream: int = 0, **fields: Any) -> int:
    """Writes a dataset's transitions, and returns how many. Warns if the buffer holds fewer.

    `dataset` is the path of an HDF5 or .npz file or of a Minari folder, a mapping of arrays
    `[n, ...]`, or a list of episodes. The layouts of D4RL, d3rlpy, robomimic, OGBench, imitation
    and Minari are told by their keys. Each of `fields` is one value, or has one for each step.

    An episode ends at a flag, and wherever a step's next observation is not the following step's.
    If no observation follows an episode's last step, that step is left out and the one before it
    is marked truncated; a terminal step is kept, as its `next_obs` is not used.

    Raises:
        ValueError: Naming the episode and the key, if an array is missing or has another length or
            shape, or a flag is neither 0 nor 1. Nothing is written, unless `dataset` is an iterator
            or the buffer refuses a later row; the message then says how much was.
    """
    return _fill(buffer, dataset, stream, fields, {})


def fill_from_d4rl(buffer: Any, arrays: Any, *, stream: int = 0, **fields: Any) -> int:
    """`fill_from_dataset`, for D4RL's arrays or file.

    They are `observations` and `actions` `[n, ...]`, `rewards` and `terminals` `[n]` or `[n, 1]`,
    and perhaps `timeouts` and `next_observations`.
    """
    return _fill(buffer, arrays, stream, fields, {})


def fill_from_minari(buffer: Any, dataset: Any, *, stream: int = 0, **fields: Any) -> int:
    """`fill_from_dataset`, for a `MinariDataset`, some of its episodes, its folder or its id.

    Each of `fields` is one value of any shape, stored with every row. An episode that just stops
    is marked truncated. Raises `FileNotFoundError` for an id that is not on this machine.
    """
    if isinstance(dataset, str) and not (minari_folder(dataset) or os.path.isfile(dataset)):
        dataset = import_extra("minari", "minari").load_dataset(dataset)
    return _fill(buffer, dataset, stream, {}, fields)


def _fill(
    buffer: Any, dataset: Any, stream: int, fields: dict[str, Any], constants: dict[str, Any]
) -> int:
    declared = declared_fields(buffer)
    layouts = Layouts(declared)
    with opened(dataset) as source:
        parts: Iterable[Steps] = _checked(layouts.steps(source), layouts.notes)
        if isinstance(source, Iterator):
            fields, constants = {}, constants | _one_value_each(fields)
        else:
            # Minari's episodes are read twice, so that they need not fit in memory together.
            if isinstance(source, Mapping | list):
                parts = list(parts)
            count = sum(map(len, parts))
            parts = parts if isinstance(parts, list) else Layouts(declared).steps(source)
            fields = {key: _for_each_step(fields[key], key, count, declared) for key in fields}
            require_rows(fields, count, f"the dataset has {count} steps")
        written = _write(buffer, parts, stream, fields, constants)
    if hasattr(buffer, "flush"):
        buffer.flush()
    notes = layouts.notes + layouts.gap_notes[:1] * getattr(buffer, "tracks_episodes", True)
    if isinstance(buffer, Sized) and len(buffer) < written:
        notes.append(
            f"{written:,} steps were written, but the buffer holds only {len(buffer):,}; "
            "raise its capacity to keep them all"
        )
    for note in notes:
        warn(note)
    return written


def _for_each_step(value: Any, name: str, count: int, declared: Mapping[str, Any]) -> Any:
    value = list(value) if isinstance(value, tuple) and len(value) == count else value
    value = map_leaves(lambda leaf: leaf if isinstance(leaf, list) else per_row(leaf, count), value)
    return as_tree(value, name, declared.get(name))


def _one_value_each(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in fields.items():
        if np.ndim(value):
            raise ValueError(f"for {name!r} to have a value for each step, pass a list of episodes")
    return fields


def _checked(parts: Iterable[Steps], notes: list[str]) -> Iterator[Steps]:
    """Those with steps, each held against the first."""
    first, odd_rewards = None, False
    for steps in filter(len, parts):
        first = first or steps
        with located(steps.where):
            require_shapes(steps.shapes(), first.shapes(), first.where)
        if steps.reward is not None and steps.reward.dtype.kind == "f" and not odd_rewards:
            rows = np.nonzero(~np.isfinite(steps.reward))[0]
            if odd_rewards := len(rows) > 0:
                place = f"row {rows[0]}{' of ' * bool(steps.where)}{steps.where}"
                notes.append(f"the dataset has rewards that are not finite, first at {place}")
        yield steps


def _write(
    buffer: Any,
    parts: Iterable[Steps],
    stream: int,
    fields: dict[str, Any],
    constants: dict[str, Any],
) -> int:
    declared, written, passed = declared_fields(buffer), 0, 0
    try:
        for steps in parts:
            chunks = steps.chunks()
            for span in steps.spans():
                place = f"rows {span.start} to {span.stop - 1}"
                with located(f"{steps.where}, {place}" if steps.where else place):
                    rows, kept = next(chunks)
                    extra = read(fields, slice(passed + span.start, passed + span.stop))
                    rows = with_extra_fields(rows, extra | _repeated(constants, len(kept)))
                    rows = {name: as_field(rows[name], declared.get(name), True) for name in rows}
                    if not written:
                        buffer.end_episode(stream)
                    buffer.extend(rows, stream, mask=None if kept.all() else kept)
                written += int(kept.sum())
            passed += len(steps)
    except BaseException as error:
        if written:
            buffer.end_episode(stream)
            if type(error) is ValueError:
                raise ValueError(f"{error} (the {written:,} steps before were written)") from error
        raise
    return written


def _repeated(values: dict[str, Any], count: int) -> dict[str, Any]:
    return map_leaves(lambda value: np.repeat([value], count, axis=0), values)
