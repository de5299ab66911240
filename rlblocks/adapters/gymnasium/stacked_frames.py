"""Environments that stack frames themselves: noticing them, and taking the newest frame."""

import itertools
from collections import Counter
from typing import Any

import numpy as np
import torch

from rlblocks.adapters.common import leaves, to_numpy

_LARGEST_STACK = 16  # An image that scrolls by a line is no stack of 84.
_STEPS_AS_PROOF = 8
_STEPS_TO_WATCH = 200


def has_stacking_wrapper(env: Any) -> bool:
    """Whether Gymnasium's `FrameStackObservation` wraps it, or the environments within it."""
    if hasattr(inner := getattr(env, "unwrapped", env), "env_fns"):
        return any(inner.call("has_wrapper_attr", "stack_size"))
    return hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("stack_size")


def newest_in_stack(obs: Any, batched: bool) -> Any:
    """The last frame of stacks `[k, ...]`, or `[num_envs, k, ...]` if `batched`."""
    if isinstance(obs, dict):
        return {key: newest_in_stack(part, batched) for key, part in obs.items()}
    if isinstance(obs, tuple):
        # Gymnasium stacks what is no array, such as text or graphs, as a tuple.
        if all(map(_is_numbers, leaves(obs))) and not hasattr(obs[-1], "_fields"):
            return tuple(newest_in_stack(part, batched) for part in obs)
        return obs[-1]
    obs = obs if isinstance(obs, torch.Tensor) else np.asarray(obs)
    if obs.ndim <= batched:
        raise ValueError(
            f"newest_frame=True needs stacks of frames, but an observation has shape "
            f"{list(obs.shape)}; pass a function that picks the frame instead"
        )
    return obs[:, -1] if batched else obs[-1]


class StackWatch:
    """Tells from the first steps whether each observation is the one before it, moved along.

    That finds stacks which no known wrapper made, along the first axis or the last.
    """

    def __init__(self) -> None:
        self.finished = False
        self._steps = 0
        # For a leaf, an axis and a shift: the steps that fitted it, less those that did not.
        self._scores: Counter[tuple[int, int, int]] = Counter()

    def sees_stacks(self, obs: Any, next_obs: Any) -> bool:
        """Takes one step of one environment. A reset among the steps does no harm."""
        pairs = zip(_host_arrays(obs), _host_arrays(next_obs), strict=False)
        for leaf, (before, after) in enumerate(pairs):
            for axis, frames in itertools.product((0, -1), range(2, _LARGEST_STACK + 1)):
                shift, rest = divmod(before.shape[axis], frames)
                if rest or before.shape != after.shape:
                    continue
                old, new = before.swapaxes(0, axis), after.swapaxes(0, axis)
                if not np.array_equal(old[shift:], new[:-shift]):
                    self._scores[leaf, axis, shift] -= 1
                elif not np.array_equal(old[shift:], old[:-shift]):  # or it fits without moving
                    self._scores[leaf, axis, shift] += 1
        self._steps += 1
        best = max(self._scores.values(), default=0)
        self.finished = abs(best) >= _STEPS_AS_PROOF or self._steps == _STEPS_TO_WATCH
        return best >= _STEPS_AS_PROOF


def _is_numbers(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype != object


def _host_arrays(obs: Any) -> list[np.ndarray]:
    """To read a device's tensors would make the host wait."""
    on_host = [leaf for leaf in leaves(obs) if getattr(leaf, "is_cpu", True)]
    floats = [leaf.float() if isinstance(leaf, torch.Tensor) else leaf for leaf in on_host]
    return [to_numpy(leaf) for leaf in floats if _is_numbers(leaf) and leaf.ndim]
