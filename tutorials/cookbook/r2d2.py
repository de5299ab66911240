"""R2D2 (Kapturowski et al., 2019): overlapping, prioritized slices with burn-in and a stored state.

Each step has a field `"state"`: the actor's recurrent state before it saw that step's observation.
"""

import torch

from rlblocks import blend_errors, presets


def make(capacity, length=80, burn_in=40, stride=40, n_step=5, gamma=0.997, **options):
    options |= {"burn_in": burn_in, "stride": stride, "n_step": n_step, "gamma": gamma}
    return presets.prioritized_slices(capacity, length, alpha=0.9, beta=0.6, ends="pad", **options)


def first_state(batch):
    """`[batch, ...]`: the state to unroll from. Hold it still while `batch.mask` is false."""
    first_real = batch.mask.byte().argmax(1)
    return batch.state[torch.arange(len(batch), device=first_real.device), first_real]


def update(buffer, batch, errors):
    """`errors` `[batch, length]` are those of the steps after the burn-in."""
    length = errors.shape[1]
    priorities = blend_errors(errors, eta=0.9, mask=batch.mask[:, -length:])
    buffer.update_items(batch.ids, {"surprise": priorities})
