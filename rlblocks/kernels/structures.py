"""The tensors that kernels work on, laid out the same way for every back end.

Every array by slot has one entry past the capacity. That spare slot absorbs rejected rows and
stale ids, so that shapes never depend on values.
"""

import functools
import math
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.storage.free_memory import require_room
from rlblocks.storage.memory import filled, zeros

# Random numbers are SplitMix64 without its last shift, on signed integers as torch has them.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64

NO_ID = -(2**62)
REMOVED = -(2**63)
"""The bit that is set in a removed row's id, which stays so that the slot's next id is new."""
# A drawable row never has a mass of exactly 0, which makes draws uniform if every priority is 0.
LEAST_MASS = 1e-300
MOST_MASS = 1e290  # sums stay finite
MOST_WEIGHT = torch.finfo(torch.float32).max
PROBES = 16  # rows that the radius of a neighbourhood is estimated from
RADIUS = (0.1, 0.3)  # its bounds, as shares of the mean distance between rows
_MOST_REUSED_BYTES = 2**20

STEP, CONTEXT, FILLER = 0, 1, 2
"""What a slot holds: a step, a step that only leads up to others, or no step at all."""
UNKNOWN, WELL_FORMED, RIGHT = 0, 1, 2
"""What is known of a tensor that a block returns: nothing, its dtype and layout, or its values."""
FUTURE, FINAL, ANY = 0, 1, 2
"""Which step of its episode is picked for a row."""


Admission = tuple[Tensor, Tensor, tuple[Any, ...]]
"""A planned write: the rows' slots, their ids, and a back end's notes. Those begin with the first
slot if the others are known to follow it (else -1), and whether they are known to be the ring's."""

Marks = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]
"""For new rows: what each follows, its position, whether it ends an episode, and its role (all are
steps if `None`). Last, where to keep the length of each stream's open episode, if anywhere."""


class Compared(NamedTuple):
    """Some rows, and a sample of the table to compare them with."""

    vectors: Tensor  # float32 `[n, d]`
    hashes: Tensor
    mask: Tensor | None
    step: int  # every how many of the rows join the sample; 0 if they are held
    slots: Tensor  # the sample's
    others: Tensor  # float32 `[any, d]`, which has the sample's vectors at `places`
    places: Tensor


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
            self.nan = filled((), math.nan, torch.float64, device)
            self.none = filled((), -1, torch.int64, device)
            self.golden = filled((), GOLDEN, torch.int64, device)
            self.flags = [filled((1,), flag, torch.bool, device) for flag in (False, True)]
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


class Reused(dict[tuple[Any, ...], tuple[Any, Any]]):
    """By a purpose and a shape: an int64 tensor on the CPU that no block may see, and its address.

    It is the same at each call, as making a tensor costs more than most compiled loops.
    """

    _bytes = 0

    def __missing__(self, key: tuple[Any, ...]) -> tuple[Tensor, int]:
        with torch.inference_mode(False):
            tensor = torch.empty(key[1:], dtype=torch.int64, device="cpu")
        entry, size = (tensor, tensor.data_ptr()), tensor.nbytes + 512
        if size <= _MOST_REUSED_BYTES // 4:
            if self._bytes + size > _MOST_REUSED_BYTES:
                self.clear()
                self._bytes = 0
            self[key], self._bytes = entry, self._bytes + size
        return entry


class Ledger:
    """Which row is in which slot. Counters are 0-d tensors.

    Slots `0 .. size - 1` have been written. An arrival of -1 marks an empty slot.
    """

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
        self.vouched: dict[str, Any] = {}  # see `torch_kernels.checks`
        self.reused = Reused()
        self.lent: dict[str, Any] = {}  # see `numba_kernels.outputs`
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
        self.depth = len(sizes)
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


