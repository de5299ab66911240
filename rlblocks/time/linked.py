"""Joining on read: each step is stored once, with a link to the step before it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlblocks.checks import warn
from rlblocks.kernels.structures import FILLER
from rlblocks.storage.arrays import Storage
from rlblocks.storage.fields import Field
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import pick, take
from rlblocks.storage.nesting import Key, keys_under, renamed
from rlblocks.table.steps import Steps
from rlblocks.table.store import Store
from rlblocks.time.direct import Offer, end_newest, try_readers
from rlblocks.time.fields import TimeFields
from rlblocks.time.flags import check_flags, episode_ends
from rlblocks.time.reading import Reading
from rlblocks.time.streams import Streams


class WithFillers(Incoming):
    """The rows of `steps` by their `sources`, each field made when it is asked for.

    Of two entries with one source the first is a filler, whose next frame is the step's own.
    """

    __slots__ = ("_fillers", "_own_frames", "_sources", "_steps")

    def __init__(
        self,
        steps: Incoming,
        sources: Tensor,
        frames: Mapping[Key, Key],
        fillers: Tensor | None = None,
    ) -> None:
        super().__init__({}, steps.fields, sources.shape[0], steps.device)
        self._steps, self._sources, self._fillers = steps, sources, fillers
        self._own_frames = {next_key: key for key, next_key in frames.items()}
        self.carried = {name: take(values, sources) for name, values in steps.carried.items()}

    def tensor(self, key: Key) -> Any:
        if key not in self.values:
            sources, fillers = self._sources, self._fillers
            values = take(self._steps.tensor(key), sources)
            if key in self._own_frames:
                fillers = pad(sources[1:] == sources[:-1], (0, 1)) if fillers is None else fillers
                values = pick(fillers, self.tensor(self._own_frames[key]), values)
            self.values[key] = values
        return self.values[key]

    def for_storage(self, storage: Storage, slots: Tensor | None = None) -> dict[Key, Any]:
        values = {key: self.tensor(key) for key in storage.keys}
        return Incoming(values, self.fields, self.count, self.device).for_storage(storage, slots)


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
        kernels, ledger, count = store.kernels, store.ledger, rows.count
        newest, lengths = state["newest"], state["length"]
        ends = episode_ends(ledger, self.flags, rows)
        follows, positions = kernels.number_steps(
            ledger, newest, lengths, streams, ends, None, count
        )
        steps, starts, single = store.steps, False, rows.single
        if not steps.frames:
            return Offer(rows, newest, streams, (follows, positions, ends, None, lengths))
        for key, next_key in steps.frames.items():
            starts |= kernels.compare_frames(
                ledger, steps.storage, rows, key, next_key, follows, positions
            )
        sources = roles = None
        if starts:
            self._report_breaks(positions, rows.mask)
            sources, fillers, ends, streams, mask = kernels.insert_fillers(
                positions, ends, streams, rows.mask
            )
            rows = WithFillers(rows, sources, steps.frames, fillers)
            rows.mask, roles = mask, fillers.view(torch.int8) * FILLER
            follows, positions = kernels.number_steps(
                ledger, newest, lengths, streams, ends, fillers, rows.count
            )
        marks = follows, positions, ends, roles, lengths
        step_ids = functools.partial(kernels.step_ids, ledger, store.links, sources, count)
        return Offer(rows, newest, streams, marks, None, None if single else step_ids)

    def _report_breaks(self, positions: Tensor, mask: Tensor | None) -> None:
        store, time = self.store, self.time
        if not store.on_host:
            store.faults.count("frame", positions < 0, mask)
        elif store.kernels.first_outside(positions, 0, 2**63 - 1) >= 0:
            warn(
                f"a step's {time.obs!r} is not the previous step's {time.next_obs!r}, so it begins "
                "a new episode; after a reset call end_episode, and give each environment its own "
                "stream"
            )

    def cut(self, streams: Tensor, discard: bool) -> Offer:
        def remember(_: Tensor) -> Tensor | None:
            changed = end_newest(self.store, self.time, self.streams, streams)
            self.streams.reset("length", streams)
            return changed

        return Offer(None, remember=remember)
