"""Finding rows by a key, such as a hash of their contents."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.checks import one_of
from rlblocks.storage.inputs import as_reals
from rlblocks.table.rows import Rows
from rlblocks.table.store import Store


class KeyIndex:
    def __init__(self, store: Store, name: str) -> None:
        self.reads, self.values = frozenset([name]), store.column(name).values
        self.name = name
        self.chains = store.kernels.new_chains(store.ledger)

    def update(self, store: Store, slots: Tensor, moved: bool) -> None:
        store.kernels.rehash(store.ledger, self.chains, slots, self.values, None)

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
        keys = as_reals("keys", keys, store.device)
        keys = keys if keys.dtype is torch.float64 else keys.double()
        return store.kernels.look_up(store.ledger, index.chains, index.values, keys)

    def merge(self, rows: Rows, name: str, own: Any = None, combine: str = "sum") -> Tensor:
        """float64 `[rows.count]`: the `"sum"` or `"max"` over all rows with each newcomer's key.

        Newcomers count with `own` `[rows.count]`, 1 by default, and the newest held row with its
        priority in the column `name`. Raises `ValueError` until the newcomers have their keys.
        """
        store, index = self._store, self._index
        keys = rows._priorities.get(index.name)
        if keys is None:
            keys = rows[index.name]  # which says why not
        keys = keys if keys.dtype is torch.float64 else keys.double()
        if own is not None:
            own = as_reals(name, own, store.device)
            if own.numel() != rows.count:
                raise ValueError(f"own must have one priority a row, got shape {list(own.shape)}")
        add = one_of("combine", combine, "sum", "max") == "sum"
        held = index.chains, index.values, store.column(name).values
        return store.kernels.merge_alike(store.ledger, *held, keys, own, rows.mask, add)
