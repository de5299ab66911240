"""The timeline under FIFO: steps are stored once, linked, and joined when they are sampled."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlblocks.blocks.slices import Slicing
from rlblocks.kernels.indexing import chosen_first, pick, take
from rlblocks.kernels.structures import FILLER, Links
from rlblocks.table.episodes import Episodes
from rlblocks.table.fields import Field
from rlblocks.table.nesting import Key, keys_under, renamed, root
from rlblocks.table.rows import Rows
from rlblocks.table.store import Store
from rlblocks.time.direct import NUMBER, plan_truncation, read_each
from rlblocks.time.fields import TimeFields, episode_ends
from rlblocks.time.streams import Streams
from rlblocks.time.window import Window, apply_readers, reach


class LinkedIntake:
    """Writes each step with the way back to the step before it.

    With `share_frames` only `next_obs` is stored, and a step's `obs` is the previous step's. An
    episode's first frame then takes a slot of its own, a filler.
    """

    layout = "linked steps"

    def __init__(
        self, store: Store, eviction: Any, names: TimeFields, streams: Streams, share_frames: bool
    ) -> None:
        self.store, self.eviction, self.names, self.streams = store, eviction, names, streams
        self.share_frames = share_frames
        streams.keep("newest", NUMBER, -1)
        streams.keep("open", NUMBER, -1)  # the arrival of the newest step, while its episode lasts

    def prepare(self, fields: dict[Key, Field]) -> None:
        pass

    def write(self, rows: Rows, streams: Tensor | int) -> Tensor:
        ends = episode_ends(self.names, rows)
        if self.share_frames:
            return self._write_frames(rows, streams, ends)
        return self._write(rows, streams, ends, None)

    def _write(
        self, rows: Rows, streams: Tensor | int, ends: Tensor, fillers: Tensor | None
    ) -> Tensor:
        kernels, state = self.store.kernels, self.streams.arrays
        gaps, leaves = kernels.chain(state["open"], streams, ends, rows.arrivals)
        if fillers is None:
            rows.marks = gaps, ends, None
        else:
            rows.marks = gaps.masked_fill(fillers, 0), ends, fillers.to(torch.int8) * FILLER

        def then(ids: Tensor) -> None:
            kernels.remember(state["open"], streams, leaves)
            kernels.remember(state["newest"], streams, ids)

        return self.store.write(rows, self.eviction, then)

    def _write_frames(self, rows: Rows, streams: Tensor | int, ends: Tensor) -> Tensor:
        store, names, count = self.store, self.names, rows.count
        starts = self._starts(rows, streams, ends)
        fields = {key: field for key, field in rows.fields.items() if root(key) != names.obs}
        if store.eager and not starts.any():
            rows.fields = fields
            ids = self._write(rows, streams, ends, None)
        else:
            real = torch.ones_like(starts) if rows.mask is None else rows.mask
            order, mask = chosen_first(torch.stack([starts & real, real], 1).view(-1))
            source, fillers = order // 2, order % 2 == 0
            rows = rows.select(source, mask)
            for key in keys_under(names.obs, rows.leaves):
                following = renamed(key, names.next_obs)
                rows.leaves[following] = pick(fillers, rows.leaves[key], rows.leaves[following])
            rows.fields = fields
            streams = self.streams.select(streams, source, mask)
            written = self._write(rows, streams, ends[source] & ~fillers, fillers)
            ids = written.new_full((count + 1,), -1)
            ids = ids.scatter_(0, source.masked_fill(fillers, count), written)[:count]
        # A step whose own frame has left with the step before it is not held.
        assert store.episodes is not None and store.episodes.steps is not None
        return ids.masked_fill(~store.episodes.steps.flags[ids % store.capacity], -1)

    def _starts(self, rows: Rows, streams: Tensor | int, ends: Tensor) -> Tensor:
        """Which steps need a filler: an episode's first, and any whose frame would be lost."""
        store, ledger = self.store, self.store.ledger
        gaps, _ = store.kernels.chain(self.streams.arrays["open"], streams, ends, rows.arrivals)
        own, arrivals = ledger.ramp(rows.count) - gaps, rows.arrivals - gaps
        slots = (arrivals - ledger.origin) % store.capacity
        differs = torch.zeros_like(ends)
        for key in keys_under(self.names.obs, rows.leaves):
            following = renamed(key, self.names.next_obs)
            previous = take(store.storage[following], slots) if store.storage.keys else None
            if rows.count > 1 or previous is None:
                previous = pick(own >= 0, take(rows.tensor(following), own.clamp(min=0)), previous)
            frames = rows.tensor(key)
            differs |= (_bytes(frames) != _bytes(previous)).any(1)
        differs &= (gaps > 0) & (arrivals >= ledger.arrived - ledger.size)
        if not store.eager:
            store.faults.count("frame", differs, rows.mask)
        elif differs.any():
            warnings.warn(
                f"a step's {self.names.obs!r} is not the previous step's {self.names.next_obs!r}, "
                "so it begins a new episode; after a reset call end_episode, and give each "
                "environment its own stream",
                stacklevel=7,
            )
        return differs | (gaps == 0)

    def cut(self, streams: Tensor, discard: bool) -> None:
        store = self.store
        assert store.episodes is not None
        links = store.episodes.links
        slots, truncate = plan_truncation(store, self.names, self.streams, streams)

        def change() -> None:
            truncate()
            self.streams.reset("open", streams)
            links.ended.index_fill_(0, slots, True)
            store.reindex(slots, False)

        store.commit(change)


