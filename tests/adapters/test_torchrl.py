import copy
import functools
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data.postprocs import MultiStep
from torchrl.envs import CatFrames, GymWrapper, SerialEnv, StepCounter
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.trainers import ReplayBufferTrainer, Trainer

from rlblocks import Buffer, SamplerWithoutReplacement, TimeFields, presets
from rlblocks.adapters import trajectories
from rlblocks.adapters.torchrl import ReplayBuffer, to_tensordict
from tests.adapters.every_trainer import run_torchrl
from tests.adapters.walk import Walk, length, outcomes, places


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def walk(env=0, kind="box"):
    return GymWrapper(Walk(env, kind), categorical_action_encoding=True)


def walks(kind="box"):
    return SerialEnv(2, [functools.partial(walk, env, kind) for env in range(2)])


def collector_for(env, policy=None, **options):
    options = {"frames_per_batch": 20, "total_frames": 60} | options
    return Collector(env, policy, auto_register_policy_transforms=False, **options)


@functools.cache
def _collected(split_trajs):
    return [steps.clone() for steps in collector_for(walks(), split_trajs=split_trajs)]


def collected(split_trajs=False):
    return [steps.clone() for steps in _collected(split_trajs)]


def filled(buffer, batches=None):
    replay = ReplayBuffer(buffer)
    for steps in collected() if batches is None else batches:
        replay.extend(steps)
    return replay


def learner():
    actor = QValueActor(torch.nn.Linear(3, 2), spec=walk().action_spec)
    loss = DQNLoss(actor, action_space="categorical", loss_function="l2")
    loss.make_value_estimator(gamma=0.9)
    return actor, loss, SoftUpdate(loss, tau=0.5)


def assert_steps_are_true(sample, n_step=1, gamma=1.0, cuts=None, key="observation"):
    sample = sample.reshape(-1)
    truth, after = outcomes(sample[key], n_step, gamma, cuts), sample["next"]
    np.testing.assert_array_equal(places(after[key]), truth["next_obs"])
    np.testing.assert_allclose(after["reward"], truth["reward"][:, None], 1e-5)
    for flag in ("terminated", "truncated"):
        np.testing.assert_array_equal(after[flag], truth[flag][:, None])
    assert torch.equal(after["done"], after["terminated"] | after["truncated"])


def test_any_tensordict_goes_in_and_comes_out():
    rows = TensorDict(x=torch.arange(6), nested={"y": torch.arange(6.0)[:, None]}, batch_size=[6])
    buffer = presets.prioritized(10, seed=0)
    ids = buffer.extend(rows[:5])
    buffer.add(rows[5])
    buffer.update_items(ids, {"surprise": torch.arange(5.0) + 1})
    batch = buffer.sample(50)
    sample = to_tensordict(batch)
    assert sample.batch_size == (50,)
    assert (sample.select("x", "nested") == rows[batch["x"]]).all()
    assert torch.equal(sample["index"], batch.ids)
    assert torch.equal(sample["priority_weight"], batch.weights)


@pytest.mark.parametrize("kind, key", [("box", "observation"), ("dict", "place")])
def test_steps_come_back_as_they_were_collected(kind, key):
    env = walks(kind) if kind == "box" else walks(kind).append_transform(StepCounter())
    (steps,) = collector_for(env, total_frames=20)
    replay = ReplayBuffer(presets.fifo(100, seed=0), batch_size=200)
    ids = replay.extend(steps)
    assert ids.shape == steps.shape
    sample = replay.sample()
    source = steps.reshape(-1)[(sample["index"][:, None] == ids.reshape(-1)).int().argmax(1)]
    assert set(sample.keys(True, True)) == {*steps.keys(True, True), "index", "priority_weight"}
    for name, value in source.items(True, True):
        torch.testing.assert_close(sample[name], value, rtol=0, atol=0)
    assert_steps_are_true(sample, key=key)


