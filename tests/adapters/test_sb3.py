import copy
import functools
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3 import DDPG, DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from rlblocks import (
    Buffer,
    DropLowest,
    NStep,
    PrioritizedSampler,
    SurprisePriority,
    TimeFields,
    presets,
)
from rlblocks.adapters import common
from rlblocks.adapters.sb3 import PrioritizedDQN, ReplayBuffer
from tests.adapters.every_trainer.run_sb3 import train_and_resume
from tests.adapters.walk import Walk, assert_true_to_walk, outcomes, places


def walks(count=2, kind="box", continuous=False):
    return DummyVecEnv([functools.partial(Walk, env, kind, continuous) for env in range(count)])


def make(algorithm=DQN, env=None, options=None, **arguments):
    env = env or walks(continuous=algorithm in (DDPG, SAC, TD3))
    defaults = {
        "buffer_size": 200,
        "learning_starts": 30,
        "batch_size": 16,
        "train_freq": 4,
        "policy_kwargs": {"net_arch": [16]},
        "replay_buffer_class": ReplayBuffer,
        "replay_buffer_kwargs": options,
        "device": "cpu",
        "seed": 0,
    }
    policy = "MultiInputPolicy" if hasattr(env.observation_space, "spaces") else "MlpPolicy"
    return algorithm(policy, env, **(defaults | arguments))


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


def assert_samples_are_true(samples, n_step=1, gamma=1.0, cuts=None):
    expected = outcomes(samples.observations, n_step, gamma, cuts)
    np.testing.assert_array_equal(places(samples.next_observations), expected["next_obs"])
    np.testing.assert_allclose(samples.rewards, expected["reward"][:, None], 1e-5)
    np.testing.assert_array_equal(samples.dones, expected["terminated"][:, None])
    if n_step > 1:
        np.testing.assert_allclose(samples.discounts, expected["discount"][:, None], 1e-5)


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3])
@pytest.mark.parametrize("kind, n_step", [("box", 1), ("dict", 3)])
def test_algorithms_train(algorithm, kind, n_step):
    options = {"n_steps": n_step, "gamma": 0.99} if n_step > 1 else None
    model = make(algorithm, walks(2, kind, algorithm is not DQN), options)
    before = weights_of(model)
    model.learn(64)
    assert weights_of(model).isfinite().all()
    assert not torch.equal(weights_of(model), before)
    assert_samples_are_true(model.replay_buffer.sample(500), n_step, 0.99)


@pytest.mark.parametrize(
    "options",
    [
        {"preset": lambda size: presets.fifo(size, n_step=3, gamma=0.5)},
        {"preset": lambda size, n_step: presets.fifo(size, n_step=n_step, gamma=0.5)},
        {"preset": lambda size, gamma: presets.fifo(size, n_step=3, gamma=gamma)},
        {"preset": Buffer, "readers": [NStep(3, 0.5)]},
    ],
)
def test_a_preset_that_sets_its_own_returns(options):
    model = make(options=options, n_steps=3, gamma=0.5).learn(20)
    assert_samples_are_true(model.replay_buffer.sample(100), 3, 0.5)
    with pytest.raises(ValueError, match="give both the same"):
        make(options={"preset": Buffer}, n_steps=3)


def distinct_rows(replay, env):
    """Every row that can be drawn, and each column's shape and dtype."""
    samples = replay.sample(3000, env)
    columns = []
    for part in samples[:5]:
        columns += [part[key] for key in sorted(part)] if isinstance(part, dict) else [part]
    rows = torch.cat([column.double() for column in columns], dim=1).unique(dim=0)
    return rows, [(column.shape, column.dtype) for column in columns], type(samples)


