import functools
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlblocks import presets
from rlblocks.adapters.gymnasium import Recorder
from tests.adapters.walk import Walk, assert_true_to_walk, length, places, seen

# Forked, because importing TorchRL makes the far slower "spawn" the default.
VECTORS = {
    "sync": SyncVectorEnv,
    "sync-no-copy": functools.partial(SyncVectorEnv, copy=False),
    "async": functools.partial(AsyncVectorEnv, context="fork"),
    "async-pipes": functools.partial(AsyncVectorEnv, context="fork", shared_memory=False),
}
MODES = list(AutoresetMode)


@pytest.fixture
def vector():
    made = []

    def make(mode, backend="sync", kind="box", count=3):
        makers = [functools.partial(Walk, env, kind) for env in range(count)]
        made.append(VECTORS[backend](makers, autoreset_mode=mode))
        return made[-1]

    yield make
    for env in made:
        env.close()


def run(env, steps, mode=None, **fields):
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(np.zeros(env.num_envs, int), **fields)
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            env.reset(options={"reset_mask": terminated | truncated})


def history(env, calls, reset_takes_a_call):
    """The places that `calls` calls of `step` act from."""
    found, episode = [], 0
    while len(found) < calls:
        found += [(env, episode, step) for step in range(length(env, episode))]
        found += [None] * reset_takes_a_call
        episode += 1
    return [place for place in found[:calls] if place]


def assert_holds_history(buffer, envs, calls, mode):
    rows = buffer.contents()
    assert_true_to_walk(rows)
    expected = [p for env in envs for p in history(env, calls, mode == AutoresetMode.NEXT_STEP)]
    assert sorted(map(tuple, places(rows["obs"]).tolist())) == expected


@pytest.mark.parametrize("kind", ["box", "dict", "tuple"])
def test_single_environment(kind):
    buffer = presets.fifo(100)
    env = Recorder(Walk(0, kind), buffer)
    env.reset()
    for step in range(30):
        _, _, terminated, truncated, _ = env.step(step % 2, task=7)
        if terminated or truncated:
            env.reset()
    assert_holds_history(buffer, [0], 30, None)
    assert buffer.contents()["action"].tolist() == [0, 1] * 15
    assert buffer.contents()["task"].tolist() == [7] * 30


