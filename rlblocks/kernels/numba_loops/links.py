"""The links between steps, and which rows they make drawable."""

import numpy as np

from rlblocks.kernels.numba_loops.common import CAPACITY, IDS
from rlblocks.kernels.numba_loops.compressed import decode_row
from rlblocks.kernels.numba_loops.pointers import compare, compiled, i8, i64
from rlblocks.kernels.numba_loops.sets import set_member
from rlblocks.kernels.structures import FILLER, REMOVED, STEP

PREVIOUS, NEXT, POSITIONS, ROLES, ENDED, STEPS, STEP_COUNT, DRAWABLE = range(8)
SPARE, SHARES_FRAMES, BEFORE, AFTER, SHORTEST, SHORT_EPISODES, STRIDE, CROSSES = range(8, 16)
"""What `links_at` points to: eight addresses and eight numbers."""

_LOW_BITS = ~REMOVED


@compiled
def number_steps(
    newest_at: int,
    lengths_at: int,
    streams_at: int,
    stream: int,
    ends_at: int,
    starts_at: int,
    follows_at: int,
    positions_at: int,
    count: int,
) -> None:
    newest, follows, positions = i64(newest_at), i64(follows_at), i64(positions_at)
    for i in range(count):
        k = i64(streams_at)[i] if streams_at else stream
        follows[i], newest[k], earlier = newest[k], -2 - i, -2 - newest[k]
        if starts_at and i8(starts_at)[i]:
            positions[i] = 0
        elif earlier < 0:
            positions[i] = i64(lengths_at)[k]
        else:
            positions[i] = 0 if i8(ends_at)[earlier] else positions[earlier] + 1
    for i in range(count - 1, -1, -1):  # puts `newest` back as it was
        newest[i64(streams_at)[i] if streams_at else stream] = follows[i]


@compiled
def remember_steps(
    newest_at: int,
    lengths_at: int,
    streams_at: int,
    stream: int,
    ids_at: int,
    positions_at: int,
    ends_at: int,
    count: int,
) -> None:
    for i in range(0 if streams_at else count - 1, count):
        k = i64(streams_at)[i] if streams_at else stream
        if newest_at:
            i64(newest_at)[k] = i64(ids_at)[i]
        i64(lengths_at)[k] = 0 if i8(ends_at)[i] else i64(positions_at)[i] + 1


@compiled
def _held_slot(ledger_at: int, row_id: int, or_removed: bool) -> int:
    """The slot of an id, or the spare."""
    spare = i64(ledger_at)[CAPACITY]
    found = i64(i64(ledger_at)[IDS])[row_id % spare]
    return row_id % spare if (found & _LOW_BITS if or_removed else found) == row_id else spare


@compiled
def compare_frames(
    ledger_at: int,
    codec_at: int,
    stored_at: int,
    stride: int,
    width: int,
    frames_at: int,
    next_frames_at: int,
    follows_at: int,
    positions_at: int,
    count: int,
) -> bool:
    follows, positions, starts = i64(follows_at), i64(positions_at), False
    decoded = np.empty(width if codec_at else 0, np.uint8)
    for i in range(count):
        previous_at = next_frames_at + (-2 - follows[i]) * width
        if follows[i] >= -1:
            slot = _held_slot(ledger_at, follows[i], True)
            previous_at = stored_at + slot * stride if slot < i64(ledger_at)[CAPACITY] else 0
            if codec_at and previous_at:
                decode_row(codec_at, i64(previous_at)[0], width, np.int64(decoded.ctypes.data))
                previous_at = np.int64(decoded.ctypes.data)
        if positions[i] > 0 and previous_at and compare(frames_at + i * width, previous_at, width):
            positions[i] = -1
        starts |= positions[i] < 1
    return starts or len(decoded) < 0  # which keeps the array alive up to here


