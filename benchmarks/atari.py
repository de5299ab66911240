"""Frames of real games, as DQN sees them: 84x84, grey, every fourth, from random play."""

from functools import cache

import numpy as np

GAMES = [
    "Asterix",
    "BeamRider",
    "Breakout",
    "Enduro",
    "MontezumaRevenge",
    "MsPacman",
    "Pong",
    "Qbert",
    "Seaquest",
    "SpaceInvaders",
]


@cache
def frames(game: str, count: int) -> np.ndarray:
    """uint8 [count, 84, 84]. Raises `ImportError` without ale-py, Gymnasium or OpenCV."""
    import ale_py
    import cv2  # noqa: F401  (the wrapper needs it, and would raise an error of its own)
    import gymnasium

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    gymnasium.register_envs(ale_py)
    with gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(f"ALE/{game}-v5", frameskip=1)
    ) as env:
        env.action_space.seed(0)
        seen = [env.reset(seed=0)[0]]
        while len(seen) < count:
            frame, _, terminated, truncated, _ = env.step(env.action_space.sample())
            seen.append(env.reset()[0] if terminated or truncated else frame)
    return np.stack(seen)
