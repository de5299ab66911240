"""What a block may know of its table."""

from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from rlblocks.table.nesting import MissingFieldError, keys_under, names, nest

if TYPE_CHECKING:
    from rlblocks.table.store import Store

F = TypeVar("F")
BUILT_IN: set[Any] = set()


class TableView:
    """The table by slot. Slots `0 .. size - 1` hold rows; the rest hold nothing meaningful.

    Tensors are views of the table's own memory on its device: read them, never write to them.
    Only `len(table)` waits for the device.
    """

    __slots__ = ("_store",)

    def __init__(self, store: "Store") -> None:
        self._store = store

    def __getitem__(self, name: str) -> Any:
        """A priority column (float64 `[capacity]`) or a field (`[capacity, ...]`).

        Raises a `KeyError`, which is also a `ValueError`, if there is none of that name.
        """
        store = self._store
        if name in store.columns:
            return store.columns[name].values[:-1]
        if name not in self:
            raise MissingFieldError(name, [*self.fields, *self.columns])
        return nest({k: store.storage[k][:-1] for k in keys_under(name, store.storage.keys)})[name]

    def __contains__(self, name: str) -> bool:
        return name in self._store.columns or name in self.fields

    __iter__ = None

    def __len__(self) -> int:
        return int(self._store.ledger.size)

    @property
    def capacity(self) -> int:
        return self._store.capacity

    @property
    def device(self) -> torch.device:
        return self._store.device

    @property
    def fields(self) -> list[str]:
        """The names of the stored fields; none before the first row."""
        return names(self._store.storage.keys)

    @property
    def columns(self) -> list[str]:
        return list(self._store.columns)

    @property
    def size(self) -> Tensor:
        """int64 `[]`: how many slots hold a row."""
        return self._store.ledger.size.clone()

    @property
    def arrived(self) -> Tensor:
        """int64 `[]`: how many rows were offered so far, rejected ones included."""
        return self._store.ledger.arrived.clone()

    @property
    def arrivals(self) -> Tensor:
        """int64 `[capacity]`: how many rows were offered before each; -1 for an empty slot."""
        return self._store.ledger.arrivals[:-1]

    @property
    def held(self) -> Tensor:
        """bool `[capacity]`: which slots hold a row. Computed on each use."""
        return self.arrivals >= 0

    def highest(self, name: str) -> Tensor:
        """float64 `[]`: the highest priority that a column has seen, or 1 if that is higher."""
        return self._store.column(name).highest.clone()

    def random(self, count: int) -> Tensor:
        """float64 `[count]` in [0, 1), from the table's own stream."""
        return self._store.kernels.random(self._store.ledger, int(count))

    def random_slots(self, count: int) -> Tensor:
        """int64 `[count]`: slots whose rows can be drawn, uniformly and with replacement."""
        store = self._store
        if store.episodes is None:
            return store.kernels.random_slots(store.ledger, int(count))
        return store.episodes.drawable.draw(store, int(count))


def store_of(table: TableView) -> "Store":
    """For built-in blocks, which reach kernels and indexes. Those are no public promise."""
    return table._store


def built_in(call: F) -> F:
    """Marks a block's `__call__` as returning what kernels need, so that nothing checks it."""
    BUILT_IN.add(call)
    return call
