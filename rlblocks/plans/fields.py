"""The first steps fix a table's fields: their checks, and the room that they need."""

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from rlblocks.composition import Composition
from rlblocks.declarations import Declarations
from rlblocks.kernels.streams import Stage, Streams
from rlblocks.state.state import State
from rlblocks.state.steps import Steps
from rlblocks.state.time_fields import TimeFields, check_flags
from rlblocks.storage.fields import Field
from rlblocks.storage.frames import image_pairs
from rlblocks.storage.free_memory import DoesNotFitError
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.nesting import Key, keys_under, renamed, root
from rlblocks.storage.ragged import length_key
from rlblocks.storage.schema import Schema

MOST_IDLE_BYTES = 2**21  # of a stage, after a large call
_BYTES_UP_FRONT = 2**20


class Room(NamedTuple):
    """The parts of a `State` that depend on its fields."""

    schema: Schema | None
    steps: Steps
    streams: Streams
    stage: Stage | None


def room_of(state: State) -> Room:
    return Room(state.schema, state.steps, state.streams, state.stage)


def room_for(
    state: State, composition: Composition, fields: dict[Key, Field], sample: Incoming | None
) -> Room:
    """Empty room for steps of `fields`. Raises unless the blocks can work with them."""
    reading, join, time, device = composition.reading, composition.layout, state.time, state.device
    trial = reading.try_out(fields, sample, time, device)
    if hidden := [name for name in state.columns if name in trial.fields]:
        raise ValueError(f"a reader adds a field {hidden[0]!r}, and would hide yours: rename it")
    streams, stage, reach = Streams(device), None, reading.reach
    if join.staged or join.linked:
        flags = check_flags(time, fields, list(reading.readers) if reading.joins else None)
        frames = _frames(time, fields) if time.continuous and state.joins_steps else {}
        if join.staged and join.linked:  # segments overlap just so that each slice lies in one
            after, hop = join.segment - reach.centre - 1, join.segment - reach.width + 1
            reach = attrs.evolve(reach, after=after, stride=hop, last_start=False)
        streams = Streams(device, 1, reach, flags, frames, fields)
    if join.staged:
        last_flags = trial.last_flags or join.linked
        stage = Stage(fields, reach, device, state.kernels.PACKS_ROWS, last_flags)
    if not state.on_host and marks_steps(state, streams, fields):  # a graph could not get more
        each = 24 + sum(fields[key].nbytes for key in streams.frames)
        each += 0 if stage is None else (stage.depth + 1) * stage.row_bytes
        streams = streams.grown(max(1, min(state.max_streams, _BYTES_UP_FRONT // each)))
    unstored = {}
    if state.links is not None and state.links.shares_frames:
        unstored = {key: renamed(key, time.next_obs) for key in keys_under(time.obs, fields)}
        if any(fields.get(next_key) != fields[key] for key, next_key in unstored.items()):
            raise ValueError(f"{time.obs!r} and {time.next_obs!r} need the same shapes and dtypes")
    stored = _still_ragged(trial.fields, fields) if join.on_write else fields
    steps = state.new_steps(stored, unstored, shared_images(state, composition, stored))
    for name in (*composition.required_fields(), *state.compress):
        keys_under(name, [*steps.keys, *state.columns])
    for index in state.indexes.built.values():
        if hasattr(index, "check_fields"):
            index.check_fields(steps.fields)
    return Room(Schema(fields, state.columns, time.reward, device), steps, streams, stage)


def shared_images(
    state: State, composition: Composition, fields: Mapping[Key, Field]
) -> dict[Key, Key]:
    """The keys of `obs` and `next_obs` whose equal frames become one blob.

    That pays only where neighbours are held together, and links that share frames need no blobs.
    """
    join, links = composition.layout, state.links
    together = join.linked or Declarations.of(composition.eviction, "eviction").keeps_order
    whole_slices = join.on_write and composition.reading.slicer is not None
    if (
        state.device.type != "cpu"
        or not together
        or whole_slices
        or (links and links.shares_frames)
    ):
        return {}
    return image_pairs(fields, state.time.obs, state.time.next_obs)


def _still_ragged(read: dict[Key, Field], given: Mapping[Key, Field]) -> dict[Key, Field]:
    """The fields of rows as they were `read`, which are ragged unless a reader replaced them."""
    ragged = [key for key in read if key in given and given[key].ragged and length_key(key) in read]
    same = [k for k in ragged if read[k].dtype == given[k].dtype]
    same = [k for k in same if read[k].shape == read[length_key(k)].shape + given[k].shape]
    return read | {key: attrs.evolve(read[key], ragged=given[key].ragged) for key in same}


def marks_steps(state: State, streams: Streams, fields: Mapping[Key, Field]) -> bool:
    """Whether a write keeps anything for each stream."""
    return streams.reach is not None or state.time.truncated in fields


def _frames(time: TimeFields, fields: Mapping[Key, Field]) -> dict[Key, Key]:
    """For each key of `next_obs`, the key of `obs` that can be compared with it."""

    def kind(key: Key) -> tuple[tuple[int, ...], bool] | None:
        return (fields[key].shape, fields[key].dtype is None) if key in fields else None

    pairs = {key: renamed(key, time.obs) for key in fields if root(key) == time.next_obs}
    pairs = {next_key: key for next_key, key in pairs.items() if kind(next_key) == kind(key)}
    ragged = [pair for pair in pairs.items() if all(fields[key].ragged for key in pair)]
    return pairs | {length_key(next_key): length_key(key) for next_key, key in ragged}


def widened(state: State, room: Room, stream_count: int, call: int, carries: bool) -> Room:
    """With space for so many streams and, in a stage, for a `call` of so many steps."""
    streams, stage = room.streams, room.stage
    try:
        if stream_count > streams.count:
            if marks_steps(state, streams, room.steps.fields):
                change = f"make room for {stream_count} streams"
                earlier = "Give streams as a tensor on the device in the step before the capture."
                state.graphs.refuse(change, earlier, reads_miss_it=False)
            stream_count = max(stream_count, min(2 * streams.count, state.max_streams))
            streams = streams.grown(stream_count)
        if stage is not None:
            columns = state.columns if carries or stage.carried else ()
            needed = max(2 * call, streams.count)  # each step may follow a repeated one
            idle = state.on_host and (stage.room - needed) * stage.row_bytes > MOST_IDLE_BYTES
            same = (stage.stream_count, len(stage.carried)) == (streams.count, len(columns))
            if idle or stage.room < needed or not same:
                change = "take carried priorities" if stage.room >= needed else f"take {call} steps"
                earlier = "Make such a call before the capture."
                state.graphs.refuse(f"{change} in one call", earlier, reads_miss_it=False)
                stage = stage.resized(streams, needed, columns)
    except DoesNotFitError as error:
        raise DoesNotFitError(
            f"{error}. This is room for the last steps of {max(stream_count, streams.count)} "
            "streams, and for the call's own: number the streams from 0, or lower max_streams"
        ) from None
    return room._replace(streams=streams, stage=stage)
