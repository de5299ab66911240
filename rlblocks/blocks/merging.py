"""Which rows are alike, and what is left of them when they share a slot?

`HashPriority` fills a column with what makes rows alike. `MergedPriority` carries a count or a rank
over from a row's twin, `MergeAlike` puts the row in its twin's place, and `CountSampler` replays by
the counts.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path

from rlblocks.blocks.protocols import PriorityAssigner
from rlblocks.checks import one_of, real_number, setting, whole_number
from rlblocks.table.rows import Rows
from rlblocks.time.fields import TimeFields
from rlblocks.view import TableView

_TENSORS = {Tensor}


def _key(key: Any) -> Any:
    if callable(key) or isinstance(key, TimeFields):
        return key
    names = (key,) if isinstance(key, str) else tuple(key) if isinstance(key, Sequence) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"key must be a field's name, a list of names or a function, got {key!r}")
    return names


@attrs.frozen
class HashPriority:
    """A whole number below 2**53 that two rows share if their `key` is equal, bit for bit.

    It is the same on every device. Two different keys share one with a chance of about 2**-53.

    Args:
        key: The names of fields, or a function from the rows to tensors `[count, ...]`, nested or
            not, such as a rounded embedding. By default it is the transition, under the names of
            a `TimeFields`: whichever of `obs`, `action`, `reward`, `next_obs`, `terminated` and
            `discount` the rows have. Rows without `obs` are compared in all their fields.

    Raises:
        TypeError: If the key holds objects. ValueError: If it has not one value for each row.
    """

    key: Any = attrs.field(default=TimeFields(), converter=_key)

    @property
    def required_fields(self) -> tuple[str, ...]:
        """What it reads, so that rows without it are refused at once."""
        return self.key if isinstance(self.key, tuple) else ()

    def __call__(self, rows: Mapping[str, Any], table: TableView) -> Tensor:
        key = self.key
        if isinstance(key, TimeFields):
            held = set(rows)
            usual = (key.obs, "action", key.reward, key.next_obs, key.terminated, "discount")
            key = [name for name in usual if name in held] if key.obs in held else sorted(held)
        if type(rows) is Rows and not callable(key):
            return rows.hashes(*key)
        with torch.no_grad():
            values = key(rows) if callable(key) else [rows[name] for name in key]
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


@attrs.frozen
class MergedPriority:
    """Combines a row's own priority with that of the earlier rows that are equal in column `by`.

    By default it counts them. `MergedPriority(by, RandomPriority(), "max")` gives a merged row the
    highest of its random keys, so that it stays as long as any of its copies would in a reservoir.
    What a row has gathered is forgotten when it leaves, and a refresh does not change it.

    Args:
        by: A column that is listed before this one, usually of a `HashPriority`.
        own: Gives a row's own priority; 1 by default.
        combine: `"sum"` or `"max"`.
    """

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


@attrs.frozen
class MergeAlike:
    """A newcomer replaces the held row that is equal in the column `by`; else as `DropLowest`.

    The merged row has the newcomer's fields, priorities, id and age. Of alike rows in one call the
    last is stored, and the others get the id -1.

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
        hashes, ranked = rows[self.by], table.ranked(self.name, keep_newest=self.keep_newest)
        twins = table.keyed(self.by).find(hashes)
        if not _on_host(hashes):
            is_last = _groups(hashes, rows.mask) == torch.arange(rows.count, device=table.device)
            is_last = is_last if rows.mask is None else is_last & rows.mask
            slots = ranked.place(rows, among=is_last & (twins < 0))
            return self._settle(rows, table, slots, twins.masked_fill(~is_last, -1))
        keys, homes = hashes.tolist(), twins.tolist()  # which is faster for the few rows of a step
        last = {key: position for position, key in enumerate(keys)}
        is_new = [last[key] == at and homes[at] < 0 for at, key in enumerate(keys)]
        if all(is_new):
            return ranked.place(rows)
        if len(last) < len(keys):
            homes = [homes[at] if last[key] == at else -1 for at, key in enumerate(keys)]
            twins = torch.from_numpy(np.array(homes))
        if not any(is_new):
            return twins
        slots = ranked.place(rows, among=np.array(is_new))
        placed = slots.tolist()
        if set(homes).intersection(placed) <= {-1}:
            return torch.from_numpy(np.array(list(map(max, homes, placed))))
        return self._settle(rows, table, slots, twins)

    def _settle(self, rows: Rows, table: TableView, slots: Tensor, twins: Tensor) -> Tensor:
        """Joins both kinds of slot, where `place` may have given away one that a row merges into.

        For each such clash one more row leaves: the lowest of the held ones and of this call's.
        """
        count, clashes, claimed = rows.count, _among(slots, twins), torch.maximum(slots, twins)
        lowest = table.ranked(self.name, keep_newest=self.keep_newest).lowest(count)
        real = torch.ones_like(clashes) if rows.mask is None else rows.mask
        is_older = real.cumsum(0) <= real.sum() - self.keep_newest
        competes = torch.cat([(lowest >= 0) & ~_among(lowest, claimed), (claimed >= 0) & is_older])
        keys = torch.cat([table[self.name][lowest], rows[self.name]])
        places = keys.masked_fill(~competes, torch.inf).argsort(stable=True).argsort()
        leaves = competes & (places < clashes.sum())
        claimed = claimed.masked_fill(clashes, -1)
        freed = torch.cat([lowest, claimed]).masked_fill(~leaves, -1).sort(descending=True).values
        waits = clashes & ~leaves[count:]
        turns = waits.sum() - waits.cumsum(0)  # the newest first
        return torch.where(waits, freed[turns], claimed.masked_fill(leaves[count:], -1))


@attrs.frozen
class CountSampler:
    """Draws `share` of a batch from the last `short_term` steps, and the rest by `count ** alpha`.

    `name` is the column of counts. With `alpha=1` a merged row is replayed as often as all its
    copies would be, and with 0 as often as any other. Weights are 1. The eviction policy must hold
    the newest rows.
    """

    name: str
    alpha: float = setting(real_number, default=0.5)
    short_term: int = setting(whole_number, default=1)
    share: float = setting(real_number, 0, 1, default=0.0)

    @property
    def needs_newest(self) -> int:
        """How many of the newest rows the eviction policy must hold."""
        return self.short_term if self.share else 0

    def setup(self, table: TableView) -> None:
        """Builds the sum tree, and the index of the newest rows."""
        table.weighted(self.name, self.alpha)
        table.split_by_age(self.short_term)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        by_count = table.weighted(self.name, self.alpha).draw(batch_size)
        return table.split_by_age(self.short_term)[0].mixed_into(by_count, self.share), None


def _among(slots: Tensor, others: Tensor) -> Tensor:
    ordered = others.sort().values
    nearest = ordered[torch.searchsorted(ordered, slots).clamp(max=len(ordered) - 1)]
    return (nearest == slots) & (slots >= 0)


def _groups(hashes: Tensor, mask: Tensor | None) -> Tensor:
    """int64 `[count]`: for each row, the position of the call's last real row with its hash."""
    hashes = hashes.double() if mask is None else hashes.double().masked_fill(~mask, torch.inf)
    ordered, order = hashes.sort(stable=True)
    return order[torch.searchsorted(ordered, hashes, right=True) - 1]


def _on_host(values: Tensor) -> bool:
    return values.is_cpu and not torch.compiler.is_dynamo_compiling()
