"""MiniGrid's navigation tasks, with one observation and action space for all of them."""

from functools import lru_cache
from typing import Any

import gymnasium as gym
import numpy as np

_KINDS = {"wall": 0, "goal": 1, "lava": 2, "ball": 3}
_EMPTY = len(_KINDS)
_RADIUS = 3
_SIDE = 2 * _RADIUS + 1


class GridView(gym.Wrapper):
    """Shows the 7x7 cells around the agent, turned so that it faces up, as uint8 `[7, 7, 5]`.

    Cells are one-hot over wall, goal, lava, ball and empty; beyond the grid is wall. The actions
    are left, right and forward. The reward is 1 at the goal and 0 elsewhere. A grid with any
    other object, such as a door, raises ValueError.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env.unwrapped)
        self._world: Any = self.env
        # MiniGrid builds its own view inside `step`, at many times the cost of the step itself.
        vars(self._world)["gen_obs"] = self._observe
        self.observation_space = gym.spaces.Box(0, 1, (_SIDE, _SIDE, _EMPTY + 1), np.uint8)
        self.action_space = gym.spaces.Discrete(3)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self._world.step(int(action))
        return obs, float(reward > 0), terminated, truncated, info

    def _observe(self) -> np.ndarray:
        world = self._world
        try:
            cells = bytes([_KINDS[cell.type] if cell else _EMPTY for cell in world.grid.grid])
        except KeyError as error:
            raise ValueError(
                f"{type(world).__name__} has a {error.args[0]}, but the built-in MiniGrid view "
                "only navigates: give a factory that applies your own wrappers"
            ) from None
        x, y = world.agent_pos
        return _window(cells, world.width, int(x), int(y), int(world.agent_dir)).copy()


@lru_cache(maxsize=2**14)
def _window(cells: bytes, width: int, x: int, y: int, heading: int) -> np.ndarray:
    grid = np.frombuffer(cells, np.uint8).reshape(-1, width)
    padded = np.full(np.add(grid.shape, 2 * _RADIUS), _KINDS["wall"])
    padded[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS] = grid
    turned = np.rot90(padded[y : y + _SIDE, x : x + _SIDE], heading + 1)  # heading 0 is east
    return np.eye(_EMPTY + 1, dtype=np.uint8).take(turned, axis=0)
