"""How many steps does a merged row stand for, and what does it weigh in a batch?"""

from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

from rlblocks.blocks.merging import MergeAlike
from rlblocks.checks import (
    explains_settings,
    on_host,
    real_number,
    setting,
    state_tensor,
    whole_number,
)
from rlblocks.state.rows import Rows
from rlblocks.view import TableView

_HIGHEST_KEY = 1 - 2**-50


def _derived(assigner: Any) -> Any:
    assigner.derived = True
    return assigner


@explains_settings
@attrs.define(eq=False, on_setattr=attrs.setters.frozen)
class MergingReservoir:
    """Merges rows that are equal in the column `"hash"`, and keeps a weighted sample of them.

    It is an eviction policy, and its methods `merged_steps`, `recent_steps` and `random_key` are
    the assigners of the columns with those names, in that order. With `CountSampler`'s weights,
    every outcome is replayed as often as it occurred, however many rows have left.

    This is priority sampling. If keys above a threshold have stayed, and `p` is one minus that, a
    row of `steps` has stayed with the chance `min(1, p * steps)`. So it stands for
    `max(steps, 1 / p)`.

    Args:
        keep_newest: Rows that were last seen within this many arrivals do not leave.
    """

    fills_room: ClassVar[bool] = True

    keep_newest: int = setting(whole_number)
    _merge: MergeAlike = attrs.field(init=False, repr=False)
    # The highest key that has left.
    _threshold: Tensor = attrs.field(
        init=False, repr=False, on_setattr=attrs.setters.NO_OP, factory=lambda: state_tensor(0.0)
    )

    @_merge.default
    def _merge_by_key(self) -> MergeAlike:
        return MergeAlike("hash", "random_key", self.keep_newest)

    def setup(self, table: TableView) -> None:
        """Builds the indexes, and moves its state to the table's device."""
        self._merge.setup(table)
        table.weighted("merged_steps")
        self._threshold = state_tensor(self._threshold, device=table.device)

    def __call__(self, rows: Rows, table: TableView) -> Tensor:
        slots, dropped = self._merge.place(rows, table)
        if isinstance(dropped, Tensor):
            self._threshold.clamp_(min=dropped.clamp(max=_HIGHEST_KEY))
        elif dropped > self._threshold.item():
            self._threshold.fill_(min(dropped, _HIGHEST_KEY))
        return slots

    @_derived
    def merged_steps(self, rows: Rows, table: TableView) -> Tensor:
        """How many steps each row stands for: those merged into it, and its part of those lost."""
        keyed = table.keyed("hash")
        if rows.refreshing:
            return _as_held(rows, table)
        merged = keyed.merge(rows, "merged_steps")
        if on_host(merged) and (not self._threshold.item() or max(merged.tolist()) == 1):
            return merged
        twins = keyed.find(rows["hash"])
        xp, read = _arrays(twins)
        slots, threshold = read(twins), read(self._threshold)
        steps, keys, arrivals = (
            read(values)[slots]
            for values in (table["merged_steps"], table["random_key"], table.arrivals)
        )
        is_older = (slots >= 0) & (arrivals < read(table.arrived) - self.keep_newest)
        lost = xp.where(is_older & (keys > threshold), (1 / (1 - threshold) - steps).clip(0), 0)
        return torch.as_tensor(read(merged) + lost)

    @_derived
    def recent_steps(self, rows: Rows, table: TableView) -> Tensor:
        """How many steps each row counts for while it is among the newest.

        Each step is owed `keep_newest` arrivals of being replayed as a recent one. A row that is
        seen again passes on what is left of that: `1 + earlier * max(0, 1 - gap / keep_newest)`.
        """
        if rows.refreshing:
            return _as_held(rows, table)
        hashes = rows["hash"]
        twins = table.keyed("hash").find(hashes)
        if not on_host(hashes):
            return self._recent_steps_by_scan(rows, table, hashes, twins)
        keys, slots = hashes.tolist(), twins.tolist()
        if max(slots) < 0 and len(set(keys)) == len(keys):
            return torch.ones_like(hashes)
        held, arrivals = table["recent_steps"].numpy(), table.arrivals.numpy()
        seen: dict[float, tuple[float, int]] = {}
        counts = []
        for key, slot, now in zip(keys, slots, rows.arrivals.tolist(), strict=True):
            earlier, then = seen.get(key) or ((held[slot], arrivals[slot]) if slot >= 0 else (0, 0))
            counts.append(1 + earlier * max(0.0, 1 - (now - then) / self.keep_newest))
            seen[key] = counts[-1], now
        return torch.from_numpy(np.array(counts))

    def _recent_steps_by_scan(
        self, rows: Rows, table: TableView, hashes: Tensor, twins: Tensor
    ) -> Tensor:
        hashes = hashes if rows.mask is None else hashes.masked_fill(~rows.mask, torch.inf)
        hashes, order = hashes.sort(stable=True)
        twins, now = twins[order], rows.arrivals[order]
        follows = torch.nn.functional.pad(hashes[1:] == hashes[:-1], (1, 0))
        gaps = now - torch.where(follows, now.roll(1), table.arrivals[twins])
        passed_on = (1 - gaps.double() / self.keep_newest).clamp(0, 1)
        counts = 1 + passed_on * table["recent_steps"][twins] * (~follows & (twins >= 0))
        passed_on = passed_on * follows
        for level in range((rows.count - 1).bit_length()):  # a prefix scan of the recurrence
            counts = counts + passed_on * counts.roll(2**level)
            passed_on = passed_on * passed_on.roll(2**level)
        return counts[order.argsort()]

    @_derived
    def random_key(self, rows: Rows, table: TableView) -> Tensor:
        """A uniform key from `1 - 1 / steps` to 1, drawn anew each time that the row is seen."""
        if rows.refreshing:
            return _as_held(rows, table)
        steps, random = rows["merged_steps"], rows.random()
        if on_host(steps) and max(steps.tolist()) == 1:
            return random
        steps = steps.clamp(min=1)
        return (steps - 1 + random) / steps

    def shares(self, slots: Tensor, table: TableView) -> tuple[Any, Any]:
        """float64 `[n]` each: the part of the whole memory, and of the newest steps, that is each
        row's. The whole is what it would hold without merging: the newest steps, and each older one
        with the chance `p`. They are arrays on the host, and else tensors.
        """
        xp, read = _arrays(slots)
        slots, arrived, threshold = read(slots), read(table.arrived), read(self._threshold)
        steps, recent, keys = (
            read(table[n])[slots] for n in ("merged_steps", "recent_steps", "random_key")
        )
        is_newest = read(table.arrivals)[slots] >= arrived - self.keep_newest
        p, recent = 1 - threshold, recent.clip(0) * is_newest
        whole = p * steps + threshold * recent
        whole = xp.where(~is_newest & (keys > threshold), whole.clip(1), whole)
        # The expected sum, within the bounds that the held rows set: some may have been removed.
        newest = arrived.clip(1, self.keep_newest)
        count, total = read(table.drawable_count), p * read(table.weighted("merged_steps").total)
        expected = xp.minimum(p * arrived + threshold * newest, total + threshold * count)
        return whole / xp.maximum(expected, xp.maximum(total, count)).clip(1), recent / newest

    def clear(self) -> None:
        """Forgets that rows have left."""
        self._threshold.zero_()

    def state_dict(self) -> dict[str, Any]:
        """The highest key that has left."""
        return {"threshold": self._threshold.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a `state_dict`."""
        self._threshold.fill_(real_number("threshold", state["threshold"], 0, _HIGHEST_KEY))


@explains_settings
@attrs.frozen
class CountSampler:
    """Draws `share` of a batch from the last `short_term` steps, and the rest by `count ** alpha`.

    The weights average 1, and make each row count for the steps that it stands for. So a low
    `alpha` shows rare rows more often, without making them look more common.

    Args:
        name: The column of counts.
        memory: The buffer's eviction policy, which also knows of the steps that have left and of
            the recent ones. `share` is then the recent steps' part of the loss too. Without it, a
            row's part of the loss is its part of the counts.
    """

    name: str
    alpha: float = setting(real_number, default=0.5)
    short_term: int = setting(whole_number, default=1)
    share: float = setting(real_number, 0, 1, default=0.0)
    memory: MergingReservoir | None = attrs.field(default=None, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.memory is not None and self.memory.keep_newest != self.short_term:
            raise ValueError(f"short_term must be the keep_newest of {self.memory}")

    @property
    def needs_newest(self) -> int:
        """How many of the newest rows the eviction policy must hold."""
        return self.short_term if self.share else 0

    def setup(self, table: TableView) -> None:
        """Builds the sum trees, and the index of the newest rows."""
        table.weighted(self.name, self.alpha)
        table.weighted(self.name if self.memory is None else "merged_steps")
        table.split_by_age(self.short_term)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, Tensor | None]:
        by_count = table.weighted(self.name, self.alpha)
        newest = table.split_by_age(self.short_term)[0]
        slots = newest.mixed_into(by_count.draw(batch_size), self.share)
        slots = slots[table.random(batch_size).argsort()]
        xp, read = _arrays(slots)
        is_plain: Any = False  # no row stands for more than one step
        if self.memory is not None:
            is_plain = read(table.weighted("merged_steps").total) == read(table.drawable_count)
            if xp is np and is_plain:
                return slots, None
        newest_count = read(newest.count.double())
        share = self.share * newest_count.clip(0, 1)
        is_newest = read(table.arrivals)[read(slots)] >= read(table.arrived) - self.short_term
        drawn = (1 - share) * read(by_count.probabilities(slots))
        drawn = drawn + share / newest_count.clip(1) * is_newest
        if self.memory is None:
            wanted = read(table.weighted(self.name).probabilities(slots))
        else:
            whole, recent = self.memory.shares(slots, table)
            wanted = (1 - share) * whole + share * recent
        weights = wanted / drawn
        return slots, torch.from_numpy(weights) if xp is np else _ones_if(is_plain, weights)


def _ones_if(condition: Any, weights: Tensor) -> Tensor:
    return weights if condition is False else weights.masked_fill(condition, 1)


def _as_held(rows: Rows, table: TableView) -> Tensor:
    return table[rows.column][table.keyed("hash").find(rows["hash"])]


def _arrays(like: Tensor) -> tuple[Any, Any]:
    """The library to compute with, and what hands it a tensor. numpy's calls cost less."""
    return (np, Tensor.numpy) if on_host(like) else (torch, lambda tensor: tensor)
