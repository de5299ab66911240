"""The steps of a state of format 2, brought to format 3.

Format 2 counted an episode's first frame as one of its steps, counted a stream's steps only where
they waited across episodes, applied a stride by the episode, and kept no stream's last frame, nor
the stream of any episode but its last.
"""

import heapq
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.checkpoint.encoding import materialize
from rlblocks.kernels.structures import CONTEXT, MOST_STREAMS, REMOVED, STEP
from rlblocks.kernels.torch_kernels import rank_runs
from rlblocks.plans.fields import Room
from rlblocks.state.state import State
from rlblocks.storage.arrays import blank
from rlblocks.storage.blobs import Compressed
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import Key


def with_current_steps(tree: Mapping[str, Any], room: Room, state: State) -> dict[str, Any]:
    streams = {name: values[:].cpu() for name, values in tree["streams"].items()}
    marks, rows, links, stage = dict(tree["marks"]), dict(tree["rows"]), state.links, room.stage
    if links is not None and links.shares_frames:
        marks["positions"] = marks["positions"][:] - 1
        streams["length"] = (streams["length"] - 1).clamp(min=0)
    if links is not None and links.reach.crosses:
        roles, off_stride = marks["roles"][:], marks["positions"][:] % links.reach.stride > 0
        marks["roles"] = roles.masked_fill((roles == STEP) & off_stride, CONTEXT)
    if links is not None:
        marks["episodes"] = _episodes(tree, marks, streams)
    if stage is None:
        streams["steps"] = streams["length"]
    elif not stage.reach.crosses:  # as many as wait, for one more does now
        streams["steps"] = streams["length"].clamp(max=max(stage.reach.width - 1, 1))
    field = room.steps.storage.fields.get("discount")
    if field and "discount" in rows and tuple(rows["discount"].shape[1:]) != field.shape:
        old = rows["discount"][:]  # which now has the reward's shape
        wider = old.reshape(*old.shape, *[1] * (len(field.shape) + 1 - old.ndim))
        rows["discount"] = wider.expand(len(old), *field.shape).contiguous()
    frames = {key: _last_frames(tree, streams, room, key) for key in room.streams.frames if rows}
    changed = {"streams": streams, "marks": marks, "rows": rows, "last_frames": frames}
    return {**tree, **changed, "fill_rate": 1.0}


def _episodes(tree: Mapping[str, Any], marks: dict[str, Any], streams: dict[str, Tensor]) -> Tensor:
    """For an open episode its stream; for any other, less by `MOST_STREAMS` times its age."""
    previous, positions = marks["previous"][:].cpu(), marks["positions"][:].cpu()
    ids, arrivals = tree["ids"][:].cpu() & ~REMOVED, tree["arrivals"][:].cpu()
    slots = torch.arange(len(previous), device="cpu")
    goes_on = (positions > 0) | (take(positions, previous) < 0)
    firsts = rank_runs(torch.where(goes_on, previous, slots), slots >= 0)[0]
    runs = rank_runs(previous, slots >= 0)[0]  # which may cross episodes
    ages = tree["counters"]["arrived"] - _by_run(firsts, arrivals, "amax")
    known = {}
    for stream, newest in enumerate(streams["newest"].tolist()):
        slot = newest % tree["capacity"]
        if ids[slot : slot + 1].tolist() == [newest]:
            known[int(runs[slot])] = stream
            ages[firsts[slot]] *= streams["length"][stream] == 0
    numbers = _streams_of_runs(runs, arrivals, known, len(streams["newest"]))
    return take(numbers, runs) - MOST_STREAMS * take(ages, firsts)


def _by_run(runs: Tensor, values: Tensor, reduce: str) -> Tensor:
    return torch.full_like(values, -1).scatter_reduce_(0, runs, values, reduce, include_self=False)


def _streams_of_runs(runs: Tensor, arrivals: Tensor, known: dict[int, int], count: int) -> Tensor:
    """Only each stream's last run is `known`. Going back in time, any other is given to the stream
    that has been idle longest, which is its own if the streams went in lock step."""
    starts = _by_run(runs, arrivals.masked_fill(arrivals < 0, 2**62), "amin").numpy()
    ends = _by_run(runs, arrivals, "amax")
    idle = [(-int(starts[run]), stream) for run, stream in known.items()]
    unused = sorted({*range(max(count, 1))} - {*known.values()}, reverse=True)
    heapq.heapify(idle)
    numbers = np.zeros(len(runs), np.int64)
    numbers[list(known)] = list(known.values())
    latest, order = (each[: int((ends >= 0).sum())].tolist() for each in ends.sort(descending=True))
    for end, run in zip(latest, order, strict=True):
        if run not in known:
            is_free = idle and -idle[0][0] > end
            stream = heapq.heappop(idle)[1] if is_free or not unused else unused.pop()
            heapq.heappush(idle, (-int(starts[run]), stream))
            numbers[run] = stream
    return torch.from_numpy(numbers)


def _last_frames(tree: Mapping[str, Any], streams: dict[str, Tensor], room: Room, key: Key) -> Any:
    """From the last step that waits, or else from the newest row. Zeros if that has left."""
    is_open, field = streams["length"] > 0, room.streams.fields[key]
    if room.stage is not None:
        source = tree["waiting"][key]
        places = (streams["steps"].clamp(max=room.stage.depth).cumsum(0) - 1)[is_open].tolist()
    else:
        source, capacity = tree["rows"][key], tree["capacity"]
        slots = [(id_, id_ % capacity) for id_ in streams["newest"][is_open].tolist()]
        places = [
            slot if tree["ids"][slot : slot + 1].tolist() == [id_] else -1 for id_, slot in slots
        ]
    if field.dtype is None:
        return [materialize(source[at]) if at >= 0 else None for at in places]
    if isinstance(source, dict):
        source = Compressed(field, np.fromiter(source["lz4"], object, len(source["lz4"])))
    frames = blank(len(places), field, torch.device("cpu"))
    for frame, at in zip(frames, places, strict=True):
        if at >= 0:
            frame.copy_(source[at : at + 1][0])
    return frames
