import copy
import functools
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlblocks import presets
from rlblocks.adapters.common import leaves
from rlblocks.adapters.gymnasium import Recorder
from tests.adapters.walk import PLACE, Walk, assert_true_to_walk, length, places, seen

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


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
def test_simulator_that_hides_its_final_observations(vector, preset):
    simulator = TensorWalks(vector(AutoresetMode.SAME_STEP), hide_final_obs=True)
    buffer = preset(200, n_step=3, gamma=0.5, seed=0)
    env = Recorder(simulator, buffer, autoreset_mode="SameStep", drop_truncated=True)
    env.reset()
    for _ in range(44):  # Eight whole episodes of each.
        env.step(torch.zeros(3).long())
    batch = env.buffer.sample(3000)
    cuts = {(k, episode): length(k, episode) - 1 for k in range(3) for episode in (1, 3, 5, 7)}
    everything = [place for k in range(3) for place in history(k, 44, False)]
    assert seen(batch) == {place for place in everything if place[2] != cuts.get(place[:2])}
    # A terminated step repeats its own observation, and never shows the next episode's.
    batch["next_obs"][:, 2] += batch["terminated"]
    assert_true_to_walk(batch, 3, 0.5, cuts)


def test_a_truncated_step_without_its_final_observation_is_refused(vector):
    simulator = TensorWalks(vector(AutoresetMode.SAME_STEP), hide_final_obs=True)
    env = Recorder(simulator, presets.fifo(99), autoreset_mode="SameStep")
    env.reset()
    with pytest.raises(ValueError, match=r"environment 0 was truncated .*drop_truncated=True"):
        for _ in range(44):
            env.step(torch.zeros(3).long())


def test_extra_fields_are_shared_or_per_environment(vector):
    env = Recorder(vector(AutoresetMode.NEXT_STEP), presets.fifo(100))
    env.reset()
    run(env, 10, phase=2, task=[0, 1, 2], log_prob=torch.ones(3, requires_grad=True) / 2)
    rows = env.buffer.contents()
    assert rows["task"].tolist() == places(rows["obs"])[:, 0].tolist()
    assert set(rows["phase"].tolist()) == {2}
    assert set(rows["log_prob"].tolist()) == {0.5}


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
    pytest.importorskip("minigrid")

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


# Objects and keys

GRAPH = spaces.Graph(spaces.Box(0, 1e4, (3,)), spaces.Discrete(2))


def graph(place):
    nodes = np.tile(place, (int(place[2]) + 1, 1))
    return spaces.GraphInstance(nodes, np.zeros(1, int), np.zeros((1, 2), int))


# A space, the observation at a place, the place of an observation, and what to declare.
OBJECTS = {
    "graph": (GRAPH, graph, lambda obs: obs.nodes[0], object),
    "sequence": (
        spaces.Sequence(PLACE),
        lambda place: (place,) * (int(place[2]) + 1),
        lambda obs: obs[0],
        object,
    ),
    "stacked sequence": (
        spaces.Sequence(PLACE, stack=True),
        lambda place: graph(place).nodes,
        lambda obs: obs[0],
        object,
    ),
    "one of": (spaces.OneOf([PLACE, PLACE]), lambda place: (1, place), lambda obs: obs[1], object),
    "whole dict": (
        spaces.Dict({1: GRAPH, 2: PLACE}),
        lambda place: {1: graph(place), 2: place},
        lambda obs: obs[1].nodes[0],
        object,
    ),
    "whole tuple": (spaces.Tuple([PLACE] * 3), lambda p: (p, p + 1, p + 2), lambda o: o[0], object),
    "in a dict": (
        spaces.Dict(graph=GRAPH, place=PLACE),
        lambda place: {"graph": graph(place), "place": place},
        lambda obs: obs.nodes[0],
        {"graph": object},
    ),
}


def observing(space, observe, env=0):
    return gym.wrappers.TransformObservation(Walk(env), observe, space)


def play(env, steps, mode):
    env.reset()
    if mode is not None:
        return run(env, steps, mode)
    for _ in range(steps):
        if any(env.step(0)[2:4]):
            env.reset()


