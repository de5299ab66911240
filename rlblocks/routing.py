"""Several buffers behind one: sharing out a batch, joining it, and finding the way back.

An id of the whole is `id * parts + part`, and -1 stays -1.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.batch import Batch
from rlblocks.kernels.torch_kernels import join_rows
from rlblocks.state.seeds import digest, usable_seed
from rlblocks.storage.indexing import can_look_at, pick, take
from rlblocks.storage.inputs import as_integers
from rlblocks.storage.nesting import Key, flatten, label, nest
from rlblocks.storage.ragged import Ragged, length_key, widened

UNLIKE = AttributeError, LookupError, TypeError, ValueError, RuntimeError
"""What joining batches that differ may raise."""


class Allotter:
    """Splits batches by shares. Its random state is `seed` and the number of `draws`."""

    def __init__(self, seed: int | None) -> None:
        self.seed, self.draws = usable_seed(seed), 0

    def __call__(self, batch_size: int, shares: Sequence[float]) -> list[int]:
        """Each part's rows: its share rounded at random, and so exact on average."""
        offset = self.random()
        sums = list(itertools.accumulate(shares))
        edges = [math.floor(round(total / sums[-1] * batch_size, 9) + offset) for total in sums]
        return [end - start for start, end in itertools.pairwise([0, *edges])]

    def random(self) -> float:
        """The next number in [0, 1)."""
        self.draws += 1
        return digest((self.seed, self.draws)) % 2**32 / 2**32


def most_id(parts: int) -> int:
    """The highest id that each of so many parts may use."""
    return 2**63 // parts - 1


def require_fit(highest: int, parts: int) -> None:
    if highest > most_id(parts):
        raise OverflowError(f"ids of {parts} parts must be at most {most_id(parts)} to fit int64")


def outer_ids(ids: Tensor, part: int, parts: int) -> Tensor:
    """A part's ids as ids of the whole. On the CPU, raises `OverflowError` if they do not fit."""
    if ids.is_cpu and ids.numel():
        require_fit(int(ids.max()), parts)
    return torch.where(ids < 0, -1, ids * parts + part)


