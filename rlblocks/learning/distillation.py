"""Losses that hold a model near the outputs that were stored with replayed transitions."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from rlblocks.learning.checks import full_precision, one_a_row, tensor_like


def value_distillation(values: Tensor, stored: Any, weights: Any = None) -> Tensor:
    """The mean squared distance `[]` of `values` `[batch, ...]` from `stored`, of the same shape.

    On logits or Q-values this is the extra loss of DER++, and on state values CLEAR's value
    cloning. `weights` `[batch]` scale each transition's part. No gradient reaches `stored`.
    Raises ValueError for other shapes.
    """
    values = full_precision(values)
    return _mean((values - _alike(stored, values)).square(), weights)


def policy_distillation(policy: Tensor | Distribution, stored: Any, weights: Any = None) -> Tensor:
    """The mean of KL(stored || policy) `[]`, which is CLEAR's policy cloning.

    Both are logits `[batch, actions]`, or both are torch distributions of batch shape
    `[batch, ...]`, whose further axes are summed as independent actions. `weights` `[batch]` scale
    each transition's part. Raises ValueError for other shapes, and TypeError for one of each kind.
    """
    if isinstance(policy, Distribution) != isinstance(stored, Distribution):
        raise TypeError("policy and stored must both be logits, or both be distributions")
    if isinstance(policy, Distribution):
        shapes = [[*each.batch_shape, *each.event_shape] for each in (policy, stored)]
        if shapes[0] != shapes[1] or not policy.batch_shape:
            raise ValueError(f"policy and stored must have one shape [batch, ...], got {shapes}")
        terms = kl_divergence(stored, policy)
    else:
        if policy.ndim != 2:
            raise ValueError(f"logits must have shape [batch, actions], got {list(policy.shape)}")
        now = full_precision(policy).log_softmax(1)
        then = _alike(stored, now).log_softmax(1)
        # A masked action has the logit -inf, and adds nothing.
        terms = then.exp() * torch.where(then.isneginf(), 0.0, then - now)
    return _mean(terms.reshape(len(terms), -1).sum(1), weights)


def _alike(stored: Any, outputs: Tensor) -> Tensor:
    stored = tensor_like(stored, outputs).detach()
    if stored.shape != outputs.shape or outputs.ndim == 0:
        raise ValueError(
            "the model's outputs and the stored ones must have one shape [batch, ...], "
            f"got {list(outputs.shape)} and {list(stored.shape)}"
        )
    return stored


def _mean(terms: Tensor, weights: Any) -> Tensor:
    if weights is None:
        return terms.mean()
    return (terms.reshape(len(terms), -1).mean(1) * one_a_row("weights", weights, terms)).mean()
