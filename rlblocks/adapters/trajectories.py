"""Sorts steps that come in any layout into streams, by their trajectory. Not public."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from rlblocks import Buffer
from rlblocks.adapters.common import differ, is_continuous, leaves, map_leaves, take, to_numpy
from rlblocks.adapters.discounting import spread
from rlblocks.adapters.warm_up import WarmUp

# An asynchronous collector sends one worker's steps at a time, so a trajectory that is absent from
# a batch may go on. It is cut after this many batches, or when more than this many are absent.
_PATIENCE = 1024


class TrajectoryWriter:
    """Gives each open trajectory a stream, and cuts it where a step does not follow the last."""

    def __init__(self, buffer: Buffer) -> None:
        self.warm_up = WarmUp(buffer)
        self._open: dict[int, tuple[int, int]] = {}  # A key's stream and last batch, oldest first.
        self._expected: Any = None  # By stream: the obs and trajectory id that would continue it.
        self._batches = 0

    def write(
        self, rows: dict[str, Any], keys: np.ndarray, ids: torch.Tensor, on_gap: Callable[[], None]
    ) -> torch.Tensor:
        """Adds `rows` `[n, ...]`, of which those with equal `keys` `[n]` are in time order.

        A step continues the one before if its trajectory id, in `ids`, is the same and its `obs` is
        that step's `next_obs`. `on_gap` is called if observations break within these rows.
        """
        obs, next_obs = self._compared(rows)
        starts, ends = {"obs": obs, "trajectory": ids}, {"obs": next_obs, "trajectory": ids}
        order = np.argsort(keys, kind="stable")
        goes_on = keys[order[1:]] == keys[order[:-1]]
        earlier, later = order[:-1][goes_on], order[1:][goes_on]
        first, last = order[np.r_[True, ~goes_on]], order[np.r_[~goes_on, True]]

        done = episode_ends(rows)
        gap = torch.zeros_like(done)
        if len(earlier) and (later == earlier + 1).all():  # Then no frame need be copied.
            breaks = differ(take(starts, slice(1, None)), take(ends, slice(-1)))[earlier]
        else:
            breaks = differ(take(starts, later), take(ends, earlier))
        gap[earlier] = breaks & ~done[earlier]
        if (gap[earlier] & (ids[earlier] == ids[later])).any():
            on_gap()
        rows = rows | {"truncated": rows["truncated"] | spread(gap, rows["truncated"])}

        known = np.array([key in self._open for key in keys[first].tolist()])
        streams, abandoned, still_open = self._assign(
            keys[first], first, last, to_numpy(done)[last]
        )
        cut = np.array(abandoned, dtype=np.int64)
        if self._expected is None:  # Whatever the buffer already holds does not go on here.
            self.warm_up.buffer.end_episode()
        elif known.any():
            found, wanted = take(starts, first[known]), take(self._expected, streams[known])
            broken = differ(found, map_leaves(lambda new, kept: kept.to(new.device), found, wanted))
            cut = np.r_[cut, streams[known][to_numpy(broken)]]
        written = self.warm_up.write(rows, streams[np.searchsorted(keys[first], keys)], cut)

        # Only now, so that refused steps leave a gap.
        stays = np.array([key in still_open for key in keys[first].tolist()])
        self._remember(take(ends, last[stays]), streams[stays])
        self._open, self._batches = still_open, self._batches + 1
        return written

    def follow(self, rows: dict[str, Any]) -> tuple[np.ndarray, bool]:
        """Keys for a flat batch of all environments, and whether each open trajectory goes on.

        A run of steps follows the trajectory whose last `next_obs` is its first `obs`, if no other
        run or trajectory has that observation.
        """
        (obs, next_obs), done = self._compared(rows), to_numpy(episode_ends(rows))
        breaks = np.zeros(len(done) - 1, bool)
        if leaves(obs):
            breaks = to_numpy(differ(take(obs, slice(1, None)), take(next_obs, slice(-1))))
        if len(self._open) <= 1 and not (breaks & ~done[:-1]).any():  # One environment.
            return np.full(len(done), next(iter(self._open), 0)), True
        starts = np.flatnonzero(np.r_[True, breaks | done[:-1]]).tolist()
        marks = [_fingerprint(obs, start) for start in starts]
        claims, waiting = Counter(marks), self._waiting(self._open)
        keys, fresh = np.empty(len(done), np.int64), itertools.count(max([-1, *self._open]) + 1)
        for start, stop, mark in zip(starts, [*starts[1:], len(done)], marks, strict=True):
            is_clear = len(waiting[mark]) == claims[mark] == 1
            keys[start:stop] = key = waiting[mark].pop() if is_clear else next(fresh)
            if not done[stop - 1]:
                waiting[_fingerprint(next_obs, stop - 1)].append(key)
        self._give_up(lost := self._open.keys() - keys.tolist())
        return keys, not lost

    def _compared(self, rows: dict[str, Any]) -> tuple[Any, Any]:
        """What of `obs` must be the step before's `next_obs`."""
        if not is_continuous(self.warm_up.buffer):
            return {}, {}
        return in_both(rows["obs"], rows["next_obs"])

    def _waiting(self, keys: Iterable[int]) -> dict[int, list[int]]:
        """Open trajectories, by the observation that would follow."""
        waiting = defaultdict(list)
        for key in keys:
            waiting[_fingerprint(self._expected["obs"], self._open[key][0])].append(key)
        return waiting

    def _give_up(self, keys: Iterable[int]) -> None:
        """Has the next `write` cut these open trajectories."""
        for key in keys:
            self._open[key] = self._open[key][0], self._batches - _PATIENCE - 1

    def rejoin(
        self, rows: dict[str, Any], keys: np.ndarray, goes_on: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """One key for each episode that was given several, and whether all were found.

        A step in `goes_on` `[n]` that has a new key follows the one unfinished trajectory whose
        last `next_obs` is its `obs`. If there are several, none of them goes on.
        """
        obs, next_obs = self._compared(rows)
        listed, done = keys.tolist(), episode_ends(rows).tolist()
        last = {key: place for place, key in enumerate(listed)}
        seen = set(self._open)
        waiting = self._waiting(seen - last.keys() if goes_on.any() else ())
        successor, found_all = {}, True
        for place, key in enumerate(listed):
            if goes_on[place] and key not in seen:
                candidates = waiting.pop(_fingerprint(obs, place), [])
                if len(candidates) == 1:
                    successor[candidates[0]] = key
                elif candidates:
                    found_all = False
                    self._give_up(self._open.keys() & candidates)
            seen.add(key)
            if last[key] == place and not done[place]:
                waiting[_fingerprint(next_obs, place)].append(key)
        newest: dict[int, int] = {}
        for key, later in reversed(successor.items()):
            newest[key] = newest.get(later, later)
        self._open = {newest.get(key, key): held for key, held in self._open.items()}
        return np.array([newest.get(key, key) for key in listed]), found_all

    def _assign(
        self, keys: np.ndarray, first: np.ndarray, last: np.ndarray, finished: np.ndarray
    ) -> tuple[np.ndarray, list[int], dict[int, tuple[int, int]]]:
        """Each key's stream, the streams given up on, and the trajectories that stay open."""
        present = set(keys.tolist())
        absent = [(key, held) for key, held in self._open.items() if key not in present]
        still_open = {
            key: (stream, seen)
            for key, (stream, seen) in absent[-_PATIENCE:]
            if self._batches - seen <= _PATIENCE
        }
        abandoned = [stream for key, (stream, _) in absent if key not in still_open]
        taken = {stream for stream, _ in self._open.values()}.difference(abandoned)
        free = sorted(set(range(len(taken) + len(keys))) - taken, reverse=True)
        ending: list[tuple[int, int]] = []  # Where a finished trajectory gives up its stream.
        order, streams = np.argsort(first), np.empty(len(keys), dtype=np.int64)
        columns = (column.tolist() for column in np.stack([keys, first, last, finished])[:, order])
        for place, key, start, stop, ended in zip(order.tolist(), *columns, strict=True):
            while ending and ending[0][0] < start:
                free.append(heapq.heappop(ending)[1])
            streams[place] = stream = self._open[key][0] if key in self._open else free.pop()
            if ended:
                heapq.heappush(ending, (stop, stream))
            else:
                still_open[key] = stream, self._batches
        return streams, abandoned, still_open

    def _remember(self, ends: dict[str, Any], streams: np.ndarray) -> None:
        needed = int(streams.max(initial=0)) + 1

        def put(new: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
            if len(kept) < needed:
                kept = torch.cat([kept, kept.new_zeros(needed - len(kept), *kept.shape[1:])])
            kept = kept.to(new)
            kept[streams] = new.detach()
            return kept

        kept = take(ends, slice(0)) if self._expected is None else self._expected
        self._expected = map_leaves(put, ends, kept)

    def clear(self) -> None:
        self.warm_up.clear()
        self._open, self._expected = {}, None

    def state_dict(self) -> dict[str, Any]:
        return {
            "expected": self._expected and map_leaves(torch.clone, self._expected),
            "open": [[key, at, self._batches - seen] for key, (at, seen) in self._open.items()],
            "warm_up": self.warm_up.writes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        expected, held = state["expected"], state.get("open")
        if held is None:  # Version 0.1 had one stream for each row of a batch.
            ids = expected["trajectory"].tolist() if expected else []
            keys = ids if len(set(ids)) == len(ids) else range(len(ids))
            held = [[key, stream, 0] for stream, key in enumerate(keys)]
        self._expected = expected and map_leaves(torch.clone, expected)
        self._open, self._batches = {key: (stream, -age) for key, stream, age in held}, 0
        self.warm_up.restore(state.get("warm_up"))


def _fingerprint(steps: Any, place: int) -> int:
    parts = (leaf[place].contiguous().reshape(-1).view(torch.uint8) for leaf in leaves(steps))
    return hash(tuple(to_numpy(part).tobytes() for part in parts))


def episode_ends(rows: dict[str, Any]) -> torch.Tensor:
    """bool `[n]`. With a flag for each agent, an episode ends when all have one."""
    done = rows["terminated"] | rows["truncated"]
    return done.reshape(len(done), -1).all(1)


def in_both(obs: Any, next_obs: Any) -> tuple[Any, Any]:
    """The tensors that both have."""
    if not isinstance(obs, dict):
        return (obs, next_obs) if isinstance(obs, torch.Tensor) else ({}, {})
    pairs = {key: in_both(obs[key], next_obs[key]) for key in obs if key in next_obs}
    pairs = {key: pair for key, pair in pairs.items() if leaves(pair)}
    return {k: pair[0] for k, pair in pairs.items()}, {k: pair[1] for k, pair in pairs.items()}
