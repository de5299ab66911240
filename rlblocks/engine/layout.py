"""When a buffer's steps are joined, and which blocks cannot work together."""

import enum
from typing import Any

from rlblocks.time.reading import Reading


class Layout(enum.StrEnum):
    """The values are stored in checkpoints."""

    DIRECT = "rows as they came"
    LINKED = "linked steps"
    STAGED = "self-contained rows"
    SEGMENTS = "segments of linked steps"


def with_slices(readers: tuple[Any, ...], sampler: Any) -> tuple[Any, ...]:
    """`readers`, and the one that a slice sampler brings."""
    brought = getattr(sampler, "slice_reader", None)
    return readers if brought is None or brought in readers else (*readers, brought)


def choose_layout(
    join: str | None, capacity: int, reading: Reading, eviction: Any, sampler: Any
) -> Layout:
    """Raises `ValueError` if the blocks cannot work together."""
    in_order, segment = getattr(eviction, "keeps_order", False), getattr(eviction, "segment", 1)
    newest, width = getattr(sampler, "needs_newest", 0), reading.reach.width
    if newest > (capacity if in_order else getattr(eviction, "keep_newest", 0)):
        raise ValueError(
            f"{sampler} needs the newest {newest} rows to be held, which {eviction} does not "
            f"promise at capacity {capacity}; use FIFO() or DropLowest(name, keep_newest={newest})"
        )
    if segment > 1 and (reading.slicer is None or join == "write"):
        raise ValueError(
            f"{eviction} keeps segments, which only a slice sampler or a Slice can read, and only "
            'on read; with join="write" a slice is one row, so use Reservoir()'
        )
    if reading.reads_episode and join == "write":
        raise ValueError(
            f"one of {list(reading.readers)} reads whole episodes, which self-contained rows do "
            'not have; use join="read"'
        )
    by_sampler = join is None and getattr(sampler, "slice_reader", None) is not None
    if reading.slicer is not None and (by_sampler or segment > 1 or join == "read"):
        if max(width, segment) > capacity:
            what = f"a slice of {width}" if width > capacity else f"a segment of {segment}"
            raise ValueError(
                f"{what} steps is longer than the capacity, {capacity}; raise the capacity"
            )
        if segment > 1 or (by_sampler and not in_order):
            return _segments(width, eviction)
        return Layout.LINKED
    if join == "read" or reading.reads_episode:
        return Layout.LINKED
    if join == "write":
        return Layout.STAGED if reading.readers else Layout.DIRECT
    if not reading.joins:
        return Layout.DIRECT
    fits = capacity > width or (capacity == width and reading.slicer is not None)
    on_read = in_order and getattr(sampler, "skips_undrawable", False) and fits
    return Layout.LINKED if on_read else Layout.STAGED


def _segments(width: int, eviction: Any) -> Layout:
    if getattr(eviction, "segment", 0) < width:
        raise ValueError(
            f"{eviction} does not keep {width} consecutive steps together, so it has no slices; "
            f"use FIFO(), or Reservoir(segment={2 * width}) as presets.reservoir_slices does, or "
            'join="write" to store each slice as one row'
        )
    return Layout.SEGMENTS


def reading_for_call(own: Reading, layout: Layout, readers: tuple[Any, ...]) -> Reading:
    """Raises `ValueError` unless every row that `own` can read, these `readers` can read too."""
    if layout is Layout.STAGED:
        raise ValueError(
            "other readers need steps that are joined on read, and these rows were finished on "
            'write; build the buffer with join="read"'
        )
    reading = Reading(readers)
    wanted, held = reading.reach, own.reach
    fits = wanted.before <= held.before and wanted.after <= held.after
    fits &= reading.centre <= own.centre and (layout is not Layout.DIRECT or not reading.joins)
    if reading.slicer is not None:
        tails = wanted.shortest <= held.shortest and wanted.crosses == held.crosses
        tails &= not (wanted.shortest and held.short_episodes) or wanted.short_episodes
        fits &= tails and held.stride % wanted.stride == 0
    if not fits:
        raise ValueError(
            f"the readers {list(readers)} reach further than the buffer's own, "
            f"{list(own.readers)}, or need other starts; build the buffer with the widest readers "
            "that it will be given"
        )
    return reading
