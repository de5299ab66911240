"""Observations that an environment has stacked already, under a trainer. Not public."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlblocks import Buffer, FrameStack
from rlblocks.adapters.common import differ, leaves, map_leaves

_LOOKED_AT = 32  # steps of each write
# Coordinates may shift like frames by chance. It takes so many steps, and so many different ones.
_STEPS, _DIFFERENT = 8, 3


def frames_of(buffer: Buffer) -> int | None:
    """The buffer's `frame_stack`."""
    return next((each.k for each in buffer.readers if isinstance(each, FrameStack)), None)


class StackDetector:
    """Finds an entry of the observations that every step shifts by a frame, along any axis.

    A trainer shows its buffer no environment, so only the steps can tell. An entry that is no
    stack is found out within a few of them, and costs nothing from then on.
    """

    def __init__(self) -> None:
        self._shifts: dict[int, list[tuple[int, int]]] = {}  # by entry: each axis and frame size
        self._moves: dict[int, list[int]] = {}  # by entry: a hash of each step that changed it

    def require_frames(self, obs: Any, next_obs: Any, done: Any, advice: str) -> None:
        """Raises `ValueError` once these steps `[n, ...]` and the earlier ones show stacks."""
        for entry, (old, new) in enumerate(
            leaves(map_leaves(lambda *pair: [*pair], obs, next_obs))
        ):
            shifts = self._shifts.get(entry)
            if shifts is None:
                sizes = list(enumerate(old.shape))[1:] if old.dtype != object else []
                shifts = [(axis, k) for axis, n in sizes for k in range(1, n) if n % k == 0]
            if shifts:
                old, new = old[~done][:_LOOKED_AT], new[~done][:_LOOKED_AT]
                shifts = [shift for shift in shifts if is_shifted(old, new, *shift)]
            self._shifts[entry] = shifts
            if not shifts:
                continue
            moves = self._moves.setdefault(entry, [])
            moves += [hash(str(stack.tolist())) for stack in new[differ(old, new)]]
            del moves[:-1000]
            if len(moves) >= _STEPS and len(set(moves)) >= _DIFFERENT:
                raise ValueError(
                    f"observations of shape {list(old.shape[1:])} are stacks of frames already, "
                    f"and frame_stack would stack them again: {advice}"
                )


def is_shifted(old: Any, new: Any, axis: int, frame: int) -> bool:
    old, new = old.swapaxes(1, axis), new.swapaxes(1, axis)
    return not differ(old[:, frame:], new[:, :-frame]).any()


def newest_frames(rows: dict[str, Any], frames: int, begins: np.ndarray) -> dict[str, Any]:
    """`rows` with the last frame of each stack. `begins` marks the first steps of episodes.

    Raises `ValueError` unless `FrameStack(frames)` would make the same stacks of them again.
    """

    def check(old: np.ndarray, new: np.ndarray) -> None:
        if old.shape[1:2] != (frames,) or not is_shifted(old, new, 1, 1):
            raise ValueError(
                f"save_only_last_obs needs stacks of frame_stack={frames} frames on their first "
                f"axis, oldest first; observations of shape {list(old.shape[1:])} are not"
            )
        if not is_shifted(old[begins], old[begins], 1, 1):
            raise ValueError(
                "an episode's first stack does not repeat its first frame, as the buffer's would: "
                'use padding_type="reset" and begin at a reset, or store whole stacks by leaving '
                "out save_only_last_obs and frame_stack"
            )

    map_leaves(check, rows["obs"], rows["next_obs"])
    return rows | {
        name: map_leaves(lambda stack: stack[:, -1], rows[name]) for name in ("obs", "next_obs")
    }
