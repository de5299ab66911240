"""The rows of each episode, in order."""

from torch import Tensor

from rlblocks.kernels.structures import EpisodeOrder, Links
from rlblocks.state.state import State


class Episodes(EpisodeOrder):
    """Of the held steps, or of the `drawable` ones."""

    reads: frozenset[str] = frozenset()
    stays = True

    def __init__(self, state: State, links: Links, drawable: bool) -> None:
        among = links.drawable.flags if drawable else links.steps
        super().__init__(links, among, state.new_set() if drawable else None)

    def update(self, state: State, slots: Tensor, moved: bool) -> None:
        state.kernels.file_steps(self, slots)


def episode_order(state: State, links: Links, drawable: bool) -> Episodes | None:
    """The index, for a back end that uses one."""
    return state.index(Episodes, links, drawable) if state.kernels.KEEPS_LISTS else None


def episode_slots(state: State, count: int) -> Tensor:
    """See `TableView.episode_slots`."""
    links = state.links
    if links is None or links.reach.crosses:
        raise ValueError(
            'drawing by episode needs steps that are joined on read (join="read"), and slices '
            "that do not cross episodes"
        )
    if not links.whole_episodes:
        raise ValueError('a reservoir holds segments, not episodes: use by="start", or FIFO()')
    order = episode_order(state, links, True)
    return state.kernels.episode_slots(state.ledger, links, order, count)
