"""Stable-Baselines3, which has uniform replay only and returns one flag for the two."""

from typing import Any

from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.workloads import Rows, Step, Workload, repeat_into


def uniform(workload: Workload) -> Step:
    episodes = workload.episodes()
    obs, action = (Box(0, 1, v.shape[2:], v.dtype) for v in (episodes["obs"], episodes["action"]))
    buffer = ReplayBuffer(workload.capacity, obs, action, device="cpu", n_envs=workload.added)
    # It has no call that adds many steps, so its arrays are filled in place.
    arrays = {
        "obs": buffer.observations,
        "next_obs": buffer.next_observations,
        "action": buffer.actions,
        "reward": buffer.rewards,
        "terminated": buffer.dones,
        "truncated": buffer.timeouts,
    }
    for name, array in arrays.items():
        repeat_into(array, episodes[name])
    buffer.full = True
    infos: list[dict[str, Any]] = [{}] * workload.added

    def arguments(rows: Rows) -> list[Any]:
        return [*(rows[k] for k in ("obs", "next_obs", "action", "reward", "terminated")), infos]

    feed = workload.feed(arguments, squeeze=False)

    def step() -> Any:
        buffer.add(*next(feed))
        return buffer.sample(workload.sampled)

    return step
