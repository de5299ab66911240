"""Pure functions over consecutive steps."""

from typing import Any

import torch
from torch import Tensor

from rlblocks.checks import real_number
from rlblocks.learning.checks import full_precision, one_a_row


def td_targets(reward: Any, discount: Any, next_values: Tensor, floor: Any = None) -> Tensor:
    """`reward + discount * next_values` as `[batch]`, without gradient, and at least `floor`.

    Each argument is `[batch]` or `[batch, 1]`, in any mix; another shape raises ValueError. A
    return that the agent once got from a transition is a sound `floor` where the environment is
    deterministic, and an optimistic one elsewhere.
    """
    if next_values.ndim == 0:
        raise ValueError("next_values must have shape [batch] or [batch, 1], got a scalar")
    like = full_precision(next_values.detach())
    future, discount = one_a_row("next_values", like, like), one_a_row("discount", discount, like)
    # A terminal observation's value may be anything, NaN included.
    targets = one_a_row("reward", reward, like) + (discount * future).masked_fill_(discount == 0, 0)
    return (targets if floor is None else targets.maximum(one_a_row("floor", floor, like))).detach()


def lambda_returns(
    rewards: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> Tensor:
    """TD(lambda) returns. All tensors, and the result, are `[time, ...]`; flags are bool or 0/1.

    `next_values[t]` is the value of step t's `next_obs`: at an episode's end, of its true final
    observation. A terminated step does not bootstrap. A truncated step, like the last one,
    bootstraps from `next_values` alone. The result carries no gradient.
    Raises ValueError if shapes differ or `gamma` or `lam` is not from 0 to 1.
    """
    real_number("gamma", gamma, 0, 1)
    real_number("lam", lam, 0, 1)
    _check_shapes(rewards, next_values=next_values, terminated=terminated, truncated=truncated)
    terminated, next_values = terminated.bool(), next_values.detach()
    ended = terminated | truncated.bool()
    # `where`, not a product with 0: a terminal state's value may be anything, NaN included.
    returns = rewards.detach() + gamma * torch.where(terminated, 0.0, next_values)
    for step in reversed(range(len(returns) - 1)):
        correction = gamma * lam * (returns[step + 1] - next_values[step])
        returns[step] += torch.where(ended[step], 0.0, correction)
    return returns


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> Tensor:
    """Generalized advantage estimates `[time, ...]`; add `values` to get the critic's targets.

    `values[t]` is the value of step t's `obs`. The rest is as in `lambda_returns`.
    """
    _check_shapes(rewards, values=values)
    returns = lambda_returns(rewards, next_values, terminated, truncated, gamma, lam)
    return returns - values.detach()


def blend_errors(errors: Tensor, eta: float = 0.9, mask: Tensor | None = None) -> Tensor:
    """One priority `[batch]` for each slice of `errors` `[batch, length]`.

    It is `eta` times the largest absolute error plus `1 - eta` times the mean absolute error,
    over the steps where `mask` `[batch, length]` is set, and 0 if there is none.
    Raises ValueError for other shapes, or if `eta` is not from 0 to 1.
    """
    real_number("eta", eta, 0, 1)
    if errors.ndim != 2 or errors.shape[1] == 0:
        raise ValueError(f"errors must have shape [batch, length], got {list(errors.shape)}")
    mask = torch.ones_like(errors, dtype=torch.bool) if mask is None else mask.bool()
    if mask.shape != errors.shape:
        raise ValueError(f"mask has shape {list(mask.shape)}, errors {list(errors.shape)}")
    sizes = torch.where(mask, errors.detach().abs(), 0.0)
    return eta * sizes.amax(dim=1) + (1 - eta) * sizes.sum(dim=1) / mask.sum(dim=1).clamp(min=1)


def _check_shapes(rewards: Tensor, **others: Tensor) -> None:
    if rewards.ndim == 0:
        raise ValueError("rewards must have shape [time, ...], got a scalar")
    for name, tensor in others.items():
        if tensor.shape != rewards.shape:
            raise ValueError(
                f"{name} must have the shape of rewards, {list(rewards.shape)}, "
                f"got {list(tensor.shape)}"
            )
