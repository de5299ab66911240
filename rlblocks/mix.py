"""Batches drawn from several buffers in set proportions."""

import copy
import functools
import inspect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlblocks import routing
from rlblocks.batch import Batch, reshaped
from rlblocks.blocks.mixed import (
    FEWEST_TO_SCALE,
    SCALING_DRAWS,
    TINY,
    can_spare_draws,
    draw_part,
    innermost,
)
from rlblocks.blocks.protocols import Reader, Sampler
from rlblocks.blocks.samplers import UniformSampler
from rlblocks.checks import (
    fractions,
    is_capturing,
    not_among,
    one_of,
    optional,
    require_setting,
    whole_number,
)
from rlblocks.kernels import choose_kernels, torch_kernels
from rlblocks.storage.free_memory import require_room_to_sample
from rlblocks.storage.inputs import as_integers, as_reals
from rlblocks.storage.nesting import Key, nest
from rlblocks.storage.ragged import Ragged
from rlblocks.view import TableView


class Mix:
    """Replays several buffers as one. Rows are added to the buffers themselves.

    The shares are what the user wants to learn from, so the weights undo only the skew within each
    buffer. Each buffer scales its weights by a number of its own, which would shrink a prioritized
    buffer's part of the loss. So each buffer's weights are first divided by their mean, and then
    all by the largest. For a buffer that gives few rows, both are taken over further draws.

    Args:
        buffers: Anything with `sample`, which returns a `Batch`, and `update_items`.
        shares: Each buffer's part of a batch, in any unit; equal by default. Can be set mid-run.
        loss_shares: Each buffer's part of the weighted loss, if that should differ from `shares`.
        seed: For rounding the shares. By default, taken from torch's global generator.
    """

    buffers: tuple[Any, ...]
    _shares: tuple[float, ...]
    _loss_shares: tuple[float, ...] | None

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
        self.__setstate__({"buffers": tuple(buffers), "_shares": (), "_loss_shares": None})
        self.shares = [1.0] * len(buffers) if shares is None else shares
        self.loss_shares = loss_shares
        self._allot = routing.Allotter(seed)

    @property
    def shares(self) -> tuple[float, ...]:
        """Scaled to a sum of 1. A buffer with a share of 0 is not sampled."""
        return self._shares

    @shares.setter
    def shares(self, shares: Iterable[float]) -> None:
        given = fractions("shares", shares, len(self.buffers), "buffer")
        self._shares = self._new_shares("shares", given, self._shares)
        self._follow_shares()

    @property
    def loss_shares(self) -> tuple[float, ...] | None:
        """Scaled to a sum of 1, or `None` to follow `shares`. Can be set mid-run."""
        return self._loss_shares

    @loss_shares.setter
    def loss_shares(self, shares: Iterable[float] | None) -> None:
        self._loss_shares = self._new_shares("loss_shares", shares, self._loss_shares)
        self._follow_shares()

    def _follow_shares(self) -> None:
        pairs = zip(self._loss_shares or self._shares, self._shares, strict=True)
        self._factors = [loss_share / share if share else 0.0 for loss_share, share in pairs]
        self._exact_counts: dict[int, list[int]] = {}  # by the batch's size

    def __setattr__(self, name: str, value: Any) -> None:
        inner = f"set it on a part, as in mix.buffers[i].sampler.{name}, or build a new Mix"
        require_setting(self, Mix, name, inner)
        super().__setattr__(name, value)

    def _new_shares(self, name: str, shares: Any, before: Any) -> Any:
        given = optional(fractions)(name, shares, len(self.buffers), "buffer")
        same = given == before or (given and before and all(map(math.isclose, given, before)))
        if self._is_captured and not same:
            raise ValueError(
                f"a compiled or captured step repeats the {name} that it was made with: make "
                "another with Mix(mix.buffers, shares), or use a MixedSampler"
            )
        return given

    def sample(
        self,
        batch_size: int,
        sampler: Sampler | None = None,
        readers: Iterable[Reader] | None = None,
        *,
        batches: int | None = None,
    ) -> Batch:
        """Draws each buffer's share, rounded at random, and joins them in the buffers' order.

        The arguments are those of `Buffer.sample`; each buffer gets any `sampler` and `readers`.
        Raises `ValueError` if a buffer has nothing to draw, or if the batches differ in their
        fields, shapes, dtypes or devices.
        """
        batch_size, blocks = whole_number("batch_size", batch_size), {}
        if sampler is not None or readers is not None:
            blocks = self._blocks_for_parts(sampler, readers)
        count = 1 if batches is None else whole_number("batches", batches)
        if count * batch_size > 4096:  # the parts check only their own share of one batch
            rows = count * batch_size
            require_room_to_sample(rows, 32 * rows + 4096 * count, torch.device("cpu"))
        if batches is None:
            return self._sample(batch_size, blocks, len(self.buffers) == 1 < batch_size)[0]
        shape = count, batch_size
        drawn = {f"batch {n}": self.sample(batch_size, **blocks) for n in range(shape[0])}
        return reshaped(routing.join(routing.aligned(drawn, self._ragged)), shape)

    def _blocks_for_parts(self, sampler: Any, readers: Any) -> dict[str, Any]:
        given = {"sampler": sampler, "readers": None if readers is None else list(readers)}
        blocks = {name: block for name, block in given.items() if block is not None}
        if isinstance(sampler, type) or not (sampler is None or callable(sampler)):
            raise TypeError(f"sampler must be a block such as UniformSampler(), got {sampler!r}")
        for (part, buffer), name in itertools.product(enumerate(self.buffers), blocks):
            if self._shares[part] and not _accepts(buffer.sample, name):
                kind = type(buffer).__name__
                raise TypeError(f"sample of buffers[{part}], a {kind}, takes no {name}=")
        for inner in innermost(sampler):
            if len(self.buffers) > 1 and any(hasattr(inner, n) for n in ("clear", "on_change")):
                raise ValueError(f"{inner} follows one buffer: build each part with its own")
        return blocks

    def _sample(self, size: int, blocks: dict[str, Any], alone: bool = False) -> tuple[Batch, Any]:
        """The batch, and what its weights average over many batches. A buffer `alone` has no
        other to be weighed against."""
        counts = self._exact_counts.get(size) or self._split(size)
        # A compiled step on a device can be captured without our knowing.
        if is_capturing() or (is_dynamo_compiling() and any(map(_is_on_a_device, self.buffers))):
            if size not in self._exact_counts:
                raise ValueError("a graph repeats one split: use shares of whole rows")
            self._is_captured = True
        batches: list[Any] = [None] * len(counts)
        means: list[Any] = [1.0 if alone else None] * len(counts)
        absent = []
        for part, count in enumerate(counts):
            try:
                if count >= FEWEST_TO_SCALE or alone:
                    batches[part] = self.buffers[part].sample(count, **blocks)
                elif count:
                    batches[part], means[part] = self._draw_few(part, count, blocks)
                elif self._shares[part]:
                    absent += self._largest_weights(part, blocks)
            except ValueError as error:
                raise ValueError(f"buffers[{part}] of the mix: {error}") from error
        batch, mean = self._join(batches, counts, means)
        for largest in absent:  # or the batches that lack a rare part would outweigh the others
            scale = (1 / (mean * torch.as_tensor(largest).to(batch.weights))).clamp(max=1)
            batch, mean = Batch(batch.fields, batch.ids, batch.weights * scale), mean * scale
        return batch, mean

    def _largest_weights(self, part: int, blocks: dict[str, Any]) -> list[Any]:
        """The largest weight that each buffer within the part would bring, had it given a row."""
        buffer, factor = self.buffers[part], self._factors[part]
        if type(buffer) is Mix:
            drawn = [inner for inner, share in enumerate(buffer.shares) if share]
            return [factor * w for inner in drawn for w in buffer._largest_weights(inner, blocks)]
        sampler = blocks.get("sampler", getattr(buffer, "sampler", None))
        is_uniform = type(sampler) is UniformSampler or not (sampler or hasattr(buffer, "columns"))
        if is_uniform or not can_spare_draws(sampler):
            return [factor]
        mean = self._draw_few(part, 1, blocks)[1]
        return [factor if mean is None else factor / mean.clamp(min=TINY)]

    def _join(self, batches: list[Any], counts: list[int], means: list[Any]) -> tuple[Batch, Any]:
        if self._ragged:
            return self._join_unusual(batches, counts, means)
        kernels = torch_kernels if is_dynamo_compiling() else _kernels()
        try:
            joined = kernels.join_parts(batches, counts, means, self._factors)
        except routing.UNLIKE:
            joined = None
        return joined or self._join_unusual(batches, counts, means)

    def _split(self, size: int) -> list[int]:
        wanted = [round(share * size, 9) for share in self._shares]
        if any(count % 1 for count in wanted):
            return self._allot(size, self._shares)
        counts = self._exact_counts[size] = [int(count) for count in wanted]
        return counts

    def _join_unusual(
        self, batches: list[Any], counts: list[int], means: list[Any]
    ) -> tuple[Batch, Any]:
        """Pads ragged fields alike and converts other forms, or says what is wrong with a batch."""
        names = {part: f"buffers[{part}]" for part, count in enumerate(counts) if count}
        drawn = {name: _checked(part, batches[part], counts[part]) for part, name in names.items()}
        drawn = routing.aligned(drawn, self._ragged)
        batches = [drawn[names[part]] if count else None for part, count in enumerate(counts)]
        routing.require_alike(drawn)
        for batch in drawn.values():
            if batch.ids.is_cpu and batch.ids.numel():
                routing.require_fit(int(batch.ids.max()), len(counts))
        joined = torch_kernels.join_parts(batches, counts, means, self._factors)
        assert joined is not None
        return joined

    def _draw_few(self, part: int, count: int, blocks: dict[str, Any]) -> tuple[Batch, Any]:
        """The part's rows, and any mean of more weights than theirs, whose largest is 1."""
        buffer = self.buffers[part]
        if type(buffer) is Mix:
            return buffer._sample(count, blocks)
        if self._lends_sampler[part]:
            sampler = blocks.get("sampler", buffer.sampler)
            if type(sampler) is UniformSampler:
                return buffer.sample(count, **blocks), None
            scaling = _Scaling(sampler)
            return buffer.sample(count, **blocks | {"sampler": scaling}), scaling.mean
        if not getattr(buffer, "columns", None):
            return buffer.sample(count, **blocks), None
        stride = SCALING_DRAWS // count
        if hasattr(buffer, "_sample_counting") and not blocks:  # it has a rate limit
            batch = buffer._sample_counting(count * stride, count)
        else:
            batch = buffer.sample(count * stride, **blocks)
        batch = _checked(part, batch, count * stride)
        weights = batch.weights / batch.weights.max().clamp(min=TINY)
        start = int(self._allot.random() * stride)
        return Batch(batch.fields, batch.ids, weights)[start::stride], weights.mean()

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
        return routing.overlay(routing.aligned(found, self._ragged))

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
        """Each part that `ids` name, or off the CPU may name, with its ids and -1 for the rest."""
        routes = []
        for part, buffer in enumerate(self.buffers):
            own = routing.inner_ids(ids, part, len(self.buffers))
            had_rows = getattr(getattr(buffer, "table", None), "fields", True)
            if (own >= 0).any() if own.is_cpu else had_rows:
                if not hasattr(buffer, method):
                    raise TypeError(f"buffers[{part}], a {type(buffer).__name__}, has no {method}")
                routes.append((part, own))
        return routes

    def _first_with_rows(self) -> int:
        for part, buffer in enumerate(self.buffers):
            if hasattr(buffer, "get") and getattr(buffer, "can_sample", bool)(1):
                return part
        raise ValueError("cannot get rows: no buffer of the mix has both rows and a get")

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
            if given and (update := routing.own_update(own, given, shared=bool(options))):
                if options and not _accepts(buffer.update_items, "reduce"):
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
        self._new_shares("loss_shares", loaded.loss_shares, self._loss_shares)
        self.shares, self.loss_shares = loaded.shares, loaded.loss_shares
        self._allot = loaded._allot

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._is_captured = False
        self._follow_shares()
        self._ragged: dict[Key, Ragged] = routing.ragged_fields(
            nest(part._ragged) if isinstance(part, Mix) else getattr(part, "declared_fields", {})
            for part in self.buffers
        )
        self._lends_sampler = [
            hasattr(buffer, "sampler") and _accepts(buffer.sample, "sampler")
            for buffer in self.buffers
        ]

    def __copy__(self) -> "Mix":
        """As `deepcopy`: the buffers are copied too. `Mix(mix.buffers)` shares them."""
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return f"Mix({list(self.buffers)}, shares={[round(share, 4) for share in self._shares]})"


