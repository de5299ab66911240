"""A state of format 1, brought to format 2.

Format 1 linked a step to the one before it by the `gap` between their arrivals, and kept a whole
ring of waiting steps for every stream.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlblocks.checkpoint.blocks import ON_WRITE, SEGMENTS
from rlblocks.kernels.streams import ENDED, POSITION, ring_places
from rlblocks.kernels.torch_kernels import rank_runs
from rlblocks.storage.indexing import take


def upgraded_blocks(state: Mapping[str, Any]) -> dict[str, str]:
    blocks = dict(state["blocks"])
    slicing = r"Slicing\(length=(\d+), pad=(\w+), burn_in=(\d+)\)"
    blocks["readers"] = re.sub(slicing, _slice, blocks["readers"])
    if state["marks"] and blocks["layout"] == ON_WRITE:
        blocks["layout"] = SEGMENTS
    return blocks


def upgraded(state: Mapping[str, Any], depth: int) -> dict[str, Any]:
    """`depth` is how many steps of a stream wait at most. The rows stay in their file."""
    old = state["streams"]
    newest = _host(old["newest"])
    streams = {
        "newest": newest,
        "length": torch.zeros_like(newest),
        "steps": torch.zeros_like(newest),
    }
    marks: dict[str, Any] = {}
    waiting: dict[Any, Any] = {}
    if state["marks"]:
        marks, arrivals = _links(state), _host(state["arrivals"])
        if "open" in old:
            slots, held = _find(arrivals, _host(old["open"]))
            lengths = torch.where(
                held, take(torch.cat([marks["positions"], newest[:1]]), slots) + 1, 2
            )
            streams["length"] = lengths * (_host(old["open"]) >= 0)
    if "steps" in old:
        streams["length"] = _host(old["steps"])
        slots, positions = ring_places(streams["length"].clamp(0, depth), streams["length"], depth)
        for name, ring in old.items():
            if isinstance(name, tuple) and isinstance(ring, list):
                waiting[name[1]] = [ring[slot] for slot in slots.tolist()]
            elif isinstance(name, tuple):
                waiting[name[1]] = take(_host(ring).flatten(0, 1), slots)
        if waiting:
            waiting |= {POSITION: positions, ENDED: torch.zeros_like(positions, dtype=torch.bool)}
    return {**state, "marks": marks, "streams": streams, "waiting": waiting}


def _slice(match: re.Match[str]) -> str:
    ends = "pad_short" if match[2] == "True" else "avoid"
    return f"Slice(length={match[1]}, burn_in={match[3]}, stride=1, ends={ends!r})"


def _host(values: Any) -> Tensor:
    return values[:].cpu()


def _find(arrivals: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The slot that has each of the `wanted` arrivals, and whether there is one."""
    if not len(arrivals):
        return torch.zeros_like(wanted), torch.zeros_like(wanted, dtype=torch.bool)
    ordered, order = arrivals.sort()
    slots = take(order, torch.searchsorted(ordered, wanted).clamp(max=len(order) - 1))
    return slots, take(arrivals, slots) == wanted


def _links(state: Mapping[str, Any]) -> dict[str, Any]:
    marks, arrivals = state["marks"], _host(state["arrivals"])
    gaps = _host(marks["gap"])
    if (gaps < 0).any():
        raise ValueError("a link between steps is out of range")
    slots, held = _find(arrivals, arrivals - gaps)
    previous = torch.where(held, slots, torch.arange(len(slots), device="cpu"))
    firsts, counts = rank_runs(previous, torch.ones_like(held))
    # Where an episode's first steps have left, it is enough to know that there were some.
    positions = counts - 1 + (take(gaps, firsts) > 0)
    return {
        "previous": previous,
        "positions": positions,
        "ended": marks["ended"],
        "roles": marks["role"],
    }
