"""Each off-policy trainer, loss and one-machine collector of TorchRL: `make test-trainers`."""

import functools

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch.optim import Adam
from torchrl import collectors, modules, objectives
from torchrl.checkpoint import Checkpoint
from torchrl.envs import GymWrapper, InitTracker, RewardSum, SerialEnv, TransformedEnv
from torchrl.modules.models.tdmpc2 import TdMpc2QEnsemble, _TdMpc2PolicyPrior
from torchrl.trainers import algorithms

from rlblocks import presets
from rlblocks.adapters.torchrl import ReplayBuffer
from tests.adapters.every_trainer.truth import BUFFERS, GAMMA, assert_buffer_is_true, build
from tests.adapters.walk import Walk

OBS, OBS_AND_ACTION = ["observation"], ["observation", "action"]
STEPS = ("next", "steps_to_next_obs")


def walk(env=0, continuous=False):
    return GymWrapper(Walk(env, "box", continuous), categorical_action_encoding=True)


def walks(count, continuous=False, first=0):
    makers = [functools.partial(walk, first + env, continuous) for env in range(count)]
    env = makers[0]() if count == 1 else SerialEnv(count, makers)
    return TransformedEnv(env, RewardSum(["reward"], ["reward_sum"]))  # The trainers log this.


def mlp(inputs, outputs):
    return modules.MLP(inputs, outputs, num_cells=[8])


def box():
    return walk(continuous=True).action_spec


def q_actor():
    return modules.QValueActor(mlp(3, 2), spec=walk().action_spec)


def deterministic():
    return modules.Actor(torch.nn.Sequential(mlp(3, 2), torch.nn.Tanh()), spec=box())


def gaussian():
    network = torch.nn.Sequential(mlp(3, 4), NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(network, OBS, ["loc", "scale"]),
        ["loc", "scale"],
        spec=box(),
        distribution_class=modules.TanhNormal,
    )


def categorical():
    return modules.ProbabilisticActor(
        TensorDictModule(mlp(3, 2), OBS, ["logits"]),
        ["logits"],
        spec=walk().action_spec,
        distribution_class=torch.distributions.Categorical,
    )


def critic(outputs=1):
    return modules.ValueOperator(mlp(5, outputs), OBS_AND_ACTION)


def value():
    return modules.ValueOperator(mlp(3, 1), OBS)


def distributional():
    network = modules.MLP(3, (11, 2), num_cells=[8])
    support = torch.linspace(0, 20, 11)
    return modules.DistributionalQValueActor(network, support, spec=walk().action_spec)


def flow():
    return modules.FlowMatchingPolicy(mlp(6, 2), 2)


CATEGORICAL = {"action_space": "categorical"}
# Each loss's actor, and the loss around it.
LOSSES = {
    "DQN": (q_actor, lambda actor: objectives.DQNLoss(actor, **CATEGORICAL)),
    "DistributionalDQN": (
        distributional,
        lambda a: objectives.DistributionalDQNLoss(a, gamma=GAMMA),
    ),
    "DiscreteCQL": (q_actor, lambda actor: objectives.DiscreteCQLLoss(actor, **CATEGORICAL)),
    "DiscreteSAC": (
        categorical,
        lambda actor: objectives.DiscreteSACLoss(
            actor, TensorDictModule(mlp(3, 2), OBS, ["action_value"]), num_actions=2, **CATEGORICAL
        ),
    ),
    "DiscreteIQL": (
        categorical,
        lambda actor: objectives.DiscreteIQLLoss(
            actor, TensorDictModule(mlp(3, 2), OBS, ["state_action_value"]), value(), **CATEGORICAL
        ),
    ),
    "DDPG": (deterministic, lambda actor: objectives.DDPGLoss(actor, critic())),
    "TD3": (deterministic, lambda actor: objectives.TD3Loss(actor, critic(), action_spec=box())),
    "TD3BC": (deterministic, lambda a: objectives.TD3BCLoss(a, critic(), action_spec=box())),
    "SAC": (gaussian, lambda actor: objectives.SACLoss(actor, critic())),
    "REDQ": (gaussian, lambda actor: objectives.REDQLoss(actor, critic())),
    "CrossQ": (gaussian, lambda actor: objectives.CrossQLoss(actor, critic())),
    "TQC": (gaussian, lambda actor: objectives.TQCLoss(actor, critic(8))),
    "CQL": (gaussian, lambda actor: objectives.CQLLoss(actor, critic())),
    "IQL": (gaussian, lambda actor: objectives.IQLLoss(actor, critic(), value())),
    "FQL": (
        lambda: modules.OneStepPolicy(mlp(5, 2), 2),
        lambda actor: objectives.FQLLoss(flow(), actor, critic()),
    ),
}
# Each trainer's loss.
TRAINERS = {name: name for name in ("DQN", "DDPG", "TD3", "SAC", "CQL", "IQL", "FQL")}
TRAINERS["OfflineToOnline"] = "SAC"


