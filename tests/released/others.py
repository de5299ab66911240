"""What else the releases stored: tables, mixes, odd fields, losses, adapters and shards."""

import copy
import importlib

import numpy as np
import torch

import rlblocks as rl
from tests.released.buffers import build
from tests.released.script import CALLS, END, SAVED_AT, as_lists, drawable, listed, play, seen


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


def joining_table(seed=0, **options):
    return rl.Table(24, readers=[rl.NStep(2, 0.5)], seed=seed, **options)


def feed_joining_table(table, calls, draws):
    for call in calls:
        table.write(call["rows"], rl.FIFO(), call["streams"])
    return drawable(lambda count: table.sample(count, rl.UniformSampler()), draws)


def walk(start, stop):
    """One stream's steps, whose episodes end at every seventh."""
    t = np.arange(start, stop)
    rows = {"obs": t, "reward": t % 3 * 1.0, "next_obs": t + 1, "terminated": t % 7 == 6}
    return [{"rows": rows | {"truncated": t < 0}, "streams": 0}]


def learners():
    model = torch.nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.tensor([[1.0, 2], [3, -1]]), "bias": torch.zeros(2)})
    return {
        "model": model,
        "q": rl.QLoss(model, copy.deepcopy(model), 0.5),
        "double_q": rl.DoubleQLoss(model, copy.deepcopy(model)),
        "ewc": rl.EWC(model, 2.0),
        "schedule": rl.LinearSchedule(1.0, 0.2, 10),
    }


def seen_of_learners(learners):
    fields = {"obs": torch.eye(2), "next_obs": torch.ones(2, 2), "action": torch.tensor([0, 1])}
    fields |= {"reward": torch.ones(2), "terminated": torch.tensor([False, True])}
    batch = rl.Batch(fields, torch.arange(2), torch.ones(2))
    learners["model"].weight.data += 1
    errors = [learners[name](batch).td_error.tolist() for name in ("q", "double_q")]
    return [*errors, learners["ewc"].penalty().item(), learners["schedule"](5)]


def seen_of_results(results):
    return {
        "tasks": results.tasks,
        "seeds": {name: results.seeds(name) for name in results.buffers},
        "scores": {name: listed(results.scores(name)) for name in results.buffers},
        "final": {name: listed(results.metric("final", name)) for name in results.buffers},
    }


def trainer_buffer(library):
    buffer = rl.presets.prioritized(24, gamma=0.5, n_step=3, seed=0)
    return importlib.import_module(f"rlblocks.adapters.{library}").ReplayBuffer(buffer)


def feed_torchrl(replay, start, stop, draws):
    from tensordict import TensorDict

    t = torch.arange(start, stop)
    obs, done = t[:, None].float(), t[:, None] % 7 == 6
    after = {"observation": obs + 1, "reward": obs % 5, "done": done, "terminated": done}
    steps = {"observation": obs, "action": t % 2, "next": after, "collector": {"traj_ids": t // 7}}
    replay.extend(TensorDict(steps, [len(t)]))
    return seen(replay.buffer, draws) | {"size": replay.write_count, "drawn": len(replay.sample(4))}


def feed_tianshou(replay, start, stop, draws):
    from tianshou.data import Batch

    episodes = []
    for t in range(start, stop):
        obs, ends = np.full(2, t, np.float32), {"terminated": t % 7 == 6, "truncated": False}
        step = Batch(obs=obs, act=t % 2, rew=t % 5 * 1.0, obs_next=obs + 1, info={}, **ends)
        episodes.append([listed(each) for each in replay.add(step)[1:3]])
    return seen(replay.buffer, draws) | {"episodes": episodes, "drawn": len(replay.sample(4)[0])}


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
