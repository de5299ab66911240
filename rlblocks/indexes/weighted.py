"""Drawing rows in proportion to a priority column."""

import math
from typing import Any

import torch
from torch import Tensor

from rlblocks.checks import one_of, real_number, whole_number
from rlblocks.kernels.structures import SumTree
from rlblocks.storage.indexing import take
from rlblocks.storage.inputs import as_integers, as_reals
from rlblocks.table.store import Store

_IDLE_UPDATES = 1000
_REMEMBERED = 16


class Mass:
    """`(priority + eps) ** alpha` of each drawable slot, in a sum tree."""

    def __init__(self, store: Store, settings: tuple[str, float, float, bool]) -> None:
        name, self.alpha, self.eps, minima = settings
        self.settings: Any = settings  # `None` once it is no longer kept current
        self.reads = frozenset([name])
        self.beta: Tensor | None = None  # the last that was checked
        self._column = store.column(name)
        fan_out = store.kernels.fan_out(store.capacity)
        self.tree = SumTree(store.capacity, fan_out, store.device, minima)
        self.used = True  # since the column's newest settings appeared
        self.idle = 0  # updates while it was not

    def update(self, store: Store, slots: Tensor, moved: bool) -> None:
        store.kernels.weigh(self.tree, slots, self._column.values, store.gate, self.alpha, self.eps)
        if not self.used and store.on_host:
            self.idle += 1
            if self.idle > _IDLE_UPDATES:
                self.settings = None
                store.indexes = {
                    k: index for k, index in store.indexes.items() if index is not self
                }

    def clear(self) -> None:
        self.tree.clear()


def _add_mass(store: Store, settings: tuple[str, float, float, bool]) -> Mass:
    """Builds a tree, in the memory of one that has gone unused.

    Annealing thus keeps two trees. Settings that come back were not annealed, and get their own.
    """
    name, alpha, eps, minima = settings
    real_number("alpha", alpha), real_number("eps", eps)
    column = store.column(name)
    if store.on_host and column.least:
        lowest = column.values.masked_fill(store.ledger.arrivals < 0, 0)[:-1].min().item()
        if lowest < 0:
            raise ValueError(
                f"priority {name!r} must be finite and not negative, as a sampler draws by it; "
                f"got {lowest}"
            )
    column.least = 0.0
    others = {k: m for k, m in store.indexes.items() if type(m) is Mass and name in m.reads}
    unused = [key for key, mass in others.items() if not mass.used and key[1][3] == minima]
    if unused and settings not in column.retired:
        column.retired = [unused[0][1], *column.retired[:_REMEMBERED]]
        mass = store.indexes.pop(unused[0])
        mass.settings, mass.alpha, mass.eps = settings, alpha, eps
    else:
        mass = Mass(store, settings)
    for other in others.values():
        other.used, other.idle = False, 0
    store.fill(mass)
    store.indexes[Mass, settings] = mass
    return mass


class Weighted:
    """The drawable rows, each with the mass `(priority + eps) ** alpha`.

    If that is 0 for every row, all are equally likely.
    """

    __slots__ = ("_mass", "_settings", "_store")

    def __init__(self, store: Store, name: str, alpha: float, eps: float, normalize: str) -> None:
        if normalize != "batch":
            one_of("normalize", normalize, "batch", "buffer")
        if type(alpha) is not float or type(eps) is not float:
            alpha, eps = real_number("alpha", alpha), real_number("eps", eps)
        self._store, self._settings = store, (name, alpha, eps, normalize == "buffer")
        self._mass = store.indexes.get((Mass, self._settings)) or _add_mass(store, self._settings)

    def _tree(self) -> SumTree:
        mass = self._mass
        if mass.settings != self._settings:  # its tree has gone to other settings
            found = self._store.indexes.get((Mass, self._settings))
            mass = self._mass = found or _add_mass(self._store, self._settings)
        if not mass.used:
            mass.used = True
        return mass.tree

    def draw(self, count: int, stratified: bool = False) -> Tensor:
        """int64 `[count]`: slots in proportion to their mass.

        `stratified` takes one from each equal part of the total, in the order of the slots.
        """
        kernels, ledger = self._store.kernels, self._store.ledger
        fractions = kernels.spread(ledger, whole_number("count", count, 0), bool(stratified))
        return kernels.vouch(ledger, "slots", kernels.find(self._tree(), fractions))

    def draw_with_weights(
        self, count: int, beta: Tensor | float, stratified: bool = False
    ) -> tuple[Tensor, Tensor]:
        """As `draw`, with float32 `[count]` importance weights `(N * P) ** -beta`.

        They are divided by the largest in the batch or the buffer, as `normalize` says. A `beta`
        that is a float64 tensor `[]` on the device can change under a captured graph.
        """
        store, tree = self._store, self._tree()
        if store.on_host and beta is self._mass.beta and beta is not None:
            pass
        elif isinstance(beta, Tensor) and beta.ndim == 0:
            beta = as_reals("beta", beta, store.device)
            beta = beta if beta.dtype is torch.float64 else beta.double()
            if store.on_host:
                self._mass.beta = beta
        else:
            beta = tree.sums[0].new_full((), real_number("beta", beta))
        if type(count) is not int or count < 1:
            count = whole_number("count", count)
        return store.kernels.draw(store.ledger, tree, count, stratified, beta)

    def probabilities(self, slots: Any) -> Tensor:
        """float64, shaped like `slots`: the chance that one draw gives each; 0 if not drawable."""
        slots = as_integers("slots", slots, self._store.device)
        return self._store.kernels.probabilities(self._tree(), slots)

    def masses(self, slots: Any) -> Tensor:
        """float64, shaped like `slots`: each one's mass; 0 for -1, and if it is not drawable."""
        slots, spare = as_integers("slots", slots, self._store.device), self._store.capacity
        return take(self._tree().sums[0], slots.clamp(-1, spare).remainder(spare + 1))

    @property
    def total(self) -> Tensor:
        """float64 `[]`: the sum of the masses."""
        return self._tree().sums[-1].sum()

    @property
    def least(self) -> Tensor:
        """float64 `[]`: the least mass above 0. Infinite unless `normalize="buffer"`."""
        tree = self._tree()
        return tree.minima[-1].min() if tree.minima else tree.sums[-1].new_full((), math.inf)