def test_single_environment_that_resets_itself():
    buffer = presets.fifo(100)
    env = Recorder(gym.wrappers.TimeLimit(gym.wrappers.Autoreset(Walk()), 1000), buffer)
    env.reset()
    for _ in range(30):
        env.step(0)
    assert_holds_history(buffer, [0], 30, AutoresetMode.NEXT_STEP)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "backend, kind", [(name, "box") for name in VECTORS] + [("sync", "dict"), ("async", "tuple")]
)
def test_every_transition_and_no_reset_is_stored(vector, mode, backend, kind):
    buffer = presets.fifo(200)
    env = Recorder(vector(mode, backend, kind), buffer)
    env.reset(seed=0)
    run(env, 25, mode)
    assert_holds_history(buffer, range(3), 25, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
def test_returns_stop_at_episode_ends_and_manual_resets(vector, mode, preset):
    buffer = preset(200, n_step=3, gamma=0.5, seed=0)
    env = Recorder(vector(mode), buffer)
    env.reset()
    run(env, 2)
    env.reset(options={"reset_mask": np.array([False, True, False])})
    run(env, 20, mode)
    batch = buffer.sample(2000)
    assert_true_to_walk(batch, 3, 0.5, cuts={(1, 0): 2})
    assert {(1, 0, 0), (1, 0, 1), (0, 0, 1)} <= seen(batch)


@pytest.mark.parametrize("backend", VECTORS)
def test_manual_reset_while_an_autoreset_is_pending(vector, backend):
    buffer = presets.fifo(100)
    env = Recorder(vector(AutoresetMode.NEXT_STEP, backend, count=1), buffer)
    env.reset()
    run(env, length(0, 0))
    env.reset()
    run(env, 3)
    assert_true_to_walk(buffer.contents())
    assert len(buffer) == length(0, 0) + (2 if backend == "async-pipes" else 3)


def test_info_as_a_list(vector):
    buffer = presets.fifo(200)
    env = Recorder(gym.wrappers.vector.DictInfoToList(vector(AutoresetMode.SAME_STEP)), buffer)
    env.reset()
    run(env, 20)
    assert_holds_history(buffer, range(3), 20, AutoresetMode.SAME_STEP)


class TensorWalks:
    """A simulator that works in tensors and overwrites them in place, as those on a GPU do."""

    num_envs = 3

    def __init__(self, env, hide_final_obs=False):
        self.env, self.hide_final_obs = env, hide_final_obs
        self.obs = torch.zeros(3, 3)

    def reset(self, **arguments):
        return self.obs.copy_(torch.as_tensor(self.env.reset(**arguments)[0])), {}

    def step(self, action):
        obs, *outcome, info = self.env.step(action.numpy())
        shown = {}
        if "final_obs" in info and not self.hide_final_obs:
            final = [np.zeros(3, "f") if each is None else each for each in info["final_obs"]]
            shown["final_obs"] = torch.as_tensor(np.stack(final))
        return self.obs.copy_(torch.as_tensor(obs)), *map(torch.as_tensor, outcome), shown


@pytest.mark.parametrize("mode", MODES)
def test_simulator_that_works_in_tensors(vector, mode):
    buffer = presets.fifo(200)
    env = Recorder(TensorWalks(vector(mode)), buffer, autoreset_mode=mode)
    env.reset()
    for _ in range(20):
        _, _, terminated, truncated, _ = env.step(torch.zeros(3).long(), task=torch.tensor(4))
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            env.reset(options={"reset_mask": (terminated | truncated).numpy()})
    assert_holds_history(buffer, range(3), 20, mode)
    assert set(buffer.contents()["task"].tolist()) == {4}


def test_simulator_on_a_device_is_never_read_by_the_host():
    command = [sys.executable, "-m", "tests.adapters.on_device"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


def test_hidden_final_observation_is_refused(vector):
    simulator = TensorWalks(vector(AutoresetMode.SAME_STEP), hide_final_obs=True)
    env = Recorder(simulator, presets.fifo(100), autoreset_mode="SameStep")
    env.reset()
    with pytest.raises(ValueError, match=r"environment 0 .* no 'final_obs'"):
        for _ in range(length(0, 0)):
            env.step(torch.zeros(3).long())
    assert len(env.buffer) == 3 * (length(0, 0) - 1)


def test_extra_fields_are_shared_or_per_environment(vector):
    env = Recorder(vector(AutoresetMode.NEXT_STEP), presets.fifo(100))
    env.reset()
    run(env, 10, phase=2, task=[0, 1, 2], log_prob=torch.ones(3, requires_grad=True) / 2)
    rows = env.buffer.contents()
    assert rows["task"].tolist() == places(rows["obs"])[:, 0].tolist()
    assert set(rows["phase"].tolist()) == {2}
    assert set(rows["log_prob"].tolist()) == {0.5}


def test_recorders_share_a_buffer():
    buffer = presets.fifo(100, n_step=2, gamma=0.5, seed=0)
    envs = [Recorder(Walk(env), buffer, first_stream=env) for env in range(2)]
    for env in envs:
        env.reset()
    for _ in range(20):
        for env in envs:
            if any(env.step(0)[2:4]):
                env.reset()
    assert_true_to_walk(buffer.sample(500), 2, 0.5)


def test_a_refused_step_cuts_the_episode():
    buffer = presets.fifo(100, n_step=3, gamma=0.5, seed=0)
    env = Recorder(Walk(3), buffer)
    env.reset()
    env.step(0)
    env.step(0)
    with pytest.raises(ValueError, match="unexpected_field"):
        env.step(0, unexpected_field=1)
    for _ in range(4):
        env.step(0)
    batch = buffer.sample(200)
    spans = zip(places(batch["obs"])[:, 2], places(batch["next_obs"])[:, 2], strict=True)
    assert set(spans) == {(0, 2), (1, 2), (3, 6), (4, 7), (5, 7), (6, 7)}


def test_misuse_is_refused_before_the_environment_moves(vector):
    walk = Walk()
    env = Recorder(walk, presets.fifo(100))
    with pytest.raises(ValueError, match="call reset"):
        env.step(0)
    env.reset()
    with pytest.raises(ValueError, match=r"\['reward'\] would overwrite"):
        env.step(0, reward=1.0)
    assert walk.place[2] == 0
    for _ in range(length(0, 0)):
        env.step(0)
    with pytest.raises(ValueError, match="episode has ended"):
        env.step(0)

    env = Recorder(vector(AutoresetMode.DISABLED), presets.fifo(100))
    env.reset()
    run(env, length(0, 0))
    with pytest.raises(ValueError, match="episode has ended"):
        run(env, 1)


def test_autoreset_mode_must_be_known_and_agree(vector):
    buffer, env = presets.fifo(10), vector(AutoresetMode.NEXT_STEP)
    with pytest.raises(ValueError, match="need one autoreset mode"):
        Recorder(TensorWalks(env), buffer)
    with pytest.raises(ValueError, match="need one autoreset mode"):
        Recorder(env, buffer, autoreset_mode="SameStep")
    with pytest.raises(ValueError, match="for vector environments"):
        Recorder(Walk(), buffer, autoreset_mode="SameStep")


def assert_obeys_cartpole_physics(rows):
    # Each position moves by its velocity times the 0.02 s of a step. A reset does not.
    obs, next_obs = rows["obs"], rows["next_obs"]
    torch.testing.assert_close(next_obs[..., ::2], obs[..., ::2] + 0.02 * obs[..., 1::2])


@pytest.mark.parametrize(
    "options",
    [{"vectorization_mode": "vector_entry_point"}]
    + [{"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": m}} for m in MODES],
)
def test_cartpole(options):
    env = Recorder(gym.make_vec("CartPole-v1", 4, **options), presets.fifo(1000))
    env.reset(seed=0)
    run(env, 50, env.metadata["autoreset_mode"])
    rows = env.buffer.contents()
    assert rows["terminated"].sum() >= 12
    assert_obeys_cartpole_physics(rows)


def test_environment_that_ignores_the_reset_mask():
    cartpoles = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    env = Recorder(cartpoles, presets.slices(100, 2, seed=0))
    env.reset(seed=0)
    run(env, 3)
    env.reset(options={"reset_mask": np.array([True, False])})
    run(env, 3)
    batch = env.buffer.sample(200)
    assert torch.equal(batch["next_obs"][:, 0], batch["obs"][:, 1])


def test_frame_stack_matches_gymnasiums_own():
    single, stacked = presets.fifo(200, frame_stack=3, seed=0), presets.fifo(200)
    inner = gym.wrappers.FrameStackObservation(Walk(), 3)
    for env in Recorder(Walk(), single), Recorder(inner, stacked):
        env.reset()
        for _ in range(20):
            if any(env.step(0)[2:4]):
                env.reset()

    def pairs(rows):
        return set(map(tuple, torch.cat([rows["obs"], rows["next_obs"]], 1).flatten(1).tolist()))

    assert pairs(single.sample(1000)) == pairs(stacked.contents())


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_minigrid_with_its_text_mission(mode):
    def make():
        return gym.make("minigrid:MiniGrid-Empty-5x5-v0", max_steps=3)

    inner = make() if mode is None else SyncVectorEnv([make, make], autoreset_mode=mode)
    text = {"obs": {"mission": object}, "next_obs": {"mission": object}}
    env = Recorder(inner, presets.fifo(100, fields=text))
    env.reset(seed=0)
    for _ in range(3):
        env.step(1 if mode is None else [1, 1])  # Turn right.
    rows = env.buffer.contents()
    assert rows["obs"]["image"].dtype == torch.uint8
    assert torch.equal(rows["next_obs"]["direction"], rows["obs"]["direction"] + 1)
    assert set(rows["next_obs"]["mission"]) == {"get to the green goal square"}
