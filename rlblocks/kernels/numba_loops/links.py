"""The links between steps, and which rows they make drawable."""

from rlblocks.kernels.numba_loops.common import CAPACITY, IDS, stream_of
from rlblocks.kernels.numba_loops.compressed import decode_row
from rlblocks.kernels.numba_loops.pointers import compare, compiled, i8, i64, inner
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
    streams: int,
    ends_at: int,
    starts_at: int,
    follows_at: int,
    positions_at: int,
    count: int,
) -> None:
    newest, follows, positions = i64(newest_at), i64(follows_at), i64(positions_at)
    for i in range(count):
        k = stream_of(streams, i)
        follows[i], newest[k], earlier = newest[k], -2 - i, -2 - newest[k]
        if starts_at and i8(starts_at)[i]:
            positions[i] = 0
        elif earlier < 0:
            positions[i] = i64(lengths_at)[k]
        else:
            positions[i] = 0 if i8(ends_at)[earlier] else positions[earlier] + 1
    for i in range(count - 1, -1, -1):  # puts `newest` back as it was
        newest[stream_of(streams, i)] = follows[i]


@compiled
def remember_steps(
    newest_at: int,
    lengths_at: int,
    streams: int,
    ids_at: int,
    positions_at: int,
    ends_at: int,
    count: int,
) -> None:
    for i in range(count):
        k = stream_of(streams, i)
        if newest_at:
            i64(newest_at)[k] = i64(ids_at)[i]
        i64(lengths_at)[k] = 0 if i8(ends_at)[i] else i64(positions_at)[i] + 1


@inner
def _held_slot(ledger_at: int, row_id: int, or_removed: bool) -> int:
    """The slot of an id, or the spare."""
    spare = i64(ledger_at)[CAPACITY]
    found = i64(i64(ledger_at)[IDS])[row_id % spare]
    return row_id % spare if (found & _LOW_BITS if or_removed else found) == row_id else spare


@compiled
def compare_frames(
    ledger_at: int,
    stored_at: int,
    stride: int,
    width: int,
    frames_at: int,
    next_frames_at: int,
    follows_at: int,
    positions_at: int,
    count: int,
    codec_at: int,
    decoded_at: int,
) -> bool:
    follows, positions, starts = i64(follows_at), i64(positions_at), False
    for i in range(count):
        previous_at = next_frames_at + (-2 - follows[i]) * width
        if follows[i] >= -1:
            slot = _held_slot(ledger_at, follows[i], True)
            previous_at = stored_at + slot * stride if slot < i64(ledger_at)[CAPACITY] else 0
            if codec_at and previous_at:
                decode_row(codec_at, i64(previous_at)[0], width, decoded_at)
                previous_at = decoded_at
        frame_at = frames_at + i * width
        if positions[i] > 0 and previous_at and compare(frame_at, previous_at, width):
            positions[i] = -1
        starts |= positions[i] < 1
    return starts


@compiled
def step_ids(
    links_at: int, ids_at: int, sources_at: int, id_count: int, out_at: int, count: int
) -> None:
    links, out = i64(links_at), i64(out_at)
    for i in range(count):
        out[i] = -1
    for i in range(id_count):
        row_id = i64(ids_at)[i]
        if row_id >= 0 and i8(links[STEPS])[row_id % links[SPARE]]:
            out[i64(sources_at)[i] if sources_at else i] = row_id


@inner
def _review(links_at: int, slot: int, chain_at: int, out_at: int, touched: int) -> int:
    """Adds the slots whose drawable flag changes to the first `touched` at `out_at`."""
    links, chain, out = i64(links_at), i64(chain_at), i64(out_at)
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
def review(links_at: int, slots_at: int, count: int, chain_at: int, out_at: int) -> int:
    """Returns how many slots it wrote. `chain_at` is room for twice a window's width."""
    touched = count
    for i in range(count):
        i64(out_at)[i] = i64(slots_at)[i]
    for i in range(count):
        touched = _review(links_at, i64(out_at)[i], chain_at, out_at, touched)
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
    streams: int,
    count: int,
    chain_at: int,
    out_at: int,
) -> int:
    """Returns as `review` does."""
    links, slots, out, loose = i64(links_at), i64(slots_at), i64(out_at), count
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
        if lengths_at:
            i64(lengths_at)[stream_of(streams, i)] = 0 if i8(ends_at)[i] else position + 1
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
    touched = loose
    for i in range(loose):
        touched = _review(links_at, out[i], chain_at, out_at, touched)
    return touched
