"""What a block may know of its table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlblocks.checks import field_names, whole_number
from rlblocks.indexes.episodes import episode_slots
from rlblocks.indexes.groups import Groups
from rlblocks.indexes.keyed import Keyed
from rlblocks.indexes.ranked import Ranked
from rlblocks.indexes.rarity import rarity
from rlblocks.indexes.recent import SplitByAge, Subset, newest
from rlblocks.indexes.tally import Tally
from rlblocks.indexes.weighted import Weighted
from rlblocks.state.rows import Rows
from rlblocks.state.state import State
from rlblocks.storage.blobs import Blobs
from rlblocks.storage.by_slot import BySlot
from rlblocks.storage.inputs import as_rows
from rlblocks.storage.nesting import MissingFieldError, keys_under, names, nest


def _by_slot(values: Any) -> Any:
    """Without the spare slot, and detached, so that `_base` does not lead to the table's tensor."""
    if isinstance(values, Blobs):
        return BySlot(values)
    return values[:-1].detach() if isinstance(values, Tensor) else values[:-1]


class TableView:
    """The table by slot, and its indexes.

    Tensors by slot are views of the table's own memory on its device: read them, never write to
    them. An index is built on first use, which takes a pass over the rows; the table then keeps it
    current until others of its kind have taken its place, and never saves it. No other call takes a
    pass or waits for the device unless it says so. A compiled or captured step cannot build an
    index, so ask for it in your block's `setup`.
    """

    __slots__ = ("__weakref__", "_readers", "_state")

    def __init__(self, state: State, readers: tuple[Any, ...] = ()) -> None:
        self._state, self._readers = state, readers

    # What it holds

    def __getitem__(self, name: str) -> Any:
        """A priority column (float64 `[capacity]`) or a field (`[capacity, ...]`).

        Raises a `KeyError`, which is also a `ValueError`, if there is none of that name, and a
        `ValueError` for a compressed or ragged field, which only `rows` can read. Of images that
        are stored once, indexing by slots copies those rows, and any other use copies all.
        """
        state, storage = self._state, self._state.steps.storage
        if name in state.columns:
            return _by_slot(state.columns[name].values)
        if name not in self:
            raise MissingFieldError(name, [*self.fields, *self.columns])
        keys = keys_under(name, storage.keys)
        if any(key in storage.compressed or key in state.steps.ragged for key in keys):
            kind = "ragged" if any(key in state.steps.ragged for key in keys) else "compressed"
            raise ValueError(f"field {name!r} is {kind}: read it with table.rows(slots)")
        if not state.rows_exposed and not torch.compiler.is_dynamo_compiling():
            state.rows_exposed = True
        return nest({key: _by_slot(storage[key]) for key in keys})[name]

    def rows(self, slots: Any, *fields: str) -> dict[str, Any]:
        """Copies of these fields, all by default, at `slots`: each `[*slots.shape, ...]`.

        Raises `ValueError` for a number that is no slot; off the CPU it is clamped.
        """
        state, steps = self._state, self._state.steps
        slots = state.as_integers("slots", slots)
        if not state.on_host:
            slots = slots.clamp(0, state.capacity - 1)
        elif (position := state.kernels.first_outside(slots, 0, state.capacity - 1)) >= 0:
            got = slots.view(-1)[position].item()
            raise ValueError(f"slots must be from 0 to {state.capacity - 1}, got {got}")
        keys = tuple(key for name in fields for key in steps.keys_of(name)) or steps.keys
        return steps.as_given(steps.read(state.kernels, slots, keys)[0])

    def __contains__(self, name: str) -> bool:
        return name in self._state.columns or name in self.fields

    __iter__ = None

    def __len__(self) -> int:
        """How many slots hold a row. Waits for the device."""
        state = self._state
        return int(state.ledger.size - state.freed.count() if state.freed else state.ledger.size)

    @property
    def capacity(self) -> int:
        """How many slots there are."""
        return self._state.capacity

    @property
    def device(self) -> torch.device:
        """Where the table's tensors are, and those that a block returns should be."""
        return self._state.device

    @property
    def fields(self) -> list[str]:
        """The names of the stored fields; none before the first row."""
        return names(self._state.steps.storage.keys)

    @property
    def columns(self) -> list[str]:
        """The names of the priority columns."""
        return list(self._state.columns)

    @property
    def readers(self) -> tuple[Any, ...]:
        """The readers that make rows of what a sampler draws."""
        return self._readers

    @property
    def size(self) -> Tensor:
        """int64 `[]`: slots `0 .. size - 1` hold rows, except where one was removed."""
        return self._state.ledger.size.clone()

    @property
    def arrived(self) -> Tensor:
        """int64 `[]`: how many rows were offered so far, rejected ones included."""
        return self._state.ledger.arrived.clone()

    @property
    def arrivals(self) -> Tensor:
        """int64 `[capacity]`: how many rows were offered before each; -1 for an empty slot."""
        return _by_slot(self._state.ledger.arrivals)

    @property
    def ids(self) -> Tensor:
        """int64 `[capacity]`: the id of each slot's row; for an empty slot a negative number, which
        calls that take ids skip."""
        return _by_slot(self._state.ledger.ids)

    def locate(self, ids: Any) -> Tensor:
        """int64, shaped like `ids`: their slots; -1 for -1 and for a row that has left."""
        slots = self._state.locate(ids)
        return slots.masked_fill_(slots == self._state.capacity, -1)

    @property
    def held(self) -> Tensor:
        """bool `[capacity]`: which slots hold a row. Each use takes a pass."""
        return self._state.ledger.arrivals[:-1] >= 0

    @property
    def drawable(self) -> Tensor:
        """bool `[capacity]`: the slots that a sampler may return.

        Those are the held ones or, where steps are joined on read, those whose whole window is.
        """
        state = self._state
        if state.drawable is None and state.graphs.recording:  # which cannot build the set
            return self.held
        return _by_slot(state.drawable_set().flags)

    @property
    def drawable_count(self) -> Tensor:
        """int64 `[]`: how many slots are drawable."""
        return self._state.drawable_count().clone()

    def highest(self, name: str, count: int | None = None) -> Tensor:
        """float64 `[]`, or `[count]`: the highest priority that a column has seen, at least 1."""
        state = self._state
        column = state.columns.get(name) or state.column(name)
        if count is None:
            return column.highest.clone()
        if type(count) is not int or count < 0:
            count = whole_number("count", count, 0)
        return state.kernels.repeat_highest(state.ledger, column, count)

    # For samplers

    def random(self, count: int) -> Tensor:
        """float64 `[count]` in [0, 1), from the table's own stream."""
        return self._state.kernels.random(self._state.ledger, whole_number("count", count, 0))

    def random_slots(self, count: int) -> Tensor:
        """int64 `[count]`: drawable slots, uniformly and with replacement."""
        state = self._state
        if type(count) is not int or count < 0:
            count = whole_number("count", count, 0)
        if state.gate is None:
            return state.kernels.random_slots(state.ledger, count)
        return state.kernels.random_drawable(state.ledger, state.drawable, count)

    def episode_slots(self, count: int) -> Tensor:
        """int64 `[count]`: drawable slots; every episode is as likely, then each of its rows.

        Takes a pass in torch. Raises `ValueError` unless steps are joined on read.
        """
        return episode_slots(self._state, whole_number("count", count, 0))

    def shuffled_slots(self, count: int, progress: Tensor, peek: bool = False) -> Tensor:
        """int64 `[count]`: the next drawable slots of an endless series of shuffles.

        `progress` is int64 `[3]` on the device, zeros at first, and is advanced: the shuffle's
        number, how far it has come, and its length. With `peek` it stays, and the slots past the
        current shuffle's end are -1. In torch, skipping undrawable slots takes a pass.
        """
        state, count = self._state, whole_number("count", count)
        if state.as_integers("progress", progress) is not progress or progress.shape != (3,):
            raise ValueError(f"progress must be a contiguous int64 tensor [3] on {state.device}")
        dense = state.gate is None or (
            state.on_host and state.count_drawable() == state.ledger.size
        )
        if dense and not peek:
            return state.kernels.shuffled_slots(state.ledger, progress, count)
        return state.kernels.shuffled_members(
            state.ledger, state.drawable_set(), progress, count, peek
        )

    def weighted(
        self, name: str, alpha: float = 1.0, eps: float = 0.0, normalize: str = "batch"
    ) -> Weighted:
        """The drawable rows by `(priority + eps) ** alpha` of the column `name`.

        The column must not be negative from then on. Several settings can be in use on one column,
        and each new one takes a pass. `normalize="buffer"` also tracks the least mass.
        """
        return Weighted(self._state, name, alpha, eps, normalize)

    def newest(self, ranks: Any) -> Tensor:
        """int64, shaped like `ranks`: the slots of the drawable rows by age, 0 being the newest.

        Takes a pass unless the rows were written as a ring, as `FIFO` does, or on the CPU lie
        within a `keep_newest`. Raises `ValueError` for a rank that is not below `drawable_count`;
        off the CPU that gives -1.
        """
        return newest(self._state, ranks)

    def split_by_age(self, count: int) -> tuple[Subset, Subset]:
        """The drawable rows among the newest `count` that were offered, and all the others."""
        if type(count) is not int:
            count = whole_number("count", count)
        self._state.index(SplitByAge, count)
        return Subset(self._state, count, 0), Subset(self._state, count, 1)

    def groups(self, field: str, limit: int = 64) -> Groups:
        """The drawable rows by an integer `field`, which has at most `limit` values at once."""
        return Groups(self._state, field, whole_number("limit", limit))

    # For assigners and eviction policies

    def ranked(
        self,
        name: str,
        *,
        keep_newest: int = 0,
        by: str | None = None,
        limit: int = 64,
        drawable: bool = False,
    ) -> Ranked:
        """The held rows in the order of the column `name`.

        The newest `keep_newest` arrivals are left out. With `by`, rows are ranked within each
        value of that integer field, which has at most `limit` values at once. With `drawable`, only
        drawable rows are ranked, and no empty slots are given: the choice for a sampler.
        """
        return Ranked(self._state, name, keep_newest, by, limit, drawable)

    def keyed(self, name: str) -> Keyed:
        """The held rows by their exact value in the column `name`."""
        return Keyed(self._state, name)

    def tally(self, name: str, keep_newest: int) -> Tally:
        """The held rows as a sample of all steps: each stands for its number in column `name`."""
        return Tally(self._state, name, keep_newest)

    def hashes(self, *values: Tensor) -> Tensor:
        """float64 `[n]`: for tensors `[n, ...]`, a whole number below 2**53 for each row's bytes.

        It is the same on every device. Raises `ValueError` unless their first axes are alike.
        """
        state = self._state
        return state.kernels.hash_rows(state.ledger, *as_rows("a key", values, state.device))

    def rarity(
        self,
        rows: Rows,
        field: str | tuple[str, ...],
        max_compared: int = 512,
        embedding: Callable[[Any], Any] | None = None,
        distance: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """float64 `[rows.count]`: `1 / ((1 + twins) * (1 + neighbours))` for each row.

        Both are counted as in a full table, and newcomers count for each other. Twins are exactly
        equal in `field`, and all are found. Neighbours are estimated from a sample. They lie within
        the usual distance from a row to the nearest different one, but that radius is kept between
        a tenth and three tenths of the mean distance.

        Takes a pass in torch, and for a row with many twins. The first
        call builds its index. Raises `TypeError` for objects that have no embedding, and on the CPU
        `ValueError` for a distance that is not finite.

        Args:
            field: What is compared: a name, or several. Nested fields are flattened and joined.
            max_compared: How many held rows, evenly spaced, each row is compared with at most.
            embedding: Maps the field's values `[n, ...]`, or a dict of several, to `[n, d]`.
            distance: Maps vectors `[n, d]` and `[m, d]` to distances `[n, m]`; else Euclidean.
        """
        if not isinstance(rows, Rows) or rows._state is not self._state:
            raise ValueError("rarity takes the rows that this table has asked a block about")
        field = field if isinstance(field, str) else field_names("field", field)
        if not field:
            raise ValueError("field must name what is compared")
        most = whole_number("max_compared", max_compared)
        return rarity(self._state, rows, field, most, embedding, distance)

    def ring_slots(self, count: int) -> Tensor:
        """int64 `[count]`: the slots that the next rows take if each replaces the oldest."""
        if type(count) is not int or count < 0:
            count = whole_number("count", count, 0)
        return self._state.kernels.ring_slots(self._state.ledger, count)

    def reservoir_slots(self, count: int, segment: int = 1) -> Tensor:
        """int64 `[count]`: the slots that reservoir sampling gives the next rows, or -1.

        Empty slots are used first. Runs of `segment` rows are kept or dropped together, and those
        do not use the slots of removed rows.
        """
        state = self._state
        if type(count) is not int or type(segment) is not int or count < 0 or segment < 1:
            count, segment = whole_number("count", count, 0), whole_number("segment", segment)
        freed = state.freed_slots(count) if segment == 1 else None
        return state.kernels.reservoir_slots(state.ledger, count, segment, freed)
