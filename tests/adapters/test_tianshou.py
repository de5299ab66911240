import copy
import functools
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tianshou.algorithm import C51, DQN, DiscreteSAC
from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.algorithm.modelfree.c51 import C51Policy
from tianshou.algorithm.modelfree.discrete_sac import DiscreteSACPolicy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, TorchOptimizerFactory
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.data.buffer.buffer_base import MalformedBufferError
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step

from rlblocks import Buffer, presets
from rlblocks.adapters.tianshou import ReplayBuffer
from tests.adapters.every_trainer import run_tianshou
from tests.adapters.walk import Walk, assert_true_to_walk, length, outcomes, pay, places

ACTIONS = gym.spaces.Discrete(2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


def dqn(n_step=1, gamma=0.9):
    network = Net(state_shape=3, action_shape=2, hidden_sizes=[16])
    return DQN(
        policy=DiscreteQLearningPolicy(model=network, action_space=ACTIONS, eps_training=0.5),
        optim=TorchOptimizerFactory(torch.optim.SGD, lr=0.001),
        gamma=gamma,
        n_step_return_horizon=n_step,
    )


def c51(n_step=1):
    network = Net(state_shape=3, action_shape=2, hidden_sizes=[16], softmax=True, num_atoms=51)
    policy = C51Policy(model=network, action_space=ACTIONS)
    return C51(policy=policy, optim=AdamOptimizerFactory(), gamma=0.9, n_step_return_horizon=n_step)


def sac(n_step=1):
    actor, critic = (Net(state_shape=3, hidden_sizes=[16]) for _ in range(2))
    actor = DiscreteActor(preprocess_net=actor, action_shape=2, softmax_output=False)
    return DiscreteSAC(
        policy=DiscreteSACPolicy(actor=actor, action_space=ACTIONS),
        policy_optim=AdamOptimizerFactory(),
        critic=DiscreteCritic(preprocess_net=critic, last_size=2),
        critic_optim=AdamOptimizerFactory(),
        gamma=0.9,
        n_step_return_horizon=n_step,
    )


def collector_for(replay, algorithm=None, make=Walk, **options):
    envs = DummyVectorEnv([functools.partial(make, env) for env in range(2)])
    collector = Collector(algorithm or dqn(), envs, replay, **options)
    collector.reset()
    return collector


def filled(buffer, steps=60, make=Walk, **options):
    replay = ReplayBuffer(buffer, 2, **options)
    collector_for(replay, make=make).collect(n_step=steps, random=True)
    return replay


def update(algorithm, replay, size=32):
    with policy_within_training_step(algorithm.policy):
        return algorithm.update(buffer=replay, sample_size=size)


@pytest.mark.parametrize("n_step", [1, 3])
def test_dqn_applies_weights_and_writes_errors_back(n_step):
    buffer = presets.prioritized(100, n_step=n_step, gamma=0.9, seed=0)
    replay = filled(buffer, algorithm=(algorithm := dqn(n_step)))
    algorithm.policy.model.model.model[-1].bias.data += 3  # So that errors have both signs.
    update(algorithm, replay)
    batch, network = copy.deepcopy(buffer).sample(32), copy.deepcopy(algorithm.policy.model)
    network.zero_grad()
    assert batch.weights.min() < 0.9

    truth = {k: torch.tensor(v).float() for k, v in outcomes(batch["obs"], n_step, 0.9).items()}
    best_next = network(truth["next_obs"])[0].detach().amax(1)
    value = network(batch["obs"])[0][range(32), batch["action"]]
    error = truth["reward"] + truth["discount"] * best_next - value
    assert error.min() < 0 < error.max()
    loss = (batch.weights * error**2).mean()
    loss.backward()

    assert update(algorithm, replay).loss == pytest.approx(loss.item(), rel=1e-4)
    trained = algorithm.policy.model.parameters()
    for before, after in zip(network.parameters(), trained, strict=True):
        torch.testing.assert_close(after, before - 0.001 * before.grad)
    rows = buffer.contents()
    surprise = dict(zip(rows.ids.tolist(), rows["surprise"].tolist(), strict=True))
    written = [surprise[i] for i in batch.ids.tolist()]
    np.testing.assert_allclose(written, error.detach().abs(), atol=1e-4)


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir, presets.dual_memory])
@pytest.mark.parametrize("gamma", [0.9, 1.0])
def test_tianshous_returns_are_right_under_any_eviction(preset, gamma):
    replay = filled(preset(40, n_step=3, gamma=gamma, seed=0), 200, algorithm=dqn(3, gamma))
    batch, indices = replay.sample(300)

    def value(buffer, ends):
        return torch.as_tensor(buffer[ends].obs_next).sum(1)

    returns = Algorithm.compute_nstep_return(batch, replay, indices, value, gamma, 3).returns
    truth = outcomes(batch.obs, 3, gamma)
    expected = truth["reward"] + truth["discount"] * truth["next_obs"].sum(1)
    np.testing.assert_allclose(returns.flatten(), expected, 1e-5)


