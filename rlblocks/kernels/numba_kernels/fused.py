"""The addresses and the room that `numba_loops.fused` and `fused_join` work with."""

import functools
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from rlblocks.kernels.numba_kernels.forms import Forms
from rlblocks.kernels.numba_kernels.outputs import at, room_for_window
from rlblocks.kernels.numba_loops import fused, fused_join
from rlblocks.kernels.numba_loops.pointers import entry_of
from rlblocks.kernels.structures import Ledger, Links, Reach
from rlblocks.storage.arrays import Storage
from rlblocks.storage.fields import Field
from rlblocks.storage.nesting import Key

__all__ = ["JoinPlan", "WritePlan"]

_MOST_VIEWS = 64


class WritePlan:
    """For writes of up to `room` rows of `fields`, and of priorities to `columns`.

    Each column is its values and its highest. Steps are numbered only with `lengths`. `check`
    and `commit` are the loops themselves, and their `plan_at` is `address`.
    """

    def __init__(
        self,
        ledger: Ledger,
        links: Links | None,
        storage: Storage,
        fields: Mapping[Key, Field],
        flags: list[str],
        frames: Mapping[Key, Key],
        columns: list[tuple[Tensor, Tensor]],
        newest: Tensor | None,
        lengths: Tensor | None,
        stream_count: int,
        room: int,
    ) -> None:
        forms, stream_forms = Forms(fields, storage.spans), Forms({"": Field((), torch.int64)}, {})
        width, entries = links.width if links else 0, 2 * room if frames else room
        changed = 3 * entries + min(3 * entries * width, ledger.capacity)
        sizes = np.array([entries] * 9 + [2 * width, changed])
        work = np.empty(sizes.sum(), np.int64)
        words = [ledger.address, links.address if links else 0, forms.address, stream_forms.address]
        words += [at(newest), at(lengths), stream_count]
        words += [*map(forms.address_of, flags), *[0] * (2 - len(flags)), len(columns), len(frames)]
        words += [room, *(work.ctypes.data + 8 * (sizes.cumsum() - sizes)).tolist(), 0, 0, 0]
        words += [word for values, highest in columns for word in (at(values), at(highest), 0, 0)]
        words += [forms.address_of(key) for pair in frames.items() for key in pair]
        array = np.array(words, np.int64)
        self.address, self._words = array.ctypes.data, array.data
        self.forms, self._pointed_to = forms, (stream_forms, storage, newest, lengths)
        self._changed, self._views = work[-changed:], dict[int, Tensor]()
        self._sources = work[(fused.SOURCES - fused.STREAMS) * entries :]

    check = functools.cached_property(lambda _: entry_of(fused.check))
    commit = functools.cached_property(lambda _: entry_of(fused.commit))

    def sources(self, entries: int) -> np.ndarray | None:
        """The step of each of the last check's `entries`; `None` unless some are fillers."""
        return None if self._words[fused.STEP_COUNT] == entries else self._sources[:entries].copy()

    def give(self, priorities: Iterable[Tensor]) -> None:
        """Names the newcomers' priorities, column by column, for the next `commit`."""
        word = fused.COLUMNS + 2
        for values in priorities:
            self._words[word] = values.data_ptr()
            self._words[word + 1] = values.dtype is torch.float64
            word += 4

    def changed(self, count: int) -> Tensor:
        """The `count` slots that the last commit changed, for use before the next."""
        view = self._views.get(count)
        if view is None:
            view = torch.from_numpy(self._changed[:count])
            if len(self._views) < _MOST_VIEWS:
                self._views[count] = view
        return view


class JoinPlan:
    """For steps that `steps` checks, which then wait in `storage` from `base`, in rings of `depth`.

    `receive` and `remember` are the loops themselves, and their `plan_at` is `address`.

    Args:
        extras: The keys of a step's position, of whether it ends, and of the priorities it carries.
        reward: A float32 or float64 field that must be finite.
        most_closed: The windows that one call may close.
    """

    def __init__(
        self,
        ledger: Ledger,
        steps: WritePlan,
        storage: Storage,
        base: int,
        depth: int,
        reach: Reach,
        extras: list[Key],
        kept_newest: Tensor | None,
        reward: Key | None,
        most_closed: int,
    ) -> None:
        self.receive, self._windows, self.remember = (
            entry_of(loop) for loop in (fused_join.receive, fused_join.windows, fused_join.remember)
        )
        work, spans = np.empty((2, most_closed), np.int64), [storage.spans[k][:2] for k in extras]
        words = [steps.address, base, depth, at(kept_newest), 0, 0]
        if reward is not None:
            words[-2:] = (
                steps.forms.address_of(reward),
                storage.fields[reward].dtype is torch.float64,
            )
        words += [reach.burn_in + reach.before, reach.after, reach.shortest, reach.short_episodes]
        words += [reach.stride, *spans[0], *spans[1], most_closed]
        words += [work[0].ctypes.data, work[1].ctypes.data, len(storage.blocks), len(spans) - 2]
        words += [word for pair in (*storage.blocks, *spans[2:]) for word in pair]
        array = np.array(words, np.int64)
        self.address, self._pointed_to = array.ctypes.data, (array, work, steps, kept_newest)
        self._reused, self._width = ledger.reused, reach.width

    def windows(self, found: int) -> Tensor:
        """The places `[steps, found]` of the windows that the received steps close."""
        out, out_at = room_for_window(self._reused, self._width, found)
        self._windows(self.address, found, out_at)
        return out
