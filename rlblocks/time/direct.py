"""Steps that are rows as they come."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import Tensor

from rlblocks.checks import warn
from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import put
from rlblocks.storage.nesting import Key
from rlblocks.table.steps import Steps
from rlblocks.table.store import Store
from rlblocks.time.fields import TimeFields
from rlblocks.time.flags import as_truncated, flag_names
from rlblocks.time.reading import Reading
from rlblocks.time.streams import Streams


@attrs.define
class Offer:
    """What a call's steps become: rows to offer to the table, and what goes with their write.

    Attributes:
        newest, streams: Where to keep the id of each stream's last row, and the rows' streams.
        marks: What a table with links must know of the rows.
        remember: Part of the write, given the rows' ids. Returns any other slots that changed.
        step_ids: Maps the rows' ids to those of the call's steps, once the write is done.
    """

    rows: Incoming | None
    newest: Tensor | None = None
    streams: Tensor | int = 0
    marks: Any = None
    remember: Callable[[Tensor], Tensor | None] | None = None
    step_ids: Callable[[Tensor], Tensor] | None = None


class Direct:
    """Joins nothing. It remembers each stream's newest row, for `cut` to mark as truncated."""

    def __init__(self, store: Store, reading: Reading, time: TimeFields, streams: Streams) -> None:
        self.store, self.reading, self.time, self.streams = store, reading, time, streams
        self.flags: list[str] = []  # those that end an episode, which it need not know

    def prepare(self, fields: Mapping[Key, Field], sample: Incoming | None) -> Steps:
        """Checks the fields of the first steps. Returns the table's room for them."""
        try_readers(self.store, self.reading, self.time, fields, sample)
        return self.store.new_steps(fields, {})

    def join(self, rows: Incoming, streams: Tensor | int) -> Offer:
        if self.time.truncated not in rows.fields:
            return Offer(rows)
        return Offer(rows, self.streams.arrays["newest"], streams)

    def cut(self, streams: Tensor, discard: bool) -> Offer:
        def remember(_: Tensor) -> None:
            end_newest(self.store, self.time, self.streams, streams)
            self.streams.reset("newest", streams)

        return Offer(None, remember=remember)


def try_readers(
    store: Store, reading: Reading, time: TimeFields, fields: Mapping[Key, Field], sample: Any
) -> Any:
    trial = reading.try_out(fields, sample, time, store.device)
    if hidden := [name for name in store.columns if name in trial.fields]:
        raise ValueError(f"a reader adds a field {hidden[0]!r}, and would hide yours: rename it")
    reward, discount = trial.fields.get(time.reward), trial.fields.get("discount")
    if reward and discount and reward.shape == (*discount.shape, 1) and sample is not None:
        warn(
            f"{time.reward!r} comes out as {_batched(reward)} and 'discount' as "
            f"{_batched(discount)}, so reward + discount * value would broadcast to [batch, "
            "batch]; add rewards without their last axis, or use discount[..., None]"
        )
    return trial


def _batched(field: Field) -> str:
    return f"[{', '.join(['batch', *map(str, field.shape)])}]"


def end_newest(
    store: Store, time: TimeFields, state: Streams, streams: Tensor, in_slice: bool = False
) -> Tensor | None:
    """Makes the streams' newest rows end their episodes, as truncated. Part of a change.

    Where steps are linked, returns the slots that may have become drawable.
    """
    steps = store.steps
    slots = store.kernels.locate(store.ledger, state.arrays["newest"][streams])[0]
    stored = tuple(name for name in flag_names(time) if name in steps.storage.tensors)
    if time.truncated is not None and time.truncated in stored:
        flags, target = steps.read(store.kernels, slots, stored)[0], steps.storage[time.truncated]
        if in_slice:
            flags, target = {name: flag[:, -1] for name, flag in flags.items()}, target[:, -1]
        put(target, slots, as_truncated(time, flags))
        store.revalue(time.truncated, slots)
    if store.links is None:
        return None
    store.links.ended.index_fill_(0, slots, True)
    return store.kernels.review(store.ledger, store.links, slots)