@pytest.mark.parametrize("n_step", [1, 3])
def test_dqn_loss_applies_weights_and_discounts_and_writes_errors_back(n_step):
    replay = filled(presets.prioritized(100, n_step=n_step, gamma=0.9, seed=0))
    ids = replay.buffer.contents().ids
    replay.update_priority(ids, torch.rand(len(ids)))
    actor, loss, _ = learner()
    sample = replay.sample(64)
    weights = sample["priority_weight"]
    assert weights.min() < 0.9

    network, obs = actor[0].module, sample["observation"]
    truth = {name: torch.tensor(v).float() for name, v in outcomes(obs, n_step, 0.9).items()}
    target = truth["reward"] + truth["discount"] * network(truth["next_obs"]).amax(1)
    squared = (target - network(obs)[range(64), sample["action"]]).detach() ** 2
    torch.testing.assert_close(loss(sample)["loss"], (weights * squared).sum() / weights.sum())

    replay.update_tensordict_priority(sample)
    rows = replay.buffer.contents()
    surprise = dict(zip(rows.ids.tolist(), rows["surprise"].tolist(), strict=True))
    np.testing.assert_allclose([surprise[i] for i in sample["index"].tolist()], squared, atol=1e-4)


def test_torchrls_trainer_learns_through_the_buffer():
    actor, loss, _ = learner()  # The target network stays fixed, so the loss must fall.
    replay = ReplayBuffer(presets.prioritized(100, seed=0), batch_size=32)
    probe = filled(presets.fifo(100, seed=0)).sample(200)
    before = loss(probe.clone())["loss"].item()
    trainer = Trainer(
        collector=collector_for(walks(), actor),
        total_frames=60,
        frame_skip=1,
        optim_steps_per_batch=15,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=0.05),
        progress_bar=False,
    )
    ReplayBufferTrainer(replay).register(trainer)
    trainer.train()
    assert loss(probe)["loss"] < before / 2
    assert len(replay.buffer.contents()["surprise"].unique()) > 30


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
@pytest.mark.parametrize("extend_buffer", [True, False])
def test_a_collector_writes_by_itself(preset, extend_buffer):
    replay = ReplayBuffer(preset(30, n_step=3, gamma=0.9, seed=0))
    for _ in collector_for(walks(), replay_buffer=replay, extend_buffer=extend_buffer):
        pass
    assert (replay.write_count, len(replay)) == (60, 30)
    assert_steps_are_true(replay.sample(300), 3, 0.9)


@pytest.mark.filterwarnings("ignore:some steps do not start")
@pytest.mark.parametrize("layout", ["flat", "flat without ids", "padded"])
def test_other_layouts_never_join_environments(layout):
    batches = collected(split_trajs=layout == "padded")
    if layout != "padded":
        batches = [steps.reshape(-1) for steps in batches]
    if layout == "flat without ids":
        batches = [steps.exclude("collector") for steps in batches]
    replay = filled(presets.slices(100, 2, seed=0), batches)
    obs = replay.sample(1000)["observation"]
    assert len(replay) == 60
    assert (obs[:, 1] - obs[:, 0]).unique(dim=0).tolist() == [[0, 0, 1]]


def test_separate_rollouts_are_not_joined():
    env = walk()
    replay = filled(presets.fifo(100, n_step=3, gamma=0.9, seed=0), [env.rollout(2) for _ in "ab"])
    sample = replay.sample(100)
    (episode,) = set(places(sample["observation"])[:, 1])
    assert_steps_are_true(sample, 3, 0.9, cuts={(0, episode): 2})


def test_a_refused_batch_leaves_a_cut():
    first, second, third = collected()
    replay = filled(presets.slices(100, 2, seed=0), [first])
    with pytest.raises(ValueError, match="stray"):
        replay.extend(second.set("stray", torch.zeros(second.shape)))
    replay.extend(third)
    obs = replay.sample(1000)["observation"]
    assert (obs[:, 1] - obs[:, 0]).unique(dim=0).tolist() == [[0, 0, 1]]


def test_padded_slices_are_left_out_of_the_loss():
    replay = filled(presets.slices(100, 6, ends="pad_short", seed=0))
    sample = replay.sample(40)
    mask = sample["collector", "mask"]
    assert sample.batch_size == mask.shape == (40, 6)
    assert not mask.all()
    assert_steps_are_true(sample[mask])
    _, loss, _ = learner()
    torch.testing.assert_close(loss(sample.clone())["loss"], loss(sample[mask])["loss"])


