"""The tensors that kernels work on, laid out the same way for every back end.

Every array by slot has one entry past the capacity. That spare slot absorbs rejected rows and
stale ids, so that shapes never depend on values.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.checks import stays_put
from rlblocks.storage.free_memory import require_room
from rlblocks.storage.memory import Twinned, filled, zeros

# Random numbers are SplitMix64 without its last shift, on signed integers as torch has them.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64

NO_ID = -(2**62)
REMOVED = -(2**63)
"""The bit that is set in a removed row's id, which stays so that the slot's next id is new."""
# A drawable row never has a mass of exactly 0, which makes draws uniform if every priority is 0.
LEAST_MASS = 1e-300
FAINT_MASS = 1e-280  # the least for a priority above 0, and more than any sum of the others
MOST_MASS = 1e290  # sums stay finite
MOST_WEIGHT = torch.finfo(torch.float32).max
PROBES = 16  # rows that the radius of a neighbourhood is estimated from
RADIUS = (0.1, 0.3)  # its bounds, as shares of the mean distance between rows
BLOCK = 64  # slots that share a count in `GroupBlocks`, so that the counts take a few bytes a row

STEP, CONTEXT, FILLER, REPEATED = range(4)
"""What a slot holds: a step, a step at which no row starts, or no step at all. In a stage, a step
that came earlier is `REPEATED` to end its episode."""
FUTURE, FINAL, ANY = 0, 1, 2
"""Which step of its episode is picked for a row."""


STREAM, LAST, FOLLOWS, POSITION, NUMBER, ENDS, ROLE, GAP = range(8)
"""The rows of `marks`, int64 `[8, count]`, which say where each of a call's steps stands.

STREAM: The spare for a step that is masked, or had a bad stream. Its role is then `FILLER`.
LAST: The stream again for its last step in the call, and else the spare.
FOLLOWS: The step to link it to: an id, `-2 - i` for step `i` of the call, or -1 for none.
POSITION, NUMBER: How many steps came before it in its episode, and in its stream.
ENDS: Whether it ends its episode: 0, `FLAGGED`, or `CUT` by a gap after it.
GAP: Whether its `obs` is not the `next_obs` of the step before it, in an open episode: 0, or where
    that step is, `IN_CALL` or `EARLIER`.
"""
FLAGGED, CUT = IN_CALL, EARLIER = 1, 2
MOST_STREAMS = 2**24  # an episode's number is its stream, plus this times its first step's number

Admission = tuple[Tensor, Tensor, bool, Any, Any, Any]
"""Where new rows go: their slots, their ids, whether they are known to continue the ring, and the
ledger's new size, first new arrival and count of arrivals."""


def wrap(value: int) -> int:
    """`value` as int64 arithmetic would leave it."""
    return (value + 2**63) % 2**64 - 2**63


def row_of_numbers(row: int) -> Any:
    """An array that lies in `self.numbers`, so that one launch reads or writes all of those.

    It is a new view each time, as a compiled graph cannot write to inputs that share memory.
    """
    return property(lambda self: self.numbers[row])


class Constants:
    """Shared by a device's tables. On the CPU an operation is a third faster with one of these
    than with a Python number, which torch would first make a tensor."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            ramp = torch.arange(16384, device=device)
            self.ramps = stays_put(ramp), stays_put(ramp.int())
            self.sliced_ramps: dict[tuple[int, bool], Tensor] = {}
            self.half, self.whole = (filled((), x, torch.float64, device) for x in (0.5, 1))
            self.one = filled((), 1, torch.float32, device)
            self.shifts = [filled((), bits, torch.int64, device) for bits in (30, 27, 11)]
            self.nan = filled((), math.nan, torch.float64, device)
            self.none = filled((), -1, torch.int64, device)
            self.golden = filled((), GOLDEN, torch.int64, device)
            self.flags = [filled((1,), flag, torch.bool, device) for flag in (False, True)]
            self.salts = stays_put(torch.tensor([[0], [MIX_1]], device=device))
            self.pairs = stays_put(ramp * GOLDEN + self.salts)
            self.factors = [filled((), factor, torch.int64, device) for factor in (MIX_1, MIX_2)]

    def ramp(self, count: int, short: bool) -> Tensor:
        sliced = {} if is_dynamo_compiling() else self.sliced_ramps
        if (found := sliced.get((count, short))) is None:
            ramp = self.ramps[1 if short else 0]  # torch 2.11 compiles no bool index
            if count > ramp.shape[0]:
                return torch.arange(count, dtype=ramp.dtype, device=ramp.device)
            if len(sliced) > 256:
                sliced.clear()
            found = sliced[count, short] = ramp[:count]
        return found


_constants = functools.cache(Constants)


def ramp(device: torch.device, count: int) -> Tensor:
    """As `Ledger.ramp`."""
    if is_dynamo_compiling():
        return torch.arange(count, device=device)
    return _constants(device).ramp(count, False)


def _level_sizes(leaves: int, fan_out: int) -> list[int]:
    """Widths from the leaves up to one node's children; at least two levels."""
    sizes = [math.ceil(leaves / fan_out) * fan_out]
    while len(sizes) < 2 or sizes[-1] > fan_out:
        sizes.append(math.ceil(sizes[-1] / fan_out**2) * fan_out)
    return sizes


