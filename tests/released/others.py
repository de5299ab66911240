"""What else the release stored: a table, a mix, odd fields, SB3's buffer and Ray's shards."""

import numpy as np
import torch

import rlblocks as rl
from tests.released.buffers import build
from tests.released.script import CALLS, END, SAVED_AT, as_lists, drawable, play, seen


def extends(start, stop):
    return [call for name, call in CALLS[start:stop] if name == "extend" and "mask" not in call]


def table(seed=0, **options):
    priorities = {"surprise": rl.SurprisePriority(), "key": rl.RandomPriority()}
    return rl.Table(24, priorities=priorities, seed=seed, **options)


def feed_table(table, start, stop, draws):
    trace = []
    for number, call in enumerate(extends(start, stop)):
        ids = table.write(call["rows"], rl.DropLowest("key") if number % 2 else rl.FIFO())
        table.update(ids[:1], {"surprise": [1 + number / 8]})
        trace.append({"ids": ids.tolist(), "contents": as_lists(table.contents())})
    sampler = rl.PrioritizedSampler("surprise")
    return [*trace, drawable(lambda count: table.sample(count, sampler), draws)]


def mix(**options):
    parts = [build("fifo-n_step"), build("reservoir-n_step")]
    for part in parts:
        play(part, 0, SAVED_AT, draws=0)
    return rl.Mix(parts, **options)


def seen_of_mix(mix, draws):
    return {
        "parts": [*mix.shares, *mix.loss_shares],
        "drawable": drawable(mix.sample, draws),
    }


def odd(seed=0, **options):
    """Nested and renamed fields, objects and rare dtypes, in steps that wait for their window."""
    names = rl.TimeFields(obs="state", next_obs="after", terminated="done", truncated=None)
    fields = {"note": object, "time": torch.float64}
    readers = [rl.NStep(2, 0.5), rl.FrameStack(2)]
    return rl.presets.reward(
        4, readers=readers, time_fields=names, fields=fields, seed=seed, **options
    )


def feed_odd(buffer, start, stop):
    def state(t):
        return {"eye": np.full((2, 2), t, np.uint8), "arm": (torch.tensor(t).bfloat16(), t)}

    for t in range(start, stop):
        row = {"state": state(t), "after": state(t + 1), "reward": t * 5 % 7, "done": t % 5 == 4}
        buffer.add(row | {"note": f"step {t}", "time": 2.0**30 + t})
    batch = buffer.contents()
    leaves = torch.utils._pytree.tree_leaves_with_path(batch.fields | {"ids": batch.ids})
    return {torch.utils._pytree.keystr(path): f"{v.dtype} {v.tolist()}" for path, v in leaves}


def sb3_model(**options):
    from rlblocks.adapters.sb3 import PrioritizedDQN

    small = {"buffer_size": 24, "policy_kwargs": {"net_arch": []}, "learning_starts": 0}
    return PrioritizedDQN("MlpPolicy", "CartPole-v1", gamma=0.5, device="cpu", **small, **options)


def feed_sb3(replay, start, stop, draws):
    for t in range(start, stop):
        obs, info = np.full((1, 4), t, np.float32), {"TimeLimit.truncated": t % 14 == 6}
        replay.add(obs, obs + 1, np.array([t % 2]), np.array([t % 5]), [t % 7 == 6], [info])
    return seen(replay.buffer, draws) | {"size": replay.size()}


def shards():
    from rlblocks.distributed import Shards

    return Shards(lambda shard: rl.presets.prioritized(24, gamma=0.5, n_step=2, seed=shard), 2)


def feed_shards(shards, start=SAVED_AT, stop=END):
    """What they hold before and after. A load moves the ids, so those are left out."""
    trace = []
    for calls in [], extends(start, stop):
        for call in calls:
            shards.extend(**call)
        if len(shards):
            trace.append({k: v for k, v in as_lists(shards.contents()).items() if k != "ids"})
    return trace
