"""Finding the lowest rows of a priority column."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.checks import whole_number
from rlblocks.indexes.groups import Membership, flat_integers
from rlblocks.indexes.keyed import KeyIndex
from rlblocks.kernels.structures import RankTree, Recent
from rlblocks.state.rows import Rows
from rlblocks.state.state import State
from rlblocks.storage.inputs import as_flags

LAST = 2**63 - 1


class Ranking(RankTree):
    """Rows by priority, then age; apart for each group, and without the `newest` rows."""

    def __init__(
        self, state: State, name: str, newest: int, by: str | None, limit: int, drawable: bool
    ) -> None:
        if whole_number("keep_newest", newest, 0) >= state.capacity:
            raise ValueError(
                f"the short-term memory (keep_newest={newest}) must be smaller than the capacity, "
                f"{state.capacity}"
            )
        if bool(newest) + (by is not None) + drawable > 1:
            raise ValueError("ranked takes only one of keep_newest, by and drawable")
        column = state.column(name)
        self.members = None if by is None else state.index(Membership, by, limit)
        recent = Recent(state.ledger, newest) if newest else None
        super().__init__(state.ledger, column.values, recent, self.members)
        self.reads, self.name, self.drawable = frozenset([name]), name, drawable
        column.ranked |= not drawable

    def update(self, state: State, slots: Tensor, moved: bool) -> None:
        state.kernels.rank(state.ledger, self, slots, moved, state.gate if self.drawable else None)


class Ranked:
    """The held rows in the order of a column; of equal ones, the older is lower."""

    __slots__ = ("_settings", "_state")

    def __init__(
        self, state: State, name: str, newest: int, by: str | None, limit: int, drawable: bool
    ) -> None:
        self._state, self._settings = state, (name, newest, by, limit, bool(drawable))
        state.indexes.get(state, Ranking, self._settings)

    def lowest(self, count: int) -> Tensor:
        """int64 `[count]`: the empty slots, then those of the lowest rows in order, then -1.

        Ranked as `drawable`, it leaves the empty slots out.
        Raises `ValueError` for rows that are ranked within groups.
        """
        state, ledger, count = self._state, self._state.ledger, whole_number("count", count, 0)
        ranking = state.indexes.get(state, Ranking, self._settings)
        if ranking.members is not None:
            raise ValueError("rows that are ranked within groups have no one order; use place")
        if not count:
            return ledger.ids.new_empty(0)
        empty_first = not ranking.drawable
        freed = state.freed_slots(count) if empty_first else None
        return state.kernels.lowest(ledger, ranking, count, empty_first, freed)

    def place(self, rows: Rows, among: Any = None, *, fair: bool = False) -> Tensor:
        """int64 `[rows.count]`: slots for newcomers, such that the lowest rows leave.

        Empty slots are used first. Newcomers compete too, and get -1 if they lose. With groups,
        the rows leave from those that hold the most. Rows where the bool `among` `[rows.count]` is
        false need no slot, and get -1.

        Where the priorities are `rows.random()`, the held rows are a uniform sample. `fair` keeps
        that so when a load has given a full table more room: rows below the lowest still leave.
        With `keep_newest`, the policy must then declare `fills_room`.
        """
        state, entering = self._state, rows.mask
        ranking = state.indexes.get(state, Ranking, self._settings)
        keys = rows._priorities.get(ranking.name)
        if keys is None or rows.refreshing:
            raise ValueError(f"place needs newcomers that have their {ranking.name!r}")
        if ranking.drawable:
            raise ValueError("place needs all held rows ranked: leave drawable=True out")
        if among is not None:
            among = as_flags("among", among, rows.count, state.device)
            entering = among if entering is None else among & entering
        ledger, homes = state.ledger, None
        if fair and ledger.fills_slowly and not (state.on_host and ledger.size == state.capacity):
            entering, homes = _at_old_rate(state, ranking, rows, keys, entering)
        groups = drops = None
        if ranking.members is not None:
            entering, groups, drops = self._share(ranking.members, rows, entering)
        freed = state.freed_slots(rows.count)
        slots = state.kernels.place_by_rank(ledger, ranking, keys, entering, freed, groups, drops)
        return slots if homes is None else slots.maximum(homes)

    def place_merged(
        self, rows: Rows, by: str, threshold: Tensor | None = None
    ) -> tuple[Tensor, Tensor | float]:
        """As `place`, but a newcomer replaces the held row that is equal in the column `by`.

        Also gives the highest priority that leaves, -inf if none does; off the CPU as a tensor.
        Rows below a `threshold`, float64 `[]`, leave before a slot that was never written is used.
        """
        state = self._state
        ranking = state.indexes.get(state, Ranking, self._settings)
        hashes, keys = rows._priorities.get(by), rows._priorities.get(ranking.name)
        if hashes is None or keys is None or rows.refreshing:
            raise ValueError(f"place needs newcomers that have their {by!r} and {ranking.name!r}")
        if ranking.drawable or ranking.members is not None:
            raise ValueError("merging needs all held rows in one order: leave by and drawable out")
        threshold = None if threshold is None else state.as_reals("threshold", threshold)
        chains, freed = state.index(KeyIndex, by), state.freed_slots(rows.count)
        return state.kernels.place_merged(
            state.ledger, ranking, chains, hashes, keys, rows.mask, freed, threshold
        )

    def _share(
        self, held: Membership, rows: Rows, entering: Tensor | None
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Which newcomers have a group, their groups, and how many rows each group loses."""
        state, kernels = self._state, self._state.kernels
        given = flat_integers(rows[held.field])
        if held.room == 2 * state.capacity:
            entering = _among_lowest_values(held, given, entering, state.capacity)
        groups, values = kernels.assign_groups(held, given, entering)
        if entering is not None or not state.on_host:
            homeless = groups == held.room if entering is None else (groups == held.room) & entering
            if not state.on_host:
                state.faults.count("task", homeless)
            elif homeless.any():
                raise held.too_many()
            entering = groups < held.room
        elif kernels.first_outside(groups, 0, held.room - 1) >= 0:
            raise held.too_many()
        return entering, groups, kernels.fair_drops(state.ledger, held, values, groups)


