"""A buffer's state as a tree of plain values and tensors. docs/checkpoints.md lists its entries."""

from typing import Any

import torch

from rlblocks.checkpoint.blocks import block_states, signature
from rlblocks.checkpoint.fields import saved_fields
from rlblocks.checkpoint.file import FORMAT_VERSION
from rlblocks.checkpoint.rows import saved_rows, stored_rows
from rlblocks.checkpoint.saved import COUNTERS, MARKS
from rlblocks.composition import Composition
from rlblocks.state.state import State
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
        "fields": saved_fields(fields),
        "rows": stored_rows(storage, size),
        "ids": ledger.ids[:size],
        "arrivals": ledger.arrivals[:size],
        "columns": {
            name: {"values": c.values[:size], "highest": float(c.highest), "next": int(c.refreshed)}
            for name, c in state.columns.items()
        },
        "marks": {name: getattr(state.links, name)[:size] for name in MARKS if state.links},
        "streams": streams,
        "last_frames": saved_rows(
            {key: take(frames[key], open_streams) for key in frames.keys}, frames.fields
        ),
        "waiting": _waiting(state, lengths, streams["steps"].cpu()),
        "faults": state.faults.untold(),
        "block_states": block_states(composition),
    }


def _waiting(state: State, lengths: torch.Tensor, steps: torch.Tensor) -> dict[Key, Any]:
    if state.stage is None:
        return {}
    places = state.stage.places(lengths, steps).to(state.device)
    waiting = {key: take(each, places) for key, each in state.stage.arrays.items()}
    waiting = saved_rows(waiting, state.stage.fields)
    none = torch.full(places.shape, torch.nan, dtype=torch.float64, device=state.device)
    return waiting | {name: waiting.get(name, none) for name in state.columns}
