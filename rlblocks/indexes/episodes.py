"""Drawing an episode first, and then one of its drawable rows."""

from torch import Tensor

from rlblocks.kernels.structures import FUTURE
from rlblocks.storage.indexing import take
from rlblocks.table.store import Store


class EpisodeHeads:
    """An episode's first drawable row stands for it."""

    reads: frozenset[str] = frozenset()

    def __init__(self, store: Store) -> None:
        if store.links is None or store.links.reach.crosses:
            raise ValueError(
                'drawing by episode needs steps that are joined on read (join="read"), and slices '
                "that do not cross episodes"
            )
        if not store.links.whole_episodes:
            raise ValueError('a reservoir holds segments, not episodes: use by="start", or FIFO()')
        self._links, self._heads = store.links, store.new_set()

    def update(self, store: Store, slots: Tensor, moved: bool) -> None:
        links, kernels = self._links, store.kernels
        stride, drawable = links.reach.stride, links.drawable.flags
        slots = kernels.window(links, slots, 0, stride).view(-1)
        earlier = kernels.window(links, slots, stride, 0)[0]
        follows = take(drawable, earlier) & (earlier != slots)
        kernels.set_members(self._heads, slots, take(drawable, slots) & ~follows)

    def draw(self, store: Store, count: int) -> Tensor:
        kernels, ledger, links = store.kernels, store.ledger, self._links
        heads = kernels.random_members(ledger, self._heads, count)
        fractions = kernels.random(ledger, count)
        return kernels.pick_steps(ledger, links, links.drawable.flags, heads, FUTURE, fractions)

    def clear(self) -> None:
        self._heads.clear()
