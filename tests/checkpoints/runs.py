"""Buffers of every kind, and a seeded run that makes every kind of call on one."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map, tree_map_with_path

import rlblocks as rl
from rlblocks import Buffer, presets
from tests.behaviour.goals import distance, with_goals
from tests.behaviour.own_blocks import Scattering

BACKENDS = ["torch", "native"]
STREAMS = 3
both_backends = pytest.mark.parametrize("backend", BACKENDS)


class RunningReward:
    """A user's assigner, with a number as its state."""

    mean = 0.0

    def __call__(self, rows, table):
        self.mean = 0.9 * self.mean + 0.1 * rows["reward"].mean().item()
        return (rows["reward"] - self.mean).abs()

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        if not abs(state["mean"]) <= 50:
            raise ValueError("no reward is that large")
        self.mean = float(state["mean"])


class Stride:
    """A user's eviction policy, with a tensor as its state."""

    def __init__(self):
        self.position = torch.zeros((), dtype=torch.int64)

    def __call__(self, rows, table):
        self.position += rows.count
        return 7 * (self.position - torch.arange(rows.count)) % table.capacity

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position.copy_(state["position"])


class OwnGenerator:
    """A user's sampler, with a generator of its own."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(5)

    def __call__(self, batch_size, table):
        return torch.randint(len(table), (batch_size,), generator=self.generator), None

    def state_dict(self):
        return {"generators": [self.generator.get_state()]}

    def load_state_dict(self, state):
        self.generator.set_state(state["generators"][0])


def own_blocks(capacity, **options):
    blocks = {"eviction": Stride(), "sampler": OwnGenerator()}
    return Buffer(capacity, priorities={"own": RunningReward()}, **blocks, **options)


def epochs(capacity, **options):
    return Buffer(capacity, sampler=rl.SamplerWithoutReplacement(), **options)


def one_column_for_both(capacity, **options):
    return Buffer(
        capacity,
        priorities={"surprise": rl.SurprisePriority(), "age": rl.AgePriority(half_life=9)},
        eviction=rl.DropLowest("surprise"),
        sampler=rl.PrioritizedSampler("surprise", normalize="buffer", stratified=False),
        **{"refresh": {"age": 5}} | options,
    )


N_STEP = {"gamma": 0.5, "n_step": 3}
KINDS = {
    "fifo": presets.fifo,
    "prioritized": presets.prioritized,
    "reservoir": presets.reservoir,
    "surprise": presets.surprise,
    "reward": presets.reward,
    "coverage": partial(presets.coverage, refresh=3),
    "lifelong": presets.lifelong,
    "lifelong-merging": partial(presets.lifelong, key=lambda rows: rows.arrivals**2 % 199),
    **{
        f"dual_memory {keep}": partial(presets.dual_memory, short_term=4, keep=keep, gamma=0.3)
        for keep in ("reservoir", "surprise", "reward", "coverage", "return")
    },
    "task_balanced": presets.task_balanced,
    "task_balanced by task": partial(presets.task_balanced, keep="fifo", by="task"),
    "slices": partial(presets.slices, length=3, ends="avoid"),
    "slices by episode": partial(
        presets.slices, length=3, by="episode", ends="pad_short", burn_in=2
    ),
    "prioritized_slices": partial(presets.prioritized_slices, length=3, ends="avoid"),
    "reservoir_slices": partial(presets.reservoir_slices, length=2, ends="pad_short", burn_in=1),
    "fifo n_step": partial(presets.fifo, **N_STEP),
    "prioritized n_step frames": partial(presets.prioritized, frame_stack=2, **N_STEP),
    "reservoir n_step": partial(presets.reservoir, **N_STEP),
    "surprise n_step frames": partial(presets.surprise, frame_stack=2, **N_STEP),
    "hindsight": partial(presets.hindsight, compute_reward=distance, **N_STEP),
    "reservoir slices on write": partial(presets.reservoir, readers=[rl.Slice(3, 1, ends="cross")]),
    "scattered on read": partial(
        Buffer, eviction=Scattering(), readers=[rl.NStep(2, 0.5), rl.FrameStack(2)]
    ),
    "epochs": epochs,
    "epochs n_step": partial(epochs, readers=[rl.NStep(2, 0.5)]),
    "one column for both": one_column_for_both,
    "own blocks": own_blocks,
}
LAYOUTS = [
    "one column for both",
    "prioritized n_step frames",
    "surprise n_step frames",
    "slices by episode",
    "reservoir_slices",
]
"""One kind for each way of storing steps."""
INDEXED = [*LAYOUTS, "dual_memory surprise", "task_balanced by task", "epochs", "own blocks"]
"""And one for each other index or state."""


def build(kind, capacity=36, seed=0, **options):
    return KINDS[kind](capacity, seed=seed, **options)


class Run:
    """Environments and a learner. A copy goes on as the original does, on any buffer.

    All of a step's fields follow from its `serial`, so a torn row shows.
    """

    def __init__(self, seed=0, removes=False):
        self.random, self.removes = random.Random(seed), removes
        self.frames = [1000.0 * stream for stream in range(STREAMS)]
        self.serial = 0
        self.ids = None  # of the last batch, which a later call updates

    def step(self, stream):
        self.serial += 1
        frame, luck = self.frames[stream], self.random.random()
        self.frames[stream] += 1 if luck > 0.16 else 10
        return {
            "obs": np.float32([frame, -frame]),
            "next_obs": np.float32([frame + 1, -frame - 1]),
            "reward": self.serial * 37 % 101 - 50.0,
            "terminated": luck <= 0.08,
            "truncated": 0.08 < luck <= 0.16,
            "task": self.serial % 7 // 3 * 11,
            "info": {"serial": self.serial, "pair": (np.uint8(self.serial % 256), 0.5)},
        }

    def steps(self, count):
        """Rows and their streams, for `extend`."""
        streams = [self.random.randrange(STREAMS) for _ in range(count)]
        return tree_map(lambda *parts: np.array(parts), *map(self.step, streams)), streams

    def call(self, buffer):
        """Makes one call, and returns all that it showed."""
        luck, stream = self.random.random(), self.random.randrange(STREAMS)
        goals = any(isinstance(reader, rl.Hindsight) for reader in buffer.readers)
        if luck < 0.15 and not goals:
            return buffer.add(self.step(stream), stream)
        if luck < 0.5:
            rows, streams = self.steps(self.random.randint(1, 12))
            return buffer.extend(with_goals(rows) if goals else rows, streams)
        if luck < 0.56:
            return buffer.end_episode(stream)
        if luck > 0.9 and self.removes and self.ids is not None:
            return buffer.remove(self.ids[:2])
        if luck < 0.7 and self.ids is not None:
            values = [self.random.uniform(0, 3) for _ in self.ids]
            return buffer.update_items(self.ids, dict.fromkeys(buffer.columns[:1], values))
        if not buffer.can_sample(1):
            return None
        batch = buffer.sample(5)
        self.ids = batch.ids
        return shown(batch)

    def play(self, buffer, calls):
        return [self.call(buffer) for _ in range(calls)] + [held(buffer)]


def shown(batch):
    return {
        "fields": dict(sorted(batch.fields.items())),
        "ids": batch.ids,
        "weights": batch.weights,
    }


def by_slot(tree, capacity):
    """With slots in place of ids. After a load, a buffer issues none that it has issued before."""

    def slots(path, value):
        is_ids = isinstance(value, torch.Tensor) and (len(path) == 1 or "ids" in str(path[-1]))
        return torch.where(value < 0, value, value % capacity) if is_ids else value

    return tree_map_with_path(slots, tree)


def held(buffer):
    return shown(buffer.contents()) | {"ages": buffer.ages(), "len": len(buffer)}


def started(kind, calls=50, **options):
    """A buffer in mid-run, and the run."""
    buffer, run = build(kind, **options), Run()
    run.play(buffer, calls)
    return buffer, run
