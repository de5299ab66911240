"""The tensors that kernels work on, laid out the same way for every back end.

Every array by slot has one entry past the capacity. That spare slot absorbs rejected rows and
stale ids, so that shapes never depend on values.
"""

import functools
import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.memory import filled, zeros

# Random numbers are SplitMix64 without its last shift, on signed integers as torch has them.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64

NO_ID = -(2**62)
# A drawable row never has a mass of exactly 0, which makes draws uniform if every priority is 0.
LEAST_MASS = 1e-300
MOST_MASS = 1e290  # sums stay finite

STEP, CONTEXT, FILLER = 0, 1, 2
"""What a slot holds: a step, a step that only leads up to others, or no step at all."""
FULL_ONLY, SHORT_EPISODES, EVERY_TAIL = 0, 1, 2
"""Which windows that an episode's end cuts short are drawn: none, whole episodes, or all."""


def wrap(value: int) -> int:
    """`value` as int64 arithmetic would leave it."""
    return (value + 2**63) % 2**64 - 2**63


class Constants:
    """Shared by a device's tables. On the CPU an operation is a third faster with one of these
    than with a Python number, which torch would first make a tensor."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            ramp = torch.arange(16384, device=device)
            self.ramps = ramp, ramp.int()
            self.sliced_ramps: dict[tuple[int, bool], Tensor] = {}
            self.half, self.whole = (filled((), x, torch.float64, device) for x in (0.5, 1))
            self.one = filled((), 1, torch.float32, device)
            self.shifts = [filled((), bits, torch.int64, device) for bits in (30, 27, 11)]
            self.factors = [filled((), factor, torch.int64, device) for factor in (MIX_1, MIX_2)]


_constants = functools.cache(Constants)


def _addresses(tensors: list[Tensor], *numbers: int) -> tuple[Tensor, int]:
    """A list of where CPU tensors lie, and its own address: one argument for a compiled loop."""
    addresses = [tensor.data_ptr() for tensor in tensors if tensor.device.type == "cpu"]
    table = torch.tensor([*addresses, *numbers], dtype=torch.int64, device="cpu")
    return table, table.data_ptr()


def _level_sizes(leaves: int, fan_out: int) -> list[int]:
    """Widths from the leaves up to one node's children; at least two levels."""
    sizes = [math.ceil(leaves / fan_out) * fan_out]
    while len(sizes) < 2 or sizes[-1] > fan_out:
        sizes.append(math.ceil(sizes[-1] / fan_out**2) * fan_out)
    return sizes


