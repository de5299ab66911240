"""A table that stands for all shards, so that a sampler runs once and as on one buffer.

A sampler cannot wait for other shards in mid-call. So their rows are drawn beforehand, into a pool,
by the plan of what it asked for last time. If it asks for more, it gets placeholders, its answer is
dropped, and it runs again on a pool drawn by the new plan.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from rlblocks.distributed.wire import pack, unpack
from rlblocks.view import TableView

Settings = tuple[str, float, float, str]  # the arguments of `table.weighted`
Source = tuple[Settings | None, bool]  # what rows are drawn by, if not uniformly; and if stratified

_FIRST_SLOT = 2**40  # past any real slot, so that a sampler cannot mix the two up unnoticed
_COUNTS = ("arrived", "size", "drawable_count", "capacity")


class Plan(NamedTuple):
    """What a sampler asks of its table in one call."""

    draws: dict[Source, int]
    indexes: frozenset[Settings] = frozenset()
    names: frozenset[str] = frozenset()  # of the columns and fields that it looks up by slot

    def covers(self, other: "Plan") -> bool:
        enough = all(self.draws.get(source, 0) >= n for source, n in other.draws.items())
        return enough and self.indexes >= other.indexes and self.names >= other.names

    def __or__(self, other: "Plan") -> "Plan":
        draws = dict(Counter(self.draws) | Counter(other.draws))
        return Plan(draws, self.indexes | other.indexes, self.names | other.names)


class Pool(NamedTuple):
    """Rows drawn from all shards by a plan, source after source, and each source's shuffled."""

    plan: Plan
    values: dict[Any, Any]  # `[rows, ...]` by name, or by (settings, "masses" or "probabilities")
    totals: dict[Any, float]  # by the name of a count, or by (settings, "total" or "least")
    seed: int


class Choice(NamedTuple):
    asked: Plan
    rows: Any = None  # places in the pool; `None` if it did not cover what was asked
    weights: Any = None
    obstacle: str | None = None  # why the sampler cannot run over all shards


def totals_of(table: TableView, plan: Plan) -> dict[Any, float]:
    totals: dict[Any, float] = {name: int(getattr(table, name)) for name in _COUNTS}
    for settings in plan.indexes:
        index = table.weighted(*settings)
        totals[settings, "total"], totals[settings, "least"] = (
            index.total.item(),
            index.least.item(),
        )
    return totals | {"length": len(table)}


def draw_by(source: Source, count: int, table: TableView) -> Tensor:
    settings, stratified = source
    if settings is None:
        return table.random_slots(count)
    return table.weighted(*settings).draw(count, stratified)


def values_of(table: TableView, plan: Plan, slots: Tensor) -> dict[Any, Any]:
    values: dict[Any, Any] = {
        name: table[name][slots] if name in table.columns else table.rows(slots, name)[name]
        for name in plan.names
    }
    for settings in plan.indexes:
        index = table.weighted(*settings)
        values[settings, "masses"] = index.masses(slots)
        values[settings, "probabilities"] = index.probabilities(slots)
    return values


def choose(sampler: Any, count: int, pool: Pool, table: TableView) -> Choice:
    """Runs `sampler` on the pool. `table` is that of the shard which lends it."""
    union = UnionTable(pool, table)
    try:
        slots, weights = sampler(count, union)
        rows = union.places(slots)
        weights = torch.ones(count) if weights is None else torch.as_tensor(weights).float()
        is_usable = (weights.isfinite() & (weights >= 0)).all()
        if not (rows.shape == weights.shape == (count,) and is_usable):
            raise ValueError(f"it must give {count} slots, and finite weights of 0 or more")
        choice = Choice(union.asked, pack(rows), pack(weights))
    except Exception as error:  # A fault of its own shows again when it runs within a shard.
        choice = Choice(union.asked, obstacle=repr(error))
    return choice if pool.plan.covers(union.asked) else Choice(union.asked)


