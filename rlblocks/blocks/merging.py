"""Which rows are alike, and what is left of them when they share a slot?

`HashPriority` fills a column with what makes rows alike. `MergedPriority` carries a count or a rank
over from a row's twin, and `MergeAlike` puts the row in its twin's place.
"""

import collections
import hashlib
import heapq
import math
import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_map

from rlblocks.blocks.protocols import PriorityAssigner
from rlblocks.checks import explains_settings, field_names, on_host, one_of, setting, whole_number
from rlblocks.state.rows import Rows
from rlblocks.state.time_fields import TimeFields
from rlblocks.view import TableView

_TENSORS = {Tensor}


def _key(key: Any) -> Any:
    if key is None or callable(key) or isinstance(key, TimeFields):
        return key
    names = (key,) if isinstance(key, str) else tuple(key) if isinstance(key, Sequence) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"key must be a field's name, a list of names or a function, got {key!r}")
    return names


@explains_settings
@attrs.frozen
class HashPriority:
    """A whole number below 2**53 that two rows share if their `key` is equal, bit for bit.

    It is the same on every device. Two different keys share one with a chance of about 2**-53.

    Args:
        key: The names of fields, or a function from the rows to tensors `[count, ...]`, nested or
            not, such as a rounded embedding. By default, all fields. A `TimeFields` stands for the
            bare transition: `obs`, `action`, `reward`, `next_obs`, `terminated` and `discount`.
        ignore: Fields to leave out of the default key, such as a task's label. Rows may lack them.

    Raises:
        TypeError: If a given key holds objects. ValueError: If it has not one value a row.
    """

    derived: ClassVar[bool] = True

    key: Any = attrs.field(default=None, converter=_key)
    ignore: tuple[str, ...] = setting(field_names, default=())

    def __attrs_post_init__(self) -> None:
        if self.ignore and self.key is not None:
            raise ValueError("give key or ignore, not both: a key already leaves the rest out")

    @property
    def required_fields(self) -> tuple[str, ...]:
        """What it reads, so that rows without it are refused at once."""
        return self.key if isinstance(self.key, tuple) else ()

    def __call__(self, rows: Mapping[str, Any], table: TableView) -> Tensor:
        key = self.key
        if key is None:
            return self._of_all_fields(rows, table)
        if isinstance(key, TimeFields):
            held = set(rows)
            usual = (key.obs, "action", key.reward, key.next_obs, key.terminated, "discount")
            key = [name for name in usual if name in held] if key.obs in held else sorted(held)
        if type(rows) is Rows and not callable(key):
            return rows.hashes(*key)
        with torch.no_grad():
            values = key(rows) if callable(key) else [rows[name] for name in key]
        return _hashes(values, rows, table)

    def _of_all_fields(self, rows: Mapping[str, Any], table: TableView) -> Tensor:
        names = sorted(set(rows).difference(self.ignore))
        if not names:
            raise ValueError(f"ignore={list(self.ignore)} leaves no field to compare rows by")
        if type(rows) is Rows:
            try:
                return rows.hashes(*names)
            except TypeError:  # some hold objects
                pass
        return _hashes([tree_map(partial(_as_numbers, n), rows[n]) for n in names], rows, table)


