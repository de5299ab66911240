"""Which runs of consecutive steps are replayed?"""

from typing import Any, ClassVar

import attrs
from torch import Tensor

from rlblocks.blocks.samplers import PrioritizedSampler
from rlblocks.checks import flag, one_of, setting, whole_number
from rlblocks.indexes.episode_starts import EpisodeStarts
from rlblocks.table.view import TableView, built_in, store_of


@attrs.frozen
class Slicing:
    """The steps that a buffer reads around each slot that a slice sampler returns."""

    length: int = setting(whole_number)
    pad: bool = setting(flag)
    burn_in: int = setting(whole_number, 0)

    needs = ("terminated",)

    @property
    def adds(self) -> tuple[str, ...]:
        return ("mask",) if self.pad or self.burn_in else ()


@attrs.frozen
class SliceSampler:
    """Draws `length` consecutive steps of one episode: fields and ids `[batch, length, ...]`.

    Args:
        by: `"start"` makes every valid start equally likely, `"episode"` every episode.
        pad: Whether a finished episode shorter than `length` is drawn too, whole and followed by
            zeros. `batch["mask"]` is then true for the real steps.
        burn_in: How many earlier steps come first, making `[batch, burn_in + length, ...]`. Their
            ids are -1. Where they are missing, they are zeros and `batch["mask"]` is false.
    """

    skips_undrawable: ClassVar[bool] = True

    length: int = setting(whole_number)
    by: str = setting(one_of, "start", "episode", default="start")
    pad: bool = setting(flag, default=False)
    burn_in: int = setting(whole_number, 0, default=0)

    @property
    def slicing(self) -> Slicing:
        return Slicing(self.length, self.pad, self.burn_in)

    @property
    def needs_order(self) -> bool:
        return self.by == "episode"

    def setup(self, table: TableView) -> None:
        store = store_of(table)
        if self.by == "episode" and store.episodes is not None:
            store.index(EpisodeStarts)  # now, as a compiled or captured step could not build it

    @built_in
    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, None]:
        store = store_of(table)
        if store.episodes is None:
            raise ValueError(
                "a slice sampler must be the sampler of a Buffer, which tracks episodes"
            )
        if self.by == "start":
            return table.random_slots(batch_size), None
        return store.index(EpisodeStarts).draw(store, batch_size), None


def _setting_of_starts(name: str) -> Any:
    return property(
        lambda self: getattr(self._starts, name),
        lambda self, value: setattr(self._starts, name, value),
    )


class PrioritizedSliceSampler:
    """Draws slices as `SliceSampler` does, each as likely as its first step's priority says.

    `options` are those of `PrioritizedSampler`. Weights have shape `[batch]`.
    """

    skips_undrawable = True
    alpha = _setting_of_starts("alpha")
    beta = _setting_of_starts("beta")
    eps = _setting_of_starts("eps")

    def __init__(
        self,
        name: str,
        length: int,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        *,
        pad: bool = False,
        burn_in: int = 0,
        **options: Any,
    ) -> None:
        self.name = name
        self.slicing = Slicing(length, pad, burn_in)
        self._starts = PrioritizedSampler(name, alpha, beta, eps, **options)

    def __repr__(self) -> str:
        return f"PrioritizedSliceSampler({self._starts}, {self.slicing})"

    def setup(self, table: TableView) -> None:
        self._starts.setup(table)

    @built_in
    def __call__(self, batch_size: int, table: TableView) -> tuple[Tensor, Tensor]:
        return self._starts(batch_size, table)

    def total_mass(self, table: TableView) -> tuple[Tensor, Tensor]:
        return self._starts.total_mass(table)

    def mass_of(self, table: TableView, ids: Tensor) -> Tensor:
        """float64 `[batch]`: the mass of each slice, given its ids `[batch, steps]`."""
        return self._starts.mass_of(table, ids[:, self.slicing.burn_in])

    def state_dict(self) -> dict[str, Any]:
        return self._starts.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._starts.load_state_dict(state)