@compiled
def _review(links_at: int, slot: int, chain: np.ndarray, out: np.ndarray, touched: int) -> int:
    """Adds the slots whose drawable flag changes to the first `touched` of `out`."""
    links = i64(links_at)
    previous, following, ended = i64(links[PREVIOUS]), i64(links[NEXT]), i8(links[ENDED])
    before, after, origin = links[BEFORE], links[AFTER], links[SHARES_FRAMES]
    first = last = middle = before + after
    chain[middle] = slot
    while first > 0 and previous[chain[first]] != chain[first]:
        chain[first - 1], first = previous[chain[first]], first - 1
    while last < 2 * middle and following[chain[last]] != chain[last]:
        chain[last + 1], last = following[chain[last]], last + 1
    last_end = last  # of an episode; only links that cross can hold one before their own end
    while links[CROSSES] and last_end > first and not ended[chain[last_end]]:
        last_end -= 1
    for at in range(max(first, middle - after), min(last, middle + before) + 1):
        row = chain[at]
        position = i64(links[POSITIONS])[row]
        drawable = i8(links[ROLES])[row] == STEP and at - first >= min(before, position)
        if drawable and last - at < after:
            whole = links[SHORT_EPISODES] != 0 and position == origin
            drawable = ended[chain[last_end]] != 0 and (last_end - at >= links[SHORTEST] or whole)
        if drawable and links[STRIDE] > 1:
            drawable = (position - origin) % links[STRIDE] == 0
        if set_member(links[DRAWABLE], row, drawable):
            out[touched], touched = row, touched + 1
    is_step = i8(links[ROLES])[slot] != FILLER and not (origin and previous[slot] == slot)
    i64(links[STEP_COUNT])[0] += int(is_step) - i8(links[STEPS])[slot]
    i8(links[STEPS])[slot] = is_step
    return touched


@compiled
def review(links_at: int, slots_at: int, count: int, out: np.ndarray) -> int:
    """Returns how many slots it wrote to `out`."""
    chain = np.empty(2 * (i64(links_at)[BEFORE] + i64(links_at)[AFTER]) + 1, np.int64)
    touched = count
    for i in range(count):
        out[i] = i64(slots_at)[i]
    for i in range(count):
        touched = _review(links_at, out[i], chain, out, touched)
    return touched


@compiled
def link(
    ledger_at: int,
    links_at: int,
    slots_at: int,
    follows_at: int,
    positions_at: int,
    ends_at: int,
    roles_at: int,
    lengths_at: int,
    streams_at: int,
    stream: int,
    count: int,
    out: np.ndarray,
) -> int:
    if lengths_at:
        remember_steps(0, lengths_at, streams_at, stream, 0, positions_at, ends_at, count)
    links, slots, loose = i64(links_at), i64(slots_at), count
    previous, following, spare = i64(links[PREVIOUS]), i64(links[NEXT]), links[SPARE]
    for i in range(count):
        slot = out[i] = slots[i]
        earlier, later = previous[slot], following[slot]
        following[earlier], previous[later] = earlier, later
        previous[slot] = following[slot] = slot
        if earlier != slot:
            out[loose], loose = earlier, loose + 1
        if later != slot:
            out[loose], loose = later, loose + 1
    for i in range(count):
        slot, follows, position = slots[i], i64(follows_at)[i], i64(positions_at)[i]
        if slot == spare:
            continue
        i64(links[POSITIONS])[slot], i8(links[ENDED])[slot] = position, i8(ends_at)[i]
        i8(links[ROLES])[slot] = i8(roles_at)[i] if roles_at else STEP
        if follows < -1:
            earlier = slots[-2 - follows]
        else:
            earlier = _held_slot(ledger_at, follows, links[SHARES_FRAMES] != 0)
        if earlier != spare and (position > 0 or links[CROSSES]):
            previous[slot], following[earlier] = earlier, slot
    return review(links_at, np.int64(out.ctypes.data), loose, out)
