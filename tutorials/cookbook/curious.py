"""Curious replay (Kauvar et al., 2023): `c * beta ** visits + (|loss| + eps) ** alpha`.

`loss` is the world model's. With `readers=[Slice(64, ends="cross")]`, every step of a slice is
visited and has its own loss.
"""

import torch

from rlblocks import Buffer, PrioritizedSampler


def constant(value):
    return lambda rows, table: torch.full([rows.count], value, device=table.device)


def make(capacity, c=1e4, initial=1e5, **options):
    priorities = {"bonus": constant(c), "curiosity": constant(initial)}
    sampler = PrioritizedSampler("curiosity", alpha=1, beta=0, eps=0)
    return Buffer(capacity, priorities=priorities, sampler=sampler, **options)


def update(buffer, batch, losses, beta=0.7, alpha=0.7, eps=0.01):
    bonus = buffer.table["bonus"].take(buffer.table.locate(batch.ids)) * beta  # one more visit
    curiosity = bonus + (losses.abs() + eps).pow(alpha)
    buffer.update_items(batch.ids, {"bonus": bonus, "curiosity": curiosity})
