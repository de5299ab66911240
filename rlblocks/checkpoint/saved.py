"""A saved state, once every part of it has been checked.

Kernels work on raw memory and trust what the table holds, so nothing unchecked may get past here.
Tensors stay in their file, and are looked at a chunk at a time.
"""

import contextlib
import math
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rlblocks.checkpoint.blocks import require_same_blocks, signature
from rlblocks.checkpoint.fields import read_fields, room_to_load
from rlblocks.checkpoint.file import FORMAT_VERSION, CheckpointError
from rlblocks.checkpoint.rows import chunks, read_field, read_rows, require
from rlblocks.checkpoint.version_1 import upgraded, upgraded_blocks
from rlblocks.checkpoint.version_2 import with_current_presets
from rlblocks.checkpoint.version_2_steps import with_current_steps
from rlblocks.composition import Composition
from rlblocks.indexes.groups import Membership
from rlblocks.kernels.streams import ENDED, INITIAL, POSITION
from rlblocks.kernels.structures import FILLER, REMOVED, STEP
from rlblocks.plans.fields import Room
from rlblocks.state.state import State
from rlblocks.storage.fields import Field
from rlblocks.storage.nesting import Key

MARKS = ("previous", "positions", "episodes", "ended", "roles")
COUNTERS = ("size", "arrived", "origin", "id_floor", "key", "draws")
_NUMBER, _REAL = Field((), torch.int64), Field((), torch.float64)
_MOST = 2**62  # for a count or an id, so that adding to it cannot overflow


@contextlib.contextmanager
def refusing_damage() -> Iterator[None]:
    """Turns the errors of looking into a malformed state into `CheckpointError`."""
    try:
        yield
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as e:
        raise CheckpointError(f"the checkpoint is damaged: {e!r}") from e


@attrs.frozen
class SavedColumn:
    values: Any
    highest: float
    next: int


@attrs.frozen
class Saved:
    """What is by slot is `[size, ...]`: as `read_rows` gives it."""

    capacity: int
    size: int
    counters: dict[str, int]
    fields: dict[Key, Field]  # of incoming steps; none if no step has come yet
    fill_rate: float
    room: Room  # of the table that loads them
    rows: dict[Key, Any]
    ids: Any
    highest_id: int
    arrivals: Tensor  # on the host
    in_ring_order: bool
    columns: dict[str, SavedColumn]
    marks: dict[str, Any]
    streams: dict[str, Tensor]  # on the host
    last_frames: dict[Key, Any]  # of the streams whose episode is open
    waiting: dict[Key, Any]
    faults: dict[str, int]
    block_states: dict[str, Any]

    @classmethod
    def read(cls, tree: Any, composition: Composition, state: State) -> "Saved":
        """Changes nothing that the buffer holds. Raises unless `state` is whole and suits it."""
        if not isinstance(tree, Mapping) or type(tree.get("version")) is not int:
            raise CheckpointError("this is not the state of an rlblocks Buffer")
        if tree["version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"the checkpoint has a newer format (version {tree['version']}) than this "
                f"rlblocks reads (version {FORMAT_VERSION}); upgrade rlblocks"
            )
        ours = signature(composition)
        if tree["version"] <= 2:
            tree = with_current_presets(tree, ours, getattr(composition.eviction, "keep_newest", 0))
        blocks = upgraded_blocks(tree) if tree["version"] == 1 else tree["blocks"]
        require_same_blocks(blocks, ours)
        fields = read_fields(tree["fields"], state)
        room = room_to_load(fields, composition, state)
        if tree["version"] == 1:
            tree = upgraded(tree, max(room.stage.reach.width - 1, 1) if room.stage else 1)
        if tree["version"] <= 2:
            tree = with_current_steps(tree, room, state)
        capacity, fill_rate = _number("its capacity", tree["capacity"], 1), float(tree["fill_rate"])
        require(0 < fill_rate <= 1, "its rate of filling is out of range")
        counters = {n: _number(n, tree["counters"][n]) for n in COUNTERS[:4]}
        counters |= {n: _number(n, tree["counters"][n], -(2**63), 2**63 - 1) for n in COUNTERS[4:]}
        size = _number("its size", counters["size"], 0, min(capacity, counters["arrived"]))
        stored = room.steps.storage.fields if fields else {}
        require(tree["rows"].keys() == stored.keys() and (fields or not size), "it lacks rows")
        ids = _own("ids", tree["ids"], size, _NUMBER)
        arrivals = _own("arrivals", tree["arrivals"], size, _NUMBER)[:].cpu()
        links = {name: Field.of(getattr(state.links, name)) for name in MARKS if state.links}
        streams = _streams(tree["streams"], state.max_streams, bool(fields))
        saved = cls(
            capacity,
            size,
            counters,
            fields,
            fill_rate,
            room,
            read_rows(tree["rows"], size, stored),
            ids,
            _highest_id(ids, arrivals, capacity, counters),
            arrivals,
            _in_ring_order(arrivals.numpy(), capacity, counters),
            {
                n: _column(n, tree["columns"][n], arrivals, c.least)
                for n, c in state.columns.items()
            },
            {name: _own(name, tree["marks"][name], size, field) for name, field in links.items()},
            streams,
            _last_frames(tree["last_frames"], streams, room),
            _waiting(tree["waiting"], streams, room, state) if fields else {},
            {kind: _number("a fault count", count) for kind, count in tree["faults"].items()},
            dict(tree["block_states"]),
        )
        if saved.marks:
            saved._check_links()
        for index in state.indexes.built.values():
            if isinstance(index, Membership) and size and state.capacity > index.limit:
                saved._check_groups(index)
        return saved

    def _check_links(self) -> None:
        """Each leads to an older row, and no two to the same, so that none runs in a circle."""
        _within("a link between steps", self.marks["previous"], 0, self.size - 1)
        _within("a step's position", self.marks["positions"], -1, _MOST)
        _within("the role of a slot", self.marks["roles"], STEP, FILLER)
        arrivals, followed, links = self.arrivals.numpy(), np.zeros(self.size, bool), 0
        for span, part in chunks(self.marks["previous"]):
            previous = part.cpu().numpy()
            linked = previous != np.arange(span.start, span.stop)
            older = arrivals[previous[linked]] < arrivals[span][linked]
            roles = self.marks["roles"][span].cpu().numpy()[arrivals[span] < 0]
            require(older.all() and (roles == FILLER).all(), "its steps are out of order")
            followed[previous[linked]], links = True, links + len(older)
        require(followed.sum() == links, "two steps follow the same")

    def _check_groups(self, groups: Membership) -> None:
        tasks: set[int] = set()
        for span, values in chunks(self.rows[groups.field]):
            tasks.update(values.cpu().long()[self.arrivals[span] >= 0].unique().tolist())
        if len(tasks) > groups.limit:
            raise CheckpointError(f"the checkpoint has {len(tasks)} tasks; raise max_tasks")


