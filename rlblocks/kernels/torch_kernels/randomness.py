"""Random numbers, uniform slots and shuffles."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.checks import is_capturing
from rlblocks.kernels.structures import GOLDEN, Ledger, wrap
from rlblocks.kernels.torch_kernels.checks import vouch
from rlblocks.storage.devices import release_later


def _mix(ledger: Ledger, bits: Tensor) -> Tensor:
    shifts, factors = ledger.shared.shifts, ledger.shared.factors
    bits = (bits >> shifts[0]).bitwise_xor_(bits).mul_(factors[0])
    return (bits >> shifts[1]).bitwise_xor_(bits).mul_(factors[1])


def _unit(ledger: Ledger, bits: Tensor) -> Tensor:
    return torch.add(
        ledger.shared.half, _mix(ledger, bits) >> ledger.shared.shifts[2], alpha=2.0**-53
    )


def _stepped(ledger: Ledger, start: Tensor, numbers: Tensor) -> Tensor:
    """`start + numbers * GOLDEN`. Inductor would fold a constant into an index, which overflows."""
    return torch.addcmul(start, numbers, ledger.shared.golden)


def random(ledger: Ledger, count: int) -> Tensor:
    """The next `count` numbers of the table's stream: float64 in [0, 1)."""
    if ledger.looks_ahead:
        return random_pairs(ledger, count)[0]
    bits = _stepped(ledger, ledger.draws, ledger.ramp(count))
    ledger.draws.add_(wrap(count * GOLDEN))
    return _unit(ledger, bits)


def random_pairs(ledger: Ledger, count: int) -> tuple[Tensor, Tensor]:
    """What `random` gives, and as many independent numbers.

    A GPU makes thousands in as many launches as one, so those of later calls are made too.
    """
    if not ledger.looks_ahead or is_dynamo_compiling() or is_capturing():
        ledger.looks_ahead, numbers = False, _next_pairs(ledger, count)
    else:
        numbers, version = ledger.upcoming or (ledger.draws, -1)
        if version != ledger.draws._version or numbers.shape[1] < count:
            release_later(numbers)
            with torch.inference_mode(False):
                numbers = _next_pairs(ledger, max(count, ledger.shared.pairs.shape[1]))
    ledger.draws.add_(wrap(count * GOLDEN))
    if ledger.looks_ahead:
        ledger.upcoming = numbers[:, count:], ledger.draws._version
    return numbers[0, :count], numbers[1, :count]


def _next_pairs(ledger: Ledger, count: int) -> Tensor:
    steps = ledger.shared.pairs[:, :count]
    if steps.shape[1] < count:
        steps = _stepped(ledger, ledger.shared.salts, ledger.ramp(count))
    return _unit(ledger, steps + ledger.draws)


def random_order(ledger: Ledger, count: int) -> tuple[Tensor, Tensor]:
    """What `random` gives, and `0 .. count - 1` in an order that is independent of that."""
    numbers, keys = random_pairs(ledger, count)
    return numbers, keys.argsort(stable=True)


def hashed(ledger: Ledger, salt: int, numbers: Tensor) -> Tensor:
    """One number in [0, 1) for each of `numbers`, the same whenever it is asked for."""
    return _unit(ledger, _stepped(ledger, ledger.key + salt, numbers))


def arrival_random(ledger: Ledger, salt: int, count: int) -> Tensor:
    """A number in [0, 1) for each of the next rows, the same however the calls were split."""
    return vouch(ledger, "priorities", hashed(ledger, salt, ledger.ramp(count) + ledger.arrived))


def random_slots(ledger: Ledger, count: int) -> Tensor:
    return vouch(ledger, "slots", (random(ledger, count) * ledger.size).long())


def shuffled_slots(ledger: Ledger, progress: Tensor, count: int) -> Tensor:
    """The next slots of a shuffle, and of new shuffles after it. `progress` is advanced.

    `progress` holds the epoch, the slots yielded in it, and its size.
    """
    epoch, done, size = progress.unbind()
    left = torch.where(size > ledger.size, 0, size - done).clamp(min=0)
    beyond = ledger.ramp(count) - left
    held = ledger.size.clamp(min=1)
    epochs = torch.where(beyond < 0, epoch, epoch + 1 + beyond // held)
    sizes = torch.where(beyond < 0, size, held)
    slots = torch.where(beyond < 0, size + beyond, beyond % held)
    progress.copy_(torch.stack([epochs[-1], slots[-1] + 1, sizes[-1]]))
    return shuffle(ledger, slots, epochs, sizes)


def shuffle(ledger: Ledger, slots: Tensor, epochs: Tensor, sizes: Tensor) -> Tensor:
    """Where each position goes, by swap-or-not, which needs no stored order and takes any size."""
    key = _mix(ledger, _stepped(ledger, ledger.key, epochs))
    for _ in range(ledger.capacity.bit_length() + 16):
        key = key + GOLDEN
        bits = _mix(ledger, key)
        partner = ((bits >> 8) - slots) % sizes
        slots = torch.where(_mix(ledger, torch.maximum(slots, partner) + bits) < 0, partner, slots)
    return slots