@pytest.mark.parametrize("make", [dqn, c51, sac])
def test_the_trainer_runs(make):
    buffer, algorithm = presets.prioritized(50, n_step=2, gamma=0.9, seed=0), make(2)
    parameters = OffPolicyTrainerParams(
        training_collector=collector_for(ReplayBuffer(buffer, 2, algorithm=algorithm), algorithm),
        max_epochs=1,
        epoch_num_steps=80,
        collection_step_num_env_steps=10,
        update_step_num_gradient_steps_per_sample=0.2,
        batch_size=16,
        show_progress=False,
        verbose=False,
    )
    algorithm.run_training(parameters)
    assert len(buffer.contents()["surprise"].unique()) > 10
    assert_true_to_walk(buffer.sample(200), 2, 0.9)


def test_collector_statistics_cover_rows_that_have_left():
    stats = collector_for(ReplayBuffer(presets.reservoir(3, seed=0), 2)).collect(n_step=36)
    finished = [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2), (1, 2)]
    assert stats.lens.tolist() == [length(*episode) for episode in finished]
    returns = [sum(pay(*episode, step) for step in range(length(*episode))) for episode in finished]
    np.testing.assert_allclose(stats.returns, returns)


def test_a_reset_in_mid_episode_is_noticed():
    buffer = presets.fifo(100, n_step=3, gamma=0.9, seed=0)
    collector = collector_for(ReplayBuffer(buffer, 2))
    collector.collect(n_step=4)
    collector.reset_env()
    assert collector.collect(n_step=12).lens.tolist() == [5, 6]
    batch = buffer.sample(500)
    assert (places(batch["obs"])[:, 1] == 0).any()
    assert_true_to_walk(batch, 3, 0.9, cuts={(0, 0): 2, (1, 0): 2})


def test_dict_observations_and_info_fields():
    make = functools.partial(Walk, kind="dict")
    replay = filled(presets.task_balanced(20, seed=0), make=make, info_fields=["task"])
    rows = replay.buffer.contents()
    assert rows["task"].tolist() == places(rows["obs"])[:, 0].tolist()
    assert rows["task"].bincount().tolist() == [10, 10]
    batch, _ = replay.sample(50)
    np.testing.assert_array_equal(batch.obs_next.step, batch.obs.step + 1)


def test_stacked_frames_are_stored_once():
    def make(env):
        return gym.wrappers.FrameStackObservation(Walk(env), 3)

    def pairs(replay):
        batch, _ = replay.sample(2000)
        return np.unique(np.concatenate([batch.obs, batch.obs_next], axis=1), axis=0)

    once = filled(presets.fifo(100, frame_stack=3, seed=0), 40, make, save_only_last_obs=True)
    np.testing.assert_array_equal(pairs(once), pairs(filled(presets.fifo(100, seed=0), 40, make)))


