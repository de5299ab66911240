"""How each library lays its episodes out."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import attrs
import numpy as np

from rlblocks.adapters.common import leaves, take
from rlblocks.adapters.offline.arrays import NAMES, Arrays, as_flags
from rlblocks.adapters.offline.conventions import Conventions
from rlblocks.adapters.offline.files import entry, is_path, located, naming_file, opened, stacked
from rlblocks.adapters.offline.steps import Steps, require_rows

_EPISODE_GROUP = re.compile(r"(?:demo|ep|episode|traj|trajectory)?_?(\d+)")


@attrs.define
class Layouts:
    """Finds a dataset's tables or episodes, and reads each as `Steps`."""

    declared: Mapping[str, Any]
    conventions: Conventions

    def steps(self, source: Any, of_many: bool = False) -> Iterator[Steps]:
        """Raises `ValueError`, naming the episode and the key, for what it cannot read."""
        if not isinstance(source := _by_column(source), Mapping):
            if not isinstance(source, Iterable) or hasattr(source, "read"):
                raise TypeError(
                    "a dataset must be a path, a mapping of arrays or a list of episodes, "
                    f"got {type(source).__name__}"
                )
            yield from self._listed(source)
        elif "indices" in source and "acts" in source:
            yield from self._imitation(source)
        elif (arrays := Arrays(source, self.declared)).has("action"):
            # A file among many that marks no ends is one episode.
            alone = of_many and not (arrays.has_flags() or arrays.has("episode"))
            yield self._episode(source, "") if alone else self.conventions.table(arrays)
        elif "steps" in source:
            yield self._episode(source, "")
        elif "data" in source and isinstance(source["data"], Mapping):  # robomimic
            yield from self.steps(source["data"])
        elif "num_episodes" in source and "columns" in source:
            yield from self._d3rlpy(source)
        elif groups := {m: name for name in source if (m := _EPISODE_GROUP.fullmatch(str(name)))}:
            for group in sorted(groups, key=lambda found: int(found[1])):
                with located(repr(group[0])):
                    steps = self._episode(source[groups[group]], repr(group[0]), group[0])
                yield steps
        else:
            arrays.require("obs", "action")

    def _listed(self, episodes: Iterable[Any]) -> Iterator[Steps]:
        remaining, number = iter(episodes), 0
        while True:
            with located(f"episode {number}"):  # Minari reads an episode when it is asked for
                episode = next(remaining, remaining)
            if episode is remaining:
                return
            if is_path(episode):
                with opened(episode) as file, located(str(episode)):
                    for steps in self.steps(file, of_many=True):
                        yield attrs.evolve(steps, where=f"{episode} {steps.where}".strip())
            else:
                where = f"episode {getattr(episode, 'id', number)}"
                with located(where), naming_file(episode):
                    steps = self._episode(_as_mapping(episode), where, getattr(episode, "name", ""))
                yield steps
            number += 1

    def _d3rlpy(self, file: Mapping[str, Any]) -> Iterator[Steps]:
        for number in range(int(np.asarray(file["num_episodes"]))):
            episode = {}
            with located(f"episode {number}"):
                for name in "observations", "actions", "rewards", "terminated":
                    key = f"{name}_{number}"
                    parts: list[Any] = []
                    while f"{key}_{len(parts)}" in file:
                        parts.append(file[f"{key}_{len(parts)}"])
                    if not parts and key not in file:
                        raise ValueError(f"the file lacks {key!r}")
                    episode[name] = tuple(parts) or file[key]
                steps = self._episode(episode, f"episode {number}")
            yield steps

    def _imitation(self, file: Mapping[str, Any]) -> Iterator[Steps]:
        """Episodes end at `indices`, and each has one more observation than actions."""
        arrays = Arrays(file, self.declared)
        arrays.require("obs", "terminated")
        obs, steps = arrays.field("obs"), {"acts": arrays.field("action")}
        if arrays.has("reward"):
            steps["rews"] = arrays.field("reward")
        count = len(leaves(steps)[0])
        edges = [0, *np.asarray(entry(file, "indices")).astype(int).reshape(-1), count]
        if (np.diff(edges) < 0).any():
            raise ValueError(f"'indices' must rise from 0 to {count}, the rows of 'acts'")
        episodes, key = len(edges) - 1, arrays.keys("terminated")[0]
        terminal = as_flags(entry(file, key), key)
        require_rows(steps, count, f"'acts' has {count}")
        require_rows({key: terminal}, episodes, f"'indices' marks {episodes} episodes")
        needed = count + episodes
        require_rows({"obs": obs}, needed, f"{count} steps in {episodes} episodes need {needed}")
        for number in range(episodes):
            start, stop = edges[number : number + 2]
            episode = take(steps, slice(start, stop)) | {"terminal": terminal[number]}
            episode["obs"] = take(obs, slice(start + number, stop + number + 1))
            yield self._episode(episode, f"episode {number}")

    def _episode(self, group: Any, where: str, name: Any = "") -> Steps:
        """One episode. Its flags may be absent, or be one value that speaks of its last step."""
        if not isinstance(group := _by_column(group), Mapping):
            raise ValueError("it is an array, and no group of arrays")
        if "steps" in group and not Arrays(group, self.declared).has("action"):  # RLDS
            group = group["steps"]
            if isinstance(group, Iterable) and not isinstance(group, Mapping):
                group = stacked(rows, "steps") if (rows := list(group)) else {}
            if not isinstance(group, Mapping):
                raise ValueError("'steps' must be a dict of arrays, or a dict for each step")
        arrays = Arrays(group, self.declared, one_episode=True)
        robomimic = "states" in group or re.search(r"(^|/)demo_\d+$", str(name))
        steps = self.conventions.episode(arrays, "terminated" if robomimic else None)
        d3rlpy = "terminated" in group and np.ndim(group["terminated"]) == 0
        return attrs.evolve(steps, where=where, zeros_after_end=d3rlpy)