def one_or_three(make, mode):
    makers = [functools.partial(make, env) for env in range(3)]
    return make(0) if mode is None else SyncVectorEnv(makers, autoreset_mode=mode)


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("kind", OBJECTS)
def test_what_is_declared_an_object_is_stored_whole(mode, kind):
    space, observe, place_of, declared = OBJECTS[kind]
    buffer = presets.fifo(200, fields={"obs": declared, "next_obs": declared})
    if kind.startswith("whole") and not hasattr(buffer, "declared_fields"):
        pytest.skip("the buffer does not tell what is declared")
    play(
        Recorder(one_or_three(functools.partial(observing, space, observe), mode), buffer), 20, mode
    )
    rows = dict(buffer.contents().fields)
    for name in "obs", "next_obs":
        stored = rows[name] if declared is object else rows[name]["graph"]
        rows[name] = np.array([place_of(obs) for obs in stored])
        for obs, place in zip(stored, rows[name], strict=True):
            expected = observe(place) if declared is object else graph(place)
            assert data_equivalence(obs, expected, exact=True)
    assert_holds_history(SimpleNamespace(contents=lambda: rows), range(3 if mode else 1), 20, mode)


@pytest.mark.parametrize("sequence", [list, tuple])
def test_extra_objects_of_a_vector_environment_are_stored_whole(vector, sequence):
    buffer = presets.fifo(9, fields={"plan": object})
    if not hasattr(buffer, "declared_fields"):
        pytest.skip("the buffer does not tell what is declared")
    env = Recorder(vector(AutoresetMode.NEXT_STEP), buffer)
    env.reset()
    run(env, 1, plan=sequence([[1], (2, 3), {4: 5}]))
    assert buffer.contents().plan.tolist() == [[1], (2, 3), {4: 5}]


def test_a_partial_reset_among_graphs_cuts_only_its_own_episode():
    graphs = one_or_three(functools.partial(observing, GRAPH, graph), AutoresetMode.NEXT_STEP)
    env = Recorder(graphs, presets.slices(50, 2, fields={"obs": object, "next_obs": object}))
    play(env, 2, AutoresetMode.NEXT_STEP)
    env.reset(options={"reset_mask": np.array([False, True, False])})
    assert env.buffer.contents().truncated.tolist() == [False] * 4 + [True, False]


@pytest.mark.parametrize("value", [[[1], [2, 3]], OrderedDict(a=1), SimpleNamespace(a=[1])])
def test_an_object_is_stored_as_it_was_when_the_environment_gave_it(value):
    class Reusing(gym.ObservationWrapper):
        def observation(self, place):
            self.held[:] = [int(place[2]), value]
            return self.held

    inner = Reusing(Walk())
    inner.held = []
    env = Recorder(inner, presets.fifo(9, fields={"obs": object, "next_obs": object}))
    play(env, 2, None)
    stored = env.buffer.contents().obs.tolist()
    assert stored == [[0, value], [1, value]] and type(stored[0][1]) is type(value)


@pytest.mark.parametrize("mode", [None, *MODES])
def test_integer_keys_are_stored_as_strings(mode):
    space = spaces.Dict({0: PLACE, 7: spaces.Dict({1: PLACE})})
    make = functools.partial(observing, space, lambda place: {0: place, 7: {1: place + 1}})
    env = Recorder(one_or_three(make, mode), presets.fifo(200))
    assert list(env.reset()[0]) == [0, 7]
    play(env, 12, mode)
    rows = env.buffer.contents().fields
    assert torch.equal(rows["next_obs"]["7"]["1"], rows["next_obs"]["0"] + 1)
    assert_true_to_walk(rows | {name: rows[name]["0"] for name in ("obs", "next_obs")})


def test_keys_that_would_merge_are_refused():
    env = Recorder(observing(PLACE, lambda place: {1: place, "1": place}), presets.fifo(9))
    with pytest.raises(ValueError, match="two would be alike"):
        play(env, 1, None)


def test_actions_of_a_tuple_space_given_as_lists():
    def make():
        env = Walk()
        env.action_space = spaces.Tuple([spaces.Discrete(9), spaces.Text(9)])
        return env

    env = Recorder(SyncVectorEnv([make] * 2), presets.fifo(9, fields={"action": {1: object}}))
    env.reset()
    env.step([[1, 2], ["a", "b"]])
    assert [part.tolist() for part in env.buffer.contents().action] == [[1, 2], ["a", "b"]]


# Environments that stack frames


def stacking(env, kind="box", padding="reset"):
    return gym.wrappers.FrameStackObservation(Walk(env, kind), 3, padding_type=padding)


