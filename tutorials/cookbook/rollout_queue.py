"""A queue of rollouts, as in IMPALA (Espeholt et al., 2018): each is used once, oldest first.

A row is a whole rollout, with fields `[time, ...]` and the `"version"` of the policy that made it.
"""

import torch

from rlblocks import Buffer


def oldest_first(batch_size, table):
    ranks = table.drawable_count - 1 - torch.arange(batch_size, device=table.device)
    return table.newest(ranks), None


def make(capacity, **options):
    return Buffer(capacity, sampler=oldest_first, **options)


def take(buffer, batch_size, oldest_version):
    """The next rollouts, or `None` if too few wait. Drops those of versions before the oldest."""
    while buffer.can_sample(batch_size):
        batch = buffer.sample(batch_size)
        stale = batch.ids[batch.version < oldest_version]
        buffer.remove(stale if len(stale) else batch.ids)
        if not len(stale):
            return batch
    return None
