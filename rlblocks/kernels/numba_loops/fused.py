"""A whole write in two loops, which call those of its stages in the order that the engine does.

`plan_at` points to the words named below. Then come four for each column: the addresses of its
values, its highest and the newcomers' priorities, and whether those are float64. Last come two for
each frame that steps share: the forms of a step's own frame and of its next one.
"""

import numpy as np

from rlblocks.kernels.numba_loops.common import CAPACITY
from rlblocks.kernels.numba_loops.links import compare_frames, link, number_steps, step_ids
from rlblocks.kernels.numba_loops.placing import admit, stamp
from rlblocks.kernels.numba_loops.pointers import compiled, copy, i8, i64, inner, python_function
from rlblocks.kernels.numba_loops.rows import set_priorities
from rlblocks.kernels.numba_loops.values import (
    SOURCE,
    STRIDE,
    TARGET,
    WIDTH,
    array_rows,
    copy_rows,
    count_rows,
    form_of,
    is_number,
)
from rlblocks.kernels.structures import FILLER, STEP

LEDGER, LINKS, FORMS, STREAM_FORMS, NEWEST, LENGTHS, STREAM_COUNT = range(7)
"""The table: addresses, of which `LINKS`, `NEWEST` and `LENGTHS` may be 0, and a count."""
TERMINATED, TRUNCATED, COLUMN_COUNT, FRAME_COUNT = range(7, 11)
"""The forms of the flags, or 0; and two counts."""
ROOM, STREAMS, ENDS, ROLES, SOURCES, FOLLOWS, POSITIONS, SLOTS, IDS, TARGETS = range(11, 21)
"""How many steps there is room for, and the addresses of room by entry: a step, or its filler."""
CHAIN, CHANGED, STEP_COUNT, TICKET, RESULT, COLUMNS = range(21, 27)
"""Room for `link`; the last check's count of steps; and the last commit's ticket and result."""

_length = python_function("PyDict_Size", 1)


@compiled
def check(plan_at: int, values: int, single: bool, streams: int) -> int:
    """The count of entries for the dict `values`, if `commit` can write them. Changes no table.

    It is 0 if the steps need a closer look, and their count negated if they need more room.
    """
    plan = i64(plan_at)
    count = plan[STEP_COUNT] = count_rows(plan[FORMS], values, single)
    if count < 1 or _length((values,)) != i64(plan[FORMS])[0]:
        return 0
    if count > plan[ROOM]:
        return -count
    form_at = form_of(plan[STREAM_FORMS], 0)
    one_stream = is_number(streams, plan[STREAM_FORMS], form_at)
    if not one_stream and array_rows(streams, plan[STREAM_FORMS], form_at, False) != count:
        return 0
    for i in range(count):
        stream = i64(plan[STREAMS])[i] = i64(i64(form_at)[SOURCE])[0 if one_stream else i]
        if not 0 <= stream < plan[STREAM_COUNT]:
            return 0
    if not plan[LENGTHS]:
        return count
    for i in range(count):
        ended = False
        for flag in range(TERMINATED, TRUNCATED + 1):
            ended |= plan[flag] != 0 and i8(i64(plan[flag])[SOURCE])[i] != 0
        i8(plan[ENDS])[i] = ended
    nothing, starts, frames = np.int64(0), False, COLUMNS + 4 * plan[COLUMN_COUNT]
    newest_at, lengths_at, each = plan[NEWEST], plan[LENGTHS], -plan[STREAMS]
    ends_at, follows_at, positions_at = plan[ENDS], plan[FOLLOWS], plan[POSITIONS]
    number_steps(newest_at, lengths_at, each, ends_at, nothing, follows_at, positions_at, count)
    for at in range(frames, frames + 2 * plan[FRAME_COUNT], 2):
        own, stored = i64(plan[at]), i64(plan[at + 1])
        starts |= compare_frames(
            plan[LEDGER],
            stored[TARGET],
            stored[STRIDE],
            stored[WIDTH],
            own[SOURCE],
            stored[SOURCE],
            follows_at,
            positions_at,
            count,
            nothing,
            nothing,
        )
    if starts:
        count, roles_at = _insert_fillers(plan_at, count), plan[ROLES]
        number_steps(
            newest_at, lengths_at, each, ends_at, roles_at, follows_at, positions_at, count
        )
    return count


