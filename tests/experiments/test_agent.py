import copy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rlblocks import presets
from rlblocks.experiments import SAC, DoubleDQN, SB3Agent
from rlblocks.experiments.agents.batches import Transitions
from rlblocks.experiments.agents.retention import Anchors
from rlblocks.learning import DoubleQLoss, hard_update, policy_distillation, value_distillation

SPACES = gym.spaces.Box(0, 1, (2, 3)), gym.spaces.Discrete(3)


@pytest.mark.parametrize(
    "extras", [(), ("weights",), ("weights", "discount"), ("weights", "anchor", "return")]
)
def test_learns_as_the_public_losses_and_torchs_adam_do(extras):
    def extra(model, batch):
        return model(batch.next_obs).exp().mean()

    retains, floor = "anchor" in extras, "return" if "return" in extras else None
    options = {"anchor": 0.7, "floor": True, "extra_loss": lambda me, b: extra(me.model, b)}
    options |= {"policy_cloning": 0.2}
    options = {"learning_rate": 0.01, "gamma": 0.8, **(options if retains else {})}
    agent = copy.deepcopy(DoubleDQN(*SPACES, hidden=[7, 5], target_every=10, **options))
    model, target, first = (copy.deepcopy(agent.model) for _ in range(3))
    gamma = None if "discount" in extras else 0.8
    loss = DoubleQLoss(model, target, gamma, lambda a, b: (a - b) ** 2 / 2, floor=floor)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    random = {"generator": torch.Generator().manual_seed(0)}
    for update in range(1, 26):
        batch = SimpleNamespace(
            obs=torch.randn(16, 2, 3, **random),
            next_obs=torch.randn(16, 2, 3, **random),
            action=torch.randint(3, (16,), **random),
            reward=2 * torch.randn(16, **random),
            terminated=torch.rand(16, **random) < 0.3,
            **{name: torch.rand(16, **random) for name in extras},
        )
        expected = loss(batch)
        optimizer.zero_grad()
        expected.loss.backward()
        if retains:
            batch.anchor, values = torch.randn(16, 3, **random), model(batch.obs)
            batch.anchor_from = torch.arange(16) % 2  # The agent is at step 0, so half still wait.
            holds = 1 - batch.anchor_from
            distance = value_distillation(values, batch.anchor, batch.weights * holds)
            cloning = (
                policy_distillation(50 * values, 50 * batch.anchor, batch.weights * holds) / 50
            )
            (0.7 * (distance + 0.2 * cloning) + extra(model, batch)).backward()
        optimizer.step()
        if update % 10 == 0:
            hard_update(model, target_model=target)
        torch.testing.assert_close(agent.td_error(batch), expected.td_error)
        feedback = expected.td_error
        if retains:
            moved = torch.where(holds[:, None] > 0, 0.98 * batch.anchor + 0.02 * values, values)
            feedback = {"surprise": feedback.abs(), "anchor": moved}
        torch.testing.assert_close(agent.learn(batch), feedback)
    torch.testing.assert_close(agent.model.state_dict(), model.state_dict())
    assert (model(batch.obs) - first(batch.obs)).abs().max() > 0.05
    assert agent.act(batch.obs.numpy()).tolist() == model(batch.obs).argmax(1).tolist()


@pytest.mark.parametrize(
    ("shape", "high", "channels"),
    [
        ((10, 10, 7), 1, 7),
        ((10, 10, 16), 1, 16),
        ((4, 40, 40), 255, 4),
        ((40, 36, 3), 255, 3),
        ((12, 12), 255, 1),
        ((7, 7, 5), 1, None),
        ((128,), 255, None),
    ],
)
@pytest.mark.parametrize("make", [DoubleDQN, SAC])
def test_images_get_convolutions_and_pixels_are_scaled(make, shape, high, channels):
    agent = make(gym.spaces.Box(0, high, shape, np.uint8), DIAL if make is SAC else SPACES[1])
    model, seen = agent.actor if make is SAC else agent.model, []
    first = next(part for part in model.modules() if isinstance(part, nn.Conv2d | nn.Flatten))
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    obs = np.full((2, *shape), high, np.uint8)
    rows = {"obs": obs, "next_obs": obs, "reward": np.ones(2), "terminated": np.ones(2)}
    assert agent.learn(rows | {"action": agent.act(obs)}).shape == (2,)
    assert getattr(first, "in_channels", None) == channels
    assert seen and all((inputs == 1).all() for inputs in seen)


