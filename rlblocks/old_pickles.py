"""Pickles name modules, classes and attributes. This keeps those of earlier releases loading."""

import pickle
import sys
from types import ModuleType
from typing import Any

import attrs
import torch

from rlblocks import buffer, table
from rlblocks.blocks import counting, merging, readers, samplers, slices
from rlblocks.checkpoint import pickling
from rlblocks.composition import Composition, given_on_each_call
from rlblocks.state.state import Detached
from rlblocks.state.time_fields import TimeFields
from rlblocks.view import TableView


def _was_in(module: str, **names: Any) -> None:
    vars(sys.modules.setdefault(module, ModuleType(module))).update(names)


def _gains_settings(kind: Any) -> None:
    """Gives the settings that a pickle of `kind` lacks their defaults."""
    load = kind.__setstate__

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        load(self, state)
        for field in attrs.fields(kind):
            if field.name not in state:
                default = field.default
                value = default.factory(self) if hasattr(default, "factory") else default
                object.__setattr__(self, field.name, value)

    kind.__setstate__ = __setstate__


def _load_composition(self: Any, state: dict[str, Any]) -> None:
    backend = "auto" if state["backend"] == "numba" else state["backend"]
    self.__init__(**state | {"backend": backend})


def _load_slice_sampler(self: Any, state: dict[str, Any]) -> None:
    ends = "pad_short" if state.get("pad") else state.get("ends", "avoid")
    ends = state["slice_reader"].ends if "slice_reader" in state else ends
    settings = {
        name: state[name] for name in ("length", "by", "burn_in", "stride") if name in state
    }
    self.__init__(**settings, ends=ends)


class Slicing:
    """What a `PrioritizedSliceSampler` held in place of its `Slice`."""


def _load_prioritized_slice_sampler(self: Any, state: dict[str, Any]) -> None:
    vars(self).update(state)
    if old := vars(self).pop("slicing", None):
        ends = "pad_short" if old.pad else "avoid"
        vars(self)["slice_reader"] = slices.Slice(old.length, old.burn_in, ends=ends)


def _load_view(self: Any, state: tuple[None, dict[str, Any]]) -> None:
    """Of a view that a block has kept."""
    self.__init__(Detached(), state[1].get("_readers", ()))


def _tensor_from(bits: bytes, dtype: torch.dtype) -> torch.Tensor:
    return pickle.loads(bits).view(dtype)


for _kind in (
    readers.NStep,
    readers.FrameStack,
    TimeFields,
    merging.HashPriority,
    counting.CountSampler,
    samplers.UniformSampler,
    samplers.PrioritizedSampler,
):
    _gains_settings(_kind)
Composition.__setstate__ = _load_composition  # type: ignore[attr-defined]
slices.SliceSampler.__setstate__ = _load_slice_sampler  # type: ignore[attr-defined]
slices.PrioritizedSliceSampler.__setstate__ = _load_prioritized_slice_sampler  # type: ignore[attr-defined]
TableView.__setstate__ = _load_view  # type: ignore[attr-defined]
_was_in("rlblocks.bare_table", Table=table.Table, _given_on_each_call=given_on_each_call)
_was_in("rlblocks.table.store", Detached=Detached)
_was_in("rlblocks.time.fields", TimeFields=TimeFields)
_was_in(merging.__name__, CountSampler=counting.CountSampler)
_was_in(slices.__name__, Slicing=Slicing)
_was_in(buffer.__name__, _unpickled=_tensor_from)
_was_in(pickling.__name__, tensor_from=_tensor_from)