def test_burn_in_is_left_out_of_the_loss():
    sample = filled(presets.slices(100, 2, burn_in=1, seed=0)).sample(40)
    assert sample["collector", "mask"].unique(dim=0).tolist() == [[False, True, True]]


def test_prioritized_slices_take_errors_back():
    replay = filled(presets.prioritized_slices(100, 3, seed=0))
    sample = replay.sample(8)
    _, loss, _ = learner()
    loss(sample)
    replay.update_tensordict_priority(sample)
    assert len(replay.buffer.contents()["surprise"].unique()) > 8


def test_state_dict_resumes_in_mid_episode():
    first, *rest = collected()
    last = places(first["next", "observation"][:, -1]).tolist()
    assert any(step < length(env, episode) for env, episode, step in last)
    replay = filled(presets.prioritized(100, n_step=3, gamma=0.9, seed=0), [first])
    twin = ReplayBuffer(presets.prioritized(100, n_step=3, gamma=0.9, seed=1))
    twin.load_state_dict(copy.deepcopy(replay.state_dict()))
    for steps in rest:
        replay.extend(steps)
        twin.extend(steps)
    assert twin.write_count == 60
    assert (twin.sample(200) == replay.sample(200)).all()
    twin.empty()
    assert len(twin) == 0


def test_what_cannot_work_is_refused():
    replay, steps = filled(presets.prioritized(100, seed=0)), collected()[0]
    with pytest.raises(ValueError, match="time axis"):
        replay.extend(steps[0, 0])
    with pytest.raises(ValueError, match=r"lack .*'reward'"):
        replay.extend(steps.exclude(("next", "reward")))
    with pytest.raises(ValueError, match="pass a batch_size"):
        replay.sample()
    with pytest.raises(ValueError, match="run the loss"):
        replay.update_tensordict_priority(replay.sample(4))
    with pytest.raises(TypeError, match="other processes cannot write"):
        MultiSyncCollector([walk], None, frames_per_batch=4, replay_buffer=replay)
    with pytest.raises(ValueError, match="went through MultiStep"):
        filled(presets.fifo(100, gamma=0.9), [MultiStep(0.9, 3)(steps.clone())]).sample(4)
    assert replay.extend(steps[:, :0]).shape == (2, 0)
    assert len(replay) == 60


def test_a_loop_that_sends_no_errors_back_is_refused():
    silent, answered, direct, uniform = (
        filled(make(100)) for make in [presets.prioritized] * 3 + [presets.fifo]
    )
    for step in range(101):
        answered.update_priority(answered.sample(2)["index"], torch.ones(2))
        direct.buffer.update_items(direct.sample(2)["index"], {"surprise": [step + 2] * 2})
        uniform.sample(2)
    with pytest.raises(ValueError, match="sends no errors back"):
        for _ in range(101):
            silent.sample(2)


def test_errors_that_nobody_passes_on_are_written_but_never_over_the_users():
    replay, (_, loss, _) = filled(presets.prioritized(100, seed=0)), learner()

    def priorities_after_another_sample(sample):
        replay.sample(1)
        table = replay.buffer.table
        return table["surprise"][table.locate(sample["index"])].float()

    loss(sample := replay.sample(8))
    torch.testing.assert_close(priorities_after_another_sample(sample), sample["td_error"][:, 0])
    loss(sample := replay.sample(8))
    replay.buffer.update_items(sample["index"], {"surprise": [77] * 8})
    assert priorities_after_another_sample(sample).tolist() == [77] * 8


def test_a_trainer_that_passes_no_errors_on_gets_prioritized_replay():
    run_torchrl.test_each_trainers_errors_become_priorities("OfflineToOnline")


def all_steps():
    """Batch size `[2, 30]`."""
    return torch.cat(collected(), dim=1)


def interleaved(seed):
    """Flat batches of any size, in which the environments come in any order."""
    random, steps = np.random.default_rng(seed), all_steps()
    envs = random.permutation([0, 1] * 30)
    times = np.where(envs, envs.cumsum(), (1 - envs).cumsum()) - 1
    stops = sorted(random.choice(np.arange(1, 60), 15, replace=False))
    return [steps[envs[part], times[part]] for part in np.split(np.arange(60), stops)]


