"""The one way in: mark the steps, cut at gaps, stage, add first frames, and ask the blocks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.structures import (
    ENDS,
    FILLER,
    FOLLOWS,
    NUMBER,
    POSITION,
    ROLE,
    STREAM,
    Admission,
)
from rlblocks.plans.cuts import Cut, cut_at_gaps, plan_cut, refuse_short_ends
from rlblocks.plans.gaps import Gaps
from rlblocks.plans.staged import Closed, close_windows
from rlblocks.state.columns import Column
from rlblocks.state.rows import Rows
from rlblocks.state.state import State
from rlblocks.storage.devices import masked
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import chosen_first, pick, take
from rlblocks.time.reading import Reading
from rlblocks.view import TableView


class Write:
    """Attributes:
    cut: The open episodes that end before these steps.
    steps, marks: The call's steps, and where they stand in their streams.
    closed: With a stage, the windows that they close.
    places: With first frames among the rows, where each step lies.
    admission, priorities, row_marks: The rows' slots and ids, their priorities, and their links.
    parts: The rows' values with their slots, until they are written.
    """

    # Defaults live on the class, as most plans keep them and each assignment costs time.
    cut: Cut | None = None
    steps: Incoming | None = None
    marks: Tensor | None = None
    closed: Closed | None = None
    places: Tensor | None = None
    admission: Admission | None = None
    priorities: Iterable[tuple[Column, Tensor]] = ()
    row_marks: Tensor | None = None
    parts: Iterable[tuple[Tensor, Incoming]] | None = ()


def plan_write(
    state: State,
    reading: Reading,
    gaps: Gaps,
    view: TableView,
    steps: Incoming,
    streams: Tensor | int,
    eviction: Any,
) -> Write:
    plan, rows, has_starts = Write(), steps, False
    if state.streams.reach is not None or state.time.truncated in steps.fields:
        marked = state.kernels.mark_steps(state.ledger, state.streams, steps, streams)
        marks, has_gaps, has_starts, has_ends = marked
        if has_gaps:
            gaps.report(state, steps, marks, type(streams) is int)
            rows, plan.cut = cut_at_gaps(state, reading, steps, marks)
        if has_ends and reading.least_episode:
            refuse_short_ends(state, reading, marks)
        plan.steps, plan.marks, plan.row_marks = steps, marks, marks
    if state.stage is not None:
        return _offer_closed(state, reading, view, plan, rows, eviction)
    if has_starts and state.steps.frames:
        rows, plan.row_marks, plan.places = _with_first_frames(state, rows, marks)
    return _offer(state, view, plan, rows, eviction)


def plan_end(
    state: State, reading: Reading, view: TableView, named: Tensor, discard: bool, eviction: Any
) -> Write:
    """A write of no steps that cuts the episodes of the streams `named`."""
    plan = Write()
    plan.cut = plan_cut(state, reading, named, discard)
    if state.stage is None or discard:
        return plan
    return _offer_closed(state, reading, view, plan, None, eviction)


def step_ids(state: State, plan: Write, order: Tensor | None, count: int) -> Tensor:
    """int64 `[count]`: the ids of a call's steps, once written. `order` is where they stood."""
    if plan.closed is not None:
        ids = _spread(state, plan, plan.closed.centre)
    else:
        assert plan.admission is not None
        slots, ids = plan.admission[:2]
        if state.steps.frames:
            ids = state.kernels.held_ids(state.links, slots, ids)
        ids = ids if plan.places is None else take(ids, plan.places)
        if state.links is not None and plan.steps and plan.steps.strays is not None:
            ids = masked(ids, plan.steps.strays, -1)
    if order is None:
        return ids
    ids = (
        ids
        if plan.steps is None or plan.steps.mask is None
        else torch.where(plan.steps.mask, ids, -1)
    )
    return ids.new_full((count,), -1).scatter_(0, order, ids)


def newest_ids(state: State, plan: Write) -> Tensor | None:
    """For each step, the id of the row that ends with it, if a later cut would change that row."""
    if plan.closed is not None:
        return _spread(state, plan, -1) if state.stage and state.stage.last_flags else None
    assert plan.admission is not None
    return plan.admission[1] if plan.places is None else take(plan.admission[1], plan.places)


def _spread(state: State, plan: Write, step: int) -> Tensor:
    """For each of the call's steps, the id of a row whose window has it at `step`, or -1."""
    assert plan.closed is not None and plan.steps is not None and state.stage is not None
    count, ids = plan.steps.count, plan.admission and plan.admission[1]
    first = state.stage.base + (0 if plan.cut is None else plan.cut.streams.shape[0])
    return state.kernels.spread_ids(state.ledger, ids, plan.closed.places, step, first, count)


def _offer_closed(
    state: State,
    reading: Reading,
    view: TableView,
    plan: Write,
    steps: Incoming | None,
    eviction: Any,
) -> Write:
    """Offers the rows of the windows that `steps` and the plan's cut close."""
    if steps and state.columns and reading.reach.after and state.on_host:
        _refuse_bad_rewards(state, steps)
    try:
        cut = None if plan.cut is None else plan.cut.streams
        closed = plan.closed = close_windows(state, reading, steps, plan.marks, cut)
        plan.row_marks = closed.row_marks
        return plan if closed.rows is None else _offer(state, view, plan, closed.rows, eviction)
    except Exception as error:
        _blame_waiting(error, state)
        raise


