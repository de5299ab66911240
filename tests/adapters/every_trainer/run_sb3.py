"""Each off-policy algorithm of Stable-Baselines3, with its defaults: `make test-trainers`."""

import functools

import pytest
import stable_baselines3
import torch
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from rlblocks.adapters import sb3
from tests.adapters.every_trainer.truth import BUFFERS, assert_buffer_is_true
from tests.adapters.walk import Walk

SHIPPED = [
    value
    for value in vars(stable_baselines3).values()
    if isinstance(value, type) and issubclass(value, OffPolicyAlgorithm)
]


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


def train_and_resume(algorithm, env_count, buffer, directory):
    preset, n_step = BUFFERS[buffer]
    continuous = not issubclass(algorithm, stable_baselines3.DQN)

    def envs():
        return DummyVecEnv(
            [functools.partial(Walk, i, "box", continuous) for i in range(env_count)]
        )

    def learn(model, steps, **options):
        before = weights_of(model)
        model.learn(steps, **options)
        assert weights_of(model).isfinite().all() and not torch.equal(weights_of(model), before)

    options = {"replay_buffer_class": sb3.ReplayBuffer, "replay_buffer_kwargs": {"preset": preset}}
    model = algorithm("MlpPolicy", envs(), n_steps=n_step, seed=0, **options)
    learn(model, max(108, 4 * env_count))  # Updates start after 100 steps.
    assert_buffer_is_true(model.replay_buffer.buffer, n_step)

    model.save(directory / "model")
    model.save_replay_buffer(directory / "replay")
    resumed = algorithm.load(directory / "model", envs())
    resumed.load_replay_buffer(directory / "replay")
    learn(resumed, 4 * env_count, reset_num_timesteps=False)
    assert len(resumed.replay_buffer.buffer) > len(model.replay_buffer.buffer)
    assert_buffer_is_true(resumed.replay_buffer.buffer, n_step, whole=False)


@pytest.mark.parametrize("buffer", BUFFERS)
@pytest.mark.parametrize("env_count", [1, 64])
@pytest.mark.parametrize("algorithm", [*SHIPPED, sb3.PrioritizedDQN])
def test_trains_and_resumes(algorithm, env_count, buffer, tmp_path):
    train_and_resume(algorithm, env_count, buffer, tmp_path)
