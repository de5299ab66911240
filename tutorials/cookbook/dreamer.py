"""DreamerV3 (Hafner et al., 2023): slices that cross episodes, with the fresh ones first.

Each stream is cut into slices that do not overlap. These are replayed once, oldest first, and
uniform draws fill the rest of a batch. Each step has the fields `"step"`, how many steps its stream
had before it, and `"latent"`, the world model's state, which training renews.
"""

import torch

from rlblocks import Buffer, Slice


def fresh_first(batch_size, table):
    queued = table.ranked("stale", drawable=True).lowest(batch_size)  # the older on a tie
    fresh = (queued >= 0) & (table["stale"][queued] == 0)
    return torch.where(fresh, queued, table.random_slots(batch_size)), None


def make(capacity, length=64, **options):
    options |= {"readers": [Slice(length, ends="cross")], "join": "read"}
    priorities = {"stale": lambda rows, table: rows["step"] % length != 0}
    return Buffer(capacity, priorities=priorities, sampler=fresh_first, **options)


def update(buffer, batch, latents):
    """`latents` `[batch, length, ...]` are the states that the model computed for the batch."""
    buffer.update_items(batch.ids, {"latent": latents})
    buffer.update_items(batch.ids[:, 0], {"stale": torch.ones_like(batch.weights)})