class Ledger(Twinned):
    """Which row is in which slot. Counters are 0-d tensors.

    Slots `0 .. size - 1` have been written. An arrival of -1 marks an empty slot.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.device = device
        counters = [zeros((), torch.int64, device) for _ in range(6)]
        self.size, self.arrived, self.origin, self.id_floor, self.key, self.draws = counters
        # Above `id_floor` after a load, so that the ids of the rows that it undid stay stale.
        self.least_new_id = zeros((), torch.int64, device)
        # An id is generation * capacity + slot: the lookup and the stale check in one number.
        self.ids = filled((capacity + 1,), NO_ID, torch.int64, device)
        self.arrivals = filled((capacity + 1,), -1, torch.int64, device)
        self.scratch = zeros((capacity + 1,), torch.int32, device)
        # The share of newcomers that a reservoir admits to room that was never written.
        self.fill_rate = filled((), 1, torch.float64, device)
        self.fills_slowly = False  # whether that may be below 1, known without the device
        self.spare = filled((), capacity, torch.int64, device)
        self.shared = _constants(device)
        self.vouched: dict[str, Any] = {}  # see `torch_kernels.checks`
        self.all_admitted = False  # whether the last write is known to have rejected no row
        # Random numbers that were made ahead, with the version of `draws` that they follow.
        self.upcoming: tuple[Tensor, int] | None = None
        self.looks_ahead = device.type != "cpu"  # until a graph draws, which counts no versions
        self.traced_ring: tuple[Tensor, Tensor] | None = None  # the same while compiling

    def ramp(self, count: int, short: bool = False) -> Tensor:
        """`0 .. count - 1`, as int32 if `short`. Shared: never write to it or hand it out."""
        return self.shared.ramp(count, short)


class Priorities(Twinned):
    """One float64 for each slot, and the highest so far."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.values = zeros((capacity + 1,), torch.float64, device)
        self.highest = filled((), 1, torch.float64, device)


class SumTree(Twinned):
    """Masses of `count` leaves, and above them sums that are recomputed from their children.

    `values` are the priorities by leaf that `weigh` makes masses of.
    """

    def __init__(
        self,
        count: int,
        fan_out: int,
        device: torch.device,
        minima: bool = False,
        values: Tensor | None = None,
    ) -> None:
        self.count, self.values = count, values
        self.fan_out = fan_out
        sizes = _level_sizes(count + 1, fan_out)
        self.sums = [zeros((size,), torch.float64, device) for size in sizes[:-1]]
        top = zeros((2, 2 + fan_out), torch.float64, device)  # two, so that the level stays aligned
        self.sums.append(stays_put(top[0, 2:]))
        # The least mass above LEAST_MASS under each node, for the levels above the leaves.
        self.minima = [filled((n,), math.inf, torch.float64, device) for n in sizes[1:] if minima]
        self.width = filled((), fan_out, torch.int64, device)
        self._kept_views = self._by_node(), self.sums[0][count], top

    def _by_node(self) -> list[Tensor]:
        return [level.view(-1, self.fan_out) for level in self.sums[:-1]]

    def views(self) -> tuple[list[Tensor], Tensor]:
        """The lower levels as `[nodes, fan_out]`, and the spare leaf."""
        if is_dynamo_compiling():  # which cannot write to inputs that share memory
            return self._by_node(), self.sums[0][self.count]
        return self._kept_views[:2]

    def starts(self) -> Tensor:
        """`[fan_out + 1]`: the mass before each node of the top level, and then the total."""
        if is_dynamo_compiling():
            return torch.constant_pad_nd(self.sums[-1].cumsum(0), (1, 0))
        # CUDA scans a lone row with CUB, whose sums can round up at a zero; several rows, never.
        return self._kept_views[2].cumsum(1)[0, 1:]

    def clear(self) -> None:
        for level in self.sums:
            level.zero_()
        for level in self.minima:
            level.fill_(math.inf)