@pytest.mark.parametrize(
    "algorithm, kind, normalize, timeouts",
    [
        (DQN, "box", False, True),
        (DQN, "box", False, False),
        (DQN, "dict", False, True),
        (SAC, "box", True, True),
        (SAC, "dict", True, True),
    ],
)
def test_samples_equal_those_of_sb3s_own_buffer(algorithm, kind, normalize, timeouts):
    found = []
    for replay_class in (ReplayBuffer, None):
        env = walks(2, kind, algorithm is SAC)
        if normalize:
            env = VecNormalize(env, norm_obs_keys=["place"] if kind == "dict" else None)
        options = {"handle_timeout_termination": timeouts}
        model = make(algorithm, env, options, replay_buffer_class=replay_class, learning_starts=999)
        model.learn(48)
        found.append(distinct_rows(model.replay_buffer, model.get_vec_normalize_env()))
    (ours, *our_layout), (theirs, *their_layout) = found
    assert len(ours) == 48
    torch.testing.assert_close(ours, theirs)
    assert our_layout == their_layout


def test_normalized_n_step_returns_are_not_clipped_like_one_reward():
    env = VecNormalize(walks(), norm_obs=False, clip_reward=2.0)
    model = make(env=env, n_steps=3, gamma=0.9, learning_starts=999).learn(48)
    env.ret_rms.var = np.float64(1.0)  # No single reward reaches the clip, but sums do.
    samples = model.replay_buffer.sample(500, env)
    assert samples.rewards.max() > 3
    assert_samples_are_true(samples, 3, 0.9)


@pytest.mark.parametrize(
    "options",
    [
        {"preset": presets.reservoir},
        {"preset": presets.reward},
        {"preset": presets.coverage},
        {"preset": presets.dual_memory, "short_term": 8},
        {"preset": presets.task_balanced, "info_fields": ["task"]},
    ],
    ids=lambda options: options["preset"].__name__,
)
def test_any_preset(options):
    model = make(options=options | {"n_steps": 2, "gamma": 0.99}, buffer_size=40).learn(120)
    assert len(model.replay_buffer.buffer) == 40
    assert_samples_are_true(model.replay_buffer.sample(200), 2, 0.99)


def test_info_fields():
    rows = make(options={"info_fields": ["task"]}).learn(16).replay_buffer.buffer.contents()
    assert rows["task"].tolist() == places(rows["obs"])[:, 0].tolist()
    with pytest.raises(ValueError, match="info_fields names 'level'"):
        make(options={"info_fields": ["level"]}).learn(16)


def test_a_second_learn_does_not_join_episodes():
    model = make(options={"n_steps": 3, "gamma": 0.99}, train_freq=1).learn(4).learn(40)
    samples = model.replay_buffer.sample(1000)
    assert (places(samples.observations)[:, 1] == 0).any()
    assert_samples_are_true(samples, 3, 0.99, cuts={(0, 0): 2, (1, 0): 2})


@pytest.mark.parametrize("algorithm", [DQN, PrioritizedDQN])
@pytest.mark.parametrize("env_count", [2, 3])
def test_save_load_and_go_on(algorithm, env_count, tmp_path):
    model = make(algorithm, options={"n_steps": 3, "gamma": 0.99}).learn(48)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = algorithm.load(tmp_path / "model", walks(env_count), device="cpu")
    assert len(loaded.replay_buffer.buffer) == 0
    loaded.load_replay_buffer(tmp_path / "replay")
    ours, twin = model.replay_buffer.buffer.sample(64), loaded.replay_buffer.buffer.sample(64)
    assert torch.equal(ours["obs"], twin["obs"])
    assert torch.equal(ours.weights, twin.weights)

    loaded.learn(48)
    batch = loaded.replay_buffer.buffer.sample(1000)
    travelled = places(batch["next_obs"]) - places(batch["obs"])
    assert set(map(tuple, travelled.tolist())) == {(0, 0, 1), (0, 0, 2), (0, 0, 3)}