@inner
def _insert_fillers(plan_at: int, count: int) -> int:
    """Returns the count of entries; 0 if a step does not follow its episode's last, as that is
    warned of."""
    plan, entries = i64(plan_at), count
    positions, streams, ends = i64(plan[POSITIONS]), i64(plan[STREAMS]), i8(plan[ENDS])
    for i in range(count):
        if positions[i] < 0:
            return 0
        entries += positions[i] == 0
    at = entries
    for i in range(count - 1, -1, -1):  # from the back, so that nothing unread is overwritten
        stream, ended = streams[i], ends[i]
        for is_filler in range(1 + (positions[i] == 0)):
            at -= 1
            i64(plan[SOURCES])[at], i8(plan[ROLES])[at] = i, FILLER if is_filler else STEP
            streams[at], ends[at] = stream, 0 if is_filler else ended
    return entries


@inner
def _aim_at(plan_at: int, fillers: bool, entries: int) -> None:
    """Sets `TARGETS` to the slots of the steps, or else of their fillers."""
    plan = i64(plan_at)
    for i in range(plan[STEP_COUNT]):
        i64(plan[TARGETS])[i] = i64(plan[LEDGER])[CAPACITY]
    for at in range(entries):
        if (i8(plan[ROLES])[at] == FILLER) == fillers:
            i64(plan[TARGETS])[i64(plan[SOURCES])[at]] = i64(plan[SLOTS])[at]
    frames = COLUMNS + 4 * plan[COLUMN_COUNT]
    for at in range(frames, frames + 2 * plan[FRAME_COUNT] * fillers, 2):
        i64(plan[at + 1])[SOURCE] = i64(plan[at])[SOURCE]  # a filler's next frame is its step's own


@compiled
def commit(
    plan_at: int,
    ticket: int,
    values: int,
    single: bool,
    streams: int,
    wanted_at: int,
    as_given: bool,
    out_at: int,
    count: int,
    step_count: int,
) -> int:
    """Writes `count` entries, and their steps' ids to any `out_at`, once for each `ticket`.

    Returns -1 if it refuses them, and else twice the count of slots at `CHANGED`, plus 1 if
    the rows took the ring's next slots.
    """
    plan = i64(plan_at)
    if plan[TICKET] == ticket:
        return plan[RESULT]
    # Again, as blocks have run since.
    if check(plan_at, values, single, streams) != count or plan[STEP_COUNT] != step_count:
        return -1
    ledger_at, links_at, nothing = plan[LEDGER], plan[LINKS], np.int64(0)
    slots_at, ids_at = plan[SLOTS] if links_at else plan[CHANGED], plan[IDS]
    start, in_ring, size, first, _ = admit(ledger_at, wanted_at, as_given, slots_at, ids_at, count)
    if size < 0:
        return -1
    has_fillers, targets_at = count > step_count, slots_at
    for turn in range(1 + has_fillers):
        if has_fillers:
            start, targets_at = -1, plan[TARGETS]
            _aim_at(plan_at, turn == 1, count)
        copy_rows(plan[FORMS], start, targets_at, step_count, i64(ledger_at)[CAPACITY])
    stamp(ledger_at, slots_at, ids_at, count, size, first, plan[NEWEST], -plan[STREAMS])
    for at in range(COLUMNS, COLUMNS + 4 * plan[COLUMN_COUNT], 4):
        double = plan[at + 3] != 0
        set_priorities(plan[at], plan[at + 1], slots_at, plan[at + 2], double, count, nothing - 1)
    changed = count
    if links_at:
        changed = link(
            ledger_at,
            links_at,
            slots_at,
            plan[FOLLOWS],
            plan[POSITIONS],
            plan[ENDS],
            plan[ROLES] * has_fillers,
            plan[LENGTHS],
            -plan[STREAMS],
            count,
            plan[CHAIN],
            plan[CHANGED],
        )
    if out_at and plan[FRAME_COUNT]:
        step_ids(links_at, ids_at, plan[SOURCES] * has_fillers, count, out_at, step_count)
    elif out_at:
        copy(out_at, ids_at, 8 * count)
    plan[TICKET], plan[RESULT] = ticket, 2 * changed + in_ring
    return plan[RESULT]