class SlotSet(Twinned):
    """A flag for each slot, and a tree that counts them."""

    def __init__(self, capacity: int, fan_out: int, device: torch.device) -> None:
        self.flags = zeros((capacity + 1,), torch.bool, device)
        self.tree = SumTree(capacity, fan_out, device)

    def count(self) -> Tensor:
        """int64 `[]`."""
        return self.tree.sums[-1].sum(dtype=torch.int64)

    def clear(self) -> None:
        self.flags.zero_()
        self.tree.clear()


class Recent(Twinned):
    """Which slots hold the newest `count` arrivals: `slots` by arrival, as a ring, and `flags`."""

    def __init__(self, ledger: Ledger, count: int) -> None:
        self.count, self._spare = count, ledger.capacity
        self.slots = filled((count + 1,), ledger.capacity, torch.int64, ledger.device)
        self.flags = zeros((ledger.capacity + 1,), torch.bool, ledger.device)
        # The arrivals that the C++ has taken in. Torch is told of a slot for each, and needs none.
        self.seen = zeros((), torch.int64, ledger.device)

    def clear(self) -> None:
        self.seen.zero_()
        self.slots.fill_(self._spare)
        self.flags.zero_()


class Grouping(Twinned):
    """Gives each value of a field one of `room` groups. Group `room` means none.

    `values` and `counts` are by group, and `groups` by slot. A group without rows has no value.
    """

    def __init__(self, ledger: Ledger, room: int) -> None:
        self.room = room
        self.values, self.counts = (zeros((room + 1,), torch.int64, ledger.device) for _ in "vc")
        self.groups = zeros((ledger.capacity + 1,), torch.int64, ledger.device)

    def clear(self) -> None:
        self.groups.fill_(self.room)
        self.counts.zero_()


class GroupBlocks(Twinned):
    """How many rows each group has in each block of slots, for drawing within a group.

    The leaves of `tree` are those counts, group after group. `groups` are the ones it has counted.
    """

    def __init__(self, ledger: Ledger, room: int, fan_out: Callable[..., int]) -> None:
        self.room, self.count = room, ledger.capacity // BLOCK + 1
        self.groups = zeros((self.count * BLOCK,), torch.int64, ledger.device)
        cells = room * self.count
        self.tree = SumTree(cells, fan_out(cells, ledger.device), ledger.device)

    def clear(self) -> None:
        self.groups.fill_(self.room)
        self.tree.clear()


