"""One task of a curriculum, and how its environment is made."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlblocks.experiments.grid_view import GridView
from rlblocks.experiments.names import count_field, import_callable, import_module, unknown
from rlblocks.experiments.recipes import explain, name_of
from rlblocks.extras import import_extra

# A greedy policy can walk in circles for ever.
_FALLBACK_MAX_STEPS = 1000


@attrs.frozen
class Task:
    """`steps` steps of training on `env`: a Gymnasium id, "module:function" or a callable.

    `options` go to the environment. Episodes are truncated after `max_steps` (default: the
    environment's registered limit, or 1,000). An episode is a success if its return reaches
    `solved_at` (default: the registered reward threshold, or else any return above 0).
    Raises ValueError for an unknown environment, with the nearest match.
    """

    env: str | Callable[..., gym.Env]
    steps: int = count_field()
    name: str | None = attrs.field(default=None, kw_only=True)
    options: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)
    max_steps: int | None = count_field(default=None, kw_only=True)
    solved_at: float | None = attrs.field(default=None, kw_only=True)
    # Resolved here, because a worker process does not see what this one has registered.
    source: EnvSpec | Callable[..., gym.Env] = attrs.field(init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        for key, kind, expected in (
            ("name", str | None, "text"),
            ("options", Mapping, "a table"),
            ("solved_at", int | float | None, "a number"),
        ):
            if not isinstance(getattr(self, key), kind):
                raise TypeError(f"{key} must be {expected}, got {getattr(self, key)!r}")
        object.__setattr__(self, "source", _resolve(self.env))

    @property
    def label(self) -> str:
        """The name that tables and figures show."""
        return self.name or (self.env if isinstance(self.env, str) else name_of(self.env))

    def make(self) -> gym.Env:
        """A new environment with a time limit, whose observations are single arrays."""
        env = self._make_raw()
        max_steps = self.max_steps or (env.spec and env.spec.max_episode_steps)
        if _is_raw_minigrid(env):
            world: Any = env.unwrapped
            world.max_steps = max_steps or world.max_steps
            return GridView(env)
        if not isinstance(env.observation_space, gym.spaces.Box):
            env = gym.wrappers.FlattenObservation(env)
        return gym.wrappers.TimeLimit(env, max_steps or _FALLBACK_MAX_STEPS)

    def _make_raw(self) -> gym.Env:
        creator: Any = self.source
        try:
            if isinstance(self.source, EnvSpec):
                entry: Any = self.source.entry_point
                creator = entry if callable(entry) else load_env_creator(entry)
                return gym.make(
                    self.source, self.max_steps, disable_env_checker=True, **self.options
                )
            env = creator(**self.options)
        except (TypeError, gym.error.Error) as error:
            raise explain(error, self.label, [*inspect.signature(creator).parameters]) from error
        if not isinstance(env, gym.Env):
            raise TypeError(f"{self.label} must return a gymnasium.Env, got {type(env).__name__}")
        return env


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
