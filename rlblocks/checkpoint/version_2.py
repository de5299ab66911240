"""A state of format 1 or 2 that a preset saved, brought to the blocks that it has now."""

from collections.abc import Mapping
from typing import Any

import torch

_OLD_MERGING = {
    "priority 'random_key'": "MergedPriority()",
    "eviction": "MergeAlike(name='random_key')",
}
_NEW_COLUMNS = "merged_steps", "recent_steps"


def with_current_presets(
    state: Mapping[str, Any], blocks: Mapping[str, str], keep_newest: int
) -> Mapping[str, Any]:
    """`blocks` and `keep_newest` are the signature and the short-term memory of the loader."""
    for role, ours in blocks.items():
        theirs = state["blocks"].get(role, "")
        if ours.startswith("ActionCoveragePriority(") and theirs.startswith(
            "CoveragePriority(field="
        ):
            state = _with_blocks(state, {role: ours}, {role: {"counts_action": False}})
    was_lifelong = _OLD_MERGING.items() <= state["blocks"].items()
    if was_lifelong and blocks["eviction"].startswith("MergingReservoir("):
        state = _with_merging_reservoir(state, blocks, keep_newest)
    return state


def _with_merging_reservoir(
    state: Mapping[str, Any], blocks: Mapping[str, str], keep_newest: int
) -> dict[str, Any]:
    """What was not recorded is estimated: the highest key that left, and the recent steps."""
    columns, arrived = state["columns"], state["counters"]["arrived"]
    counts, keys = (columns[name]["values"][:].cpu() for name in ("count", "random_key"))
    arrivals = state["arrivals"][:].cpu()
    older = keys[(arrivals >= 0) & (arrivals < arrived - keep_newest)]
    has_dropped = len(counts) == state["capacity"] and counts.sum() < arrived
    threshold = older.min().clamp(0, 1 - 2**-50) if has_dropped and len(older) else torch.zeros(())
    recent = (counts * min(1, keep_newest / max(arrived, 1))).clamp(min=1)

    roles = [*_OLD_MERGING, *(f"priority {name!r}" for name in _NEW_COLUMNS)]
    upgraded = _with_blocks(
        state, {role: blocks[role] for role in roles}, {"eviction": {"threshold": threshold}}
    )
    upgraded["columns"] = dict(columns) | {
        name: columns["count"] | {"values": values}
        for name, values in zip(_NEW_COLUMNS, (counts, recent), strict=True)
    }
    if waiting := state["waiting"]:  # each waiting step has an entry for each column
        upgraded["waiting"] = dict(waiting) | dict.fromkeys(_NEW_COLUMNS, waiting["count"])
    return upgraded


def _with_blocks(
    state: Mapping[str, Any], blocks: dict[str, str], block_states: dict[str, Any]
) -> dict[str, Any]:
    return dict(state) | {
        "blocks": {**state["blocks"], **blocks},
        "block_states": {**state["block_states"], **block_states},
    }
