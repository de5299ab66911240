"""The transitions of one stage of training."""

from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

from rlblocks.experiments.tasks import Task


def transitions(
    task: Task, env: gym.Env, policy: Callable[[np.ndarray], Any], seed: int, steps: int
) -> Generator[dict[str, Any], None, None]:
    """Plays `steps` steps in `env`, or for a drifting task in a new environment each episode."""
    obs, seeds = None, np.random.default_rng(seed)
    with ExitStack() as episode:
        for step in range(steps):
            if obs is None:
                if task.drift:  # Made anew, since a constructor may derive more from an option.
                    episode.close()
                    env = episode.enter_context(task.make(progress=step / steps))
                    seed = int(seeds.integers(2**32))
                # Observations are copied, since an environment may reuse its array.
                obs = np.array((env.reset(seed=seed) if task.drift or not step else env.reset())[0])
            action = policy(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            next_obs = np.array(next_obs)
            yield {
                "obs": obs,
                "action": action,
                "reward": float(reward),
                "next_obs": next_obs,
                "terminated": bool(terminated),
                "truncated": bool(truncated),
            }
            obs = None if terminated or truncated else next_obs
