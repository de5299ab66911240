"""Schedules and action selection."""

import attrs
import torch
from torch import Tensor

from rlblocks.checks import real_number


@attrs.frozen
class LinearSchedule:
    """`schedule(step)` goes from `start` at step 0 to `end` at step `steps`, and stays there."""

    start: float
    end: float
    steps: int = attrs.field(validator=attrs.validators.gt(0))

    def __call__(self, step: int) -> float:
        progress = min(max(step / self.steps, 0.0), 1.0)
        return (1 - progress) * self.start + progress * self.end


def epsilon_greedy(
    q_values: Tensor, epsilon: float, generator: torch.Generator | None = None
) -> Tensor:
    """Picks int64 actions `[...]` from `q_values` `[..., actions]`.

    Each action is, independently, uniform with probability `epsilon` and otherwise the best.
    `generator` lives on the device of `q_values`; without one, torch's global generator is used.
    Raises ValueError unless `epsilon` is from 0 to 1.
    """
    real_number("epsilon", epsilon, 0, 1)
    best = q_values.argmax(dim=-1)
    explore = torch.rand(best.shape, generator=generator, device=best.device) < epsilon
    uniform = torch.randint(q_values.shape[-1], best.shape, generator=generator, device=best.device)
    return torch.where(explore, uniform, best)
