"""Self-imitation (Oh et al., 2018): replay by how far the return exceeded the value, `(R - V)+`.

`batch["return"]` runs to the episode's end if `longest` is at least the episode's length.
"""

from rlblocks import DiscountedReturn, presets


def make(capacity, gamma=0.99, longest=1000, **options):
    # Joined on write, a return is summed once and not at every draw.
    readers = [DiscountedReturn(gamma, horizon=longest)]
    return presets.prioritized(capacity, alpha=0.6, readers=readers, join="write", **options)


def update(buffer, batch, values):
    """Returns the advantages `[batch]`, which also weight the policy's and the value's loss."""
    advantages = (batch["return"] - values).clamp(min=0)
    buffer.update_items(batch.ids, {"surprise": advantages})
    return advantages
