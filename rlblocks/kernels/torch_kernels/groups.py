"""The newest rows, and the rows of each group."""

import torch
from torch import Tensor

from rlblocks.kernels.structures import Ledger, Recent
from rlblocks.kernels.torch_kernels.placing import last_writers
from rlblocks.storage.indexing import lexical_order, put, take


def advance(ledger: Ledger, recent: Recent, slots: Tensor) -> Tensor:
    """Takes in written or emptied slots. Returns them, and those that are no longer the newest.

    The result lasts only until the next such call.
    """
    oldest, arrivals = (ledger.arrived - recent.count).clamp(min=0), take(ledger.arrivals, slots)
    passed = (ledger.arrived - 1 - ledger.ramp(min(slots.shape[0], recent.count))) % recent.count
    new = (arrivals >= oldest) & (slots < ledger.capacity)
    places = torch.where(new, arrivals % recent.count, recent.count)
    changed = torch.cat([slots, take(recent.slots, torch.cat([passed, places]))])
    put(recent.slots, places, slots.masked_fill(~new, ledger.capacity))
    put(recent.flags, changed, take(ledger.arrivals, changed) >= oldest)
    return changed


def assign_groups(
    counts: Tensor, values: Tensor, given: Tensor, real: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The group of each `given` value, and the groups' `values` once new ones took empty groups.

    The last group means none: for a row that is not `real`, or a value that finds no empty group.
    """
    limit, used = counts.shape[0] - 1, counts[:-1] > 0
    known, groups = ((given[:, None] == values[:-1]) & used).max(1)
    new = ~known if real is None else ~known & real
    order = lexical_order((~new).byte(), given)
    distinct = torch.cat([new[order[:1]], given[order[1:]] != given[order[:-1]]])
    number = torch.empty_like(order).scatter_(0, order, distinct.cumsum(0) - 1)
    free = used.byte().argsort(stable=True)[number.clamp(0, limit - 1)]
    groups = torch.where(new & (number < (~used).sum()), free, groups.masked_fill(~known, limit))
    groups = groups if real is None else groups.masked_fill(~real, limit)
    return groups, values.index_put((groups,), given)


def regroup(
    ledger: Ledger,
    counts: Tensor,
    values: Tensor,
    groups: Tensor,
    slots: Tensor,
    given: Tensor,
    gate: Tensor | None,
) -> None:
    """Sets `groups` (by slot), `counts` and `values` (by group) now that `slots` hold `given`.

    Empty slots, and those where `gate` is false, belong to no group.
    """
    once = (last_writers(ledger, slots) == ledger.ramp(slots.shape[0])).long()
    counts.index_add_(0, groups[slots], -once)
    held = (take(ledger.arrivals, slots) >= 0) & (slots < ledger.capacity)
    new, new_values = assign_groups(counts, values, given, held if gate is None else gate[slots])
    counts.index_add_(0, new, once)
    values.copy_(new_values)
    put(groups, slots, new)
