"""`rollout`, `episode` and `reseed`, against the naive model's lists of steps."""

import random

import numpy as np
import pytest
import torch

from rlblocks import (
    FrameStack,
    MixedSampler,
    NStep,
    Reservoir,
    SamplerWithoutReplacement,
    Slice,
    TimeFields,
    UniformSampler,
    generalized_advantages,
)
from tests.behaviour.kit import columns, seeds, walk
from tests.behaviour.naive import World

READERS = {
    "none": [],
    "n_step": [NStep(3, 0.5)],
    "stacks": [FrameStack(2)],
    "crossing": [Slice(3, ends="cross")],
}


def played(kit, seed, readers):
    """A buffer after gaps, cuts, evictions, removals and loads, and the world that fed it."""
    rng = random.Random(seed)
    world, numbers = World(rng), rng.sample(range(8), rng.randint(1, 4))
    eviction = Reservoir() if seed % 3 == 2 else None
    options = {"readers": readers, "join": "read", "max_streams": 8, "eviction": eviction}
    buffer = kit.buffer(rng.choice([20, 200]), **options)
    for _ in range(5):
        streams = rng.choices(numbers, k=12)
        ids = buffer.extend(columns([world.step(each).given for each in streams]), streams)
        if rng.random() < 0.4:
            buffer.remove(ids[rng.sample(range(12), 2)])
        if rng.random() < 0.3:
            buffer.end_episode(streams[0])
            world.cut(streams[:1])
        if rng.random() < 0.3:
            state, buffer = buffer.state_dict(), kit.buffer(rng.choice([20, 200]), **options)
            buffer.load_state_dict(state)
    return buffer, world


def advantage(step, held):
    """An observation's first entry is its value, and gamma and lambda are a half."""
    row = step.fields
    error = row["reward"] + 0.5 * row["next_obs"][0] * (not row["terminated"]) - row["obs"][0]
    later = step.near(0, 1)[-1]
    return error + (0.25 * advantage(later, held) if later is not step and later.k in held else 0)


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("readers", READERS)
def test_a_rollout_has_each_held_step_in_its_streams_order(kit, readers, seed):
    buffer, world = played(kit, seed, READERS[readers])
    held = dict(zip(buffer.held(), buffer.contents().ids.tolist(), strict=True))
    streams = [[s for s in steps if s.k in held] for _, steps in sorted(world.streams.items())]
    streams, rollout = [steps for steps in streams if steps], buffer.rollout().to("cpu")
    longest = max(map(len, streams))
    assert rollout.ids.shape == rollout.mask.shape == (longest, len(streams))
    assert rollout.weights.equal(rollout.mask.float())
    values, next_values = rollout.obs[..., 0], rollout.next_obs[..., 0]
    advantages = generalized_advantages(
        rollout.reward, values, next_values, rollout.terminated, rollout.truncated, 0.5, 0.5
    )
    for column, steps in enumerate(streams):
        real, padding = rollout[: len(steps), column], rollout[len(steps) :, column]
        assert real.ids.tolist() == [held[step.k] for step in steps] and real.mask.all()
        assert (padding.ids == -1).all() and not any(f.any() for f in padding.fields.values())
        for name in steps[0].fields.keys() - {"truncated"}:
            assert np.array_equal(real[name], [step.fields[name] for step in steps]), name
        for time, step in enumerate(steps):
            follows = time == longest - 1 or step.near(0, 1)[1:] == steps[time + 1 : time + 2] != []
            assert real.truncated[time] == (step.fields["truncated"] or not (step.ends or follows))
        expected = [advantage(step, held) for step in steps]
        assert advantages[: len(steps), column].tolist() == pytest.approx(expected, abs=1e-4)
    buffer.update_items(rollout.ids, {"cost": rollout.k.float()})
    assert buffer.held("cost") == buffer.held("k")
    buffer.check()


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("readers", READERS)
def test_an_episode_is_the_unbroken_run_around_its_step(kit, readers, seed):
    buffer, world = played(kit, seed, READERS[readers])
    held = dict(zip(buffer.held(), buffer.contents().ids.tolist(), strict=True))
    listed = [each.k.tolist() for each in buffer.episodes()]
    for k in random.Random(seed).sample(sorted(held), min(len(held), 8)):
        first = last = world.steps[k].position
        steps = world.steps[k].episode
        while first and steps[first - 1].k in held:
            first -= 1
        while last + 1 < len(steps) and steps[last + 1].k in held:
            last += 1
        episode, steps = buffer.episode(held[k]).to("cpu"), steps[first : last + 1]
        assert episode.ids.tolist() == [held[step.k] for step in steps]
        assert episode.k.tolist() in listed
        for name in steps[0].fields:
            assert np.array_equal(episode[name], [step.fields[name] for step in steps]), name


