"""Sum trees in Triton: one launch a level for an update, and three for an unstratified draw.

Everything else, and what each function does, is as in `torch_kernels`.
"""

from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels import triton_programs as programs
from rlblocks.kernels.structures import GOLDEN, Ledger, SumTree, wrap
from rlblocks.kernels.torch_kernels import *  # noqa: F403
from rlblocks.kernels.torch_kernels import vouch

NAME = "triton"

_NODES_A_PROGRAM = 8  # each with all its children
_ENTRIES_A_PROGRAM = 128


def fan_out(leaves: int, device: torch.device) -> int:  # type: ignore[no-redef]
    """A power of two, as Triton's blocks are: three levels hold two million leaves."""
    return 128


def _launch(program: Any, batch: Tensor, block: int, *arguments: Any, **constants: Any) -> None:
    """Runs `program` over the entries of `batch`, `block` at a time."""
    count = batch.shape[0]
    with torch.cuda.device_of(batch):  # Triton launches on the current device, not the tensors'
        program[(-(-count // block),)](*arguments, count, BLOCK=block, **constants)


def weigh(  # type: ignore[no-redef]
    tree: SumTree, slots: Tensor, gate: Tensor | None, alpha: float, eps: float, unit: float
) -> None:
    slots, sums = slots.contiguous(), tree.sums
    leaves = sums[0], slots, tree.values, gate, alpha, eps, unit, tree.count
    _launch(programs.set_leaves, slots, _ENTRIES_A_PROGRAM, *leaves)
    minima = [sums[0], *tree.minima] if tree.minima else [None] * len(sums)
    for level in range(1, len(sums)):
        arrays = sums[level], sums[level - 1], minima[level], minima[level - 1]
        parents = *arrays, slots, tree.fan_out**level
        _launch(programs.set_parents, slots, _NODES_A_PROGRAM, *parents, FAN_OUT=tree.fan_out)


def _draw_leaves(
    ledger: Ledger, tree: SumTree, count: int, stratified: bool
) -> tuple[Tensor, Tensor]:
    """Slots and their masses. The stream of random numbers is not yet advanced."""
    slots, masses, parts = ledger.ids.new_empty(count), tree.sums[0].new_empty(count), None
    if stratified:
        _launch(programs.set_keys, slots, _ENTRIES_A_PROGRAM, slots, ledger.draws)
        parts = slots.argsort(stable=True)
    arguments = tuple(tree.sums[::-1]), ledger.draws, parts, slots, masses
    _launch(programs.draw_leaves, slots, _NODES_A_PROGRAM, *arguments, FAN_OUT=tree.fan_out)
    return slots, masses


def draw_slots(  # type: ignore[no-redef]
    ledger: Ledger, tree: SumTree, count: int, stratified: bool
) -> Tensor:
    slots = _draw_leaves(ledger, tree, count, stratified)[0]
    ledger.draws.add_(wrap(count * GOLDEN))
    return vouch(ledger, "slots", slots)


def draw(  # type: ignore[no-redef]
    ledger: Ledger, tree: SumTree, count: int, stratified: bool, beta: Tensor | float
) -> tuple[Tensor, Tensor]:
    slots, masses = _draw_leaves(ledger, tree, count, stratified)
    beta = beta if isinstance(beta, Tensor) else masses.new_full((), beta)
    least = (tree.minima[-1] if tree.minima else masses).min()
    weights = ledger.shared.one.new_empty(count)
    _launch(
        programs.set_weights, slots, _ENTRIES_A_PROGRAM, weights, masses, least, beta, ledger.draws
    )
    torch.autograd.graph.increment_version(ledger.draws)  # which that kernel has advanced
    return vouch(ledger, "slots", slots), vouch(ledger, "weights", weights)
