"""MiniGrid's tasks, with one observation and action space for all of them."""

from functools import lru_cache
from typing import Any

import gymnasium as gym
import numpy as np

VIEWS = ("navigation", "objects")

# Navigation has the first five. A door is open, closed or locked, as MiniGrid numbers them.
_KINDS = ("wall", "goal", "lava", "ball", "empty", "key", "box", "door", "closed", "locked")
_COLORS = ("red", "green", "blue", "purple", "yellow", "grey")
_NAVIGATION = {kind: _KINDS.index(kind) for kind in _KINDS[:4]}
_EMPTY = _KINDS.index("empty")
_RADIUS = 3
_SIDE = 2 * _RADIUS + 1


def _planes(view: str) -> np.ndarray:
    """`[codes, channels]`. A cell's code is its kind, plus ten times its colour counted from 1."""
    if view == "navigation":
        return np.eye(_EMPTY + 1, dtype=np.uint8)
    colors, kinds = np.divmod(np.arange(len(_KINDS) * (len(_COLORS) + 1)), len(_KINDS))
    parts = np.eye(len(_KINDS))[kinds], np.eye(len(_COLORS) + 1)[colors, 1:]
    return np.hstack(parts).astype(np.uint8)


_PLANES = {view: _planes(view) for view in VIEWS}


class GridView(gym.Wrapper):
    """Shows the 7x7 cells around the agent, turned so that it faces up. Beyond the grid is wall.

    The view "navigation" is uint8 `[7, 7, 5]`, one-hot over wall, goal, lava, ball and empty, with
    the actions left, right and forward; any other object raises ValueError. The view "objects" is
    `[7, 7, 16]`: also key, box, and open, closed and locked door, then six colours. Its middle
    cell shows what the agent carries, and it has MiniGrid's seven actions. In both, the reward is
    1 where MiniGrid's is positive, and else 0.
    """

    def __init__(self, env: gym.Env, view: str | None = None) -> None:
        super().__init__(env.unwrapped)
        world: Any = self.env
        self._world = world
        if view is None:
            world.reset(seed=0)
            navigates = all(cell.type in _NAVIGATION for cell in world.grid.grid if cell)
            view = "navigation" if navigates else "objects"
        self.view = view
        # MiniGrid builds its own view inside `step`, at many times the cost of the step itself.
        vars(self._world)["gen_obs"] = self._observe
        shape = (_SIDE, _SIDE, _PLANES[view].shape[1])
        self.observation_space = gym.spaces.Box(0, 1, shape, np.uint8)
        self.action_space = gym.spaces.Discrete(3 if view == "navigation" else 7)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self._world.step(int(action))
        return obs, float(reward > 0), terminated, truncated, info

    def _observe(self) -> np.ndarray:
        world = self._world
        x, y = map(int, world.agent_pos)
        if self.view == "objects":
            codes = [_code(cell) for cell in world.grid.grid]
            codes[y * world.width + x] = _code(world.carrying)
        else:
            try:
                codes = [_NAVIGATION[cell.type] if cell else _EMPTY for cell in world.grid.grid]
            except KeyError as error:
                raise ValueError(
                    f"{type(world).__name__} has a {error.args[0]}, but this view only navigates: "
                    'give the task view = "objects"'
                ) from None
        return _window(self.view, bytes(codes), world.width, x, y, int(world.agent_dir)).copy()


def _code(cell: Any) -> int:
    if cell is None:
        return _EMPTY
    if cell.type in ("wall", "goal", "lava"):  # Their colour tells nothing.
        return _KINDS.index(cell.type)
    kind = _KINDS.index("empty" if cell.type == "floor" else cell.type) + cell.encode()[2]
    return kind + len(_KINDS) * (1 + _COLORS.index(cell.color))


@lru_cache(maxsize=2**14)
def _window(view: str, cells: bytes, width: int, x: int, y: int, heading: int) -> np.ndarray:
    grid = np.frombuffer(cells, np.uint8).reshape(-1, width)
    padded = np.full(np.add(grid.shape, 2 * _RADIUS), _KINDS.index("wall"))
    padded[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS] = grid
    turned = np.rot90(padded[y : y + _SIDE, x : x + _SIDE], heading + 1)  # heading 0 is east
    return _PLANES[view].take(turned, axis=0)
