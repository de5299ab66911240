"""Bad values that a device counts, because raising on them would stall it."""

import torch
from torch import Tensor

from rlblocks.storage.memory import zeros

KINDS = {
    "priority": "priorities that were NaN, infinite, negative or beyond their alpha were left out",
    "empty": "samples were taken when nothing was drawable, and had weights of 0",
    "slot": "slots or weights from a block were out of range or not drawable, and were left out",
    "stream": "rows had a stream outside 0 .. max_streams - 1",
    "task": "rows had a task beyond max_tasks, and were left out",
    "frame": "steps had an obs other than the previous next_obs, and began a new episode",
    "interleaved": "calls had steps of several environments on one stream; pass streams=",
    "length": "ragged rows had a length outside their width, and were stored empty",
    "short": "episodes were shorter than a slice, and are never drawn; pass ends=",
}


class Faults:
    def __init__(self, device: torch.device) -> None:
        self.counts = {kind: zeros((), torch.int64, device) for kind in KINDS}

    def count(self, kind: str, bad: Tensor, mask: Tensor | None = None) -> None:
        bad = bad if mask is None else bad & mask
        self.counts[kind].add_(bad.sum() if bad.ndim else bad)

    def report(self) -> str:
        """What was counted, or an empty string. Waits for the device."""
        counts = torch.stack(list(self.counts.values())).tolist()
        return "; ".join(
            f"{n:,} {text}" for n, text in zip(counts, KINDS.values(), strict=True) if n
        )

    def collect(self) -> str:
        """As `report`, and starts counting again."""
        report = self.report()
        for count in self.counts.values():
            count.zero_()
        return report