def by_environment(steps):
    return steps.exclude("collector").set("env_index", steps["observation"][..., 0].long())


def numbered_alike(steps):
    return steps.set(("collector", "traj_ids"), steps["observation"][..., 1].long())


LAYOUTS = {
    "one step each, flat": lambda: all_steps().unbind(1),
    "flat": lambda: [steps.reshape(-1) for steps in collected()],
    "time first": lambda: [steps.transpose(0, 1).reshape(-1) for steps in collected()],
    "padded": lambda: collected(split_trajs=True),
    "one worker at a time": lambda: [row[None] for steps in collected() for row in steps],
    "interleaved": lambda: interleaved(0),
    "by environment": lambda: map(by_environment, interleaved(1)),
    "ids that repeat": lambda: map(numbered_alike, collected()),
    "flat, no ids": lambda: [steps.exclude("collector").reshape(-1) for steps in collected()],
    "one step each, no ids": lambda: all_steps().exclude("collector").unbind(1),
    "time first, no ids": lambda: [
        steps.exclude("collector").transpose(0, 1).reshape(-1) for steps in collected()
    ],
    "no ids": lambda: [steps.exclude("collector") for steps in collected()],
}


@pytest.mark.filterwarnings("error:some steps")
@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_whole_n_step_rows(preset, layout):
    replay = filled(preset(100, n_step=3, gamma=0.9, seed=0, max_streams=4), LAYOUTS[layout]())
    sample = replay.sample(2000)
    assert_steps_are_true(sample, 3, 0.9)
    assert len(sample["observation"].unique(dim=0)) >= 60 - 2 * 2  # Two of each may wait.


def alike_to_the_eye():
    """Flat batches of two environments that see the same, of which the second pays nothing."""
    steps = all_steps().exclude("collector")[[0, 0]]
    steps["next", "reward"][1] = 0
    return [part.reshape(-1) for part in steps.split(2, dim=1)]


def test_environments_that_cannot_be_told_apart_are_cut_with_a_warning():
    with pytest.warns(UserWarning, match="keep its axis of environments") as caught:
        sample = filled(presets.fifo(100, n_step=3, gamma=0.9), alike_to_the_eye()).sample(500)
    assert len(caught) == 1
    sample = sample[((sample["next", "reward"] != 0) & ~sample["next", "terminated"])[:, 0]]
    truth = [outcomes(sample["observation"], n, 0.9)["reward"] for n in (1, 2, 3)]
    paid = np.choose(sample["steps_to_next_obs"][:, 0].numpy() - 1, truth)
    np.testing.assert_allclose(sample["next", "reward"][:, 0], paid, 1e-5)


def test_observations_that_differ_on_purpose_are_joined():
    steps = all_steps()
    steps["noise"], steps["next", "noise"] = torch.rand(2, 2, 30)
    time_fields = TimeFields(continuous=False)
    buffer = presets.fifo(100, n_step=3, gamma=0.9, time_fields=time_fields)
    assert_steps_are_true(filled(buffer, steps.split(7, dim=1)).sample(200), 3, 0.9)


def test_a_setting_that_would_do_nothing_is_refused():
    replay = filled(presets.prioritized(100))
    for name in ("beta", "_alpha", "gamma", "buffer"):
        with pytest.raises(AttributeError, match=r"\.buffer\.sampler|when you build"):
            setattr(replay, name, 0.5)
    replay.batch_size = 3
    assert len(replay.sample()) == 3


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
def test_a_trajectory_that_never_goes_on_is_cut_and_its_stream_used_again(preset, monkeypatch):
    monkeypatch.setattr(trajectories, "_PATIENCE", 2)
    replay = ReplayBuffer(preset(100, n_step=3, gamma=0.9, seed=0, max_streams=4))
    for number in range(20):
        replay.extend(all_steps()[0, :2].set(("collector", "traj_ids"), torch.full((2,), number)))
    sample = replay.sample(1000)
    assert len(sample["index"].unique()) == 2 * 17
    first = places(sample["observation"])[0, 1]
    assert_steps_are_true(sample, 3, 0.9, cuts={(0, first): 2})


