"""The specification of every kernel: plain torch, any device, fixed shapes, no host reads."""

from rlblocks.kernels.torch_kernels.episodes import (
    chain,
    discount,
    lift,
    link,
    mark,
    random_ancestors,
    window,
)
from rlblocks.kernels.torch_kernels.groups import advance, group_tasks, regroup
from rlblocks.kernels.torch_kernels.placing import (
    admit,
    first_outside,
    last_writers,
    locate,
    number_rows,
    reservoir_slots,
    ring_slots,
    stamp,
)
from rlblocks.kernels.torch_kernels.randomness import (
    keyed_random,
    random,
    random_slots,
    shuffled_slots,
)
from rlblocks.kernels.torch_kernels.ranks import drop_fairly, drop_graduates, drop_lowest, rank
from rlblocks.kernels.torch_kernels.rows import gather_rows, remember, set_priorities, write_rows
from rlblocks.kernels.torch_kernels.sums import (
    draw,
    fan_out,
    find,
    importance,
    repeat,
    spread,
    weigh,
)

__all__ = [
    "PACKS_ROWS",
    "admit",
    "advance",
    "chain",
    "discount",
    "draw",
    "drop_fairly",
    "drop_graduates",
    "drop_lowest",
    "fan_out",
    "find",
    "first_outside",
    "gather_rows",
    "group_tasks",
    "importance",
    "keyed_random",
    "last_writers",
    "lift",
    "link",
    "locate",
    "mark",
    "number_rows",
    "random",
    "random_ancestors",
    "random_slots",
    "rank",
    "regroup",
    "remember",
    "repeat",
    "reservoir_slots",
    "ring_slots",
    "set_priorities",
    "shuffled_slots",
    "spread",
    "stamp",
    "weigh",
    "window",
    "write_rows",
]

NAME = "torch"
PACKS_ROWS = False