def test_the_models_seed_fixes_the_run():
    first, second = (weights_of(make(PrioritizedDQN).learn(64)) for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("algorithm", [DQN, SAC])
@pytest.mark.parametrize("preset", [presets.prioritized, presets.surprise])
def test_a_learner_that_sends_no_errors_is_refused(algorithm, preset):
    model = make(algorithm, options={"preset": preset})
    before = weights_of(model)
    with pytest.raises(ValueError, match=r"ranks rows by 'surprise'.*PrioritizedDQN"):
        model.learn(64)
    assert torch.equal(weights_of(model), before)


def test_a_samplers_weights_reach_an_algorithm_that_takes_none():
    def mostly_the_first(batch_size, table):
        slots = (table.random(batch_size) > 0.9).long()
        return slots, torch.where(slots == 0, 1 / 9, 1.0)

    replay = make(options={"preset": Buffer, "sampler": mostly_the_first}).learn(8).replay_buffer
    envs = places(replay.sample(20_000, env=None).observations)[:, 0]
    assert envs.mean() == pytest.approx(0.5, abs=0.03)


def test_a_setting_that_would_do_nothing_is_refused():
    for name in ("beta", "gamma", "n_steps", "buffer_size"):
        with pytest.raises(AttributeError, match=r"\.buffer\.sampler|when you build"):
            setattr(make().replay_buffer, name, 2)


@pytest.mark.parametrize("algorithm, name", [(DQN, "dqn"), (PrioritizedDQN, "prioritized_dqn")])
def test_a_model_that_the_release_saved(algorithm, name):
    model = algorithm.load(Path(__file__).parent / f"released/f0eb60f/sb3_{name}.zip", walks())
    assert_samples_are_true(model.learn(48).replay_buffer.sample(300), 3, 0.5)


def test_observations_that_always_differ_are_no_resets():
    def returns(continuous):
        options = {"time_fields": TimeFields(continuous=continuous)}
        replay = make(env=walks(count=1), options=options, n_steps=3, gamma=1).replay_buffer
        for obs, next_obs in np.random.default_rng(0).random((20, 2, 1, 3)):
            replay.add(obs, next_obs, np.zeros(1), np.ones(1), np.zeros(1), [{}])
        return replay.sample(50).rewards.unique().tolist()

    assert returns(continuous=False) == [3]
    with pytest.warns(UserWarning, match="continuous=False"):
        assert returns(continuous=True) == [1]


def test_reset_empties_the_buffer():
    replay = make().learn(16).replay_buffer
    assert (replay.size(), len(replay.buffer)) == (8, 16)
    replay.reset()
    assert (replay.size(), len(replay.buffer)) == (0, 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n_step", [1, 3])
def test_prioritized_dqn_applies_weights_and_writes_errors_back(n_step):
    policy = {"net_arch": [16], "optimizer_class": torch.optim.SGD}
    arguments = {"learning_rate": 0.01, "max_grad_norm": 1e9, "gamma": 0.9, "final_beta": None}
    model = make(PrioritizedDQN, n_steps=n_step, policy_kwargs=policy, **arguments).learn(80)
    buffer = model.replay_buffer.buffer
    batch, network = copy.deepcopy(buffer).sample(32), copy.deepcopy(model.q_net)
    assert batch.weights.min() < 0.9

    truth = {k: torch.tensor(v).float() for k, v in outcomes(batch["obs"], n_step, 0.9).items()}
    best_next = model.q_net_target(truth["next_obs"]).detach().amax(1)
    value = network(batch["obs"])[range(32), batch["action"][:, 0]]
    error = (truth["reward"] + truth["discount"] * best_next - value).abs()
    (batch.weights * torch.where(error < 1, error**2 / 2, error - 0.5)).mean().backward()

    model.train(1, 32)
    for before, after in zip(network.parameters(), model.q_net.parameters(), strict=True):
        torch.testing.assert_close(after, before - 0.01 * before.grad)
    rows = buffer.contents()
    surprise = dict(zip(rows.ids.tolist(), rows["surprise"].tolist(), strict=True))
    np.testing.assert_allclose([surprise[i] for i in batch.ids.tolist()], error.detach(), atol=1e-5)


def test_prioritized_dqn_on_a_uniform_buffer_is_sb3s_dqn():
    options = {"preset": presets.fifo, "seed": 0}
    ours, theirs = (make(kind, options=options).learn(120) for kind in (PrioritizedDQN, DQN))
    torch.testing.assert_close(weights_of(ours), weights_of(theirs))


@pytest.mark.parametrize("final_beta, expected", [(1.0, 1.0), (0.7, 0.7), (None, 0.3)])
def test_beta_is_annealed(final_beta, expected):
    model = make(PrioritizedDQN, options={"beta": 0.3}, final_beta=final_beta).learn(60)
    assert model.replay_buffer.buffer.sampler.beta == pytest.approx(expected)


def test_a_composition_with_its_own_column():
    options = {
        "preset": Buffer,
        "priorities": {"error": SurprisePriority()},
        "eviction": DropLowest("error"),
        "sampler": PrioritizedSampler("error"),
        "column": "error",
    }
    model = make(PrioritizedDQN, walks(2, "dict"), options, buffer_size=40).learn(120)
    rows = model.replay_buffer.buffer.contents()
    assert_true_to_walk(rows)
    assert len(rows["error"].unique()) > 2


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(ValueError, match="optimize_memory_usage"):
        make(optimize_memory_usage=True)
    with pytest.raises(ValueError, match="no priority column 'error'"):
        make(options={"column": "error"})
    for options in ({"frame_stack": 2}, {"preset": presets.slices, "length": 2}):
        with pytest.raises(ValueError, match="cannot use slices or frame_stack"):
            make(env=VecFrameStack(walks(), 2), options=options)
    with pytest.raises(TypeError, match="PrioritizedDQN needs"):
        make(PrioritizedDQN, replay_buffer_class=buffers.ReplayBuffer)
    make(replay_buffer_class=None).save_replay_buffer(tmp_path / "theirs")
    model = make(PrioritizedDQN)
    model.load_replay_buffer(tmp_path / "theirs")
    with pytest.raises(TypeError, match=r"PrioritizedDQN needs.*fill_from"):
        model.learn(48)


@pytest.mark.parametrize(
    "algorithm, buffer", [(SAC, "fifo n=3"), (PrioritizedDQN, "reservoir n=3")]
)
def test_default_settings_with_many_environments(algorithm, buffer, tmp_path):
    train_and_resume(algorithm, 64, buffer, tmp_path)


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
@pytest.mark.parametrize("steps", [1, 3])
def test_the_first_samples_equal_those_of_sb3s_n_step_buffer(preset, steps):
    options = {"learning_starts": 999, "train_freq": 1}
    ours = make(options={"preset": preset, "n_steps": 5, "gamma": 0.99}, **options).learn(2 * steps)
    theirs = make(replay_buffer_class=None, n_steps=5, **options).learn(2 * steps)
    assert not ours.replay_buffer.buffer.can_sample(1)
    ours, theirs = ours.replay_buffer, theirs.replay_buffer
    torch.testing.assert_close(distinct_rows(ours, None)[0], distinct_rows(theirs, None)[0])
    torch.testing.assert_close(*(each.sample(300).discounts.unique() for each in (ours, theirs)))


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3, DDPG])
@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
@pytest.mark.filterwarnings("error")
def test_the_models_gamma_and_horizon_reach_the_buffer(algorithm, preset):
    model = make(algorithm, options={"preset": preset}, gamma=0.5, n_steps=3).learn(40)
    assert_samples_are_true(model.replay_buffer.sample(300), 3, 0.5)


