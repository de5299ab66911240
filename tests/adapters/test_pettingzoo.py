import operator

import numpy as np
import pytest
import torch
from pettingzoo import ParallelEnv
from pettingzoo.classic.rps import rps
from pettingzoo.test import parallel_api_test

from rlblocks import presets
from rlblocks.adapters.gymnasium import Recorder
from tests.adapters.walk import Walk, assert_true_to_walk, length, places, seen


class Walkers(ParallelEnv):
    """Three agents who leave at different times. The last joins after the first step."""

    def __init__(self):
        self.walks = {f"walker_{k}": Walk(k) for k in range(3)}
        self.possible_agents = list(self.walks)

    def observation_space(self, agent):
        return self.walks[agent].observation_space

    def action_space(self, agent):
        return self.walks[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents, self.late = self.possible_agents[:2], self.possible_agents[2:]
        return {a: self.walks[a].reset()[0] for a in self.agents}, {a: {} for a in self.agents}

    def step(self, actions):
        steps = {agent: self.walks[agent].step(0) for agent in self.agents}
        while self.late:
            agent = self.late.pop()
            steps[agent] = self.walks[agent].reset()[0], 0, False, False, {}
        self.agents = [agent for agent, step in steps.items() if not any(step[2:4])]
        return tuple({agent: step[k] for agent, step in steps.items()} for k in range(5))


def test_the_walkers_keep_to_pettingzoos_interface():
    parallel_api_test(Walkers(), 20)


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
def test_each_agent_has_its_own_episodes(preset):
    env = Recorder(Walkers(), preset(200, n_step=3, gamma=0.5, seed=0), first_stream=4)
    actions = {agent: k for k, agent in enumerate(env.possible_agents)}
    for _ in range(4):
        env.reset()
        while env.agents:
            env.step(actions, task=7, log_prob={a: -k for a, k in actions.items()})
    with pytest.raises(ValueError, match="episode has ended"):
        env.step(actions)
    batch = env.buffer.sample(2000)
    assert_true_to_walk(batch, 3, 0.5)
    assert len(seen(batch)) == sum(length(k, episode) for k in range(3) for episode in range(4))
    for column in batch.agent, batch.action, -batch.log_prob:
        assert column.tolist() == places(batch.obs)[:, 0].tolist()
    assert set(batch.task.tolist()) == {7}


def test_a_step_without_an_agents_action_is_a_gap():
    env = Recorder(Walkers(), presets.fifo(50, n_step=3, gamma=0.5, seed=0))
    env.reset()
    for actions in {"walker_0": 0}, {}, {"walker_0": 0}, {"walker_0": 0}:
        env.step(actions)
    batch = env.buffer.sample(100)
    spans = zip(places(batch.obs)[:, 2], places(batch.next_obs)[:, 2], strict=True)
    assert set(spans) == {(0, 1), (2, 4), (3, 4)}


def test_rock_paper_scissors():
    with Recorder(rps.parallel_env(max_cycles=3), presets.fifo(50)) as env:
        env.reset(seed=0)
        while env.agents:
            env.step({"player_0": 0, "player_1": 1})
    rows = env.buffer.contents()
    assert rows.reward.tolist() == [-1, 1] * 3
    assert rows.next_obs.tolist() == [1, 0] * 3
    assert rows.truncated.tolist() == [False] * 4 + [True] * 2 and not rows.terminated.any()


def test_what_cannot_be_recorded_is_refused():
    with pytest.raises(ValueError, match="take turns"):
        Recorder(rps.env(), presets.fifo(9))
    unlike = Walkers()
    unlike.walks["walker_1"] = Walk(continuous=True)
    with pytest.raises(ValueError, match=r"action_spaces need one shape.*'walker_1': \(2,\)"):
        Recorder(unlike, presets.fifo(9))
    env = Recorder(Walkers(), presets.fifo(9))
    env.reset()
    with pytest.raises(TypeError, match="dict by agent"):
        env.step(np.zeros(3))
    with pytest.raises(ValueError, match=r"\['agent'\] would overwrite"):
        env.step({}, agent=1)


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
@pytest.mark.parametrize("form", [None, np.array, torch.tensor])
@pytest.mark.parametrize("n_step", [1, 3])
def test_dicts_by_agent_without_a_recorder(preset, form, n_step):
    """Agent 2 earns 1 and terminates at the second step. Agent 10 earns 4 until the third."""
    steps = {"obs": [0, 1, 2], "next_obs": [1, 2, 3], "truncated": [False] * 3}
    by_agent = {
        "reward": {"agent_10": [4.0] * 3, "agent_2": [1.0, 1.0, 0.0]},
        "terminated": {"agent_2": [False, True, True], "agent_10": [False, False, True]},
    }

    def rows(pick):
        nested = {name: {k: pick(v) for k, v in part.items()} for name, part in by_agent.items()}
        return {name: pick(values) for name, values in steps.items()} | nested

    buffer = preset(9, n_step=n_step, gamma=0.5, seed=0)
    for t in range(0 if form else 3):
        buffer.add(rows(operator.itemgetter(t)))
    if form:
        buffer.extend(rows(form))
    batch = buffer.sample(64)
    assert (
        torch.column_stack([batch.obs, batch.reward, batch.discount]).unique(dim=0).tolist()
        == {
            1: [[0, 1, 4, 0.5, 0.5], [1, 1, 4, 0, 0.5], [2, 0, 4, 0, 0]],
            3: [[0, 1.5, 7, 0, 0], [1, 1, 6, 0, 0], [2, 0, 4, 0, 0]],
        }[n_step]
    )
    row = rows(operator.itemgetter(0))
    with pytest.raises(ValueError, match="names the agents"):
        buffer.add(row | {"reward": {"agent_2": 1.0}})
    with pytest.raises(ValueError, match="must have shape"):
        buffer.add(row | {"reward": {"agent_2": 1.0}, "terminated": {"agent_2": False}})
