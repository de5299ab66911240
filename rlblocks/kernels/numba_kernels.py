"""The CPU back end: the functions of `torch_kernels`, run by numba on the same tensors.

Tensors come in contiguous, with the dtype that the specification states.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from rlblocks.kernels import torch_kernels
from rlblocks.kernels.numba_gather import Gather
from rlblocks.kernels.numba_loops import (
    common,
    episode_loops,
    group_loops,
    placing_loops,
    random_loops,
    rank_loops,
    row_loops,
    sum_loops,
)
from rlblocks.kernels.numba_scatter import Scatter
from rlblocks.kernels.structures import Ledger, Links, RankTree, Recent, SumTree

if TYPE_CHECKING:
    from rlblocks.table.rows import Rows
    from rlblocks.table.storage import Storage

NAME = "numba"
PACKS_ROWS = True

# `from_numpy(np.empty(...))` takes half the time of `torch.empty`.
_empty = np.empty
_INT, _REAL, _WEIGHT, _FLAG = map(np.dtype, (np.int64, np.float64, np.float32, np.bool_))
_MOST_FLEETING = 256

last_writers = torch_kernels.last_writers


def _at(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _slots(ledger: Ledger, count: int, fleeting: bool) -> Tensor:
    """Room for slots. `fleeting` ones end with the table's call, so the next may reuse it."""
    if not fleeting or count > _MOST_FLEETING:
        return from_numpy(_empty(count, _INT))
    kept = ledger.kept_slots
    if count not in kept:
        if len(kept) > 4:
            kept.clear()
        kept[count] = _slots(ledger, count, False)
    return kept[count]


def fan_out(leaves: int) -> int:
    return common.WIDTH


def random(ledger: Ledger, count: int) -> Tensor:
    out = from_numpy(_empty(count, _REAL))
    random_loops.random(ledger.address, out.data_ptr(), count)
    return out


def keyed_random(ledger: Ledger, salt: int, arrivals: Tensor) -> Tensor:
    count = arrivals.numel()
    out = from_numpy(_empty(count, _REAL))
    random_loops.keyed_random(ledger.address, salt, arrivals.data_ptr(), out.data_ptr(), count)
    return out


def random_slots(ledger: Ledger, count: int) -> Tensor:
    out = from_numpy(_empty(count, _INT))
    random_loops.random_slots(ledger.address, out.data_ptr(), count)
    return out


def shuffled_slots(ledger: Ledger, progress: Tensor, count: int) -> Tensor:
    out, rounds = from_numpy(_empty(count, _INT)), ledger.capacity.bit_length() + 16
    random_loops.shuffled_slots(ledger.address, progress.data_ptr(), rounds, out.data_ptr(), count)
    return out


def number_rows(ledger: Ledger, count: int) -> Tensor:
    out = from_numpy(_empty(count, _INT))
    placing_loops.number_rows(ledger.address, out.data_ptr(), count)
    return out


def ring_slots(ledger: Ledger, rows: "Rows") -> Tensor:
    out = _slots(ledger, rows.count, rows.fleeting)
    placing_loops.ring_slots(ledger.address, out.data_ptr(), rows.count)
    return out


def reservoir_slots(ledger: Ledger, rows: "Rows", run: int) -> Tensor:
    out = _slots(ledger, rows.count, rows.fleeting)
    placing_loops.reservoir_slots(ledger.address, run, out.data_ptr(), rows.count)
    return out


def admit(
    ledger: Ledger, rows: "Rows", slots: Tensor, in_order: bool
) -> tuple[Tensor, Tensor, Any]:
    ids = from_numpy(_empty(rows.count, _INT))
    return (
        slots,
        ids,
        placing_loops.admit(ledger.address, slots.data_ptr(), ids.data_ptr(), rows.count),
    )


def stamp(ledger: Ledger, slots: Tensor, ids: Tensor, note: Any) -> None:
    placing_loops.stamp(
        ledger.address, slots.data_ptr(), ids.data_ptr(), ids.numel(), note[1], note[2]
    )


def locate(ledger: Ledger, ids: Tensor, fleeting: bool = False) -> tuple[Tensor, bool]:
    count = ids.numel()
    out = _slots(ledger, count, fleeting)
    return out, placing_loops.locate(ledger.address, ids.data_ptr(), out.data_ptr(), count)


def first_outside(values: Tensor, least: float, most: float) -> int:
    dtype = values.dtype
    if dtype is torch.int64:
        return placing_loops.first_int_outside(values.data_ptr(), values.numel(), least, most)
    double = dtype is torch.float64
    return placing_loops.first_real_outside(values.data_ptr(), double, values.numel(), least, most)


