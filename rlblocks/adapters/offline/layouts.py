"""How each library lays a dataset out, and what its flags mean."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from rlblocks.adapters.common import leaves, take
from rlblocks.adapters.offline.arrays import NAMES, Arrays, as_flags
from rlblocks.adapters.offline.files import entry, located
from rlblocks.adapters.offline.steps import Steps, require_rows

_OGBENCH_ONLY = {"valids", "qpos", "qvel", "button_states", "oracle_reps"}
_EPISODE_GROUP = re.compile(r"(?:demo|episode|traj|trajectory)_(\d+)")


@attrs.define
class Layouts:
    """Reads a dataset as `Steps`, and notes what its user should be warned of."""

    declared: Mapping[str, Any]
    notes: list[str] = attrs.Factory(list)
    gap_notes: list[str] = attrs.Factory(list)  # which matter only where steps are joined

    def steps(self, source: Any) -> Iterator[Steps]:
        """Raises `ValueError`, naming the episode and the key, for what it cannot read."""
        if not isinstance(source, Mapping):
            if not isinstance(source, Iterable) or hasattr(source, "read"):
                raise TypeError(
                    "a dataset must be a path, a mapping of arrays or a list of episodes, "
                    f"got {type(source).__name__}"
                )
            yield from self._listed(source)
        elif "indices" in source and "acts" in source:
            yield from self._imitation(source)
        elif (arrays := Arrays(source, self.declared)).has("action"):
            yield self._table(arrays)
        elif "data" in source and isinstance(source["data"], Mapping):  # robomimic
            yield from self.steps(source["data"])
        elif "num_episodes" in source and "columns" in source:
            yield from self._d3rlpy(source)
        elif groups := [found for name in source if (found := _EPISODE_GROUP.fullmatch(str(name)))]:
            for group in sorted(groups, key=lambda found: int(found[1])):
                with located(repr(group[0])):
                    steps = self._episode(source[group[0]], repr(group[0]))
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
            where = f"episode {getattr(episode, 'id', number)}"
            with located(where):
                steps = self._episode(_as_mapping(episode), where)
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

    def _episode(self, group: Mapping[str, Any], where: str) -> Steps:
        """One episode. Its flags may be absent, or be one value that speaks of its last step."""
        if not isinstance(group, Mapping):
            raise ValueError("it is an array, and no group of arrays")
        arrays = Arrays(group, self.declared, one_episode=True)
        arrays.require("obs", "action")
        steps = attrs.evolve(arrays.steps(), where=where)
        if "terminated" in group and np.ndim(group["terminated"]) == 0:  # as d3rlpy has it
            steps = attrs.evolve(steps, zeros_after_end=True)
        return self._cut_at_gaps(steps, expected=False)

    def _table(self, arrays: Arrays) -> Steps:
        """Many episodes, end to end."""
        names = set(arrays.names)
        plain = {"observations", "actions", "terminals"}
        extras = _OGBENCH_ONLY | {"next_observations"}
        compact = {"terminals", "valids"} <= names and not arrays.has("truncated")
        if compact or plain <= names <= plain | extras:
            return self._ogbench(arrays)
        arrays.require("obs", "action", "reward")
        if not (arrays.has("terminated") or arrays.has("ended") or arrays.has_masks()):
            arrays.require("terminated")
        steps = arrays.steps()
        marks_limits = any(map(arrays.has, ("truncated", "ended", "began"))) or arrays.has_masks()
        if "episode_terminals" in names and steps.next_obs is None:
            # d3rlpy's first format. Its reader leaves out a last episode that has no end.
            ends = np.flatnonzero(steps.terminated | steps.truncated)
            unfinished = np.arange(len(steps)) > (ends[-1] if len(ends) else len(steps))
            steps = attrs.evolve(
                steps, truncated=steps.truncated | unfinished, zeros_after_end=True
            )
        if not marks_limits and steps.next_obs is None and len(steps):
            self.notes.append(
                "the dataset has neither 'timeouts' nor 'next_observations', so episodes that hit "
                "a time limit will be joined; if none did, pass zeros as 'timeouts'"
            )
        return self._cut_at_gaps(steps, expected=not marks_limits)

    def _ogbench(self, arrays: Arrays) -> Steps:
        """`terminals` marks where a trajectory stops, and only `masks` says what is terminal."""
        arrays.require("obs", "action")
        if not _OGBENCH_ONLY & set(arrays.names):
            self.notes.append(
                "the dataset lacks 'rewards', so it is read as OGBench's: rows have no reward, and "
                "'terminals' marks where a trajectory stops"
            )
        steps, stops = arrays.steps(), arrays.flag("terminated")
        terminated = steps.terminated if arrays.has_masks() else np.zeros_like(stops)
        steps = attrs.evolve(steps, terminated=terminated, truncated=stops & ~terminated)
        if steps.next_obs is not None:
            return self._cut_at_gaps(steps, expected=False)
        last = ~arrays.flags("valids") if "valids" in arrays.names else stops
        last[-1:] = True
        return attrs.evolve(steps, terminated=terminated & ~last, only_obs=last)

    def _cut_at_gaps(self, steps: Steps, expected: bool) -> Steps:
        unmarked = steps.gaps() & ~(steps.terminated | steps.truncated)
        if unmarked.sum() > (len(steps) / 2 if expected else 0):
            self.gap_notes.append(
                f"{steps.where}{': ' * bool(steps.where)}at {unmarked.sum():,} of {len(steps):,} "
                f"steps, first at row {unmarked.argmax()}, the next observation is not the "
                "following step's, though no flag ends the episode; it was cut there"
            )
        return attrs.evolve(steps, truncated=steps.truncated | unmarked)


def _as_mapping(episode: Any) -> Mapping[str, Any]:
    """An episode of Minari, d3rlpy or imitation, or a dict."""
    if isinstance(episode, Mapping):
        return episode
    found: dict[str, Any]
    found = {name: getattr(episode, name, None) for names in NAMES.values() for name in names}
    found = {name: value for name, value in found.items() if value is not None}
    if not found:
        raise ValueError(f"it is a {type(episode).__name__}, with no observations or actions")
    parts = found.get("observations")
    if isinstance(parts, list) and np.ndim(found.get("terminated", ())) == 0:  # d3rlpy's tuples
        found["observations"] = tuple(parts)
    return found
