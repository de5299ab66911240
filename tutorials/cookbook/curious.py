"""Curious replay (Kauvar et al., 2023): `c * beta ** visits + (|loss| + eps) ** alpha`.

`loss` is the world model's. With `readers=[Slice(64, ends="cross")]`, every step of a slice is
visited and has its own loss.
"""

import torch

from rlblocks import Buffer, PrioritizedSampler


def make(capacity, initial=1e5, **options):
    priorities = {
        "visits": lambda rows, table: torch.zeros(rows.count, device=table.device),
        "curiosity": lambda rows, table: torch.full([rows.count], initial, device=table.device),
    }
    sampler = PrioritizedSampler("curiosity", alpha=1, beta=0, eps=0)
    return Buffer(capacity, priorities=priorities, sampler=sampler, **options)


def update(buffer, batch, losses, c=1e4, beta=0.7, alpha=0.7, eps=0.01):
    buffer.update_items(batch.ids, {"visits": torch.ones_like(losses)}, reduce="add")
    visits = buffer.table["visits"][buffer.table.locate(batch.ids)]
    buffer.update_items(batch.ids, {"curiosity": c * beta**visits + (losses.abs() + eps) ** alpha})
