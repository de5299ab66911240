"""The rows that an assigner or an eviction policy is asked about."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import Key, keys_under, names, nest
from rlblocks.table.store import Store


class HeldRows:
    """Stands in for `Incoming` with rows of the table, and reads only what is asked for."""

    def __init__(self, store: Store, slots: Tensor, mask: Tensor | None) -> None:
        self._store, self.slots, self.mask = store, slots, mask
        self.fields, self.count = store.steps.fields, slots.shape[0]

    def tensor(self, key: Key) -> Any:
        return self._store.steps.read(self._store.kernels, self.slots, (key,))[0][key]


class Rows(Mapping[str, Any]):
    """Maps field names to tensors `[count, ...]` on the table's device. Do not write to them.

    A priority column's name gives the rows' priorities, once they are assigned.

    Attributes:
        count: How many rows there are. (`len` counts the fields, as for any mapping.)
        mask: `None`, or off the CPU a bool `[count]` that is false for rows that only keep the
            shapes fixed. What a block returns for those is ignored.
        column: The column that is being assigned; empty for an eviction policy.
    """

    # Defaults live on the class, as most rows keep them and each assignment costs time.
    count: int = 0
    mask: Tensor | None = None
    column: str = ""
    _priorities: Mapping[str, Tensor] = {}
    _tensors: Mapping[str, Any] = {}
    _arrivals: Tensor | None = None

    def __init__(self, store: Store, source: Incoming | HeldRows) -> None:
        self._store, self._source, self.count, self.mask = store, source, source.count, source.mask

    @property
    def refreshing(self) -> bool:
        """Whether the table holds these rows already, and is having them scored again."""
        return isinstance(self._source, HeldRows)

    @property
    def arrivals(self) -> Tensor:
        """int64 `[count]`: how many rows were offered to the table before each."""
        store, source = self._store, self._source
        if self._arrivals is None:
            if isinstance(source, HeldRows):
                self._arrivals = take(store.ledger.arrivals, source.slots)
            else:
                self._arrivals = store.kernels.number_rows(store.ledger, source.count)
        return self._arrivals

    def random(self) -> Tensor:
        """float64 `[count]` in [0, 1): a row's own number, however the calls were split.

        Each column has its own, and a refresh draws new ones.
        """
        store, count = self._store, self._source.count
        if self.refreshing:
            return store.kernels.random(store.ledger, count)
        salt = store.columns[self.column].salt if self.column else 0
        numbers = store.kernels.arrival_random(store.ledger, salt, count)
        return store.kernels.vouch(store.ledger, "priorities", numbers)

    def __getitem__(self, name: str) -> Any:
        source = self._source
        if name in self._tensors:
            return self._tensors[name]
        if name in source.fields:
            value = source.tensor(name)
        elif name in self._priorities:
            return self._priorities[name].clone()
        elif name in self._store.columns:
            raise ValueError(
                f"the column {name!r} is not assigned yet: an assigner sees the columns that "
                "are listed before its own"
            )
        else:
            value = nest({key: source.tensor(key) for key in keys_under(name, source.fields)})[name]
        self._tensors = {**self._tensors, name: value}
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._priorities or name in names(self._source.fields)

    def __iter__(self) -> Iterator[str]:
        return iter(names(self._source.fields))

    def __len__(self) -> int:
        return len(names(self._source.fields))
