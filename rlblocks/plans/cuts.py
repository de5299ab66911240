"""Ending open episodes as a time limit would: on request, or at a gap between two steps."""

import math

import attrs
from torch import Tensor

from rlblocks.kernels.structures import CUT, ENDS, GAP, POSITION, STREAM
from rlblocks.state.state import State
from rlblocks.state.time_fields import as_truncated, flag_names
from rlblocks.storage.devices import constant, masked
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import pick, take
from rlblocks.time.reading import Reading


@attrs.define
class Cut:
    """Attributes:
    streams: Those whose open episode ends. The spare stands in for any other, except at gaps
        without a stage, where nothing reads them.
    slots: Of the row that ends with each one's last step, or the spare slot.
    truncated: Those rows' new flags, if they have any.
    discarded: The streams whose waiting steps are dropped, if any.
    """

    streams: Tensor
    slots: Tensor
    truncated: Tensor | None
    discarded: Tensor | None = None


def plan_cut(state: State, reading: Reading, named: Tensor, discard: bool = False) -> Cut:
    """`named` are different streams, or the spare."""
    streams, cut = state.streams, named
    if streams.reach is not None:
        lengths = take(streams.length, named)
        cut = masked(named, lengths == 0, streams.count)
        if reading.least_episode and not discard:
            refuse_short(state, reading, lengths, cut < streams.count)
    ids = take(streams.newest, cut).masked_fill_(cut == streams.count, -1)
    plan = _cut_rows(state, reading, cut, state.kernels.locate(state.ledger, ids)[0])
    plan.discarded = named if discard and state.stage is not None else None
    return plan


def _cut_rows(state: State, reading: Reading, cut: Tensor, slots: Tensor) -> Cut:
    """Of the streams `cut`, whose last steps end the rows in `slots`."""
    steps, time = state.steps, state.time
    truncated, stored = None, tuple(n for n in flag_names(time) if n in steps.storage.tensors)
    if time.truncated in stored and state.links is not None and _has_one_agent(state):
        truncated = constant(1, steps.storage[time.truncated])  # as an open episode has no flag
        truncated = truncated.expand(slots.shape[0], *steps.fields[time.truncated].shape)
    elif time.truncated in stored:
        flags = steps.read(state.kernels, slots, stored)[0]
        if reading.slicer is not None and state.links is None:  # the row is a whole slice
            truncated = flags[time.truncated]
            truncated[:, -1] = as_truncated(time, {name: f[:, -1] for name, f in flags.items()})
        else:
            truncated = as_truncated(time, flags)
    return Cut(cut, slots, truncated)


def _has_one_agent(state: State) -> bool:
    return all(math.prod(state.steps.fields[name].shape) == 1 for name in state.streams.flags)


def cut_at_gaps(
    state: State, reading: Reading, steps: Incoming, marks: Tensor
) -> tuple[Incoming, Cut]:
    """The steps with `truncated` set before each gap among them, and the cut of earlier ones."""
    time, flags = state.time, state.streams.flags
    before_gap, after_earlier = marks[ENDS :: GAP - ENDS] == CUT  # which `EARLIER` is too
    if time.truncated is not None and time.truncated in flags:
        steps = steps.tensors()
        truncated = steps.values[time.truncated]
        if state.links is not None and _has_one_agent(state):
            truncated = pick(before_gap, constant(1, truncated).expand_as(truncated), truncated)
        else:
            cut = as_truncated(time, {name: steps.values[name] for name in flags})
            truncated = pick(before_gap, cut, truncated)
        steps.values[time.truncated] = truncated
    streams = marks[STREAM]
    if state.on_host:
        streams, after_earlier = streams[after_earlier], after_earlier[after_earlier]
    elif state.stage is not None:
        streams = streams.where(after_earlier, constant(state.streams.count, streams))
    if reading.least_episode:
        refuse_short(state, reading, take(state.streams.length, streams), after_earlier)
    ids = take(state.streams.newest, streams)
    slots = ids.remainder(state.ledger.spare)
    held = (take(state.ledger.ids, slots) == ids) & after_earlier
    return steps, _cut_rows(state, reading, streams, slots.where(held, state.ledger.spare))


def refuse_short_ends(state: State, reading: Reading, marks: Tensor) -> None:
    ends = (marks[ENDS] > 0) & (marks[STREAM] < state.streams.count)
    refuse_short(state, reading, marks[POSITION] + 1, ends)


def refuse_short(state: State, reading: Reading, lengths: Tensor, ends: Tensor) -> None:
    """Raises `ValueError` if an episode `ends` that no slice fits into. A device counts it."""
    short = ends & (lengths < reading.least_episode)
    if not state.on_host:
        state.faults.count("short", short)
    elif short.any():
        raise short_episode(reading, int(lengths[short][0]))


def short_episode(reading: Reading, length: int) -> ValueError:
    return ValueError(
        f"an episode ends after {length} steps, and no slice of {reading.least_episode} would ever "
        'have them. Say what to do with ends=: "pad_short" or "pad" fills slices up with zeros, '
        '"cross" runs on into the next episode, and "avoid" leaves short episodes out. A '
        'checkpoint of this buffer loads into one with "avoid"'
    )