def stacked(k=3, **options):
    return lambda env: gym.wrappers.FrameStackObservation(Walk(env), k, **options)


def channels_last(env):
    space = gym.spaces.Box(0, 1e4, (3, 3))
    return gym.wrappers.TransformObservation(stacked()(env), np.transpose, space)


def flattened(env):
    return gym.wrappers.FlattenObservation(stacked()(env))


@pytest.mark.parametrize(
    "make",
    [
        stacked(),
        stacked(2),
        stacked(padding_type="zero"),
        channels_last,
        flattened,
        lambda env: gym.wrappers.FrameStackObservation(Walk(env, "dict"), 3),
    ],
)
def test_stacks_are_not_stacked_again(make):
    with pytest.raises(ValueError, match=r"stacks of frames already.*save_only_last_obs"):
        filled(presets.fifo(100, frame_stack=3), 12, make)


def test_single_frames_are_stacked():
    assert filled(presets.fifo(100, frame_stack=3)).sample(5)[0].obs.shape == (5, 3, 3)


@pytest.mark.parametrize(
    "make, frames, message",
    [
        (stacked(), None, "needs a buffer with frame_stack"),
        (stacked(), 4, "needs stacks of frame_stack=4"),
        (Walk, 3, "needs stacks of frame_stack=3"),
        (channels_last, 3, "needs stacks of frame_stack=3"),
        (stacked(padding_type="zero"), 3, "does not repeat its first frame"),
    ],
)
def test_stacks_that_the_policy_never_saw_are_refused(make, frames, message):
    buffer = presets.fifo(100, frame_stack=frames)
    with pytest.raises(ValueError, match=message):
        filled(buffer, 12, make, save_only_last_obs=True)
    assert len(buffer) == 0


def test_pickle():
    replay = filled(presets.prioritized(100, seed=0))
    twin = pickle.loads(pickle.dumps(replay))
    np.testing.assert_array_equal(replay.sample(20)[0].obs, twin.sample(20)[0].obs)
    collector_for(twin).collect(n_step=10)
    assert (len(replay), len(twin)) == (60, 10)  # Resetting a collector empties its buffer.


def test_an_algorithm_that_ignores_priorities_or_weights_is_refused():
    def weighted(batch_size, table):
        return table.random_slots(batch_size), table.random(batch_size).float()

    for buffer, message in [
        (presets.prioritized(100, seed=0), "sends no errors back"),
        (Buffer(100, sampler=weighted, seed=0), "ignores the importance weights"),
    ]:
        replay = filled(buffer)
        batch, indices = replay.sample(8)
        with pytest.raises(ValueError, match=message):
            dqn()._postprocess_batch(batch, replay, indices)


def test_a_loop_that_never_writes_priorities_is_refused():
    replay = filled(presets.prioritized(100, seed=0))
    with pytest.raises(ValueError, match="sends no errors back"):
        for _ in range(101):
            replay.sample(2)


@pytest.mark.parametrize("make", [dqn, c51])
@pytest.mark.parametrize("ours, theirs", [(1, 3), (3, 1), (2, 3)])
def test_horizons_must_agree(make, ours, theirs):
    replay = filled(presets.fifo(100, n_step=ours, gamma=0.9, seed=0))
    with pytest.raises(ValueError, match=f"horizon is {theirs}, but the buffer has n_step={ours}"):
        update(make(theirs), replay)
    with pytest.raises(ValueError, match=f"horizon is {theirs}, but the buffer has n_step={ours}"):
        ReplayBuffer(replay.buffer, algorithm=make(theirs))


def test_nan_is_reported_by_the_collector():
    def make(env):
        return gym.wrappers.TransformReward(Walk(env), lambda _: np.nan)

    replay = ReplayBuffer(presets.fifo(10), 2)
    with pytest.raises(MalformedBufferError, match="reward"):
        collector_for(replay, make=make, raise_on_nan_in_buffer=True).collect(n_step=2)