@pytest.mark.parametrize("make", [DoubleDQN, SAC])
def test_ones_own_network_learns_and_acts_without_dropout(make):
    built = []

    def network(space, outputs):
        built.append(nn.Sequential(nn.Linear(2, 32), nn.Dropout(0.1), nn.Linear(32, outputs)))
        return built[-1]

    actions, best = (DIAL, 5) if make is SAC else (gym.spaces.Discrete(4), 2)
    agent = make(CUE, actions, network=network, hidden=[64], learning_rate=0.005)
    before = [each[0].weight.clone() for each in built]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        study(agent, lesson([1.0, 0.0], best, actions), 300)
    assert not any(map(torch.equal, before, (each[0].weight for each in built)))
    chosen = agent.act(np.array([[1, 0]] * 20, "f"))
    assert np.ptp(chosen) < 1e-5 and chosen.mean() == pytest.approx(best, abs=0.7)
    for wrong in (lambda *_: nn.Linear(2, 9), lambda *_: nn.Linear(3, 4), lambda *_: None):
        with pytest.raises(ValueError, match="network must"):
            make(CUE, actions, network=wrong)


def test_the_agent_acts_by_the_average_of_its_weights():
    agent = DoubleDQN(CUE, SPACES[1], hidden=[], learning_rate=0.1, average_rate=0.25)
    obs, values = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)), []
    for best in (0, 0, 2, 2, 1):
        study(agent, lesson([1.0, 0.5], best, SPACES[1]), 1)
        values.append(agent.model(obs))  # linear in the weights, so these average as they do
    expected = 0.75 * sum(values[:4]) / 4 + 0.25 * values[4]
    assert agent.act(obs.numpy()).tolist() == expected.argmax(1).tolist()
    assert expected.argmax(1).tolist() != values[4].argmax(1).tolist()


def test_random_actions_repeat_by_a_power_law():
    agent = DoubleDQN(CUE, gym.spaces.Discrete(10_000), hidden=[], envs=4000, longest_repeat=3)
    taken = np.array([agent.explore(np.zeros((4000, 2)), 0) for _ in range(4)])
    lengths = (taken == taken[0]).sum(0)
    one = 6 / np.pi**2
    assert np.bincount(lengths) / 4000 == pytest.approx([0, one, one / 4, 1 - 1.25 * one], abs=0.03)


def test_explores_less_as_a_stage_goes_on():
    agent = DoubleDQN(*SPACES, epsilon_end=0.0, epsilon_steps=10)
    obs = torch.ones(2, 3).numpy()
    assert {agent.explore(obs, 0) for _ in range(50)} == {0, 1, 2}
    assert {agent.explore(obs, 10) for _ in range(50)} == {agent.act(obs[None])[0]}


def test_refuses_continuous_actions():
    with pytest.raises(ValueError, match="discrete actions"):
        DoubleDQN(SPACES[0], SPACES[0])


def test_sac_refuses_unbounded_and_discrete_actions():
    for actions in (SPACES[1], gym.spaces.Box(-np.inf, np.inf, (1,))):
        with pytest.raises(ValueError, match="bounded Box"):
            SAC(SPACES[0], actions)


CUE, DIAL = gym.spaces.Box(0, 1, (2,)), gym.spaces.Box(2, 6, (1,))


def lesson(cue, best, actions=DIAL, rows=200):
    """One-step episodes that show `cue`, and pay most for the action `best`."""
    actions.seed(0)
    taken = torch.tensor(np.array([actions.sample() for _ in range(rows)]))
    obs, buffer = torch.tensor(cue).repeat(rows, 1), presets.fifo(rows, seed=0)
    reward, ended = -(taken.reshape(rows) - best).abs().float(), torch.ones(rows, dtype=bool)
    buffer.extend(
        {"obs": obs, "action": taken, "reward": reward, "next_obs": obs, "terminated": ended}
    )
    return buffer


def study(agent, buffer, updates):
    for _ in range(updates):
        agent.learn(buffer.sample(32))