def _blame_waiting(error: BaseException, state: State) -> None:
    waits = state.stage and not state.graphs.recording and state.stage.reach.after
    if isinstance(error, ValueError | TypeError) and waits and state.streams.in_use():
        error.add_note(
            f"The cause may be one of a stream's last {waits} steps, which blocks see only now. "
            "end_episode(discard=True) drops the steps that wait."
        )


def _refuse_bad_rewards(state: State, steps: Incoming) -> None:
    """Now, as an assigner would refuse them only when their windows close."""
    name = state.time.reward
    if name in state.streams.no_steps.tensors and not state.kernels.is_finite(
        state.streams, steps, name
    ):
        raise ValueError(f"field {name!r} must be finite, as rows are ranked")


def _with_first_frames(
    state: State, steps: Incoming, marks: Tensor
) -> tuple[Incoming, Tensor, Tensor]:
    """Before each episode's first step, a copy whose `next_obs` is that step's `obs`.

    Returns the rows, their marks, and where each step lies among them.
    """
    real = marks[STREAM] < state.streams.count
    wanted = torch.stack([real & (marks[POSITION] == 0), real], 1).view(-1)
    order, mask = chosen_first(wanted)
    sources, fillers, places = order // 2, order % 2 == 0, (wanted.cumsum(0)[1::2] - 1).clamp(min=0)
    rows, marks = steps.select(sources, mask), marks.index_select(1, sources)
    for key, next_key in state.steps.frames.items():
        rows.values[next_key] = pick(fillers, rows.values[key], rows.values[next_key])
    follows, firsts = marks[FOLLOWS], marks[POSITION] == 0
    follows = torch.where(follows < -1, -2 - take(places, (-2 - follows).clamp(min=0)), follows)
    marks[FOLLOWS] = torch.where(firsts, -1 - state.ledger.ramp(rows.count), follows)
    marks[NUMBER] -= fillers.long()
    for row, value in (FOLLOWS, -1), (POSITION, -1), (ENDS, 0), (ROLE, FILLER):
        marks[row].masked_fill_(fillers, value)
    return rows, marks, places


def _offer(state: State, view: TableView, plan: Write, offered: Incoming, eviction: Any) -> Write:
    """Asks the assigners what the rows are worth, and the eviction policy where they go."""
    kernels, ledger, count, rows = state.kernels, state.ledger, offered.count, Rows(state, offered)
    if state.columns:
        priorities = rows._priorities = {}
        for name, column in state.columns.items():
            priorities[name] = _first_priorities(state, view, column, rows, offered)
        rows.column, plan.priorities = (
            "",
            [*zip(state.columns.values(), priorities.values(), strict=True)],
        )
    slots, mask = eviction(rows, view), offered.mask
    options = (
        state.in_ring_order,
        _fills_room(eviction),
        state.freed is not None,
    )
    admission = kernels.admit(ledger, slots, count, mask, False, *options)
    if admission is None:
        admission = kernels.admit(
            ledger, _screened(state, slots, offered), count, mask, True, *options
        )
    if not admission[2] and state.device.type != "cpu" and state.in_ring_order:
        state.graphs.refuse("write rows out of the order of a ring")
    plan.admission = admission
    plan.parts = offered.parts(kernels, state.steps.storage, admission[0])
    return plan


def _fills_room(eviction: Any) -> bool:
    return getattr(eviction, "fills_room", False) is True


def assign(state: State, view: TableView, column: Column, rows: Rows) -> tuple[Tensor, bool]:
    """float64 `[rows.count]` from the column's assigner, and whether they need no screening."""
    rows.column = column.name
    values = column.assigner(rows, view)
    right = state.kernels.right_priorities(state.ledger, values, rows.count, column.least)
    return (
        (_converted(state, column, values, rows.count), False) if right is None else (right, True)
    )


def _converted(state: State, column: Column, values: Any, count: int) -> Tensor:
    values = state.as_reals(column.name, values)
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"the assigner of {column.name!r} must return one priority a row, of shape "
            f"[{count}], got {list(values.shape)}"
        )
    return state.kernels.copy_reals(values.view(-1))


def _first_priorities(
    state: State, view: TableView, column: Column, rows: Rows, offered: Incoming
) -> Tensor:
    """The priorities that newcomers carry, or else the assigner's. Off the CPU a bad one is 0."""
    values = offered.carried.get(column.name)
    if values is None:
        values, right = assign(state, view, column, rows)
        if right:
            return values
    elif not state.on_host or values.isnan().any():
        values = torch.where(values.isnan(), assign(state, view, column, rows)[0], values)
    bad, mask = state.screen(column, values, offered.mask), offered.mask
    return values if bad is None else values.masked_fill(bad if mask is None else bad | ~mask, 0)


def _screened(state: State, slots: Any, offered: Incoming) -> Tensor:
    """A policy's slots in the right form. Off the CPU, a number that is no slot becomes -1."""
    slots, last = state.as_integers("an eviction policy's slots", slots), state.capacity - 1
    if slots.shape != (offered.count,):
        got = list(slots.shape)
        raise ValueError(f"an eviction policy's slots must have shape [{offered.count}], got {got}")
    if state.graphs.tracing and (ring := state.ledger.traced_ring) and slots is ring[0]:
        state.faults.count("changed", slots != ring[1], offered.mask)
        return ring[1]
    if not state.on_host:
        bad = slots.clamp(-1, last) != slots
        state.faults.count("slot", bad, offered.mask)
        return slots.masked_fill(bad, -1)
    if (position := state.kernels.first_outside(slots, -1, last)) >= 0:
        raise ValueError(
            f"an eviction policy's slots must be from 0 to {last}, or -1 to reject a row; got "
            f"{slots[position].item()}"
        )
    return slots
