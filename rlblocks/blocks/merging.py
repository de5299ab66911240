"""Which rows are alike, and what is left of them when they share a slot?

`HashPriority` fills a column with what makes rows alike. `MergedPriority` carries a count or a rank
over from a row's twin, and `MergeAlike` puts the row in its twin's place.
"""

import hashlib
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
from rlblocks.checks import explains_settings, field_names, one_of, setting, whole_number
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
        return table.ranked(self.name, keep_newest=self.keep_newest).place_merged(rows, self.by)[0]
