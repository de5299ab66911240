"""A buffer's blocks and options: everything that it was built from."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from rlblocks.batch import Batch
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Reader, Sampler
from rlblocks.checks import field_names, one_of, optional, setting, whole_number
from rlblocks.declarations import Declarations
from rlblocks.joins import Join, choose_join, with_slices
from rlblocks.state.state import State
from rlblocks.state.time_fields import TimeFields
from rlblocks.time.reading import Reading, checked_readers
from rlblocks.view import TableView

_ROLES = {"priorities": "priority", "coverage": "priority", "evictions": "eviction"}
_ROLES |= {"samplers": "sampler", "mixed": "sampler"}
"""What the built-in blocks of each file are for."""

_claimed: dict[int, Any] = {}
"""The stateful blocks that a buffer has taken, by identity."""


def _block(composition: Any, field: Any, block: Any) -> None:
    if isinstance(block, type):
        raise TypeError(f"{field.name} must be an instance: write {block.__name__}(...)")
    if not callable(block):
        raise TypeError(f"{field.name} must be callable, got {block!r}")


def _assigners(priorities: Any) -> Mapping[str, PriorityAssigner]:
    if not isinstance(priorities, Mapping | None):
        raise TypeError(f"priorities must map column names to assigners, got {priorities!r}")
    for name, assigner in (priorities or {}).items():
        if not isinstance(name, str) or not callable(assigner) or isinstance(assigner, type):
            raise TypeError(
                "priorities must map names to assigners such as SurprisePriority() or a function "
                f"of (rows, table), got {name!r}: {assigner!r}"
            )
    return dict(priorities or {})


def _limits(refresh: Any) -> dict[str, int]:
    if not isinstance(refresh, Mapping | None):
        raise TypeError(f"refresh must map column names to numbers of rows, got {refresh!r}")
    return {name: whole_number("refresh", limit) for name, limit in (refresh or {}).items()}


def given_on_each_call(*arguments: Any) -> Any:
    raise ValueError("a Table has no eviction policy of its own, so it needs room for every row")


def _time_fields(given: Any) -> TimeFields:
    if not isinstance(given, TimeFields | None):
        raise TypeError(f"time_fields must be a TimeFields, got {given!r}")
    return given or TimeFields()


@attrs.frozen(kw_only=True)
class Composition:
    capacity: int = setting(whole_number)
    priorities: Mapping[str, PriorityAssigner] = attrs.field(converter=_assigners)
    eviction: EvictionPolicy = attrs.field(default=given_on_each_call, validator=_block)
    sampler: Sampler = attrs.field(default=given_on_each_call, validator=_block)
    readers: tuple[Reader, ...] = attrs.field(default=(), converter=checked_readers)
    join: str | None = setting(optional(one_of), "read", "write", default=None)
    refresh: Mapping[str, int] = attrs.field(default=None, converter=_limits)
    backend: str
    fields: Mapping[str, Any] | None
    copy_objects: bool = True
    directory: str | os.PathLike[str] | None
    compress: Sequence[str] = setting(field_names, default=())
    deliver_to: torch.device | None = None
    transform: Callable[[Batch], Any] | None = attrs.field(
        default=None, validator=attrs.validators.optional(_block)
    )
    time_fields: TimeFields = attrs.field(default=None, converter=_time_fields)
    max_streams: int = setting(whole_number, default=1)
    reading: Reading = attrs.field(init=False)
    layout: Join = attrs.field(init=False)

    def arguments(self) -> dict[str, Any]:
        """What it was made from."""
        return {f.name: getattr(self, f.name) for f in attrs.fields(Composition) if f.init}

    def blocks(self) -> dict[str, Any]:
        """By their role."""
        assigners = {f"priority {name!r}": block for name, block in self.priorities.items()}
        readers = {f"reader {number}": block for number, block in enumerate(self.readers)}
        return assigners | {"eviction": self.eviction, "sampler": self.sampler} | readers

    def __attrs_post_init__(self) -> None:
        for role, block in self.blocks().items():
            home = _ROLES.get(type(block).__module__.partition("rlblocks.blocks.")[2], "")
            home = "sampler" if hasattr(block, "slice_reader") else home
            home = "readers" if hasattr(block, "before") and hasattr(block, "after") else home
            if type(block).__module__.startswith("rlblocks.") and not role.startswith(home[:6]):
                raise TypeError(f"{name_of(block)} belongs under {home}, not {role}")
        reading = Reading(with_slices(self.readers, self.sampler))
        layout = choose_join(self.join, self.capacity, reading, self.eviction, self.sampler)
        object.__setattr__(self, "reading", reading)
        object.__setattr__(self, "layout", layout)

    def new_state(self, device: torch.device | str, seed: int | None) -> State:
        """Of an empty table."""
        reading, join = self.reading, self.layout
        shares_frames = reading.stacks_frames and self.time_fields.continuous
        state = State(
            self.capacity - self.capacity % join.segment,
            self.priorities,
            device,
            seed,
            self.backend,
            reach=reading.reach if join.linked else None,
            shares_frames=shares_frames and not (reading.reach.crosses or join.staged),
            joins_steps=reading.joins or join.linked,
            fields=self.fields,
            directory=self.directory,
            compress=self.compress,
            time=self.time_fields,
            max_streams=self.max_streams,
            copy_objects=self.copy_objects,
        )
        if state.links is not None:
            state.links.whole_episodes, state.links.sliced = not join.staged, bool(reading.slicer)
        for name in self.refresh:
            state.column(name)
        return state

    def reading_on_sample(self) -> Reading | None:
        """`None` if rows are drawn as they are stored."""
        return None if self.layout.on_write or not self.reading.readers else self.reading

    def readers_for_call(self, sampler: Any, readers: Any) -> tuple[Any, ...] | None:
        """The readers of a call with these blocks; `None` if they are the table's own."""
        if isinstance(sampler, type) or not callable(sampler):
            raise TypeError(f"sampler must be a block such as UniformSampler(), got {sampler!r}")
        if readers is not None:
            readers = with_slices(checked_readers(readers), sampler)
            if len([reader for reader in readers if hasattr(reader, "slice_ends")]) > 1:
                raise ValueError(
                    f"{sampler} brings its own slices; for others, pass a sampler too, as in "
                    "sample(n, sampler=SliceSampler(length))"
                )
            return readers
        own, brought = self.reading, getattr(sampler, "slice_reader", None)
        if brought is None or brought in own.readers:
            return None
        return (*(reader for reader in own.readers if reader is not own.slicer), brought)

    def required_fields(self) -> list[str]:
        """What blocks will ask of the rows, perhaps only long after the first."""
        declared = map(Declarations.of, self.blocks().values())
        return [name for block in declared for name in block.required_fields]

    def set_up(self, view: TableView) -> None:
        for block in self.having("setup").values():
            block.setup(view)

    def having(self, method: str) -> dict[str, Any]:
        return {role: block for role, block in self.blocks().items() if hasattr(block, method)}

    def claim(self, view: TableView) -> None:
        """Sets the blocks up. Raises `ValueError` if one with state belongs to another buffer."""
        stateful = [
            (role, block)
            for role, outer in self.blocks().items()
            for block in _with_inner_blocks(outer)
            if hasattr(block, "setup") or hasattr(block, "state_dict")
        ]
        for role, block in stateful:
            if id(block) in _claimed:
                raise ValueError(
                    f"the {role} {name_of(block)} keeps state and already belongs to another "
                    "buffer; give each buffer its own instance"
                )
            if hasattr(block, "state_dict") != hasattr(block, "load_state_dict"):
                raise TypeError(f"the {role} needs both state_dict and load_state_dict, or neither")
        self.set_up(view)
        for _, block in stateful:
            # A network that scores rows may serve many buffers.
            if not isinstance(block, torch.nn.Module):
                _remember(block)


def _with_inner_blocks(block: Any) -> Iterator[Any]:
    yield block
    for inner in Declarations.of(block).inner_blocks:
        yield from _with_inner_blocks(inner)


def _remember(block: Any) -> None:
    key = id(block)
    try:
        _claimed[key] = weakref.ref(block, lambda _: _claimed.pop(key, None))
    except TypeError:  # a class with slots: keep it alive, so that its id is not reused
        _claimed[key] = block


def name_of(block: Any) -> str:
    """A block as `describe` shows it."""
    if inspect.isroutine(block):
        return block.__name__
    return type(block).__name__ if type(block).__repr__ is object.__repr__ else repr(block)
