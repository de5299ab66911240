"""The steps of real agents: what each adds, and how it wants its rows read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import cycle
from typing import Any

import numpy as np
import torch

from benchmarks.workloads import Rows

GAMMA = 0.99
REACHED = 0.05  # the distance from a goal
_IN_CACHE = 2**20  # bytes


@dataclass(frozen=True)
class Agent:
    """A step adds a row from each stream, `calls` times, and then samples once.

    The experience repeats every `period` steps, and the streams' episodes end at different times.
    A row's action is its number within the period, so that a sampled row tells where it is from.
    """

    shape: tuple[int, ...]  # of an observation: float32 if a vector, else uint8
    capacity: int
    sampled: int
    episode: int
    streams: int = 1
    calls: int = 1
    stack: int = 1
    n_step: int = 1
    length: int = 1  # of a slice, whose steps have no next_obs; `sampled` then counts slices
    prioritized: bool = False
    episodes_a_period: int = 1
    tasks: int = 0
    frames: Any = field(default=None, compare=False)  # [period, streams, ...], in place of noise

    @property
    def period(self) -> int:
        return self.episode * self.episodes_a_period

    @property
    def steps_held(self) -> int:
        return self.capacity // self.streams

    @cached_property
    def observations(self) -> np.ndarray:
        """[count, streams, ...], used in turn: few enough to stay in cache, as new rows do."""
        if self.frames is not None:
            return self.frames
        random, pixels = np.random.default_rng(0), len(self.shape) > 1
        most = max(10, _IN_CACHE // (self.streams * np.prod(self.shape) * (1 if pixels else 4)))
        size = max(n for n in range(1, most + 1) if self.period % n == 0), self.streams, *self.shape
        if pixels:
            return random.integers(256, size=size, dtype=np.uint8)
        return random.standard_normal(size, dtype=np.float32)

    @cached_property
    def priorities(self) -> torch.Tensor:
        """Stand in for a learner's errors."""
        return torch.rand(self.sampled, generator=torch.Generator().manual_seed(0)) + 0.01

    def ages(self, times: np.ndarray) -> np.ndarray:
        """[times, streams]: how many steps of its episode came before each."""
        head_starts = np.arange(self.streams) * self.episode // self.streams
        return (times[:, None] + head_starts) % self.episode

    def obs(self, times: np.ndarray, stacked: bool = False) -> np.ndarray:
        """[times, streams, ...]; if `stacked`, as Gymnasium's frame stacking wrapper gives them."""
        pool = self.observations
        if not stacked or self.stack == 1:
            return pool[times % len(pool)]
        back = np.minimum(np.arange(self.stack)[::-1], self.ages(times)[..., None])
        return pool[(times[:, None, None] - back) % len(pool), np.arange(self.streams)[:, None]]

    def small_fields(self, times: np.ndarray) -> Rows:
        """All but the observations, [times, streams, ...]."""
        numbers = times[:, None] % self.period * self.streams + np.arange(self.streams)
        discrete = len(self.shape) == 2
        rows = {
            "action": numbers if discrete else numbers[..., None].repeat(6, -1).astype(np.float32),
            "reward": (numbers * 0.618034 % 1).astype(np.float32),
            "terminated": self.ages(times) == self.episode - 1,
            "truncated": np.zeros(numbers.shape, bool),
        }
        return rows | ({"task": numbers % self.tasks} if self.tasks else {})

    def rows(self, times: np.ndarray, stacked: bool = False) -> Rows:
        """Every field, [times, streams, ...]."""
        rows = {"obs": self.obs(times, stacked), **self.small_fields(times)}
        return rows | ({"next_obs": self.obs(times + 1, stacked)} if self.length == 1 else {})

    def history(self, stacked: bool = False) -> Rows:
        """The steps that a full buffer holds when the feed begins."""
        return self.rows(np.arange(-self.steps_held, 0), stacked)

    def filling(self, stacked: bool = False) -> Iterator[Rows]:
        """Periods [period, streams, ...] that fill a buffer and wrap it, before the feed begins."""
        rows = self.rows(np.arange(self.period), stacked)
        return (
            rows for _ in range((self.steps_held + self.stack + self.n_step) // self.period + 1)
        )

    def feed(
        self, prepare: Callable[[Rows], Any] = dict, stacked: bool = False, squeeze: bool = True
    ) -> Iterator[Any]:
        """Each call's rows, for ever. `prepare` renames them, outside the timing.

        A single row comes as Gymnasium gives it (no first axis, Python scalars) if `squeeze`.
        """
        shared: dict[tuple[int, bytes], np.ndarray] = {}

        @cache
        def obs(time: int) -> np.ndarray:
            times = np.array([time])
            depths = self.ages(times).clip(max=(self.stack - 1) * stacked)
            key = time % len(self.observations), depths.tobytes()
            return shared.setdefault(key, self.obs(times, stacked)[0])

        small, steps = self.small_fields(np.arange(self.period)), []
        for time in range(self.period):
            rows = {"obs": obs(time), **{name: values[time] for name, values in small.items()}}
            rows |= {"next_obs": obs(time + 1)} if self.length == 1 else {}
            if squeeze and self.streams == 1:
                rows = {k: v[0] if v.ndim > 1 else v.item() for k, v in rows.items()}
            steps.append(prepare(rows))
        return cycle(steps)


@dataclass(frozen=True)
class Goals:
    """An arm that is told a goal. A step adds one row and samples rows with hindsight goals."""

    capacity: int = 100_000
    sampled: int = 256
    length: int = 50  # of an episode, which a time limit ends

    @staticmethod
    def compute_reward(achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        """For every contender, in the form that Gymnasium-Robotics has."""
        return (np.linalg.norm(achieved - desired, axis=-1) < REACHED) - np.float32(1)

    def episode(self) -> Rows:
        """[length, ...]"""
        random, count = np.random.default_rng(0), self.length
        states = {
            "observation": random.random((count + 1, 25), np.float32),
            "achieved_goal": random.random((count + 1, 3), np.float32),
            "desired_goal": np.full((count + 1, 3), 2, np.float32),
        }
        return {
            "obs": {name: values[:-1] for name, values in states.items()},
            "action": random.random((count, 4), np.float32),
            "reward": np.full(count, -1, np.float32),
            "next_obs": {name: values[1:] for name, values in states.items()},
            "terminated": np.zeros(count, bool),
            "truncated": np.arange(count) == count - 1,
        }


AGENTS = {
    "Atari DQN": Agent((84, 84), 10_000, 32, episode=500, calls=4, stack=4),
    "Rainbow": Agent((84, 84), 10_000, 32, 500, calls=4, stack=4, n_step=3, prioritized=True),
    "n-step DQN": Agent((17,), 50_000, 32, episode=200, n_step=3),
    "FastTD3": Agent((48,), 262_144, 8192, episode=100, streams=1024, n_step=3),
    "Dreamer": Agent((64, 64, 3), 10_000, 16, episode=500, calls=2, length=64),
}
LIFELONG = Agent((17,), 20_000, 256, episode=200, streams=8, tasks=4)