@pytest.mark.parametrize(
    "name, loss, buffer",
    [("DQN", "DistributionalDQN", "fifo n=3"), ("SAC", "SAC", "reservoir n=3")],
)
def test_ready_made_trainers(name, loss, buffer, tmp_path):
    run_torchrl.train_and_resume(name, 2, buffer, tmp_path, loss)


def test_a_trainer_with_another_gamma_is_refused():
    run_torchrl.test_each_trainer_refuses_another_gamma("TD3")


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
def test_a_loss_with_another_gamma_is_refused_in_any_loop(preset):
    _, loss, _ = learner()
    with pytest.raises(ValueError, match=r"gamma=0\.5, but the loss has gamma=0\.9:"):
        loss(filled(preset(100, n_step=3, gamma=0.5)).sample(8).clone().to("cpu")[:4])
    one_step, plain = (filled(preset(100, gamma=gamma, seed=0)).sample(8) for gamma in (0.5, None))
    assert loss(one_step)["loss"] == loss(plain)["loss"]


@pytest.mark.parametrize("name", ["IQL", "REDQ"])
def test_a_loss_that_drops_the_steps_covered_is_refused(name):
    actor, loss, _ = run_torchrl.learner(name)
    (steps,) = collector_for(run_torchrl.walks(2, True), actor, total_frames=20)
    replay = filled(presets.fifo(100, n_step=3, gamma=0.99), [steps])
    loss(replay.sample(8))
    loss.value_estimator.set_keys(steps_to_next_obs="steps_to_next_obs")
    with pytest.raises(ValueError, match=r"as if it covered one step.*set_keys"):
        loss(replay.sample(8))


def test_a_users_own_target_is_checked():
    replay = filled(presets.fifo(100, n_step=3, gamma=0.9, seed=0))
    sample = replay.sample(50)
    reward, ended = sample["next", "reward"], sample["next", "terminated"]
    steps, value = sample["steps_to_next_obs"], torch.ones(50, 1)
    target = (reward + 0) + 0.9**steps * (1 - ended.float()) * value
    truth = outcomes(sample["observation"], 3, 0.9)
    np.testing.assert_allclose(target[:, 0], truth["reward"] + truth["discount"], 1e-5)
    assert type(target) is type(pickle.loads(pickle.dumps(reward))) is torch.Tensor
    for wrong in (
        lambda: reward + 0.9 * ~ended * value,
        lambda: torch.where(ended, 0, 0.9 * value).squeeze(1) + 2 * reward.squeeze(1),
        lambda: reward + torch.pow(0.99, steps) * ~ended * value,
    ):
        with pytest.raises(ValueError, match="the loss"):
            wrong()
    replay.check_loss = False
    assert {type(each) for each in replay.sample(4).values(True, True)} == {torch.Tensor}


def test_a_discount_of_ones_own_reader_is_refused():
    class Halved:
        before = after = 0

        def __call__(self, window):
            return {"discount": window.discount(0.5, 1)}

    with pytest.raises(ValueError, match="do not read the `discount`"):
        filled(Buffer(100, readers=[Halved()])).sample(4)


@pytest.mark.parametrize("padding", ["same", "constant"])
def test_stacks_are_not_stacked_again(padding):
    env = walks().append_transform(CatFrames(3, -1, ["observation"], padding=padding))
    buffer = presets.fifo(100, frame_stack=3)
    with pytest.raises(ValueError, match=r"stacks of frames already.*CatFrames"):
        filled(buffer, collector_for(env))
    assert len(buffer) == 0
    assert filled(buffer).sample(4)["observation"].shape == (4, 3, 3)


def test_frames_of_environments_that_cannot_be_told_apart_are_not_stacked():
    with pytest.raises(ValueError, match="keep its axis of environments"):
        filled(presets.fifo(100, frame_stack=2), alike_to_the_eye())


def test_batch_sizes_that_count_steps():
    buffer = filled(presets.slices(100, 3, ends="avoid")).buffer
    assert ReplayBuffer(buffer).sample(6).shape == (6, 3)
    assert ReplayBuffer(buffer, count_steps=True).sample(6).shape == (2, 3)
    with pytest.raises(ValueError, match="multiple of 3"):
        ReplayBuffer(buffer, count_steps=True).sample(7)