def _at_old_rate(
    state: State, ranking: Ranking, rows: Rows, keys: Tensor, real: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Which newcomers compete for a slot, and which take that of a recent row that leaves."""
    ledger, count, recent, members = state.ledger, rows.count, ranking.recent, ranking.members
    real = torch.ones_like(keys, dtype=torch.bool) if real is None else real
    floors, held = ranking.keys[-1].view(ranking.group_count, -1).amin(1), ledger.size
    if members is not None:
        groups = state.kernels.assign_groups(members, flat_integers(rows[members.field]), real)[0]
        floors, held = floors[groups.clamp(max=members.room - 1)], members.counts[groups]
    elif recent is not None:
        held = held - recent.count
    is_random = keys == state.kernels.arrival_random(ledger, state.column(ranking.name).salt, count)
    # Only a group that has lost rows has a lowest key that chance cannot explain.
    has_lost = held * (-floors).log1p() < -10
    floors = torch.where((is_random | ~real).all() & has_lost, floors, -torch.inf)
    if recent is None:
        return real & (keys >= floors), None
    # A row competes as the `recent.count`-th after it arrives, and the last newcomers all stay.
    order, total = ledger.ramp(count), real.sum()
    staying = order - (total - recent.count).clamp(min=0)
    entering = real & ((keys >= floors) | (staying >= 0))
    arrivals = ledger.arrived - recent.count + staying
    homes = recent.slots[arrivals % recent.count]
    leaves = (ledger.arrivals[homes] == arrivals) & (ranking.values[homes] < floors)
    leaves &= real & (staying >= 0)
    leaves &= ledger.size + (entering & ~leaves).sum() <= state.capacity
    return entering & ~leaves, torch.where(leaves, homes, -1)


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
