"""What a checkpoint knows of a buffer's blocks: which they are, and their own state."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from rlblocks.checkpoint.encoding import materialize
from rlblocks.checkpoint.file import CheckpointError
from rlblocks.composition import Composition
from rlblocks.storage.blobs import Blobs

ON_WRITE, ON_READ, SEGMENTS = "self-contained rows", "linked steps", "segments of linked steps"
_LAYOUTS = {(False, False): "rows as they came", (True, False): ON_WRITE}
_LAYOUTS |= {(False, True): ON_READ, (True, True): SEGMENTS}


def signature(composition: Composition) -> dict[str, str]:
    """What must be the same in the buffer that loads a state."""
    blocks = composition.blocks().items()
    described = {role: _kind(block) for role, block in blocks if not role.startswith("reader")}
    reading, layout = composition.reading, composition.layout
    described["readers"] = ", ".join(sorted(map(_reader, reading.readers))) or "none"
    described["layout"] = _LAYOUTS[layout.staged, layout.linked]
    if described["layout"] == ON_READ and reading.stacks_frames and not reading.reach.crosses:
        described |= {} if composition.time_fields.continuous else {"continuous": "False"}
    return described


def _reader(reader: Any) -> str:
    """The class and its plain settings; of a class that lists none, how far it reaches."""
    names = attrs.fields_dict(type(reader)) if attrs.has(type(reader)) else ("before", "after")
    settings = {name: getattr(reader, name, None) for name in names}
    if getattr(reader, "slice_ends", "") is None and "ends" in settings:
        settings["ends"] = "avoid"  # which stores the same
    given = [
        f"{name}={value!r}"
        for name, value in settings.items()
        if type(value) in (bool, int, float, str)
        or (type(value) is tuple and value and all(type(each) is str for each in value))
    ]
    return f"{type(reader).__name__}({', '.join(given)})"


def _kind(block: Any) -> str:
    """The class, and the settings that give its rows their meaning. Sizes may differ."""
    settings = {name: getattr(block, name, None) for name in ("name", "field", "segment")}
    given = [f"{name}={value!r}" for name, value in settings.items() if type(value) in (str, int)]
    stateful = " with state" if hasattr(block, "state_dict") else ""
    return f"{type(block).__name__}({', '.join(given)}){stateful}"


def require_same_blocks(theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    differences = [
        f"{role} is {theirs.get(role, 'absent')} there and {ours.get(role, 'absent')} here"
        for role in {**ours, **theirs}
        if theirs.get(role) != ours.get(role)
    ]
    if differences:
        raise CheckpointError(f"the checkpoint has other blocks: {'; '.join(differences)}")


def block_states(composition: Composition) -> dict[str, Any]:
    blocks = composition.having("state_dict")
    return {role: copied(block.state_dict()) for role, block in blocks.items()}


def load_blocks(composition: Composition, device: torch.device, states: Mapping[str, Any]) -> None:
    """Raises `CheckpointError` for a block that refuses; the earlier ones have then changed."""
    for role, block in composition.having("state_dict").items():
        try:
            block.load_state_dict(copied(materialize(states[role]), device, block.state_dict()))
        except Exception as error:
            raise CheckpointError(f"the {role} cannot take its saved state: {error!r}") from error


def copied(tree: Any, device: torch.device | None = None, current: Any = None) -> Any:
    """A deep copy, with its tensors on `device` if one is given.

    Bytes that are on the host in `current` stay there: generators take their state no other way.
    """
    if isinstance(tree, Blobs):
        return tree[:]
    if isinstance(tree, Tensor):  # deepcopy would take all the table's memory with a view of it
        stays = isinstance(current, Tensor) and current.is_cpu and current.dtype == torch.uint8
        return tree.detach().to("cpu" if stays else device, copy=True)
    if type(tree) in (dict, OrderedDict):
        known = current if isinstance(current, dict) else {}
        return type(tree)((k, copied(value, device, known.get(k))) for k, value in tree.items())
    if type(tree) in (list, tuple):
        known = dict(enumerate(current)) if type(current) is type(tree) else {}
        return type(tree)(copied(item, device, known.get(i)) for i, item in enumerate(tree))
    return copy.deepcopy(tree)