def is_continuous(loss):
    return "DQN" not in loss and "Discrete" not in loss


def learner(name):
    make_actor, make_loss = LOSSES[name]
    loss = make_loss(actor := make_actor())
    if name in ("IQL", "DiscreteIQL", "REDQ"):  # As the manual and the adapter's error say.
        loss.value_estimator.set_keys(steps_to_next_obs=STEPS)
    return actor, loss, None if name == "CrossQ" else objectives.SoftUpdate(loss, tau=0.005)


def weights_of(loss):
    return torch.nn.utils.parameters_to_vector(loss.parameters()).detach()


def trainer_for(name, env_count, replay, steps, loss_name=None, **options):
    """It updates after every step of the environments, from the first on."""
    loss_name = loss_name or TRAINERS[name]
    actor, loss, updater = learner(loss_name)
    collector = collectors.Collector(
        walks(env_count, is_continuous(loss_name)),
        actor,
        frames_per_batch=env_count,
        total_frames=steps * env_count,
        replay_buffer=replay if options.get("async_collection") else None,
    )
    if name == "FQL":
        options["offline_steps"] = 0
    else:
        options |= {"frame_skip": 1, "optim_steps_per_batch": 1}
    if name == "TD3":
        parts = loss.actor_network_params, loss.qvalue_network_params
        optimizers = [Adam(list(part.values(True, True))) for part in parts]
        options["optimization_stepper"] = algorithms.td3.TD3OptimizationStepper(*optimizers)
    else:
        options["optimizer"] = Adam(loss.parameters())
    return getattr(algorithms, f"{name}Trainer")(
        collector=collector,
        total_frames=steps * env_count,
        loss_module=loss,
        replay_buffer=replay,
        target_net_updater=updater,
        progress_bar=False,
        **options,
    )


def train(trainer):
    before = weights_of(trainer.loss_module)
    trainer.train()
    after = weights_of(trainer.loss_module)
    assert after.isfinite().all() and not torch.equal(before, after)


def train_and_resume(name, env_count, buffer, directory, loss_name=None):
    torch.manual_seed(0)
    _, n_step = BUFFERS[buffer]
    replay, twin = (ReplayBuffer(build(buffer), batch_size=16) for _ in range(2))
    saving = {"checkpoint": Checkpoint(), "save_trainer_file": directory / "run"}
    train(trainer_for(name, env_count, replay, 7, loss_name, **saving))
    # The offline-to-online trainers flatten a batch and drop its trajectory ids.
    whole = env_count == 1 or name not in ("FQL", "OfflineToOnline")
    assert_buffer_is_true(replay.buffer, n_step, whole)

    resumed = trainer_for(name, env_count, twin, 12, loss_name, checkpoint=Checkpoint())
    resumed.load_from_file(directory / "run")
    assert (len(twin), twin.write_count) == (len(replay), 7 * env_count)
    train(resumed)
    assert twin.write_count == 12 * env_count
    assert_buffer_is_true(twin.buffer, n_step, whole=False)


def test_no_trainer_or_collector_is_left_out():
    on_policy = {"A2C", "GRPO", "OnPolicy", "PPO", "Reinforce"}
    shipped = {n.removesuffix("Trainer") for n in algorithms.__all__ if n.endswith("Trainer")}
    assert shipped - on_policy == {*TRAINERS, "TdMpc2"}
    shipped = {name for name in collectors.__all__ if name.endswith("Collector")}
    assert shipped - {"BaseCollector"} == {name.split()[0] for name in COLLECTORS}


