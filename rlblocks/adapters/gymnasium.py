"""Feeds a buffer from anything with Gymnasium's `reset` and `step`, without importing it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlblocks.adapters.common import differ, map_leaves, per_row, to_numpy, with_extra_fields

if TYPE_CHECKING:
    from rlblocks import Buffer

__all__ = ["Recorder"]

_NEXT_STEP, _SAME_STEP, _DISABLED = _MODES = ("NextStep", "SameStep", "Disabled")
_STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Recorder:
    """Stands in for a single or vector environment, and writes each transition to `buffer`.

    A row has `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. `next_obs` is
    the true final observation at an episode's end, and a reset is never a row. Other attributes
    (`action_space`, `close`, ...) are the environment's. Apply any wrappers before this one.

    Args:
        first_stream: Environment i writes to stream `first_stream + i`. Recorders that share a
            buffer need ranges that do not overlap.
        autoreset_mode: For a vector environment that does not state its own: an `AutoresetMode`,
            "NextStep", "SameStep" or "Disabled".

    Raises:
        ValueError: If a vector environment's autoreset mode is unknown or contradicted.
    """

    def __init__(
        self, env: Any, buffer: Buffer, *, first_stream: int = 0, autoreset_mode: Any = None
    ) -> None:
        self.env = env
        self.buffer = buffer
        inner = getattr(env, "unwrapped", env)
        count = getattr(env, "num_envs", getattr(inner, "num_envs", None))
        if count is None and autoreset_mode is not None:
            raise ValueError("autoreset_mode is for vector environments; this has no num_envs")
        self._mode = None if count is None else _autoreset_mode(env, inner, autoreset_mode)
        self._streams = first_stream + np.arange(count or 1)
        # AsyncVectorEnv(shared_memory=False) still makes a pending autoreset after a manual reset.
        self._reset_stays_pending = self._mode == _NEXT_STEP and not getattr(
            inner, "shared_memory", True
        )
        self._obs: Any = None
        self._ended: Any = None  # Whose episode is over and not yet reset; None for nobody's.

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Resets the environment, or those in `options["reset_mask"]`, and cuts their episodes."""
        # Read it first: Gymnasium removes it from the dict.
        chosen = (options or {}).get("reset_mask") if self._mode else None
        obs, info = self.env.reset(seed=seed, options=options)
        before, self._obs = self._obs, self._copy(obs)
        if chosen is None or before is None:
            self.buffer.end_episode(self._streams)
        else:
            # Some environments ignore the mask and reset them all, which their observations show.
            moved = to_numpy(differ(before, self._obs))
            self.buffer.end_episode(self._streams[to_numpy(chosen) | moved])
        if self._ended is not None and not self._reset_stays_pending:
            self._ended = None if chosen is None else self._ended & ~_like(chosen, self._ended)
        return obs, info

    def step(self, action: Any, **fields: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Steps the environment, records the transition and returns what the environment did.

        `fields` are stored with the row. For a vector environment each is one number for all, or
        has shape `[num_envs, ...]`.

        Raises:
            ValueError: If the environment needs a reset first, or hides a final observation.
                Whenever a step is taken but cannot be stored, its episode is cut at the gap.
        """
        self._require_reset()
        # Copied first, because an environment may write into the arrays it is given or gave.
        row = with_extra_fields(dict.fromkeys(_STEP_FIELDS), self._copy(fields))
        row["obs"], row["action"] = self._obs, self._copy(action)
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        row["next_obs"] = self._obs = self._copy(obs)
        try:
            if self._mode is None:
                row.update(reward=reward, terminated=bool(terminated), truncated=bool(truncated))
                self._record_one(row)
            else:
                row.update(reward=reward, terminated=_flag(terminated), truncated=_flag(truncated))
                self._record_many(row, info)
        except BaseException:
            self.buffer.end_episode(self._streams)
            raise
        return result

    def _require_reset(self) -> None:
        if self._obs is None:
            raise ValueError("call reset() on the Recorder before step()")
        if self._ended is None:
            return
        if self._mode is None:
            stuck = not _resets_itself(self.env)
        else:
            # Tensors are not read: their finished environments are masked until they are reset.
            on_host = isinstance(self._ended, np.ndarray)
            stuck = self._mode == _DISABLED and on_host and self._ended.any()
        if stuck:
            raise ValueError("an episode has ended: call reset() on the Recorder before step()")

    def _record_one(self, row: dict[str, Any]) -> None:
        was_reset = self._ended is not None
        self._ended = row["terminated"] or row["truncated"] or None
        if not was_reset:
            self.buffer.add(row, int(self._streams[0]))

    def _record_many(self, rows: dict[str, Any], info: Any) -> None:
        done = rows["terminated"] | rows["truncated"]
        mask = None if self._ended is None else ~self._ended
        if self._mode == _SAME_STEP:
            rows["next_obs"] = _with_final_obs(rows["next_obs"], done, info)
        elif self._mode == _DISABLED and self._ended is not None:
            self._ended = self._ended | done
        else:
            self._ended = done
        for name in rows.keys() - _STEP_FIELDS:
            rows[name] = map_leaves(lambda leaf: per_row(leaf, len(self._streams)), rows[name])
        self.buffer.extend(rows, self._streams, mask=mask)

    def _copy(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        if isinstance(value, Mapping):
            return {key: self._copy(part) for key, part in value.items()}
        if isinstance(value, tuple):
            if self._mode and value and isinstance(value[0], str):  # A batch of a Text space.
                return np.array(value, dtype=object)
            return tuple(self._copy(part) for part in value)
        if isinstance(value, list) or hasattr(value, "__array__"):
            return np.array(value)
        return value


def _autoreset_mode(env: Any, inner: Any, given: Any) -> str:
    # The attribute first: older versions share one metadata dict among environments of a class.
    stated = getattr(inner, "autoreset_mode", None)
    stated = stated or getattr(env, "metadata", {}).get("autoreset_mode")
    modes = {getattr(mode, "value", mode) for mode in (stated, given) if mode is not None}
    if len(modes) != 1 or not modes <= set(_MODES):
        raise ValueError(
            f"need one autoreset mode out of {_MODES}, but the environment states {stated!r} "
            f"and the argument autoreset_mode is {given!r}"
        )
    return modes.pop()


def _resets_itself(env: Any) -> bool:
    """Whether a single environment's `Autoreset` wrapper will turn the next step into a reset."""
    try:
        return bool(env.get_wrapper_attr("autoreset"))
    except AttributeError:
        return False


def _flag(value: Any) -> Any:
    return value.bool() if isinstance(value, torch.Tensor) else np.asarray(value, dtype=bool)


def _like(value: Any, model: Any) -> Any:
    """`value` as a tensor on the same device if `model` is one, and otherwise as no tensor."""
    if isinstance(model, torch.Tensor):
        return torch.as_tensor(value, device=model.device)
    return to_numpy(value) if isinstance(value, torch.Tensor) else value


def _with_final_obs(obs: Any, done: Any, info: Any) -> Any:
    """A copy of `obs` in which finished environments have their last observation."""
    final: Any
    if isinstance(info, Mapping):
        final = info.get("final_obs", info.get("final_observation"))
    else:
        final = [each.get("final_obs") for each in info]
    unbatched = isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)
    if final is not None and not unbatched:
        return map_leaves(lambda first, last: _select(done, last, first), obs, final)

    obs = map_leaves(lambda x: x.clone() if isinstance(x, torch.Tensor) else x.copy(), obs)
    for index in np.flatnonzero(to_numpy(done)):
        if final is None or final[index] is None:
            raise ValueError(
                f"environment {index} ended an episode and reset in the same step, but its info "
                "has no 'final_obs', so the transition's next_obs is unknown"
            )
        map_leaves(lambda x, last, i=index: x.__setitem__(i, _like(last, x)), obs, final[index])
    return obs


def _select(done: Any, last: Any, first: Any) -> Any:
    done = _like(done, first).reshape(-1, *[1] * (first.ndim - 1))
    where: Any = torch.where if isinstance(first, torch.Tensor) else np.where
    return where(done, _like(last, first), first)
