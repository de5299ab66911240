"""A list of readers: how far they reach together, and making rows with them."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rlblocks.checks import one_of
from rlblocks.declarations import NO_SLICES, Declarations
from rlblocks.kernels import torch_kernels
from rlblocks.kernels.structures import Reach
from rlblocks.state.steps import Steps
from rlblocks.state.time_fields import TimeFields, missing_field
from rlblocks.storage.arrays import blank, require_host
from rlblocks.storage.fields import Field
from rlblocks.storage.free_memory import require_room
from rlblocks.storage.incoming import Incoming
from rlblocks.storage.indexing import take
from rlblocks.storage.nesting import Key, MissingFieldError, flatten, is_flat, label, root
from rlblocks.time.window import Window


def checked_readers(readers: Any) -> tuple[Any, ...]:
    found = tuple(readers) if isinstance(readers, Iterable) else (None,)
    for reader in found:
        is_reader = callable(reader) and hasattr(reader, "before") and hasattr(reader, "after")
        if not is_reader or isinstance(reader, type):
            raise TypeError(
                "readers must list blocks such as NStep(3, 0.99): callables of a window, with the "
                f"attributes before and after; got {readers!r}"
            )
    return found


class Reading:
    """Raises `ValueError` for readers that cannot work together.

    Attributes:
        slicer: The reader that makes slices, if any. The others then read each of its steps.
        reach: The steps that a row needs.
        joins: Whether it needs any but its own.
        least_episode: Shorter episodes are refused, as no slice would ever have their steps.
    """

    def __init__(self, readers: tuple[Any, ...]) -> None:
        self.readers = readers
        declared = [Declarations.of(reader, "reader") for reader in readers]
        spans = [(r, own.before, own.after) for r, own in zip(readers, declared, strict=True)]
        slicers = [at for at, own in enumerate(declared) if own.slice_ends != NO_SLICES]
        self.slicer: Any
        self.slicer, burn_in, later = spans[slicers[0]] if slicers else (None, 0, 0)
        # A stack must know where its row ends, so the readers that look ahead go first.
        self._spans = sorted((s for s in spans if s[0] is not self.slicer), key=lambda s: not s[2])
        self._relabellers = [reader for reader in readers if hasattr(reader, "relabel")]
        self._before = max((span[1] for span in self._spans), default=0)
        self._after = max((span[2] for span in self._spans), default=0)
        self.reads_episode = any(own.reads_episode for own in declared)
        self.stacks_frames = any(own.stacks_frames for own in declared)
        self.least_episode = 0
        returned = [name for own in declared for name in own.returned_fields]
        self.discounts = "discount" in returned
        if len(set(returned)) < len(returned) or len(slicers) > 1:
            raise ValueError(f"two of the readers {list(readers)} would write the same field")
        self.reach = Reach(before=self._before, burn_in=burn_in, after=self._after + later)
        if self.slicer is not None:
            if self.reads_episode:
                raise ValueError(
                    "slices cannot be combined with a reader of whole episodes, which would choose "
                    "anew for each step; use NStep(n, gamma) with it instead"
                )
            ends, stride = declared[slicers[0]].slice_ends, declared[slicers[0]].slice_stride
            if ends is None:
                ends, self.least_episode = "avoid", later + 1
            one_of("ends", ends, "avoid", "pad", "pad_short", "cross")
            self.reach = attrs.evolve(
                self.reach,
                shortest=0 if ends == "pad" else later,
                short_episodes=ends == "pad_short",
                stride=min(stride, 2**62),  # which no episode reaches
                last_start=stride > 1 and ends in ("avoid", "pad_short"),
                crosses=ends == "cross",
            )
            self._masks_ids = bool(burn_in) or ends.startswith("pad")
        self.joins = self.reach.width > 1 or self.slicer is not None or self.reads_episode
        self._has_own_windows = self.slicer is not None or bool(self._relabellers)
        self.centre, self._slice = self._before + burn_in, (burn_in, later)
        require_room(64 * self.reach.width, torch.device("cpu"))
        self._left: tuple[Any, ...] = None, None, None  # the last call's, which the next repeats

    def read(self, window: Window, crosses: bool) -> tuple[dict[Key, Any], Any]:
        """The rows' values, and their ids if the steps have any.

        `crosses` says that the window's places run on past the ends of episodes.
        """
        if self.slicer is None:
            return self._rows(self._within_episode(window) if crosses else window, True)
        window.before, window.after = self._slice
        window._lead, window._read_rows = self._before, functools.partial(self._each_step, crosses)
        values, ids = self._returned(self.slicer, self.slicer(window), window), window._slice_ids
        window._made = values
        if ids is None and window._steps.ids is not None:
            ids = take(window._steps.ids, window._by_row())
        if ids is not None and self._masks_ids:
            ids.masked_fill_(~window.real, -1)[:, : window.before].fill_(-1)
        return values, ids

    def _each_step(self, crosses: bool, window: Window) -> dict[Key, Any]:
        """The rows `[count, length, ...]` of a slice's steps, each read in a window of its own."""
        shape, steps = (window.count, sum(self._slice) + 1), window._steps
        if not self._spans:
            rows, window._slice_ids = steps.read(
                window._kernels, window._by_row(), steps.keys, (), True
            )
            return rows
        places = window._places.unfold(0, shape[1], 1).flatten(1).contiguous()
        inner = Window(
            window._state,
            window._kernels,
            steps,
            window.names,
            places,
            self._before,
            places.shape[1],
        )
        rows = self._rows(self._within_episode(inner) if crosses else inner, False)[0]
        window._end, window._covered = inner._end, inner._covered
        return {key: values.reshape(*shape, *values.shape[1:]) for key, values in rows.items()}

    def _within_episode(self, window: Window) -> Window:
        if self._before or self._after:
            positions = window._positions(window._places)
            offsets = torch.arange(-self._before, self._after + 1, device=positions.device)[:, None]
            same = positions - positions[self._before] == offsets
            first, last = -same[: self._before].sum(0), same[self._before + 1 :].sum(0)
            window._places = window._places.gather(0, offsets.clamp(first, last) + self._before)
        return window

    def _rows(self, window: Window, with_ids: bool) -> tuple[dict[Key, Any], Any]:
        for reader in self._relabellers:
            self._relabel(reader, window)
        returned: dict[Key, Any] = {}
        for reader, window.before, window.after in self._spans:
            self._add(returned, reader, reader(window), window)
        return self._complete(returned, window, with_ids)

    def _add(self, returned: dict[Key, Any], reader: Any, result: Any, window: Window) -> None:
        values = self._returned(reader, result, window)
        if returned and (shared := returned.keys() & values.keys()):
            key = next(key for key in values if key in shared)
            raise ValueError(f"{reader} and another write the same field, {label(key)}")
        returned.update(values)
        if values is not result:  # whereas a path replaces only that entry of a nested field
            window._replaced += tuple(name for name in result if type(name) is str)

    def _complete(
        self, returned: dict[Key, Any], window: Window, with_ids: bool
    ) -> tuple[dict[Key, Any], Any]:
        """With the fields that no reader has returned, and the ids."""
        steps = window._steps
        wanted = (
            *returned,
            window._replaced,
            window._covered,
            window._prefix,
            window._end,
            *(window._changed or ()),
        )
        if self._left[0] != wanted or self._left[1] != steps.keys:
            left = wanted, steps.keys, self._left_to_read(steps, returned, window)
            if not torch.compiler.is_dynamo_compiling():
                self._left = left
        else:
            left = self._left
        keys, rows, changed, order, window._is_flat = left[2]
        values, ids = steps.read(window._kernels, window._places, keys, rows, with_ids)
        window._made = returned
        if window._changed:
            window._made = [*returned, *(key for key, _ in changed)]
            for key, row in changed:
                each = window._changed[key]
                values[key] = (
                    each[:, row] if self._before or self._after else each.squeeze(1)
                ).contiguous()
        return {**order, **values, **returned}, ids

    def _left_to_read(self, steps: Steps, returned: Mapping[Key, Any], window: Window) -> Any:
        """The keys that no reader gave, and the window's step for each; the same in pairs for those
        that were relabelled; all of a row's keys in order; and whether none is nested."""
        replaced, own, changed = {*returned, *window._replaced}, self._before, window._changed or ()
        last = [key for name in window._covered for key in steps.keys_of(name)]
        if window._prefix is not None:
            last += [key for key in steps.keys if root(key).startswith(window._prefix)]
        rows = {
            k: own + window._end if k in last else own
            for k in steps.keys
            if k not in replaced and root(k) not in replaced
        }
        keys = tuple(key for key in rows if key not in changed)
        order = dict.fromkeys(key for key in steps.keys if key in rows or key in returned)
        relabelled = [(key, row) for key, row in rows.items() if key in changed]
        flat = is_flat([*order, *returned])
        return keys, (*(rows[key] for key in keys), own), relabelled, order, flat

    def _returned(self, reader: Any, result: Any, window: Window) -> dict[Key, Any]:
        """What a reader returned, by key, once checked."""
        count, device = window._count, window._device
        if type(result) is dict:
            for name, values in result.items():
                if (
                    type(values) is not Tensor
                    or (type(name) is not str and name not in window._steps.fields)
                    or values.requires_grad
                ):
                    break
                if not values.ndim or values.shape[0] != count or values.device != device:
                    break
            else:
                return result
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{reader} must return a mapping of fields, got {type(result).__name__}"
            )
        paths = {
            key: values for key, values in result.items() if type(key) is tuple and key in window
        }
        flat = flatten({k: v for k, v in result.items() if k not in paths}, lambda *_: False)
        for (*above, name), values in paths.items():
            flat |= flatten({name: values}, lambda *_: False, tuple(above), positions=True)
        for key, values in flat.items():
            objects = isinstance(values, np.ndarray) and values.dtype.hasobject
            if not (objects or isinstance(values, Tensor)):
                kind = type(values).__name__
                raise TypeError(f"{reader} must return tensors, but {label(key)} is a {kind}")
            if values.shape[:1] != (count,):
                raise ValueError(
                    f"{reader} must return {label(key)} with the shape [{count}, ...], one entry "
                    f"for each of the window's rows; got {list(values.shape)}"
                )
            flat[key] = values if objects else values.detach().to(device)
        return flat

    def _relabel(self, reader: Any, window: Window) -> None:
        """Makes the other readers see the steps with this one's changes."""
        steps, (width, count), centre = window._steps, window._places.shape, self._before
        window.before, window.after = centre, self._after
        changed = self._returned(reader, reader.relabel(window), window)
        for key, values in changed.items():
            wanted = (count, width, *steps.fields[key].shape) if key in steps.fields else None
            if values.shape != wanted:
                raise ValueError(
                    f"{reader} must relabel fields that the steps have, in their shapes; "
                    f"{label(key)} is {list(values.shape)}, not {wanted and list(wanted)}"
                )
        flags = changed.get(window.names.terminated)
        changed = {**(window._changed or {}), **changed}
        if flags is not None and self._after:  # a new goal may end the episode sooner
            ended = flags[..., None].flatten(2)[:, centre:-1].ne(0).all(2).cumsum(1) > 0
            columns = torch.arange(width, device=flags.device).minimum(
                width - 1 - ended.sum(1, True)
            )
            rows = torch.arange(count, device=flags.device)[:, None] * width
            changed = {
                key: take(values.flatten(0, 1), rows + columns) for key, values in changed.items()
            }
            window._places = window._places.gather(0, columns.T).contiguous()
        window._changed = changed

    def try_out(
        self, fields: Mapping[Key, Field], sample: Incoming | None, time: TimeFields, device: Any
    ) -> SimpleNamespace:
        """Reads copies of one step, so that unfit fields are refused before any row is taken.

        Returns the `fields` of a row as read, and whether it has the `last_flags` of its window.
        """
        require_host(fields, device)
        if not self.readers:
            return SimpleNamespace(fields=dict(fields), last_flags=True)
        require_room(16 * self.reach.width * sum(f.nbytes for f in fields.values()), device)
        step = {
            key: blank(1, field, device) if sample is None else sample.tensor(key)[:1]
            for key, field in fields.items()
        }
        width = self.reach.width
        widths = {
            width,
            sum(self._slice) + 1,
            *(before + 1 + after for _, before, after in self._spans),
        }
        count = next(
            n for n in itertools.count(7, 2) if n not in widths
        )  # so that a wrong axis shows
        places = torch.zeros(width, count, dtype=torch.int64, device=device)
        steps = Steps(step, fields, positions=places[0])
        window = Window(None, torch_kernels, steps, time, places, self.centre, count)
        try:
            values = self.read(window, False)[0]
        except MissingFieldError as error:
            readers = self.readers[0] if len(self.readers) == 1 else f"one of {list(self.readers)}"
            raise missing_field(readers, error.name, time, fields) from None
        ends_with_window = window._end == self._after
        return SimpleNamespace(
            fields={key: Field.of(value) for key, value in values.items()},
            last_flags=ends_with_window and (not self._after or time.truncated in window._covered),
        )
