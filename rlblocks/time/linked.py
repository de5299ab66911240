"""Joining on read: each step is stored once, with a link to the step before it."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from rlblocks.checks import warn
from rlblocks.kernels.structures import FILLER
from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import chosen_first, pick, take
from rlblocks.storage.nesting import Key, keys_under, renamed
from rlblocks.table.steps import Steps
from rlblocks.table.store import Store
from rlblocks.time.direct import Offer, end_newest, try_readers
from rlblocks.time.fields import TimeFields
from rlblocks.time.flags import check_flags, episode_ends
from rlblocks.time.reading import Reading
from rlblocks.time.streams import Streams


class Linked:
    """For frame stacks only `next_obs` is stored, and a step's `obs` is the previous step's. An
    episode's first frame then takes a slot of its own, a filler."""

    def __init__(self, store: Store, reading: Reading, time: TimeFields, streams: Streams) -> None:
        self.store, self.reading, self.time, self.streams = store, reading, time, streams
        self.flags: list[str] = []
        store.link_steps(reading.reach, reading.stacks_frames and not reading.reach.crosses)

    def prepare(self, fields: Mapping[Key, Field], sample: Incoming | None) -> Steps:
        """Checks the fields of the first steps. Returns the table's room for them."""
        store, reading, time = self.store, self.reading, self.time
        try_readers(store, reading, time, fields, sample)
        self.flags = check_flags(time, fields, list(reading.readers) if reading.joins else None)
        frames = {}
        if store.links and store.links.shares_frames:
            frames = {key: renamed(key, time.next_obs) for key in keys_under(time.obs, fields)}
            if any(fields.get(next_key) != fields[key] for key, next_key in frames.items()):
                raise ValueError(
                    f"{time.obs!r} and {time.next_obs!r} need the same shapes and dtypes"
                )
        return store.new_steps(fields, frames)

    def join(self, rows: Incoming, streams: Tensor | int) -> Offer:
        store, state = self.store, self.streams.arrays
        kernels, ledger = store.kernels, store.ledger
        newest, lengths = state["newest"], state["length"]
        ends, roles, step_ids = episode_ends(ledger, self.flags, rows), None, None
        follows, positions = kernels.number_steps(
            ledger, newest, lengths, streams, ends, None, True
        )
        if store.steps.frames:
            count, sources, fillers = rows.count, None, None
            if self._needs_fillers(rows, follows, positions):
                rows, sources, fillers = self._with_fillers(rows, positions)
                streams = streams if isinstance(streams, int) else take(streams, sources)
                ends, roles = take(ends, sources) & ~fillers, fillers.to(torch.int8).mul_(FILLER)
                follows, positions = kernels.number_steps(
                    ledger, newest, lengths, streams, ends, fillers
                )
            step_ids = functools.partial(self._step_ids, sources, count)
        marks = follows, positions, ends, roles, lengths
        return Offer(rows, newest, streams, marks, None, step_ids)

    def _needs_fillers(self, rows: Incoming, follows: Tensor, positions: Tensor) -> bool:
        """Also sets `positions` to -1 where a step's frame is not the previous step's next one."""
        store, steps, values, needed = self.store, self.store.steps, rows.values, False
        for key, next_key in steps.frames.items():
            frames, next_frames = values[key], values[next_key]
            if not (steps.fields[key].shape and store.on_host):
                frames, next_frames = rows.tensor(key), rows.tensor(next_key)
            given = next_key, frames, next_frames, follows, positions
            needed |= store.kernels.compare_frames(store.ledger, steps.storage, *given)
        return needed

    def _with_fillers(self, rows: Incoming, positions: Tensor) -> tuple[Incoming, Tensor, Tensor]:
        """The rows with a filler before each episode's first, their sources, and which are
        fillers."""
        store, time = self.store, self.time
        if not store.on_host:
            store.faults.count("frame", positions < 0, rows.mask)
        elif store.kernels.first_outside(positions, 0, 2**63 - 1) >= 0:
            warn(
                f"a step's {time.obs!r} is not the previous step's {time.next_obs!r}, so it begins "
                "a new episode; after a reset call end_episode, and give each environment its own "
                "stream"
            )
        starts = positions < 1
        real = torch.ones_like(starts) if rows.mask is None else rows.mask
        order, mask = chosen_first(torch.stack([starts & real, real], 1).view(-1))
        sources, fillers = order >> 1, (order & 1) == 0
        rows = rows.select(sources, mask)
        for key, next_key in store.steps.frames.items():
            rows.values[next_key] = pick(fillers, rows.values[key], rows.values[next_key])
        return rows, sources, fillers

    def _step_ids(self, sources: Tensor | None, count: int, ids: Tensor) -> Tensor:
        """A filler has none, nor a step whose frame has left with the slot before it."""
        store = self.store
        assert store.links is not None
        ids = torch.where(take(store.links.steps, ids.remainder(store.ledger.spare)), ids, -1)
        return ids if sources is None else store.kernels.spread_ids(ids, sources, 0, count)

    def cut(self, streams: Tensor, discard: bool) -> Offer:
        def remember(_: Tensor) -> Tensor | None:
            changed = end_newest(self.store, self.time, self.streams, streams)
            self.streams.reset("length", streams)
            return changed

        return Offer(None, remember=remember)
