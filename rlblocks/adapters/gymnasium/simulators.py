"""What an environment and its wrappers say of their resets, each library in its own way."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlblocks.adapters.common import to_numpy

NEXT_STEP, SAME_STEP, DISABLED = _MODES = ("NextStep", "SameStep", "Disabled")
# Gymnasium's and Isaac Lab's name, ManiSkill's, and SuperSuit's.
_FINAL_OBS = ("final_obs", "final_observation", "terminal_observation")


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then what they wrap."""
    while env is not None:
        yield env
        own = getattr(env, "__dict__", {})
        env = own.get("env", own.get("_env"))


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def count_of(env: Any) -> int | None:
    """How many environments it steps together, or `None` if it has no such axis."""
    if any(type(layer).__name__ == "CPUGymWrapper" for layer in layers(env)):  # ManiSkill's
        return None
    return getattr(env, "num_envs", getattr(unwrapped(env), "num_envs", None))


def is_maniskill(env: Any) -> bool:
    return hasattr(unwrapped(env), "gpu_sim_enabled")


def autoreset_mode_of(env: Any, given: Any) -> str:
    """Raises `ValueError` if it is unknown, or `given` is not what the environment states."""
    stated = _stated_mode(env)
    named = [mode for mode in (stated, given) if mode is not None] or [_usual_mode(env)]
    modes = {getattr(mode, "value", mode) for mode in named}
    if len(modes) != 1 or not modes <= set(_MODES):
        raise ValueError(
            f"need one autoreset mode out of {_MODES}, but the environment states {stated!r} "
            f"and the argument autoreset_mode is {given!r}"
        )
    return modes.pop()


def _stated_mode(env: Any) -> Any:
    # ManiSkill's vector wrapper writes "SameStep" into metadata that all its environments share,
    # whatever its `auto_reset` is.
    for layer in layers(env):
        if hasattr(layer, "auto_reset") and hasattr(layer, "ignore_terminations"):
            return SAME_STEP if layer.auto_reset else DISABLED
    if is_maniskill(env):
        return None
    # The attribute first: older versions share one metadata dict among environments of a class.
    stated = getattr(unwrapped(env), "autoreset_mode", None)
    return stated or getattr(env, "metadata", {}).get("autoreset_mode")


def _usual_mode(env: Any) -> str | None:
    """Of the libraries that state none."""
    inner = unwrapped(env)
    is_isaac_lab = hasattr(inner, "episode_length_buf") and hasattr(inner, "cfg")
    if is_isaac_lab or type(inner).__module__.startswith("supersuit."):
        return SAME_STEP
    return DISABLED if is_maniskill(env) else None


def withholds_final_obs(env: Any) -> bool:
    """Whether Isaac Lab's setting for it is off."""
    return getattr(getattr(unwrapped(env), "cfg", None), "compute_final_obs", None) is False


def final_obs_in(info: Any) -> Any:
    """The observations before a reset in the same step: a batch, a list, or `None`."""
    if not isinstance(info, Mapping):
        return [final_obs_in(each) for each in info]
    if (key := next((key for key in _FINAL_OBS if key in info), None)) is not None:
        return info[key]
    by_agent = {agent: part for agent, part in info.items() if isinstance(part, Mapping)}
    return {a: part["final_obs"] for a, part in by_agent.items() if "final_obs" in part} or None


class PartialReset(NamedTuple):
    """The environments that a reset names."""

    named: Any  # A mask, indices or a slice.
    obeyed: bool  # An environment may ignore an option, and reset them all.

    def mask(self, count: int) -> np.ndarray:
        named = self.named
        if not isinstance(named, slice):
            named = to_numpy(named)
            named = named if named.dtype == bool else named.astype(np.int64)
        mask = np.zeros(count, bool)
        mask[named] = True
        return mask


def partial_reset(env: Any, options: Any, env_ids: Any) -> PartialReset | None:
    """By Isaac Lab's argument, ManiSkill's option or Gymnasium's. `None` if all are reset."""
    options = options or {}
    if env_ids is not None:
        return PartialReset(env_ids, obeyed=True)
    if options.get("env_idx") is not None:
        return PartialReset(options["env_idx"], obeyed=is_maniskill(env))
    if options.get("reset_mask") is not None:
        return PartialReset(to_numpy(options["reset_mask"]).astype(bool), obeyed=False)
    return None