class SlotSet:
    """A flag for each slot, and a tree that counts them."""

    def __init__(self, capacity: int, fan_out: int, device: torch.device) -> None:
        self.flags = zeros((capacity + 1,), torch.bool, device)
        self.tree = SumTree(capacity, fan_out, device)
        self._addresses, self.address = _addresses(
            [self.flags], self.tree.address, len(self.tree.sums)
        )

    def count(self) -> Tensor:
        """int64 `[]`."""
        return self.tree.sums[-1].sum(dtype=torch.int64)

    def clear(self) -> None:
        self.flags.zero_()
        self.tree.clear()


class RankTree:
    """For each group of slots, the lowest (key, arrival) under each node. Infinity is absent."""

    fan_out = 16

    def __init__(self, count: int, group_count: int, device: torch.device) -> None:
        require_room(16 * group_count * max(count // 15, self.fan_out), device)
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


class HashChains:
    """Slots by a number: each bucket heads a doubly linked list. An entry is its slot plus 1."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        buckets = 1 << capacity.bit_length()
        self.heads = zeros((buckets,), torch.int64, device)
        self.entries = zeros((capacity + 2, 2), torch.int64, device)
        self.stale = zeros((1,), torch.int64, device)  # whether a compiled graph changed a number
        parts = [self.heads, self.entries, self.stale]
        self._addresses, self.address = _addresses(parts, buckets - 1)

    def clear(self) -> None:
        self.heads.zero_()
        self.entries.zero_()


@attrs.frozen(kw_only=True)
class Reach:
    """Which steps around a row must exist before it can be read.

    Attributes:
        before: Earlier steps, as far as the episode has any.
        burn_in: Steps before those, which are read only where they are held.
        after: Later steps, unless the episode ends first.
        shortest: How many of those are needed even then.
        short_episodes: Whether an episode's first step is exempt from `shortest`.
        stride: Only every so many steps of an episode begin a row.
        crosses: Whether the later steps may belong to the stream's next episodes.
    """

    before: int = 0
    burn_in: int = 0
    after: int = 0
    shortest: int = 0
    short_episodes: bool = False
    stride: int = 1
    crosses: bool = False

    @property
    def width(self) -> int:
        return self.burn_in + self.before + 1 + self.after


class Links:
    """Each step's neighbours in its stream. A step with no neighbour held is its own.

    With `shares_frames`, a step's observation is the `next_obs` in the slot before it. An episode
    then begins with a filler, which holds its first observation and has the position 0.

    `previous`, `positions`, `ended` and `roles` are written with a row; the rest follows from them.

    Attributes:
        positions: How many slots of its episode came before each.
        steps: Whether a slot holds a step, together with its observation.
    """

    def __init__(
        self, ledger: Ledger, reach: Reach, shares_frames: bool, drawable: SlotSet
    ) -> None:
        self.reach, self.shares_frames, self.drawable = reach, shares_frames, drawable
        self.reused = ledger.reused
        self.before = reach.before + shares_frames  # in slots
        self.whole_episodes = True  # and not segments of them
        self.width = self.before + 1 + reach.after
        shape, device = (ledger.capacity + 1,), ledger.device
        numbers = [zeros(shape, torch.int64, device) for _ in range(3)]
        self.previous, self.next, self.positions = numbers
        self.roles = zeros(shape, torch.int8, device)
        self.ended, self.steps = (zeros(shape, torch.bool, device) for _ in range(2))
        self.step_count = zeros((), torch.int64, device)  # kept on the CPU only
        parts = [*numbers, self.roles, self.ended, self.steps, self.step_count]
        rules = reach.after, reach.shortest, reach.short_episodes, reach.stride, reach.crosses
        self._addresses, self.address = _addresses(
            parts, drawable.address, ledger.capacity, shares_frames, self.before, *rules
        )
        self.clear()

    def clear(self) -> None:
        torch.arange(self.next.shape[0], device=self.previous.device, out=self.next)
        self.previous.copy_(self.next)
        self.roles.fill_(FILLER)
        self.steps.zero_()
        self.step_count.zero_()