@pytest.mark.parametrize("buffer", BUFFERS)
@pytest.mark.parametrize("env_count", [1, 4])
@pytest.mark.parametrize("name", TRAINERS)
def test_trains_and_resumes(name, env_count, buffer, tmp_path):
    train_and_resume(name, env_count, buffer, tmp_path)


@pytest.mark.parametrize("buffer", BUFFERS)
@pytest.mark.parametrize("name", ["FQL", "OfflineToOnline"])
def test_offline_then_online(name, buffer):
    """With trajectory ids in the offline data, these trainers keep the online steps' too."""
    replay = ReplayBuffer(build(buffer), batch_size=16)
    (steps,) = collectors.Collector(walks(1, True, first=9), frames_per_batch=11, total_frames=11)
    replay.extend(steps)
    train(trainer_for(name, 4, replay, 7))
    assert replay.write_count == 11 + 4 * 7
    assert_buffer_is_true(replay.buffer, BUFFERS[buffer][1])


@pytest.mark.parametrize("name", TRAINERS)
def test_each_trainer_refuses_another_gamma(name):
    replay = ReplayBuffer(presets.fifo(100, n_step=2, gamma=0.5), batch_size=8)
    with pytest.raises(ValueError, match=r"gamma=0\.5, but the loss has gamma=0\.99"):
        trainer_for(name, 1, replay, 2).train()


@pytest.mark.parametrize("name", TRAINERS)
def test_each_trainers_errors_become_priorities(name):
    replay = ReplayBuffer(presets.prioritized(100, seed=0), batch_size=8)
    train(trainer_for(name, 1, replay, 6))
    assert len(replay.buffer.contents()["surprise"].unique()) > 2


@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_trainer_that_collects_in_a_thread(buffer):
    replay = ReplayBuffer(build(buffer), batch_size=16)
    train(trainer_for("DQN", 2, replay, 300, async_collection=True, enable_logging=False))
    assert_buffer_is_true(replay.buffer, BUFFERS[buffer][1])


@pytest.mark.parametrize("env_count", [1, 4])
def test_td_mpc2(env_count, tmp_path):
    def trainer(replay, steps, **options):
        latent = ["latent", "action"]
        parts = (
            modules.WorldModel(
                TensorDictModule(mlp(3, 4), OBS, ["latent"]),
                TensorDictModule(mlp(6, 4), latent, [("next", "latent")]),
                TensorDictModule(mlp(6, 11), latent, [("next", "reward_logits")]),
            ),
            TensorDictModule(
                _TdMpc2PolicyPrior(mlp(4, 4), -10.0, 2.0),
                ["latent"],
                ["action", "mean", "log_std", "entropy", "scaled_entropy"],
            ),
            TdMpc2QEnsemble([mlp(6, 11), mlp(6, 11)], num_bins=11, vmin=-10.0, vmax=10.0),
        )
        loss = objectives.TdMpc2Loss(*parts)
        small = {"num_samples": 8, "num_elites": 2, "num_pi_trajs": 2, "iterations": 1}
        planner = modules.TdMpc2Planner(*parts, action_dim=2, **small)
        env = walks(env_count, True).append_transform(InitTracker())
        made = algorithms.TdMpc2Trainer(
            collector=collectors.Collector(
                env, planner, frames_per_batch=4 * env_count, total_frames=steps * env_count
            ),
            total_frames=steps * env_count,
            loss_module=loss,
            planner=planner,
            optimizer_model=Adam([*parts[0].parameters(), *parts[2].parameters()]),
            optimizer_actor=Adam(parts[1].parameters()),
            replay_buffer=replay,
            batch_size=5,
            progress_bar=False,
            checkpoint=Checkpoint(),
            **options,
        )
        made.register_op("process_optim_batch", lambda sample: seen.append(sample) or sample)
        return made

    seen = []
    replay, twin = (
        ReplayBuffer(presets.slices(1000, 3, ends="avoid", seed=0), count_steps=True)
        for _ in range(2)
    )
    train(trainer(replay, 8, save_trainer_file=tmp_path / "run"))
    train(trainer(twin, 16).load_from_file(tmp_path / "run"))
    assert len(seen) == 4 and len(twin) == 16 * env_count
    for sample in seen:
        assert sample.shape == (5, 3)
        assert sample["observation"].diff(dim=1).flatten(0, 1).unique(dim=0).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_discounts_by_the_steps_covered_and_sends_errors_back(name):
    torch.manual_seed(0)
    replay = ReplayBuffer(presets.prioritized(100, n_step=3, gamma=GAMMA, seed=0), batch_size=32)
    actor, loss, _ = learner(name)
    for steps in collectors.Collector(
        walks(2, is_continuous(name)), actor, frames_per_batch=2, total_frames=20
    ):
        replay.extend(steps)
        sample = replay.sample()

    def total(sample):
        torch.manual_seed(0)
        return sum(value.sum() for key, value in loss(sample).items() if key.startswith("loss"))

    with pytest.raises(ValueError, match="as if it covered one step"):
        total(sample.exclude(STEPS, STEPS[1]).clone())
    of_one_step = total(sample.clone().fill_(STEPS, 1).fill_(STEPS[1], 1))
    assert total(sample) != of_one_step
    replay.update_tensordict_priority(sample)
    assert len(replay.buffer.contents()["surprise"].unique()) > 2


