"""Finding rows that are equal or near."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlblocks.kernels import torch_kernels
from rlblocks.kernels.numba_kernels.outputs import REAL, at, empty
from rlblocks.kernels.numba_loops import chains as chain_loops
from rlblocks.kernels.numba_loops import rarity as rarity_loops
from rlblocks.kernels.numba_loops.pointers import Entries
from rlblocks.kernels.structures import PROBES, Compared, HashChains, Ledger

_MOST_PAIRED = 256  # newcomers: for more, sorting is faster than comparing each pair
_LONGEST = 256  # vectors: for longer ones, a matrix product is faster
_chains, _rarity = map(Entries, (chain_loops, rarity_loops))


def new_chains(ledger: Ledger) -> HashChains | None:
    return HashChains(ledger.capacity, ledger.device)


def rehash(
    ledger: Ledger, chains: HashChains, slots: Tensor, column: Tensor, new: Tensor | None
) -> None:
    given = slots.data_ptr(), slots.numel(), column.data_ptr(), at(new)
    _chains.rehash(ledger.address, chains.address, *given)


def look_up(ledger: Ledger, chains: HashChains, column: Tensor, keys: Tensor) -> Tensor:
    out, given = empty(keys.shape), (column.data_ptr(), keys.data_ptr())
    _chains.look_up(ledger.address, chains.address, *given, out.data_ptr(), keys.numel())
    return out


def merge_alike(
    ledger: Ledger,
    chains: HashChains,
    held_keys: Tensor,
    column: Tensor,
    keys: Tensor,
    own: Tensor | None,
    mask: Tensor | None,
    add: bool,
) -> Tensor:
    count = keys.numel()
    if count > _MOST_PAIRED:
        twins = look_up(ledger, chains, held_keys, keys)
        return torch_kernels.combine_alike(column, twins, keys, own, mask, add)
    out = ledger.vouched["priorities"] = empty(count, REAL)
    held = ledger.address, chains.address, held_keys.data_ptr(), column.data_ptr()
    double = own is None or own.dtype is torch.float64
    _chains.merge_alike(*held, keys.data_ptr(), at(own), double, add, out.data_ptr(), count)
    return out


def evenly_spaced(ledger: Ledger, offsets: Tensor, count: int) -> Tensor:
    out, out_at = ledger.reused["spaced", count]
    _rarity.evenly_spaced(ledger.address, offsets.data_ptr(), out_at, count)
    return out


def rarity(
    ledger: Ledger,
    chains: HashChains,
    held_hashes: Tensor,
    compared: Compared,
    distance: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    vectors, hashes, _, step, slots, others, places = compared
    (count, length), sampled = vectors.shape, slots.numel()
    if count > _MOST_PAIRED:
        return torch_kernels.rarity(ledger, chains, held_hashes, compared, distance)
    out, held = empty(count, REAL), (ledger.address, chains.address, held_hashes.data_ptr())
    if distance is not None or length > _LONGEST:
        _rarity.count_twins(*held, hashes.data_ptr(), count, step > 0, out.data_ptr())
        return torch_kernels.rarity_given_twins(ledger, out, held_hashes, compared, distance)
    ledger.vouched["priorities"] = out
    work = ledger.reused["sample", ((length + 5) * (count + sampled) + PROBES + 1) // 2]
    rows = vectors.data_ptr(), hashes.data_ptr(), count, step
    sample = slots.data_ptr(), others.data_ptr(), 4 * others.stride(0), places.data_ptr(), sampled
    _rarity.rarity(*held, *rows, *sample, length, work[1], out.data_ptr())
    return out