def test_one_step_is_discounted_by_the_models_gamma():
    plain, other = ({"seed": 0} | more for more in ({}, {"gamma": 0.9}))
    first, second = (weights_of(make(options=o, gamma=0.5).learn(64)) for o in (plain, other))
    assert torch.equal(first, second)


@pytest.mark.parametrize("algorithm", [DQN, SAC, PrioritizedDQN])
def test_settings_that_contradict_the_models_are_refused(algorithm, tmp_path):
    with pytest.raises(ValueError, match=r"gamma=0\.9, but the model has gamma=0\.5"):
        make(algorithm, options={"n_steps": 3, "gamma": 0.9}, gamma=0.5)
    for name in ("n_steps", "n_step"):
        with pytest.raises(ValueError, match="n_step=2, but the model has n_steps=3"):
            make(algorithm, options={name: 2}, n_steps=3)
    model = make(algorithm, n_steps=3).learn(40)
    model.save_replay_buffer(tmp_path / "replay")
    for settings in ({}, {"n_steps": 2}, {"n_steps": 3, "gamma": 0.5}):
        with pytest.raises(ValueError, match="give both the same"):
            make(algorithm, **settings).load_replay_buffer(tmp_path / "replay")
    model.gamma = 0.5  # As a callback might.
    with pytest.raises(ValueError, match="give both the same"):
        model.train(1, 8)