def test_what_cannot_work_is_refused():
    replay = filled(presets.prioritized(100, seed=0))
    with pytest.raises(ValueError, match="off-policy"):
        replay.sample(0)
    with pytest.raises(TypeError, match="latest sample"):
        replay[:]
    with pytest.raises(TypeError, match="no positions"):
        replay.sample_indices(4)
    _, earlier = replay.sample(4)
    replay.sample(4)
    with pytest.raises(ValueError, match="latest sample"):
        replay.update_weight(earlier, np.ones(4))
    with pytest.raises(ValueError, match="gives slices"):
        filled(presets.slices(100, 2)).sample(4)


@pytest.mark.parametrize(
    "name, buffer", [("DDPG", "fifo n=3"), ("TD3", "reservoir n=3"), ("SAC", "fifo n=3")]
)
def test_updates_from_the_first_step_on(name, buffer):
    run_tianshou.train_and_resume(name, 2, buffer)


@pytest.mark.parametrize("preset", [presets.prioritized, presets.reservoir])
@pytest.mark.parametrize("steps", [1, 3])
def test_the_first_returns_equal_those_of_tianshous_own_buffer(preset, steps):
    def value(buffer, ends):
        return torch.as_tensor(buffer[ends].obs_next).sum(1)

    found = []
    ours = ReplayBuffer(preset(40, n_step=5, gamma=0.9), 2, algorithm=dqn(5))
    for replay in ours, VectorReplayBuffer(40, 2):
        collector_for(replay).collect(n_step=2 * steps, random=True)
        batch, indices = replay.sample(300)
        returns = Algorithm.compute_nstep_return(batch, replay, indices, value, 0.9, 5).returns
        found.append(np.unique(np.c_[batch.obs, returns], axis=0))
    np.testing.assert_allclose(*found, 1e-5)


@pytest.mark.parametrize("make", [dqn, c51, sac])
def test_another_gamma_is_refused_before_an_update(make):
    replay, algorithm = filled(presets.fifo(100, n_step=2, gamma=0.5)), make(2)
    before = run_tianshou.weights_of(algorithm)
    with pytest.raises(ValueError, match="pass algorithm="):
        update(algorithm, replay)
    replay.algorithm = algorithm
    with pytest.raises(ValueError, match=r"gamma=0\.5, but \w+ has gamma=0\.9:"):
        update(algorithm, replay)
    assert torch.equal(run_tianshou.weights_of(algorithm), before)


def test_one_step_is_discounted_by_the_algorithms_gamma():
    algorithm = dqn()
    plain, other = (filled(presets.fifo(100, gamma=gamma, seed=0)) for gamma in (None, 0.5))
    for replay in plain, other:
        batch, indices = replay.sample(50)
        returns = algorithm._preprocess_batch(batch, replay, indices).returns
        truth = outcomes(batch.obs, 1, 0.9)
        best = algorithm.policy.model(truth["next_obs"])[0].detach().amax(1).numpy()
        np.testing.assert_allclose(
            returns.flatten(), truth["reward"] + truth["discount"] * best, atol=1e-5
        )


@pytest.mark.parametrize("name", ["BCQ", "BDQN", "DiscreteCRR"])
def test_an_algorithm_of_one_step_refuses_n_step_rows(name):
    replay = ReplayBuffer(presets.fifo(99, n_step=2, gamma=0.99), 2)
    algorithm = run_tianshou.make(name, 1)
    collector = Collector(algorithm, run_tianshou.walks(name, 2), replay)
    collector.collect(n_step=20, random=name != "BDQN", reset_before_collect=True)
    with pytest.raises(ValueError, match="horizon is 1, but the buffer has n_step=2"):
        update(algorithm, replay)


