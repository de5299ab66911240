"""Combined replay (Zhang and Sutton, 2017): the newest transition is in every batch."""

import torch

from rlblocks import Buffer


def with_newest(batch_size, table):
    newest = table.newest(torch.zeros(1, dtype=torch.int64, device=table.device))
    return torch.cat([newest, table.random_slots(batch_size - 1)]), None


def make(capacity, **options):
    return Buffer(capacity, sampler=with_newest, **options)