def test_an_episode_is_removed_by_its_ids(kit):
    buffer = kit.buffer(100, join="read")
    ids = buffer.extend(walk(30))
    buffer.remove(buffer.episode(ids[14]).ids)
    assert buffer.held() == [*range(10), *range(20, 30)]
    for id, cause in (ids[14], "has left"), (-1, "has left"), (ids[:2], "one id"):
        with pytest.raises(ValueError, match=cause):
            buffer.episode(id)


def test_a_rollout_shows_cuts_where_the_rows_have_no_such_flag(kit):
    buffer = kit.buffer(100, join="read", time_fields=TimeFields(truncated=None))
    for start in (0, 2):
        buffer.extend({"k": [start, start + 1], "terminated": [False, start == 2]})
        buffer.end_episode()
    buffer.extend({"k": [4], "terminated": [False]}, 1)
    assert buffer.rollout().truncated.T.tolist() == [[0, 1, 0, 0], [1, 0, 0, 0]]


def test_a_rollout_begins_anew_after_a_clear(kit):
    buffer = kit.buffer(100, join="read")
    buffer.extend(walk(7))
    buffer.clear()
    with pytest.raises(ValueError, match="empty"):
        buffer.rollout()
    buffer.extend(walk(12, 7))
    assert buffer.rollout().k.tolist() == [[k] for k in range(7, 12)]


def test_what_has_no_rollout_is_refused(kit):
    for buffer in (
        kit.buffer(20),
        kit.preset("reservoir", 20, gamma=0.5, n_step=2),
        kit.preset("reservoir_slices", 20, 2, ends="avoid"),
    ):
        buffer.extend(walk(10))
        for call, arguments in (buffer.rollout, ()), (buffer.episode, (0,)):
            with pytest.raises(ValueError, match='join="read"'):
                call(*arguments)
    buffer = kit.buffer(20, join="read")
    buffer.extend(walk(10) | {"mask": np.ones(10)})
    with pytest.raises(ValueError, match="rename"):
        buffer.rollout()


@pytest.mark.parametrize("name", ["reservoir", "prioritized", "dual_memory"])
def test_a_reseeded_buffer_draws_as_one_built_with_that_seed(kit, name):
    built, reseeded = (kit.preset(name, 50, seed=seed) for seed in (7, 0))
    reseeded.reseed(7)
    for buffer in (built, reseeded):
        buffer.extend(walk(200))
    assert built.held() == reseeded.held()
    assert built.sample(30).k.equal(reseeded.sample(30).k)


def test_ranks_that_load_one_checkpoint_differ_by_their_seeds(kit):
    saved, draws = kit.buffer(100), []
    saved.extend(walk(100))
    for seed in (1, 1, 2):
        rank = kit.buffer(100)
        rank.load_state_dict(saved.state_dict())
        rank.reseed(seed)
        saved_again = kit.buffer(100)
        saved_again.load_state_dict(rank.state_dict())
        draws.append(rank.sample(20).k.tolist())
        assert rank.held() == saved.held() and saved_again.sample(20).k.tolist() == draws[-1]
    assert draws[0] == draws[1] != draws[2]
    with pytest.raises(TypeError, match="seed"):
        saved.reseed("one")


@pytest.mark.parametrize("mixed", [False, True])
def test_a_whole_epoch_follows_a_reseed(kit, mixed):
    sampler = SamplerWithoutReplacement()
    sampler = MixedSampler([sampler, UniformSampler()], [1, 0]) if mixed else sampler
    buffer = kit.buffer(40, sampler=sampler)
    buffer.extend(walk(40))
    buffer.sample(15)
    buffer.reseed(1)
    assert torch.cat([buffer.sample(8).k for _ in range(5)]).sort().values.tolist() == [*range(40)]