def _as_numbers(name: str, leaf: Any) -> Any:
    """Objects as digests of their pickles. Equal ones that pickle otherwise only stay apart."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype != object:
        return leaf
    try:
        digests = [hashlib.sha256(pickle.dumps(row.tolist(), 5)).digest() for row in leaf[:, None]]
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"rows cannot be compared by {name!r}: pass ignore=[{name!r}]") from error
    return np.frombuffer(b"".join(digests), np.int64).reshape(-1, 4)


def _hashes(values: Any, rows: Mapping[str, Any], table: TableView) -> Tensor:
    values = list(values) if isinstance(values, list | tuple) else [values]
    if not _TENSORS.issuperset(map(type, values)):  # in one order, however given
        found = sorted(tree_flatten_with_path(values)[0], key=lambda pair: str(pair[0]))
        values = [_tensor(leaf, table.device) for _, leaf in found]
    hashes = table.hashes(*values)
    if getattr(rows, "count", None) not in (None, hashes.shape[0]):
        shapes = [list(value.shape) for value in values]
        raise ValueError(f"a key must have one value for each row, got shapes {shapes}")
    return hashes


def _tensor(leaf: Any, device: torch.device) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf.to(device)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return torch.from_numpy(leaf.copy()).to(device)
    raise TypeError("rows are compared by tensors of numbers: give a key that makes them")


@explains_settings
@attrs.frozen
class MergedPriority:
    """Combines a row's own priority with that of the earlier rows that are equal in column `by`.

    By default it counts them. What a row has gathered is forgotten when it leaves, and a refresh
    does not change it.

    Args:
        by: A column that is listed before this one, usually of a `HashPriority`.
        own: Gives a row's own priority; 1 by default.
        combine: `"sum"` or `"max"`.
    """

    derived: ClassVar[bool] = True

    by: str
    own: PriorityAssigner | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.is_callable())
    )
    combine: str = setting(one_of, "sum", "max", default="sum")

    def setup(self, table: TableView) -> None:
        """Builds the index of equal rows."""
        table.keyed(self.by)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        keyed = table.keyed(self.by)
        if rows.refreshing:
            return table[rows.column][keyed.find(rows[self.by])]
        own = None if self.own is None else self.own(rows, table)
        return keyed.merge(rows, rows.column, own, self.combine)


@explains_settings
@attrs.frozen
class MergeAlike:
    """A newcomer replaces the held row that is equal in the column `by`; else as `DropLowest`.

    The merged row has the newcomer's fields, priorities, id and age. Of alike rows in one call the
    last is stored, and the others get the id -1. A call leaves the rows that single adds with the
    same priorities would. Off the CPU its rows compete at once, which may drop a lower row instead.

    Args:
        by: The column that says which rows are alike, usually of a `HashPriority`.
        name: The column whose lowest row leaves when a new kind of row needs a slot.
        keep_newest: Rows that were last seen within this many arrivals do not leave.
    """

    fills_room: ClassVar[bool] = True

    by: str
    name: str
    keep_newest: int = setting(whole_number, 0, default=0)

    def setup(self, table: TableView) -> None:
        """Builds the index of equal rows, and the ranking."""
        table.keyed(self.by)
        table.ranked(self.name, keep_newest=self.keep_newest)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        return self.place(rows, table)[0]

    def place(self, rows: Rows, table: TableView) -> tuple[Tensor, Tensor | float]:
        """The newcomers' slots, and the highest priority that leaves; -inf if none does."""
        hashes = rows[self.by]
        twins = table.keyed(self.by).find(hashes)
        if not on_host(hashes):
            return self._place_at_once(rows, table, hashes, twins)
        # A kind of row is its twin's slot or, where none is held, a negative number of its own.
        kinds: list[int] = twins.tolist()
        distinct = len(kinds) == 1 or len(set(hashes.tolist())) == len(kinds)
        if distinct and min(kinds) >= 0:
            return twins, -math.inf
        if distinct and max(kinds) < 0:
            return self._place_new(rows, table)
        new: dict[float, int] = {}
        kinds = [
            twin if twin >= 0 else new.setdefault(key, -1 - len(new))
            for key, twin in zip(hashes.tolist(), kinds, strict=True)
        ]
        gone = self._drop_in_turn(rows, table, kinds) if new else {}
        last = {kind: position for position, kind in enumerate(kinds) if kind not in gone}
        size = int(table.size)
        freed = iter(sorted((kind for kind in gone if kind >= 0), key=lambda s: (s < size, s)))
        slots = np.full(len(kinds), -1)
        for position in sorted(last.values()):
            slots[position] = kinds[position] if kinds[position] >= 0 else next(freed)
        return torch.from_numpy(slots), max(gone.values(), default=-math.inf)

    def _place_new(self, rows: Rows, table: TableView) -> tuple[Tensor, float]:
        slots = table.ranked(self.name, keep_newest=self.keep_newest).place(rows)
        taken, priorities, arrivals = (
            slots.tolist(),
            table[self.name].numpy(),
            table.arrivals.numpy(),
        )
        dropped = [priorities[slot] for slot in taken if slot >= 0 and arrivals[slot] >= 0]
        if -1 in taken:
            dropped += rows[self.name][slots < 0].tolist()
        return slots, max(dropped, default=-math.inf)

    def _drop_in_turn(self, rows: Rows, table: TableView, kinds: list[int]) -> dict[int, float]:
        """The kinds and empty slots that single adds would use up, each with its priority."""
        slots = self._contenders(rows.count, table).numpy()
        slots = slots[slots >= 0]
        arrivals = table.arrivals.numpy()[slots]
        priorities = np.where(arrivals < 0, -np.inf, table[self.name].numpy()[slots])
        arrivals = np.where(arrivals < 0, np.arange(len(slots)) - 2**62, arrivals)
        held = sorted(zip(arrivals.tolist(), priorities.tolist(), slots.tolist(), strict=True))
        exempt, last_seen = collections.deque(held), {slot: arrival for arrival, _, slot in held}
        competing: list[tuple[float, int, int]] = []
        gone: dict[int, float] = {}
        for row in zip(rows.arrivals.tolist(), rows[self.name].tolist(), kinds, strict=True):
            now, _, kind = row
            needs_slot = gone.pop(kind, None) is not None or (kind < 0 and kind not in last_seen)
            last_seen[kind] = now
            exempt.append(row)
            while exempt and exempt[0][0] <= now - self.keep_newest:
                arrival, priority, older = exempt.popleft()
                heapq.heappush(competing, (priority, arrival, older))
            while needs_slot:
                priority, arrival, lowest = heapq.heappop(competing)
                if last_seen[lowest] == arrival:  # else it has been seen again since
                    gone[lowest], needs_slot = priority, False
        return gone

    def _place_at_once(
        self, rows: Rows, table: TableView, hashes: Tensor, twins: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One row or empty slot is used up for each new kind, with no look at a value."""
        real = torch.ones_like(twins, dtype=torch.bool) if rows.mask is None else rows.mask
        ordered, order = hashes.double().masked_fill(~real, torch.inf).sort(stable=True)
        last = order[torch.searchsorted(ordered, hashes.double(), right=True) - 1]
        is_last = real & (last == torch.arange(rows.count, device=table.device))
        is_new, twins = is_last & (twins < 0), twins.masked_fill(~is_last, -1)

        held = self._contenders(rows.count, table)
        claimed = twins.sort().values
        is_twin = claimed[torch.searchsorted(claimed, held).clamp(max=rows.count - 1)] == held
        arrivals = torch.cat([table.arrivals[held], rows.arrivals])
        priorities = torch.cat([table[self.name][held], rows[self.name]])
        priorities = priorities.masked_fill(arrivals < 0, -torch.inf)
        competes_at = (arrivals + self.keep_newest).masked_fill(arrivals < 0, -1)
        competes = torch.cat([(held >= 0) & ~is_twin, is_last])
        competes &= competes_at < table.arrived + real.sum()
        # What stops being one of the newest after the last new kind is the last to make room.
        is_late = competes_at > rows.arrivals.masked_fill(~is_new, -1).max()
        turn = 2 * (~competes).long() + (is_late if self.keep_newest else 0)
        order = arrivals.argsort(stable=True)
        for key in priorities, turn:
            order = order[key[order].argsort(stable=True)]
        leaves = order.argsort() < is_new.sum()

        homes = torch.cat([held, twins])
        unwritten_first = homes + table.capacity * (homes < table.size)
        freed = homes[unwritten_first.masked_fill(~leaves | (homes < 0), 2**62).argsort()]
        stays = is_last & ~leaves[len(held) :]
        slots = torch.where(is_new, freed[(is_new & stays).cumsum(0) - 1], twins)
        return slots.masked_fill(~stays, -1), priorities.masked_fill(~leaves, -torch.inf).max()

    def _contenders(self, count: int, table: TableView) -> Tensor:
        """The slots that `count` newcomers may take, with -1 in between: the empty, the lowest,
        and those that the newcomers push out of the newest."""
        lowest = table.ranked(self.name, keep_newest=self.keep_newest).lowest(count)
        pushed, arrivals = min(count, self.keep_newest), table.arrivals
        if not pushed:
            return lowest
        places = arrivals - (table.arrived - self.keep_newest)
        places = places.masked_fill((arrivals < 0) | (places < 0), pushed).clamp(max=pushed)
        slots = torch.arange(table.capacity, device=table.device)
        return torch.cat(
            [lowest, lowest.new_full((pushed + 1,), -1).scatter(0, places, slots)[:-1]]
        )
