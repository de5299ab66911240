import copy
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from torch import nn

from rlblocks.experiments import DoubleDQN
from rlblocks.learning import DoubleQLoss, hard_update

SPACES = gym.spaces.Box(0, 1, (2, 3)), gym.spaces.Discrete(3)


def as_module(network):
    modules = [nn.Flatten()]
    for weight, bias in network.layers:
        layer = nn.Linear(*weight.shape)
        layer.load_state_dict({"weight": weight.T, "bias": bias})
        modules += [layer, nn.ReLU()]
    return nn.Sequential(*modules[:-1])


@pytest.mark.parametrize("extras", [(), ("weights",), ("weights", "discount")])
def test_learns_as_autograd_and_torchs_adam_do(extras):
    agent = DoubleDQN(*SPACES, hidden=[7, 5], learning_rate=0.01, gamma=0.8, target_every=10)
    model = as_module(agent.model)
    target, first = copy.deepcopy(model), agent.model.parameters.clone()
    loss, optimizer = DoubleQLoss(model, target, 0.8), torch.optim.Adam(model.parameters(), 0.01)
    random = {"generator": torch.Generator().manual_seed(0)}
    for update in range(1, 26):
        batch = SimpleNamespace(
            obs=torch.randn(16, 2, 3, **random),
            next_obs=torch.randn(16, 2, 3, **random),
            action=torch.randint(3, (16,), **random),
            reward=2 * torch.randn(16, **random),  # both branches of the Huber loss
            terminated=torch.rand(16, **random) < 0.3,
            **{name: torch.rand(16, **random) for name in extras},
        )
        expected = loss(batch)
        optimizer.zero_grad()
        expected.loss.backward()
        optimizer.step()
        if update % 10 == 0:
            hard_update(model, target_model=target)
        torch.testing.assert_close(agent.td_error(batch), expected.td_error)
        torch.testing.assert_close(agent.learn(batch), expected.td_error)
    torch.testing.assert_close(as_module(agent.model).state_dict(), model.state_dict())
    assert (agent.model.parameters - first).abs().max() > 0.05
    assert agent.act(batch.obs.numpy()).tolist() == model(batch.obs).argmax(1).tolist()


def test_explores_less_as_a_stage_goes_on():
    agent = DoubleDQN(*SPACES, epsilon_end=0.0, epsilon_steps=10)
    obs = torch.ones(2, 3).numpy()
    assert {agent.explore(obs, 0) for _ in range(50)} == {0, 1, 2}
    assert {agent.explore(obs, 10) for _ in range(50)} == {agent.act(obs[None])[0]}


def test_refuses_continuous_actions():
    with pytest.raises(ValueError, match="discrete actions"):
        DoubleDQN(SPACES[0], SPACES[0])