def stacking_unseen(env, layout, padding="reset", source=None):
    """As a wrapper of the user's own would, which the Recorder cannot know."""

    class Hidden(gym.Env):
        inner = gym.wrappers.FrameStackObservation(source or Walk(env), 3, padding_type=padding)
        action_space = spaces.Discrete(2)
        observation_space = spaces.Box(0, 1e4, layout(inner.observation_space.low).shape)

        def reset(self, **arguments):
            return layout(self.inner.reset(seed=0)[0]), {}

        def step(self, action):
            obs, *rest = self.inner.step(action)
            return layout(obs), *rest

    return Hidden()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("kind", ["box", "dict", "tuple"])
def test_the_newest_frame_gives_back_the_environments_own_stacks(mode, kind):
    once, whole = presets.fifo(200, frame_stack=3, seed=0), presets.fifo(200)
    make = functools.partial(stacking, kind=kind)
    play(Recorder(one_or_three(make, mode), once, newest_frame=True), 20, mode)
    play(Recorder(one_or_three(make, mode), whole), 20, mode)

    def pairs(rows):
        parts = [part.flatten(1) for part in leaves((rows["obs"], rows["next_obs"]))]
        return set(map(tuple, torch.cat(parts, 1).tolist()))

    assert pairs(once.sample(2000)) == pairs(whole.contents())


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_a_function_picks_the_newest_frame_of_another_layout(mode):
    inner = one_or_three(functools.partial(stacking_unseen, layout=np.transpose), mode)
    env = Recorder(inner, presets.fifo(200), newest_frame=lambda obs: obs[..., -1])
    play(env, 20, mode)
    assert_holds_history(env.buffer, range(3 if mode else 1), 20, mode)


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
def test_the_newest_frame_of_stacked_text(mode):
    def make(env):
        named = observing(spaces.Text(9), lambda place: f"step{int(place[2])}")
        return gym.wrappers.FrameStackObservation(named, 2)

    buffer = presets.fifo(9, fields={"obs": object, "next_obs": object})
    play(Recorder(one_or_three(make, mode), buffer, newest_frame=True), 1, mode)
    assert set(buffer.contents().next_obs) == {"step1"}


@pytest.mark.parametrize("backend", [None, "sync", "async"])
def test_stacks_of_stacks_are_refused_unless_asked_for(backend):
    inner = VECTORS[backend]([lambda: stacking(0)] * 2) if backend else stacking(0)
    buffer = presets.fifo(50, frame_stack=2)
    for target in buffer, buffer.writer():
        with pytest.raises(ValueError, match="stacks of stacks; pass newest_frame=True"):
            Recorder(inner, target)
    with Recorder(inner, buffer, newest_frame=False) as env:
        play(env, 2, backend)
    assert buffer.sample(1).obs.shape == (1, 2, 3, 3)


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("layout", [np.asarray, np.transpose, np.ravel])
def test_stacks_that_no_known_wrapper_made_are_refused(mode, layout):
    inner = one_or_three(functools.partial(stacking_unseen, layout=layout), mode)
    with pytest.raises(ValueError, match="stacks of stacks"):
        play(Recorder(inner, presets.fifo(200, frame_stack=2)), 40, mode)


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize("layout", [np.asarray, np.transpose, np.ravel])
def test_stacks_of_varied_frames_are_refused_before_the_first_is_written(layout, padding):
    inner = stacking_unseen(0, layout, padding, gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match=r"stacks of stacks.*as they are$"):
        play(Recorder(inner, buffer := presets.fifo(200, frame_stack=3)), 1, None)
    assert len(buffer) == 0


@pytest.mark.parametrize("padding", ["zero", np.ones(3, "f")])
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
def test_other_padding_than_the_buffers_is_refused(mode, padding):
    inner = one_or_three(functools.partial(stacking, padding=padding), mode)
    buffer = presets.fifo(50, frame_stack=3)
    for target in buffer, buffer.writer():
        with pytest.raises(ValueError, match="padding_type='reset'"):
            Recorder(inner, target, newest_frame=True)
    play(Recorder(inner, single := presets.fifo(50), newest_frame=True), 3, mode)
    assert_true_to_walk(single.contents())


