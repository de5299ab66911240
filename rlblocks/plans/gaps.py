"""Telling the user of gaps between steps. The rows are right either way: a gap cuts the episode.

A stream with a gap at nearly every step is often several environments that take turns. That shows
when each step's `obs` is the `next_obs` of the step a fixed number of steps before it.
"""

import collections
from typing import NamedTuple

import torch
from torch import Tensor

from rlblocks.checks import is_capturing
from rlblocks.kernels.structures import ENDS, FLAGGED, GAP, NUMBER, STREAM
from rlblocks.state.state import State
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.memory import zeros
from rlblocks.storage.nesting import Key

_CALLS = 256  # with gaps that are looked into, as random observations would pay for ever
_STEPS = 3 * 4096  # that are remembered
_LAGS = 16  # that are tried


class _Seen(NamedTuple):
    obs: float
    next_obs: float
    ends: bool
    gap: bool


class Gaps:
    def __init__(self) -> None:
        self._calls = 0
        self._seen: dict[tuple[int, int], _Seen] = {}  # by stream and number
        self._last_call: dict[int, Tensor] = {}  # on a device: by its length, its `next_obs`

    def report(self, state: State, steps: Incoming, marks: Tensor, one_stream: bool) -> None:
        """Raises `ValueError` for environments that share a stream. A device counts both."""
        frames = state.streams.frames
        alike = [key for key in frames if steps.fields[key] == steps.fields[frames[key]]]
        keys = [key for key in alike if steps.fields[key].dtype is not None] * one_stream
        if not state.on_host:
            state.faults.count("frame", marks[GAP])
            if keys and steps.count > 1 and not torch.compiler.is_dynamo_compiling():
                self._count_interleaved(state, steps, marks, keys)
            return
        if keys and self._calls < _CALLS:
            self._refuse_interleaved(state, steps, marks, keys)
        state.faults.warn_of_gap()

    def _refuse_interleaved(
        self, state: State, steps: Incoming, marks: Tensor, keys: list[Key]
    ) -> None:
        marks, stream = marks[:, -_STEPS:], int(marks[STREAM, 0])
        columns = *_hashes(state, steps, keys), marks[ENDS] == FLAGGED, marks[GAP] > 0
        places = [(stream, number) for number in marks[NUMBER].tolist()]
        new = dict(zip(places, map(_Seen, *(each.tolist() for each in columns)), strict=True))
        seen = {number: step for (s, number), step in (self._seen | new).items() if s == stream}
        if lag := _lag(seen, steps.count):
            raise ValueError(
                f"these steps are of {lag} environments in turn, all on stream {stream}: give each "
                f"its own, as in extend(rows, streams=np.arange({lag})) or add(row, stream=i)"
            )
        self._seen = dict(collections.deque((self._seen | new).items(), _STEPS))
        self._calls += 1

    def _count_interleaved(
        self, state: State, steps: Incoming, marks: Tensor, keys: list[Key]
    ) -> None:
        obs, next_obs = _hashes(state, steps, keys)
        if (earlier := self._last_call.get(obs.shape[0])) is not None:
            hits = (obs == earlier) & (marks[GAP, -_STEPS:] > 0)
            enough = hits.sum() >= max(2, 0.75 * (obs.shape[0] - 1))
            state.faults.count("interleaved", enough & (obs == earlier).all())
            earlier.copy_(next_obs)
        elif len(self._last_call) < _LAGS and not is_capturing():  # kept, as a graph may hold it
            self._last_call[obs.shape[0]] = zeros(next_obs.shape, next_obs.dtype, state.device)
            self._last_call[obs.shape[0]].copy_(next_obs)


def _hashes(state: State, steps: Incoming, keys: list[Key]) -> tuple[Tensor, Tensor]:
    """Of the last steps' `obs`, and of their `next_obs`."""

    def hashes(keys: list[Key]) -> Tensor:
        parts = [steps.tensor(key)[-_STEPS:].contiguous() for key in keys]
        return state.kernels.hash_rows(state.ledger, parts, parts[0].shape[0])

    return hashes([state.streams.frames[key] for key in keys]), hashes(keys)


def _lag(seen: dict[int, _Seen], count: int) -> int:
    """How many environments take turns in `seen`, which came in calls of `count`; or 0."""
    last = max((number for number, step in seen.items() if step.gap), default=max(seen))
    lags = sorted(last - n for n, step in seen.items() if step.next_obs == seen[last].obs)
    values = len({step.next_obs for step in seen.values()})
    for lag in [count] * (count in lags) + [lag for lag in lags if lag > 1][:_LAGS]:
        numbers = [
            n for n in range(last - max(4 * lag, 16), last + 1) if {n, n - lag} <= seen.keys()
        ]
        pairs = [(seen[n - lag], seen[n]) for n in numbers if not seen[n - lag].ends]
        hits = sum(later.gap for _, later in pairs)
        follow = all(earlier.next_obs == later.obs for earlier, later in pairs)
        # Observations that take few values follow one another by chance for a while.
        by_chance = lag != count and values < len(seen) and values ** min(len(pairs), 24) < 1e7
        if (
            lag > 1
            and follow
            and not by_chance
            and hits >= max(2 if lag == count else 4, 0.75 * (lag - 1))
        ):
            return lag
    return 0
