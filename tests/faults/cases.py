"""What the sweeps go over: every preset under each join, every call, and a way to compare."""

import copy
import os
from functools import partial

import numpy as np
import torch
from torch.utils._pytree import tree_map

import rlblocks as rl
from rlblocks import presets
from tests.checkpoints.runs import BACKENDS, shown

THOROUGH = bool(os.environ.get("RLBLOCKS_THOROUGH"))
CAPACITY, STREAMS = 40, 3
N_STEP = {"gamma": 0.5, "n_step": 3}
STACKS = {"frame_stack": 2, **N_STEP}


def nearness(achieved, desired):
    return -(achieved - desired).abs().sum(-1)


class TableBuffer:
    """A user's own buffer class around a `Table`."""

    columns = ("surprise",)

    def __init__(self, capacity, gamma=None, n_step=1, frame_stack=None, **options):
        readers = [rl.NStep(n_step, gamma)] if gamma else []
        readers += [rl.FrameStack(frame_stack)] if frame_stack else []
        priorities = {"surprise": rl.SurprisePriority()}
        self.rows = rl.Table(capacity, priorities=priorities, readers=readers, **options)
        self.eviction, self.sampler = rl.FIFO(), rl.PrioritizedSampler("surprise")

    def __getattr__(self, name):
        if name in ("get", "remove", "contents", "state_dict", "load_state_dict"):
            return getattr(self.rows, name)
        raise AttributeError(name)

    def extend(self, rows, streams=None, mask=None):
        return self.rows.write(rows, self.eviction, streams, mask=mask)

    def sample(self, batch_size, **options):
        return self.rows.sample(batch_size, self.sampler, **options)

    def update_items(self, ids, values, reduce=None):
        self.rows.update(ids, values, reduce)

    def end_episode(self, streams=None, discard=False):
        self.rows.end_episode(self.eviction, streams, discard=discard)

    def can_sample(self, batch_size):
        return len(self.rows) >= 20  # enough for a whole window on some stream


def composed(capacity, sampler, gamma=None, n_step=1, frame_stack=None, slices=None, **options):
    readers = [rl.NStep(n_step, gamma)] if gamma else []
    readers += [rl.FrameStack(frame_stack)] if frame_stack else []
    readers += [slices] if slices else []
    priorities = {"surprise": rl.SurprisePriority()}
    return rl.Buffer(capacity, priorities=priorities, sampler=sampler(), readers=readers, **options)


def mixed():
    return rl.MixedSampler([rl.UniformSampler(), rl.PrioritizedSampler("surprise")], [1, 2])


ARGUMENTS = {
    "hindsight": {"compute_reward": nearness},
    "task_balanced": {"by": "task"},
    "slices": {"length": 3, "by": "episode", "ends": "pad_short", "burn_in": 1},
    "prioritized_slices": {"length": 3, "ends": "avoid"},
    "reservoir_slices": {"length": 2, "ends": "avoid"},
}
MAKERS = {n: partial(getattr(presets, n), **ARGUMENTS.get(n, {})) for n in presets.__all__}
MAKERS |= {
    "epochs": partial(composed, sampler=rl.SamplerWithoutReplacement),
    "mixed": partial(composed, sampler=mixed),
    "crossing": partial(composed, sampler=rl.UniformSampler, slices=rl.Slice(3, ends="cross")),
    "Table": TableBuffer,
}
JOINS = {
    "plain": {},
    "read": {"join": "read", **STACKS},
    "write": {"join": "write", **STACKS},
    "compressed": {"compress": ["obs", "next_obs"], **STACKS},
}
REFUSED = {("hindsight", "write"), ("reservoir_slices", "write"), ("slices", "write")}
EVERY_KIND = [(maker, join) for maker in MAKERS for join in JOINS if (maker, join) not in REFUSED]
SOME_KINDS = [
    ("prioritized", "read"),
    ("dual_memory", "write"),
    ("task_balanced", "plain"),
    ("reservoir_slices", "plain"),
    ("slices", "plain"),
    ("hindsight", "compressed"),
    ("epochs", "plain"),
    ("crossing", "write"),
    ("lifelong", "plain"),
    ("coverage", "plain"),
    ("Table", "write"),
]
"""One for each way of storing steps, and for each index."""
KINDS = EVERY_KIND if THOROUGH else SOME_KINDS
SWEPT_BACKENDS = BACKENDS if THOROUGH else BACKENDS[-1:]


def build(kind, capacity=CAPACITY, **options):
    return MAKERS[kind[0]](capacity, seed=0, **JOINS[kind[1]], **options)


