"""One fixed course of calls on a buffer, and a record of what came back."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rlblocks.checks import whole_number
from rlblocks.storage.devices import usable_device
from rlblocks.testing.comparison import copy_leaf, first_difference, leaves, snapshot


def example_rows(count: int = 128) -> dict[str, Tensor]:
    """`count` consecutive steps, in episodes of 1 to 11 steps that terminate or are truncated.

    The fields are `obs` and `next_obs` (float32 `[count, 4]`), `action` (0 or 1), `reward` (often
    0, and of either sign), `terminated`, `truncated` and `task` (0, then 1, then 2).
    """
    generator, steps = torch.Generator().manual_seed(0), torch.arange(whole_number("count", count))
    obs, final = torch.randn(2, count, 4, generator=generator)
    terminated, truncated = steps % 11 == 10, (steps % 17 == 16) & (steps % 11 != 10)
    reward = torch.randn(count, generator=generator)
    return {
        "obs": obs,
        "action": torch.randint(2, (count,), generator=generator),
        "reward": reward.masked_fill(reward.abs() < 0.5, 0),
        "next_obs": torch.where((terminated | truncated)[:, None], final, obs.roll(-1, 0)),
        "terminated": terminated,
        "truncated": truncated,
        "task": steps * 3 // count,
    }


class Trial:
    """How to build the buffers under test, and the rows to give them."""

    def __init__(
        self,
        make: Callable[..., Any],
        rows: Mapping[str, Any] | None,
        capacity: int,
        device: torch.device | str,
        make_watched: Callable[..., Any] | None = None,
    ) -> None:
        self.make, self.make_watched = make, make_watched or make
        self.capacity, self.device = whole_number("capacity", capacity), usable_device(device)
        rows = example_rows(4 * self.capacity) if rows is None else rows
        if not isinstance(rows, Mapping):
            raise TypeError(f"rows must map names to values [n, ...], got {type(rows).__name__}")
        self.rows = _mapped(copy_leaf, rows)
        counts = {len(leaf) if leaf.ndim else 0 for leaf in leaves(self.rows).values()}
        if len(counts) != 1 or min(counts) < 2 * self.capacity:
            raise ValueError(
                f"every field of rows must have the same length, at least {2 * self.capacity} "
                f"(twice the capacity); got {sorted(counts)}"
            )
        self.count = counts.pop()

    def start(
        self, seed: int = 0, device: torch.device | None = None, watched: bool = False
    ) -> "Run":
        make, device = self.make_watched if watched else self.make, device or self.device
        return Run(self, make(self.capacity, seed=seed, device=device), device)

    def spans(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """Calls of one row, of a few, and of more than the buffer holds."""
        stop, sizes = self.count if stop is None else stop, (1, 2, 7, self.capacity + 3, 1, 12)
        while start < stop:
            for size in sizes:
                if start < stop:
                    yield start, min(start + size, stop)
                    start += size


class Run:
    """Drives one buffer. `seen` holds a copy of everything that it returned, by call and name."""

    def __init__(self, trial: Trial, buffer: Any, device: torch.device) -> None:
        self.trial, self.buffer, self.device = trial, buffer, device
        self.columns = list(getattr(buffer, "columns", ()))
        self.seen: dict[str, Any] = {}
        self.scribbles = False  # whether to overwrite rows and batches once they are used
        self.changed: str | None = None  # a field of the caller's that `extend` wrote to

    def play(self, start: int = 0, stop: int | None = None) -> dict[str, Any]:
        """Writes these rows in uneven calls, and after each draws and updates. Returns `seen`."""
        for number, (first, end) in enumerate(self.trial.spans(start, stop)):
            self.write(first, end)
            self.draw((5, 1, 2 * self.trial.capacity)[number % 3], end)
            if hasattr(self.buffer, "refresh") and number % 3 == 2:
                for name in self.columns:
                    self.buffer.refresh(name, limit=5)
            if hasattr(self.buffer, "contents") and self.device.type != "meta":
                self.note(f"the contents after {end} rows", self.buffer.contents().fields)
        return self.seen

    def write(self, start: int, stop: int) -> None:
        def part(leaf: Any) -> Any:
            leaf = copy_leaf(leaf[start:stop])
            return leaf.to(self.device) if isinstance(leaf, Tensor) else leaf

        rows = _mapped(part, self.trial.rows)
        before = snapshot(rows)
        self.buffer.extend(rows)
        self.changed = self.changed or first_difference(before, snapshot(rows))
        self._scribble(rows)

    def draw(self, size: int, written: int) -> None:
        asks = hasattr(self.buffer, "can_sample") and self.device.type != "meta"
        if asks and written < self.trial.count and not self.buffer.can_sample(1):
            return
        batch = self.buffer.sample(size)
        parts = {**_fields(batch, self.trial.rows), "ids": batch.ids}
        if getattr(batch, "weights", None) is not None:
            parts["weights"] = batch.weights
        for name, value in snapshot(parts).items():
            _check_part(name, value, size, self.device)
        self.note(f"the batch drawn after {written} rows", parts)
        self.update(batch.ids, written)
        self._scribble(parts)

    def update(self, ids: Any, salt: int) -> None:
        """Gives every column uneven positive values, some of them tied."""
        for name in self.columns:
            values = (torch.arange(len(ids), device=self.device) * 7 + salt) % 11 / 4 + 0.125
            self.buffer.update_items(ids, {name: values})

    def note(self, where: str, values: Mapping[str, Any]) -> None:
        self.seen |= {f"{name!r} in {where}": value for name, value in snapshot(values).items()}

    def _scribble(self, tree: Any) -> None:
        for leaf in leaves(tree).values() if self.scribbles else ():
            leaf[...] = 1


def _mapped(function: Callable[[Any], Any], rows: Mapping[str, Any]) -> dict[str, Any]:
    return tree_map(function, dict(rows), is_leaf=lambda value: isinstance(value, list))


def _fields(batch: Any, rows: Mapping[str, Any]) -> Mapping[str, Any]:
    """Those of a `Batch`, or of a user's object that has fields as attributes."""
    if hasattr(batch, "fields"):
        return batch.fields
    return {name: getattr(batch, name) for name in rows if hasattr(batch, name)}


def _check_part(name: str, value: Any, size: int, device: torch.device) -> None:
    if value.shape[:1] != (size,) or (name == "weights" and value.ndim != 1):
        raise AssertionError(f"sample({size}) gave {name!r} of shape {list(value.shape)}")
    if name == "ids" and value.dtype != torch.int64:
        raise AssertionError(f"sample({size}) gave ids of {value.dtype}, not int64")
    if device.type != "cpu" and isinstance(value, Tensor) and value.device != device:
        raise AssertionError(f"sample({size}) on {device} gave {name!r} on {value.device}")
    if name == "weights" and not value.is_meta and not (value.isfinite() & (value >= 0)).all():
        raise AssertionError(f"sample({size}) gave weights that are negative or not finite")
