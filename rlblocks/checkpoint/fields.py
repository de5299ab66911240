"""The fields of a saved state, held against those of the buffer that loads it."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlblocks.checkpoint.file import CheckpointError
from rlblocks.table.fields import Field, as_dtype, dtype_name
from rlblocks.table.nesting import Key, flatten, label, nest, root
from rlblocks.table.storage import blank
from rlblocks.time.fields import check_fields
from rlblocks.time.staged import StagedIntake
from rlblocks.time.timeline import Timeline
from rlblocks.time.window import Window


def read_fields(entries: Mapping[Key, Any], timeline: Timeline) -> dict[Key, Field]:
    """Raises `CheckpointError` if the buffer has, declares or needs other fields."""
    store = timeline.store
    fields = {
        key: Field(tuple(map(operator.index, shape)), as_dtype(key, kind))
        for key, (shape, kind) in entries.items()
    }
    if not fields:
        return fields
    named = flatten(nest(fields), lambda *_: False) == fields
    for key, field in fields.items():
        shaped = min(field.shape, default=0) >= 0 and (field.dtype or not field.shape)
        if not (named and shaped) or root(key) in store.columns:
            raise CheckpointError(f"the checkpoint is damaged: no row has a {label(key)} {field}")
    if store.schema is not None and fields != store.schema.fields:
        raise _other_fields(fields, f"this buffer has {_listed(store.schema.fields)}")
    for key, (shape, dtype) in store.declared.items():
        found = fields.get(key)
        if found is None or found.dtype != dtype or shape not in (None, found.shape):
            declared = dtype_name(dtype) if shape is None else Field(shape, dtype)
            raise _other_fields(fields, f"this buffer declares {label(key)} {declared}")
    try:
        check_fields(timeline.names, fields, timeline.blocks, store.columns)
    except ValueError as error:
        raise _other_fields(fields, str(error)) from None
    return fields


def stored_fields(fields: dict[Key, Field], timeline: Timeline) -> dict[Key, Field]:
    """What the table holds for incoming rows of `fields`. Allocates nothing."""
    intake, names, device = timeline.intake, timeline.names, timeline.store.device
    if not isinstance(intake, StagedIntake):
        shared = getattr(intake, "share_frames", False)
        return {key: f for key, f in fields.items() if not (shared and root(key) == names.obs)}

    def take(places: Tensor, keys: tuple[Key, ...]) -> dict[Key, Any]:
        return {
            k: blank(0, fields[k], device).reshape(places.shape + fields[k].shape) for k in keys
        }

    before, after = intake.output.reach
    places = torch.zeros(0, before + 1 + after, dtype=torch.int64, device=device)
    no_windows = Window(
        timeline.store.kernels, names, list(fields), take, places, places.bool(), before
    )
    rows = intake.output.rows(no_windows, places[:, 0].bool())[0]
    return {key: Field.of(values) for key, values in rows.items()}


def _listed(fields: Mapping[Key, Field]) -> str:
    return ", ".join(f"{label(key)} {field}" for key, field in fields.items())


def _other_fields(fields: Mapping[Key, Field], ours: str) -> CheckpointError:
    return CheckpointError(f"the checkpoint has other fields: {_listed(fields)}; {ours}")
