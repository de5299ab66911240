"""Sum trees in Triton: one launch a level for an update, and three for a whole draw.

Everything else, and what each function does, is as in `torch_kernels`.
"""

from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels import triton_programs as programs
from rlblocks.kernels.structures import Ledger, SumTree
from rlblocks.kernels.torch_kernels import *  # noqa: F403
from rlblocks.kernels.torch_kernels import vouch

NAME = "triton"

_NODES_A_PROGRAM = 8  # each with all its children
_ENTRIES_A_PROGRAM = 128


def fan_out(leaves: int) -> int:  # type: ignore[no-redef]
    """A power of two, as Triton's blocks are: three levels hold two million leaves."""
    return 128


def _launch(program: Any, batch: Tensor, block: int, *arguments: Any, **constants: Any) -> None:
    """Runs `program` over the entries of `batch`, `block` at a time."""
    count = batch.shape[0]
    with torch.cuda.device_of(batch):  # Triton launches on the current device, not the tensors'
        program[(-(-count // block),)](*arguments, count, BLOCK=block, **constants)


def weigh(  # type: ignore[no-redef]
    tree: SumTree,
    slots: Tensor,
    values: Tensor | None,
    gate: Tensor | None,
    alpha: float,
    eps: float,
) -> None:
    slots, sums = slots.contiguous(), tree.sums
    leaves = sums[0], slots, values, gate, alpha, eps, tree.count
    _launch(programs.set_leaves, slots, _ENTRIES_A_PROGRAM, *leaves)
    minima = [sums[0], *tree.minima] if tree.minima else [None] * len(sums)
    for level in range(1, len(sums)):
        arrays = sums[level], sums[level - 1], minima[level], minima[level - 1]
        parents = *arrays, slots, tree.fan_out**level
        _launch(programs.set_parents, slots, _NODES_A_PROGRAM, *parents, FAN_OUT=tree.fan_out)


def find(tree: SumTree, fractions: Tensor) -> Tensor:  # type: ignore[no-redef]
    slots = fractions.new_empty(fractions.shape[0], dtype=torch.int64)
    arguments = tuple(tree.sums[::-1]), fractions.contiguous(), slots
    _launch(programs.find_leaves, slots, _NODES_A_PROGRAM, *arguments, FAN_OUT=tree.fan_out)
    return slots


def draw(  # type: ignore[no-redef]
    ledger: Ledger, tree: SumTree, count: int, stratified: bool, beta: Tensor
) -> tuple[Tensor, Tensor]:
    slots, masses = ledger.ids.new_empty(count), tree.sums[0].new_empty(count)
    arguments = tuple(tree.sums[::-1]), ledger.draws, slots, masses
    constants = {"STRATIFIED": stratified, "FAN_OUT": tree.fan_out}
    _launch(programs.draw_leaves, slots, _NODES_A_PROGRAM, *arguments, **constants)
    least = (tree.minima[-1] if tree.minima else masses).min()
    weights = ledger.shared.one.new_empty(count)
    _launch(
        programs.set_weights, slots, _ENTRIES_A_PROGRAM, weights, masses, least, beta, ledger.draws
    )
    return vouch(ledger, "slots", slots), vouch(ledger, "weights", weights)
