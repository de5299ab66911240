"""Where new steps stand in their streams. Only this decides which are consecutive."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from rlblocks.kernels.streams import Streams
from rlblocks.kernels.structures import (
    CONTEXT,
    CUT,
    EARLIER,
    ENDS,
    FILLER,
    IN_CALL,
    LAST,
    NUMBER,
    POSITION,
    Ledger,
)
from rlblocks.storage.devices import constant, kept, masked
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import can_look_at, pick, put, take


def mark_steps(
    ledger: Ledger, streams: Streams, steps: Incoming, given: Tensor | int
) -> tuple[Tensor, bool, bool, bool]:
    """The marks of `steps`, which belong to the streams `given`. Only two rows if none are joined.

    Then whether there may be a gap among them, an episode's first step, and an episode's last.
    """
    reach, order, mask = streams.reach, ledger.ramp(steps.count), steps.mask
    one_stream = isinstance(given, int) and mask is None
    stream = torch.full_like(order, given) if isinstance(given, int) else given
    stream = stream if mask is None else torch.where(mask, stream, constant(streams.count, order))
    if reach is None:
        return stream.expand(2, -1), False, False, False
    # The rest is in the order of the streams, where a step lies after the one that it follows.
    stream, source = (stream, order) if one_stream else stream.sort(stable=True)
    first, unreal = torch.searchsorted(stream, stream), stream == streams.count
    in_call, earlier = first < order, source.roll(1)
    ended, length = take(_episode_ends(streams, steps), earlier), take(streams.length, stream)
    opens = torch.where(in_call, ended, length == 0).logical_or_(unreal)
    begins = opens
    for next_key, key in streams.frames.items():
        frames = take(streams.last_frames[next_key], stream)
        if steps.count > 1:
            frames = pick(in_call, take(steps.tensor(next_key), earlier), frames)
        begins = begins | _differ(take(steps.tensor(key), source), frames)
    gap = begins != opens
    start = torch.where(begins, order, first).cummax(0).values
    positions = order - start + length.masked_fill_(take(begins, start), 0)
    numbers = order - first + take(streams.steps, stream)
    follows = torch.where(in_call, -2 - earlier, take(streams.newest, stream))
    follows.masked_fill_(unreal if reach.crosses else begins, -1)
    roles = unreal * FILLER
    if reach.crosses and reach.stride > 1:
        roles.clamp_(min=(numbers % reach.stride > 0) * CONTEXT)
    gaps = gap * masked(constant(EARLIER, order), in_call, IN_CALL)
    # What a step says of the one before it. That one has no flag if there is a gap between them.
    endings = torch.add(ended, gaps & IN_CALL, alpha=CUT).roll(-1)
    last = masked(stream, in_call.roll(-1), streams.count)
    marks = torch.stack([stream, last, follows, positions, numbers, endings, roles, gaps])
    if not one_stream:
        marks = torch.empty_like(marks).index_copy_(1, source, marks)
    if can_look_at(marks):
        return marks, bool(gap.any()), bool(begins.any()), bool(endings.any())
    return marks, bool(streams.frames), True, True


def _episode_ends(streams: Streams, steps: Incoming) -> Tensor:
    """bool `[count]`: whether every agent has one of the flags set."""
    if not streams.flags:
        return torch.zeros(steps.count, dtype=torch.bool, device=steps.device)
    one, other = (steps.tensor(streams.flags[at]).reshape(steps.count, -1) for at in (0, -1))
    ends = torch.logical_or(one, other)
    return ends[:, 0] if ends.shape[1] == 1 else ends.all(1)


def _differ(frames: Any, others: Any) -> Tensor:
    """bool `[n]`. Numbers of one dtype are compared bit for bit, so that NaN equals itself."""
    if isinstance(frames, np.ndarray):
        return torch.tensor([*map(_objects_differ, frames, others)], device="cpu")
    frames, others = (each[..., None].flatten(1) for each in (frames, others))
    if frames.dtype != others.dtype:
        narrow = min(
            frames.dtype, others.dtype, key=lambda d: (not d.is_floating_point, d.itemsize)
        )
        frames, others = frames.to(narrow), others.to(narrow)
    if frames.dtype != torch.bool and frames.shape[1]:
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(frames.itemsize, torch.int64)
        frames, others = frames.view(bits), others.view(bits)
    return (frames != others).any(1)


def _objects_differ(one: Any, other: Any) -> bool:
    (ours, shape), (theirs, other_shape) = tree_flatten(one), tree_flatten(other)
    if shape != other_shape:
        return True
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(a, np.ndarray | Tensor):
            if not np.array_equal(a, b):
                return True
        elif type(a).__eq__ is not object.__eq__:  # else no copy would equal its original
            if a != b:
                return True
        elif type(a) is not type(b) or _objects_differ(a.__getstate__(), b.__getstate__()):
            return True
    return False


def keep_frames(streams: Streams, marks: Tensor, steps: Incoming) -> None:
    """Keeps the `next_obs` of each stream's last step. Allocates nothing, and so cannot fail."""
    for key in streams.frames:
        put(streams.last_frames[key], marks[LAST], steps.tensor(key))


def remember_steps(streams: Streams, marks: Tensor, ids: Tensor | None) -> None:
    """Keeps where each stream stands, and of any `ids` that of the row which ends with it."""
    if ids is not None:
        if streams.reach is None:  # where every step is marked as the last, and the real one wins
            order, lasts = kept(_ramp, ids.device, ids.shape[0]), torch.empty_like(streams.newest)
            lasts.scatter_reduce_(0, marks[LAST], order, "amax", include_self=False)
            ids = take(ids, take(lasts, marks[LAST]))
        put(streams.newest, marks[LAST], ids)
    if streams.reach is not None:
        lengths, steps = marks[POSITION : NUMBER + 1] + 1
        put(streams.length, marks[LAST], masked(lengths, marks[ENDS] > 0, 0))
        put(streams.steps, marks[LAST], steps)


def _ramp(device: torch.device, count: int) -> Tensor:
    return torch.arange(count, device=device)
