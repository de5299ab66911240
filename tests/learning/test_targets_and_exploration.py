import copy

import pytest
import torch
from torch import nn

from rlblocks.learning import LinearSchedule, epsilon_greedy, hard_update, soft_update


def trained_network(seed):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    network[2].weight = network[0].weight
    for _ in range(seed):
        network(torch.randn(8, 3))
    return network


def test_hard_update_copies_buffers_and_shares_no_memory():
    model, target = trained_network(1), trained_network(2)
    hard_update(model, target_model=target)
    torch.testing.assert_close(target.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert target[0].weight.data_ptr() != model[0].weight.data_ptr()


def test_soft_update_moves_buffers_and_a_tied_weight_once():
    model, target = trained_network(1), trained_network(2)
    old = copy.deepcopy(target.state_dict())
    soft_update(model, target_model=target, tau=0.25)
    for name, new in model.state_dict().items():
        expected = 0.25 * new + 0.75 * old[name] if new.is_floating_point() else new
        torch.testing.assert_close(target.state_dict()[name], expected)


@pytest.mark.parametrize("update", [hard_update, soft_update])
def test_different_networks_are_refused_and_unchanged(update):
    target = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 4))
    old = copy.deepcopy(target.state_dict())
    with pytest.raises(ValueError, match=r"1\.weight has shape"):
        update(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), target_model=target)
    with pytest.raises(ValueError, match="only one"):
        update(nn.Sequential(nn.Linear(2, 2)), target_model=target)
    torch.testing.assert_close(target.state_dict(), old, rtol=0, atol=0)


def test_linear_schedule():
    schedule = LinearSchedule(1.0, 0.1, 100)
    assert [schedule(step) for step in (-5, 0, 50, 100, 999)] == [1.0, 1.0, 0.55, 0.1, 0.1]
    with pytest.raises(ValueError, match="steps"):
        LinearSchedule(1, 0, 0)


def test_epsilon_greedy_explores_each_row_on_its_own():
    q_values = torch.tensor([0.0, 3.0, 1.0]).expand(30_000, 3)
    global_state = torch.get_rng_state()
    actions = epsilon_greedy(q_values, 0.3, torch.Generator().manual_seed(0))
    assert (actions.bincount() / 30_000).tolist() == pytest.approx([0.1, 0.8, 0.1], abs=0.01)
    assert torch.equal(global_state, torch.get_rng_state())
    assert epsilon_greedy(q_values[0], 0.0).tolist() == 1
    with pytest.raises(ValueError, match="epsilon"):
        epsilon_greedy(q_values, 1.1)
