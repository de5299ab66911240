"""A buffer's blocks and options: everything that it was built from."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch

from rlblocks.batch import Batch
from rlblocks.blocks.protocols import EvictionPolicy, PriorityAssigner, Sampler
from rlblocks.blocks.readers import Reader
from rlblocks.checks import setting, whole_number
from rlblocks.table.store import Store, checked_assigners
from rlblocks.table.view import TableView
from rlblocks.time.fields import TimeFields
from rlblocks.time.timeline import Timeline, usable_capacity

_ROLES = {"priorities": "priority", "coverage": "priority", "evictions": "eviction"}
_ROLES |= {"samplers": "sampler", "slices": "sampler", "readers": "reader"}
"""What the built-in blocks of each file are for."""

_claimed: dict[int, Any] = {}
"""The stateful blocks that a buffer has taken, by identity."""


def _block(composition: Any, field: Any, block: Any) -> None:
    if isinstance(block, type):
        raise TypeError(f"{field.name} must be an instance: write {block.__name__}(...)")
    if not callable(block):
        raise TypeError(f"{field.name} must be callable, got {block!r}")


def _readers(readers: Any) -> tuple[Reader, ...]:
    found = tuple(readers) if isinstance(readers, Iterable) else (None,)
    if not all(isinstance(reader, Reader) for reader in found):
        raise TypeError(f"readers must list NStep, FrameStack or DiscountedReturn, got {readers!r}")
    return found


def _limits(refresh: Any) -> dict[str, int]:
    if not isinstance(refresh, Mapping | None):
        raise TypeError(f"refresh must map column names to numbers of rows, got {refresh!r}")
    return {name: whole_number("refresh", limit) for name, limit in (refresh or {}).items()}


@attrs.frozen(kw_only=True)
class Composition:
    capacity: int = setting(whole_number)
    priorities: Mapping[str, PriorityAssigner] = attrs.field(converter=checked_assigners)
    eviction: EvictionPolicy = attrs.field(validator=_block)
    sampler: Sampler = attrs.field(validator=_block)
    readers: tuple[Reader, ...] = attrs.field(default=(), converter=_readers)
    refresh: Mapping[str, int] = attrs.field(default=None, converter=_limits)
    backend: str
    fields: Mapping[str, Any] | None
    copy_objects: bool = True
    directory: str | os.PathLike[str] | None
    deliver_to: torch.device | None = None
    transform: Callable[[Batch], Any] | None = attrs.field(
        default=None, validator=attrs.validators.optional(_block)
    )
    time_fields: TimeFields = attrs.field(
        factory=TimeFields, validator=attrs.validators.instance_of(TimeFields)
    )
    max_streams: int = setting(whole_number, default=1)

    def blocks(self) -> dict[str, Any]:
        """The blocks that may have state, by their role."""
        assigners = {f"priority {name!r}": block for name, block in self.priorities.items()}
        return assigners | {"eviction": self.eviction, "sampler": self.sampler}

    def __attrs_post_init__(self) -> None:
        for role, block in self.blocks().items():
            home = type(block).__module__.partition("rlblocks.blocks.")[2]
            if not role.startswith(_ROLES.get(home, "")):
                raise TypeError(f"{name_of(block)} belongs under {_ROLES[home]}, not {role}")

    def build(self, device: torch.device | str, seed: int | None) -> Timeline:
        """An empty table with its timeline. The blocks are not yet set up."""
        capacity = usable_capacity(self.capacity, self.eviction, self.sampler, self.readers)
        store = Store(
            capacity,
            self.priorities,
            device,
            seed,
            self.backend,
            self.fields,
            self.directory,
            self.time_fields.reward,
            self.copy_objects,
        )
        for name in self.refresh:
            store.column(name)
        blocks = self.eviction, self.sampler, self.readers
        return Timeline(store, *blocks, self.time_fields, self.max_streams)

    def set_up(self, store: Store) -> None:
        for block in self.having("setup").values():
            block.setup(TableView(store))

    def having(self, method: str) -> dict[str, Any]:
        return {role: block for role, block in self.blocks().items() if hasattr(block, method)}

    def claim(self, store: Store) -> None:
        """Sets the blocks up. Raises `ValueError` if one with state belongs to another buffer."""
        stateful = self.having("setup") | self.having("state_dict")
        for role, block in stateful.items():
            if id(block) in _claimed:
                raise ValueError(
                    f"the {role} {name_of(block)} keeps state and already belongs to another "
                    "buffer; give each buffer its own instance"
                )
            if hasattr(block, "state_dict") != hasattr(block, "load_state_dict"):
                raise TypeError(f"the {role} needs both state_dict and load_state_dict, or neither")
        self.set_up(store)
        for block in stateful.values():
            # A network that scores rows may serve many buffers.
            if not isinstance(block, torch.nn.Module):
                _remember(block)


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
