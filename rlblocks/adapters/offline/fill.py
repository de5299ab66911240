"""Checks a whole dataset, and then writes it to a buffer."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from rlblocks import FIFO, claims
from rlblocks.adapters.common import is_continuous, map_leaves, per_row, take, with_extra_fields
from rlblocks.adapters.observations import as_field, declared_fields
from rlblocks.adapters.offline.conventions import Conventions
from rlblocks.adapters.offline.ends import Ends
from rlblocks.adapters.offline.files import (
    as_tree,
    is_path,
    located,
    minari_folder,
    naming_file,
    opened,
)
from rlblocks.adapters.offline.layouts import Layouts
from rlblocks.adapters.offline.steps import Steps, named_leaves, read, require_rows, require_shapes
from rlblocks.checks import whole_number
from rlblocks.extras import import_extra


def fill_from_dataset(
    buffer: Any,
    dataset: Any,
    *,
    stream: int | None = None,
    dones: str | None = None,
    time_limit: float | None = None,
    dummy_first: bool | None = None,
    allow_nonfinite: bool = False,
    allow_overflow: bool = False,
    **fields: Any,
) -> int:
    """Writes a dataset's transitions, and returns how many.

    An episode ends at a flag, and wherever a step's next observation is not the following step's.
    If no observation follows an episode's last step, that step is left out and the one before it
    is marked truncated; a terminal step is kept, as its `next_obs` is not used. That is then its
    own `obs`, or zeros in d3rlpy's layouts. Unlike in D4RL's `qlearning_dataset`, a terminal step
    is also kept if it timed out or ends the data.

    Observations and actions may be nested, as dicts, tuples, HDF5 groups, keys such as
    `observations/image`, or a list of dicts. Flags may be floats, and rewards and flags may have
    shape `[n, 1]`. Rows have no `reward` if OGBench's, imitation's or an episode's data has none.

    HDF5 files are read about 16 MB of observations at a time, and the arrays of an .npz file whole.
    Files and Minari's episodes are read twice, to check and to write; an iterator is held in
    memory. Only these keys are read, in any letter case:

    - `observations`, `observation` or `obs`; each with `next_` before it, `new_obs`, `obs_next`.
    - `actions`, `action`, `acts` or `act`; `rewards`, `reward`, `rews` or `rew`.
    - Terminated: `terminals`, `terminations`, `terminated`, `terminateds`, `terminal`,
      `is_terminal`. `masks` of 0 and 1 overrules them, unless there is a key for "truncated" too.
    - Truncated: `timeouts`, `truncations`, `truncated`, `truncateds`, `timeout`.
    - Ended either way: `dones`, `done`, `dones_float`, `episode_terminals`, `is_last`.
    - Began: `episode_starts`, `is_first`, or a new `eps_id`, `episode_id`, `episode_ids` or
      `episode_index`.

    Args:
        dataset: The path of an HDF5 or .npz file, of a folder of .npz files or of a Minari folder;
            a mapping of arrays `[n, ...]`, a structured array or a `DataFrame`; or a list of
            episodes, steps or paths. Its layout is told by its keys.
        stream: By default, one that no recorder or writer holds.
        dones: `"terminated"` or `"truncated"`: what the ends are whose kind the data does not say.
        time_limit: The most steps of an episode, or `math.inf`. An episode is truncated there.
            Without `dones`, an earlier end whose kind the data does not say is terminal.
        dummy_first: Whether an episode's first action and reward are dummies, so that each later
            one led to the observation of its row. By default, only in ExORL's layout.
        allow_nonfinite: Whether to write rewards that are NaN or infinite.
        allow_overflow: Whether to write more steps than a FIFO holds, which keeps the last.
        fields: Stored with the rows. Each is one value, or has one for each row of the data.

    Raises:
        ValueError: Naming the file, episode and key, if the data is damaged, or is ambiguous
            without one of the arguments above. Nothing is written, unless the buffer refuses a
            later row; the message then says how much was.
    """
    if not isinstance(dummy_first, bool | None):
        raise TypeError(f"dummy_first must be a bool, got {dummy_first!r:.60}")
    declared = declared_fields(buffer)
    conventions = Conventions(Ends(dones, time_limit, is_continuous(buffer)), dummy_first)
    layouts, survey = Layouts(declared, conventions), _Survey(allow_nonfinite)
    with opened(dataset) as source:
        source = list(source) if isinstance(source, Iterator) else source
        # Many files, or Minari's episodes, are read twice: they need not fit in memory together.
        files = isinstance(source, list | tuple) and any(map(is_path, source))
        once = isinstance(source, Mapping | list | tuple) and not files
        with naming_file(dataset):
            parts = list(layouts.steps(source)) if once else []
            for steps in parts or layouts.steps(source):
                survey.add(steps)
            conventions.require_clear()
        if not allow_overflow:
            _require_room(buffer, survey)
        fields = {key: _for_each_row(fields[key], key, survey.rows, declared) for key in fields}
        require_rows(fields, survey.rows, f"the dataset has {survey.rows} steps")
        if stream is None:
            stream = claims.take_free(buffer, layouts)[0] or None  # Shards then spread episodes.
        else:
            claims.take(buffer, layouts, [whole_number("stream", stream, 0)])
        try:
            written = _write(buffer, parts or layouts.steps(source), survey, stream, fields)
        finally:
            claims.release(buffer, layouts)
    if hasattr(buffer, "flush"):
        buffer.flush()
    if written != survey.steps:
        raise ValueError(
            f"the dataset had {survey.steps:,} steps when it was checked, and {written:,} when it "
            "was read again and written; pass list(dataset)"
        )
    if survey.gaps and getattr(buffer, "tracks_episodes", True):
        warnings.warn(survey.gaps, stacklevel=2)
    return written


def fill_from_minari(buffer: Any, dataset: Any, **options: Any) -> int:
    """`fill_from_dataset`, which here also takes a dataset's id.

    Each extra field is one value of any shape, stored with every row. Raises `FileNotFoundError`
    for an id that is not on this machine.
    """
    if isinstance(dataset, str) and not (minari_folder(dataset) or os.path.isfile(dataset)):
        dataset = import_extra("minari", "minari").load_dataset(dataset)
    settings = fill_from_dataset.__kwdefaults__ or {}
    options |= {name: _Constant(options[name]) for name in options if name not in settings}
    return fill_from_dataset(buffer, dataset, **options)


@attrs.frozen
class _Constant:
    """One value for all rows, though it may have axes."""

    value: Any


@attrs.define
class _Survey:
    """Checks each part against the first, and counts."""

    allow_nonfinite: bool
    rows: int = 0
    steps: int = 0  # The rows that are transitions.
    episodes: int = 0
    gaps: str = ""  # Where the first episode was cut against its flags.
    dtypes: dict[str, set[Any]] = attrs.Factory(dict)  # Of each array, in all parts.
    _first: tuple[dict[str, Any], str] | None = None

    def add(self, steps: Steps) -> None:
        if not len(steps):
            return
        kept, truncated = steps.transitions()
        self._first = self._first or (steps.shapes(), steps.where)
        with located(steps.where):
            require_shapes(steps.shapes(), *self._first)
            steps.require_readable()
            if not self.allow_nonfinite:
                _require_finite(steps.reward, kept)
        for name, leaf in named_leaves({"obs": steps.obs, "action": steps.action}):
            self.dtypes.setdefault(name, set()).add(leaf.dtype)
        self.rows += len(steps)
        self.steps += int(kept.sum())
        self.episodes += int((kept & (steps.terminated | truncated)).sum())
        if not self.gaps and len(gaps := steps.unmarked_gaps):
            self.gaps = (
                f"{steps.where}{': ' * bool(steps.where)}at {len(gaps):,} of {len(steps):,} "
                f"steps, first at row {gaps[0]}, the next observation is not the following "
                "step's, though no flag ends the episode; it was cut there. If the two differ on "
                "purpose, give the buffer time_fields=TimeFields(continuous=False)"
            )

    def widened(self, tree: Any, name: str) -> Any:
        """In a dtype that fits every part: one episode may hold ints, and another floats."""
        names = (path for path, _ in named_leaves(tree, name))

        def widen(leaf: np.ndarray) -> np.ndarray:
            found = self.dtypes[next(names)]
            return leaf.astype(np.result_type(*found)) if len(found) > 1 else leaf

        return map_leaves(widen, tree)


def _require_finite(reward: np.ndarray | None, kept: np.ndarray) -> None:
    if reward is None or reward.dtype.kind != "f":
        return
    if (odd := kept & ~np.isfinite(reward).reshape(len(kept), -1).all(1)).any():
        raise ValueError(
            f"the reward of step {odd.argmax()} is {reward[odd.argmax()]}, which is not finite; "
            "mend it, or pass allow_nonfinite=True to write it as it is"
        )


def _require_room(buffer: Any, survey: _Survey) -> None:
    """Other policies are there to choose among more rows than they hold."""
    if not isinstance(getattr(buffer, "eviction", None), FIFO):
        return
    needed = survey.steps
    if needed + survey.episodes > buffer.capacity:
        needed += survey.episodes * _stores_first_frames(buffer)
    if needed > buffer.capacity:
        raise ValueError(
            f"the dataset's {survey.steps:,} steps need a capacity of {needed:,}, and the buffer's "
            f"is {buffer.capacity:,}; raise it, or pass allow_overflow=True to keep only the last"
        )


def _stores_first_frames(buffer: Any) -> bool:
    """Whether each episode takes one more slot, as with frame stacks that are joined on read."""
    stacks = any(getattr(reader, "stacks_frames", False) for reader in buffer.readers or ())
    crosses = getattr(getattr(buffer, "sampler", None), "ends", None) == "cross"
    if not stacks or crosses or not is_continuous(buffer):
        return False
    try:
        next(iter(getattr(buffer, "episodes", tuple)()), None)  # A writer does not say.
    except ValueError:  # joined on write
        return False
    return True


def _for_each_row(value: Any, name: str, count: int, declared: Mapping[str, Any]) -> Any:
    def repeated(leaf: Any) -> np.ndarray:
        once = np.array([leaf], object if isinstance(leaf, str) else None)
        return np.broadcast_to(once, (count, *once.shape[1:]))

    if isinstance(value, _Constant):
        return map_leaves(repeated, value.value)
    value = list(value) if isinstance(value, tuple) and len(value) == count else value
    value = map_leaves(lambda leaf: leaf if isinstance(leaf, list) else per_row(leaf, count), value)
    return as_tree(value, name, declared.get(name))


def _write(
    buffer: Any, parts: Iterable[Steps], survey: _Survey, stream: int | None, fields: dict[str, Any]
) -> int:
    declared, written, passed = declared_fields(buffer), 0, 0
    try:
        for steps in parts:
            chunks = steps.chunks()
            for span in steps.spans():
                place = (
                    f"{steps.where}{', ' * bool(steps.where)}rows {span.start} to {span.stop - 1}"
                )
                with located(place):
                    rows, kept = next(chunks)
                    for name in "obs", "action", "next_obs":
                        rows[name] = survey.widened(rows[name], name.removeprefix("next_"))
                    extra = read(fields, slice(passed + span.start, passed + span.stop))
                    rows = with_extra_fields(rows, map_leaves(np.array, extra))
                    rows = rows if kept.all() else take(rows, kept)
                    rows = {name: as_field(rows[name], declared.get(name), True) for name in rows}
                with located(place, ValueError):
                    if not written:
                        buffer.end_episode(stream or 0)
                    if kept.any():
                        buffer.extend(rows, stream)
                written += int(kept.sum())
            passed += len(steps)
    except BaseException as error:
        if written:
            buffer.end_episode(stream or 0)
            if type(error) is ValueError:
                raise ValueError(f"{error} (the {written:,} steps before were written)") from error
        raise
    return written