LAYOUTS = {
    "first axis": (np.asarray, True),
    "last axis": (np.transpose, lambda obs: obs[..., -1]),
    "flat": (np.ravel, lambda obs: obs[..., -3:]),
    "interleaved": (lambda obs: obs.T.ravel(), lambda obs: obs[..., 2::3]),
}


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize(("layout", "newest"), LAYOUTS.values(), ids=LAYOUTS)
def test_zeros_of_an_unknown_wrapper_are_refused_before_they_are_lost(mode, layout, newest):
    def recorder(padding):
        inner = one_or_three(lambda _: stacking_unseen(0, layout, padding), mode)
        return Recorder(inner, presets.fifo(200, frame_stack=3), newest_frame=newest)

    play(recorder("reset"), 20, mode)
    # The first episode's first frame is all zeros, so only the second's shows the padding.
    with pytest.raises(ValueError, match="what the agent saw"):
        play(env := recorder("zero"), 20, mode)
    assert len(env.buffer) == length(0, 0) * (3 if mode else 1)


def test_stacks_of_another_size_than_the_buffers_are_refused():
    with pytest.raises(ValueError, match="give it frame_stack=3"):
        play(Recorder(stacking(0), presets.fifo(9, frame_stack=4), newest_frame=True), 1, None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make", [Walk, lambda: gym.make("CartPole-v1"), lambda: observing(PLACE, lambda p: p[:2] * 0)]
)
def test_single_frames_are_not_taken_for_stacks(make):
    env = Recorder(make(), presets.fifo(500, frame_stack=2))
    play(env, 100, None)
    assert len(env.buffer) == 100


# Flags, closing and writers


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_an_episode_with_a_flag_for_each_agent_ends_when_all_have(convert):
    class Team(Walk):
        def step(self, action):
            obs = super().step(action)[0]
            return obs, 0.0, convert([bool(obs[2] >= k) for k in (2, 3)]), convert([0, 0]), {}

    env = Recorder(Team(), presets.fifo(9))
    env.reset()
    with pytest.raises(ValueError, match="episode has ended"):
        for _ in range(4):
            env.step(0)
    assert env.buffer.contents().terminated.tolist() == [[0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize(
    "outcome, message",
    [((0, 0.0, False, {}), "returned 4 values"), ((0, 0.0, "no", "no", {}), "hold bools")],
)
def test_steps_of_other_interfaces_are_refused(outcome, message):
    inner = SimpleNamespace(reset=lambda **_: (0, {}), step=lambda action: outcome)
    with Recorder(inner, presets.fifo(9)) as env, pytest.raises(ValueError, match=message):
        play(env, 1, None)
    assert len(env.buffer) == 0


def test_a_with_block_cuts_its_own_episodes_and_closes(vector):
    buffer, inner = presets.reservoir(50, n_step=3, gamma=0.5), vector(AutoresetMode.NEXT_STEP)
    play(other := Recorder(Walk(3), buffer, first_stream=3), 2, None)
    with Recorder(inner, buffer) as env:
        play(env, 2, AutoresetMode.NEXT_STEP)
    assert inner.closed and len(buffer) == 6 and other.streams == [3]
    assert_true_to_walk(buffer.contents(), 3, 0.5, cuts={(k, 0): 2 for k in range(3)})


@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_writer_stands_in_for_the_buffer(mode):
    buffer, queued = presets.fifo(200), []

    def later(method):
        return lambda *args, **options: queued.append(copy.deepcopy((method, args, options)))

    def flush():
        for method, args, options in queued:
            getattr(buffer, method)(*args, **options)

    calls = {name: later(name) for name in ("add", "extend", "end_episode")}
    env = Recorder(one_or_three(Walk, mode), SimpleNamespace(flush=flush, **calls))
    play(env, 9, mode)
    assert len(buffer) == 0
    flush()
    assert_holds_history(buffer, range(3 if mode else 1), 9, mode)
    queued.clear()
    env.close()
    assert buffer.contents().truncated[-1]


def test_a_real_writer(vector):
    buffer = presets.fifo(200, n_step=2, gamma=0.5, seed=0)
    with Recorder(vector(AutoresetMode.SAME_STEP), buffer.writer(stream=5)) as env:
        play(env, 3, AutoresetMode.SAME_STEP)
    batch = buffer.sample(500)
    assert_true_to_walk(batch, 2, 0.5, cuts={(k, 0): 3 for k in range(3)})
    assert len(seen(batch)) == 9