def steps(start, count, goals=False):
    """Rows and streams. Every field follows from the step's number, so a torn row shows."""
    serial = np.arange(start, start + count)
    streams, time = serial % STREAMS, serial // STREAMS

    def frame(time):
        values = np.stack([time, streams, -time, 0 * time], 1).astype(np.float32)
        return {"achieved_goal": values, "desired_goal": 0 * values} if goals else values

    rows = {
        "obs": frame(time),
        "next_obs": frame(time + 1),
        "reward": (serial * 37 % 11).astype(np.float32),
        "terminated": (time + streams) % 13 == 12,
        "truncated": (time + streams) % 13 == 5,
        "task": serial % 7 // 3,
    }
    return rows, streams


def steps_for(kind, start, count):
    return steps(start, count, goals=kind[0] == "hindsight")


def started(kind, **options):
    """A full buffer that has had the steps up to 60, with open episodes."""
    buffer = build(kind, **options)
    for start in 0, 30:
        buffer.extend(*steps_for(kind, start, 30))
    sampled(buffer, 4)
    return buffer


def sampled(buffer, count, **options):
    """Joined on read, a rule that scatters rows may leave none with its whole window."""
    return shown(buffer.sample(count, **options)) if buffer.can_sample(1) else None


def calls(kind, buffer, folder):
    """By name, a function of a copy of `buffer` and of arguments; and those arguments."""
    rows, streams = steps_for(kind, 60, 14)
    ids, path = buffer.contents().ids[::3].numpy().copy(), folder / "earlier.ckpt"
    values = {name: (ids % 5).astype(np.float32) for name in buffer.columns}
    values["reward"] = buffer.contents().reward[::3].numpy() + 1
    if "surprise" in buffer.columns:
        rows["surprise"] = rows["reward"] + 1
    earlier, larger = build(kind), build(kind, 2 * CAPACITY)
    earlier.extend(*steps_for(kind, 0, 25))
    larger.extend(*steps_for(kind, 0, 60))
    found = {
        "extend": (lambda b, *given: b.extend(*given), rows, streams + 2 * (streams == 2)),
        "masked extend": (lambda b, r, s, m: b.extend(r, s, mask=m), rows, streams, streams != 1),
        "update": (lambda b, *given: b.update_items(*given), ids, values),
        "reduce": (lambda b, *given: b.update_items(*given, reduce="add"), ids, values),
        "remove": (lambda b, ids: b.remove(ids), ids),
        "get": (lambda b, ids: shown(b.get(ids)), np.append(ids, -1)),
        "sample": (lambda b: sampled(b, 5),),
        "batches": (lambda b: sampled(b, 3, batches=2),),
        "end_episode": (lambda b, streams: b.end_episode(streams), np.array([0, 2])),
        "discard": (lambda b: b.end_episode(discard=True),),
        "contents": (lambda b: shown(b.contents()),),
        "state_dict": (lambda b: b.state_dict(),),
        "load_state_dict": (lambda b, state: b.load_state_dict(state), earlier.state_dict()),
        "copy": (lambda b: copy.deepcopy(b).state_dict(),),
    }
    if isinstance(buffer, TableBuffer):
        return found
    earlier.save(path)
    found |= {
        "add": (lambda b, row: b.add(row, 0), tree_map(lambda each: each[0], rows)),
        "clear": (lambda b: b.clear(),),
        "describe": (lambda b: (bool(b.describe()), b.ages(), len(b)),),
        "save": (lambda b: b.save(folder / "saved.ckpt"),),
        "save a copy": (lambda b: b.save(folder / "saved.ckpt", copy=True),),
        "load": (lambda b: b.load(path),),
        "load a larger": (lambda b, state: b.load_state_dict(state), larger.state_dict()),
    }
    for name in buffer.columns:
        found["refresh"] = (lambda b, name=name: b.refresh(name, limit=9),)
    if kind[0] == "epochs":
        found["epoch"] = (lambda b: shown(next(b.epoch(5, resume=True))),)
    if "on read" in buffer.describe() and kind[0] != "reservoir_slices":
        found["episodes"] = (lambda b: [shown(episode) for episode in b.episodes()],)
    return found


def outlook(kind, buffer):
    """The state, and what the indexes make of it in further calls."""
    state = buffer.state_dict()
    sample = sampled(buffer, 20)
    rows, streams = steps_for(kind, 90, 12)
    return state, sample, buffer.extend(rows, streams), shown(buffer.contents())


def as_tensors(tree):
    def converted(leaf):
        return torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf

    return tree_map(converted, tree)
