"""What a table holds, as it is stored: by age, or by episode. These wait for the device."""

import torch
from torch import Tensor

from rlblocks.batch import Batch, Episode
from rlblocks.state.state import State
from rlblocks.state.time_fields import check_flags
from rlblocks.storage.indexing import lexical_order, take
from rlblocks.storage.nesting import nest


def contents(state: State) -> Batch:
    slots = state.step_slots()
    values = state.steps.read(state.kernels, slots, state.steps.keys)[0]
    values |= {name: column.values[slots] for name, column in state.columns.items()}
    weights = state.kernels.ones(state.ledger, len(slots))
    return Batch(nest(values), state.ledger.ids[slots], weights)


def episode_ids(state: State) -> list[Tensor]:
    """The ids of each unbroken run of an episode's steps, oldest first."""
    links = state.links
    if links is None or not links.whole_episodes:
        raise ValueError(
            "episodes need steps that are stored once and joined on read: build the buffer "
            'with join="read", and without segments'
        )
    if state.steps.keys:
        check_flags(state.time, state.steps.fields, "episodes()")
    slots = state.step_slots()
    every = torch.arange(state.capacity + 1, device=state.device)
    # Links may cross episodes, or lead from a removed step's frame to the step after it.
    within = (take(links.positions, links.next) > 0) & links.steps
    runs = state.kernels.rank_runs(torch.where(within, links.next, every), links.steps)[0]
    runs, order = take(runs, slots), torch.arange(len(slots), device=state.device)
    firsts = torch.empty_like(every).scatter_reduce_(0, runs, order, "amin", include_self=False)
    firsts = take(firsts, runs)
    order = lexical_order(firsts)
    lengths = take(firsts, order).cpu().unique_consecutive(return_counts=True)[1]
    return list(take(state.ledger.ids, take(slots, order)).split(lengths.tolist()))


def episode_parts(state: State, ids: Tensor) -> list[Episode]:
    """What is still held of an episode's steps `ids`, split at the gaps."""
    assert state.links is not None
    slots, steps, parts = state.locate(ids), state.steps, []
    places = take(state.links.steps, slots).cpu().nonzero()[:, 0]
    for run in places.tensor_split((places.diff() > 1).nonzero()[:, 0] + 1):
        if len(run):
            held = slots[int(run[0]) : int(run[-1]) + 1]
            values = steps.as_given(steps.read(state.kernels, held, steps.keys)[0])
            weights = state.kernels.ones(state.ledger, len(held))
            parts.append(Episode(values, take(state.ledger.ids, held), weights))
    return parts