@functools.cache
def _kernels() -> Any:
    """The native ones hand a device's batches on to torch's."""
    return choose_kernels("auto", torch.device("cpu"))


def _checked(part: int, batch: Any, count: int | None = None) -> Batch:
    """With int64 ids and float32 weights, which a user's buffer may have given in other forms."""
    if not isinstance(batch, Batch):
        raise TypeError(f"buffers[{part}] must return a Batch, got {type(batch).__name__}")
    device = batch.weights.device if isinstance(batch.weights, Tensor) else torch.device("cpu")
    weights = as_reals("weights", batch.weights, device).float()
    ids = as_integers("ids", batch.ids, device)
    if count is not None and not weights.shape == ids.shape[:1] == (count,):
        got = f"ids {list(ids.shape)} and weights {list(weights.shape)}"
        raise ValueError(f"buffers[{part}] was asked for {count} rows, but returned {got}")
    return Batch(batch.fields, ids, weights)


class _Scaling:
    """Draws a few rows with `sampler`, and notes the mean of its weights over many draws."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.slice_reader = sampler, getattr(sampler, "slice_reader", None)
        self.mean: Tensor | None = None

    def __call__(self, count: int, table: TableView) -> tuple[Tensor, Tensor | None]:
        slots, weights, largest = draw_part(self.sampler, count, table)
        if weights is None or largest is None:
            return slots, None
        self.mean = 1 / largest.clamp(min=1)
        return slots, weights / largest.clamp(min=1)


def _is_on_a_device(buffer: Any) -> bool:
    return getattr(getattr(buffer, "device", None), "type", "cpu") != "cpu"


def _accepts(method: Any, name: str) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)
