"""Copying and pickling a buffer or a table: its blocks, its state, and a subclass's attributes."""

import pickle
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlblocks.checkpoint.state import restore
from rlblocks.composition import Composition
from rlblocks.engine.engine import Engine
from rlblocks.storage.indexing import as_bits
from rlblocks.storage.tracing import with_real_tensors


def pickled(
    owner: Any, composition: Composition, engine: Engine, state: Any, own: tuple[str, ...]
) -> dict[str, Any]:
    """`own` are the attributes of `owner` that are made anew, and so left out."""
    given = object.__getstate__(owner)
    parts = given if isinstance(given, tuple) else (given,)  # the second has any slots
    return {
        "composition": composition,
        "device": engine.store.device,
        "state": tree_map_only(Tensor, _ByValue, state),
        "attributes": {n: v for part in parts for n, v in (part or {}).items() if n not in own},
    }


def unpickled(owner: Any, saved: dict[str, Any]) -> tuple[Composition, Engine]:
    """Also gives `owner` its attributes back."""
    for name, value in saved.get("attributes", {}).items():
        object.__setattr__(owner, name, value)
    composition = saved["composition"]
    engine = composition.build(saved["device"], 0)
    composition.claim(engine)
    restore(composition, engine, saved["state"])
    return composition, engine


@attrs.frozen(eq=False)
class _ByValue:
    """Unpickles as its tensor. multiprocessing would share that by a handle which dies with it."""

    tensor: Tensor

    @with_real_tensors
    def __reduce__(self) -> tuple[Any, ...]:
        return tensor_from, (pickle.dumps(as_bits(self.tensor)), self.tensor.dtype)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.tensor  # which is a copy already


@with_real_tensors
def tensor_from(bits: bytes, dtype: torch.dtype) -> Tensor:
    return pickle.loads(bits).view(dtype)
