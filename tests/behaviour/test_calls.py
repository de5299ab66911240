"""What a learner asks for: several batches, mixed samplers, rows by id, reductions and episodes."""

import random

import numpy as np
import pytest
import torch

import rlblocks as rl
from tests.behaviour.goals import distance, reached, with_goals
from tests.behaviour.history import History
from tests.behaviour.kit import Watched, assert_frequencies, columns, walk
from tests.behaviour.naive import GAMMA, Recipe, World, assert_rows
from tests.behaviour.own_blocks import anywhere, by_surprise, uniform
from tests.checkpoints.raw import assert_same


def parts(batch):
    return {"fields": batch.fields, "ids": batch.ids, "weights": batch.weights}


@pytest.mark.parametrize("name", ["prioritized", "prioritized_slices"])
def test_each_of_several_batches_is_stratified_and_normalised_by_itself(kit, name):
    options = {"length": 2} if "slices" in name else {"gamma": 0.5, "n_step": 2}
    together, apart = (kit.preset(name, 40, max_streams=1, **options) for _ in range(2))
    for buffer in together, apart:
        buffer.extend(walk(40) | {"surprise": np.arange(40.0) % 7 + 1})
    batches = together.sample(8, batches=5)
    assert batches.weights.shape == (5, 8) and batches.weights.amax(1).eq(1).all()
    assert len(batches) == 5
    for number in range(5):
        assert_same(parts(batches[number]), parts(apart.sample(8)))
    assert_same(together.get(batches.ids).fields, batches.fields)
    together.update_items(batches.ids, {"surprise": torch.zeros(5, 8)})
    contents = together.contents()
    firsts = batches.k.view(40, -1)[:, 0]
    assert set(contents.k[contents.surprise == 0].tolist()) == set(firsts.tolist())


def test_a_batch_is_indexed_as_a_tensor_is():
    words = np.array(["a", "b", "c", "d"], object)
    batch = rl.Batch({"x": {"y": torch.arange(4)}, "w": words}, torch.arange(4) + 9, torch.ones(4))
    for index, rows in [
        (slice(2), [0, 1]),
        (slice(1, None, 2), [1, 3]),
        ([3, 0], [3, 0]),
        (torch.tensor([2]), [2]),
        (np.array([1, 1]), [1, 1]),
        (batch.ids > 10, [2, 3]),
        (-1, 3),
        (torch.tensor(1), 1),
    ]:
        part = batch[index]
        assert part["x"]["y"].tolist() == (part.ids - 9).tolist() == rows
        assert np.array_equal(part.w, words[rows]) and part.weights.shape == part.ids.shape
    with pytest.raises(IndexError):
        batch[4]
    with pytest.raises(KeyError, match="'z'"):
        batch["z"]


@pytest.mark.parametrize(
    "reader", [rl.Slice(2, ends="cross"), rl.Hindsight(distance, compute_terminated=reached)]
)
def test_get_takes_ids_of_any_shape(kit, reader):
    buffer = kit.buffer(20, readers=[reader, rl.NStep(2, 0.5)], max_streams=1)
    ids = buffer.extend(with_goals(walk(10)))
    for chosen in ids[0], ids[:0], ids[:6].view(2, 3):
        batch = buffer.get(chosen)
        assert batch.weights.shape == chosen.shape == batch.reward.shape[: chosen.ndim]


def always(slot, weight=None):
    def sampler(batch_size, table):
        slots = table.arrivals.new_full((batch_size,), slot)
        return slots, weight and torch.full_like(slots, weight, dtype=torch.float64)

    return sampler


@pytest.mark.parametrize(
    ("size", "shares"), [(8, [1, 2, 1]), (5, [0.3, 0.45, 0.25]), (1, [2, 0, 1])]
)
def test_mixed_samplers_get_their_shares_whatever_scale_their_weights_have(kit, size, shares):
    sampler = rl.MixedSampler([always(0), always(1, 0.5), always(2, 0.25)], shares)
    buffer = kit.buffer(9, sampler=sampler)
    buffer.extend(walk(3))
    batches = buffer.sample(size, batches=60)
    assert batches.weights.eq(1).all() and batches.k.diff().ge(0).all()
    counts = torch.nn.functional.one_hot(batches.k, 3).sum(1).numpy()
    wanted = np.array(shares) / sum(shares) * size
    assert (abs(counts - wanted) < 1).all()
    assert np.allclose(counts.mean(0), wanted, atol=4 * 0.5 / 60**0.5)


def test_a_mixed_sampler_saves_its_parts_and_takes_new_shares(kit):
    def build():
        mixed = rl.MixedSampler(
            [rl.SamplerWithoutReplacement(), rl.PrioritizedSampler("p", 1, eps=0)]
        )
        return kit.buffer(9, priorities={"p": lambda rows, table: rows["k"]}, sampler=mixed)

    buffer, loaded = build(), build()
    buffer.extend(walk(6))
    buffer.sampler.shares = [3, 1]
    first = buffer.sample(4).k[:3]
    loaded.load_state_dict(buffer.state_dict())
    assert sorted([*first.tolist(), *loaded.sample(4).k[:3].tolist()]) == list(range(6))
    loaded.sampler.shares = [0, 1]
    assert_frequencies(loaded.sample(2000).k, range(6))


