"""Steps that wait for their windows to close."""

from rlblocks.kernels.numba_loops.pointers import compiled, copy, i8, i64


@compiled
def closing_windows(
    after: int,
    shortest: int,
    short_episodes: bool,
    stride: int,
    positions_at: int,
    ends_at: int,
    count: int,
    cut: bool,
    closers_at: int,
    backs_at: int,
) -> int:
    """Returns how many there are, and without `closers_at` only counts them."""
    found = 0
    for i in range(count):
        position, nearest = i64(positions_at)[i], after
        if i8(ends_at)[i]:
            nearest = max(min(shortest, position), 0) if short_episodes else shortest
        back = min(position, after - cut)
        back -= (back - position) % stride
        while back >= nearest:
            if closers_at:
                i64(closers_at)[found], i64(backs_at)[found] = i, back
            found, back = found + 1, back - stride
    return found


@compiled
def waiting_window(
    before: int,
    width: int,
    streams_at: int,
    follows_at: int,
    positions_at: int,
    closers_at: int,
    backs_at: int,
    count: int,
    base: int,
    depth: int,
    out_at: int,
) -> None:
    for i in range(count):
        row = i64(closers_at)[i]
        ring, position = i64(streams_at)[row] * depth, i64(positions_at)[row]
        newest = before + i64(backs_at)[i]
        for column in range(width - 1, -1, -1):
            if column < newest and position > 0:
                row, position = -2 - i64(follows_at)[row] if row >= 0 else -1, position - 1
            i64(out_at)[column * count + i] = base + row if row >= 0 else ring + position % depth


@compiled
def keep_waiting(
    rows_at: int, width: int, streams_at: int, positions_at: int, count: int, base: int, depth: int
) -> None:
    for i in range(count):
        target = i64(streams_at)[i] * depth + i64(positions_at)[i] % depth
        copy(rows_at + target * width, rows_at + (base + i) * width, width)


@compiled
def spread_ids(
    ids_at: int, places_at: int, id_count: int, base: int, out_at: int, count: int
) -> None:
    out = i64(out_at)
    for i in range(count):
        out[i] = -1
    for i in range(id_count):
        at = i64(places_at)[i] - base
        if at >= 0:
            out[at] = max(out[at], i64(ids_at)[i])