def test_a_model_with_another_buffer_is_left_alone():
    model = make(replay_buffer_class=None, n_steps=3).learn(48)
    assert type(model.replay_buffer) is buffers.NStepReplayBuffer
    assert not hasattr(model, "_given_horizon")
    with pytest.warns(UserWarning, match="`n_steps=3` is ignored"):
        make(replay_buffer_class=buffers.ReplayBuffer, n_steps=3)


def test_a_buffer_that_is_assigned_must_fit_the_model():
    model, ours = make(replay_buffer_class=None, gamma=0.5), make(n_steps=3).replay_buffer
    with pytest.raises(ValueError, match="n_step=3, but the model has n_steps=1"):
        model.replay_buffer = ours
    model.learn(48)
    model.replay_buffer = make(options={"preset": presets.prioritized}).replay_buffer
    with pytest.raises(ValueError, match="sends no errors back"):
        model.learn(48)


def test_a_trained_model_loads_though_its_buffer_would_not_fit(tmp_path):
    make(options={"n_steps": 3, "gamma": 0.99}).learn(8).save(tmp_path / "model")
    model = DQN.load(tmp_path / "model", walks(), gamma=0.5)
    with pytest.raises(ValueError, match="give both the same"):
        model.learn(48)


def test_another_librarys_algorithm_must_read_the_discounts():
    class Theirs(DQN):
        def train(self, gradient_steps, batch_size):
            data = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
            value = self.q_net_target(data.next_observations).amax(1, keepdim=True)
            self.target = data.rewards + (1 - data.dones) * self.gamma * value

    assert make(Theirs).learn(48).target.shape == (16, 1)
    with pytest.raises(ValueError, match=r"as if it covered one step.*`discounts`"):
        make(Theirs, n_steps=3).learn(48)


def test_a_buffer_that_the_release_saved():
    model = make(n_steps=3)
    model.load_replay_buffer(Path(__file__).parent / "released/f0eb60f/sb3.pkl")
    assert len(model.replay_buffer.buffer) == 16
    assert_samples_are_true(model.replay_buffer.sample(300), 3, 0.99)
    assert len(model.learn(48).replay_buffer.buffer) == 40


@pytest.mark.parametrize(
    "kind, arguments",
    [
        ("box", {"buffer_size": 200}),
        ("dict", {"buffer_size": 200}),
        ("box", {"n_steps": 3}),
        ("box", {"buffer_size": 26}),
    ],
)
def test_sb3s_own_saved_buffer_is_taken_over(kind, arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "_CHUNK_BYTES", 300)  # A few steps at a time.
    stock = make(env=walks(2, kind), replay_buffer_class=None, train_freq=1, **arguments)
    stock.learn(4).learn(28).save_replay_buffer(tmp_path / "stock")  # A reset in mid-episode.
    count = min(32, arguments.get("buffer_size", 32))
    options = {"n_steps": 3, "gamma": 0.99, "info_fields": ["task"]}
    model = make(env=walks(3, kind), options=options)
    assert model.replay_buffer.fill_from(tmp_path / "stock", task=7) == count
    assert model.replay_buffer.buffer.contents()["task"].tolist() == [7] * count
    samples = model.replay_buffer.sample(1000)
    assert len(np.unique(places(samples.observations), axis=0)) == count
    cuts = {(0, 0): 2, (1, 0): 2, (0, 3): 3, (1, 3): 1}
    assert_samples_are_true(samples, 3, 0.99, cuts)
    model.learn(48)


