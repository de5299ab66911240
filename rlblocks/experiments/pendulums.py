"""The environments of the curriculum `control`."""

from typing import Any

import gymnasium as gym
import numpy as np


class WiredPendulum(gym.Wrapper):
    """Gymnasium's Pendulum-v1 under gravity `g`, with its motor wired either way round.

    The two wirings need opposite actions, so no one policy could serve both without seeing which
    is in use. The observation `[5]` is the cosine, the sine, a quarter of the speed, and a one-hot
    of the wiring.
    """

    def __init__(self, reverse: bool = False, g: float = 10.0) -> None:
        super().__init__(gym.make("Pendulum-v1", g=g).unwrapped)
        self._motor = -1 if reverse else 1
        self.observation_space = gym.spaces.Box(-2, 2, (5,), np.float32)

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        return self._observe(obs), info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(self._motor * np.asarray(action))
        return self._observe(obs), reward, terminated, truncated, info

    def _observe(self, obs: np.ndarray) -> np.ndarray:
        cosine, sine, speed = obs
        return np.array([cosine, sine, speed / 4, self._motor > 0, self._motor < 0], np.float32)
