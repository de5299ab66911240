"""Every preset, with each way in which it keeps time, and rows to feed them."""

import pytest
import torch
from torch.utils._pytree import tree_map

from rlblocks import Slice, TimeFields, presets
from tests.behaviour.goals import distance, reached, with_goals

STREAMS = 3
_TIME = {"gamma": 0.9, "n_step": 3, "frame_stack": 2}
_GOALS = {"compute_reward": distance, "time_fields": TimeFields(obs="goals", next_obs="next_goals")}
_CASES = [
    ("fifo", {}),
    ("prioritized", {}),
    ("prioritized", _TIME),
    ("reservoir", _TIME),
    ("surprise", {}),
    ("reward", {}),
    ("coverage", {"refresh": 4}),
    ("dual_memory", {"keep": "surprise"}),
    ("lifelong", {}),
    ("task_balanced", {"by": "task", "keep": "surprise", "max_tasks": 4}),
    ("slices", {"length": 3, "by": "episode", "ends": "pad_short", "burn_in": 1}),
    ("prioritized_slices", {"length": 3, "ends": "avoid"}),
    ("reservoir_slices", {"length": 2, "segment": 3, "ends": "avoid"}),
    ("hindsight", _GOALS | {"gamma": 0.9, "n_step": 2, "compute_terminated": reached}),
    ("surprise", {"readers": [Slice(2, ends="pad")]}),
]
assert {name for name, _ in _CASES} == set(presets.__all__)

every_preset = pytest.mark.parametrize(
    "case", _CASES, ids=[name + "-with-time" * (options is _TIME) for name, options in _CASES]
)


def build(case, **options):
    name, settings = case
    return getattr(presets, name)(30, **{"seed": 0, "backend": "torch"} | settings | options)


def feed(call, device="cpu", steps=4):
    """The rows and streams of one call: `steps` steps of each stream, in episodes of seven."""
    time = torch.arange(call * steps, (call + 1) * steps).repeat_interleave(STREAMS)
    stream = torch.arange(STREAMS).repeat(steps)

    def frame(time):
        return torch.stack([time * time % 23, stream * 5], 1).float()

    rows = {
        "obs": frame(time),
        "reward": ((time + stream) % 3).float(),  # many ties
        "next_obs": frame(time + 1),
        "terminated": (time + stream) % 7 == 6,
        "truncated": time < 0,
        "task": stream,
    }
    goals = with_goals(rows)
    rows |= {"goals": goals["obs"], "next_goals": goals["next_obs"]}
    return tree_map(lambda tensor: tensor.to(device), (rows, stream))


def learn(buffer, batch_size=16):
    """Samples, and writes back values that differ between duplicates of an id."""
    batch = buffer.sample(batch_size)
    values = torch.arange(batch_size, device=batch.ids.device) % 5 * 0.5
    rewards = values if batch.reward.ndim == batch.ids.ndim else batch.reward + values[:, None]
    buffer.update_items(batch.ids, dict.fromkeys(buffer.columns, values) | {"reward": rewards})
    return batch


def run(buffer, calls):
    """Everything that a training loop gets to see, on the host."""
    seen = []
    for call in calls:
        seen.append(buffer.extend(*feed(call, buffer.device)).cpu())
        seen.append(plain(batch := learn(buffer)))
        if call == 2:
            buffer.remove(batch.ids[:2])
    buffer.check()
    return [*seen, plain(buffer.contents())]


def plain(batch):
    batch = batch.to("cpu")
    return {"fields": batch.fields, "ids": batch.ids, "weights": batch.weights}


def assert_same(actual, expected):
    """Integers exactly; floats up to the rounding in which devices differ."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