@pytest.mark.parametrize(("reduce", "combine"), [("add", np.add), ("max", np.maximum)])
def test_a_reduction_combines_duplicates_with_the_held_value(kit, reduce, combine):
    rng = np.random.default_rng(0)
    buffer = kit.preset("prioritized", 10, alpha=1.0)
    held = {"surprise": np.ones(10), "visits": np.zeros(10, int), "pair": np.zeros((10, 2), "f")}
    stale = buffer.extend(held)
    ids = torch.cat([buffer.extend(held), stale[:2], torch.tensor([-1])])
    for shape in (20,), (3, 4), (1,):
        chosen = rng.integers(13, size=shape)
        given = {
            name: rng.integers(9, size=shape + values.shape[1:]).astype(values.dtype)
            for name, values in held.items()
        }
        buffer.update_items(ids[chosen], given, reduce=reduce)
        for name, values in held.items():
            combine.at(values, chosen[chosen < 10], given[name][chosen < 10])
            assert buffer.contents()[name].tolist() == values.tolist()
    assert_frequencies(buffer.sample(3000).ids - ids[0], held["surprise"])


def test_a_slices_priority_is_reduced_at_its_first_step_only(kit):
    buffer = kit.preset("prioritized_slices", 10, 3, max_streams=1)
    ids = buffer.extend(walk(6))
    overlapping = buffer.get(ids[[0, 1, 3]]).ids
    buffer.update_items(overlapping, {"surprise": [2.0, 5.0, 3.0]}, reduce="max")
    assert buffer.contents().surprise.tolist() == [2, 5, 1, 3, 1, 1]
    buffer.update_items(overlapping, {"surprise": [-1.0, 10.0, 0.0]}, reduce="add")
    assert buffer.contents().surprise.tolist() == [1, 15, 1, 3, 1, 1]
    with kit.reports(buffer, "not negative", "priorit"):
        buffer.update_items(ids[:1], {"surprise": [-2.0]}, reduce="add")
    assert buffer.contents().surprise[0] == 1


def three_streams(seed, *buffers):
    rng = random.Random(seed)
    world, streams = World(rng), rng.choices(range(3), k=45)
    rows = columns([world.step(s).fields for s in streams])
    return world, [buffer.extend(rows, streams) for buffer in buffers]


@pytest.mark.parametrize("readers", [[], [rl.FrameStack(2)]])
@pytest.mark.parametrize("preset", ["fifo", "reservoir"])
def test_episodes_move_to_another_preset_with_their_streams_apart(kit, preset, readers):
    source = kit.buffer(99, readers=readers, join="read", max_streams=3)
    recipe = Recipe(n=3, stack=2)
    target = kit.preset(preset, 99, readers=recipe.readers(), max_streams=1)
    world, _ = three_streams(5, source)
    for episode in source.episodes():
        target.buffer.extend(episode)
    world.cut(range(3))
    batch = target.get(target.contents().ids)
    assert sorted(batch.k.tolist()) == list(range(45))
    assert_rows(batch.fields, [recipe.read(world.steps[k], bool) for k in batch.k.tolist()])


def test_n_and_gamma_are_annealed_on_a_buffer_built_for_the_largest(kit):
    buffer = kit.preset("prioritized", 40, gamma=0.9, n_step=5, frame_stack=4, max_streams=3)
    world, _ = three_streams(0, buffer)
    for n in 5, 3, 1:
        recipe = Recipe(n=n, stack=4)
        batch = buffer.sample(20, readers=recipe.readers())
        assert_rows(batch.fields, [recipe.read(world.steps[k], bool) for k in batch.k.tolist()])
    assert set(np.round(buffer.sample(50).discount.tolist(), 5)) <= {
        0,
        *np.round(0.9 ** np.arange(6), 5),
    }


def test_a_sampler_for_one_call_leaves_the_buffers_own_alone(kit):
    buffer = kit.preset("prioritized", 9, alpha=1.0)
    buffer.extend(walk(5) | {"surprise": np.arange(5.0)})
    assert_frequencies(buffer.sample(2000, sampler=rl.UniformSampler()).k, [1] * 5)
    squared = rl.PrioritizedSampler("surprise", alpha=2.0, eps=0)
    assert_frequencies(buffer.sample(2000, sampler=squared).k, np.arange(5) ** 2)
    assert_frequencies(buffer.sample(2000).k, range(5))