def _by_column(source: Any) -> Any:
    """A dict for a `DataFrame`, a `TensorDict`, a structured array or a sequence of steps."""
    if hasattr(source, "columns") and hasattr(source, "iloc"):
        return dict(source.items())
    if isinstance(source, Mapping) and hasattr(source, "to_dict"):
        return source.to_dict()
    if names := getattr(getattr(source, "dtype", None), "names", None):
        return {name: source[name] for name in names}
    if isinstance(source, Sequence) and source and _is_one_step(_by_name(source[0])):
        return stacked(list(map(_by_name, source)), "the steps")
    return source


def _by_name(step: Any) -> Any:
    return step._asdict() if hasattr(step, "_asdict") else step


def _is_one_step(item: Any) -> bool:
    """Whether it has one reward, where an episode has an array of them."""
    keys = {str(key).lower(): key for key in (item.keys() if isinstance(item, Mapping) else ())}
    reward = next((item[keys[name]] for name in NAMES["reward"] if name in keys), None)
    return isinstance(reward, Real) or getattr(reward, "shape", None) == ()


def _as_mapping(episode: Any) -> Mapping[str, Any]:
    """An episode of Minari, d3rlpy, imitation or RLlib, or any table."""
    if isinstance(episode := _by_column(episode), Mapping):
        return episode
    if hasattr(episode, "get_observations"):  # RLlib's
        return {
            "obs": episode.get_observations(),
            "actions": episode.get_actions(),
            "rewards": episode.get_rewards(),
            "terminateds": episode.is_terminated,
        }
    found: dict[str, Any]
    found = {name: getattr(episode, name, None) for names in NAMES.values() for name in names}
    found = {name: value for name, value in found.items() if value is not None}
    if not found:
        raise ValueError(f"it is a {type(episode).__name__}, with no observations or actions")
    parts = found.get("observations")
    if isinstance(parts, list) and np.ndim(found.get("terminated", ())) == 0:  # d3rlpy's tuples
        found["observations"] = tuple(parts)
    return found