def test_a_buffer_with_optimized_memory_is_taken_over():
    stock = make(
        options={"handle_timeout_termination": False},
        replay_buffer_class=None,
        optimize_memory_usage=True,
        buffer_size=12,
        learning_starts=999,
    )
    theirs, ours = stock.learn(32).replay_buffer, make().replay_buffer
    assert ours.fill_from(theirs) == 10
    torch.testing.assert_close(distinct_rows(ours, None)[0], distinct_rows(theirs, None)[0])


def test_a_source_that_does_not_fit_is_refused():
    ours = make(options={"info_fields": ["task"]}).replay_buffer
    with pytest.raises(TypeError, match="load_replay_buffer"):
        ours.fill_from(make().replay_buffer)
    with pytest.raises(ValueError, match=r"source's .* are \(\(3,\), 2\)"):
        ours.fill_from(make(SAC, replay_buffer_class=None).replay_buffer, task=0)
    with pytest.raises(ValueError, match="each of info_fields"):
        ours.fill_from(make(replay_buffer_class=None).replay_buffer)
    assert ours.fill_from(make(replay_buffer_class=None).replay_buffer, task=0) == 0
    with pytest.raises(AttributeError, match=r"contents\(\)"):
        _ = ours.rewards


def bit_flipping():
    return DummyVecEnv([functools.partial(BitFlippingEnv, 4)] * 2)


def test_goal_environments():
    her = make(env=bit_flipping(), replay_buffer_class=HerReplayBuffer).learn(48).replay_buffer
    model = make(env=bit_flipping())
    assert model.replay_buffer.fill_from(her) == 48
    ours, theirs = model.learn(48).replay_buffer.sample(64), her.sample(64)
    for key, value in theirs.observations.items():
        assert (ours.observations[key].shape, ours.observations[key].dtype) == (
            value.shape,
            value.dtype,
        )
    reached = ours.next_observations["achieved_goal"] == ours.observations["desired_goal"]
    assert torch.equal(ours.rewards[:, 0], reached.all(1).float() - 1)
    with pytest.raises(ValueError, match=r"n_sampled_goal.*presets\.hindsight"):
        make(env=bit_flipping(), options={"n_sampled_goal": 4})


def goal_reward(achieved, desired):
    return (achieved == desired).all(1).float() - 1


def test_hindsight_goals(tmp_path):
    options = {"preset": presets.hindsight, "compute_reward": goal_reward}
    model = make(env=bit_flipping(), options=options, learning_starts=0, train_freq=1).learn(64)
    model.save_replay_buffer(tmp_path / "replay")
    model.load_replay_buffer(tmp_path / "replay")
    samples = model.replay_buffer.sample(1000)
    after = samples.next_observations
    assert torch.equal(samples.observations["desired_goal"], after["desired_goal"])
    assert torch.equal(
        samples.rewards[:, 0], goal_reward(after["achieved_goal"], after["desired_goal"])
    )
    assert (samples.rewards == 0).float().mean() > 0.3


def test_a_method_among_the_options_keeps_its_object():
    class Simulator:
        def __init__(self):
            self.lock, self.calls = threading.Lock(), 0  # A lock cannot be copied.

        def transform(self, batch):
            self.calls += 1
            return batch

    simulator = Simulator()
    make(options={"transform": simulator.transform}).learn(48)
    assert simulator.calls > 0
