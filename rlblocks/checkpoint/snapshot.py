"""A buffer's state as a tree of plain values and tensors. docs/checkpoints.md lists its entries."""

from typing import Any

import numpy as np
import torch

from rlblocks.checkpoint.blocks import block_states, signature
from rlblocks.checkpoint.file import FORMAT_VERSION
from rlblocks.checkpoint.saved import COUNTERS, MARKS
from rlblocks.composition import Composition
from rlblocks.state.state import State
from rlblocks.storage.compressed import Compressed
from rlblocks.storage.fields import dtype_name
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import Key


def snapshot(composition: Composition, state: State) -> dict[str, Any]:
    """With views of the held rows."""
    ledger, size, storage = state.ledger, int(state.ledger.size), state.steps.storage
    fields, used = state.schema.fields if state.schema else {}, state.streams.in_use()
    streams = {name: array[:used] for name, array in state.streams.arrays.items()}
    lengths, frames = streams["length"].cpu(), state.streams.last_frames
    open_streams = lengths.nonzero()[:, 0].to(state.device)
    return {
        "version": FORMAT_VERSION,
        "capacity": state.capacity,
        "blocks": signature(composition),
        "counters": {name: int(getattr(ledger, name)) for name in COUNTERS},
        "fill_rate": float(ledger.fill_rate),
        "fields": {key: [list(f.shape), dtype_name(f.dtype)] for key, f in fields.items()},
        "rows": {key: _first(storage[key], size) for key in storage.keys if fields},
        "ids": ledger.ids[:size],
        "arrivals": ledger.arrivals[:size],
        "columns": {
            name: {"values": c.values[:size], "highest": float(c.highest), "next": int(c.refreshed)}
            for name, c in state.columns.items()
        },
        "marks": {name: getattr(state.links, name)[:size] for name in MARKS if state.links},
        "streams": streams,
        "last_frames": {key: _first(take(frames[key], open_streams), used) for key in frames.keys},
        "waiting": _waiting(state, lengths, streams["steps"].cpu()),
        "faults": {kind: int(count) for kind, count in state.faults.counts.items()},
        "block_states": block_states(composition),
    }


def _waiting(state: State, lengths: torch.Tensor, steps: torch.Tensor) -> dict[Key, Any]:
    if state.stage is None:
        return {}
    places = state.stage.places(lengths, steps).to(state.device)
    waiting = {
        key: _first(take(each, places), len(places)) for key, each in state.stage.arrays.items()
    }
    none = torch.full(places.shape, torch.nan, dtype=torch.float64, device=state.device)
    return waiting | {name: waiting.get(name, none) for name in state.columns}


def _first(values: Any, count: int) -> Any:
    """Objects and compressed rows as flat lists, which `torch.load` takes with `weights_only`."""
    if isinstance(values, Compressed):
        return {"lz4": values.blocks[:count].tolist()}
    return list(values[:count].flat) if isinstance(values, np.ndarray) else values[:count]
