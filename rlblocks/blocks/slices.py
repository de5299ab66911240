"""Runs of consecutive steps: the reader that makes them, and samplers that bring one."""

from typing import Any

import attrs
from torch import Tensor

from rlblocks.blocks.samplers import PrioritizedSampler
from rlblocks.checks import one_of, optional, require_setting, setting, whole_number
from rlblocks.time.window import Window
from rlblocks.view import TableView


@attrs.frozen
class Slice:
    """Makes a row `length` consecutive steps: fields `[batch, burn_in + length, ...]`.

    Each step is read as a single row would be, by the buffer's other readers. Joined on read, ids
    have the same two axes; joined on write, a slice is one row with one id.

    Args:
        burn_in: How many earlier steps come first. Their ids are -1. Where they are missing, they
            are zeros and `batch["mask"]` is false.
        stride: Slices start at an episode's steps 0, `stride`, 2 `stride` and so on, and unless
            they are padded, also where its last full slice does. With `"cross"`, they start at
            every `stride`-th step of the stream.
        ends: `"avoid"` keeps a slice within its episode, and never draws a shorter episode.
            `"pad_short"` draws that whole, and fills it up with zeros where `batch["mask"]` is
            false. `"pad"` starts such a slice at every step of a finished episode. `"cross"` runs
            on into the stream's next episode, and `batch["is_first"]` marks each episode's first
            step. By default slices are as with `"avoid"`, but the end of an episode that is too
            short raises `ValueError`.
    """

    length: int = setting(whole_number)
    burn_in: int = setting(whole_number, 0, default=0)
    stride: int = setting(whole_number, default=1)
    ends: str | None = setting(optional(one_of), "avoid", "pad", "pad_short", "cross", default=None)

    @property
    def before(self) -> int:
        """The burn-in steps."""
        return self.burn_in

    @property
    def after(self) -> int:
        """The steps that follow a slice's first."""
        return self.length - 1

    @property
    def slice_ends(self) -> str | None:
        """Tells the buffer that this reader makes slices, and which of them can be drawn."""
        return self.ends

    @property
    def slice_stride(self) -> int:
        """Tells the buffer where slices start."""
        return self.stride

    def __call__(self, window: Window) -> dict[str, Any]:
        marks = {"mask": window.real} if self.burn_in or self.ends in ("pad", "pad_short") else {}
        if self.ends == "cross":
            marks["is_first"] = (window.positions == 0) & marks.get("mask", True)
        for name in marks:
            if name in window:
                raise ValueError(f"{self} adds a field {name!r}, and would hide yours: rename it")
        return window.rows(marks.get("mask")) | marks


def _require_slices(sampler: Any, table: TableView) -> None:
    if sampler.slice_reader not in table.readers:
        raise ValueError(
            f"{sampler} cannot give slices here, as the buffer does not read any: make it the "
            f"buffer's sampler, or pass readers=[{sampler.slice_reader}]"
        )


@attrs.frozen
class SliceSampler:
    """Draws slices uniformly, and brings the `Slice` that reads them.

    Args:
        by: `"start"` makes every valid start equally likely, `"episode"` every episode.
        length, burn_in, stride, ends: As for `Slice`.
    """

    length: int = setting(whole_number)
    by: str = setting(one_of, "start", "episode", default="start")
    burn_in: int = setting(whole_number, 0, default=0, kw_only=True)
    stride: int = attrs.field(default=1, kw_only=True)
    ends: str | None = attrs.field(default=None, kw_only=True)
    slice_reader: Slice = attrs.field(init=False, repr=False)

    @slice_reader.default
    def _reader(self) -> Slice:
        return Slice(self.length, self.burn_in, self.stride, self.ends)

    def setup(self, table: TableView) -> None:
        """Builds the index of episodes, if `by="episode"`."""
        if self.by == "episode":
            table.episode_slots(0)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        _require_slices(self, table)
        draw = table.random_slots if self.by == "start" else table.episode_slots
        return draw(batch_size), None


def _setting_of_starts(name: str) -> Any:
    return property(
        lambda self: getattr(self._starts, name),
        lambda self, value: setattr(self._starts, name, value),
        doc=f"The `{name}` of `PrioritizedSampler`, which can be set at any time.",
    )


class PrioritizedSliceSampler:
    """Draws slices as `SliceSampler` does, each as likely as its first step's priority says.

    `options` are those of `PrioritizedSampler`. Weights have shape `[batch]`.
    """

    slice_reader: Slice
    name = _setting_of_starts("name")
    alpha = _setting_of_starts("alpha")
    beta = _setting_of_starts("beta")
    eps = _setting_of_starts("eps")
    stratified = _setting_of_starts("stratified")
    replace = _setting_of_starts("replace")

    def __init__(
        self,
        name: str,
        length: int,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        *,
        burn_in: int = 0,
        stride: int = 1,
        ends: str | None = None,
        **options: Any,
    ) -> None:
        vars(self)["slice_reader"] = Slice(length, burn_in, stride, ends)
        self._starts = PrioritizedSampler(name, alpha, beta, eps, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        advice = "to change anything but how it weighs starts, build a new PrioritizedSliceSampler"
        require_setting(self, PrioritizedSliceSampler, name, advice)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"PrioritizedSliceSampler({self._starts}, {self.slice_reader})"

    def setup(self, table: TableView) -> None:
        """Builds the sum tree."""
        self._starts.setup(table)

    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, Tensor]:
        _require_slices(self, table)
        return self._starts(batch_size, table)

    def total_mass(self, table: TableView) -> tuple[Tensor, Tensor]:
        """As `PrioritizedSampler.total_mass`, over the slices."""
        return self._starts.total_mass(table)

    def mass_of(self, table: TableView, ids: Tensor) -> Tensor:
        """float64 `[batch]`: the mass of each slice, given a batch's ids."""
        return self._starts.mass_of(
            table, ids if ids.ndim == 1 else ids[:, self.slice_reader.burn_in]
        )

    def state_dict(self) -> dict[str, Any]:
        """`alpha`, `beta` and `eps`, which may have been annealed."""
        return self._starts.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a `state_dict`."""
        self._starts.load_state_dict(state)
