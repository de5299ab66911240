"""Joining on write in three loops, which call those of its stages in the order that `Staged` does.

`plan_at` points to the words named below. Then come the address and a row's bytes of each piece of
the waiting steps' memory, and last the address and stride of each priority that a step may carry.
"""

import numpy as np

from rlblocks.kernels.numba_loops.checks import first_real_outside
from rlblocks.kernels.numba_loops.fused import (
    ENDS,
    FOLLOWS,
    FORMS,
    IDS,
    LENGTHS,
    POSITIONS,
    STEP_COUNT,
    STREAMS,
    check,
)
from rlblocks.kernels.numba_loops.links import remember_steps
from rlblocks.kernels.numba_loops.pointers import compiled, f64, i8, i64
from rlblocks.kernels.numba_loops.values import SOURCE, WIDTH, copy_rows
from rlblocks.kernels.numba_loops.waiting import (
    closing_windows,
    keep_waiting,
    spread_ids,
    waiting_window,
)

STEPS, BASE, DEPTH, KEPT_NEWEST, REWARD, REWARD_IS_DOUBLE = range(6)
"""The `fused` plan of the waiting steps, and their layout; where to keep each stream's newest id,
or 0; and the form of a reward that must be finite, or 0."""
BEFORE, AFTER, SHORTEST, SHORT_EPISODES, STRIDE = range(6, 11)
"""The readers' reach, with any burn-in."""
POSITION, POSITION_STRIDE, ENDED, ENDED_STRIDE = range(11, 15)
"""Where a waiting step has these."""
MOST_CLOSED, CLOSERS, BACKS, PIECE_COUNT, CARRIED_COUNT, PIECES = range(15, 21)
"""Room for the windows that close, and two counts."""

_FINITE = float(np.finfo(np.float64).max)


@compiled
def receive(plan_at: int, values: int, single: bool, streams: int) -> tuple[int, int]:
    """Copies the dict `values` to `BASE`. Returns how many steps it has and windows they close.

    The first is 0 if the steps need a closer look.
    """
    plan, nothing = i64(plan_at), np.int64(0)
    steps, count = i64(plan[STEPS]), check(plan[STEPS], values, single, streams)
    if count < 1:
        return 0, 0
    if plan[REWARD]:
        form, double = i64(plan[REWARD]), plan[REWARD_IS_DOUBLE] != 0
        numbers = count * form[WIDTH] // (8 if double else 4)
        if first_real_outside(form[SOURCE], double, numbers, -_FINITE, _FINITE) >= 0:
            return 0, 0
    found = 0
    for listing in range(2):  # once to count them
        found = closing_windows(
            plan[AFTER],
            plan[SHORTEST],
            plan[SHORT_EPISODES] != 0,
            plan[STRIDE],
            steps[POSITIONS],
            steps[ENDS],
            count,
            nothing != 0,
            plan[CLOSERS] * listing,
            plan[BACKS],
        )
        if found > plan[MOST_CLOSED]:
            return 0, 0
    copy_rows(steps[FORMS], plan[BASE], nothing, count, nothing - 1)
    carried = PIECES + 2 * plan[PIECE_COUNT]
    for i in range(count):
        slot = plan[BASE] + i
        i64(plan[POSITION] + slot * plan[POSITION_STRIDE])[0] = i64(steps[POSITIONS])[i]
        i8(plan[ENDED] + slot * plan[ENDED_STRIDE])[0] = i8(steps[ENDS])[i]
        for at in range(carried, carried + 2 * plan[CARRIED_COUNT], 2):
            f64(plan[at] + slot * plan[at + 1])[0] = np.nan
    return count, found


@compiled
def windows(plan_at: int, found: int, out_at: int) -> None:
    plan = i64(plan_at)
    steps = i64(plan[STEPS])
    waiting_window(
        plan[BEFORE],
        plan[BEFORE] + 1 + plan[AFTER],
        steps[STREAMS],
        steps[FOLLOWS],
        steps[POSITIONS],
        plan[CLOSERS],
        plan[BACKS],
        found,
        plan[BASE],
        plan[DEPTH],
        out_at,
    )


@compiled
def remember(plan_at: int, ids_at: int, places_at: int, found: int, out_at: int) -> None:
    """Lets the received steps wait, and writes their ids to any `out_at`."""
    plan = i64(plan_at)
    steps, base = i64(plan[STEPS]), plan[BASE]
    count, streams_at, positions_at = steps[STEP_COUNT], steps[STREAMS], steps[POSITIONS]
    for at in range(PIECES, PIECES + 2 * plan[PIECE_COUNT], 2):
        keep_waiting(plan[at], plan[at + 1], streams_at, positions_at, count, base, plan[DEPTH])
    own_at = places_at + 8 * found * plan[BEFORE]
    spread_ids(ids_at, own_at + 8 * found * plan[AFTER], found, base, steps[IDS], count)
    remember_steps(
        plan[KEPT_NEWEST], steps[LENGTHS], -streams_at, steps[IDS], positions_at, steps[ENDS], count
    )
    if out_at:
        spread_ids(ids_at, own_at, found, base, out_at, count)
