"""DQfD (Hester et al., 2018): demonstrations never leave, and get a bonus on their priority.

Each step has a bool field `"demo"`. Call `end_episode` after the last demonstration.
"""

import torch

from rlblocks import Buffer, DropLowest, NStep, PrioritizedSampler, SurprisePriority


def make(capacity, n_step=10, gamma=0.99, readers=(), **options):
    return Buffer(
        capacity,
        priorities={"kept": lambda rows, table: rows["demo"], "surprise": SurprisePriority()},
        eviction=DropLowest("kept"),  # the older on a tie, so the agent's own steps are a queue
        sampler=PrioritizedSampler("surprise", alpha=0.4, beta=0.6, eps=0),
        readers=[NStep(n_step, gamma), *readers],
        join="read",
        **options,
    )


def update(buffer, batch, errors):
    bonus = torch.where(batch.demo, 1.0, 0.001)
    buffer.update_items(batch.ids, {"surprise": errors.abs() + bonus})
