"""Finding rows by a key, such as a hash of their contents."""

from typing import Any

from torch import Tensor

from rlblocks.checks import one_of
from rlblocks.kernels.structures import HashChains
from rlblocks.state.rows import Rows
from rlblocks.state.state import State


class KeyIndex(HashChains):
    def __init__(self, state: State, name: str) -> None:
        super().__init__(state.ledger, state.column(name).values, state.kernels.KEEPS_LISTS)
        self.reads = frozenset([name])

    def update(self, state: State, slots: Tensor, moved: bool) -> None:
        state.kernels.rehash(state.ledger, self, slots, None)


class Keyed:
    """The held rows by their value in a priority column. Integers are exact up to 2**53."""

    __slots__ = ("_name", "_state")

    def __init__(self, state: State, name: str) -> None:
        self._state, self._name = state, name
        state.indexes.get(state, KeyIndex, (name,))

    def find(self, keys: Any) -> Tensor:
        """int64, shaped like `keys`: the slot of the newest row with each key, or -1.

        The native back end has a hash table. The others sort the column, which is a pass.
        """
        state = self._state
        index = state.indexes.get(state, KeyIndex, (self._name,))
        return state.kernels.look_up(state.ledger, index, state.as_reals("keys", keys))

    def merge(self, rows: Rows, name: str, own: Any = None, combine: str = "sum") -> Tensor:
        """float64 `[rows.count]`: the `"sum"` or `"max"` over all rows with each newcomer's key.

        Newcomers count with `own` `[rows.count]`, 1 by default, and the newest held row with its
        priority in the column `name`. Raises `ValueError` until the newcomers have their keys.
        """
        state, keys = self._state, rows._priorities.get(self._name)
        if keys is None:
            keys = rows[self._name]  # which says why not
        if own is not None:
            own = state.as_reals(name, own)
            if own.numel() != rows.count:
                raise ValueError(f"own must have one priority a row, got shape {list(own.shape)}")
        add = combine == "sum" or one_of("combine", combine, "sum", "max") == "sum"
        index, column = state.indexes.get(state, KeyIndex, (self._name,)), state.column(name).values
        return state.kernels.merge_alike(state.ledger, index, column, keys, own, rows.mask, add)
