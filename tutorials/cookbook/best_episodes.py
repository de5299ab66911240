"""Keeps the episodes with the highest returns. They leave whole, and each frame is stored once."""

import torch

from rlblocks import Buffer, DropLowest, FrameStack


def steps_left(rows, table):
    count = rows.count if rows.mask is None else rows.mask.sum()
    return count - 1 - torch.arange(rows.count, device=table.device)


def make(capacity, frame_stack=4, **options):
    priorities = {"return": lambda rows, table: rows["score"], "left": steps_left}
    options |= {"readers": [FrameStack(frame_stack)], "join": "read"}
    return Buffer(capacity, priorities=priorities, eviction=DropLowest("return"), **options)


def add_episode(buffer, episode):
    """Takes the tensors `[length, ...]` of a finished episode, unless a better one had to leave."""
    table, score, length = buffer.table, episode["reward"].sum(), len(episode["reward"])
    worst = table.ranked("return")
    last = worst.lowest(length + 1)[-1]  # the first frame takes a slot too
    if last < 0 or (table.ids[last] >= 0 and table["return"][last] >= score):
        return
    if table.ids[last] >= 0:
        buffer.remove(table.ids[worst.lowest(length + 1 + int(table["left"][last]))])
    buffer.extend(episode | {"score": score.expand(length)})
