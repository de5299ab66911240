"""A block under observation."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.testing.comparison import first_difference, leaves, snapshot
from rlblocks.time.window import Window
from rlblocks.view import TableView


class Watched:
    """Stands in for a block, and raises if it writes to its inputs or answers from the host.

    A buffer would notice neither: it trusts its blocks, and moves what they return.
    """

    def __init__(self, block: Any, role: str) -> None:
        self._block, self._role = block, role

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __call__(self, given: Any, table: TableView) -> Any:
        before = _inputs(given, table)
        result = self._block(given, table)
        if changed := first_difference(before, _inputs(given, table)):
            raise AssertionError(f"{self._role} changed {changed}")
        _require_on(table.device, result, self._role)
        return result


class WatchedReader:
    """Stands in for a reader, and raises if it answers from the host. Its inputs are copies."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def __repr__(self) -> str:
        return repr(self._reader)

    def __call__(self, window: Window) -> Any:
        result = self._reader(window)
        _require_on(window.real.device, result, "the reader")
        return result


def _require_on(device: torch.device, result: Any, role: str) -> None:
    for part in leaves(result).values() if device.type != "cpu" else ():
        if part is not None and getattr(part, "device", None) != device:
            what = f"a tensor on {part.device}" if isinstance(part, Tensor) else "no tensor"
            raise AssertionError(f"{role} returned {what} to a table on {device}")


def _inputs(rows: Any, table: TableView) -> dict[str, Any]:
    slots = torch.arange(table.capacity, device=table.device)
    inputs = {f"table[{name!r}]": table.rows(slots, name)[name] for name in table.fields}
    inputs |= {f"table[{name!r}]": table[name] for name in table.columns}
    inputs["table.arrivals"] = table.arrivals
    if not isinstance(rows, int):  # a sampler gets a batch size
        names = [*rows, *(name for name in table.columns if name in rows)]
        inputs |= {f"rows[{name!r}]": rows[name] for name in names}
        inputs["rows.arrivals"] = rows.arrivals
    return snapshot(inputs)
