"""Steps that wait for their windows to close."""

from torch import Tensor

from rlblocks.kernels import torch_kernels
from rlblocks.kernels.numba_kernels.outputs import empty, room_for_window
from rlblocks.kernels.numba_loops import waiting as waiting_loops
from rlblocks.kernels.numba_loops.pointers import Entries
from rlblocks.kernels.structures import Ledger, Reach
from rlblocks.storage.arrays import Storage

_waiting = Entries(waiting_loops)


def closing_windows(
    ledger: Ledger,
    reach: Reach,
    positions: Tensor,
    ends: Tensor,
    mask: Tensor | None,
    stream_count: int,
    cut: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    rules = reach.after, reach.shortest, reach.short_episodes, reach.stride
    steps = positions.data_ptr(), ends.data_ptr(), positions.numel(), cut
    found = _waiting.closing_windows(*rules, *steps, 0, 0)
    closers, backs = ledger.reused["closers", found], ledger.reused["backs", found]
    _waiting.closing_windows(*rules, *steps, closers[1], backs[1])
    return closers[0], backs[0], None


def waiting_window(
    ledger: Ledger,
    reach: Reach,
    streams: Tensor,
    follows: Tensor,
    positions: Tensor,
    closers: Tensor,
    backs: Tensor,
    base: int,
    depth: int,
) -> Tensor:
    count, width, before = closers.numel(), reach.width, reach.burn_in + reach.before
    out, out_at = room_for_window(ledger.reused, width, count)
    rows = map(Tensor.data_ptr, (streams, follows, positions, closers, backs))
    _waiting.waiting_window(before, width, *rows, count, base, depth, out_at)
    return out


def keep_waiting(
    storage: Storage, streams: Tensor, positions: Tensor, base: int, depth: int
) -> None:
    if not storage.all_tensors:
        return torch_kernels.keep_waiting(storage, streams, positions, base, depth)
    rows = streams.data_ptr(), positions.data_ptr(), positions.numel(), base, depth
    for rows_at, width in storage.blocks:
        _waiting.keep_waiting(rows_at, width, *rows)


def spread_ids(ids: Tensor, places: Tensor, step: int, base: int, count: int) -> Tensor:
    out, id_count = empty(count), ids.numel()
    places_at = places.data_ptr() + 8 * id_count * (step % places.shape[0])
    _waiting.spread_ids(ids.data_ptr(), places_at, id_count, base, out.data_ptr(), count)
    return out