class UnionTable:
    """The part of `TableView` that has a meaning over several tables."""

    def __init__(self, pool: Pool, table: TableView) -> None:
        self.asked = Plan({})
        self.device, self.readers = table.device, table.readers
        self.fields, self.columns = table.fields, table.columns
        self.capacity = pool.totals["capacity"]
        self.arrived, self.size, self.drawable_count = (
            torch.tensor(pool.totals[name], device=self.device) for name in _COUNTS[:3]
        )
        self._pool, self._own = pool, table
        self._generator = torch.Generator().manual_seed(pool.seed)

    def __len__(self) -> int:
        return int(self._pool.totals["length"])

    def __contains__(self, name: str) -> bool:
        return name in self.columns or name in self.fields

    def __getitem__(self, name: str) -> "BySlot":
        if name not in self:
            raise KeyError(name)
        self.asked |= Plan({}, names=frozenset([name]))
        return BySlot(self, name)

    def rows(self, slots: Tensor, *fields: str) -> dict[str, Any]:
        return {name: self[name][slots] for name in fields or self.fields}

    def random(self, count: int) -> Tensor:
        return torch.rand(count, generator=self._generator, dtype=torch.float64).to(self.device)

    def random_slots(self, count: int) -> Tensor:
        return self.draw((None, False), count)

    def weighted(
        self, name: str, alpha: float = 1.0, eps: float = 0.0, normalize: str = "batch"
    ) -> "UnionWeighted":
        settings = name, float(alpha), float(eps), normalize
        self._own.weighted(*settings)  # so that bad settings never reach a plan
        self.asked |= Plan({}, frozenset([settings]))
        return UnionWeighted(self, settings)

    def draw(self, source: Source, count: int) -> Tensor:
        """The next rows of that source."""
        start = self.asked.draws.get(source, 0)
        self.asked |= Plan({source: start + int(count)})
        for earlier, drawn in self._pool.plan.draws.items():
            if earlier == source:
                break
            start += drawn
        return _FIRST_SLOT + start + torch.arange(count, device=self.device)

    def places(self, slots: Any) -> Tensor:
        places = torch.as_tensor(slots).cpu() - _FIRST_SLOT
        if (places < 0).any():
            raise IndexError("over several shards, a sampler may use only the slots that it drew")
        return places

    def look_up(self, key: Any, slots: Any) -> Any:
        places = self.places(slots)
        if not self._pool.plan.covers(self.asked):
            return torch.ones(places.shape, dtype=torch.float64, device=self.device)
        values = tree_map(lambda leaf: leaf[places.numpy()], self._pool.values[key])
        return tree_map_only(Tensor, lambda leaf: leaf.to(self.device), unpack(values))

    def total(self, key: Any) -> Tensor:
        return torch.tensor(self._pool.totals.get(key, 1), dtype=torch.float64, device=self.device)


class BySlot:
    """A column or field, of which only the drawn rows are known."""

    __iter__ = None

    def __init__(self, table: UnionTable, name: str) -> None:
        self._table, self._name = table, name

    def __getitem__(self, slots: Tensor) -> Any:
        return self._table.look_up(self._name, slots)


class UnionWeighted:
    """As what `TableView.weighted` returns."""

    def __init__(self, table: UnionTable, settings: Settings) -> None:
        self._table, self._settings = table, settings
        self.total, self.least = (table.total((settings, name)) for name in ("total", "least"))

    def draw(self, count: int, stratified: bool = False) -> Tensor:
        return self._table.draw((self._settings, bool(stratified)), count)

    def draw_with_weights(
        self, count: int, beta: Tensor | float, stratified: bool = False
    ) -> tuple[Tensor, Tensor]:
        slots = self.draw(count, stratified)
        chances = self.probabilities(slots)
        least = torch.minimum(chances.min(), self.least / self.total)
        return slots, ((least / chances) ** beta).float()

    def probabilities(self, slots: Any) -> Tensor:
        return self._table.look_up((self._settings, "probabilities"), slots)

    def masses(self, slots: Any) -> Tensor:
        return self._table.look_up((self._settings, "masses"), slots)