def test_curiosity_refuses_n_step_rows():
    algorithm = run_tianshou.make("ICMOffPolicyWrapper", 1)
    with pytest.raises(ValueError, match="curiosity model"):
        ReplayBuffer(presets.fifo(99, n_step=2, gamma=0.99), algorithm=algorithm)


def test_a_setting_that_would_do_nothing_is_refused():
    for name in ("_beta", "stack_num", "buffer_num"):
        with pytest.raises(AttributeError, match=r"\.buffer\.sampler|when you build"):
            setattr(ReplayBuffer(presets.prioritized(10)), name, 2)


def test_set_beta():
    replay = filled(presets.prioritized(100, seed=0))
    update(dqn(), replay)
    assert replay.sample(64)[0].weight.min() < 0.9
    replay.set_beta(0.0)
    assert replay.sample(64)[0].weight.min() == 1
    with pytest.raises(TypeError, match="no beta"):
        filled(presets.fifo(100)).set_beta(0.5)


def test_the_latest_sample_is_never_taken_for_the_stored_rows():
    def look(*_):
        for name in ("rew", "done", "obs", "act"):
            with pytest.raises(AttributeError, match=rf"{name} is an array by position.*contents"):
                getattr(replay, name)
        for call in (replay.next, replay.__getitem__, lambda _: replay.unfinished_index()):
            with pytest.raises(TypeError, match=r"contents\(\)"):
                call(np.arange(4))
        for read in (np.asarray, lambda flags: flags[:4]):
            with pytest.raises((AttributeError, TypeError), match=r"contents\(\)"):
                read(replay.terminated)
        looks.append(len(replay))

    replay, algorithm, looks = ReplayBuffer(presets.fifo(100, n_step=2, gamma=0.9), 2), dqn(2), []
    replay.algorithm = algorithm
    parameters = OffPolicyTrainerParams(
        training_collector=collector_for(replay, algorithm),
        training_fn=look,
        max_epochs=1,
        epoch_num_steps=8,
        collection_step_num_env_steps=4,
        show_progress=False,
        verbose=False,
    )
    algorithm.run_training(parameters)
    batch, indices = replay.sample(8)
    look()
    assert looks == [0, 4, 8]
    np.testing.assert_array_equal(replay[indices].rew, batch.rew)
    replay.sample(8)
    with pytest.raises(TypeError, match="latest sample"):
        replay[indices]


def test_tianshous_own_buffer_is_taken_over():
    theirs, ours = VectorReplayBuffer(12, 2), ReplayBuffer(presets.fifo(99, n_step=3, gamma=0.9))
    collector_for(theirs).collect(n_step=16)
    assert len(ours.update(theirs)) == len(ours) == 12
    assert_true_to_walk(ours.buffer.sample(300), 3, 0.9, cuts={(0, 1): 4, (1, 1): 3})


def test_a_step_without_a_batch_axis():
    replay = ReplayBuffer(presets.fifo(10))
    step = Batch(
        obs=np.zeros(3), act=1, rew=2.0, obs_next=np.ones(3), terminated=True, truncated=False
    )
    _, episode_return, episode_length, _ = replay.add(step)
    assert (episode_return, episode_length) == ([2], [1])
    assert replay.sample(2)[0].obs_next.tolist() == [[1, 1, 1]] * 2


def test_several_agents():
    run_tianshou.play_tic_tac_toe(2, "fifo n=3")


@pytest.mark.parametrize("name", ["tianshou.pkl", "f0eb60f/tianshou.pkl"])
def test_a_pickle_of_a_release(name):
    replay = pickle.loads((Path(__file__).parent / "released" / name).read_bytes())
    replay.algorithm = dqn(3)
    assert len(replay) == 14
    update(dqn(3), replay)
    assert_true_to_walk(replay.buffer.sample(100), 3, 0.9)
    collector_for(replay).collect(n_step=2)
    update(dqn(3), replay)