def test_a_slice_sampler_for_one_call_brings_its_shorter_slices(kit):
    buffer = kit.preset("slices", 30, 4, max_streams=1)
    buffer.extend(walk(20))
    batch = buffer.sample(50, sampler=rl.SliceSampler(2))
    assert batch.k.shape == (50, 2) and batch.k.diff().eq(1).all()


@pytest.mark.parametrize("ends", ["pad", "pad_short"])
def test_a_cut_after_an_episodes_end_leaves_the_padding_alone(kit, ends):
    buffer = kit.buffer(9, readers=[rl.Slice(3, ends=ends)], join="write", max_streams=1)
    buffer.extend(walk(2, episode=2))
    buffer.end_episode()
    assert len(buffer) and not buffer.contents().truncated.any()


def test_from_last_names_the_fields_of_the_last_step(kit):
    buffer = kit.buffer(30, readers=[rl.NStep(3, GAMMA, from_last=["action"])], max_streams=1)
    batch = buffer.get(buffer.extend(walk(10) | {"next_note": np.arange(10)}))
    assert batch.action.tolist() == [min(k + 2, 9) + 100 for k in range(10)]
    assert batch.next_note.tolist() == list(range(10))


@pytest.mark.parametrize("join", ["read", "write"])
def test_a_table_offers_what_a_buffer_does(kit, join):
    def options():
        priorities = {"surprise": rl.SurprisePriority()}
        readers = Recipe(n=2, stack=2).readers()
        return {"priorities": priorities, "readers": readers, "join": join, "max_streams": 3}

    class Mine:
        device = property(lambda self: self.rows.view.device)
        table = property(lambda self: self.rows.view)

        def __init__(self):
            self.rows = rl.Table(50, **options(), **kit.options)
            self.update_items = self.rows.update

        def __getattr__(self, name):
            return getattr(self.rows, name)

        def extend(self, rows, streams):
            return self.rows.write(rows, anywhere, streams)

        def end_episode(self):
            self.rows.end_episode(anywhere)

        def sample(self, count, sampler=by_surprise, **options):
            return self.rows.sample(count, sampler, **options)

    def play(buffer):
        ids = three_streams(0, buffer)[1][0]
        buffer.end_episode()
        buffer.remove(ids[::7])
        buffer.update_items(ids[[1, 1, 8]], {"surprise": [1.0, 2.0, 3.0]}, reduce="add")
        buffer.load_state_dict(buffer.state_dict())
        batches = [buffer.get(ids), buffer.sample(4, batches=2), buffer.contents()]
        if join == "read":
            batches.append(buffer.sample(9, sampler=uniform, readers=[rl.NStep(1, 0.1)]))
        return [parts(batch) for batch in batches]

    ours = kit.buffer(50, eviction=anywhere, sampler=by_surprise, **options())
    assert_same(play(Watched(Mine(), kit.device)), play(ours))


@pytest.mark.parametrize("name", ["reward", "reservoir", "lifelong", "coverage"])
def test_a_large_call_is_joined_in_parts_with_the_same_rows(kit, name, monkeypatch):
    rows = History(3, streams=1)
    steps = columns([rows.step(0) for _ in range(60)])
    options = {"gamma": 0.5, "n_step": 3, "frame_stack": 2}
    whole, in_parts = kit.preset(name, 20, **options), kit.preset(name, 20, **options)
    ids = whole.extend(steps)
    monkeypatch.setattr("rlblocks.plans.staged._BYTES_AT_ONCE", 1)
    assert in_parts.extend(steps).tolist() == ids.tolist()
    held = in_parts.contents()
    assert held.k.tolist() == whole.held() and len(held) == 20
    for field in ("obs", "next_obs", "reward", "discount"):
        expected = [rows.transition(k, 3, 0.5, 2)[field] for k in held.k.tolist()]
        assert np.array_equal(held[field], np.array(expected))


def test_a_large_call_is_cut_into_segments_in_parts_with_the_same_rows(kit, monkeypatch):
    whole, in_parts = (kit.preset("reservoir_slices", 120, 4, ends="pad") for _ in range(2))
    ids = whole.extend(walk(400, episode=37))
    monkeypatch.setattr("rlblocks.plans.staged._BYTES_AT_ONCE", 1)
    assert in_parts.extend(walk(400, episode=37)).tolist() == ids.tolist()
    assert in_parts.held() == whole.held()
    assert in_parts.sample(64).k.tolist() == whole.sample(64).k.tolist()


def test_a_large_call_whose_rows_all_lose_changes_nothing(kit):
    def steps(start, stop):
        return walk(stop, start) | {"wide": np.zeros((stop - start, 2**18), np.uint8)}

    blocks = {"priorities": {"p": lambda rows, table: -rows["k"]}, "eviction": rl.DropLowest("p")}
    buffer = kit.buffer(4, readers=[rl.NStep(4, 0.5)], max_streams=1, **blocks)
    for start, stop in (0, 10), (10, 30):
        buffer.extend(steps(start, stop))
    assert buffer.held() == [0, 1, 2, 3]
