"""Copying and pickling a buffer or a table: its blocks, its state, and a subclass's attributes."""

import operator
import pickle
from collections.abc import Iterable
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlblocks.composition import Composition, given_on_each_call
from rlblocks.state.time_fields import TimeFields
from rlblocks.storage.indexing import as_bits


def pickled(
    owner: Any, own: Iterable[str], composition: Composition, device: torch.device, state: Any
) -> dict[str, Any]:
    """`own` are the attributes of `owner` that are made anew, and so left out."""
    given = object.__getstate__(owner)
    parts = given if isinstance(given, tuple) else (given,)  # the second has any slots
    arguments = {n: v for n, v in composition.arguments().items() if v is not given_on_each_call}
    return {
        "arguments": arguments | {"time_fields": attrs.asdict(composition.time_fields)},
        "device": device,
        "state": tree_map_only(Tensor, _ByValue, state),
        "attributes": {n: v for part in parts for n, v in (part or {}).items() if n not in own},
    }


def unpickled(owner: Any, saved: dict[str, Any]) -> Composition:
    """Also gives `owner` its attributes back."""
    for name, value in saved.get("attributes", {}).items():
        object.__setattr__(owner, name, value)
    if "composition" in saved:  # from an earlier release: see old_pickles.py
        return saved["composition"]
    arguments = saved["arguments"]
    return Composition(**arguments | {"time_fields": TimeFields(**arguments["time_fields"])})


@attrs.frozen(eq=False)
class _ByValue:
    """Unpickles as its tensor. multiprocessing would share that by a handle which dies with it."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        bits = as_bits(self.tensor)
        if bits is self.tensor:
            return pickle.loads, (pickle.dumps(bits),)
        return operator.methodcaller("view", self.tensor.dtype), (_ByValue(bits),)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.tensor  # which is a copy already
