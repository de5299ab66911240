"""Finding the lowest rows of a priority column."""

from torch import Tensor

from rlblocks.indexes.tasks import Tasks
from rlblocks.kernels.structures import RankTree, Recent
from rlblocks.table.store import Store


class Ranking:
    """Rows by priority, then age; apart for each task, and without the `newest` rows."""

    def __init__(self, store: Store, name: str, newest: int, tasks: Tasks | None) -> None:
        self.reads = frozenset([name])
        self._values = store.column(name).values
        self._groups = None if tasks is None else tasks.groups
        self.recent = Recent(store.ledger, newest) if newest else None
        self.tree = RankTree(store.capacity, 1 if tasks is None else tasks.limit, store.device)

    def update(self, store: Store, slots: Tensor) -> None:
        exempt = None
        if self.recent is not None:
            slots = store.kernels.advance(store.ledger, self.recent, slots, None)
            exempt = self.recent.flags
        store.kernels.rank(store.ledger, self.tree, slots, self._values, exempt, self._groups)

    def clear(self) -> None:
        self.tree.clear()
        if self.recent is not None:
            self.recent.clear()
