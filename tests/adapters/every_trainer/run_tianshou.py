"""Each off-policy and offline algorithm of Tianshou, with its defaults: `make test-trainers`."""

import functools
import inspect
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from tianshou import algorithm as ts
from tianshou.algorithm import algorithm_base, imitation, modelfree
from tianshou.algorithm.optim import AdamOptimizerFactory as Adam
from tianshou.data import AsyncCollector, Batch, Collector
from tianshou.env import DummyVectorEnv, PettingZooEnv
from tianshou.trainer import OfflineTrainerParams, OffPolicyTrainerParams
from tianshou.utils.net import continuous, discrete
from tianshou.utils.net.common import MLP, BranchingNet, EnsembleLinear, Net

from rlblocks import presets
from rlblocks.adapters.tianshou import ReplayBuffer
from tests.adapters.every_trainer.truth import BUFFERS, GAMMA, assert_buffer_is_true, build
from tests.adapters.walk import Walk

TWO = {"action_space": gym.spaces.Discrete(2)}
BOX = {"action_space": gym.spaces.Box(-1, 1, (2,))}
CONTINUOUS = ["DDPG", "TD3", "SAC", "REDQ", "TD3BC", "CQL", "BCQ"]


def net(**options):
    return Net(state_shape=3, hidden_sizes=[8], **options)


def head(kind, **options):
    return kind(preprocess_net=net(), action_shape=2, **options)


def scores():
    return head(discrete.DiscreteActor, softmax_output=False)


def critic(**options):
    inputs = net(action_shape=2, concat=True, **options)
    return continuous.ContinuousCritic(preprocess_net=inputs, flatten_input=False, **options)


def q_learner(policy, **parts):
    return {"policy": policy, "optim": Adam(), **parts}


def actor_critic(policy, value=None):
    value = critic() if value is None else value
    return {"policy": policy, "policy_optim": Adam(), "critic": value, "critic_optim": Adam()}


def dqn():
    return q_learner(modelfree.dqn.DiscreteQLearningPolicy(model=net(action_shape=2), **TWO))


def c51():
    model = net(action_shape=2, softmax=True, num_atoms=51)
    return q_learner(modelfree.c51.C51Policy(model=model, **TWO))


def qrdqn():
    return q_learner(modelfree.qrdqn.QRDQNPolicy(model=net(action_shape=2, num_atoms=200), **TWO))


def ddpg():
    actor = head(continuous.ContinuousActorDeterministic)
    return actor_critic(modelfree.ddpg.ContinuousDeterministicPolicy(actor=actor, **BOX))


def gaussian():
    return head(continuous.ContinuousActorProbabilistic, unbounded=True)


def sac():
    return actor_critic(modelfree.sac.SACPolicy(actor=gaussian(), **BOX))


def redq():
    ensemble = functools.partial(EnsembleLinear, 10)
    policy = modelfree.redq.REDQPolicy(actor=gaussian(), **BOX)
    return actor_critic(policy, critic(linear_layer=ensemble))


def fqf():
    model = head(discrete.FullQuantileFunction)
    fractions = discrete.FractionProposalNetwork(32, model.input_dim)
    policy = modelfree.fqf.FQFPolicy(model=model, fraction_model=fractions, **TWO)
    return q_learner(policy, fraction_optim=Adam())


def bdqn():
    model = BranchingNet(state_shape=3, num_branches=1, common_hidden_sizes=[8])
    return q_learner(modelfree.bdqn.BDQNPolicy(model=model, **TWO))


def bcq():
    coders = {
        "encoder": MLP(input_dim=5, hidden_sizes=[8]),
        "decoder": MLP(input_dim=5, output_dim=2),
    }
    policy = imitation.bcq.BCQPolicy(
        actor_perturbation=continuous.Perturbation(
            preprocess_net=MLP(input_dim=5, output_dim=2), max_action=1
        ),
        critic=critic(),
        vae=continuous.VAE(**coders, hidden_dim=8, latent_dim=2, max_action=1),
        **BOX,
    )
    optimizers = ("actor_perturbation_optim", "critic_optim", "vae_optim")
    return {"policy": policy, **{name: Adam() for name in optimizers}}


def values():
    return discrete.DiscreteCritic(preprocess_net=net(), last_size=2)


