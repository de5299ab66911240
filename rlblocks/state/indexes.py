"""The indexes that blocks have asked a table for."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from torch import Tensor

SLOTS_AT_ONCE = 2**15  # torch's index updates take up to a kilobyte a slot
_IDLE_UPDATES = 1000
_REMEMBERED = 16


class Index(Protocol):
    """Something derived from a table's `State`, which it only reads. It is never saved."""

    reads: frozenset[str]
    """The columns and fields that it depends on."""

    def update(self, state: Any, slots: Tensor, moved: bool) -> None:
        """Catches up with `slots`, which may repeat and may be the spare slot.

        `moved` is false if only their priorities or fields have changed.
        """

    def clear(self) -> None: ...


AnIndex = TypeVar("AnIndex", bound=Index)


class Indexes:
    """Builds an index on first use, and drops it once others of its kind have taken its place.

    That is when it goes unused from one newer index of its kind to the next, or for a long time
    after one. Annealing a setting thus keeps two. One that has `stays = True` is never dropped,
    nor is any while there is a graph. A graph that writes keeps only the indexes current that it
    was made with, so any other is then built anew for each use.
    """

    def __init__(self) -> None:
        self.built: dict[Any, Any] = {}
        self._idle: dict[Any, int] = {}  # unused since a newer one was built, for so many updates
        self._dropped: list[Any] = []

    def get(
        self, state: Any, kind: Callable[..., AnIndex], settings: tuple[Hashable, ...]
    ) -> AnIndex:
        """The table's one `kind(state, *settings)`. Ask for each use, as it may be dropped."""
        key = kind, settings
        index = self.built.get(key)
        if index is None:
            state.graphs.refuse_if_recording("build an index")
            index = kind(state, *settings)
            self.fill(state, index)
            if not state.graphs.write:
                # Before the first row, blocks are only being set up.
                if state.steps.keys and not state.graphs.read:
                    self._make_way(key)
                self.built[key] = index
        elif self._idle and key in self._idle:
            del self._idle[key]
        return index

    def drop(self, key: Any) -> None:
        self._idle.pop(key, None)
        self.built.pop(key, None)
        self._dropped = [hash(key), *self._dropped[:_REMEMBERED]]

    def _make_way(self, key: Any) -> None:
        """Settings that come back are used in turn with others, and so displace none."""
        returns = hash(key) in self._dropped
        for other, index in list(self.built.items()):
            if other[0] is key[0] and not getattr(index, "stays", False):
                if other in self._idle and not returns:
                    self.drop(other)
                else:
                    self._idle[other] = 0

    def fill(self, state: Any, index: Index) -> None:
        index.clear()
        for slots in state.written_slots():
            index.update(state, slots, True)

    def moved(self, state: Any, slots: Tensor) -> None:
        """After rows came to `slots` or left them, or became drawable or ceased to be."""
        for part in (slots,) if slots.shape[0] <= SLOTS_AT_ONCE else slots.split(SLOTS_AT_ONCE):
            for index in self.built.values():
                index.update(state, part, True)
        if self._idle and state.on_host:
            self._idle = {key: updates + 1 for key, updates in self._idle.items()}
            for key in [key for key, updates in self._idle.items() if updates > _IDLE_UPDATES]:
                self.drop(key)

    def revalued(self, state: Any, name: str, slots: Tensor) -> None:
        """After the column or field `name` was written at `slots`."""
        for index in self.built.values():
            if name in index.reads:
                index.update(state, slots, False)
