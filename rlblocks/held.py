"""What a table holds, as it is stored: by age, episode or stream. These wait for the device."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from rlblocks.batch import Batch, Episode, reshaped
from rlblocks.kernels.structures import MOST_STREAMS, Links
from rlblocks.state.state import State
from rlblocks.state.time_fields import as_truncated, check_flags
from rlblocks.storage.free_memory import require_room_to_sample
from rlblocks.storage.indexing import lexical_order, pick, take


def contents(state: State) -> Batch:
    slots = state.step_slots()
    values = state.steps.read(state.kernels, slots, state.steps.keys)[0]
    values |= {name: column.values[slots] for name, column in state.columns.items()}
    weights = state.kernels.ones(state.ledger, len(slots))
    return Batch(state.steps.as_given(values), state.ledger.ids[slots], weights)


def _links(state: State, call: str) -> Links:
    if state.links is None or not state.links.whole_episodes:
        raise ValueError(
            f"{call} needs steps that are stored once and joined on read: build the buffer "
            'with join="read", and without segments'
        )
    return state.links


def episode_ids(state: State) -> Iterator[Tensor]:
    """The ids of each unbroken run of an episode's steps, oldest first."""
    links = _links(state, "episodes()")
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
    ids, edges = take(state.ledger.ids, take(slots, order)), [0, *lengths.cumsum(0).tolist()]
    return (ids[start:stop] for start, stop in itertools.pairwise(edges))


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


def episode(state: State, id: Any) -> Episode:
    """The unbroken run of steps around the one with this id."""
    links, id = _links(state, "episode()"), state.as_integers("id", id)
    if id.numel() != 1:
        raise ValueError(f"episode takes one id, got shape {list(id.shape)}")
    slot = state.locate(id.view(1))
    if not take(links.steps, slot):
        raise ValueError(f"no step with the id {id.item()} is held: it has left, or never was")
    check_flags(state.time, state.steps.fields, "episode()")
    slots = ((links.episodes == take(links.episodes, slot)) & links.steps).nonzero()[:, 0]
    positions, order = take(links.positions, slots).sort()
    slots, runs = take(slots, order), positions - state.ledger.ramp(len(slots))
    run = slots[runs == runs[slots == slot]]
    return episode_parts(state, take(state.ledger.ids, run))[0]


def rollout(state: State) -> Batch:
    """Every step as `[time, streams, ...]`, with zeros after a stream's last."""
    links, steps = _links(state, "rollout()"), state.steps
    if "mask" in steps:
        raise ValueError("rollout() adds a field 'mask', and would hide yours: rename it")
    if not state.step_count():
        raise ValueError("cannot give a rollout: the buffer is empty")
    slots, mask = _by_stream(state, links)
    episodes, positions = take(links.episodes, slots), take(links.positions, slots)
    # Before padding or a missing step, whatever runs along the axis of time must stop.
    goes_on = (episodes[1:] == episodes[:-1]) & (positions[1:] == positions[:-1] + 1)
    stops = torch.cat([~goes_on, torch.zeros_like(mask[:1])]) & ~take(links.ended, slots)
    values, ids = steps.read(state.kernels, slots.view(-1), steps.keys, (), True)
    time = attrs.evolve(state.time, truncated=state.time.truncated or "truncated")
    if time.terminated in values:
        flags = values.setdefault(time.truncated or "", torch.zeros_like(values[time.terminated]))
        if state.time.truncated not in steps.names:  # so that a cut is seen without that flag too
            stops |= take(links.ended, slots)
        values[time.truncated or ""] = pick(stops.view(-1), as_truncated(time, values), flags)
    shape, mask = tuple(mask.shape), mask.view(-1)
    if not mask.all():
        values = steps.masked(values, mask)
    fields = steps.as_given(values) | {"mask": mask}
    return reshaped(Batch(fields, ids.masked_fill(~mask, -1), mask.float()), shape)


def _by_stream(state: State, links: Links) -> tuple[Tensor, Tensor]:
    """Slots `[time, streams]`, in which each stream's last repeats, and where none does."""
    slots = links.steps.nonzero()[:, 0]
    episodes = take(links.episodes, slots)
    streams = episodes % MOST_STREAMS
    order = lexical_order(streams, episodes, take(links.positions, slots))
    counts = take(streams, order).cpu().unique_consecutive(return_counts=True)[1]
    longest = int(counts.max())
    cells = longest * len(counts)
    require_room_to_sample(cells, cells * (2 * state.steps.row_bytes + 64), state.device)
    counts, time = counts.to(state.device), state.ledger.ramp(longest)[:, None]
    places = counts.cumsum(0) - counts + time.minimum(counts - 1)
    return take(take(slots, order), places), time < counts