def gather_rows(
    storage: "Storage", ledger: Ledger, slots: Tensor, keys: tuple[Any, ...]
) -> tuple[dict[Any, Tensor], Tensor]:
    gather = storage.plans.get(keys)
    if gather is None:
        gather = storage.plans[keys] = Gather(storage, ledger, keys)
    return gather(slots)


def write_rows(storage: "Storage", slots: Tensor, rows: "Rows", start: int) -> None:
    left = storage.targets
    if start < 0 and storage.packed_keys:
        if Scatter not in storage.plans:
            storage.plans[Scatter] = Scatter(storage)
        left = storage.plans[Scatter](slots, rows.leaves, rows.count)
    if left:
        torch_kernels.write_rows(storage, slots, rows, start, left)


def set_priorities(
    ledger: Ledger, column: Tensor, highest: Tensor, slots: Tensor, values: Tensor, fresh: bool
) -> None:
    row_loops.set_priorities(
        column.data_ptr(),
        highest.data_ptr(),
        slots.data_ptr(),
        values.data_ptr(),
        values.dtype is torch.float64,
        slots.numel(),
        -1 if fresh else ledger.capacity,
    )


def remember(latest: Tensor, streams: Tensor | int, values: Tensor) -> None:
    if isinstance(streams, int):
        row_loops.copy_last(latest.data_ptr() + 8 * streams, values.data_ptr(), values.numel())
    else:
        row_loops.scatter(latest.data_ptr(), streams.data_ptr(), values.data_ptr(), values.numel())


def weigh(
    tree: SumTree,
    slots: Tensor,
    values: Tensor | None,
    gate: Tensor | None,
    alpha: float,
    eps: float,
) -> None:
    sum_loops.weigh(
        tree.address,
        len(tree.sums),
        bool(tree.minima),
        tree.count,
        slots.data_ptr(),
        slots.numel(),
        _at(values),
        _at(gate),
        alpha,
        eps,
    )


def find(tree: SumTree, fractions: Tensor) -> Tensor:
    count = fractions.numel()
    out = from_numpy(_empty(count, _INT))
    sum_loops.find(tree.address, len(tree.sums), fractions.data_ptr(), out.data_ptr(), count)
    return out


def spread(ledger: Ledger, count: int, stratified: bool) -> Tensor:
    out = from_numpy(_empty(count, _REAL))
    sum_loops.spread(ledger.address, stratified, out.data_ptr(), count)
    return out


def draw(
    ledger: Ledger, tree: SumTree, count: int, stratified: bool, beta: Tensor
) -> tuple[Tensor, Tensor]:
    slots, weights = from_numpy(_empty(count, _INT)), from_numpy(_empty(count, _WEIGHT))
    sum_loops.draw(
        ledger.address,
        tree.address,
        len(tree.sums),
        bool(tree.minima),
        stratified,
        beta.data_ptr(),
        slots.data_ptr(),
        weights.data_ptr(),
        count,
    )
    return slots, weights


def repeat(value: Tensor, count: int) -> Tensor:
    out = _empty(count, _REAL if value.dtype is torch.float64 else _WEIGHT)
    out.fill(value.item())
    return from_numpy(out)


def rank(
    ledger: Ledger,
    tree: RankTree,
    slots: Tensor,
    values: Tensor,
    exempt: Tensor | None,
    groups: Tensor | None,
) -> None:
    rank_loops.rank(
        ledger.address,
        tree.address,
        len(tree.keys),
        tree.group_count,
        slots.data_ptr(),
        slots.numel(),
        values.data_ptr(),
        _at(exempt),
        _at(groups),
    )


def _drop(ledger: Ledger, tree: RankTree, rows: "Rows", keys: Tensor, *settings: int) -> Tensor:
    count = rows.count
    out = _slots(ledger, count, rows.fleeting)
    ranks = tree.address, len(tree.keys), tree.group_count
    given = keys.data_ptr(), keys.dtype is torch.float64
    rank_loops.drop(ledger.address, *ranks, *given, *settings, out.data_ptr(), count)
    return out


def drop_lowest(ledger: Ledger, tree: RankTree, rows: "Rows", keys: Tensor) -> Tensor:
    return _drop(ledger, tree, rows, keys, 0, 0, 0, 0, 0)


def drop_graduates(
    ledger: Ledger, tree: RankTree, recent: Recent, column: Tensor, rows: "Rows", keys: Tensor
) -> Tensor:
    return _drop(
        ledger, tree, rows, keys, recent.count, recent.slots.data_ptr(), column.data_ptr(), 0, 0
    )


