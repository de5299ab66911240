"""Environments that stack frames themselves: noticing them, and taking the newest frame."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rlblocks import FrameStack
from rlblocks.adapters.common import leaves, take, to_numpy
from rlblocks.adapters.gymnasium.simulators import layers, unwrapped

_LARGEST_STACK = 16  # An image that scrolls by a line is no stack of 84.
_STEPS_AS_PROOF = 8
_STEPS_TO_WATCH = 200
_STACKS_OF_STACKS = (
    "the environment stacks frames and so does the buffer (frame_stack), which gives stacks of "
    "stacks; pass newest_frame=True to the Recorder, so that each frame is stored once, or "
    "newest_frame=False to store its observations as they are"
)
_OTHER_PADDING = (
    "the buffer fills an episode's first stacks with its first frame and the environment does not, "
    "so replay would not show what the agent saw; give the environment padding_type='reset', or "
    "store whole stacks: leave out newest_frame and frame_stack"
)


class Frames:
    """Gives the buffer the observations from which its readers make what the agent saw.

    Raises `ValueError` where they would make something else.
    """

    def __init__(self, env: Any, buffer: Any, newest: bool | Callable[[Any], Any] | None) -> None:
        readers = getattr(buffer, "readers", None)
        reader = next((each for each in readers or () if isinstance(each, FrameStack)), None)
        self._newest = newest
        self._size = reader.k if reader else None
        self._keys = getattr(reader, "keys", None)
        self._watch = StackWatch() if reader and newest is None else None
        # A stand-in that does not show its readers may stack too.
        self._restacks = bool(newest) and (reader is not None or readers is None)
        self._starting: set[int] = set()  # The streams whose next row begins an episode.
        if self._watch and _wrapper_settings(env, "stack_size", "num_stack"):
            raise ValueError(_STACKS_OF_STACKS)
        if self._restacks and any(pad != "reset" for pad in _wrapper_settings(env, "padding_type")):
            raise ValueError(_OTHER_PADDING)

    def start_episodes(self, streams: np.ndarray) -> None:
        if self._restacks:
            self._starting.update(streams.tolist())

    def stored(self, rows: dict[str, Any], streams: Any, mask: Any) -> dict[str, Any]:
        """One row if `streams` is an int, and otherwise one for each of them."""
        batched = not isinstance(streams, int)
        if self._watch is not None:
            step = self._stacked_part(rows["obs"]), self._stacked_part(rows["next_obs"])
            # The first environment speaks for all.
            if self._watch.sees_stacks(*(take(step, 0) if batched else step)):
                held = ". Earlier steps are in the buffer: make a new one" * (self._watch.steps > 0)
                raise ValueError(_STACKS_OF_STACKS + held)
            self._watch = None if self._watch.finished else self._watch
        if not self._newest:
            return rows
        frames = {name: self._newest_of(rows[name], batched) for name in ("obs", "next_obs")}
        if self._restacks:
            self._check_first_stacks(rows, np.atleast_1d(streams), mask, batched)
        return rows | frames

    def _stacked_part(self, obs: Any) -> Any:
        return {key: obs[key] for key in self._keys} if self._keys else obs

    def _newest_of(self, obs: Any, batched: bool) -> Any:
        if callable(self._newest):
            return self._newest(obs)
        newest = newest_in_stack(self._stacked_part(obs), batched)
        return dict(obs) | newest if self._keys else newest

    def _check_first_stacks(
        self, rows: dict[str, Any], streams: np.ndarray, mask: Any, batched: bool
    ) -> None:
        written = np.ones(len(streams), bool) if mask is None else to_numpy(mask)
        for row in np.flatnonzero(written) if self._starting else ():
            if streams[row] in self._starting:
                stack = self._stacked_part(rows["obs"])
                self._require_repeats(take(stack, row) if batched else stack)
                self._starting.remove(streams[row])
        done = rows["terminated"] | rows["truncated"]
        # To read a device's flags at each step would make the host wait.
        self._restacks = getattr(done, "is_cpu", True)
        self.start_episodes(streams[written & to_numpy(done).reshape(len(streams), -1).all(1)])

    def _require_repeats(self, stack: Any) -> None:
        """That an episode's first observation is one frame, as often as the buffer repeats it."""
        arrays = _as_arrays(leaves(stack))
        if callable(self._newest):  # Which axis holds the frames is not known.
            if self._size and arrays and not any(_repeats(each, self._size) for each in arrays):
                raise ValueError(f"with frame_stack={self._size}, {_OTHER_PADDING}")
            return
        for frames in arrays:
            if len(frames) != (self._size or len(frames)):
                raise ValueError(
                    f"the environment stacks {len(frames)} frames, and the buffer {self._size}; "
                    f"give it frame_stack={len(frames)}"
                )
            if not _alike_along(frames, 0):
                raise ValueError(_OTHER_PADDING)


def _wrapper_settings(env: Any, *names: str) -> list[Any]:
    """What its wrappers, or those of the environments within it, hold under these names."""
    owns = [getattr(layer, "__dict__", {}) for layer in layers(env)]
    found = [own[name] for own in owns for name in names if name in own]
    if hasattr(inner := unwrapped(env), "env_fns"):
        for name in names:
            if all(inner.call("has_wrapper_attr", name)):
                found += inner.call("get_wrapper_attr", name)
    return found


def _repeats(array: np.ndarray, times: int) -> bool:
    """Whether some axis holds one thing that many times, in blocks or interleaved."""
    turned = [np.moveaxis(array, axis, 0) for axis, n in enumerate(array.shape) if n % times == 0]
    return any(
        _alike_along(each.reshape(times, -1), 0)
        or _alike_along(each.reshape(len(each) // times, times, -1), 1)
        for each in turned
    )


def _alike_along(array: np.ndarray, axis: int) -> bool:
    first = np.broadcast_to(array.take([0], axis), array.shape)
    return np.array_equal(array, first, equal_nan=array.dtype.kind == "f")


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
        self.steps = 0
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
                elif _is_no_accident(old, new, shift):
                    return True
                elif not np.array_equal(old[shift:], old[:-shift]):  # or it fits without moving
                    self._scores[leaf, axis, shift] += 1
        self.steps += 1
        best = max(self._scores.values(), default=0)
        self.finished = abs(best) >= _STEPS_AS_PROOF or self.steps == _STEPS_TO_WATCH
        return best >= _STEPS_AS_PROOF


def _is_no_accident(old: np.ndarray, new: np.ndarray, shift: int) -> bool:
    """Whether one step is proof: a frame of several numbers is new, and varied ones moved along."""
    moved = old[:shift].size > 1 and not np.array_equal(old, new)
    return moved and len(np.unique(old[shift:])) > 2


def _is_numbers(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype != object


def _as_arrays(found: list[Any]) -> list[np.ndarray]:
    floats = [leaf.float() if isinstance(leaf, torch.Tensor) else leaf for leaf in found]
    return [to_numpy(leaf) for leaf in floats if _is_numbers(leaf) and leaf.ndim]


def _host_arrays(obs: Any) -> list[np.ndarray]:
    """To read a device's tensors would make the host wait."""
    return _as_arrays([leaf for leaf in leaves(obs) if getattr(leaf, "is_cpu", True)])
