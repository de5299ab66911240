"""Which environment each row came from, and the state that is kept for each."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.storage.devices import moved, release_later
from rlblocks.storage.inputs import as_integers
from rlblocks.storage.memory import filled

_CPU = torch.device("cpu")
_INT = np.dtype(np.int64)
_FEW = 32
INITIAL = {"newest": -1, "length": 0, "steps": 0}
"""The id of a stream's newest row; the slots of its open episode; and its steps in all episodes."""


class Streams:
    """int64 arrays `[count + 1]` that grow as streams appear. The last entry is a spare."""

    def __init__(self, device: torch.device, limit: int) -> None:
        self.device, self.limit, self.count = device, limit, 1
        self.arrays = self._new(self.count)

    def _new(self, count: int) -> dict[str, Tensor]:
        return {n: filled((count + 1,), x, torch.int64, self.device) for n, x in INITIAL.items()}

    def grow(self, count: int) -> None:
        if count > self.count:
            count = max(count, min(2 * self.count, self.limit))
            arrays = self._new(count)
            for name, array in arrays.items():
                array[: self.count] = self.arrays[name][: self.count]
            release_later(*self.arrays.values())
            self.arrays, self.count = arrays, count

    def shrink(self, count: int) -> None:
        """Forgets the streams from `count` on, which must have had no step."""
        self.arrays, self.count = {n: a[: count + 1] for n, a in self.arrays.items()}, count

    def numbers(self, streams: Any, count: int | None) -> Tensor | int:
        """`streams` as an int, or as a new int64 `[count]` on the device; and makes room for them.

        Raises for a bad stream, unless it is on a device: that one becomes the spare.
        """
        if type(streams) is int and 0 <= streams < self.count:
            return streams
        if type(streams) is np.ndarray and streams.dtype is _INT and streams.shape == (count,):
            values = streams.copy()
        else:
            on_device = isinstance(streams, Tensor) and not streams.is_cpu and self.device != _CPU
            numbers = as_integers("streams", streams, self.device if on_device else _CPU)
            if numbers.ndim and numbers.shape != (len(numbers) if count is None else count,):
                wanted = "a list of them" if count is None else f"one for each of {count} rows"
                raise ValueError(
                    f"streams must be one int, or {wanted}; got shape {list(numbers.shape)}"
                )
            if on_device:
                self.grow(self.limit)
                numbers = numbers.expand(count or 1) if numbers.ndim == 0 else numbers
                return numbers.masked_fill((numbers < 0) | (numbers >= self.limit), self.count)
            values = numbers.numpy().copy()
        if values.size:
            least, most = _bounds(values)
            if least < 0 or most >= self.limit:
                raise ValueError(
                    f"streams must be from 0 to {self.limit - 1} (max_streams is {self.limit}), "
                    f"got {least if least < 0 else most}"
                )
            self.grow(most + 1)
        if not values.ndim:
            return int(values)
        numbers = torch.from_numpy(values)
        return numbers if self.device == _CPU else moved(numbers, self.device)

    def named(self, streams: Any) -> Tensor:
        """Each of `streams` (all by default) once and in order; the spare for any of the others."""
        streams = sorted(streams) if isinstance(streams, set | frozenset) else streams
        chosen = None if streams is None else self.numbers(streams, None)
        numbers = torch.arange(self.count, device=self.device)
        if chosen is None or isinstance(chosen, int):
            return numbers if chosen is None else numbers[chosen : chosen + 1]
        named = torch.zeros(self.count + 1, dtype=torch.bool, device=self.device)
        return numbers.masked_fill(~named.index_fill_(0, chosen, True)[:-1], self.count)

    def in_use(self) -> int:
        """How many streams there are up to the last that has any state. Waits for the device."""
        busy = torch.stack([self.arrays[name][:-1] != x for name, x in INITIAL.items()]).any(0)
        return max(busy.cpu().nonzero().flatten().tolist(), default=-1) + 1

    def reset(self, name: str, streams: Tensor) -> None:
        self.arrays[name].index_fill_(0, streams, INITIAL[name])

    def clear(self) -> None:
        for name, array in self.arrays.items():
            array.fill_(INITIAL[name])


def _bounds(values: np.ndarray) -> tuple[int, int]:
    if values.ndim and values.size <= _FEW:  # Python is faster on so few
        numbers = values.tolist()
        return min(numbers), max(numbers)
    return values.item(values.argmin()), values.item(values.argmax())
