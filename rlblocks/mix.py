"""Batches drawn from several buffers in set proportions."""

import copy
import functools
import inspect
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks import routing
from rlblocks.batch import Batch, reshaped
from rlblocks.checks import fractions, not_among, one_of, optional, whole_number
from rlblocks.storage.inputs import as_integers, as_reals
from rlblocks.storage.tracing import with_real_tensors

_TINY = torch.finfo(torch.float32).tiny


class Mix:
    """Replays several buffers as one. Rows are added to the buffers themselves.

    The shares are what the user wants to learn from, so the weights undo only the skew within each
    buffer. Each buffer scales its weights by a number of its own, which would shrink a prioritized
    buffer's part of the loss. So each buffer's weights are first divided by their mean, and then
    all by the largest in the batch.

    Args:
        buffers: Anything with `sample`, which returns a `Batch`, and `update_items`.
        shares: Each buffer's part of a batch, in any unit; equal by default. Can be set mid-run.
        loss_shares: Each buffer's part of the weighted loss, if that should differ from `shares`.
        seed: For rounding the shares. By default, taken from torch's global generator.
    """

    def __init__(
        self,
        buffers: Sequence[Any],
        shares: Iterable[float] | None = None,
        *,
        loss_shares: Iterable[float] | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(buffers, Sequence):
            raise TypeError(f"buffers must be a list of buffers, got {type(buffers).__name__}")
        if not buffers:
            raise ValueError("buffers must hold at least one buffer")
        for part, buffer in enumerate(buffers):
            if not (hasattr(buffer, "sample") and hasattr(buffer, "update_items")):
                kind = type(buffer).__name__
                raise TypeError(f"buffers[{part}] must have sample and update_items, got {kind}")
        self.buffers = tuple(buffers)
        self.shares = [1.0] * len(buffers) if shares is None else shares
        self.loss_shares = loss_shares
        self._allot = routing.Allotter(seed)

    @property
    def shares(self) -> tuple[float, ...]:
        """Scaled to a sum of 1. A buffer with a share of 0 is not sampled."""
        return self._shares

    @shares.setter
    def shares(self, shares: Iterable[float]) -> None:
        self._shares = fractions("shares", shares, len(self.buffers), "buffer")

    @property
    def loss_shares(self) -> tuple[float, ...] | None:
        """Scaled to a sum of 1, or `None` to follow `shares`. Can be set mid-run."""
        return self._loss_shares

    @loss_shares.setter
    def loss_shares(self, shares: Iterable[float] | None) -> None:
        self._loss_shares = optional(fractions)("loss_shares", shares, len(self.buffers), "buffer")

    @with_real_tensors
    def sample(self, batch_size: int, *, batches: int | None = None) -> Batch:
        """Draws each buffer's share, rounded at random, and joins them in the buffers' order.

        With `batches`, that many, each by itself: fields `[batches, batch_size, ...]`. Raises
        `ValueError` if a buffer has nothing to draw, or if the batches differ in their fields,
        shapes, dtypes or devices.
        """
        batch_size = whole_number("batch_size", batch_size)
        if batches is not None:
            shape = whole_number("batches", batches), batch_size
            drawn = {f"batch {number}": self.sample(batch_size) for number in range(shape[0])}
            return reshaped(routing.join(drawn), shape)
        shares, loss_shares = self._shares, self._loss_shares or self._shares
        counts = tuple(self._allot(batch_size, shares))
        drawn = {f"buffers[{i}]": self._draw(i, count) for i, count in enumerate(counts) if count}
        totals = [count * loss_shares[i] / shares[i] for i, count in enumerate(counts) if count]
        batch = routing.join(drawn)
        if batch.ids.is_cpu and not is_dynamo_compiling():
            _relabel_on_host(batch.ids.numpy(), batch.weights.numpy(), counts, totals)
            return batch
        return _relabelled(batch, counts, totals)

    def _draw(self, part: int, count: int) -> Batch:
        try:
            batch = self.buffers[part].sample(count)
        except ValueError as error:
            raise ValueError(f"buffers[{part}] of the mix: {error}") from error
        batch = _checked(part, batch)
        ids, weights = batch.ids, batch.weights
        if weights.shape != (count,) or not ids.ndim or ids.shape[0] != count:
            got = f"ids {list(ids.shape)} and weights {list(weights.shape)}"
            raise ValueError(f"buffers[{part}] was asked for {count} rows, but returned {got}")
        return batch

    @with_real_tensors
    def get(self, ids: Any) -> Batch:
        """The rows `ids`, each from its own buffer; see `Buffer.get`.

        Raises `TypeError` if an id is of a buffer that has no `get`.
        """
        ids, found = routing.as_ids(ids), {}
        # Where every id is -1, any buffer that has rows can give the shapes.
        asked = self._routes("get", ids) or [(self._first_with_rows(), ids)]
        for part, own in asked:
            batch = _checked(part, self.buffers[part].get(own))
            outer = routing.outer_ids(batch.ids, part, len(self.buffers))
            found[f"buffers[{part}]"] = Batch(batch.fields, outer, batch.weights)
        return routing.overlay(found)

    @with_real_tensors
    def remove(self, ids: Any) -> None:
        """Removes each row from its own buffer; see `Buffer.remove`.

        Raises `TypeError`, and removes nothing, if an id is of a buffer that has no `remove`.
        """
        routes = self._routes("remove", routing.as_ids(ids))
        for part, own in routes[1:]:
            routing.check_ids(self.buffers[part], own)
        for part, own in routes:
            self.buffers[part].remove(own)

    def _routes(self, method: str, ids: Tensor) -> list[tuple[int, Tensor]]:
        """Each part that `ids` name, or off the CPU each part, with its ids and -1 for the rest."""
        routes = []
        for part, buffer in enumerate(self.buffers):
            own = routing.inner_ids(ids, part, len(self.buffers))
            if not own.is_cpu or (own >= 0).any():
                if not hasattr(buffer, method):
                    raise TypeError(f"buffers[{part}], a {type(buffer).__name__}, has no {method}")
                routes.append((part, own))
        return routes

    def _first_with_rows(self) -> int:
        for part, buffer in enumerate(self.buffers):
            if hasattr(buffer, "get") and getattr(buffer, "can_sample", bool)(1):
                return part
        raise ValueError("cannot get rows: no buffer of the mix has both rows and a get")

    @with_real_tensors
    def update_items(self, ids: Any, values: Mapping[str, Any], reduce: str | None = None) -> None:
        """Sends each value to the buffer that its id came from; see `Buffer.update_items`.

        A buffer without a column or field of some name does not get that name. Raises
        `ValueError` if no buffer has it, and `TypeError` if one that gets values takes no `reduce`.
        """
        ids = routing.as_ids(ids)
        if not isinstance(values, Mapping):
            raise TypeError(f"values must map names to values, got {type(values).__name__}")
        options = {} if reduce is None else {"reduce": one_of("reduce", reduce, "add", "max")}
        taken = [{n: v for n, v in values.items() if self._takes(b, n)} for b in self.buffers]
        for name in values.keys():  # noqa: SIM118 (a TensorDict iterates over its rows)
            if not any(name in given for given in taken):
                raise ValueError(not_among("field or column", name, self.columns))
        updates = []
        for part, (buffer, given) in enumerate(zip(self.buffers, taken, strict=True)):
            own = routing.inner_ids(ids, part, len(self.buffers))
            if given and (update := routing.own_update(own, given)):
                if options and not _takes_reduce(buffer):
                    kind = type(buffer).__name__
                    raise TypeError(f"update_items of buffers[{part}], a {kind}, takes no reduce=")
                updates.append((buffer, update))
        for buffer, (own, given) in updates[1:]:  # so that a refusal comes before any write
            routing.rehearse(buffer, own, given, **options)
        for buffer, update in updates:
            buffer.update_items(*update, **options)

    def _takes(self, buffer: Any, name: str) -> bool:
        if not hasattr(buffer, "columns") or name in buffer.columns:
            return True
        return name in buffer.table if hasattr(buffer, "table") else name not in self.columns

    @property
    def columns(self) -> list[str]:
        """The priority columns that any of the buffers lists."""
        return list(dict.fromkeys(n for b in self.buffers for n in getattr(b, "columns", ())))

    def source(self, ids: Any) -> Tensor:
        """int64, shaped like `ids`: the position in `buffers` that each came from; -1 for -1."""
        return routing.part_of(routing.as_ids(ids), len(self.buffers))

    def can_sample(self, batch_size: int) -> bool:
        """Whether each buffer that has `can_sample` can give its share."""
        size = whole_number("batch_size", batch_size)
        return all(
            buffer.can_sample(max(1, math.ceil(round(share * size, 9))))
            for buffer, share in zip(self.buffers, self._shares, strict=True)
            if share and hasattr(buffer, "can_sample")
        )

    def state_dict(self) -> dict[str, Any]:
        """The shares and the random state. The buffers are saved by their own calls."""
        shares = {"shares": self._shares, "loss_shares": self._loss_shares}
        return shares | {"seed": self._allot.seed, "draws": self._allot.draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError` and changes nothing if `state` is not of a mix of as many buffers."""
        if not isinstance(state, Mapping) or state.keys() != self.state_dict().keys():
            raise ValueError(f"the state of a Mix must have the keys {list(self.state_dict())}")
        seed, loss_shares = state["seed"], state["loss_shares"]
        loaded = Mix(self.buffers, state["shares"], loss_shares=loss_shares, seed=seed)
        loaded._allot.draws = whole_number("draws", state["draws"], 0)
        vars(self).update(vars(loaded))

    def __copy__(self) -> "Mix":
        """As `deepcopy`: the buffers are copied too. `Mix(mix.buffers)` shares them."""
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return f"Mix({list(self.buffers)}, shares={[round(share, 4) for share in self._shares]})"


def _checked(part: int, batch: Any) -> Batch:
    """With int64 ids and float32 weights, which a user's buffer may have given in other forms."""
    if not isinstance(batch, Batch):
        raise TypeError(f"buffers[{part}] must return a Batch, got {type(batch).__name__}")
    ids, weights = batch.ids, batch.weights
    tensors = type(ids) is type(weights) is Tensor and not weights.requires_grad
    usual = tensors and ids.dtype is torch.int64 and weights.dtype is torch.float32
    if usual and ((ids.is_cpu and weights.is_cpu) or ids.device == weights.device):
        return batch
    device = weights.device if isinstance(weights, Tensor) else torch.device("cpu")
    weights = as_reals("weights", weights, device).float()
    return Batch(batch.fields, as_integers("ids", ids, device), weights)


def _relabelled(batch: Batch, counts: tuple[int, ...], totals: list[float]) -> Batch:
    """With the mix's ids, each drawn part's weights scaled to its total, and then the largest to 1.

    Weights of 0, which a device gives when nothing is drawable, stay 0.
    """
    ids = [routing.outer_ids(x, i, len(counts)) for i, x in enumerate(batch.ids.split(counts))]
    parts = zip(batch.weights.split([count for count in counts if count]), totals, strict=True)
    weights = torch.cat([own / own.sum().clamp(min=_TINY) * total for own, total in parts])
    return Batch(batch.fields, torch.cat(ids), weights / weights.max().clamp(min=_TINY))


def _relabel_on_host(
    ids: np.ndarray, weights: np.ndarray, counts: tuple[int, ...], totals: list[float]
) -> None:
    """The same in place, with a few calls of numpy, which cost a third of torch's."""
    parts, starts, drawn = _rows_of_parts(counts, ids.ndim)
    routing.require_fit(ids.item(ids.argmax()), len(counts))
    ids *= len(counts)
    ids += parts
    np.maximum(ids, -1, out=ids)
    sums, peaks = np.add.reduceat(weights, starts), np.maximum.reduceat(weights, starts).tolist()
    scales = [total / own if own else 0.0 for total, own in zip(totals, sums.tolist(), strict=True)]
    largest = max(map(operator.mul, scales, peaks)) or 1.0
    if any(scale != largest for scale in scales) or max(peaks) != 1:
        weights[:] = weights * np.array([scale / largest for scale in scales]).repeat(drawn)


@functools.lru_cache(64)
def _rows_of_parts(counts: tuple[int, ...], ndim: int) -> tuple[np.ndarray, ...]:
    """Each row's part, to add to ids; and the first row and the count of each part that has any."""
    drawn = np.array([count for count in counts if count])
    parts = np.arange(len(counts)).repeat(counts).reshape(-1, *[1] * (ndim - 1))
    return parts, drawn.cumsum() - drawn, drawn


def _takes_reduce(buffer: Any) -> bool:
    parameters = inspect.signature(buffer.update_items).parameters.values()
    return any(each.name == "reduce" or each.kind is each.VAR_KEYWORD for each in parameters)
