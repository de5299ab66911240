"""A numpy ring of the kind that single-file agents carry, with no checks and no ids.

It stores each observation once, so it has no true `next_obs` at the end of an episode, and
its slices run across episodes.
"""

from typing import Any

import numpy as np
import torch

from benchmarks.agents import GAMMA, Agent
from benchmarks.workloads import ALPHA, BETA, Rows, Step


class SumTree:
    def __init__(self, size: int):
        self.depth = (size - 1).bit_length()
        self.sums = np.zeros(2 << self.depth)

    def set_one(self, place: int, mass: float) -> None:
        sums, node = self.sums, place + (1 << self.depth)
        sums[node >> np.arange(self.depth + 1)] += mass - sums[node]

    def set(self, places: np.ndarray, masses: np.ndarray) -> None:
        sums, nodes = self.sums, places + (1 << self.depth)
        sums[nodes] = masses
        pairs = sums.reshape(-1, 2)
        for _ in range(self.depth):
            nodes >>= 1
            children = pairs.take(nodes, 0)
            sums[nodes] = children[:, 0] + children[:, 1]

    def draw(self, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A place from each equal part of the total, and their masses."""
        count = len(uniform)
        left, nodes = (np.arange(count) + uniform) * (self.sums[1] / count), np.ones(count, int)
        for _ in range(self.depth):
            nodes += nodes
            first = self.sums[nodes]
            beyond = left >= first
            left -= first * beyond
            nodes += beyond
        return nodes - (1 << self.depth), self.sums[nodes]


class Ring:
    """Arrays [steps, streams, ...], full from the start."""

    def __init__(self, workload: Agent):
        self.workload, self.size, self.position = workload, workload.steps_held, 0
        history = workload.history()
        history["age"] = workload.ages(np.arange(-self.size, 0))
        self.obs, self.action = history["obs"], history["action"]
        self.reward, self.done, self.age = history["reward"], history["terminated"], history["age"]
        self.flat = {k: v.reshape(-1, *v.shape[2:]) for k, v in history.items() if k != "next_obs"}
        self.random = np.random.default_rng(0)
        self.back, self.ahead = np.arange(workload.stack)[::-1], np.arange(workload.n_step)
        self.powers = (GAMMA ** np.arange(workload.n_step)).astype(np.float32)
        self.tree, self.highest = SumTree(self.size), 1.0
        self.tree.set(np.arange(workload.stack, self.size - workload.n_step), np.ones(1))

    def add(self, rows: Rows) -> None:
        at, workload = self.position, self.workload
        self.obs[at], self.action[at] = rows["obs"], rows["action"]
        self.reward[at], self.done[at] = rows["reward"], rows["terminated"]
        if workload.stack > 1:  # of one stream
            self.age[at, 0] = 0 if self.done[at - 1, 0] else self.age[at - 1, 0] + 1
        if workload.prioritized:  # one step's horizon closes, and one loses its oldest frame
            self.tree.set_one((at - workload.n_step) % self.size, self.highest)
            self.tree.set_one((at + workload.stack) % self.size, 0.0)
        self.position = (at + 1) % self.size

    def sample(self) -> Rows:
        workload, streams, flat = self.workload, self.workload.streams, self.flat
        if workload.prioritized:
            places, masses = self.tree.draw(self.random.random(workload.sampled))
            weights = ((masses.min() / masses) ** BETA).astype(np.float32)
            return self.transitions(places) | {"places": places, "weights": weights}
        first = self.position + workload.stack - 1
        last = self.position + self.size - max(workload.n_step, workload.length - 1)
        places = self.random.integers(first * streams, last * streams, workload.sampled)
        if workload.length == 1:
            return self.transitions(places)
        steps = places[:, None] + np.arange(workload.length)
        names = "obs", "action", "reward", "terminated"
        return {name: flat[name].take(steps, 0, mode="wrap") for name in names}

    def transitions(self, places: np.ndarray) -> Rows:
        flat, streams, n = self.flat, self.workload.streams, self.workload.n_step
        steps = places[:, None] + streams * self.ahead
        rewards, going = (
            flat["reward"].take(steps, mode="wrap"),
            ~flat["terminated"].take(steps, mode="wrap"),
        )
        reward, alive = rewards[:, 0], going[:, 0]
        for k in range(1, n):
            reward = reward + self.powers[k] * rewards[:, k] * alive
            alive = alive & going[:, k]
        return {
            "obs": self.observations(places),
            "action": flat["action"].take(places, 0, mode="wrap"),
            "reward": reward,
            "next_obs": self.observations(places + streams * n),
            "discount": alive * np.float32(GAMMA**n),
        }

    def observations(self, places: np.ndarray) -> np.ndarray:
        if self.workload.stack > 1:
            ages = self.flat["age"].take(places, mode="wrap")
            places = places[:, None] - np.minimum(self.back, ages[:, None])
        return self.flat["obs"].take(places, 0, mode="wrap")

    def update(self, places: np.ndarray, priorities: np.ndarray) -> None:
        masses = (priorities + 1e-6) ** ALPHA
        self.tree.set(places, masses)
        self.highest = max(self.highest, float(masses.max()))


def agent(workload: Agent) -> Step:
    ring, feed = Ring(workload), workload.feed()

    def step() -> Any:
        for _ in range(workload.calls):
            ring.add(next(feed))
        arrays = ring.sample()
        if workload.prioritized:
            ring.update(arrays.pop("places"), workload.priorities.numpy())
        return {name: torch.from_numpy(values) for name, values in arrays.items()}

    return step
