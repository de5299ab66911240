"""Counting the steps that merged rows stand for. `indexes.tally.Tally` has the formulas."""

import torch
from torch import Tensor

from rlblocks.kernels.structures import HashChains, Ledger, Priorities, SlotSet, SumTree
from rlblocks.kernels.torch_kernels.hashes import look_up, merge_alike
from rlblocks.kernels.torch_kernels.sums import probabilities
from rlblocks.storage.indexing import take


def count_steps(
    ledger: Ledger,
    chains: HashChains,
    hashes: Tensor,
    mask: Tensor | None,
    steps: Priorities,
    keys: Priorities,
    threshold: Tensor,
    window: int,
) -> Tensor:
    """The newcomers with each one's hash, their twin's steps, and its part of those that left."""
    twins = look_up(ledger, chains, hashes)
    slots = twins.clamp(min=0)
    is_older = (twins >= 0) & (take(ledger.arrivals, slots) < ledger.arrived - window)
    lost = (1 / (1 - threshold) - take(steps.values, slots)).clamp(min=0)
    lost = lost * (is_older & (take(keys.values, slots) > threshold))
    return merge_alike(ledger, chains, steps.values, hashes, None, mask, True) + lost


def count_recent(
    ledger: Ledger,
    chains: HashChains,
    hashes: Tensor,
    mask: Tensor | None,
    recent: Priorities,
    window: int,
) -> Tensor:
    """1 for each newcomer, and what has not faded of the count of the last row with its hash."""
    twins = look_up(ledger, chains, hashes)
    hashes, order = (hashes if mask is None else hashes.masked_fill(~mask, torch.inf)).sort(
        stable=True
    )
    twins, now = take(twins, order), ledger.arrived + order
    slots = twins.clamp(min=0)
    follows = torch.nn.functional.pad(hashes[1:] == hashes[:-1], (1, 0))
    gaps = now - torch.where(follows, now.roll(1), take(ledger.arrivals, slots))
    passed_on = (1 - gaps.double() / window).clamp(0, 1)
    counts = 1 + passed_on * take(recent.values, slots) * (~follows & (twins >= 0))
    passed_on = passed_on * follows
    for level in range((hashes.shape[0] - 1).bit_length()):  # a prefix scan of the recurrence
        counts = counts + passed_on * counts.roll(2**level)
        passed_on = passed_on * passed_on.roll(2**level)
    return take(counts, order.argsort())


def weigh_by_steps(
    ledger: Ledger,
    slots: Tensor,
    drawn_by: SumTree,
    newer: SlotSet,
    older: SlotSet,
    share: float,
    window: int,
    steps: SumTree,
    recent: Priorities | None,
    keys: Priorities | None,
    threshold: Tensor | None,
) -> Tensor:
    """Each slot's part of the steps, over its chance of being drawn."""
    slots, newest_count = slots.clamp(0, ledger.capacity), newer.count().double()
    is_newest, newest_share = take(newer.flags, slots), share * newest_count.clamp(max=1)
    drawn = (1 - newest_share) * probabilities(drawn_by, slots)
    drawn = drawn + newest_share / newest_count.clamp(min=1) * is_newest
    if recent is None or keys is None or threshold is None:
        return probabilities(steps, slots) / drawn
    # Without merging, the table would hold the newest steps, and each older one with the chance p.
    p, lately = 1 - threshold, take(recent.values, slots).clamp(min=0) * is_newest
    whole = p * take(steps.sums[0], slots) + threshold * lately
    is_sampled = ~is_newest & (take(keys.values, slots) > threshold)
    whole = torch.where(is_sampled, whole.clamp(min=1), whole)
    # Their expected sum, within the bounds that the held rows set: some may have been removed.
    span, count = ledger.arrived.clamp(1, window), newest_count + older.count()
    total = steps.sums[-1].sum()
    expected = (p * ledger.arrived + threshold * span).minimum(p * total + threshold * count)
    expected = expected.maximum(p * total).maximum(count).clamp(min=1)
    wanted = (1 - newest_share) * whole / expected + newest_share * lately / span
    return (wanted / drawn).masked_fill(total == count, 1)  # no row has merged