def test_sacs_densities_are_those_of_a_squashed_gaussian():
    agent = SAC(CUE, gym.spaces.Box(-1, 1, (2,)))
    mean, log_std = torch.tensor([[0.3, -1.0]] * 50), torch.tensor([[-1.0, -0.5]] * 50)
    actions, log_density = agent._sample(torch.cat([mean, log_std], 1))
    squashed = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(mean, log_std.exp()), torch.distributions.TanhTransform()
    )
    torch.testing.assert_close(log_density, squashed.log_prob(actions).sum(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("algorithm", [None, "SAC", "DQN"])
def test_an_agent_finds_the_best_action_in_its_own_units(algorithm):
    actions, best = (gym.spaces.Discrete(4), 2) if algorithm == "DQN" else (DIAL, 5)
    with torch.random.fork_rng():
        if algorithm is None:
            agent = SAC(CUE, actions, hidden=[16], learning_rate=0.02)
        else:
            options = {"learning_rate": 0.01, "policy_kwargs": {"net_arch": [16]}}
            agent = SB3Agent(CUE, actions, algorithm=algorithm, **options)
        study(agent, lesson([1.0, 0.0], best, actions), 250)
        obs = np.array([[1, 0]], "f")
        assert agent.act(obs).item() == pytest.approx(best, abs=0.5)
        assert all(actions.contains(agent.explore(obs[0], step)) for step in (0, 1000))


def test_sb3s_critic_gets_actions_from_minus_one_to_one():
    agent, seen = SB3Agent(CUE, DIAL, algorithm="TD3", policy_kwargs={"net_arch": [4]}), []
    agent.model.critic.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    batch = lesson([1.0, 0.0], 5).sample(8)
    agent.learn(batch)
    torch.testing.assert_close(seen[0], (batch.action - 4) / 2)


def test_sb3s_dqn_follows_its_own_schedules():
    agent = SB3Agent(CUE, SPACES[1], total_steps=100, target_update_interval=5)
    study(agent, lesson([1.0, 0.0], 2, SPACES[1]), 1)
    for step in range(5):
        agent.explore(np.ones(2, "f"), step)
    assert agent.model.exploration_rate == pytest.approx((1 + 0.05) / 2)
    torch.testing.assert_close(
        agent.model.q_net.state_dict(), agent.model.q_net_target.state_dict()
    )
    with pytest.raises(ValueError, match="importance weights"):
        batch = lesson([1.0, 0.0], 2, SPACES[1]).sample(2)
        agent.learn({**batch.fields, "weights": torch.tensor([1, 0.5])})
    for options, message in ({"algorithm": "PPO"}, "off-policy"), ({"buffer_size": 5}, "to set"):
        with pytest.raises(ValueError, match=message):
            SB3Agent(CUE, DIAL, **options)


@pytest.mark.parametrize("consolidate", ["ewc", "agem"])
def test_consolidation_keeps_an_earlier_lesson(consolidate):
    first, errors = lesson([1.0, 0.5], 0, SPACES[1]), []
    for kind in (None, consolidate):
        options = {"consolidate": kind, "ewc_strength": 100}
        agent = DoubleDQN(CUE, SPACES[1], hidden=[8], learning_rate=0.02, **options)
        study(agent, first, 100)
        agent.end_stage(0, first)
        study(agent, lesson([0.5, 1.0], 2, SPACES[1]), 100)
        errors.append(agent.td_error(first.contents()).abs().mean())
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("make", [DoubleDQN, SAC])
def test_a_stages_end_freezes_its_anchors_once(make):
    actions = DIAL if make is SAC else SPACES[1]
    agent = make(CUE, actions, anchor=0.1, frozen_anchor=1.0, hidden=[4], learning_rate=0.1)
    obs, buffer = np.ones(2, "f"), presets.fifo(4)
    row = {
        "obs": obs,
        "action": agent.explore(obs, 0),
        "reward": 1.0,
        "next_obs": obs,
        "terminated": True,
    }
    expected = []
    for task in range(2):
        buffer.add(row | agent.annotate(row))
        for _ in range(3):
            batch = buffer.contents()
            buffer.update_items(batch.ids, {"anchor": agent.learn(batch)["anchor"]})
        agent.end_stage(task, buffer)
        expected.append(agent.annotate(row)["anchor"])
    np.testing.assert_allclose(buffer.contents().anchor, expected, atol=1e-6)
    assert not np.allclose(*expected)


@pytest.mark.parametrize("specialist", [False, True])
def test_a_frozen_task_is_held_by_its_anchors_until_it_returns(specialist):
    options = {"frozen_anchor": 3.0, "specialist": specialist, "envs": 200}
    agent = DoubleDQN(CUE, SPACES[1], hidden=[16], learning_rate=0.02, **options)
    buffer, cues = presets.fifo(600, seed=0), np.array([[1.0, 0.5], [0.5, 1.0]], "f")

    def stage(task, best):
        rows = lesson(cues[task].tolist(), best, SPACES[1]).contents().fields
        agent.start_stage(task, buffer)
        buffer.extend(rows | agent.annotate(rows))
        agent.explore(cues, 1000)
        study(agent, buffer, 150)
        agent.end_stage(task, buffer)
        return agent.act(cues).tolist()

    assert stage(0, best=0)[0] == 0
    held = buffer.contents()  # From here on its rewards say otherwise, but count only on return.
    buffer.update_items(held.ids, {"reward": (held.action == 1).float()})
    assert stage(1, best=2) == [0, 2]
    assert stage(0, best=1) == [1, 2]


@pytest.mark.parametrize(("cue", "starts_anew"), [([1.0, 0.5], False), ([0.0, 9.0], True)])
def test_only_an_unlike_task_gets_a_specialist_and_only_a_new_one_starts_untrained(
    cue, starts_anew
):
    options = {"hidden": [8], "learning_rate": 0.02, "frozen_anchor": 3.0, "envs": 200}
    agent, untrained = (DoubleDQN(CUE, SPACES[1], specialist=True, **options) for _ in range(2))
    buffer, errors = presets.fifo(600, seed=0), []
    for task, shown in (0, [1.0, 0.5]), (1, cue), (0, [1.0, 0.5]):
        rows = lesson(shown, 0, SPACES[1]).contents().fields
        agent.start_stage(task, buffer)
        buffer.extend(rows | agent.annotate(rows))
        agent.explore(np.zeros((1, 2)), 1000)
        errors.append(torch.equal(agent.td_error(rows), untrained.td_error(rows)))
        study(agent, buffer, 20)
        agent.end_stage(task, buffer)
    assert errors == [True, starts_anew, False]


def test_anchors_are_lifted_for_the_present_task_and_loosened_for_one_like_it():
    anchors = Anchors(1, 0, 0.02, 3.0)
    anchors.release(1, 2)
    batch = {"obs": torch.zeros(4, 1), "anchor_from": torch.tensor([~0, ~1, ~2, 5])}
    assert anchors.strengths(Transitions(batch, (1,), "cpu")).tolist() == [3, 0, 0.25, 0]


def test_an_earlier_task_goes_on_learning_only_beside_one_like_it():
    options = {"hidden": [8], "learning_rate": 0.02, "frozen_anchor": 3.0, "envs": 200}
    agent = DoubleDQN(CUE, SPACES[1], specialist=True, **options)
    buffer, learns, anchors = presets.fifo(1000, seed=0), [], []
    cues = [[1.0, 0.5], [0.0, 9.0], [1.0, 0.5], [5.0, 5.0]]
    for task in (0, 1, 2, 2, 3):
        rows = lesson(cues[task], 0, SPACES[1]).contents().fields
        agent.start_stage(task, buffer)
        buffer.extend(rows | agent.annotate(rows))
        agent.explore(np.zeros((1, 2)), 1000)
        learns.append(agent.learn(buffer.contents()).view(-1, 200).any(1).tolist())
        agent.end_stage(task, buffer)
        anchors.append(buffer.contents().anchor[0].tolist())
    assert learns == [[1], [0, 1], [1, 0, 1], [1, 0, 1, 1], [0, 0, 0, 0, 1]]
    assert anchors[0] == anchors[1] != anchors[2] != anchors[3] == anchors[4]
    assert (~buffer.contents().anchor_from[::200]).tolist() == [0, 1, 2, 2, 3]
