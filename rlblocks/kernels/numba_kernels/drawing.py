"""Random numbers, sum trees and sets of slots."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from rlblocks.kernels.numba_kernels.outputs import FLOAT, INT, REAL, at, empty, lent
from rlblocks.kernels.numba_loops import checks, common, randomness, sets, sums
from rlblocks.kernels.numba_loops.pointers import Entries
from rlblocks.kernels.structures import UNKNOWN, WELL_FORMED, Ledger, SlotSet, SumTree

_MOST_ONES = 2**16
_ones = functools.lru_cache(8)(functools.partial(np.ones, dtype=FLOAT))
_checks, _random, _sets, _sums = map(Entries, (checks, randomness, sets, sums))


def fan_out(leaves: int) -> int:
    return common.WIDTH


def vouch(ledger: Ledger, kind: str, tensor: Tensor) -> Tensor:
    ledger.vouched[kind] = tensor
    return tensor


def trust(ledger: Ledger, kind: str, tensor: Any) -> int:
    """Here a check of the values costs less than knowing that nothing has written to them."""
    return WELL_FORMED if ledger.vouched.pop(kind, ledger) is tensor else UNKNOWN


def first_outside(values: Tensor, least: float, most: float) -> int:
    dtype = values.dtype
    if dtype is torch.int64:
        return _checks.first_int_outside(values.data_ptr(), values.numel(), least, most)
    double = dtype is torch.float64
    return _checks.first_real_outside(values.data_ptr(), double, values.numel(), least, most)


def first_bad_draw(ledger: Ledger, drawable: Tensor | None, slots: Tensor, weights: Tensor) -> int:
    drawable_at = 0 if drawable is None else drawable.data_ptr()
    return _checks.first_bad_draw(
        ledger.address, drawable_at, slots.data_ptr(), weights.data_ptr(), slots.numel()
    )


def copy_reals(values: Tensor, dtype: torch.dtype) -> Tensor:
    count, was_double, double = (
        values.numel(),
        values.dtype is torch.float64,
        dtype is torch.float64,
    )
    out = empty(count, REAL if double else FLOAT)
    _checks.copy_reals(values.data_ptr(), was_double, out.data_ptr(), double, count)
    return out


def random(ledger: Ledger, count: int) -> Tensor:
    out = empty(count, REAL)
    _random.random(ledger.address, out.data_ptr(), count)
    return out


def arrival_random(ledger: Ledger, salt: int, count: int) -> Tensor:
    out = empty(count, REAL)
    _random.arrival_random(ledger.address, salt, out.data_ptr(), count)
    return out


def random_slots(ledger: Ledger, count: int) -> Tensor:
    out = lent(ledger, "slots", count, INT)
    _random.random_slots(ledger.address, out[1], count)
    return out[0]


def random_drawable(ledger: Ledger, drawable: SlotSet, count: int) -> Tensor:
    out, work = lent(ledger, "slots", count, INT), ledger.reused["misses", 3, count]
    _sets.random_members(ledger.address, drawable.address, work[1], out[1], count)
    return out[0]


def shuffled_slots(ledger: Ledger, progress: Tensor, count: int) -> Tensor:
    out, rounds = empty(count), ledger.capacity.bit_length() + 16
    _random.shuffled_slots(ledger.address, progress.data_ptr(), rounds, out.data_ptr(), count)
    return out


def shuffled_members(
    ledger: Ledger, members: SlotSet, progress: Tensor, count: int, one_epoch: bool
) -> Tensor:
    out, rounds = empty(count), ledger.capacity.bit_length() + 16
    given = ledger.address, members.address, progress.data_ptr(), rounds
    _sets.shuffled_members(*given, out.data_ptr(), count, one_epoch)
    return out


def mark_held(ledger: Ledger, members: SlotSet, slots: Tensor, held: bool) -> None:
    _sets.mark_held(ledger.address, members.address, slots.data_ptr(), slots.numel(), held)


def mark_flagged(
    ledger: Ledger,
    members: SlotSet,
    slots: Tensor,
    flags: Tensor,
    wanted: bool,
    drawable: Tensor | None,
) -> None:
    given = slots.data_ptr(), slots.numel(), flags.data_ptr(), wanted, at(drawable)
    _sets.mark_flagged(ledger.address, members.address, *given)


def random_members(ledger: Ledger, members: SlotSet, count: int) -> Tensor:
    out, work = empty(count), ledger.reused["misses", 3, count]
    _sets.random_members(ledger.address, members.address, work[1], out.data_ptr(), count)
    return out


def mix_in(ledger: Ledger, members: SlotSet, slots: Tensor, share: float) -> Tensor:
    count = slots.numel()
    out, work = empty(count), ledger.reused["misses", 3, count]
    given = work[1], slots.data_ptr(), share
    _sets.mix_in(ledger.address, members.address, *given, out.data_ptr(), count)
    return out


def newest_in_ring(ledger: Ledger, members: SlotSet | None, ranks: Tensor) -> Tensor:
    out, set_at = empty(ranks.shape), 0 if members is None else members.address
    _sets.newest_in_ring(ledger.address, set_at, ranks.data_ptr(), out.data_ptr(), ranks.numel())
    return out


def weigh(
    tree: SumTree,
    slots: Tensor,
    values: Tensor | None,
    gate: Tensor | None,
    alpha: float,
    eps: float,
) -> None:
    _sums.weigh(
        tree.address,
        tree.depth,
        bool(tree.minima),
        tree.count,
        slots.data_ptr(),
        slots.numel(),
        0 if values is None else values.data_ptr(),
        0 if gate is None else gate.data_ptr(),
        alpha,
        eps,
    )


def total(tree: SumTree) -> float:
    return _sums.total(tree.address, tree.depth)


def find(tree: SumTree, fractions: Tensor) -> Tensor:
    count = fractions.numel()
    out = empty(count)
    _sums.find(tree.address, tree.depth, fractions.data_ptr(), out.data_ptr(), count)
    return out


def spread(ledger: Ledger, count: int, stratified: bool) -> Tensor:
    out = empty(count, REAL)
    _sums.spread(ledger.address, stratified, out.data_ptr(), count)
    return out


def probabilities(tree: SumTree, slots: Tensor) -> Tensor:
    out, given = empty(slots.shape, REAL), (tree.address, tree.depth, tree.count)
    _sums.probabilities(*given, slots.data_ptr(), out.data_ptr(), slots.numel())
    return out


def draw(
    ledger: Ledger, tree: SumTree, count: int, stratified: bool, beta: Tensor
) -> tuple[Tensor, Tensor]:
    slots = lent(ledger, "slots", count, INT)
    weights = ledger.vouched["weights"] = from_numpy(np.empty(count, FLOAT))
    work = ledger.reused["fractions", count]
    _sums.draw(
        ledger.address,
        tree.address,
        tree.depth,
        bool(tree.minima),
        stratified,
        beta.data_ptr(),
        work[1],
        slots[1],
        weights.data_ptr(),
        count,
    )
    return slots[0], weights


def ones(ledger: Ledger, count: int) -> Tensor:
    return from_numpy(_ones(count).copy() if count <= _MOST_ONES else np.ones(count, FLOAT))


def repeat_highest(ledger: Ledger, highest: Tensor, count: int) -> Tensor:
    out = lent(ledger, "priorities", count, REAL)
    _sums.repeat(highest.data_ptr(), out[1], count)
    return out[0]