class Ledger:
    """Which row is in which slot. Slots `0 .. size - 1` are held; counters are 0-d tensors."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.device = device
        counters = [zeros((), torch.int64, device) for _ in range(6)]
        self.size, self.arrived, self.origin, self.id_floor, self.key, self.draws = counters
        # An id is generation * capacity + slot: the lookup and the stale check in one number.
        self.ids = filled((capacity + 1,), NO_ID, torch.int64, device)
        self.arrivals = filled((capacity + 1,), -1, torch.int64, device)
        self.scratch = zeros((capacity + 1,), torch.int32, device)
        self.spare = filled((), capacity, torch.int64, device)
        self.shared = _constants(device)
        self.kept_slots: dict[int, Tensor] = {}  # by length, for kernels to reuse
        parts = [*counters, self.ids, self.arrivals, self.scratch]
        self._addresses, self.address = _addresses(parts, capacity)

    def ramp(self, count: int, short: bool = False) -> Tensor:
        """`0 .. count - 1`, as int32 if `short`. Shared: never write to it or hand it out."""
        sliced = {} if is_dynamo_compiling() else self.shared.sliced_ramps
        if (found := sliced.get((count, short))) is None:
            ramp = self.shared.ramps[1 if short else 0]  # torch 2.11 compiles no bool index
            if count > ramp.shape[0]:
                return torch.arange(count, dtype=ramp.dtype, device=self.device)
            if len(sliced) > 256:
                sliced.clear()
            found = sliced[count, short] = ramp[:count]
        return found


class SumTree:
    """Masses of `count` leaves, and above them sums that are recomputed from their children."""

    def __init__(self, count: int, fan_out: int, device: torch.device, minima: bool = False):
        self.count = count
        self.fan_out = fan_out
        sizes = _level_sizes(count + 1, fan_out)
        self.sums = [zeros((size,), torch.float64, device) for size in sizes]
        # The least mass above LEAST_MASS under each node, for the levels above the leaves.
        self.minima = [filled((n,), math.inf, torch.float64, device) for n in sizes[1:] if minima]
        self._addresses, self.address = _addresses(self.sums + self.minima)
        self.width = filled((), fan_out, torch.int64, device)
        self._kept_views = self._views()

    def _views(self) -> tuple[list[Tensor], Tensor, Tensor]:
        by_node = [level.view(-1, self.fan_out) for level in self.sums[:-1]]
        return by_node, self.sums[-1].expand(2, -1), self.sums[0][self.count]

    def views(self) -> tuple[list[Tensor], Tensor, Tensor]:
        """The lower levels as `[nodes, fan_out]`, the top one twice over, and the spare leaf."""
        # A compiled graph cannot write to inputs that share memory.
        return self._views() if is_dynamo_compiling() else self._kept_views

    def clear(self) -> None:
        for level in self.sums:
            level.zero_()
        for level in self.minima:
            level.fill_(math.inf)


class RankTree:
    """For each group of slots, the lowest (key, arrival) under each node. Infinity is absent."""

    fan_out = 16

    def __init__(self, count: int, group_count: int, device: torch.device) -> None:
        self.count = count
        self.group_count = group_count
        leaves, *inner = _level_sizes(count + 1, self.fan_out)
        self.widths = torch.tensor([0, *inner], device="cpu")  # how far apart groups lie
        sizes = [leaves] + [size * group_count for size in inner]
        self.keys = [filled((size,), math.inf, torch.float64, device) for size in sizes]
        self.arrivals = [zeros((size,), torch.int64, device) for size in sizes]
        self.groups = zeros((leaves,), torch.int64, device)
        parts = [*self.keys, *self.arrivals, self.groups, self.widths]
        self._addresses, self.address = _addresses(parts)

    def clear(self) -> None:
        for level in self.keys:
            level.fill_(math.inf)


class Recent:
    """Which slots hold the newest `count` arrivals: `slots` by arrival, as a ring, and `flags`."""

    def __init__(self, ledger: Ledger, count: int) -> None:
        self.count, self._spare = count, ledger.capacity
        self.slots = filled((count + 1,), ledger.capacity, torch.int64, ledger.device)
        self.flags = zeros((ledger.capacity + 1,), torch.bool, ledger.device)

    def clear(self) -> None:
        self.slots.fill_(self._spare)
        self.flags.zero_()


class Links:
    """Each step's neighbours in its episode, and whether the window around it can be read.

    `gap`, `ended` and `role` are written with the row; the rest follows from them. `gap` counts
    arrivals back to the previous step, 0 for an episode's first. A step with no neighbour held
    is its own.
    """

    def __init__(self, ledger: Ledger, before: int, after: int, tail: int) -> None:
        self.before, self.after, self.tail = before, after, tail
        shape, device = (ledger.capacity + 1,), ledger.device
        self.gap, self.previous, self.next = (zeros(shape, torch.int64, device) for _ in range(3))
        self.role = zeros(shape, torch.int8, device)
        flags = [zeros(shape, torch.bool, device) for _ in range(4)]
        self.ended, self.ready, self.broken, self.drawable = flags
        parts = [self.gap, self.previous, self.next, self.role, *flags]
        self._addresses, self.address = _addresses(parts)

    def clear(self) -> None:
        self.next.copy_(torch.arange(self.next.shape[0], device=self.next.device))
        self.previous.copy_(self.next)
        self.drawable.zero_()
