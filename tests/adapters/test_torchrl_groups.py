"""Groups of agents, against a loop over each agent's own steps."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from pettingzoo import ParallelEnv
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import PettingZooWrapper
from torchrl.modules import QValueModule
from torchrl.objectives import DQNLoss, SoftUpdate

from rlblocks import presets
from rlblocks.adapters.torchrl import ReplayBuffer

GROUPS = {"red": ["red_0", "red_1"], "blue": ["blue_0", "blue_1", "blue_2"]}
PAY = {"red_0": 1, "red_1": 2, "blue_0": 10, "blue_1": 20, "blue_2": 30}
LIVES = {"red_0": 2, "red_1": 7, "blue_0": 7, "blue_1": 4, "blue_2": 7}


class Teams(ParallelEnv):
    """Each agent sees the time, and ends after its `LIVES`: by a time limit if in `timed`."""

    def __init__(self, timed=("blue_2",)):
        self.possible_agents, self.timed, self.metadata = list(PAY), timed, {}

    def observation_space(self, agent):
        return gym.spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(PAY), 0
        return dict.fromkeys(PAY, np.zeros(1, np.float32)), {agent: {} for agent in PAY}

    def step(self, actions):
        self.time += 1
        acted, self.agents = self.agents, [a for a in self.agents if LIVES[a] > self.time]
        return (
            dict.fromkeys(acted, np.full(1, self.time, np.float32)),
            {a: PAY[a] * self.time for a in acted},
            {a: a not in self.agents and a not in self.timed for a in acted},
            {a: a not in self.agents and a in self.timed for a in acted},
            {a: {} for a in acted},
        )


def collected(timed=("blue_2",), done_on_any=False):
    env = PettingZooWrapper(Teams(timed), group_map=GROUPS, use_mask=True, done_on_any=done_on_any)
    collector = Collector(env, frames_per_batch=5, total_frames=20)
    return [steps.clone() for steps in collector]


def filled(buffer, batches):
    replay = ReplayBuffer(buffer)
    for steps in batches:
        replay.extend(steps)
    return replay


def assert_each_agents_return(sample, n_step, timed=("blue_2",), cuts=(7,), flags=None):
    """Of the agents that live at a row's first step. No row reaches past one of the `cuts`."""
    times = sample["red", "observation"][:, 1, 0].long().tolist()
    assert set(times) == set(range(cuts[-1]))
    for row, time in zip(sample, times, strict=True):
        stop = min(time + n_step, *(cut for cut in cuts if cut > time))
        for group, agents in GROUPS.items():
            after = row["next", group]
            for place, agent in enumerate(agents):
                if time >= LIVES[agent]:
                    continue
                own = range(time, min(stop, LIVES[agent]))
                paid = sum(0.5 ** (t - time) * PAY[agent] * (t + 1) for t in own)
                assert after["reward"][place].item() == paid
                ended = LIVES[agent] <= stop and agent not in timed
                assert after["terminated"][place].item() == ended
                if not ended:
                    assert after["observation"][place].item() == own.stop
                    assert n_step == 1 or after["steps_to_next_obs"][place].item() == len(own)


@pytest.mark.filterwarnings("error:some steps")
@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
@pytest.mark.parametrize(
    "timed, done_on_any, cuts",
    [(["blue_2"], False, [7]), (["blue_1"], False, [4, 7]), ([], False, [7]), ([], True, [2])],
    ids=["deaths", "one agent's time limit", "all terminate", "the first death ends it"],
)
def test_returns_by_agent(preset, timed, done_on_any, cuts):
    replay = filled(preset(100, n_step=3, gamma=0.5, seed=0), collected(timed, done_on_any))
    assert_each_agents_return(replay.sample(60), 3, timed, cuts)


@pytest.mark.filterwarnings("ignore:some steps do not start")
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("alike", [False, True])
def test_environments_are_followed_though_the_collector_renumbers_their_steps(flat, alike):
    """The second pays 100 times as much. Flattened and alike to the eye, they can only be cut."""
    replay = ReplayBuffer(presets.fifo(100, n_step=3, gamma=0.5, seed=0))
    for own in torch.cat(collected()).split(2):
        steps = torch.stack([own, own]).contiguous()
        steps["scale"] = torch.tensor([[1.0, 1], [100, 100]])
        steps["collector", "traj_ids"][1] += 1000
        steps["next", "red", "reward"][1] *= 100
        if not alike:
            steps["next", "scale"] = steps["scale"]
        replay.extend(steps.reshape(-1) if flat else steps)
    sample = replay.sample(300)
    sample["next", "red", "reward"] /= sample["scale"][:, None, None]
    time, stop = (part["red", "observation"][:, 1, 0].long() for part in (sample, sample["next"]))
    paid = [
        sum(0.5 ** (t - a) * 2 * (t + 1) for t in range(a, b))
        for a, b in zip(time.tolist(), stop.tolist(), strict=True)
    ]
    assert sample["next", "red", "reward"][:, 1, 0].tolist() == paid
    if not (flat and alike):
        assert_each_agents_return(sample, 3)


