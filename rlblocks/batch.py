"""What a buffer hands out."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from rlblocks.checks import is_capturing, not_among


class Batch:
    """Rows by field, as `batch["obs"]` or `batch.obs`. Indexing reaches a field of any name.

    Attributes:
        fields: The dict of fields, nested as the rows were, each `[rows, ...]`.
        ids: int64 `[rows]`, or `[rows, length]` for slices: what `update_items` takes.
        weights: float32 `[rows]` importance weights; ones when sampling is uniform.
    """

    __slots__ = ("fields", "ids", "weights")
    fields: dict[str, Any]
    ids: Tensor
    weights: Tensor

    def __init__(self, fields: dict[str, Any], ids: Tensor, weights: Tensor) -> None:
        object.__setattr__(self, "fields", fields)
        object.__setattr__(self, "ids", ids)
        object.__setattr__(self, "weights", weights)

    def replace(self, /, **fields: Any) -> "Batch":
        """A batch with these fields changed or added, which shares the rest with this one.

        `ids` and `weights` are the batch's own, unless it has fields of those names.
        """
        own = {n: fields.pop(n) for n in ("ids", "weights") if n in fields and n not in self}
        ids, weights = own.get("ids", self.ids), own.get("weights", self.weights)
        return type(self)(self.fields | fields, ids, weights)

    def __getitem__(self, name: Any) -> Any:
        """A field for a string; else a `Batch` of the rows that a tensor's index would give."""
        if not isinstance(name, str):
            rows = mapped(self, lambda values: values[_index_for(values, name)])
            unbroken = isinstance(self, Episode) and type(name) is slice and name.step in (None, 1)
            return Episode(rows.fields, rows.ids, rows.weights) if unbroken else rows
        if name not in self.fields:
            raise KeyError(not_among("field", name, self.fields))
        return self.fields[name]

    def __getattr__(self, name: str) -> Any:
        if name in Batch.__slots__ or name.startswith("__"):  # asked of a half-built copy
            raise AttributeError(name)
        if name not in self.fields:
            raise AttributeError(not_among("field", name, self.fields))
        return self.fields[name]

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            object.__setattr__(self, name, value)
        except AttributeError:
            advice = f"batch = batch.replace({name}=...)"
            raise AttributeError(f"a batch's fields cannot be assigned: write {advice}") from None

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def __len__(self) -> int:
        if not self.weights.ndim:
            raise TypeError("this is a single row, which has no length; batch[i : i + 1] has")
        return self.weights.shape[0]

    __iter__ = None  # over rows or over fields? Say which: `batch.fields` is a dict.

    def __repr__(self) -> str:
        shapes = _pytree.tree_map(lambda value: str(list(getattr(value, "shape", ()))), self.fields)
        return f"Batch({shapes}, device={self.ids.device})".replace("'", "")

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """The fields, ids and weights on `device`. Arrays of objects stay on the host.

        With `non_blocking`, a copy from the host to CUDA goes through pinned memory and the call
        returns before it ends. A copy to the host always ends first.
        """
        target = torch.device(device)

        def move(tensor: Tensor) -> Tensor:
            if tensor.is_cpu and target.type != "cpu" and is_capturing():
                raise ValueError(
                    "a captured graph would repeat this batch from the host for ever: keep the "
                    f'buffer on the GPU with device="{target.type}", or sample outside the graph'
                )
            pins = non_blocking and not torch.compiler.is_dynamo_compiling()  # a graph cannot
            if pins and target.type == "cuda" and tensor.device.type == "cpu":
                tensor = tensor.pin_memory()
            return tensor.to(target, non_blocking=non_blocking and tensor.is_cpu)

        moved: Batch = _pytree.tree_map_only(Tensor, move, self)
        return moved

    def pin_memory(self) -> "Batch":
        """The host's tensors in pinned memory. `DataLoader(pin_memory=True)` calls this."""
        pinned: Batch = _pytree.tree_map_only(
            Tensor, lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, self
        )
        return pinned


class Episode(Batch):
    """Consecutive steps of one episode. `Buffer.extend` joins them, or `[i:j]`, with no others."""

    __slots__ = ()


def mapped(batch: Batch, function: Callable[[Any], Any]) -> Batch:
    """Applies `function` to every field, to the ids and to the weights."""
    fields = _pytree.tree_map(function, batch.fields)
    return Batch(fields, function(batch.ids), function(batch.weights))


def reshaped(batch: Batch, shape: tuple[int, ...]) -> Batch:
    """With the axis of rows split into `shape`."""
    return mapped(batch, lambda values: values.reshape((*shape, *values.shape[1:])))


def _index_for(values: Any, index: Any) -> Any:
    if isinstance(values, np.ndarray) and isinstance(index, Tensor):
        return index.cpu().numpy()
    return index


def as_batch(result: Any, original: Batch) -> Batch:
    """What a transform made of `original`, with the ids and weights on its data's device."""
    if isinstance(result, Mapping):
        result = Batch(dict(result), original.ids, original.weights)
    if not isinstance(result, Batch):
        kind = type(result).__name__
        raise TypeError(f"a transform must return a Batch or a mapping of fields, got {kind}")
    leaves = _pytree.tree_leaves(result.fields)
    devices = [leaf.device for leaf in leaves if isinstance(leaf, Tensor)] or [result.ids.device]
    device = next((device for device in devices if device != original.ids.device), devices[0])
    return Batch(result.fields, result.ids.to(device), result.weights.to(device))


def _register(kind: type[Batch]) -> None:
    _pytree.register_pytree_node(
        kind,
        lambda batch: ([batch.fields, batch.ids, batch.weights], None),
        lambda parts, _: kind(*parts),
        serialized_type_name=f"rlblocks.{kind.__name__}",
        flatten_with_keys_fn=lambda batch: (
            [(_pytree.GetAttrKey(name), getattr(batch, name)) for name in Batch.__slots__],
            None,
        ),
    )


_register(Batch)
_register(Episode)