class RankTree(Twinned):
    """For each group of slots, the lowest (key, arrival) under each node. Infinity is absent.

    The keys are `values`, by slot. Rows that are `recent` are left out. All groups share the
    leaves, and lie one after the other in the levels above.
    """

    fan_out = 16

    def __init__(
        self, ledger: Ledger, values: Tensor, recent: Recent | None, grouping: Grouping | None
    ) -> None:
        self.values, self.recent, self.grouping = values, recent, grouping
        self.group_count, device = 1 if grouping is None else grouping.room, ledger.device
        require_room(16 * self.group_count * max(ledger.capacity // 15, self.fan_out), device)
        leaves, *inner = _level_sizes(ledger.capacity + 1, self.fan_out)
        sizes = [leaves] + [size * self.group_count for size in inner]
        self.keys = [filled((size,), math.inf, torch.float64, device) for size in sizes]
        self.arrivals = [zeros((size,), torch.int64, device) for size in sizes]
        self.groups = zeros((leaves,), torch.int64, device)

    def clear(self) -> None:
        for level in self.keys:
            level.fill_(math.inf)
        if self.recent is not None:
            self.recent.clear()


class HashChains(Twinned):
    """Slots by their float64 `keys`: each bucket heads a doubly linked list.

    Lists have no fixed shape, so only the C++ keeps them, and torch sorts the keys instead.

    Attributes:
        later, earlier: By entry, which is a slot plus 1, or 0 for none. A list's first entry has
            `-1 - bucket` before it.
        stale: Whether a compiled graph has changed a key since the lists were made.
    """

    def __init__(self, ledger: Ledger, keys: Tensor, linked: bool) -> None:
        capacity, device = ledger.capacity * linked, ledger.device
        self.keys, self.linked = keys, linked
        self.heads = zeros((1 << capacity.bit_length(),), torch.int64, device)
        self.later, self.earlier = (zeros((capacity + 2,), torch.int64, device) for _ in "le")
        self.stale = zeros((), torch.int64, device)

    def clear(self) -> None:
        for part in (self.heads, self.later, self.earlier):
            part.zero_()


@attrs.frozen(kw_only=True)
class Reach:
    """Which steps around a row must exist before it can be read.

    Attributes:
        before: Earlier steps, as far as the episode has any.
        burn_in: Steps before those, which are read only where they are held.
        after: Later steps, unless the episode ends first.
        shortest: How many of those are needed even then.
        short_episodes: Whether an episode's first step is exempt from `shortest`.
        stride: Only every so many steps of an episode, or if it `crosses` of a stream, begin a row.
        last_start: Whether the step `shortest` before an episode's last begins one too.
        crosses: Whether the later steps may belong to the stream's next episodes.
    """

    before: int = 0
    burn_in: int = 0
    after: int = 0
    shortest: int = 0
    short_episodes: bool = False
    stride: int = 1
    last_start: bool = False
    crosses: bool = False

    @property
    def centre(self) -> int:
        """Where a row's own step lies in its window."""
        return self.burn_in + self.before

    @property
    def width(self) -> int:
        return self.centre + 1 + self.after


class Links(Twinned):
    """Each step's neighbours in its stream. A step with no neighbour held is its own.

    With `shares_frames`, a step's observation is the `next_obs` in the slot before it. An episode
    then begins with a filler, which holds its first observation and has the position -1.

    `next`, `steps` and what is drawable follow from the rest, which is written with a row.

    Attributes:
        positions: How many steps of its episode came before each.
        episodes: A number that the steps of one episode share, and no others.
        steps: Whether a slot holds a step, together with its observation.
    """

    previous, next, positions, episodes = map(row_of_numbers, range(4))

    def __init__(
        self, ledger: Ledger, reach: Reach, shares_frames: bool, drawable: SlotSet
    ) -> None:
        self.reach, self.shares_frames, self.drawable = reach, shares_frames, drawable
        self.before = reach.before + shares_frames  # in slots
        self.whole_episodes = True  # and not segments of them
        self.sliced = False  # whether a row is a slice
        self.width = self.before + 1 + reach.after
        shape, device = (ledger.capacity + 1,), ledger.device
        self.numbers = zeros((4, *shape), torch.int64, device)
        self.roles = zeros(shape, torch.int8, device)
        self.ended, self.steps = (zeros(shape, torch.bool, device) for _ in range(2))
        self.step_count = zeros((), torch.int64, device)  # kept on the CPU only
        self.clear()

    def clear(self) -> None:
        torch.arange(self.next.shape[0], device=self.previous.device, out=self.next)
        self.previous.copy_(self.next)
        self.roles.fill_(FILLER)
        self.steps.zero_()
        self.step_count.zero_()


class EpisodeOrder(Twinned):
    """The slots that are flagged in `among`, by episode and then by position.

    An episode's list has no fixed shape, so only the C++ twin keeps those, in memory of its own,
    and torch sorts the slots instead.

    Attributes:
        heads: The first slot of each list, if episodes are drawn.
        stale: Whether the lists must be made anew.
    """

    def __init__(self, links: Links, among: Tensor, heads: SlotSet | None) -> None:
        self.links, self.among, self.heads = links, among, heads
        self.stale = filled((), 1, torch.int64, among.device)

    def clear(self) -> None:
        self.stale.fill_(1)
