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
from rlblocks.engine.engine import Engine
from rlblocks.engine.layout import Layout, choose_layout, with_slices
from rlblocks.table.store import Store
from rlblocks.time.fields import TimeFields
from rlblocks.time.reading import Reading, checked_readers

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


@attrs.frozen(kw_only=True)
class Composition:
    capacity: int = setting(whole_number)
    priorities: Mapping[str, PriorityAssigner] = attrs.field(converter=_assigners)
    eviction: EvictionPolicy = attrs.field(validator=_block)
    sampler: Sampler = attrs.field(validator=_block)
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
    time_fields: TimeFields = attrs.field(
        factory=TimeFields, validator=attrs.validators.instance_of(TimeFields)
    )
    max_streams: int = setting(whole_number, default=1)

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

    def build(self, device: torch.device | str, seed: int | None) -> Engine:
        """An empty table. The blocks are not yet set up."""
        reading, capacity = Reading(with_slices(self.readers, self.sampler)), self.capacity
        layout = choose_layout(self.join, capacity, reading, self.eviction, self.sampler)
        segment = getattr(self.eviction, "segment", 1) if layout is Layout.SEGMENTS else 1
        store = Store(
            capacity - capacity % segment,
            self.priorities,
            device,
            seed,
            self.backend,
            fields=self.fields,
            directory=self.directory,
            compress=self.compress,
            reward=self.time_fields.reward,
            copy_objects=self.copy_objects,
        )
        for name in self.refresh:
            store.column(name)
        required = [
            n for block in self.having("required_fields").values() for n in block.required_fields
        ]
        return Engine(store, reading, layout, segment, self.time_fields, self.max_streams, required)

    def set_up(self, engine: Engine) -> None:
        for block in self.having("setup").values():
            block.setup(engine.view)
        for block in self.having("on_change").values():
            engine.listeners.add(engine.store, block)

    def having(self, method: str) -> dict[str, Any]:
        return {role: block for role, block in self.blocks().items() if hasattr(block, method)}

    def claim(self, engine: Engine) -> None:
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
        self.set_up(engine)
        for _, block in stateful:
            # A network that scores rows may serve many buffers.
            if not isinstance(block, torch.nn.Module):
                _remember(block)


def _with_inner_blocks(block: Any) -> Iterator[Any]:
    yield block
    for inner in getattr(block, "inner_blocks", ()):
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
