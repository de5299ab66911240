"""Stand-ins that reset, and hand over final observations, as each simulator's source does."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlblocks import presets
from rlblocks.adapters.gymnasium import Recorder
from tests.adapters.walk import Walk, assert_true_to_walk, length, places, seen

pytestmark = pytest.mark.filterwarnings("error")


class Simulator(gym.Env):
    """Three walks in one tensor that is overwritten, with noise each time they are observed."""

    num_envs = 3

    def __init__(self):
        self.metadata = {}  # Gymnasium 1.1's vector environments write to the one of `Env`.
        self.walks = [Walk(k) for k in range(3)]
        self.state, self.noise = torch.zeros(3, 3), torch.Generator().manual_seed(0)

    def observe(self):
        self.state.copy_(torch.as_tensor(np.stack([walk.place for walk in self.walks])))
        return {"place": self.state.add_(torch.rand(3, 3, generator=self.noise) / 8)}

    def restart(self, chosen):
        for k in torch.arange(3)[slice(None) if chosen is None else chosen]:
            self.walks[k].reset()

    def advance(self):
        _, *columns, _ = zip(*[walk.step(0) for walk in self.walks], strict=True)
        return [torch.tensor(column) for column in columns]


class ManiSkill(Simulator):
    gpu_sim_enabled = True

    def reset(self, seed=None, options=None):
        self.restart((options or {}).get("env_idx"))
        return self.observe(), {}

    def step(self, action):
        outcome = self.advance()
        return self.observe(), *outcome, {}


class ManiSkillVectorEnv(gym.vector.VectorEnv):
    num_envs, ignore_terminations = 3, False

    def __init__(self, auto_reset=True):
        self._env, self.auto_reset = ManiSkill(), auto_reset
        self.metadata = self._env.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(options=options)

    def step(self, action):
        obs, reward, terminated, truncated, info = self._env.step(action)
        if self.auto_reset and (done := terminated | truncated).any():
            info = {"final_observation": {"place": obs["place"].clone()}}
            obs, _ = self.reset(options={"env_idx": torch.arange(3)[done]})
        return obs, reward, terminated, truncated, info


class IsaacLab(Simulator):
    episode_length_buf = torch.zeros(3)

    def __init__(self, **cfg):
        super().__init__()
        self.cfg, self.extras = SimpleNamespace(**cfg), {}

    def reset(self, seed=None, env_ids=None, options=None):
        self.restart(env_ids)
        return self.observe(), self.extras

    def reset_to(self, state, env_ids, is_relative=False):
        return self.reset(env_ids=env_ids)

    def step(self, action):
        reward, terminated, truncated = self.advance()
        if (done := terminated | truncated).any():
            if getattr(self.cfg, "compute_final_obs", False):  # It stays until the next end.
                self.extras["final_obs"] = {"place": self.observe()["place"].clone()}
            self.restart(done)
        return self.observe(), reward, terminated, truncated, self.extras


def recorder(env, **options):
    env = Recorder(env, presets.fifo(200, n_step=3, gamma=0.5, seed=0), **options)
    env.reset()
    return env


def run(env, steps, by_hand=False):
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(torch.zeros(3))
        if by_hand and (done := terminated | truncated).any():
            env.reset(options={"env_idx": done.nonzero()[:, 0]})


@pytest.mark.parametrize(
    "make, by_hand",
    [
        (ManiSkill, True),
        (ManiSkillVectorEnv, False),
        (lambda: ManiSkillVectorEnv(auto_reset=False), True),
        (lambda: ManiSkillVectorEnv().unwrapped, True),
        (lambda: IsaacLab(compute_final_obs=True), False),
    ],
)
def test_every_step_is_stored_with_its_final_observation(make, by_hand):
    run(env := recorder(make()), 30, by_hand)
    assert len(env.buffer) == 90
    assert_true_to_walk(env.buffer.sample(2000), 3, 0.5)


@pytest.mark.parametrize("chosen", [torch.tensor([1]).int(), [1], np.arange(3) == 1, slice(1, 2)])
@pytest.mark.parametrize("way", ["env_idx", "env_ids", "reset_to"])
def test_a_partial_reset_cuts_only_those(way, chosen):
    env = recorder(ManiSkillVectorEnv() if way == "env_idx" else IsaacLab(compute_final_obs=True))
    run(env, 2)
    if way == "reset_to":
        env.reset_to({}, chosen, is_relative=True)
    else:
        env.reset(**{"options": {way: chosen}} if way == "env_idx" else {way: chosen})
    run(env, 10)
    batch = env.buffer.sample(2000)
    assert_true_to_walk(batch, 3, 0.5, cuts={(1, 0): 2})
    assert {(0, 0, 1), (1, 0, 1), (1, 1, 0)} <= seen(batch)


def test_an_option_that_the_environment_ignores_cuts_them_all():
    env = recorder(gym.vector.SyncVectorEnv([lambda k=k: Walk(k) for k in range(3)]))
    run(env, 2)
    env.reset(options={"env_idx": [1]})
    run(env, 4)
    assert_true_to_walk(env.buffer.sample(500), 3, 0.5, cuts={(k, 0): 2 for k in range(3)})


def test_isaac_lab_without_final_observations():
    with pytest.raises(ValueError, match="compute_final_obs=True"):
        recorder(IsaacLab(compute_final_obs=False))
    with pytest.raises(ValueError, match="drop_truncated=True"):
        run(recorder(IsaacLab()), 30)  # Before it had that setting.
    run(env := recorder(IsaacLab(compute_final_obs=False), drop_truncated=True), 9)
    assert len(env.buffer) == 26


def test_maniskills_wrapper_for_one_environment():
    class CPUGymWrapper(gym.Wrapper):
        pass

    inner = Walk()
    inner.num_envs = 1
    env = recorder(CPUGymWrapper(inner))
    for _ in range(length(0, 0)):
        env.step(0)
    assert_true_to_walk(env.buffer.sample(50), 3, 0.5)


class SuperSuit(gym.vector.VectorEnv):
    __module__ = "supersuit.vector.markov_vector_wrapper"
    num_envs = 3

    def reset(self, seed=None, options=None):
        self.walks = [Walk(k) for k in range(3)]
        return np.stack([walk.reset()[0] for walk in self.walks]), [{}] * 3

    def step(self, action):
        steps = [list(walk.step(0)) for walk in self.walks]
        for walk, step in zip(self.walks, steps, strict=True):
            if any(step[2:4]):
                step[0], step[4] = walk.reset()[0], {"terminal_observation": step[0]}
        obs, reward, terminated, truncated, infos = zip(*steps, strict=True)
        flags = np.array([terminated, truncated], np.uint8)
        return np.stack(obs), np.array(reward), *flags, list(infos)


def test_supersuit():
    run(env := recorder(SuperSuit()), 30)
    assert len(env.buffer) == 90
    assert_true_to_walk(env.buffer.sample(2000), 3, 0.5)


# Flags by agent


class Pair(gym.Env):
    """Left earns 1 and terminates at step 2. Right earns 10 and times out at step 4."""

    def __init__(self, leaves):
        self.leaves = leaves

    def reset(self, seed=None, options=None):
        self.t = 0
        return {"left": 0, "right": 0}, {}

    def step(self, action):
        t = self.t = self.t + 1
        agents = {"left": (t, float(t <= 2), t >= 2, False), "right": (t, 10.0, False, t == 4)}
        if self.leaves and t > 2:
            del agents["left"]
        names = list(agents)[:: -1 if t % 2 == 0 else 1]  # The order of a dict says nothing.
        return *({name: agents[name][k] for name in names} for k in range(4)), {}


@pytest.mark.parametrize("leaves", [False, True])
def test_flags_in_a_dict_give_returns_by_agent(leaves):
    env = recorder(Pair(leaves))
    for _ in range(2):
        for t in range(4):
            env.step({"right": 0} if leaves and t > 1 else {"left": 1, "right": 0})
        with pytest.raises(ValueError, match="episode has ended"):
            env.step({})
        env.reset()
    batch = env.buffer.sample(200)
    assert torch.column_stack([batch.obs["right"], batch.reward, batch.discount]).unique(
        dim=0
    ).tolist() == [
        [0, 1.5, 17.5, 0, 0.125],
        [1, 1, 17.5, 0, 0.125],
        [2, 0, 15, 0, 0.25],
        [3, 0, 10, 0, 0.5],
    ]


def test_a_flag_for_all_agents():
    outcome = 1, {"a": 1.0, "b": 2.0}, {"__all__": True}, False, {}
    env = recorder(SimpleNamespace(reset=lambda **_: (0, {}), step=lambda _: outcome))
    env.step(0)
    batch = env.buffer.sample(1)
    assert batch.reward.tolist() == [[1, 2]] and batch.terminated.tolist() == [[True, True]]


def test_isaac_labs_agents():
    class Agents(IsaacLab):
        possible_agents = ("place", "twice")

        def observe(self):
            return (obs := super().observe()) | {"twice": obs["place"].repeat(1, 2)}

        def step(self, action):
            obs, reward, terminated, truncated, extras = super().step(action)
            final = extras.get("final_obs", obs)["place"]
            info = {"place": {"final_obs": final}, "twice": {"final_obs": final.repeat(1, 2)}}
            flags = [dict.fromkeys(self.possible_agents, each) for each in (terminated, truncated)]
            return obs, {"twice": 2 * reward, "place": reward}, *flags, info

    run(env := recorder(Agents(compute_final_obs=True)), 20)
    rows = env.buffer.sample(1000).fields
    assert torch.equal(rows["reward"][:, 1], 2 * rows["reward"][:, 0])
    assert (places(rows["next_obs"]["twice"][:, 3:]) == places(rows["next_obs"])).all()
    first = {name: rows[name][:, 0] for name in ("reward", "terminated", "truncated", "discount")}
    assert_true_to_walk(rows | first, 3, 0.5)
