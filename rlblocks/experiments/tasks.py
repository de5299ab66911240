"""One task of a curriculum, and how its environment is made."""

import inspect
import math
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlblocks.checks import optional, real_number, setting
from rlblocks.experiments.grid_view import VIEWS, GridView
from rlblocks.experiments.names import count, import_callable, import_module, unknown
from rlblocks.experiments.recipes import explain, name_of
from rlblocks.extras import import_extra

# A greedy policy can walk in circles for ever.
FALLBACK_MAX_STEPS = 10_000


@attrs.frozen
class Task:
    """`steps` steps of training on `env`: a Gymnasium id, "module:function" or a callable.

    Raises ValueError for an unknown environment, with the nearest match.

    Args:
        options: Go to the environment's constructor. One that it does not take sets the
            attribute of that name, such as Pendulum's mass `m`.
        max_steps: Truncates episodes. Default: the registered limit, or 10,000.
        evaluation_steps: Ends evaluation episodes sooner than that.
        solved_at: The return that is a success. Default: the registered threshold, or else any
            return above 0.
        drift: Options as `[first, last]`, which move linearly through each stage, episode by
            episode. Evaluation uses the last values.
        train: If false, the task is only evaluated, and needs no `steps`.
        view: For MiniGrid, "navigation" or "objects". Default: the first that shows the grid.
        planes: Pads the last axis of observations with zeros, to this length. Default: for grids
            of flags `[height, width, planes]`, as MinAtar has, the most that any task has.
    """

    env: str | Callable[..., gym.Env]
    steps: int = setting(optional(count), default=None)
    name: str | None = attrs.field(default=None, kw_only=True)
    options: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)
    max_steps: int | None = setting(optional(count), default=None, kw_only=True)
    solved_at: float | None = attrs.field(default=None, kw_only=True)
    drift: Mapping[str, Sequence[float]] = attrs.field(factory=dict, kw_only=True)
    train: bool = attrs.field(default=True, kw_only=True)
    view: str | None = attrs.field(default=None, kw_only=True)
    planes: int | None = setting(optional(count), default=None, kw_only=True)
    evaluation_steps: int | None = setting(optional(count), default=None, kw_only=True)
    # Resolved here, because a worker process does not see what this one has registered.
    source: EnvSpec | Callable[..., gym.Env] = attrs.field(init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        for key, kind, expected in (
            ("name", str | None, "text"),
            ("options", Mapping, "a table"),
            ("solved_at", int | float | None, "a number"),
            ("drift", Mapping, "a table"),
            ("train", bool, "true or false"),
        ):
            if not isinstance(getattr(self, key), kind):
                raise TypeError(f"{key} must be {expected}, got {getattr(self, key)!r}")
        if self.train and self.steps is None:
            raise ValueError("the task key 'steps' is missing")
        if self.solved_at is not None:
            real_number("solved_at", self.solved_at, -math.inf)
        if self.view not in (None, *VIEWS):
            raise unknown("view", str(self.view), VIEWS)
        for key, ends in self.drift.items():
            if not (isinstance(ends, list | tuple) and len(ends) == 2):
                raise ValueError(f"the drift of {key} must be [first, last], got {ends!r}")
            for end in ends:
                real_number(f"each end of the drift of {key}", end, -math.inf)
            if key in self.options or not self.train:
                raise ValueError(f"{key} cannot drift: it is among the options, or train is false")
        object.__setattr__(self, "source", _resolve(self.env))

    @property
    def label(self) -> str:
        """The name that tables and figures show: `name`, or the environment with its options."""
        if self.name:
            return self.name
        plain = str | int | float | tuple | list
        shown = [f"{k}={v}" if isinstance(v, plain) else k for k, v in sorted(self.options.items())]
        shown += [f"{key}={first} to {last}" for key, (first, last) in sorted(self.drift.items())]
        base = self.env if isinstance(self.env, str) else name_of(self.env)
        return f"{base} ({textwrap.shorten(', '.join(shown), 60)})" if shown else base

    def make(self, progress: float = 1.0) -> gym.Env:
        """A new environment with a time limit, whose observations are single arrays.

        Drifting options are the share `progress` of their way along.
        """
        drifted = {k: (1 - progress) * a + progress * b for k, (a, b) in self.drift.items()}
        env = self._make_raw({**self.options, **drifted})
        max_steps = self.max_steps or (env.spec and env.spec.max_episode_steps)
        if _is_raw_minigrid(env):
            world: Any = env.unwrapped
            world.max_steps = max_steps or world.max_steps
            return self._padded(GridView(env, self.view))
        if self.view is not None:
            raise ValueError(f"{self.label}: view is for MiniGrid without wrappers of your own")
        if not isinstance(env.observation_space, gym.spaces.Box):
            env = gym.wrappers.FlattenObservation(env)
        return gym.wrappers.TimeLimit(self._padded(env), max_steps or FALLBACK_MAX_STEPS)

    def _padded(self, env: gym.Env) -> gym.Env:
        if self.planes is None:
            return env
        space: Any = env.observation_space
        if not space.shape or space.shape[-1] > self.planes:
            raise ValueError(
                f"{self.label}: observations of shape {space.shape} cannot be padded to "
                f"planes = {self.planes}"
            )
        zeros = np.zeros((*space.shape[:-1], self.planes - space.shape[-1]), space.dtype)

        def pad(values: Any) -> np.ndarray:
            return np.concatenate([values, zeros], -1)

        padded = gym.spaces.Box(pad(space.low), pad(space.high), dtype=space.dtype)
        return gym.wrappers.TransformObservation(env, pad, padded)

    def _make_raw(self, options: dict[str, Any]) -> gym.Env:
        creator: Any = self.source
        if isinstance(self.source, EnvSpec):
            entry: Any = self.source.entry_point
            creator = entry if callable(entry) else load_env_creator(entry)
        parameters = inspect.signature(creator).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        taken = {key: value for key, value in options.items() if takes_any or key in parameters}
        try:
            if isinstance(self.source, EnvSpec):
                env = gym.make(self.source, self.max_steps, disable_env_checker=True, **taken)
            else:
                env = creator(**taken)
        except (TypeError, gym.error.Error) as error:
            raise explain(error, self.label, [*parameters]) from error
        if not isinstance(env, gym.Env):
            raise TypeError(f"{self.label} must return a gymnasium.Env, got {type(env).__name__}")
        attributes = [key for key in vars(env.unwrapped) if not key.startswith("_")]
        for key in (key for key in options if key not in taken):
            if key not in attributes:
                raise ValueError(
                    f"{self.label}: {unknown('option', key, [*parameters, *attributes])}"
                )
            setattr(env.unwrapped, key, options[key])
        return env


def with_common_view(tasks: Sequence[Task]) -> list[Task]:
    """Gives the tasks one shape of observation where that is plain, as one agent plays them.

    If one MiniGrid task needs the view of objects, all get it. Grids of flags get the most planes.
    """
    views, planes = [], []
    for task in tasks:
        with task.make() as env:
            space: Any = env.observation_space
            views.append(env.view if isinstance(env, GridView) else None)
            is_grid = space.dtype == bool and len(space.shape) == 3 and not views[-1]
            planes.append(space.shape[-1] if is_grid else 0)
    common = []
    for task, view, own in zip(tasks, views, planes, strict=True):
        if "objects" in views and view and not task.view:
            task = attrs.evolve(task, view="objects")
        if 0 < own < max(planes) and not task.planes:
            task = attrs.evolve(task, planes=max(planes))
        common.append(task)
    return common


def _resolve(env: Any) -> EnvSpec | Callable[..., gym.Env]:
    if callable(env):
        return env
    if not isinstance(env, str):
        raise TypeError(f"env must be a Gymnasium id, 'module:function' or callable, got {env!r}")
    module, _, name = env.rpartition(":")
    if module:
        import_module(module)  # Gymnasium's own "module:Id-v0" registers on import.
        if name not in gym.registry and name.isidentifier():
            return import_callable(env)
    if name not in gym.registry and name.lower().startswith("mini"):
        import_extra("minigrid", "experiments")
    if name.lower().startswith("minatar") and "MinAtar/Breakout-v0" not in gym.registry:
        import_extra("minatar.gym", "minatar").register_envs()
    if name not in gym.registry:
        raise unknown("environment", name, gym.registry)
    return gym.registry[name]


def _is_raw_minigrid(env: gym.Env) -> bool:
    module = sys.modules.get("minigrid.minigrid_env")
    if module is None or not isinstance(env.unwrapped, module.MiniGridEnv):
        return False
    # GridView bypasses wrappers, so it must leave alone an environment that has the user's.
    inert = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, gym.wrappers.TimeLimit)
    while isinstance(env, inert):
        env = env.env
    return env is env.unwrapped
