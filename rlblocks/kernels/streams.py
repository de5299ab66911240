"""What is kept for each stream between calls: where it stands, and the steps that wait."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from rlblocks.kernels.structures import Reach, row_of_numbers
from rlblocks.storage.arrays import Storage
from rlblocks.storage.devices import release_later
from rlblocks.storage.fields import Field
from rlblocks.storage.indexing import put, take
from rlblocks.storage.memory import Twinned, filled, zeros
from rlblocks.storage.nesting import Key

INITIAL = {"newest": -1, "length": 0, "steps": 0}
POSITION, ENDED = ("", "position"), ("", "ended")  # keys that no field has


class Streams(Twinned):
    """Arrays `[count + 1]`, whose last entry is a spare.

    Args:
        reach: Of a row, if steps are joined. Otherwise only `newest` is kept.
        flags: The fields that end an episode.
        frames: For each key of `next_obs`, the key of `obs` that must repeat it.
        fields: Of the steps.

    Attributes:
        newest: The id of the row that ends with the stream's last step, or -1.
        length, steps: How many steps its open episode has, and all its episodes.
        last_frames: Its last step's `next_obs`.
    """

    newest, length, steps = map(row_of_numbers, range(3))

    def __init__(
        self,
        device: torch.device,
        count: int = 1,
        reach: Reach | None = None,
        flags: Collection[str] = (),
        frames: Mapping[Key, Key] = {},
        fields: Mapping[Key, Field] = {},
    ) -> None:
        self.device, self.count, self.reach = device, count, reach
        self.flags, self.frames, self.fields = tuple(flags), frames, fields
        self.numbers = zeros((len(INITIAL), count + 1), torch.int64, device)
        self.newest.fill_(INITIAL["newest"])
        self.last_frames = Storage({key: fields[key] for key in frames}, count + 1, device, False)
        self.no_steps = Storage(dict(fields), 0, device, False)  # what kernels read steps by

    @property
    def arrays(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in INITIAL}

    def grown(self, count: int) -> "Streams":
        """A copy with room for `count` streams."""
        wider = Streams(self.device, count, self.reach, self.flags, self.frames, self.fields)
        pairs = [(wider.arrays[name], array) for name, array in self.arrays.items()]
        pairs += [(wider.last_frames[key], self.last_frames[key]) for key in self.frames]
        for new, old in pairs:
            new[: self.count] = old[: self.count]
            release_later(old)
        return wider

    def in_use(self) -> int:
        """How many streams there are up to the last that has any state. Waits for the device."""
        busy = torch.stack([self.arrays[name][:-1] != x for name, x in INITIAL.items()]).any(0)
        return max(busy.cpu().nonzero().flatten().tolist(), default=-1) + 1


class Stage(Twinned):
    """Steps that wait for their windows to close, where steps are joined on write.

    Step k of stream s lies at `s * depth + k % depth`. From `base`, there is `room` for one call.

    Attributes:
        reach: The steps that a row is made of.
        last_flags: Whether a row has the flags of its window's last step, which a cut then sets.
        positions, ended: By place, each step's number in its episode, and whether it is the last.
        carried: By column and place, the priority that a step came with, or NaN. It is empty until
            a step brings one.
    """

    def __init__(
        self,
        fields: dict[Key, Field],
        reach: Reach,
        device: torch.device,
        packed: bool,
        last_flags: bool,
    ) -> None:
        self.fields, self.reach, self.device, self.packed = fields, reach, device, packed
        self.depth = max(reach.width - 1 + reach.last_start, 1)
        self.row_bytes = 9 + sum(field.nbytes for field in fields.values())
        self.window_bytes, self.last_flags = reach.width * self.row_bytes, last_flags
        self._allocate(1, 1, ())

    def _allocate(self, stream_count: int, room: int, columns: Collection[str]) -> None:
        self.stream_count, self.room = stream_count, room
        self.base, device = (stream_count + 1) * self.depth, self.device
        shape = (self.base + room,)
        self.storage = Storage(self.fields, shape[0], device, self.packed)
        self.positions = zeros(shape, torch.int64, device)
        self.ended = zeros(shape, torch.bool, device)
        self.carried = {name: filled(shape, torch.nan, torch.float64, device) for name in columns}
        self.arrays: dict[Key, Any] = {key: self.storage[key] for key in self.fields}
        self.arrays |= {POSITION: self.positions, ENDED: self.ended}
        self.arrays |= self.carried.items()
        self.twin = None

    def resized(self, streams: Streams, room: int, columns: Collection[str]) -> Self:
        """A copy for these streams, a call of `room` steps, and steps that carry `columns`."""
        stage = copy.copy(self)
        stage._allocate(streams.count, room, columns)
        kept = torch.arange(self.stream_count * self.depth, device=self.device)
        if kept.is_cpu:  # memory that is never written takes no room
            kept = self.places(streams.length[:-1], streams.steps[:-1])
        for key, array in self.arrays.items():
            put(stage.arrays[key], kept, take(array, kept))
        release_later(*self.arrays.values())
        return stage

    def places(self, lengths: Tensor, steps: Tensor) -> Tensor:
        """Of the steps that wait, stream after stream and oldest first. For the CPU."""
        waiting = steps if self.reach.crosses else steps.minimum(lengths)
        return ring_places(waiting.clamp(max=self.depth), steps, self.depth)[0]


def ring_places(waiting: Tensor, steps: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """The places and numbers of the last `waiting` of each stream's `steps`. For the CPU."""
    streams = torch.repeat_interleave(waiting)
    later = take(waiting.cumsum(0), streams) - torch.arange(len(streams), device="cpu")
    numbers = take(steps, streams) - later
    return streams * depth + numbers % depth, numbers
