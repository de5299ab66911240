"""TorchRL's groups of agents, each with its own reward and flags. Not public.

A step's rewards lie side by side in one vector, each with the flags of its nearest level, so that
the buffer sums each until its own agent terminates. `OUTCOME` keeps the nested entries of the last
step covered, and so the shapes to which the vector returns.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rlblocks.adapters.common import with_extra_fields
from rlblocks.adapters.discounting import spread

Path = tuple[str, ...]
OUTCOME, STEPS = "next_outcome", "steps_to_next_obs"
FLAGS = ("done", "terminated", "truncated")


def by_path(tree: dict[str, Any], above: Path = ()) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    for key, value in tree.items():
        path = (*above, key)
        found |= by_path(value, path) if isinstance(value, dict) else {path: value}
    return found


def nested(entries: dict[Path, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*above, name), value in entries.items():
        level = tree
        for key in above:
            level = level.setdefault(key, {})
        level[name] = value
    return tree


def paths_of(entries: dict[Path, Any], *names: str) -> list[Path]:
    """At every level. An environment's `info` may use the same names for other things."""
    return sorted(path for path in entries if path[-1] in names and "info" not in path)


def has_groups(after: dict[str, Any]) -> bool:
    return any(len(path) > 1 for path in paths_of(by_path(after), "reward", *FLAGS))


def pop_flags(entries: dict[Path, Any], level: Path, labelled: bool) -> tuple[Tensor, Tensor]:
    """`terminated` and `truncated`, of a level that has one to three of TorchRL's flags."""
    done, terminated, flagged = (entries.pop((*level, name), None) for name in FLAGS)
    if flagged is None:
        flagged = torch.zeros_like(terminated if done is None else done)
    if done is None:
        return torch.zeros_like(flagged) if terminated is None else terminated, flagged
    terminated = done if terminated is None else terminated
    # TorchRL's trainers set `truncated` alone, on steps whose episodes go on, when they flatten a
    # batch. Where the batch tells its trajectories apart, only `done` ends one.
    return terminated, (done & ~terminated) | (flagged & done if labelled else flagged)


def group_rows(root: dict[str, Any], after: dict[str, Any], labelled: bool) -> dict[str, Any]:
    """Steps `[n]` with `reward`, `terminated` and `truncated` as `[n, rewards]`."""
    before, outcome = by_path(root), by_path(after)
    levels = sorted({path[:-1] for path in paths_of(outcome, *FLAGS)})
    rewards = {path: outcome[path] for path in paths_of(outcome, "reward")}
    if not (levels and rewards):
        raise ValueError('the steps lack a "reward" or a "done" under "next", in any group')
    flags = {level: pop_flags(outcome, level, labelled) for level in levels}
    if () not in flags:
        terminated = _everywhere([one for one, _ in flags.values()])
        over = _everywhere([one | other for one, other in flags.values()])
        flags[()] = terminated, over & ~terminated
    shared = [path for path in outcome if path in before and path not in rewards]
    obs, next_obs = ({path: part.pop(path) for path in shared} for part in (before, outcome))
    for level, pair in flags.items():
        outcome[(*level, "terminated")], outcome[(*level, "truncated")] = pair
    terminated, truncated = (_beside_rewards(outcome, name, 1) for name in FLAGS[1:])
    over = (flags[()][0] | flags[()][1]).reshape(-1, 1)  # The environment resets, whoever lives.
    rows = {
        "obs": nested(obs),
        "reward": torch.cat([each.reshape(len(each), -1) for each in rewards.values()], 1),
        "next_obs": nested(next_obs),
        "terminated": terminated,
        "truncated": truncated | (over & ~terminated),
        OUTCOME: nested(outcome),
    }
    return with_extra_fields(rows, nested(before))


def truncated_alone(rows: dict[str, Any]) -> Tensor:
    """bool `[n]`: the steps at which an agent runs out of time while another goes on."""
    outcome, before = by_path(rows[OUTCOME]), by_path(rows)
    for path in paths_of(outcome, "truncated"):
        if (earlier := before.get((*path[:-1], "done"))) is not None:
            outcome[path] = outcome[path] & ~earlier
    newly = _beside_rewards(outcome, "truncated", 1) & ~rows["terminated"]
    return newly.any(1) & ~(rows["terminated"] | rows["truncated"]).all(1)


def after_an_agents_end(rows: dict[str, Any]) -> Tensor | None:
    """bool `[n]`: the steps that begin with an agent done. None if agents have no own flags."""
    before = by_path(rows)
    flags = [before[path].flatten(1) for path in paths_of(before, "done") if len(path) > 1]
    return torch.cat(flags, 1).any(1) if flags else None


def group_entries(fields: dict[str, Any], stopped: Tensor | None) -> dict[str, Any]:
    """Rows of `group_rows`, or n-step sums of them, in TorchRL's layout.

    `stopped`, shaped like `reward`, says which agents terminated within the steps covered.
    """
    outcome, vector = by_path(fields.pop(OUTCOME)), fields.pop("reward")
    axes = vector.ndim - 1
    over = (fields.pop("terminated") | fields.pop("truncated")).all(-1, keepdim=True)
    own = _beside_rewards(outcome, "terminated", axes) | _beside_rewards(outcome, "truncated", axes)
    at_root = (outcome[("terminated",)] | outcome[("truncated",)]).reshape(over.shape)
    cut = over & ~own.all(-1, keepdim=True) & ~at_root
    start = 0
    for path in paths_of(outcome, "reward"):
        shape, flag = outcome[path].shape, (*path[:-1], "terminated")
        part = slice(start, start := start + math.prod(shape[axes:]))
        outcome[path] = vector[..., part].reshape(shape)
        # The last step need not repeat an agent's flag.
        if stopped is not None and flag in outcome:
            outcome[flag] = outcome[flag] | _like(stopped[..., part].reshape(shape), outcome[flag])
    before = by_path(fields.pop("obs"))
    after = by_path(fields.pop("next_obs")) | outcome
    for *level, _ in paths_of(outcome, "terminated"):
        terminated, truncated = (outcome[(*level, name)] for name in FLAGS[1:])
        truncated = truncated | (spread(cut, truncated) & ~terminated)
        after[(*level, "truncated")] = truncated
        after[(*level, "done")] = terminated | truncated
    root_flags = {(name,): torch.zeros_like(after[("done",)]) for name in FLAGS}
    return nested(by_path(fields) | before | root_flags) | {"next": nested(after)}


def _beside_rewards(outcome: dict[Path, Any], name: str, axes: int) -> Tensor:
    """The flag `name` of each reward's nearest level: `[*rows, rewards]`, with `axes` of rows."""
    parts = []
    for path in paths_of(outcome, "reward"):
        candidates = ((*path[:depth], name) for depth in reversed(range(len(path))))
        flag = outcome[next(each for each in candidates if each in outcome)]
        parts.append(_like(flag, outcome[path]).flatten(axes))
    return torch.cat(parts, -1)


def _like(flag: Tensor, other: Tensor) -> Tensor:
    """Repeated over the agents or objectives that `other` has more; of fewer, all must have it."""
    if flag.numel() < other.numel():
        return spread(flag, other)
    return flag.reshape(*other.shape, -1).all(-1)


def _everywhere(flags: list[Tensor]) -> Tensor:
    return torch.cat([each.reshape(len(each), -1) for each in flags], 1).all(1, keepdim=True)
