"""Drawing in proportion to a priority column."""

from torch import Tensor

from rlblocks.kernels.structures import SumTree
from rlblocks.table.store import Store


class Mass:
    """`(priority + eps) ** alpha` of each drawable slot."""

    def __init__(self, store: Store, name: str, minima: bool) -> None:
        self.reads = frozenset([name])
        self._column = store.column(name)
        self._column.least = 0.0
        if store.eager:
            self._column.screen(store, self._column.values[: int(store.ledger.size)])
        fan_out = store.kernels.fan_out(store.capacity)
        self.tree = SumTree(store.capacity, fan_out, store.device, minima)
        self._shape: tuple[float, float] | None = None

    def reshape(self, store: Store, alpha: float, eps: float) -> None:
        """Makes `alpha` and `eps` hold for every row."""
        if self._shape != (alpha, eps):

            def change() -> None:
                self._shape = alpha, eps
                store.rebuild(self)

            store.commit(change)

    def update(self, store: Store, slots: Tensor) -> None:
        if self._shape is not None:
            gate = None if store.episodes is None else store.episodes.links.drawable
            store.kernels.weigh(self.tree, slots, self._column.values, gate, *self._shape)

    def clear(self) -> None:
        self.tree.clear()
