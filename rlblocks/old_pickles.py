"""Pickles name modules, classes and attributes. This keeps those of earlier releases loading."""

from typing import Any

import attrs

from rlblocks import buffer
from rlblocks.blocks import counting, merging, readers, samplers, slices
from rlblocks.checkpoint.pickling import tensor_from
from rlblocks.composition import Composition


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


class Slicing:
    """What a `PrioritizedSliceSampler` held in place of its `Slice`."""


def _load_slice_sampler(self: Any, state: dict[str, Any]) -> None:
    vars(self).update(state)
    if old := vars(self).pop("slicing", None):
        ends = "pad_short" if old.pad else "avoid"
        self.slice_reader = slices.Slice(old.length, old.burn_in, ends=ends)


for _kind in (
    Composition,
    readers.NStep,
    slices.SliceSampler,
    merging.HashPriority,
    counting.CountSampler,
    samplers.UniformSampler,
    samplers.PrioritizedSampler,
):
    _gains_settings(_kind)
vars(slices)["Slicing"] = Slicing
vars(merging)["CountSampler"] = counting.CountSampler
vars(buffer)["_unpickled"] = tensor_from
slices.PrioritizedSliceSampler.__setstate__ = _load_slice_sampler  # type: ignore[attr-defined]
