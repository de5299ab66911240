"""Distillation, the floor, EWC and A-GEM, each against its formula."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

from rlblocks.learning import (
    EWC,
    DoubleQLoss,
    QLoss,
    agem_project,
    policy_distillation,
    td_targets,
    value_distillation,
)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def test_value_distillation_is_the_weighted_mean_square():
    values = torch.tensor([[1.0, 2.0], [3.0, 5.0]], requires_grad=True)
    stored = torch.ones(2, 2, requires_grad=True)
    assert value_distillation(values, stored).item() == (0 + 1 + 4 + 16) / 4
    loss = value_distillation(values, stored, np.array([[2.0], [0.5]]))
    assert loss.item() == (2 * 0.5 + 0.5 * 10) / 2
    loss.backward()
    assert stored.grad is None
    assert values.grad.tolist() == [[0, 1], [0.5, 1]]


def test_policy_distillation_is_the_divergence_from_the_stored_policy():
    now, then = np.array([[0.5, 0.25, 0.25]]), np.array([[0.2, 0.8, 0.0]])
    logits = torch.tensor(now).log().add(3).requires_grad_()
    loss = policy_distillation(logits, torch.tensor(then).log())
    assert loss.item() == pytest.approx(0.2 * np.log(0.2 / 0.5) + 0.8 * np.log(0.8 / 0.25))
    loss.backward()
    np.testing.assert_allclose(logits.grad, now - then)


def test_gaussian_policies_sum_over_their_actions():
    mean, old_mean, std, old_std = torch.rand(4, 5, 2) + 0.1
    terms = (std / old_std).log() + (old_std**2 + (old_mean - mean) ** 2) / (2 * std**2) - 0.5
    weights = torch.rand(5)
    loss = policy_distillation(Normal(mean, std), Normal(old_mean, old_std), weights)
    torch.testing.assert_close(loss, (terms.sum(1) * weights).mean())


def test_nothing_broadcasts_in_distillation():
    with pytest.raises(ValueError, match=r"\[4\] and \[4, 1\]"):
        value_distillation(torch.ones(4), torch.ones(4, 1))
    with pytest.raises(ValueError, match="one shape"):
        policy_distillation(Normal(torch.ones(4), 1), Normal(torch.ones(4, 1), 1))
    with pytest.raises(ValueError, match="weights must have shape"):
        policy_distillation(torch.ones(4, 2), torch.ones(4, 2), torch.ones(4, 2))
    with pytest.raises(TypeError, match="both"):
        policy_distillation(Normal(torch.ones(4), 1), torch.ones(4))


@pytest.mark.parametrize("shapes", [*itertools.product([(3,), (3, 1)], repeat=4)])
def test_targets_never_become_a_square(shapes):
    parts = [[1, 2, 3], [0.5, 0.5, 0], [4, 2, torch.nan], [0, 5, 0]]
    parts = [torch.tensor(part).reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    assert td_targets(*parts[:3]).tolist() == [3, 3, 3]
    assert td_targets(*parts).tolist() == [3, 5, 3]


def test_targets_name_a_shape_that_does_not_fit():
    with pytest.raises(ValueError, match=r"reward must have shape \[3\] or \[3, 1\], got \[3, 2\]"):
        td_targets(torch.ones(3, 2), torch.ones(3), torch.ones(3))


@pytest.mark.parametrize("kind", [QLoss, DoubleQLoss])
def test_a_loss_floors_its_target_at_a_stored_return(kind):
    batch = {"obs": torch.zeros(2, 2), "next_obs": torch.ones(2, 2), "action": torch.zeros(2)}
    batch |= {"reward": torch.ones(2, 1), "discount": torch.full((2,), 0.5)}
    loss = kind(nn.Identity(), nn.Identity(), floor="return")
    assert loss({**batch, "return": torch.tensor([1.0, 4.0])}).td_error.tolist() == [1.5, 4]
    with pytest.raises(ValueError, match="no field 'return'"):
        loss(batch)


def test_ewc_is_the_sum_of_each_tasks_quadratic():
    model = nn.Linear(3, 1).double()
    model.unused = nn.Parameter(torch.ones(2))
    ewc, tasks = EWC(model, strength=3), []
    ewc.penalty().backward()
    assert ewc.penalty() == 0
    for lazy in (False, True, False):
        x, y = torch.randn(7, 3).double(), torch.randn(7, 1).double()
        # For a linear model with unit Gaussian noise, the gradient is the residual times the input.
        scores = (y - model(x).detach()) * torch.cat([x, torch.ones(7, 1)], 1)
        tasks.append((scores.square().mean(0), flat([model.weight, model.bias]).detach()))
        terms = (-0.5 * (b - model(a)) ** 2 for a, b in zip(x, y, strict=True))
        ewc.consolidate(terms if lazy else -0.5 * (y - model(x)) ** 2)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter)
    now = flat([model.weight, model.bias])
    expected = sum(1.5 * (fisher * (now - then) ** 2).sum() for fisher, then in tasks)
    restored = EWC(model, strength=3)
    restored.load_state_dict(ewc.state_dict())
    for penalty in (ewc.penalty(), restored.penalty()):
        torch.testing.assert_close(penalty, expected)
        ours, theirs = (
            torch.autograd.grad(loss, model.weight, retain_graph=True)
            for loss in (penalty, expected)
        )
        torch.testing.assert_close(ours, theirs)


def test_ewc_refuses_bad_samples_and_keeps_its_state():
    model = nn.Linear(1, 1)
    ewc = EWC(model)
    for terms in (
        [],
        [model(torch.tensor([torch.nan]))],
        [torch.ones(())],
        [model(torch.ones(2, 1))],
    ):
        with pytest.raises(ValueError, match="gradient"):
            ewc.consolidate(terms)
    with pytest.raises(ValueError, match="fits no parameter"):
        ewc.load_state_dict({"weight": torch.ones(3, 2)})
    assert ewc.state_dict() == {}


def test_agem_projects_only_a_conflicting_gradient():
    model, conflicts = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), set()
    for _ in range(12):
        loss, reference = (
            (model(torch.randn(2, 3)) - torch.randn(2, 1)).square().sum() for _ in "ab"
        )
        g, r = (
            flat(torch.autograd.grad(each, model.parameters(), retain_graph=True))
            for each in (loss, reference)
        )
        model.zero_grad()
        loss.backward()
        agem_project(model, reference)
        expected = g - (g @ r) / (r @ r) * r if g @ r < 0 else g
        torch.testing.assert_close(flat(p.grad for p in model.parameters()), expected)
        conflicts.add(bool(g @ r < 0))
    assert conflicts == {True, False}


def test_agem_needs_a_gradient_and_survives_a_flat_reference():
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="call backward"):
        agem_project(model, model.bias.sum())
    model.bias.sum().backward()
    agem_project(model, 0 * model.bias.sum())
    assert model.bias.grad.tolist() == [1]