ARGUMENTS = {
    "DQN": dqn,
    "C51": c51,
    "RainbowDQN": c51,
    "QRDQN": qrdqn,
    "IQN": lambda: q_learner(
        modelfree.iqn.IQNPolicy(model=head(discrete.ImplicitQuantileNetwork), **TWO)
    ),
    "FQF": fqf,
    "BDQN": bdqn,
    "DDPG": ddpg,
    "TD3": ddpg,
    "SAC": sac,
    "REDQ": redq,
    "DiscreteSAC": lambda: actor_critic(
        modelfree.discrete_sac.DiscreteSACPolicy(actor=scores(), **TWO), values()
    ),
    "OffPolicyImitationLearning": lambda: q_learner(
        imitation.imitation_base.ImitationPolicy(actor=scores(), **TWO)
    ),
    "ICMOffPolicyWrapper": dqn,
    "TD3BC": ddpg,
    "CQL": lambda: sac() | {"calibrated": False},  # Calibration writes into the buffer's arrays.
    "BCQ": bcq,
    "DiscreteCQL": qrdqn,
    "DiscreteBCQ": lambda: q_learner(
        imitation.discrete_bcq.DiscreteBCQPolicy(model=scores(), imitator=scores(), **TWO)
    ),
    "DiscreteCRR": lambda: q_learner(
        modelfree.reinforce.DiscreteActorPolicy(actor=scores(), **TWO), critic=values()
    ),
}


def has_horizon(name):
    takes = inspect.signature(getattr(ts, name).__init__).parameters
    return "n_step_return_horizon" in takes


def make(name, n_step):
    horizon = {"n_step_return_horizon": n_step} if has_horizon(name) else {}
    if name != "ICMOffPolicyWrapper":
        return getattr(ts, name)(**ARGUMENTS[name](), **horizon)
    features = MLP(input_dim=3, output_dim=4)
    return ts.ICMOffPolicyWrapper(
        wrapped_algorithm=make("DQN", n_step),
        model=discrete.IntrinsicCuriosityModule(feature_net=features, feature_dim=4, action_dim=2),
        optim=Adam(),
        lr_scale=1.0,
        reward_scale=0.01,
        forward_loss_weight=0.2,
    )


def weights_of(algorithm):
    return torch.nn.utils.parameters_to_vector(algorithm.parameters()).detach()


def train(algorithm, replay, envs, collector_class=Collector, steps=6):
    """It updates after every step of the environments, from the first on."""
    before, count, replay.algorithm = weights_of(algorithm), len(envs), algorithm
    collector = collector_class(algorithm, envs, replay)
    quiet = {"max_epochs": 1, "show_progress": False, "verbose": False}
    if isinstance(algorithm, algorithm_base.OfflineAlgorithm):
        collector.reset(reset_buffer=False)
        collector.collect(n_step=steps * count, random=True)
        parameters = OfflineTrainerParams(buffer=replay, epoch_num_steps=3, **quiet)
    else:
        parameters = OffPolicyTrainerParams(
            training_collector=collector,
            epoch_num_steps=steps * count,
            collection_step_num_env_steps=count,
            update_step_num_gradient_steps_per_sample=1 / count,
            **quiet,
        )
    algorithm.run_training(parameters)
    assert weights_of(algorithm).isfinite().all()
    assert not torch.equal(weights_of(algorithm), before)


def walks(name, count):
    return DummyVectorEnv(
        [functools.partial(Walk, env, "box", name in CONTINUOUS) for env in range(count)]
    )


def train_and_resume(name, env_count, buffer, collector_class=Collector):
    torch.manual_seed(0)
    np.random.seed(0)
    _, n_step = BUFFERS[buffer]
    algorithm, replay = make(name, n_step), ReplayBuffer(build(buffer), env_count)
    train(algorithm, replay, walks(name, env_count), collector_class)
    assert_buffer_is_true(replay.buffer, n_step)

    resumed, twin = make(name, n_step), pickle.loads(pickle.dumps(replay))
    if name != "ICMOffPolicyWrapper":  # Tianshou cannot load a wrapper's own state.
        resumed.load_state_dict(algorithm.state_dict())
    train(resumed, twin, walks(name, env_count), collector_class)
    assert len(twin) > len(replay)
    assert_buffer_is_true(twin.buffer, n_step, whole=False)


