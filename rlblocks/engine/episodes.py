"""The held episodes of a table whose steps are linked."""

import torch
from torch import Tensor

from rlblocks.storage.indexing import lexical_order, take
from rlblocks.table.store import Store


def episode_ids(store: Store) -> list[Tensor]:
    """The ids of each unbroken run of an episode's steps, oldest first. Waits for the device."""
    links = store.links
    assert links is not None
    slots = store.step_slots()
    every = torch.arange(store.capacity + 1, device=store.device)
    # Links may cross episodes, or lead from a removed step's frame to the step after it.
    within = (take(links.positions, links.next) > 0) & links.steps
    runs = take(
        store.kernels.rank_runs(torch.where(within, links.next, every), links.steps)[0], slots
    )
    order = torch.arange(len(slots), device=store.device)
    firsts = take(
        torch.empty_like(every).scatter_reduce_(0, runs, order, "amin", include_self=False), runs
    )
    order = lexical_order(firsts)
    lengths = take(firsts, order).cpu().unique_consecutive(return_counts=True)[1]
    return list(take(store.ledger.ids, take(slots, order)).split(lengths.tolist()))


def held_runs(store: Store, ids: Tensor) -> list[Tensor]:
    """The slots of those of an episode's `ids` that are still held, split at the gaps."""
    assert store.links is not None
    slots = store.locate(ids)
    places = take(store.links.steps, slots).cpu().nonzero()[:, 0]
    runs = places.tensor_split((places.diff() > 1).nonzero()[:, 0] + 1)
    return [slots[int(run[0]) : int(run[-1]) + 1] for run in runs if len(run)]
