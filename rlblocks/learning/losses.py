"""Q-learning losses over any batch that has the fields as attributes."""

import math
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from rlblocks.checks import real_number
from rlblocks.learning.checks import full_precision, one_a_row
from rlblocks.learning.returns import td_targets

QFunction = Callable[[Any], Tensor]

_checked_gammas: WeakKeyDictionary[Any, float] = WeakKeyDictionary()  # by loss


@attrs.frozen(eq=False)
class LossResult:
    """What one evaluation of a loss gives."""

    loss: Tensor  # [], the mean of weights * unreduced_loss
    unreduced_loss: Tensor  # [batch], not weighted
    td_error: Tensor  # [batch], target minus prediction, without gradient


def _huber(prediction: Tensor, target: Tensor) -> Tensor:
    return nn.functional.huber_loss(prediction, target, reduction="none")


@attrs.define(eq=False)
class _Settings:
    model: QFunction
    target_model: QFunction
    gamma: float | None = attrs.field(
        default=None,
        validator=attrs.validators.optional(lambda _, __, value: real_number("gamma", value, 0, 1)),
    )
    criterion: Callable[[Tensor, Tensor], Tensor] = _huber
    floor: str | None = attrs.field(default=None, kw_only=True)


class QLoss(_Settings):
    """The DQN loss, whose target is `reward + discount * max(target_model(next_obs))`.

    The models map observations, nested or not, to `[batch, actions]`. A batch has `obs`,
    `action`, `reward`, `next_obs`, and either `discount` or `terminated`. It may have `weights`.
    Fields are tensors or arrays, and all but the observations are `[batch]` or `[batch, 1]`.
    `gamma` discounts a batch without `discount`, by 0.99 if it is not given.
    `criterion(prediction, target)` returns `[batch]`; the default is the Huber loss. `floor` names
    a field, such as a stored return, that the target is raised to.

    Raises ValueError for a missing or misshapen field, and for a `discount` that was not made with
    the given `gamma`. Off the CPU only the first batch is checked for that, which waits once.
    """

    __slots__ = ()

    def __call__(self, batch: Any) -> LossResult:
        return _evaluate(self, batch, lambda next_obs: self.target_model(next_obs).amax(dim=1))


class DoubleQLoss(_Settings):
    """As `QLoss`, but `model` picks the next action and `target_model` values it."""

    __slots__ = ()

    def __call__(self, batch: Any) -> LossResult:
        return _evaluate(self, batch, self._next_values)

    def _next_values(self, next_obs: Any) -> Tensor:
        best = self.model(next_obs).argmax(dim=1, keepdim=True)
        return self.target_model(next_obs).gather(1, best).squeeze(1)


def _evaluate(loss: _Settings, batch: Any, next_values: QFunction) -> LossResult:
    parameter = next(loss.model.parameters(), None) if isinstance(loss.model, nn.Module) else None
    q_values = loss.model(_as_input(_field(batch, "obs"), parameter))
    if q_values.ndim != 2:
        raise ValueError(f"the model must return [batch, actions], got {list(q_values.shape)}")
    q_values = full_precision(q_values)
    prediction = q_values.gather(1, _actions(batch, q_values)[:, None]).squeeze(1)

    with torch.no_grad():
        if _has(batch, "discount"):
            discount = _vector(batch, "discount", prediction)
            _require_own_gamma(loss, _field(batch, "discount"))
        else:
            gamma = 0.99 if loss.gamma is None else loss.gamma
            discount = gamma * (1 - _vector(batch, "terminated", prediction))
        future = next_values(_as_input(_field(batch, "next_obs"), parameter))
        if future.shape != prediction.shape:
            raise ValueError(f"next_obs must have {len(prediction)} rows, got {len(future)}")
        if loss.floor is not None and not _has(batch, loss.floor):
            raise ValueError(f"the batch has no field {loss.floor!r} to floor the target at")
        floor = None if loss.floor is None else _vector(batch, loss.floor, prediction)
        target = td_targets(_field(batch, "reward"), discount, future.to(prediction), floor)

    unreduced = loss.criterion(prediction, target)
    if unreduced.shape != prediction.shape:
        raise ValueError(
            f"criterion must return one loss a row, {list(prediction.shape)}, "
            f'got {list(unreduced.shape)}: pass it reduction="none"'
        )
    weighted = unreduced
    if _has(batch, "weights"):
        weighted = unreduced * _vector(batch, "weights", prediction)
    return LossResult(weighted.mean(), unreduced, target - prediction.detach())


def _require_own_gamma(loss: _Settings, discount: Any) -> None:
    """A discount is 0, or `gamma ** k` for the k steps that its row covers."""
    gamma = loss.gamma
    if gamma is None or torch.compiler.is_dynamo_compiling():
        return
    if not isinstance(discount, Tensor):
        discount = torch.from_numpy(np.array(discount))
    if not discount.is_cpu:
        if _checked_gammas.get(loss) == gamma:
            return
        discount = discount.cpu()
    precision = torch.finfo(discount.dtype).eps if discount.is_floating_point() else 0.0
    for value in set(discount.flatten().tolist()) - {0}:
        steps = 1
        if 0 < gamma < 1 and 0 < value < 1:
            steps = max(1, round(math.log(value, gamma)))
        if not abs(value - gamma**steps) <= max(precision, steps * 2**-23):
            raise ValueError(
                f"the loss has gamma={gamma}, but the batch has a discount of {value:.6g}, made "
                "with another: give the buffer the same gamma=, or leave it out of the loss"
            )
    _checked_gammas[loss] = gamma


def _lookup(batch: Any, name: str) -> Any:
    return batch.get(name) if isinstance(batch, dict) else getattr(batch, name, None)


def _has(batch: Any, name: str) -> bool:
    return _lookup(batch, name) is not None


def _field(batch: Any, name: str) -> Any:
    value = _lookup(batch, name)
    if value is None:
        raise ValueError(
            f"the batch has no field {name!r}: a Q loss needs obs, action, reward, next_obs, "
            "and discount or terminated"
        )
    return value


def _vector(batch: Any, name: str, like: Tensor) -> Tensor:
    """The field as `[batch]`, with the dtype and device of `like`."""
    return one_a_row(name, _field(batch, name), like)


def _actions(batch: Any, q_values: Tensor) -> Tensor:
    # Some buffers store actions as floats. Their values are checked only where that is free.
    given = _vector(batch, "action", q_values)
    actions = given.long()
    if given.is_cpu and not torch.equal(actions.clamp(0, q_values.shape[1] - 1).to(given), given):
        raise ValueError(f"action must hold whole numbers from 0 to {q_values.shape[1] - 1}")
    return actions


def _as_input(obs: Any, parameter: Tensor | None) -> Any:
    """Arrays become tensors, on the model's device; float64 becomes the model's dtype."""
    if isinstance(obs, np.ndarray) and obs.dtype.kind in "biuf":
        obs = torch.from_numpy(obs.copy())
    if isinstance(obs, Tensor):
        if parameter is None:
            return obs
        dtype = parameter.dtype if obs.dtype == torch.float64 else obs.dtype
        return obs.to(parameter.device, dtype)
    if isinstance(obs, Mapping):
        return {key: _as_input(value, parameter) for key, value in obs.items()}
    if type(obs) in (tuple, list):
        return type(obs)(_as_input(value, parameter) for value in obs)
    return obs