def drop_fairly(
    ledger: Ledger,
    tree: RankTree,
    counts: Tensor,
    ids: Tensor,
    groups: Tensor,
    rows: "Rows",
    keys: Tensor,
) -> Tensor:
    drops = counts.clone()
    given = ids.data_ptr(), tree.group_count, groups.data_ptr(), rows.count
    rank_loops.fair_drops(ledger.capacity, drops.data_ptr(), *given)
    return _drop(ledger, tree, rows, keys, 0, 0, 0, groups.data_ptr(), drops.data_ptr())


def advance(ledger: Ledger, recent: Recent, slots: Tensor, others: Tensor | None) -> Tensor:
    count = slots.numel()
    out = from_numpy(_empty(2 * count, _INT))
    state = recent.count, recent.slots.data_ptr(), recent.flags.data_ptr(), _at(others)
    group_loops.advance(ledger.address, *state, slots.data_ptr(), out.data_ptr(), count)
    return out


def group_tasks(
    counts: Tensor, ids: Tensor, tasks: Tensor, real: Tensor | None
) -> tuple[Tensor, Tensor]:
    count, ids = tasks.numel(), ids.clone()
    out = from_numpy(_empty(count, _INT))
    state = counts.data_ptr(), ids.data_ptr(), counts.numel() - 1
    group_loops.group_tasks(*state, tasks.data_ptr(), 0, 0, out.data_ptr(), count)
    return out, ids


def regroup(
    ledger: Ledger, counts: Tensor, ids: Tensor, groups: Tensor, slots: Tensor, tasks: Tensor
) -> None:
    tasks = tasks.contiguous()
    state = counts.data_ptr(), ids.data_ptr(), counts.numel() - 1
    given = tasks.data_ptr(), slots.data_ptr(), ledger.capacity
    group_loops.regroup(*state, *given, groups.data_ptr(), slots.numel())


def chain(
    latest: Tensor, streams: Tensor | int, ends: Tensor, arrivals: Tensor
) -> tuple[Tensor, Tensor]:
    count = arrivals.numel()
    gaps, leaves = from_numpy(_empty(count, _INT)), from_numpy(_empty(count, _INT))
    streams_at, stream = (0, streams) if isinstance(streams, int) else (streams.data_ptr(), 0)
    episode_loops.chain(
        latest.data_ptr(),
        streams_at,
        stream,
        ends.data_ptr(),
        arrivals.data_ptr(),
        gaps.data_ptr(),
        leaves.data_ptr(),
        count,
    )
    return gaps, leaves


def mark(links: Links, slots: Tensor, gaps: Tensor, ends: Tensor, roles: Tensor | None) -> None:
    marks = gaps.data_ptr(), ends.data_ptr(), _at(roles)
    episode_loops.mark(links.address, slots.data_ptr(), *marks, slots.numel())


def link(ledger: Ledger, links: Links, slots: Tensor, fresh: bool) -> Tensor:
    count = slots.numel()
    out = _empty(count * (links.before + links.after + 1), _INT)
    touched = episode_loops.link(
        ledger.address,
        links.address,
        links.before,
        links.after,
        links.tail,
        slots.data_ptr(),
        count,
        fresh,
        out,
    )
    return from_numpy(out[:touched])


def window(links: Links, slots: Tensor, before: int, after: int) -> tuple[Tensor, Tensor]:
    count = slots.numel()
    shape = (count, before + 1 + after)
    out, real = from_numpy(_empty(shape, _INT)), from_numpy(_empty(shape, _FLAG))
    links_at = links.address
    episode_loops.window(
        links_at, slots.data_ptr(), count, before, after, out.data_ptr(), real.data_ptr()
    )
    return out, real


def discount(rewards: Tensor, real: Tensor, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    if rewards.ndim != 2 or rewards.dtype is not torch.float32:
        return torch_kernels.discount(rewards, real, gamma)
    rewards, real, (count, steps) = rewards.contiguous(), real.contiguous(), real.shape
    sums, last, factors = (from_numpy(_empty(count, each)) for each in (_WEIGHT, _INT, _WEIGHT))
    results = sums.data_ptr(), last.data_ptr(), factors.data_ptr()
    episode_loops.discount(rewards.data_ptr(), real.data_ptr(), count, steps, gamma, *results)
    return sums, last, factors


def lift(ledger: Ledger, links: Links, jumps: Tensor, slots: Tensor) -> None:
    gap_at, depth = links.gap.data_ptr(), jumps.shape[0]
    episode_loops.lift(
        ledger.address, gap_at, jumps.data_ptr(), depth, slots.data_ptr(), slots.numel()
    )


def random_ancestors(ledger: Ledger, jumps: Tensor, slots: Tensor) -> Tensor:
    count = slots.numel()
    out = from_numpy(_empty(count, _INT))
    episode_loops.random_ancestors(
        ledger.address, jumps.data_ptr(), jumps.shape[0], slots.data_ptr(), out.data_ptr(), count
    )
    return out