def play_tic_tac_toe(env_count, buffer):
    from pettingzoo.classic import tictactoe_v3

    def game():
        return PettingZooEnv(tictactoe_v3.env())

    actions, n_step = gym.spaces.Discrete(9), BUFFERS[buffer][1]
    model = Net(state_shape=(3, 3, 2), action_shape=9)
    policy = modelfree.dqn.DiscreteQLearningPolicy(model=model, action_space=actions)
    players = [
        ts.MARLRandomDiscreteMaskedOffPolicyAlgorithm(action_space=actions),
        ts.DQN(**q_learner(policy), n_step_return_horizon=n_step),
    ]
    algorithm = ts.MultiAgentOffPolicyAlgorithm(algorithms=players, env=game())
    options = {"n_step": n_step, "gamma": GAMMA} if n_step > 1 else {}
    text = {name: {"agent_id": object} for name in ("obs", "next_obs")}
    replay = ReplayBuffer(BUFFERS[buffer][0](1000, fields=text, **options), env_count)
    train(algorithm, replay, DummyVectorEnv([game] * env_count))
    twin = pickle.loads(pickle.dumps(replay))
    train(algorithm, twin, DummyVectorEnv([game] * env_count), steps=20)
    rewards = twin.buffer.sample(200)["reward"]
    assert rewards.shape == (200, 2) and rewards.any() and not rewards.sum(1).any()  # Zero-sum.


def test_no_algorithm_is_left_out():
    kinds = algorithm_base.OffPolicyAlgorithm, algorithm_base.OfflineAlgorithm
    shipped = {k for k, v in vars(ts).items() if isinstance(v, type) and issubclass(v, kinds)}
    in_a_game = {"MultiAgentOffPolicyAlgorithm", "MARLRandomDiscreteMaskedOffPolicyAlgorithm"}
    assert shipped == ARGUMENTS.keys() | in_a_game


@pytest.mark.parametrize("env_count", [1, 8])
@pytest.mark.parametrize(
    "name, buffer", [(n, b) for n in ARGUMENTS for b in BUFFERS if b == "plain" or has_horizon(n)]
)
def test_trains_and_resumes(name, env_count, buffer):
    train_and_resume(name, env_count, buffer)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_priorities_are_written_or_refused(name):
    replay = ReplayBuffer(presets.prioritized(100, seed=0), 2)
    if name in ("OffPolicyImitationLearning", "CQL", "BCQ", "DiscreteBCQ", "DiscreteCRR"):
        with pytest.raises(ValueError, match="sends no errors back"):
            train(make(name, 1), replay, walks(name, 2))
    else:
        train(make(name, 1), replay, walks(name, 2))
        assert len(replay.buffer.contents()["surprise"].unique()) > 2


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if not has_horizon(name)])
def test_an_algorithm_of_one_step_refuses_n_step_rows(name):
    with pytest.raises(ValueError, match="buffer has n_step=3"):
        train(make(name, 1), ReplayBuffer(build("fifo n=3"), 2), walks(name, 2))


@pytest.mark.parametrize("name", filter(has_horizon, ARGUMENTS))
def test_each_algorithm_refuses_another_gamma(name):
    with pytest.raises(ValueError, match=r"gamma=0\.5, but \w+ has gamma=0\.99"):
        ReplayBuffer(presets.fifo(100, n_step=3, gamma=0.5), algorithm=make(name, 3))


@pytest.mark.parametrize("buffer", BUFFERS)
def test_the_asynchronous_collector(buffer, monkeypatch):
    class Policy(modelfree.dqn.DiscreteQLearningPolicy):
        """With any buffer, this collector needs a policy that returns `policy` and `state`."""

        def forward(self, batch, *args, **kwargs):
            result = super().forward(batch, *args, **kwargs)
            result.policy, result.state = Batch(act=result.act), result.act
            return result

    monkeypatch.setattr(modelfree.dqn, "DiscreteQLearningPolicy", Policy)
    train_and_resume("DQN", 4, buffer, AsyncCollector)


@pytest.mark.parametrize("buffer", BUFFERS)
@pytest.mark.parametrize("env_count", [1, 8])
def test_several_agents(env_count, buffer):
    play_tic_tac_toe(env_count, buffer)
