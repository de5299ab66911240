"""Emphasizing recent experience (Wang and Ross, 2019).

Of the K updates that follow an episode, the k-th draws uniformly from the newest
`max(capacity * eta ** (1000 k / K), least)` transitions.
"""

from rlblocks import presets

make = presets.fifo


def sample(buffer, batch_size, update, updates, eta=0.996, least=5000):
    span = max(int(buffer.capacity * eta ** (1000 * update / updates)), least)

    def from_newest(batch_size, table):
        ranks = table.random(batch_size) * table.drawable_count.clamp(max=span)
        return table.newest(ranks.long()), None

    return buffer.sample(batch_size, sampler=from_newest)
