"""Which environment each row came from, and the state that is kept for each."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.free_memory import require_room
from rlblocks.kernels.indexing import put
from rlblocks.memory import moved
from rlblocks.table.fields import Field
from rlblocks.table.slots import as_integers
from rlblocks.table.storage import blank
from rlblocks.table.store import Store

_CPU = torch.device("cpu")


class Streams:
    """Arrays `[count + 1, ...]` that grow as streams appear. The last entry is a spare."""

    def __init__(self, device: torch.device, limit: int) -> None:
        self.device = device
        self.limit = limit
        self.count = 1
        self.arrays: dict[Any, Any] = {}
        self._kinds: dict[Any, tuple[Field, int | None]] = {}

    def keep(self, name: Any, field: Field, initial: int | None = None) -> None:
        self._kinds[name] = field, initial
        self.arrays[name] = self._new(name, self.count)

    def drop(self, name: Any) -> None:
        self.arrays.pop(name, None)  # an interrupted first row may not have got this far
        self._kinds.pop(name, None)

    def select(self, streams: Tensor | int, order: Tensor, real: Tensor | None) -> Tensor | int:
        """The streams of the rows `order`; the spare for those that are not `real`."""
        if not isinstance(streams, int):
            streams = streams[order]
        return streams if real is None else torch.where(real, streams, self.count)

    def _new(self, name: Any, count: int) -> Any:
        field, initial = self._kinds[name]
        array = blank(count + 1, field, self.device)
        return array if initial is None else array.fill_(initial)

    def grow(self, count: int) -> None:
        if count > self.count:
            count = max(count, min(2 * self.count, self.limit))
            needed = (count + 1) * sum(field.nbytes for field, _ in self._kinds.values())
            require_room(needed, self.device)
            arrays = {name: self._new(name, count) for name in self.arrays}
            for name, array in arrays.items():
                array[: self.count] = self.arrays[name][: self.count]
            self.arrays, self.count = arrays, count

    def numbers(self, store: Store, streams: Any, count: int | None) -> Tensor | int:
        """`streams` as an int, or as int64 `[count]` on the device; and makes room for them.

        Raises for a bad stream, unless it is on a device: that one becomes the spare.
        """
        if type(streams) is int and 0 <= streams < self.count:
            return streams
        on_device = isinstance(streams, Tensor) and not (streams.is_cpu or store.eager)
        numbers = as_integers("streams", streams, store.device if on_device else _CPU)
        if numbers.ndim and numbers.shape != (len(numbers) if count is None else count,):
            wanted = "a list of them" if count is None else f"one for each of {count} rows"
            raise ValueError(
                f"streams must be one int, or {wanted}; got shape {list(numbers.shape)}"
            )
        if on_device:
            self.grow(self.limit)
            numbers = numbers.expand(count or 1) if numbers.ndim == 0 else numbers
            return numbers.masked_fill((numbers < 0) | (numbers >= self.limit), self.count)
        values = numbers.numpy()
        if values.size:
            least, most = values.item(values.argmin()), values.item(values.argmax())
            if least < 0 or most >= self.limit:
                raise ValueError(
                    f"streams must be from 0 to {self.limit - 1} (max_streams is {self.limit}), "
                    f"got {least if least < 0 else most}"
                )
            self.grow(most + 1)
        return moved(numbers, store.device) if numbers.ndim else int(values)

    def in_use(self) -> int:
        """How many streams there are up to the last that has any state. Waits for the device."""
        counters = [
            (self.arrays[n], start) for n, (_, start) in self._kinds.items() if start is not None
        ]
        busy = torch.stack([array[:-1] != start for array, start in counters]).any(0)
        return max(busy.cpu().nonzero().flatten().tolist(), default=-1) + 1

    def clear(self) -> None:
        for name, array in self.arrays.items():
            array[:] = self._kinds[name][1] or (None if isinstance(array, np.ndarray) else 0)

    def reset(self, name: Any, streams: Tensor) -> None:
        initial = self._kinds[name][1] or 0
        put(self.arrays[name], streams, torch.full_like(streams, initial))
