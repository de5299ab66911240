"""Finding rows by a key, such as a hash of their contents."""

from typing import Any

from torch import Tensor

from rlblocks.storage.inputs import as_reals
from rlblocks.table.store import Store


class KeyIndex:
    def __init__(self, store: Store, name: str) -> None:
        self.reads, self.values = frozenset([name]), store.column(name).values
        self.chains = store.kernels.new_chains(store.ledger)

    def update(self, store: Store, slots: Tensor, moved: bool) -> None:
        store.kernels.rehash(store.ledger, self.chains, slots, self.values)

    def clear(self) -> None:
        if self.chains is not None:
            self.chains.clear()


class Keyed:
    """The held rows by their value in a priority column. Integers are exact up to 2**53."""

    __slots__ = ("_index", "_store")

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._index = store, store.index(KeyIndex, name)

    def find(self, keys: Any) -> Tensor:
        """int64, shaped like `keys`: the slot of the newest row with each key, or -1.

        With numba this is a hash table. The other back ends sort the column, which is a pass.
        """
        store, index = self._store, self._index
        keys = as_reals("keys", keys, store.device).double()
        return store.kernels.look_up(store.ledger, index.chains, index.values, keys)