def _highest_id(ids: Any, arrivals: Tensor, capacity: int, counters: dict[str, int]) -> int:
    highest = counters["id_floor"]
    require(highest % capacity == 0, "its lowest id is wrong")
    _within("an age", arrivals, -1, counters["arrived"] - 1)
    for span, part in chunks(ids):
        require(torch.equal(part.cpu() < 0, arrivals[span] < 0), "an id is out of range")
        part = part & ~REMOVED
        _within("an id", part, 0, _MOST - 1)
        slots = torch.arange(span.start, span.stop, device=part.device)
        require(torch.equal(part % capacity, slots), "an id is not its slot's")
        highest = max(highest, int(part.max()))
    return highest


def _in_ring_order(arrivals: np.ndarray, capacity: int, counters: dict[str, int]) -> bool:
    """Also requires that no two rows have the same age."""
    head = (counters["arrived"] - counters["origin"]) % capacity
    ages = np.roll(arrivals, -head)
    ages = ages[ages >= 0] if len(ages) and ages.min() < 0 else ages
    if (ages[1:] > ages[:-1]).all():
        return len(arrivals) in (capacity, head)
    ages.sort()
    require((ages[1:] > ages[:-1]).all(), "two rows have the same age")
    return False


def _streams(entry: Any, limit: int, has_steps: bool) -> dict[str, Tensor]:
    count, streams = len(entry["newest"]), {}
    if count > limit:
        raise CheckpointError(f"the checkpoint has {count} streams; raise max_streams")
    for name, least in INITIAL.items():
        streams[name] = _own(name, entry[name], count, _NUMBER)[:].cpu()
        _within(f"a stream's {name!r}", streams[name], least, _MOST if has_steps else least)
    return streams


def _last_frames(entry: Any, streams: dict[str, Tensor], room: Room) -> dict[Key, Any]:
    count, fields = int((streams["length"] > 0).sum()), room.streams.last_frames.fields
    if count and entry.keys() < fields.keys():
        raise CheckpointError("the checkpoint's buffer had TimeFields(continuous=False)")
    return _whole(entry, count, fields) if count else {}


def _waiting(entry: Any, streams: dict[str, Tensor], room: Room, state: State) -> dict[Key, Any]:
    if room.stage is None:
        return {}
    count = len(room.stage.places(streams["length"], streams["steps"]))
    fields = room.stage.fields | {POSITION: _NUMBER, ENDED: Field((), torch.bool)}
    fields |= dict.fromkeys(state.columns, _REAL)
    steps = _whole(entry, count, fields)
    _within("a step's position", steps[POSITION], 0, _MOST)
    for name, column in state.columns.items():  # NaN: the step carries none
        _within(f"priority {name!r}", steps[name][~steps[name].isnan()], column.least)
    return steps


def _number(name: str, value: Any, least: int = 0, most: int = _MOST) -> int:
    require(least <= operator.index(value) <= most, f"{name} is out of range")
    return operator.index(value)


def _within(name: str, values: Any, least: float, most: float = sys.float_info.max) -> None:
    for _, part in chunks(values):
        require(((part >= least) & (part <= most)).all(), f"{name} is out of range")


def _own(name: Any, values: Any, count: int, field: Field) -> Any:
    """Never the caller's tensor, which may change before a load is redone."""
    values = read_field(name, values, count, field)
    return values.clone() if isinstance(values, Tensor) else values


def _whole(entry: Any, count: int, fields: Mapping[Key, Field]) -> dict[Key, Any]:
    """As `_own`, for a few rows of several fields."""
    rows = read_rows(entry, count, fields)
    return {
        key: each.clone() if isinstance(each, Tensor) else each[:] for key, each in rows.items()
    }


def _column(name: str, entry: Any, arrivals: Tensor, least: float) -> SavedColumn:
    values, highest = _own(name, entry["values"], len(arrivals), _REAL), float(entry["highest"])
    for span, part in chunks(values):  # a removed row's may date from before a sampler came
        _within(f"priority {name!r}", part.cpu().masked_fill(arrivals[span] < 0, 0), least)
    require(1 <= highest < math.inf, f"the highest priority of {name!r} is out of range")
    return SavedColumn(values, highest, _number(f"the next refresh of {name!r}", entry["next"]))
