"""Where new rows go: rings, reservoirs, ranks and groups."""

import array
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from rlblocks.kernels.numba_kernels.outputs import INT, at, empty, lent
from rlblocks.kernels.numba_loops import groups as group_loops
from rlblocks.kernels.numba_loops import placing as placing_loops
from rlblocks.kernels.numba_loops import ranks as rank_loops
from rlblocks.kernels.numba_loops.pointers import Entries
from rlblocks.kernels.structures import Admission, Ledger, RankTree, Recent

_groups, _placing, _ranks = map(Entries, (group_loops, placing_loops, rank_loops))


def number_rows(ledger: Ledger, count: int) -> Tensor:
    out = empty(count)
    _placing.number_rows(ledger.address, out.data_ptr(), count)
    return out


def ring_slots(ledger: Ledger, count: int) -> Tensor:
    out = lent(ledger, "placed", count, INT)
    _placing.ring_slots(ledger.address, out[1], count)
    return out[0]


def reservoir_slots(ledger: Ledger, count: int, run: int, freed: Tensor | None) -> Tensor:
    out = ledger.vouched["placed"] = empty(count)
    _placing.reservoir_slots(ledger.address, run, at(freed), out.data_ptr(), count)
    return out


def admit(
    ledger: Ledger,
    wanted: Tensor,
    count: int,
    mask: Tensor | None,
    ring: bool,
    as_given: bool,
    holes: bool,
    briefly: bool,
) -> Admission | None:
    slots, slots_at = ledger.reused["slots", count]
    ids = ledger.reused["ids", count][0] if briefly else from_numpy(np.empty(count, INT))
    notes = _placing.admit(
        ledger.address, wanted.data_ptr(), as_given, slots_at, ids.data_ptr(), count
    )
    return None if notes[2] < 0 else (slots, ids, notes)


def stamp(
    ledger: Ledger, admission: Admission, newest: Tensor | None, streams: Any, mask: Tensor | None
) -> None:
    slots, ids, (_, _, size, first, count) = admission
    _placing.stamp(
        ledger.address,
        slots.data_ptr(),
        ids.data_ptr(),
        count,
        size,
        first,
        0 if newest is None else newest.data_ptr(),
        streams if type(streams) is int else -streams.data_ptr(),
    )


def locate(ledger: Ledger, ids: Tensor, briefly: bool = False) -> tuple[Tensor, bool]:
    count = ids.numel()
    out = ledger.reused["located", count][0] if briefly else empty(count)
    return out, _placing.locate(ledger.address, ids.data_ptr(), out.data_ptr(), count)


def rank(
    ledger: Ledger,
    tree: RankTree,
    slots: Tensor,
    values: Tensor,
    exempt: Tensor | None,
    groups: Tensor | None,
    gate: Tensor | None,
) -> None:
    given = slots.data_ptr(), slots.numel(), values.data_ptr(), at(exempt), at(groups), at(gate)
    _ranks.rank(ledger.address, tree.address, len(tree.keys), tree.group_count, *given)


def lowest(
    ledger: Ledger, tree: RankTree, count: int, empty_first: bool, freed: Tensor | None
) -> Tensor:
    out = ledger.vouched["placed"] = empty(count)
    _ranks.lowest(
        ledger.address, tree.address, len(tree.keys), empty_first, at(freed), out.data_ptr(), count
    )
    return out


def place_by_rank(
    ledger: Ledger,
    tree: RankTree,
    keys: Tensor,
    entering: Tensor | None,
    freed: Tensor | None,
    recent: Recent | None,
    column: Tensor,
    groups: Tensor | None,
    drops: Tensor | None,
) -> Tensor:
    count = keys.numel()
    out = ledger.vouched["placed"] = empty(count)
    ranks = tree.address, len(tree.keys), tree.group_count
    rows = keys.data_ptr(), keys.dtype is torch.float64, at(entering), at(freed)
    newest = (0, 0, 0) if recent is None else (recent.count, at(recent.slots), at(column))
    shares = at(groups), at(drops)
    _ranks.place_by_rank(ledger.address, *ranks, *rows, *newest, *shares, out.data_ptr(), count)
    return out


def fair_drops(ledger: Ledger, counts: Tensor, values: Tensor, groups: Tensor) -> Tensor:
    size, given = counts.numel(), (groups.data_ptr(), groups.numel())
    drops, drops_at = ledger.reused["drops", size]
    held = counts.data_ptr(), values.data_ptr()
    _ranks.fair_drops(ledger.capacity, *held, size - 1, *given, drops_at)
    return drops


def advance(ledger: Ledger, recent: Recent, slots: Tensor) -> Tensor:
    count = slots.numel()
    out, out_at = ledger.reused["advanced", 3 * count]
    state = recent.count, recent.slots.data_ptr(), recent.flags.data_ptr()
    _groups.advance(ledger.address, *state, slots.data_ptr(), out_at, count)
    return out


def assign_groups(
    counts: Tensor, values: Tensor, given: Tensor, real: Tensor | None
) -> tuple[Tensor, Tensor]:
    count, size = given.numel(), counts.numel()
    out, new_counts, new_values = empty(count), array.array("q", bytes(8 * size)), empty(size)
    state = counts.data_ptr(), values.data_ptr(), new_counts.buffer_info()[0], new_values.data_ptr()
    _groups.assign_groups(*state, size - 1, given.data_ptr(), at(real), out.data_ptr(), count)
    return out, new_values


def regroup(
    ledger: Ledger,
    counts: Tensor,
    values: Tensor,
    groups: Tensor,
    slots: Tensor,
    given: Tensor,
    gate: Tensor | None,
) -> None:
    state = counts.data_ptr(), values.data_ptr(), counts.numel() - 1, groups.data_ptr()
    _groups.regroup(ledger.address, *state, at(slots), at(given), at(gate), slots.numel())
