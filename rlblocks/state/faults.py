"""Bad values that a device counts, because raising on them would stall it.

Now and then a call starts a copy of the counts to the host, and a later one raises for what it has.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks.checks import warn
from rlblocks.state.time_fields import TimeFields
from rlblocks.storage.memory import zeros

KINDS = {
    "priority": "priorities that were NaN, infinite, negative or beyond their alpha were left out",
    "empty": "samples were taken when nothing was drawable, and had weights of 0",
    "slot": "slots or weights from a block were out of range or not drawable, and were left out",
    "stream": "rows had a stream outside 0 .. max_streams - 1",
    "task": "rows had a task beyond max_tasks, and were left out",
    "frame": "",  # a gap between two steps, which only warns
    "interleaved": "calls had steps of several environments on one stream; pass streams=",
    "length": "ragged rows had a length outside their width, and were stored empty",
    "short": "episodes were shorter than a slice, and are never drawn; pass ends=",
    "changed": "ring_slots were changed in place, which a compiled step ignores; change a copy",
    "room": "rows had a stream that no call before the compiled step had, and so had no room",
}
_ROWS = {kind: row for row, kind in enumerate(KINDS)}
_LANES = 1024  # a kind's count is the sum of so many, so that adding to it needs no reduction
_CALLS_A_COPY = 8


class Faults:
    def __init__(self, device: torch.device, time: TimeFields) -> None:
        self._device, self._time, self._warned = device, time, False
        shape = len(KINDS), 1 if device.type == "cpu" else _LANES
        self.lanes = zeros(shape, torch.float64, device)
        self._told = np.zeros(len(KINDS), np.int64)
        self._calls, self._copying = 0, False
        with torch.inference_mode(False):
            pinned = device.type == "cuda"
            self._copy = torch.empty(shape, dtype=torch.float64, device="cpu", pin_memory=pinned)

    def count(self, kind: str, bad: Tensor, mask: Tensor | None = None) -> None:
        bad, row = (bad if mask is None else bad & mask).reshape(-1), _ROWS[kind]
        if bad.shape[0] > self.lanes.shape[1]:
            bad = bad.sum(0, keepdim=True)
        if is_dynamo_compiling():  # where, for floats, this joins the kernel that finds them
            lanes = torch.arange(bad.shape[0], device=bad.device)
            self.lanes.index_put_((torch.full_like(lanes, row), lanes), bad.double(), True)
        else:
            self.lanes[row, : bad.shape[0]].add_(bad)

    def untold(self) -> dict[str, int]:
        """By kind, how many nobody has heard of. Waits for the device."""
        return dict(zip(KINDS, (self._totals() - self._told).tolist(), strict=True))

    def report(self) -> str:
        """The errors among those, or an empty string."""
        return _errors(self.untold())

    def check(self, wait: bool = True) -> None:
        """Raises `ValueError` for them, once. Without `wait`, for those that the host has seen."""
        if wait or self._device.type == "cpu":
            self._tell(self._totals(), "")
        else:
            self.look("")

    def look(self, remark: str = " (in earlier calls; this one did nothing)") -> None:
        """Tells of the counts if they have arrived, and now and then sends for new ones."""
        copy = self._copy.numpy()
        if self._copying:
            if copy.min() < 0:
                return
            self._copying = False
            self._tell(copy.sum(1).astype(np.int64), remark)
        self._calls += 1
        if self._calls % _CALLS_A_COPY == 0 and not self.lanes.is_meta:
            copy.fill(-1)  # which no count is
            self._copy.copy_(self.lanes, non_blocking=True)
            self._copying = True

    def loaded(self, counts: Mapping[str, int]) -> list[tuple[Tensor, int]]:
        """Tensors, each with the number to fill it with, so that `counts` are untold."""
        self._copying = False
        totals = [int(self._told[row]) + counts.get(kind, 0) for kind, row in _ROWS.items()]
        return [(self.lanes, 0), *zip(self.lanes[:, 0], totals, strict=True)]

    def warn_of_gap(self) -> None:
        if not self._warned:
            time = self._time
            warn(
                f"a step's {time.obs!r} is not the previous step's {time.next_obs!r}, so it begins "
                "a new episode, and the earlier one is cut as by a time limit. After a reset call "
                "end_episode, and give each environment its own number in streams=. If the two "
                "differ on purpose, pass time_fields=TimeFields(continuous=False)"
            )
            self._warned = True

    def _totals(self) -> np.ndarray:
        return self.lanes.sum(1).long().cpu().numpy()

    def _tell(self, totals: np.ndarray, remark: str) -> None:
        new = dict(zip(KINDS, (totals - self._told).tolist(), strict=True))
        self._told = np.maximum(self._told, totals)
        errors = _errors(new)
        if errors:
            self._told[_ROWS["frame"]] -= max(new["frame"], 0)  # left for the next look
            raise ValueError(f"on {self._device}, {errors}{remark}")
        if new["frame"] > 0:
            self.warn_of_gap()


def _errors(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{n:,} {KINDS[kind]}" for kind, n in counts.items() if n > 0 and KINDS[kind])
