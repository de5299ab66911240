"""Rows on their way into a table, as blocks see them."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from rlblocks.kernels.indexing import take
from rlblocks.table.fields import NUMPY_DTYPES, Field, as_tensor
from rlblocks.table.nesting import Key, keys_under, names, nest

if TYPE_CHECKING:
    from rlblocks.table.schema import Schema
    from rlblocks.table.store import Store


def digest(value: Any) -> int:
    """64 well-mixed bits of a seed or a name, the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], "little", signed=True)


class Rows(Mapping[str, Any]):
    """Maps field names to tensors `[count, ...]` on the table's device. Do not write to them.

    A priority column's name gives the rows' priorities, once they are assigned.

    Attributes:
        count: How many rows there are. (`len` counts the fields, as for any mapping.)
        mask: `None`, or off the CPU a bool `[count]` that is false for trailing rows that only
            keep the shapes fixed. What a block returns for those is ignored.
    """

    # Defaults live on the class, as most rows keep them and each assignment costs time.
    mask: Tensor | None = None
    single = False  # the leaves have no axis of rows
    schema: "Schema | None" = None  # what the table's schema is once these are in
    carried: Mapping[str, Tensor] = {}  # priorities given by the caller
    partly_carried = False  # some of those may be NaN, for "ask the assigner"
    priorities: Mapping[str, Tensor] = {}  # by column, once assigned
    marks: tuple[Any, ...] = ()  # gap, ended and role; see `Links`
    column = ""  # the one being assigned
    salt = 0
    held = False  # being scored again
    fleeting = False  # no user's block will see the slots that a kernel finds for them
    _arrivals: Tensor | None = None

    def __init__(
        self, store: "Store", leaves: dict[Key, Any], fields: dict[Key, Field], count: int
    ) -> None:
        self._store = store
        self.leaves = leaves
        self.fields = fields  # those to be stored
        self.count = count
        self._tensors: dict[Key, Any] = {}

    @classmethod
    def of(cls, store: "Store", leaves: dict[Key, Any], count: int) -> "Rows":
        return cls(store, leaves, {key: Field.of(value) for key, value in leaves.items()}, count)

    @classmethod
    def at(cls, store: "Store", leaves: dict[Key, Any], slots: Tensor) -> "Rows":
        """Rows that the table holds already."""
        rows = cls.of(store, leaves, slots.shape[0])
        rows.held, rows._arrivals = True, store.ledger.arrivals[slots]
        return rows

    @property
    def arrivals(self) -> Tensor:
        """int64 `[count]`: how many rows were offered to the table before each."""
        if self._arrivals is None:
            self._arrivals = self._store.kernels.number_rows(self._store.ledger, self.count)
        return self._arrivals

    def random(self) -> Tensor:
        """float64 `[count]` in [0, 1): a row's own number, however the calls were split.

        Each column has its own, and a refresh draws new ones.
        """
        kernels, ledger = self._store.kernels, self._store.ledger
        if self.held:
            return kernels.random(ledger, self.count)
        return kernels.keyed_random(ledger, self.salt, self.arrivals)

    def tensor(self, key: Key) -> Any:
        """One leaf, converted on first use: most rows are written without becoming tensors."""
        if key not in self._tensors:
            value = self.leaves[key]
            if type(value) is not np.ndarray and not isinstance(value, Tensor):
                value = np.asarray(value, NUMPY_DTYPES[self.fields[key].dtype])
            if type(value) is not np.ndarray or not value.dtype.hasobject:
                value = as_tensor(value[None] if self.single else value, self._store.device)
            self._tensors[key] = value
        return self._tensors[key]

    def select(self, index: Tensor, mask: Tensor | None) -> "Rows":
        leaves = {key: take(self.tensor(key), index) for key in self.leaves}
        rows = Rows(self._store, leaves, self.fields, index.shape[0])
        rows.carried = {name: values[index] for name, values in self.carried.items()}
        rows.mask, rows.schema, rows.partly_carried = mask, self.schema, self.partly_carried
        return rows

    def __getitem__(self, name: str) -> Any:
        if name in self.leaves:
            return self.tensor(name)
        if name in self.priorities:
            return self.priorities[name].clone()
        if name in self._store.columns:
            raise ValueError(
                f"the column {name!r} is not assigned yet: an assigner sees the columns that "
                "are listed before its own"
            )
        return nest({key: self.tensor(key) for key in keys_under(name, self.leaves)})[name]

    def __contains__(self, name: object) -> bool:
        return name in self.priorities or name in names(self.leaves)

    def __iter__(self) -> Iterator[str]:
        return iter(names(self.leaves))

    def __len__(self) -> int:
        return len(names(self.leaves))