def test_iterating():
    replay = filled(presets.fifo(100, seed=0))
    with pytest.raises(ValueError, match="pass a batch_size"):
        next(iter(replay))
    replay.batch_size = 25
    assert [len(sample) for sample in itertools.islice(replay, 4)] == [25] * 4
    replay = filled(Buffer(100, sampler=SamplerWithoutReplacement()))
    replay.batch_size = 25
    for _ in range(2):
        ids = torch.cat([sample["index"] for sample in replay])
        assert len(ids) == len(ids.unique()) == 60


def test_indexing():
    steps, replay = all_steps()[0], ReplayBuffer(presets.prioritized(20, seed=0))
    assert len(replay[:]) == 0
    ids = replay.extend(steps)
    assert (replay[:].exclude("index", "priority_weight") == steps[10:]).all()
    assert (replay[-1] == replay[:][19]).all() and len(replay[2:5]) == 3
    assert torch.equal(replay["next", "reward"], steps["next", "reward"][10:])
    assert torch.equal(replay[ids[[25, 12]]]["observation"], steps["observation"][[25, 12]])
    with pytest.raises(IndexError, match="held steps"):
        replay[ids[:1]]
    with pytest.raises(AttributeError, match="transform each sample"):
        replay.append_transform(print)


def test_indexing_gives_rows_that_were_joined_on_write_with_their_horizon():
    rows = filled(presets.reservoir(100, n_step=3, gamma=0.9))[:]
    assert_steps_are_true(rows, 3, 0.9)
    rows = rows[~rows["next", "terminated"][:, 0]]  # After a termination, any number will do.
    travelled = rows["next", "observation"] - rows["observation"]
    assert torch.equal(rows["steps_to_next_obs"], travelled[:, 2:].long())


@pytest.mark.parametrize("stop", [1, 10])
def test_dumps_and_loads(stop, tmp_path):
    batches = all_steps().unbind(1)
    replay = filled(presets.reservoir(100, n_step=3, gamma=0.9, seed=0), batches[:stop])
    twin = ReplayBuffer(presets.reservoir(100, n_step=3, gamma=0.9, seed=1))
    assert not twin.can_sample()
    replay.dumps(tmp_path / "replay")
    twin.loads(tmp_path / "replay")
    assert twin.can_sample() and (twin.sample(50) == replay.sample(50)).all()
    for steps in batches[stop:]:
        twin.extend(steps)
    assert_steps_are_true(twin.sample(500), 3, 0.9)
    twin.empty(empty_write_count=False)
    assert (len(twin), twin.write_count) == (0, 60)


def test_groups_that_the_release_saved_go_on():
    steps = all_steps()
    for part in steps, steps["next"]:
        part["agents"] = {"view": part.pop("observation")}
    steps["agents", "action"] = steps.pop("action")
    steps["next", "agents", "reward"] = steps["next", "reward"]
    path = Path(__file__).parent / "released/f0eb60f/torchrl_groups.pkl"
    replay = pickle.loads(path.read_bytes())
    replay.extend(steps[:, 10:20])
    sample = replay.sample(100)
    assert len(replay) == 40
    assert_steps_are_true(sample, key=("agents", "view"))
    assert torch.equal(sample["next", "agents", "reward"], sample["next", "reward"])


@pytest.mark.parametrize("folder", ["released", "released/f0eb60f"])
@pytest.mark.parametrize("name", ["torchrl.pkl", "torchrl.pt"])
def test_what_a_release_saved_resumes_in_mid_episode(folder, name):
    path = Path(__file__).parent / folder / name
    if name.endswith("pkl"):
        replay = pickle.loads(path.read_bytes())
    else:
        replay = ReplayBuffer(presets.reservoir(100, n_step=3, gamma=0.9))
        replay.load_state_dict(torch.load(path))
    for steps in collected()[1:]:
        replay.extend(steps)
    assert replay.write_count == 60 and len(replay) >= 56
    assert_steps_are_true(replay.sample(1000), 3, 0.9)
