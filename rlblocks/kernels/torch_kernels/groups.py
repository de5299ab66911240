"""The newest rows, and the rows of each task."""

import torch
from torch import Tensor

from rlblocks.kernels.indexing import lexical_order, put
from rlblocks.kernels.structures import Ledger, Recent
from rlblocks.kernels.torch_kernels.placing import last_writers


def advance(ledger: Ledger, recent: Recent, slots: Tensor, others: Tensor | None) -> Tensor:
    """Takes in written slots. Returns them, and those that they pushed out of the newest.

    `others` are flags by slot that are kept as the opposite of `recent.flags`.
    """
    oldest, arrivals = ledger.arrived - recent.count, ledger.arrivals[slots]
    new = (arrivals >= oldest) & (slots < ledger.capacity)
    places = torch.where(new, arrivals % recent.count, recent.count)
    changed = torch.cat([slots, torch.where(new, recent.slots[places], ledger.capacity)])
    put(recent.slots, places, slots)
    flags = ledger.arrivals[changed] >= oldest
    put(recent.flags, changed, flags)
    if others is not None:
        put(others, changed, ~flags)
    return changed


def group_tasks(
    counts: Tensor, ids: Tensor, tasks: Tensor, real: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The group of each task, and the `ids` of the groups once new tasks have taken empty ones.

    The last group means none: for a row that is not `real`, or a task that finds no empty group.
    """
    limit, used = counts.shape[0] - 1, counts[:-1] > 0
    known, groups = ((tasks[:, None] == ids[:-1]) & used).max(1)
    new = ~known if real is None else ~known & real
    order = lexical_order((~new).byte(), tasks)
    distinct = torch.cat([new[order[:1]], tasks[order[1:]] != tasks[order[:-1]]])
    number = torch.empty_like(order).scatter_(0, order, distinct.cumsum(0) - 1)
    free = used.byte().argsort(stable=True)[number.clamp(0, limit - 1)]
    groups = torch.where(new & (number < (~used).sum()), free, groups.masked_fill(~known, limit))
    groups = groups if real is None else groups.masked_fill(~real, limit)
    return groups, ids.index_put((groups,), tasks)


def regroup(
    ledger: Ledger, counts: Tensor, ids: Tensor, groups: Tensor, slots: Tensor, tasks: Tensor
) -> None:
    """Sets `groups` (by slot), `counts` and `ids` (by group) now that `slots` hold `tasks`."""
    new, new_ids = group_tasks(counts, ids, tasks, slots < ledger.capacity)
    once = (last_writers(ledger, slots) == ledger.ramp(slots.shape[0])).long()
    counts.index_add_(0, new, once).index_add_(0, groups[slots], -once)
    ids.copy_(new_ids)
    put(groups, slots, new)
