"""Loss-adjusted priorities (Fujimoto et al., 2020): `max(|error|, 1) ** alpha`, and no weights.

Train with the Huber loss, whose threshold is the same 1.
"""

from rlblocks import presets


def make(capacity, alpha=0.4, **options):
    return presets.prioritized(capacity, alpha, beta=0, eps=0, **options)


def update(buffer, batch, errors):
    buffer.update_items(batch.ids, {"surprise": errors.abs().clamp(min=1)})
