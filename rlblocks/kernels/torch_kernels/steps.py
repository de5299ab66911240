"""Where new steps stand in their streams. Only this decides which are consecutive."""

from functools import reduce
from operator import or_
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
    MOST_STREAMS,
    NUMBER,
    POSITION,
    Ledger,
    ramp,
)
from rlblocks.storage.devices import constant, masked, tabulated
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import can_look_at, pick, put, put_rows, take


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
    ranks = order - torch.searchsorted(stream, stream)
    in_call, earlier = ranks > 0, source.roll(1)
    known = streams.numbers.index_select(1, stream)
    unbroken, numbers = known[1:] + ranks  # its position if no episode begins in this call
    differences = []
    for next_key, key in streams.frames.items():
        frames = take(streams.last_frames[next_key], stream)
        if steps.count > 1:
            frames = pick(in_call, take(steps.tensor(next_key), earlier), frames)
        differences.append(_differ(take(steps.tensor(key), source), frames))
    flags = [in_call, take(_episode_ends(streams, steps), earlier), unbroken == 0]
    flags += [stream == streams.count, reduce(or_, differences or [torch.zeros_like(in_call)])]
    meanings = tabulated(_meanings, flags, streams.count)
    (begins, gaps, roles), (endings, followed) = meanings[:3], _of_the_next(meanings[3:])
    # Streams lie so far apart that the beginning of another's episode is never the nearest.
    places = unbroken.add(stream, alpha=2**62 // MOST_STREAMS)
    positions = unbroken.clamp(constant(0, order), places - (places & begins).cummax(0).values)
    follows = torch.where(in_call, -2 - earlier, known[0])
    follows = masked(follows, roles == FILLER, -1) if reach.crosses else follows | begins
    if reach.crosses and reach.stride > 1:
        roles = roles.maximum((numbers % reach.stride > 0) * CONTEXT)
    last = stream.maximum(followed)
    marks = torch.stack([stream, last, follows, positions, numbers, endings, roles, gaps])
    if not one_stream:
        marks = torch.empty_like(marks).index_copy_(1, source, marks)
    if can_look_at(marks):
        return marks, bool(gaps.any()), bool(begins.any()), bool(endings.any())
    return marks, bool(streams.frames), True, True


def _meanings(
    in_call: Tensor, ended: Tensor, is_new: Tensor, unreal: Tensor, differs: Tensor, spare: int
) -> list[Tensor]:
    """int64 each. Of each step: all bits if it begins an episode, its `GAP` and its `ROLE`. Of
    the one before it: its `ENDS`, and the `spare` if this step is of the same stream.

    That one has `ended` its episode, or `differs` from this one. `is_new`: no episode is open.
    """
    opens = torch.where(in_call, ended, is_new) | unreal
    gap = differs & ~opens
    gaps, cut = gap * torch.where(in_call, IN_CALL, EARLIER), gap & in_call
    begins, ends = (opens | gap) * -1, ended + cut * CUT
    return [begins, gaps, unreal * FILLER, ends, in_call * spare]


def _of_the_next(rows: Any) -> Any:
    return rows.roll(-1, 1) if isinstance(rows, Tensor) else [row.roll(-1) for row in rows]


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
    lasts = marks[LAST]
    if streams.reach is not None:
        lengths, steps = marks[POSITION : NUMBER + 1] + 1
        numbers = [torch.addcmul(lengths, lengths, marks[ENDS], value=-1), steps]  # 0 after an end
        numbers = numbers if ids is None else [ids, *numbers]
        put_rows(streams.numbers, 3 - len(numbers), lasts, torch.stack(numbers))
    elif ids is not None:  # every step is marked as the last, and the real one wins
        order, winners = ramp(ids.device, ids.shape[0]), torch.empty_like(streams.newest)
        winners.scatter_reduce_(0, lasts, order, "amax", include_self=False)
        ids = take(ids, take(winners, lasts))
        put_rows(streams.numbers, 0, lasts, ids[None])
