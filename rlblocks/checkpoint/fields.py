"""The fields of a saved state, held against those of the buffer that loads it."""

import operator
from collections.abc import Mapping
from typing import Any

from rlblocks.checkpoint.file import CheckpointError
from rlblocks.composition import Composition
from rlblocks.plans.fields import Room, room_for, room_of
from rlblocks.state.state import State
from rlblocks.storage.fields import Field, as_dtype, dtype_name
from rlblocks.storage.free_memory import DoesNotFitError
from rlblocks.storage.nesting import Key, flatten, label, nest, root
from rlblocks.storage.ragged import LENGTH, Ragged, length_key, ragged_field

_RAGGED = "ragged "


class _TooLargeError(CheckpointError, DoesNotFitError):
    """Rows that the memory cannot hold."""


def saved_fields(fields: Mapping[Key, Field]) -> dict[Key, Any]:
    """Each one's shape and dtype. A ragged one has the shape of its entries, on every device."""
    return {
        key: [list(field.ragged.shape), _RAGGED + dtype_name(field.ragged.dtype)]
        if field.ragged
        else [list(field.shape), dtype_name(field.dtype)]
        for key, field in fields.items()
    }


def _read_field(key: Key, shape: Any, kind: Any, state: State) -> Field:
    shape, declared = tuple(map(operator.index, shape)), state.declared.get(key, (None, None))[1]
    if not (isinstance(kind, str) and kind.startswith(_RAGGED)):
        return Field(shape, as_dtype(key, kind))
    saved = Ragged(kind.removeprefix(_RAGGED), shape)
    fits = isinstance(declared, Ragged) and declared.dtype == saved.dtype
    if not (fits and declared.shape in (None, shape)):
        raise CheckpointError(f"the checkpoint has {label(key)} {saved}; declare that in fields=")
    return ragged_field(declared, shape, state.device)


def read_fields(entries: Mapping[Key, Any], state: State) -> dict[Key, Field]:
    """Raises `CheckpointError` if the buffer has or declares other fields."""
    fields = {key: _read_field(key, shape, kind, state) for key, (shape, kind) in entries.items()}
    if not fields:
        return fields
    named = flatten(nest(fields), lambda *_: False) == fields
    for key, field in fields.items():
        shaped = min(field.shape, default=0) >= 0 and (field.dtype or not field.shape)
        shaped = shaped and (not field.ragged or fields.get(length_key(key)) == LENGTH)
        if not (named and shaped) or root(key) in state.columns:
            raise CheckpointError(f"the checkpoint is damaged: no row has a {label(key)} {field}")
    if state.schema is not None and fields != state.schema.fields:
        raise _other_fields(fields, f"this buffer has {_listed(state.schema.fields)}")
    for key, (shape, dtype) in state.declared.items():
        found = fields.get(key)
        if found is not None and found.ragged:
            continue
        if found is None or found.dtype != dtype or shape not in (None, found.shape):
            declared = dtype_name(dtype) if shape is None else Field(shape, dtype)
            raise _other_fields(fields, f"this buffer declares {label(key)} {declared}")
    return fields


def room_to_load(fields: dict[Key, Field], composition: Composition, state: State) -> Room:
    """The table's own room, or new. Raises `CheckpointError` if its blocks need other fields."""
    if state.schema is not None or not fields:
        return room_of(state)
    try:
        return room_for(state, composition, fields, None)
    except DoesNotFitError as error:
        raise _TooLargeError(str(error)) from None
    except (ValueError, TypeError) as error:
        raise _other_fields(fields, str(error)) from None


def _listed(fields: Mapping[Key, Field]) -> str:
    return ", ".join(f"{label(key)} {field}" for key, field in fields.items())


def _other_fields(fields: Mapping[Key, Field], ours: str) -> CheckpointError:
    return CheckpointError(f"the checkpoint has other fields: {_listed(fields)}; {ours}")
