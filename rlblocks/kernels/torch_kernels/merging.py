"""Slots for newcomers that replace their twins."""

import collections
import heapq
import math

import numpy as np
import torch
from torch import Tensor

from rlblocks.checks import on_host
from rlblocks.kernels.structures import HashChains, Ledger, RankTree
from rlblocks.kernels.torch_kernels.evicting import empty_slots
from rlblocks.kernels.torch_kernels.hashes import look_up
from rlblocks.kernels.torch_kernels.ranks import lowest
from rlblocks.storage.indexing import lexical_order, take


def place_merged(
    ledger: Ledger,
    tree: RankTree,
    chains: HashChains,
    hashes: Tensor,
    keys: Tensor,
    mask: Tensor | None,
    freed: Tensor | None,
    threshold: Tensor | None,
) -> tuple[Tensor, Tensor | float]:
    """The newcomers' slots, and the highest key that leaves; -inf if none does.

    Each new kind of row uses up the lowest contender: a freed slot, then by key. A slot that was
    never written has the key `threshold`, if there is one.
    """
    count, window = hashes.shape[0], tree.recent.count if tree.recent else 0
    parts = [empty_slots(ledger, count, freed), lowest(ledger, tree, count, False, None)]
    if tree.recent:  # what the newcomers push out of the newest
        leaving = ledger.ramp(min(count, window)) + (ledger.arrived - window)
        homes = take(tree.recent.slots, leaving % window)
        parts.append(
            homes.masked_fill((take(ledger.arrivals, homes) != leaving) | (leaving < 0), -1)
        )
    slots = torch.cat(parts)
    slots = slots.masked_fill(slots == ledger.capacity, -1)
    arrivals = take(ledger.arrivals, slots.clamp(min=0))
    held_keys = take(tree.values, slots.clamp(min=0)).masked_fill(arrivals < 0, -math.inf)
    if threshold is not None:
        held_keys = torch.where(slots >= ledger.size, threshold, held_keys)
    twins, contenders = look_up(ledger, chains, hashes), (slots, arrivals, held_keys)
    if on_host(hashes):
        return _in_turn(ledger, window, contenders, hashes, keys, twins)
    return _at_once(ledger, window, contenders, hashes, keys, twins, mask)


def _in_turn(
    ledger: Ledger,
    window: int,
    contenders: tuple[Tensor, Tensor, Tensor],
    hashes: Tensor,
    keys: Tensor,
    twins: Tensor,
) -> tuple[Tensor, float]:
    """As single adds would. A kind of row is its twin's slot, or a negative number of its own."""
    new: dict[float, int] = {}
    kinds = [
        twin if twin >= 0 else new.setdefault(own, -1 - len(new))
        for own, twin in zip(hashes.tolist(), twins.tolist(), strict=True)
    ]
    held = sorted(
        (arrival if arrival >= 0 else at - 2**62, key, slot)
        for at, (slot, arrival, key) in enumerate(zip(*map(Tensor.tolist, contenders), strict=True))
        if slot >= 0
    )
    exempt, last_seen = collections.deque(held), {slot: arrival for arrival, _, slot in held}
    competing: list[tuple[float, int, int]] = []
    gone: dict[int, float] = {}
    for now, (key, kind) in enumerate(zip(keys.tolist(), kinds, strict=True), int(ledger.arrived)):
        needs_slot = gone.pop(kind, None) is not None or (kind < 0 and kind not in last_seen)
        last_seen[kind] = now
        exempt.append((now, key, kind))
        while exempt and exempt[0][0] <= now - window:
            arrival, older_key, older = exempt.popleft()
            heapq.heappush(competing, (older_key, arrival, older))
        while needs_slot:
            lowest_key, arrival, leaving = heapq.heappop(competing)
            if last_seen[leaving] == arrival:  # else it has been seen again since
                gone[leaving], needs_slot = lowest_key, False
    last = {kind: at for at, kind in enumerate(kinds) if kind not in gone}
    size, slots = int(ledger.size), np.full(len(kinds), -1)
    vacated = iter(sorted((kind for kind in gone if kind >= 0), key=lambda s: (s < size, s)))
    for at in sorted(last.values()):
        slots[at] = kinds[at] if kinds[at] >= 0 else next(vacated)
    return torch.from_numpy(slots), max(gone.values(), default=-math.inf)


def _at_once(
    ledger: Ledger,
    window: int,
    contenders: tuple[Tensor, Tensor, Tensor],
    hashes: Tensor,
    keys: Tensor,
    twins: Tensor,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """With no look at a value. It may drop a lower row than single adds would."""
    count, (held, arrivals, held_keys) = hashes.shape[0], contenders
    real = torch.ones_like(twins, dtype=torch.bool) if mask is None else mask
    ordered, order = hashes.masked_fill(~real, torch.inf).sort(stable=True)
    last = order[torch.searchsorted(ordered, hashes, right=True) - 1]
    is_last = real & (last == ledger.ramp(count))
    is_new, twins = is_last & (twins < 0), twins.masked_fill(~is_last, -1)

    claimed, now = twins.sort().values, ledger.arrived + ledger.ramp(count)
    is_twin = claimed[torch.searchsorted(claimed, held).clamp(max=count - 1)] == held
    arrivals, keys = torch.cat([arrivals, now]), torch.cat([held_keys, keys])
    competes_at = (arrivals + window).masked_fill(arrivals < 0, -1)
    competes = torch.cat([(held >= 0) & ~is_twin, is_last])
    competes &= competes_at < ledger.arrived + real.sum()
    # What stops being one of the newest after the last new kind is the last to make room.
    is_late = competes_at > now.masked_fill(~is_new, -1).max()
    turn = 2 * (~competes).long() + (is_late if window else 0)
    leaves = lexical_order(turn, keys, arrivals).argsort() < is_new.sum()

    homes = torch.cat([held, twins])
    unwritten_first = homes + ledger.capacity * (homes < ledger.size)
    vacated = homes[unwritten_first.masked_fill(~leaves | (homes < 0), 2**62).argsort()]
    stays = is_last & ~leaves[held.shape[0] :]
    slots = torch.where(is_new, vacated[(is_new & stays).cumsum(0) - 1], twins)
    return slots.masked_fill(~stays, -1), keys.masked_fill(~leaves, -torch.inf).max()
