"""Finding the lowest rows of a priority column."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.checks import whole_number
from rlblocks.indexes.groups import LAST, Membership, flat_integers
from rlblocks.kernels.structures import RankTree, Recent
from rlblocks.storage.inputs import as_flags
from rlblocks.table.rows import Rows
from rlblocks.table.store import Store


class Ranking:
    """Rows by priority, then age; apart for each group, and without the `newest` rows."""

    def __init__(
        self, store: Store, name: str, newest: int, groups: Membership | None, drawable: bool
    ) -> None:
        if whole_number("keep_newest", newest, 0) >= store.capacity:
            raise ValueError(
                f"the short-term memory (keep_newest={newest}) must be smaller than the capacity, "
                f"{store.capacity}"
            )
        if bool(newest) + (groups is not None) + drawable > 1:
            raise ValueError("ranked takes only one of keep_newest, by and drawable")
        self.reads, self.column, self.groups = frozenset([name]), store.column(name), groups
        self.column.ranked |= not drawable
        self.drawable = drawable
        self.recent = Recent(store.ledger, newest) if newest else None
        self.tree = RankTree(store.capacity, 1 if groups is None else groups.room, store.device)

    def update(self, store: Store, slots: Tensor, moved: bool) -> None:
        recent, groups = self.recent, self.groups
        if recent is not None and moved:
            slots = store.kernels.advance(store.ledger, recent, slots)
        by_slot = (
            self.column.values,
            recent and recent.flags,
            groups and groups.groups,
            store.gate if self.drawable else None,
        )
        store.kernels.rank(store.ledger, self.tree, slots, *by_slot)

    def clear(self) -> None:
        self.tree.clear()
        if self.recent is not None:
            self.recent.clear()


class Ranked:
    """The held rows in the order of a column; of equal ones, the older is lower."""

    __slots__ = ("_ranking", "_store")

    def __init__(
        self, store: Store, name: str, newest: int, by: str | None, limit: int, drawable: bool
    ) -> None:
        groups = None if by is None else store.index(Membership, by, limit, False)
        self._store, self._ranking = (
            store,
            store.index(Ranking, name, newest, groups, bool(drawable)),
        )

    def lowest(self, count: int) -> Tensor:
        """int64 `[count]`: the empty slots, then those of the lowest rows in order, then -1.

        Ranked as `drawable`, it leaves the empty slots out.
        Raises `ValueError` for rows that are ranked within groups.
        """
        store, ledger, count = self._store, self._store.ledger, whole_number("count", count, 0)
        if self._ranking.groups is not None:
            raise ValueError("rows that are ranked within groups have no one order; use place")
        if not count:
            return ledger.ids.new_empty(0)
        empty_first = not self._ranking.drawable
        freed = store.freed_slots(count) if empty_first else None
        return store.kernels.lowest(ledger, self._ranking.tree, count, empty_first, freed)

    def place(self, rows: Rows, among: Any = None) -> Tensor:
        """int64 `[rows.count]`: slots for newcomers, such that the lowest rows leave.

        Empty slots are used first. Newcomers compete too, and get -1 if they lose. With groups,
        the rows leave from those that hold the most. Rows where the bool `among` `[rows.count]` is
        false need no slot, and get -1.
        """
        store, ranking, entering = self._store, self._ranking, rows.mask
        keys = rows._priorities.get(ranking.column.name)
        if keys is None or rows.refreshing:
            raise ValueError(f"place needs newcomers that have their {ranking.column.name!r}")
        if ranking.drawable:
            raise ValueError("place needs all held rows ranked: leave drawable=True out")
        if among is not None:
            among = as_flags("among", among, rows.count, store.device)
            entering = among if entering is None else among & entering
        groups = drops = None
        if ranking.groups is not None:
            entering, groups, drops = self._share(ranking.groups, rows, entering)
        newest = ranking.recent, ranking.column.values
        freed = store.freed_slots(rows.count)
        return store.kernels.place_by_rank(
            store.ledger, ranking.tree, keys, entering, freed, *newest, groups, drops
        )

    def _share(
        self, held: Membership, rows: Rows, entering: Tensor | None
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Which newcomers have a group, their groups, and how many rows each group loses."""
        store, kernels = self._store, self._store.kernels
        given = flat_integers(rows[held.field])
        if held.room == 2 * store.capacity:
            entering = _among_lowest_values(held, given, entering, store.capacity)
        groups, values = kernels.assign_groups(held.counts, held.values, given, entering)
        if entering is not None or not store.on_host:
            homeless = groups == held.room if entering is None else (groups == held.room) & entering
            if not store.on_host:
                store.faults.count("task", homeless)
            elif homeless.any():
                raise held.too_many()
            entering = groups < held.room
        elif kernels.first_outside(groups, 0, held.room - 1) >= 0:
            raise held.too_many()
        return entering, groups, kernels.fair_drops(store.ledger, held.counts, values, groups)


def _among_lowest_values(
    held: Membership, given: Tensor, entering: Tensor | None, capacity: int
) -> Tensor:
    """Which newcomers have one of the `capacity` lowest values: no other can get a share."""
    new = given if entering is None else given.masked_fill(~entering, LAST)
    values = (
        torch.cat([held.values[:-1].masked_fill(held.counts[:-1] == 0, LAST), new]).sort().values
    )
    earlier = pad(values[1:] != values[:-1], (1, 0)).cumsum(0)
    lowest = given <= values.masked_fill(earlier >= capacity, -LAST - 1).max()
    return lowest if entering is None else lowest & entering