def inner_ids(ids: Tensor, part: int, parts: int) -> Tensor:
    """Ids of the whole as that part's own; -1 for those of other parts."""
    return torch.where(part_of(ids, parts) == part, ids // parts, -1)


def part_of(ids: Tensor, parts: int) -> Tensor:
    return torch.where(ids < 0, -1, ids % parts)


def as_ids(ids: Any) -> Tensor:
    """int64, on the device where they are. On the CPU, raises `ValueError` for one below -1."""
    ids = as_integers("ids", ids, ids.device if isinstance(ids, Tensor) else torch.device("cpu"))
    if ids.is_cpu and ids.numel() and int(ids.min()) < -1:
        raise ValueError(f"no row ever had the id {int(ids.min())}")
    return ids


def map_leaves(function: Callable[[Key, Any], Any], name: str, tree: Any) -> dict[str, Any]:
    """Applies `function(key, leaf)` to the columns of values in a nested mapping called `name`."""
    if not isinstance(tree, Mapping):
        raise TypeError(f"{name} must map names to values, got {type(tree).__name__}")
    return nest({key: function(key, leaf) for key, leaf in leaves(tree).items()})


def leaves(tree: Mapping[str, Any]) -> dict[Key, Any]:
    """A tuple of scalars has no axis of rows inside, so it is itself a leaf."""
    return flatten(tree, lambda _, node: isinstance(node, tuple) and not any(map(length, node)))


def length(leaf: Any) -> list[int]:
    """The first axis in a list, which is empty for a scalar."""
    if hasattr(leaf, "shape"):
        return list(leaf.shape[:1])
    return [len(leaf)] if isinstance(leaf, list | tuple | Mapping) else []


def select(
    name: str, tree: Any, rows: np.ndarray, count: int, shared: bool = False
) -> dict[str, Any]:
    """The `rows` of each leaf. Raises `ValueError` unless it has `count`, or is `shared` by all."""

    def rows_of(key: Key, leaf: Any) -> Any:
        if shared and not length(leaf):
            return leaf
        if length(leaf) != [count]:
            got = length(leaf)[0] if length(leaf) else "a single value"
            raise ValueError(f"{label(key)} must have {count} rows, got {got}")
        if isinstance(leaf, Tensor):
            return take(leaf.detach(), as_integers("rows", rows, leaf.device))
        return leaf[rows] if isinstance(leaf, np.ndarray) else [leaf[row] for row in rows]

    return map_leaves(rows_of, name, tree)


def own_update(
    ids: Tensor, values: Mapping[str, Any], shared: bool = False
) -> tuple[Tensor, Any] | None:
    """An update without the rows whose ids are all -1, or `None` if that leaves none.

    Off the CPU it stays whole, as finding those rows would stall the device.
    """
    if not ids.is_cpu:
        return ids, values
    held = ids.numpy() >= 0
    if ids.ndim == 0:
        return (ids, values) if held else None
    rows = np.flatnonzero(held.any(axis=tuple(range(1, ids.ndim))))
    values = select("values", values, rows, len(ids), shared)
    return (ids[torch.from_numpy(rows)], values) if len(rows) else None


def check_ids(buffer: Any, ids: Tensor) -> None:
    """Has a buffer with a `table` raise for an id that no row ever had."""
    if hasattr(getattr(buffer, "table", None), "locate"):
        buffer.table.locate(ids)


def rehearse(buffer: Any, ids: Tensor, values: Mapping[str, Any], **options: Any) -> None:
    """Has a buffer that lists its `columns`, and so skips -1, check an update without writing."""
    if ids.is_cpu and hasattr(buffer, "columns"):
        check_ids(buffer, ids)
        buffer.update_items(torch.full_like(ids, -1), values, **options)


def ragged_fields(parts: Iterable[Mapping[Any, Any]]) -> dict[Key, Ragged]:
    """Among the `fields=` of several parts. Raises `ValueError` if they are filled differently."""
    found: dict[Key, Ragged] = {}
    for declared in parts:
        kinds = flatten(declared, lambda _, kind: not isinstance(kind, Mapping), positions=True)
        for key, kind in kinds.items():
            if isinstance(kind, Ragged):
                other = found.setdefault(key, kind)
                if str(other.fill) != str(kind.fill):  # as one may be NaN
                    raise ValueError(f"field {label(key)} needs one fill, not {other} and {kind}")
                found[key] = max(other, kind, key=lambda each: each.width or 0)
    return found


def aligned(batches: dict[str, Batch], ragged: Mapping[Key, Ragged]) -> dict[str, Batch]:
    """With each `ragged` field as wide as its longest row among them all, or as its width."""
    if not ragged:
        return batches
    flat = {name: _flat(batch) for name, batch in batches.items()}
    for key, kind in ragged.items():
        parts = [(own, own[length_key(key)]) for own in flat.values() if length_key(key) in own]
        longest = [
            int(lengths.max()) if can_look_at(lengths) else own[key].shape[lengths.ndim]
            for own, lengths in parts
            if lengths.numel()
        ]
        for own, lengths in parts:
            width = max([kind.width or 0, *longest])
            own[key] = widened(kind, own[key], lengths.ndim, width).contiguous()
    return {name: Batch(nest(flat[name]), b.ids, b.weights) for name, b in batches.items()}


def join(batches: Mapping[str, Batch]) -> Batch:
    """Concatenates batches, given by their part's name. Raises `ValueError` if they differ."""
    parts = list(batches.values())
    try:
        fields = join_rows([part.fields for part in parts])
        ids, weights = [part.ids for part in parts], [part.weights for part in parts]
        return Batch(fields, join_rows(ids), join_rows(weights))
    except UNLIKE:
        require_alike(batches)
        raise


def overlay(batches: Mapping[str, Batch]) -> Batch:
    """Of batches of one shape, each row from the last where its weight is above 0."""
    require_alike(batches)
    result, *others = batches.values()
    for other in others:
        held, ours, theirs = other.weights > 0, _flat(result), _flat(other)
        result = Batch(
            nest({key: pick(held, theirs[key], ours[key]) for key in ours}),
            pick(held, other.ids, result.ids),
            pick(held, other.weights, result.weights),
        )
    return result


def _flat(batch: Batch) -> dict[Key, Any]:
    return flatten(batch.fields, lambda *_: False)


def require_alike(batches: Mapping[str, Batch]) -> None:
    (first, model), *others = ((name, _flat(batch)) for name, batch in batches.items())
    for name, other in others:
        pairs = {f"field {label(key)}": (model.get(key), other.get(key)) for key in model | other}
        pairs["ids"] = batches[first].ids, batches[name].ids
        for what, (ours, theirs) in pairs.items():
            if _kind(ours) != _kind(theirs):
                raise ValueError(
                    f"cannot join the batches: {what} is {_described(ours)} in {first}, "
                    f"but {_described(theirs)} in {name}"
                ) from None


def _kind(leaf: Any) -> Any:
    if not hasattr(leaf, "dtype"):
        return type(leaf)
    return leaf.dtype, leaf.shape[1:], getattr(leaf, "device", "cpu")


def _described(leaf: Any) -> str:
    if not hasattr(leaf, "dtype"):
        return "missing" if leaf is None else f"a {type(leaf).__name__}"
    dtype, shape, device = _kind(leaf)
    return f"{dtype}{list(shape)} on {device}"