def makers(workers, env_count):
    return [functools.partial(walks, env_count, False, k * env_count) for k in range(workers)]


def one(kind, env_count, **options):
    return lambda **more: kind(makers(1, env_count)[0], q_actor(), **options, **more)


def several(kind, env_count, **options):
    return lambda **more: kind(makers(2, env_count), policy=q_actor(), **options, **more)


COLLECTORS = {
    "Collector": one(collectors.Collector, 1),
    "Collector of 2": one(collectors.Collector, 2),
    "Collector padded": one(collectors.Collector, 2, split_trajs=True),
    "Collector of whole episodes": one(collectors.Collector, 2, trajs_per_batch=2),
    "AsyncCollector": one(collectors.AsyncCollector, 2),
    "MultiCollector": several(collectors.MultiCollector, 1, sync=True),
    "MultiSyncCollector": several(collectors.MultiSyncCollector, 2),
    "MultiSyncCollector concatenated": several(collectors.MultiSyncCollector, 1, cat_results=-1),
    "MultiAsyncCollector": several(collectors.MultiAsyncCollector, 1),
    "MultiAsyncCollector of 2": several(collectors.MultiAsyncCollector, 2),
    "AsyncBatchedCollector": several(collectors.AsyncBatchedCollector, 1),
    "AsyncBatchedCollector of whole episodes": several(
        collectors.AsyncBatchedCollector, 1, yield_completed_trajectories=True
    ),
}


def collect(name):
    """Gives every batch, as it is and flattened, to each kind of buffer."""
    replays = {(b, flat): ReplayBuffer(build(b)) for b in BUFFERS for flat in (False, True)}
    collector = COLLECTORS[name](frames_per_batch=4, total_frames=80)
    try:
        for steps in collector:
            for (_, flat), replay in replays.items():
                replay.extend(steps.reshape(-1) if flat else steps)
                assert replay.sample(8).shape == (8,)
    finally:
        collector.shutdown()
    for (buffer, _), replay in replays.items():
        assert replay.write_count >= 50
        assert len(replay) >= replay.write_count - 4 * 2  # Two steps of an environment may wait.
        assert_buffer_is_true(replay.buffer, BUFFERS[buffer][1])


@pytest.mark.filterwarnings("error:some steps do not start")
@pytest.mark.parametrize("name", COLLECTORS)
def test_each_collectors_batches(name):
    collect(name)


@pytest.mark.parametrize("name", [name for name in COLLECTORS if "padded" not in name])
def test_each_collector_writes_by_itself_or_is_told_how(name):
    replay = ReplayBuffer(build("reservoir n=3"))
    options = {"frames_per_batch": 4, "total_frames": 80, "replay_buffer": replay}
    if name.startswith(("Multi", "AsyncCollector")):
        with pytest.raises(TypeError, match="pass the batches that it yields to extend"):
            COLLECTORS[name](**options)
        return
    collector = COLLECTORS[name](**options)
    try:
        list(collector)
    finally:
        collector.shutdown()
    assert replay.write_count >= 50
    assert_buffer_is_true(replay.buffer, 3)