def _bytes(frames: Tensor) -> Tensor:
    """`[n, bytes]`, in which NaN equals itself."""
    flat = frames.reshape(frames.shape[0], -1)
    return (flat if flat.stride(1) == 1 else flat.new_empty(flat.shape).copy_(flat)).view(
        torch.uint8
    )


class LinkedReading:
    """Reads transitions through `readers`, or slices, by following the links."""

    def __init__(
        self,
        store: Store,
        names: TimeFields,
        readers: Sequence[Any],
        slicing: Slicing | None,
        share_frames: bool,
    ) -> None:
        assert store.episodes is not None
        self.store, self.names, self.readers, self.slicing = store, names, readers, slicing
        self.links: Links = store.episodes.links
        self.share_frames = share_frames
        self._before, self._after = reach(readers)

    def stored(self, slots: Tensor, keys: tuple[Key, ...] | None = None) -> dict[Key, Any]:
        """The steps at `slots`, as they came."""
        store, names = self.store, self.names
        if not self.share_frames or store.schema is None:
            return store.read(slots, keys)[0]
        keys = tuple(store.schema.fields) if keys is None else keys
        frames = {key: renamed(key, names.next_obs) for key in keys if root(key) == names.obs}
        others = tuple(key for key in keys if key not in frames)
        values = store.read(slots, others)[0] if others else {}
        if frames:
            earlier = store.read(take(self.links.previous, slots), tuple(frames.values()))[0]
            values |= {key: earlier[following] for key, following in frames.items()}
        return {key: values[key] for key in keys}

    def __call__(self, slots: Tensor) -> tuple[dict[Key, Any], Tensor]:
        if self.slicing is not None:
            return self._slices(self.slicing, slots)
        store, links = self.store, self.links
        assert store.schema is not None
        places, real = store.kernels.window(links, slots, self._before, self._after)
        if self.share_frames:
            fillers = take(links.role, places) == FILLER
            places = torch.where(fillers, take(links.next, places), places)
        window = Window(
            store.kernels,
            self.names,
            list(store.schema.fields),
            self.stored,
            places,
            real,
            self._before,
        )
        return apply_readers(self.readers, window), take(store.ledger.ids, slots)

    def _slices(self, slicing: Slicing, slots: Tensor) -> tuple[dict[Key, Any], Tensor]:
        store = self.store
        places, real = store.kernels.window(self.links, slots, slicing.burn_in, slicing.length - 1)
        values, ids = store.read(places)
        if self.readers:
            values = read_each(store, self.readers, self.names, values, ids)
        if slicing.adds:
            values = {key: pick(real, value) for key, value in values.items()}
            values["mask"] = real
            ids.masked_fill_(~real, -1)[:, : slicing.burn_in].fill_(-1)
        return values, ids


def follow_episodes(
    store: Store, before: int, after: int, tail: int, fillers: bool, share_frames: bool
) -> None:
    links = Links(store.ledger, before, after, tail)
    store.episodes = Episodes(store, links, fillers or share_frames, share_frames)
