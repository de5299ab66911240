"""Stable-Baselines3, which has uniform replay only and returns one flag for the two.

It stores whole stacks with `optimize_memory_usage`, or uses `NStepReplayBuffer`.
"""

from itertools import cycle
from typing import Any

from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from torch.utils._pytree import tree_map

from benchmarks.agents import GAMMA, Agent, Goals
from benchmarks.contenders import Unable
from benchmarks.workloads import Rows, Step, Workload, repeat_into


def agent(workload: Agent) -> Step:
    """Whole stacks, each stored once with `optimize_memory_usage`; or its n-step buffer."""
    if workload.prioritized or workload.length > 1:
        raise Unable("it has no priorities and no slices")
    history = workload.history(stacked=True)
    obs, action = (Box(0, 1, v.shape[2:], v.dtype) for v in (history["obs"], history["action"]))
    arguments = (
        workload.capacity,
        obs,
        action if action.shape else Discrete(2**31),
        "cpu",
        workload.streams,
    )
    if workload.n_step > 1:
        buffer = NStepReplayBuffer(*arguments, n_steps=workload.n_step, gamma=GAMMA)
    else:
        buffer = ReplayBuffer(
            *arguments, optimize_memory_usage=True, handle_timeout_termination=False
        )
    _fill(buffer, history)
    feed = workload.feed(_arguments, stacked=True, squeeze=False)

    def step() -> Any:
        for _ in range(workload.calls):
            buffer.add(*next(feed))
        batch = buffer.sample(workload.sampled)
        return dict(zip(("obs", "action", "next_obs", "terminated", "reward"), batch, strict=False))

    return step


def uniform(workload: Workload) -> Step:
    episodes = workload.episodes()
    obs, action = (Box(0, 1, v.shape[2:], v.dtype) for v in (episodes["obs"], episodes["action"]))
    buffer = ReplayBuffer(workload.capacity, obs, action, device="cpu", n_envs=workload.added)
    _fill(buffer, episodes)
    feed = workload.feed(_arguments, squeeze=False)

    def step() -> Any:
        buffer.add(*next(feed))
        return buffer.sample(workload.sampled)

    return step


def hindsight(workload: Goals) -> Step:
    class Env:  # all that the buffer asks of its vector environment
        def env_method(self, name: str, *arguments: Any, **_: Any) -> Any:
            return [workload.compute_reward(*arguments)]

    episode = workload.episode()
    spaces = Dict({name: Box(-1, 1, v.shape[1:]) for name, v in episode["obs"].items()})
    action = Box(-1, 1, episode["action"].shape[1:])
    buffer = HerReplayBuffer(workload.capacity, spaces, action, Env(), "cpu")
    steps = [tree_map(lambda v, t=t: v[t : t + 1], episode) for t in range(workload.length)]
    feed = cycle([_arguments(rows | {"terminated": rows["truncated"]}) for rows in steps])
    for _ in range(workload.capacity):
        buffer.add(*next(feed))

    def step() -> Any:
        buffer.add(*next(feed))
        return buffer.sample(workload.sampled)

    return step


def _fill(buffer: ReplayBuffer, rows: Rows) -> None:
    """It has no call that adds many steps, so its arrays are filled in place."""
    arrays = {
        "obs": "observations",
        "next_obs": "next_observations",
        "action": "actions",
        "reward": "rewards",
        "terminated": "dones",
        "truncated": "timeouts",
    }
    for name, attribute in arrays.items():
        if hasattr(buffer, attribute):
            repeat_into(getattr(buffer, attribute), rows[name])
    buffer.full = True


def _arguments(rows: Rows) -> list[Any]:
    infos = [{"TimeLimit.truncated": True} if cut else {} for cut in rows["truncated"]]
    return [*(rows[k] for k in ("obs", "next_obs", "action", "reward", "terminated")), infos]
