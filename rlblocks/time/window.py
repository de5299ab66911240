"""The steps around some rows, which is all that a reader sees."""

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import attrs
import torch
from torch import Tensor

from rlblocks.table.nesting import Key, root
from rlblocks.time.fields import TimeFields


@attrs.define
class Window:
    """`places` `[n, before + 1 + after]` say where each step lies, for `take` to fetch.

    Past an episode's edge a place repeats the edge, and `real` is false.
    """

    kernels: ModuleType
    names: TimeFields
    keys: Sequence[Key]
    take: Callable[[Tensor, tuple[Key, ...]], dict[Key, Any]]
    places: Tensor
    real: Tensor
    before: int
    last_covered: Tensor | None = None
    """`[n]`: how many steps after its own a row ends, once a reader has made it cover several."""
    _centre: Tensor | None = None

    @property
    def centre(self) -> Tensor:
        if self._centre is None:
            self._centre = self.places.select(1, self.before).contiguous()
        return self._centre

    def read(self, places: Tensor, *names: str) -> dict[Key, Any]:
        return self.take(places.contiguous(), tuple(k for k in self.keys if root(k) in names))

    def ahead(self, count: int) -> tuple[Tensor, Tensor]:
        """The places `[n, count]` from each row on, and which are real."""
        if count == self.places.shape[1]:
            return self.places, self.real
        span = slice(self.before, self.before + count)
        return self.places[:, span], self.real[:, span]

    def behind(self, count: int, shift: Tensor | None = None) -> Tensor:
        """The places `[n, count]` that lead up to each row, or to `shift` steps after it."""
        start = self.before + 1 - count
        if shift is None:
            return self.places[:, start : start + count]
        steps = torch.arange(start, start + count, device=shift.device)
        return self.places.gather(1, steps + shift[:, None])


def reach(readers: Iterable[Any]) -> tuple[int, int]:
    """How many steps before and after a row `readers` look."""
    spans = [(reader.before, reader.after) for reader in readers] or [(0, 0)]
    return max(span[0] for span in spans), max(span[1] for span in spans)


def apply_readers(readers: Sequence[Any], window: Window) -> dict[Key, Any]:
    """The rows at the window's centre, as `readers` make them."""
    replaced = {getattr(window.names, role) for reader in readers for role in reader.replaces}
    values = window.take(window.centre, tuple(k for k in window.keys if root(k) not in replaced))
    # A stack must know which step its row ends at, so readers of frames go last.
    for reader in sorted(readers, key=lambda reader: "obs" in reader.needs):
        values |= reader(window)
    return {key: values[key] for key in window.keys} | values
