"""What a training loop asks of a buffer, and the data that every contender is fed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import torch

ALPHA, BETA = 0.6, 0.4
_BLOCK_BYTES = 2**24

Rows = dict[str, Any]
Step = Callable[[], Any]
Learn = Callable[[Any, Any], torch.Tensor]  # (batch, weights) -> one priority a sampled row


@dataclass(frozen=True)
class Workload:
    """A step adds one row from each of `added` environments, then draws `sampled` rows."""

    capacity: int
    added: int
    sampled: int
    episode: int = 500  # the feed repeats one episode: a short one stays in cache, as new rows do
    length: int = 1  # of a slice; `sampled` then counts slices
    image: tuple[int, ...] | None = None

    def episodes(self) -> Rows:
        """One episode of every environment, shaped [episode, added, ...]."""
        random = np.random.default_rng(0)
        shape, states = (self.episode, self.added), (self.episode + 1, self.added)
        obs: np.ndarray
        if self.image:
            obs = random.integers(256, size=(*states, *self.image), dtype=np.uint8)
        else:
            obs = random.standard_normal((*states, 17), dtype=np.float32)
        terminated = np.zeros(shape, bool)
        terminated[-1] = True
        return {
            "obs": obs[:-1],
            "action": random.standard_normal((*shape, 6), dtype=np.float32),
            "reward": random.random(shape, dtype=np.float32),
            "next_obs": obs[1:].copy(),
            "terminated": terminated,
            "truncated": np.zeros(shape, bool),
        }

    def row_bytes(self) -> int:
        return sum(value[0, 0].nbytes for value in self.episodes().values())

    def filling(self) -> list[Rows]:
        """Large blocks of episodes, in time order, that together fill the buffer."""
        rows = self.episode * self.added
        repeats = max(1, min(self.capacity, _BLOCK_BYTES // self.row_bytes()) // rows)
        block = {
            name: np.concatenate([value.reshape(rows, *value.shape[2:])] * repeats)
            for name, value in self.episodes().items()
        }
        whole, rest = divmod(self.capacity, rows * repeats)
        # The short block comes first, so that the feed starts after the end of an episode.
        return [{k: v[-rest:] for k, v in block.items()}] * (rest > 0) + [block] * whole

    def feed(self, prepare: Callable[[Rows], Any] = dict, squeeze: bool = True) -> Iterator[Any]:
        """Each step's new rows, for ever. `prepare` renames them, outside the timing.

        A single row comes as Gymnasium gives it (no first axis, Python scalars) if `squeeze`.
        """
        episodes = self.episodes()
        steps = [{name: value[t] for name, value in episodes.items()} for t in range(self.episode)]
        if squeeze and self.added == 1:
            steps = [{k: v[0] if v.ndim > 1 else v.item() for k, v in s.items()} for s in steps]
        return cycle([prepare(rows) for rows in steps])

    def winners(self) -> Iterator[Rows]:
        """Each step's new rows, for ever, each with a higher reward than any row before."""
        episodes = self.episodes()
        # Counting in a float32's bits gives a billion rising values; adding 1.0 stalls at 2^24.
        bits = episodes["reward"].view(np.int32)
        bits.flat = np.arange(bits.size) + np.float32(2).view(np.int32)
        steps = [{name: value[t] for name, value in episodes.items()} for t in range(self.episode)]
        while True:
            yield from steps
            bits += bits.size

    def no_learner(self) -> Learn:
        """Stands in for the learner with ready-made priorities."""
        shape = (self.sampled,) if self.length == 1 else (self.sampled, self.length)
        priorities = torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.01
        return lambda batch, weights: priorities

    def arguments(self, kind: str) -> tuple[Any, ...]:
        """What a contender's function for this kind of step takes."""
        return (self, self.no_learner()) if "prioritized" in kind else (self,)


def repeat_into(target: np.ndarray, values: np.ndarray) -> None:
    """Fills a contiguous array with copies of `values`, for peers that cannot add in bulk."""
    flat, values = target.reshape(-1), values.reshape(-1)
    for start in range(0, flat.size, values.size):
        flat[start : start + values.size] = values[: flat.size - start]


WORKLOADS = {
    "dqn": Workload(1_000_000, 1, 32),
    "sac": Workload(1_000_000, 8, 256, episode=100),
    "massive": Workload(1_000_000, 1024, 8192, episode=8),
    "pixels": Workload(20_000, 8, 32, episode=4, image=(4, 84, 84)),
    "slices": Workload(1_000_000, 1, 256, length=4),
    "keep-best 8": Workload(100_000, 8, 0, episode=100),
    "keep-best 1024": Workload(100_000, 1024, 0, episode=8),
}
