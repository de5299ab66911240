import copy
import functools

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rlblocks import Buffer, DropLowest, PrioritizedSampler, SurprisePriority, presets
from rlblocks.adapters.sb3 import PrioritizedDQN, ReplayBuffer
from tests.adapters.walk import Walk, assert_true_to_walk, outcomes, places


def walks(count=2, kind="box", continuous=False):
    return DummyVecEnv([functools.partial(Walk, env, kind, continuous) for env in range(count)])


def make(algorithm=DQN, env=None, options=None, **arguments):
    env = env or walks(continuous=algorithm in (SAC, TD3))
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
    model = make(env=env, options={"n_steps": 3, "gamma": 0.9}, learning_starts=999).learn(48)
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
@pytest.mark.filterwarnings("error:this buffer ranks")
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


def test_a_learner_that_sends_no_feedback_is_told_once():
    with pytest.warns(UserWarning, match="ranks rows by 'surprise'.*PrioritizedDQN") as caught:
        make(options={"preset": presets.prioritized}).learn(64)
    assert sum("ranks rows" in str(warning.message) for warning in caught) == 1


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
    with pytest.raises(ValueError, match="gamma"):
        make(options={"n_steps": 3})
    for options in ({"frame_stack": 2}, {"preset": presets.slices, "length": 2}):
        with pytest.raises(ValueError, match="cannot use slices or frame_stack"):
            make(options=options).learn(48)
    with pytest.raises(ValueError, match=r"gamma=0\.5, but the model has 0\.99"):
        make(PrioritizedDQN, options={"gamma": 0.5}).learn(48)
    with pytest.raises(TypeError, match="PrioritizedDQN needs"):
        make(PrioritizedDQN, replay_buffer_class=buffers.ReplayBuffer)
    make(replay_buffer_class=None).save_replay_buffer(tmp_path / "theirs")
    model = make(PrioritizedDQN)
    model.load_replay_buffer(tmp_path / "theirs")
    with pytest.raises(TypeError, match="PrioritizedDQN needs"):
        model.learn(48)
