"""When a buffer's steps are joined, and which blocks cannot work together."""

from typing import Any

import attrs

from rlblocks.declarations import Declarations
from rlblocks.time.reading import Reading


@attrs.frozen
class Join:
    """The options of the one way that rows take in and out.

    Attributes:
        staged: Whether steps wait in a stage until their windows close.
        linked: Whether slots are linked, so that windows can be read from the table.
        segment: With both, how many steps are written together.
    """

    staged: bool = False
    linked: bool = False
    segment: int = 1

    @property
    def on_write(self) -> bool:
        """Whether the readers have run before a row is stored."""
        return self.staged and not self.linked


def with_slices(readers: tuple[Any, ...], sampler: Any) -> tuple[Any, ...]:
    """`readers`, and the one that a slice sampler brings."""
    brought = Declarations.of(sampler, "sampler").slice_reader
    return readers if brought is None or brought in readers else (*readers, brought)


def choose_join(
    join: str | None, capacity: int, reading: Reading, eviction: Any, sampler: Any
) -> Join:
    """Raises `ValueError` if the blocks cannot work together."""
    keeps, needs = Declarations.of(eviction, "eviction"), Declarations.of(sampler, "sampler")
    in_order, segment, width = keeps.keeps_order, keeps.segment, reading.reach.width
    if (newest := needs.needs_newest) > (capacity if in_order else keeps.keep_newest):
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
    by_sampler = join is None and needs.slice_reader is not None
    if reading.slicer is not None and (by_sampler or segment > 1 or join == "read"):
        if max(width, segment) > capacity:
            what = f"a slice of {width}" if width > capacity else f"a segment of {segment}"
            raise ValueError(
                f"{what} steps is longer than the capacity, {capacity}; raise the capacity"
            )
        in_segments = segment > 1 or (by_sampler and not in_order)
        if in_segments and getattr(eviction, "segment", 0) < width:
            raise ValueError(
                f"{eviction} does not keep {width} consecutive steps together, so it has no "
                f"slices; use FIFO(), or Reservoir(segment={2 * width}) as "
                'presets.reservoir_slices does, or join="write" to store each slice as one row'
            )
        return Join(staged=in_segments, linked=True, segment=segment)
    if join == "read" or reading.reads_episode:
        return Join(linked=True)
    if join == "write" or not reading.joins:
        return Join(staged=join == "write" and bool(reading.readers))
    fits = capacity > width or (capacity == width and reading.slicer is not None)
    return Join(linked=True) if in_order and fits else Join(staged=True)


def reading_for_call(own: Reading, join: Join, readers: tuple[Any, ...]) -> Reading:
    """Raises `ValueError` unless every row that `own` can read, these `readers` can read too."""
    if join.on_write:
        raise ValueError(
            "other readers need steps that are joined on read, and these rows were finished on "
            'write; build the buffer with join="read"'
        )
    reading = Reading(readers)
    wanted, held = reading.reach, own.reach
    fits = wanted.before <= held.before and wanted.after <= held.after
    fits &= reading.centre <= own.centre and (join.linked or not reading.joins)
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
