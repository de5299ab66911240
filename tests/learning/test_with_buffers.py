import copy

import pytest
import torch
from torch import nn

from rlblocks import Buffer, DropLowest, PrioritizedSampler, SurprisePriority, presets
from rlblocks.learning import DoubleQLoss, QLoss, hard_update


def zero_model(states):
    model = nn.Linear(states, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def chain(rewards):
    """One episode through one-hot states, with a single action."""
    states, last = torch.eye(len(rewards)), torch.arange(len(rewards)) == len(rewards) - 1
    return {
        "obs": states,
        "action": torch.zeros(len(rewards), dtype=torch.int64),
        "reward": torch.tensor(rewards),
        "next_obs": states.roll(-1, 0),
        "terminated": last,
        "truncated": torch.zeros_like(last),
    }


@pytest.mark.parametrize(("kind", "online_passes"), [(QLoss, 1), (DoubleQLoss, 2)])
def test_surprise_steers_sampling_and_eviction_with_no_extra_forward_pass(kind, online_passes):
    model, target, calls = zero_model(4), zero_model(4), []
    for network in (model, target):
        network.register_forward_hook(lambda module, *_: calls.append(module))
    buffer = Buffer(
        4,
        priorities={"surprise": SurprisePriority()},
        eviction=DropLowest("surprise"),
        sampler=PrioritizedSampler("surprise", alpha=1.0),
        seed=0,
    )
    rows = chain([1.0, -97.0, 0.01, 2.0])
    buffer.extend(rows)

    batch = buffer.sample(64)
    result = kind(model, target)(batch)
    buffer.update_items(batch.ids, {"surprise": result.td_error.abs()})
    result.loss.backward()

    assert (buffer.sample(1000).reward == -97).float().mean() == pytest.approx(0.97, abs=0.02)
    buffer.extend(
        {**{name: value[:1] for name, value in rows.items()}, "reward": torch.tensor([5.0])}
    )
    assert buffer.contents().reward.tolist() == [1, -97, 2, 5]
    assert (calls.count(model), calls.count(target)) == (online_passes, 1)


def test_the_loss_is_weighted_by_the_buffers_weights():
    buffer = presets.prioritized(2, alpha=1.0, beta=1.0, eps=0.0, seed=0)
    buffer.update_items(buffer.extend(chain([2.0, 4.0])), {"surprise": [1.0, 3.0]})
    batch = buffer.sample(64)
    # Huber losses of 1.5 and 3.5, with weights 1 and 1/3.
    expected = torch.where(batch.reward == 2, 1.5, 3.5 / 3).mean()
    torch.testing.assert_close(QLoss(zero_model(2), zero_model(2))(batch).loss, expected)


@pytest.mark.parametrize("options", [{}, {"gamma": 0.5}, {"gamma": 0.5, "n_step": 3}])
@pytest.mark.parametrize("preset", [presets.prioritized, presets.reservoir])
def test_learns_the_true_values_of_a_chain(preset, options):
    buffer = preset(8, seed=0, **options)
    buffer.extend(chain([1.0, 0.0, 0.0, 0.0, 2.0]))
    model = zero_model(5)
    target = copy.deepcopy(model)
    loss = DoubleQLoss(model, target, gamma=None if options else 0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
    for _ in range(80):
        optimizer.zero_grad()
        loss(buffer.sample(32)).loss.backward()
        optimizer.step()
        hard_update(model, target_model=target)
    assert model.weight[0].tolist() == pytest.approx([1.125, 0.25, 0.5, 1, 2], abs=1e-3)
