"""What a buffer's cost is held against: a plain copy of the bytes, and a small learner."""

from copy import deepcopy
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.agents import Agent
from benchmarks.timing import Clock
from benchmarks.workloads import Rows, Step, Workload


def plain_copy(workload: Workload) -> Step:
    size = workload.row_bytes()
    return _copying(workload.capacity * size, workload.added * size, workload.sampled * size)


def agents_copy(workload: Agent) -> Step:
    """Each observation goes in once, and comes out as often as the batch holds it."""
    row = {name: values[0, 0].nbytes for name, values in workload.rows(np.arange(1)).items()}
    stored = sum(row.values()) - row.get("next_obs", 0)
    read = sum(row.values()) + (workload.stack - 1) * 2 * row["obs"]
    added, sampled = workload.calls * workload.streams, workload.sampled * workload.length
    return _copying(workload.capacity * stored, added * stored, sampled * read)


def _copying(held: int, added: int, sampled: int) -> Step:
    """Copies so many bytes into and out of an array of the buffer's size, in one piece each."""
    ring = np.ones(max(held, sampled), np.uint8)
    new, batch = np.ones(added, np.uint8), ring[:sampled].copy()
    writes = cycle(range(0, len(ring) - added + 1, added))
    starts = np.arange(0, len(ring) - sampled + 1, sampled)
    reads = cycle(np.random.default_rng(0).permutation(starts).tolist())

    def step() -> Any:
        write, read = next(writes), next(reads)
        ring[write : write + added] = new
        batch[:] = ring[read : read + sampled]
        return batch

    return step


class Learner:
    """Double DQN on a 17-256-256-6 network with Adam. Notes the time that a step spends outside."""

    def __init__(self, clock: Clock):
        layers = nn.Linear(17, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 6)
        self.model = nn.Sequential(*layers)
        self.target = deepcopy(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-4, fused=True)
        self.clock, self.inside = clock, 0.0
        self.outside: list[float] = []  # microseconds, for each step
        self.shares: list[float] = []

    def learn(self, batch: Rows, weights: torch.Tensor) -> torch.Tensor:
        start = self.clock()
        with torch.no_grad():
            best = self.model(batch["next_obs"]).argmax(1, keepdim=True)
            future = self.target(batch["next_obs"]).gather(1, best).view(-1)
            target = (
                batch["reward"].view(-1).float() + 0.99 * ~batch["terminated"].view(-1) * future
            )
        action = batch["action"].argmax(1, keepdim=True)  # the rows hold six floats
        error = self.model(batch["obs"]).gather(1, action).view(-1) - target
        self.optimizer.zero_grad()
        (weights.float() * error**2).mean().backward()
        self.optimizer.step()
        priorities = error.detach().abs()
        self.inside = self.clock() - start
        return priorities

    def watch(self, step: Step) -> Step:
        """Wraps a step that calls `learn`."""

        def watched() -> None:
            start = self.clock()
            step()
            whole = self.clock() - start
            self.outside.append(1e6 * (whole - self.inside))
            self.shares.append(1 - self.inside / whole)

        return watched
