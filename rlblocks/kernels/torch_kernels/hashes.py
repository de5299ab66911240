"""Hashes of rows, and finding rows by such a key."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.kernels.structures import GOLDEN, MIX_1, MIX_2, HashChains, Ledger
from rlblocks.kernels.torch_kernels.checks import vouch
from rlblocks.storage.indexing import lexical_order, put, take
from rlblocks.storage.inputs import as_rows, as_tensor

_WORDS_AT_ONCE = 2**18


def _split_mix(bits: Tensor) -> Tensor:
    """SplitMix64's output function. The masks make torch's shifts unsigned."""
    for shift, factor in (30, MIX_1), (27, MIX_2):
        bits = (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1).bitwise_xor_(bits).mul_(factor)
    return (bits >> 31).bitwise_and_(2**33 - 1).bitwise_xor_(bits)


def hash_rows(ledger: Ledger, values: list[Any], count: int) -> Tensor:
    """float64 `[count]` below 2**53, of tensors or contiguous arrays that have `count` rows.

    This is tabulation hashing (Zobrist; Patrascu and Thorup, 2012): the sum of a random number for
    each word of 8 bytes at its place. That number is the place-th of a SplitMix64 stream, which
    the word seeds. Each value is filled with zeros to whole words.
    """
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            (value,), _ = as_rows("a key", (value,), ledger.device)
        value = as_tensor(value, ledger.device)
        value = value.reshape(count, value.numel() // max(count, 1))
        if value.numel():
            data = value.to(torch.uint8) if value.dtype == torch.bool else _bytes(value)
            parts += data, data.new_zeros(count, -data.shape[1] % 8)
    if not parts:
        return ledger.shared.half.new_zeros(count)
    words = torch.cat(parts, 1).view(torch.int64)
    places = (ledger.ramp(words.shape[1]) + 1) * ledger.shared.golden
    sums = [
        _split_mix(_split_mix(part + GOLDEN).add_(places)).sum(1)
        for part in words.split(1 + _WORDS_AT_ONCE // words.shape[1])
    ]
    return vouch(ledger, "priorities", ((torch.cat(sums) >> 11) & (2**53 - 1)).double())


def _bytes(value: Tensor) -> Tensor:
    return value.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def rehash(ledger: Ledger, chains: HashChains, slots: Tensor, keys: Tensor | None) -> None:
    """Files `slots` under their keys, after writing any new `keys`."""
    if keys is not None:
        put(chains.keys, slots, keys)
    if chains.linked:
        chains.stale.fill_(1)


def look_up(ledger: Ledger, chains: HashChains, keys: Tensor) -> Tensor:
    """The slot of the newest held row with each of `keys`, or -1."""
    arrivals, keys = ledger.arrivals[:-1], keys.double()
    held = chains.keys[:-1].masked_fill(arrivals < 0, torch.inf)
    order = lexical_order(held, arrivals)
    slots = take(order, (torch.searchsorted(take(held, order), keys, right=True) - 1).clamp(min=0))
    return torch.where((take(held, slots) == keys) & (take(arrivals, slots) >= 0), slots, -1)


def merge_alike(
    ledger: Ledger,
    chains: HashChains,
    column: Tensor,
    keys: Tensor,
    own: Tensor | None,
    mask: Tensor | None,
    add: bool,
) -> Tensor:
    """For each newcomer, the sum or else the maximum of `own` (1 if `None`) over those with its
    key, and of `column` at the newest held row that has it."""
    twins, keys = look_up(ledger, chains, keys), keys.double()
    keys = keys if mask is None else keys.masked_fill(~mask, torch.inf)
    ordered, order = keys.sort(stable=True)
    last = take(order, torch.searchsorted(ordered, keys, right=True) - 1)
    own = torch.ones_like(keys) if own is None else own.double().view(-1)
    own = take(own.scatter_reduce(0, last, own, "sum" if add else "amax", include_self=False), last)
    held = take(column, twins.clamp(min=0))
    return torch.where(twins >= 0, own + held if add else own.maximum(held), own)


def count_twins(
    ledger: Ledger, chains: HashChains, keys: Tensor, mask: Tensor | None, newcomers: bool
) -> Tensor:
    """int64 `[n]`: how many other rows have each of `keys`, which are not negative.

    They are the keys of held rows, or of `newcomers`, which count for each other.
    """
    among = chains.keys[:-1].masked_fill(ledger.arrivals[:-1] < 0, -1)
    if newcomers:
        among = torch.cat([among, keys if mask is None else keys.masked_fill(~mask, -1)])
    ordered = keys.sort().values
    places = torch.searchsorted(ordered, among).clamp_(max=len(ordered) - 1)
    found = (take(ordered, places) == among).long()
    totals = torch.zeros_like(ordered, dtype=torch.int64).index_add_(0, places, found)
    return take(totals, torch.searchsorted(ordered, keys)).sub_(1).clamp_(min=0)