def test_flags_need_not_be_at_the_root_or_repeated():
    batches = collected()
    for steps in batches:
        for name in ("done", "terminated", "truncated"):
            del steps["next", name]
            for group in GROUPS:
                steps["next", group, name] &= steps[group, "mask"][..., None]
    sample = filled(presets.fifo(100, n_step=3, gamma=0.5, seed=0), batches).sample(60)
    early = sample[sample["red", "observation"][:, 1, 0] == 0]
    assert len(early) and early["next", "red", "terminated"][:, 0].all()
    assert (early["next", "red", "reward"][..., 0] == torch.tensor([2, 5.5])).all()


def test_flags_at_the_root_serve_every_group_and_a_shared_reward():
    names = ("done", "terminated", "truncated")
    own = [(*at, group, name) for at in ((), ("next",)) for group in GROUPS for name in names]
    batches = [steps.exclude("collector", *own) for steps in collected()]
    batches = [steps.set(("next", "reward"), torch.ones(5, 1)) for steps in batches]
    sample = filled(presets.reservoir(100, n_step=3, gamma=0.5, seed=0), batches).sample(60)
    early = sample[sample["red", "observation"][:, 1, 0] == 0]["next"]
    assert early["reward"].unique().tolist() == [1.75]
    assert early["blue", "reward"].unique(dim=0).tolist() == [[[27.5], [55], [82.5]]]


@pytest.mark.parametrize("gamma", [None, 0.5])
def test_steps_come_back_as_they_were_collected(gamma):
    steps, replay = torch.cat(collected()), ReplayBuffer(presets.fifo(100, gamma=gamma, seed=0))
    ids = replay.extend(steps)
    sample = replay.sample(100)
    source = steps[(sample["index"][:, None] == ids).int().argmax(1)]
    assert set(sample.keys(True, True)) == {*steps.keys(True, True), "index", "priority_weight"}
    for name, value in source.items(True, True):
        if name != ("next", "truncated"):  # The root's says whether all agents were truncated.
            torch.testing.assert_close(sample[name], value, rtol=0, atol=0)
    assert sample["blue"].shape == sample["next", "blue"].shape == (100, 3)
    assert_each_agents_return(sample, 1)


def test_slices_and_stacks():
    sample = filled(presets.slices(100, 3, ends="avoid", seed=0), collected()).sample(20)
    time = sample["red", "observation"][:, :, 1]
    assert time.diff(dim=1).unique().tolist() == [1]
    assert torch.equal(sample["next", "blue", "reward"][:, :, 0], 10 * (time + 1))
    stacks = filled(presets.fifo(100, frame_stack=2, n_step=2, gamma=0.5), collected()).sample(20)
    assert stacks["red", "observation"].shape == (20, 2, 2, 1)
    assert stacks["red", "action"].shape == (20, 2)
    with pytest.raises(ValueError, match="truncated while others go on"):
        filled(presets.fifo(100, frame_stack=2, n_step=2, gamma=0.5), collected(["blue_1"]))


@pytest.mark.parametrize("group", GROUPS)
def test_a_groups_loss_gets_each_agents_target(group):
    replay = filled(presets.prioritized(100, n_step=3, gamma=0.5, seed=0), collected())
    keys = {
        name: (group, name) for name in ("action", "action_value", "reward", "done", "terminated")
    }
    network, chosen = torch.nn.Linear(1, 2), (group, "chosen")
    actor = TensorDictSequential(
        TensorDictModule(network, [(group, "observation")], [keys["action_value"]]),
        QValueModule(
            "categorical",
            keys["action_value"],
            out_keys=[keys["action"], keys["action_value"], chosen],
        ),
    )
    loss = DQNLoss(actor, action_space="categorical")
    loss.set_keys(value=chosen, **keys)
    loss.make_value_estimator(gamma=0.5)
    SoftUpdate(loss, tau=0.5)
    sample = replay.sample(30)
    now, after = sample[group].clone(), sample["next", group].clone()
    best = network(after["observation"]).amax(-1, keepdim=True)
    target = after["reward"] + 0.5 ** after["steps_to_next_obs"] * ~after["terminated"] * best
    error = target - network(now["observation"]).gather(-1, now["action"][..., None])
    loss(sample)
    torch.testing.assert_close(sample["td_error"], error.detach() ** 2)
    replay.update_tensordict_priority(sample)
    assert len(replay.buffer.contents()["surprise"].unique()) > 4
