"""Priority columns, and the check of what goes into them."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.memory import filled, zeros
from rlblocks.table.fields import as_numbers, as_tensor
from rlblocks.table.rows import Rows, digest
from rlblocks.table.view import BUILT_IN, TableView

if TYPE_CHECKING:
    from rlblocks.table.store import Store

_FINITE = sys.float_info.max
_MOST_REPEATED = 256


def as_priorities(name: str, values: Any, device: torch.device) -> Tensor:
    """`values` as a contiguous float32 or float64 tensor on `device`, without gradients."""
    if type(values) is not Tensor or values.requires_grad or values.device != device:
        if not isinstance(values, Tensor):
            try:
                values = as_numbers(name, values)
            except TypeError:
                got = f"{str(values)[:60]!r} ({type(values).__name__})"
                raise TypeError(f"priority {name!r} must be numbers, got {got}") from None
        values = as_tensor(values, device).detach()
    dtype = values.dtype
    if dtype is not torch.float32 and dtype is not torch.float64:
        if dtype.is_complex:
            raise TypeError(f"priority {name!r} must be real numbers, got {dtype}")
        values = values.double()
    elif dtype is torch.float64 and values.is_cpu:
        # It may be a view of the very column that it is written to.
        return values.clone(memory_format=torch.contiguous_format)
    elif not is_dynamo_compiling() and values.is_neg():  # a kernel would miss the pending sign
        values = values.resolve_neg()
    return values.contiguous()


class Column:
    """One float64 priority for each slot, and the assigner that gives a row its first."""

    def __init__(
        self, name: str, assigner: Callable[..., Any], capacity: int, device: torch.device
    ) -> None:
        self.name = name
        self.assigner = assigner
        self.values = zeros((capacity + 1,), torch.float64, device)
        self.highest = filled((), 1, torch.float64, device)
        self.refreshed = zeros((), torch.int64, device)  # where the next partial refresh starts
        self.least = -_FINITE  # 0 once a sampler draws by it
        ours = type(assigner).__call__ in BUILT_IN  # and not a subclass's or a wrapper's
        self._repeats_highest = ours and getattr(assigner, "repeats_highest", False)
        self._kept_highest: tuple[tuple[int, float], Tensor] = (0, 0), self.highest
        self._salt = digest(name)

    def first_priorities(self, store: "Store", rows: Rows) -> Tensor:
        """The checked priorities of newcomers. Off the CPU, a bad one becomes 0."""
        if self._repeats_highest and not rows.carried:  # which was checked when it was written
            return self._highest_for(store, rows.count)
        values = self.assign(store, rows)
        bad = self.screen(store, values, rows.mask)
        if bad is None:
            return values
        return values.masked_fill(bad if rows.mask is None else bad | ~rows.mask, 0)

    def _highest_for(self, store: "Store", count: int) -> Tensor:
        """Users' blocks get a copy, so on the CPU it serves until its count or value changes."""
        if not store.eager or count > _MOST_REPEATED:
            return store.kernels.repeat(self.highest, count)
        wanted = count, self.highest.item()
        if self._kept_highest[0] != wanted:
            self._kept_highest = wanted, store.kernels.repeat(self.highest, count)
        return self._kept_highest[1]

    def assign(self, store: "Store", rows: Rows) -> Tensor:
        """The priorities of `rows`: those they carry, or the assigner's. Not yet checked."""
        carried = rows.carried.get(self.name)
        if carried is not None and not rows.partly_carried:
            return carried
        rows.column, rows.salt = self.name, self._salt
        values = as_priorities(self.name, self.assigner(rows, TableView(store)), store.device)
        if values.shape != (rows.count,):
            if values.shape != (rows.count, 1):
                raise ValueError(
                    f"the assigner of {self.name!r} must return one priority a row, of shape "
                    f"[{rows.count}], got {list(values.shape)}"
                )
            values = values[:, 0]
        return values if carried is None else torch.where(carried.isnan(), values, carried)

    def screen(self, store: "Store", values: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """On the CPU, raises `ValueError` for a bad value. Elsewhere counts and returns the bad."""
        if store.eager:
            position = store.kernels.first_outside(values, self.least, _FINITE)
            if position >= 0:
                needs = "finite and not negative, as a sampler draws by it"
                raise ValueError(
                    f"priority {self.name!r} must be {'finite' if self.least else needs}; "
                    f"got {values.view(-1)[position].item()} at position {position}"
                )
            return None
        most = torch.finfo(values.dtype).max
        bad = values.clamp(max(self.least, -most), most) != values
        store.faults.count("priority", bad, mask)
        return bad
