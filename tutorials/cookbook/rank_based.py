"""Rank-based priorities (Schaul et al., 2016): `(1 / rank) ** alpha`, by absolute TD error.

A new error is ranked at once among those of the last `renew`, which sorts the whole buffer. Call
that now and then, such as whenever a tenth of the rows are new, and after loading a checkpoint.
"""

import torch

from rlblocks import Buffer, PrioritizedSampler, SurprisePriority


def make(capacity, alpha=0.7, beta=0.5, **options):
    priorities = {"error": SurprisePriority(), "inverse_rank": SurprisePriority()}
    sampler = PrioritizedSampler("inverse_rank", alpha, beta, eps=0)
    return Buffer(capacity, priorities=priorities, sampler=sampler, **options)


def renew(buffer):
    """Ranks every row again. Returns the sorted errors, for `update`."""
    ids, errors = (buffer.table.ids[buffer.table.held], buffer.table["error"][buffer.table.held])
    ladder = errors.sort().values
    update(buffer, ids, errors, ladder)
    return ladder


def update(buffer, ids, errors, ladder):
    errors = errors.abs().double()
    ranks = len(ladder) + 1 - torch.searchsorted(ladder, errors, right=True)
    buffer.update_items(ids, {"error": errors, "inverse_rank": ranks.double().reciprocal()})
