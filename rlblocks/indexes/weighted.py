"""Drawing rows in proportion to a priority column."""

import math
from typing import Any

import torch
from torch import Tensor

from rlblocks.checks import one_of, real_number, whole_number
from rlblocks.kernels.structures import FAINT_MASS, MOST_MASS, SumTree
from rlblocks.state.state import State
from rlblocks.storage.indexing import take

_LEAST_TOTAL = 1e-200  # above this, masses that were raised to `FAINT_MASS` are never drawn


class Mass(SumTree):
    """`((priority + eps) / unit) ** alpha` of each drawable slot.

    The unit is 1, unless the masses would then lie beyond float64.
    """

    beta: Tensor | float = 0.0  # the last that was checked

    def __init__(self, state: State, name: str, alpha: float, eps: float, minima: bool) -> None:
        self.alpha, self.eps = real_number("alpha", alpha), real_number("eps", eps)
        self.reads, self.unit, column = frozenset([name]), 1.0, state.column(name)
        if state.on_host:
            held = column.values.masked_fill(state.ledger.arrivals < 0, 0)[:-1]
            if (lowest := held.min().item()) < 0:
                raise ValueError(
                    f"priority {name!r} must be finite and not negative, as a sampler draws by it; "
                    f"got {lowest}"
                )
            highest = (held if state.gate is None else held * state.gate[:-1]).max().item() + eps
            if highest and abs(alpha * math.log10(highest)) > 190:
                self.unit = highest
        if column.least:
            state.graphs.refuse(f"refuse negative values of {name!r}", reads_miss_it=False)
        column.least = 0.0
        fan_out = state.kernels.fan_out(state.capacity, state.device)
        super().__init__(state.capacity, fan_out, state.device, minima, column.values)

    def update(self, state: State, slots: Tensor, moved: bool) -> None:
        state.kernels.weigh(self, slots, state.gate, self.alpha, self.eps, self.unit)

    def unscaled(self, masses: Tensor) -> Tensor:
        if self.unit == 1:
            return masses
        return torch.where(masses > 0, masses * masses.new_tensor(self.unit) ** self.alpha, 0)


class Weighted:
    """The drawable rows, each with the mass `(priority + eps) ** alpha`.

    If that is 0 for every row, all are equally likely.
    """

    __slots__ = ("_settings", "_state")

    def __init__(self, state: State, name: str, alpha: float, eps: float, normalize: str) -> None:
        if normalize != "batch":
            one_of("normalize", normalize, "batch", "buffer")
        if type(alpha) is not float or type(eps) is not float:
            alpha, eps = real_number("alpha", alpha), real_number("eps", eps)
        self._state, self._settings = state, (name, alpha, eps, normalize == "buffer")
        state.indexes.get(state, Mass, self._settings)

    def _mass(self) -> Mass:
        """With masses that float64 holds. Off the CPU, it is counted if they are not."""
        state = self._state
        mass = state.indexes.get(state, Mass, self._settings)
        if state.on_host:
            total = state.kernels.total(mass)
            if total >= MOST_MASS or FAINT_MASS <= total < _LEAST_TOTAL:
                state.indexes.drop((Mass, self._settings))
                mass = state.indexes.get(state, Mass, self._settings)
        else:
            beyond = mass.sums[-1] >= MOST_MASS
            if mass.unit != 1 or min(mass.eps, 1) ** mass.alpha < _LEAST_TOTAL:
                most = mass.sums[-1].max()
                beyond = beyond.any() | ((most >= FAINT_MASS) & (most < _LEAST_TOTAL))
            state.faults.count("priority", beyond)
        return mass

    def draw(self, count: int, stratified: bool = False) -> Tensor:
        """int64 `[count]`: slots in proportion to their mass.

        `stratified` takes one from each equal part of the total, and gives them in random order.
        """
        state = self._state
        if type(count) is not int or count < 0:
            count = whole_number("count", count, 0)
        return state.kernels.draw_slots(state.ledger, self._mass(), count, stratified)

    def draw_with_weights(
        self, count: int, beta: Tensor | float, stratified: bool = False
    ) -> tuple[Tensor, Tensor]:
        """As `draw`, with float32 `[count]` importance weights `(N * P) ** -beta`.

        They are divided by the largest in the batch or the buffer, as `normalize` says. A `beta`
        that is a float64 tensor `[]` on the device can change under a captured graph.
        """
        state, mass = self._state, self._mass()
        if beta is not mass.beta:
            if isinstance(beta, Tensor) and not beta.ndim:
                beta = state.as_reals("beta", beta).double()
            else:
                beta = real_number("beta", beta)
            if state.on_host:
                mass.beta = beta
        if type(count) is not int or count < 1:
            count = whole_number("count", count)
        return state.kernels.draw(state.ledger, mass, count, stratified, beta)

    def probabilities(self, slots: Any) -> Tensor:
        """float64, shaped like `slots`: the chance that one draw gives each; 0 if not drawable."""
        slots = self._state.as_integers("slots", slots)
        return self._state.kernels.probabilities(self._mass(), slots)

    def masses(self, slots: Any) -> Tensor:
        """float64, shaped like `slots`: each one's mass; 0 for -1, and if it is not drawable."""
        slots, spare = self._state.as_integers("slots", slots), self._state.capacity
        mass = self._mass()
        return mass.unscaled(take(mass.sums[0], slots.clamp(-1, spare).remainder(spare + 1)))

    @property
    def total(self) -> Tensor:
        """float64 `[]`: the sum of the masses."""
        mass = self._mass()
        return mass.unscaled(mass.sums[-1].sum())

    @property
    def least(self) -> Tensor:
        """float64 `[]`: the least mass above 0. Infinite unless `normalize="buffer"`."""
        mass = self._mass()
        if not mass.minima:
            return mass.sums[-1].new_full((), math.inf)
        return mass.unscaled(mass.minima[-1].min())
