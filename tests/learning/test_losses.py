from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from rlblocks.learning import DoubleQLoss, QLoss

ONLINE = [[1.0, 2.0], [5.0, 3.0], [0.0, 0.5]]
TARGET = [[10.0, 4.0], [6.0, 8.0], [7.0, 9.0]]


def table(values):
    """A linear layer whose output for the one-hot state s is values[s]."""
    layer = nn.Linear(3, 2, bias=False)
    layer.weight.data = torch.tensor(values).T.contiguous()
    return layer


def fields(**changes):
    eye = torch.eye(3)
    return {
        "obs": eye,
        "action": torch.tensor([0, 1, 1]),
        "reward": torch.tensor([1.0, 0.0, 0.75]),
        "next_obs": eye[[1, 0, 2]],
        "terminated": torch.tensor([False, False, True]),
        **changes,
    }


def evaluate(kind=DoubleQLoss, **changes):
    return kind(table(ONLINE), table(TARGET), gamma=0.5)(SimpleNamespace(**fields(**changes)))


@pytest.mark.parametrize(
    ("kind", "errors", "losses"),
    [(QLoss, [4, 2, 0.25], [3.5, 1.5, 1 / 32]), (DoubleQLoss, [3, -1, 0.25], [2.5, 0.5, 1 / 32])],
)
def test_matches_values_worked_out_on_paper(kind, errors, losses):
    result = evaluate(kind)
    assert result.td_error.tolist() == errors
    assert result.unreduced_loss.tolist() == losses
    assert result.loss.item() == pytest.approx(np.mean(losses))
    assert not result.td_error.requires_grad


def test_float64_array_weights_are_used():
    result = evaluate(weights=np.array([1.0, 0.5, 0.0]))
    assert result.loss.dtype == torch.float32
    assert result.loss.item() == pytest.approx((2.5 + 0.25) / 3)
    assert result.unreduced_loss.tolist() == [2.5, 0.5, 1 / 32]


def test_discount_replaces_the_default_gamma_and_the_flag():
    batch = fields(discount=torch.tensor([0.25, 1.0, 0.0]), terminated=None)
    assert DoubleQLoss(table(ONLINE), table(TARGET))(batch).td_error.tolist() == [1.5, 1.0, 0.25]


@pytest.mark.parametrize("kind", [QLoss, DoubleQLoss])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("gamma", "other"), [(0.9, 0.5), (0.99, 1), (1, 0.99), (0, 0.9), (0.5, 0)])
def test_a_discount_made_with_another_gamma_is_refused(kind, dtype, gamma, other):
    batch = fields(discount=torch.tensor([gamma, gamma**5, 0], dtype=dtype))
    loss = kind(table(ONLINE), table(TARGET), gamma)
    assert loss(batch).loss == kind(table(ONLINE), table(TARGET))(batch).loss
    loss.gamma = other
    if gamma:  # zeros are what any gamma gives to terminal steps
        with pytest.raises(ValueError, match="give the buffer the same gamma="):
            loss(batch)
    with pytest.raises(AttributeError):
        loss.discount = 0.5


def test_truncation_bootstraps():
    assert evaluate(truncated=torch.ones(3, dtype=torch.bool)).td_error.tolist() == [3, -1, 0.25]


@pytest.mark.parametrize("name", ["action", "reward", "terminated", "weights", "discount"])
def test_a_column_is_never_broadcast(name):
    extra = {"weights": torch.tensor([1.0, 0.5, 0.1]), "discount": torch.tensor([0.5, 0.25, 0.0])}
    value = fields(**extra)[name]
    flat, column = evaluate(**{name: value}), evaluate(**{name: value[:, None]})
    assert torch.equal(flat.td_error, column.td_error)
    assert flat.loss == column.loss
    for wrong in (value[:1], value[None], value[:, None].expand(3, 3)):
        with pytest.raises(ValueError, match=f"{name} must have shape"):
            evaluate(**{name: wrong})


def test_a_dict_of_float64_arrays_works():
    batch = {name: value.double().numpy() for name, value in fields().items()}
    result = DoubleQLoss(table(ONLINE), table(TARGET), 0.5)(batch)
    assert result.td_error.tolist() == [3, -1, 0.25]


def test_nested_observations_reach_the_model():
    class Nested(nn.Module):
        def __init__(self, values):
            super().__init__()
            self.layer = table(values)

        def forward(self, obs):
            return self.layer(obs["pair"][0] + obs["pair"][1])

    batch = fields()
    for name in ("obs", "next_obs"):
        batch[name] = {"pair": (batch[name] / 2, batch[name].double().numpy() / 2)}
    result = DoubleQLoss(Nested(ONLINE), Nested(TARGET), 0.5)(SimpleNamespace(**batch))
    assert result.td_error.tolist() == [3, -1, 0.25]


def test_a_terminal_observation_may_hold_nan():
    next_obs = fields()["next_obs"]
    next_obs[2] = torch.nan
    assert evaluate(next_obs=next_obs).td_error.tolist() == [3, -1, 0.25]


@pytest.mark.parametrize(("kind", "online_calls"), [(QLoss, 1), (DoubleQLoss, 2)])
def test_gradient_flows_through_one_forward_pass(kind, online_calls):
    model, target, calls = table(ONLINE), table(TARGET), []
    for module in (model, target):
        module.register_forward_hook(lambda m, _, out: calls.append((m, out.requires_grad)))
    result = kind(model, target, 0.5, nn.MSELoss(reduction="none"))(fields())
    result.loss.backward()
    assert len(calls) == online_calls + 1
    assert [module for module, tracked in calls if tracked] == [model]
    expected = torch.zeros(2, 3)
    expected[[0, 1, 1], [0, 1, 2]] = -2 * result.td_error / 3
    torch.testing.assert_close(model.weight.grad, expected)
    assert target.weight.grad is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminated": None}, "no field 'terminated'"),
        ({"action": torch.tensor([0, 2, 1])}, "from 0 to 1"),
        ({"action": torch.tensor([0, 0.5, 1])}, "whole numbers"),
        ({"obs": torch.eye(3)[None]}, r"\[batch, actions\]"),
    ],
)
def test_bad_batches_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**changes)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="gamma"):
        QLoss(table(ONLINE), table(TARGET), gamma=1.5)
    with pytest.raises(ValueError, match="reduction"):
        QLoss(table(ONLINE), table(TARGET), criterion=nn.MSELoss())(fields())


def test_a_short_next_obs_is_not_broadcast_and_reversed_arrays_work():
    model = torch.nn.Linear(2, 2)
    zeros, reversed_ones = np.zeros(4), np.ones((4, 2))[::-1]
    batch = {"obs": reversed_ones, "action": zeros, "reward": zeros, "terminated": zeros}
    batch |= {"next_obs": reversed_ones, "weights": zeros[::-1]}
    assert QLoss(model, model)(batch).loss == 0
    with pytest.raises(ValueError, match="next_obs must have 4 rows, got 1"):
        QLoss(model, model)(batch | {"next_obs": np.ones((1, 2))})
