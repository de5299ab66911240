"""Draws, random numbers and hashes are as fair as they claim, and indexes do not pile up."""

import itertools

import numpy as np
import pytest
import torch

import rlblocks as rl
from tests.behaviour.kit import assert_frequencies, walk

DRAWS = {
    "stratified": lambda table: table.weighted("p").draw(3, stratified=True),
    "with weights": lambda table: table.weighted("p").draw_with_weights(3, 0.5, True)[0],
    "groups": lambda table: table.groups("task", 4).draw_evenly(3),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_every_order_of_an_even_batch_is_as_likely(kit, draw):
    buffer = kit.buffer(3, priorities={"p": rl.SurprisePriority()})
    buffer.extend({"task": np.array([7, -2, 30])})
    orders = list(itertools.permutations(range(3)))
    drawn = [orders.index(tuple(buffer.ask(DRAWS[draw]).tolist())) for _ in range(120)]
    assert_frequencies(drawn, np.ones(6))


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("prioritized", {}),
        ("task_balanced", {"by": "task"}),
        ("dual_memory", {"short_term": 100}),
        ("lifelong", {"short_term": 100}),
    ],
)
def test_any_part_of_a_batch_is_a_fair_sample(kit, preset, options):
    buffer, k = kit.preset(preset, 1000, **options), np.arange(1000)
    buffer.extend({"obs": k, "task": k // 250})
    drawn = buffer.sample(4000).obs.double()
    for part in drawn[:2000], drawn[-1000:], drawn[::4]:
        assert abs(part.mean() - drawn.mean()) < 4 * drawn.std() / len(part) ** 0.5


def test_groups_get_equal_parts_and_the_odd_draws_go_round(kit):
    buffer = kit.buffer(9)
    buffer.extend({"task": np.array([0, 1, 1, 1, 2, 2])})
    task = np.array([0, 1, 1, 1, 2, 2])
    drawn = np.array([buffer.ask(lambda t: t.groups("task").draw_evenly(7)) for _ in range(90)])
    assert all(sorted(np.bincount(task[batch])) == [2, 2, 3] for batch in drawn)
    assert_frequencies([np.bincount(task[batch]).argmax() for batch in drawn], np.ones(3))
    assert_frequencies(drawn, [6, 2, 2, 2, 3, 3])


@pytest.mark.parametrize(
    ("scale", "alpha"), [(1e295, 1.0), (1.9e307, 1.0), (1e-305, 1.0), (1e200, 2.0), (1e-5, 80.0)]
)
def test_priorities_of_any_size_keep_their_proportions(kit, scale, alpha):
    sampler = rl.PrioritizedSampler("p", alpha, beta=1.0, eps=0.0)
    buffer = kit.buffer(4, priorities={"p": rl.SurprisePriority()}, sampler=sampler)
    ids, priorities = buffer.extend({"k": np.arange(3)}), np.array([1, 9 ** (1 / alpha), 0])
    for each in scale, 1.0:
        buffer.update_items(ids, {"p": priorities * each})
        if each != 1 and not kit.on_cpu:  # where another unit would take a look at the values
            with pytest.raises(ValueError, match="priorities"):
                buffer.sample(1), buffer.check()
            continue
        batch = buffer.sample(100)
        assert batch.k.bincount().tolist() == [10, 90]
        np.testing.assert_allclose(batch.weights, np.where(batch.k, 1 / 9, 1), rtol=1e-6)
        if alpha == 1:
            masses = buffer.ask(lambda table, at: table.weighted("p").masses(at), [0, 1, 3])
            np.testing.assert_allclose(masses, priorities * each)


def random_numbers(kit, sizes):
    """What two calls give in each of two columns and in the policy, and what a reservoir does."""
    seen = []

    def block(rows, table):
        seen.extend([rows.random().clone(), rows.random().clone()])
        return seen[-1].clone()

    def policy(rows, table):
        block(rows, table)
        seen.append(table.reservoir_slots(rows.count) >= 0)
        return table.ring_slots(rows.count)

    buffer = kit.buffer(1000, priorities={"a": block, "b": block}, eviction=policy)
    for size in sizes:
        buffer.extend({"k": np.arange(size)})
    return np.array([torch.cat(seen[at::7]).cpu().numpy() for at in range(7)], float)


def test_each_call_of_random_is_independent_and_the_same_however_rows_are_split(kit):
    numbers = random_numbers(kit, [4000])
    assert np.abs(np.corrcoef(numbers) - np.eye(7)).max() < 4 / 4000**0.5
    assert len(np.unique(numbers[:6])) == 6 * 4000
    np.testing.assert_array_equal(numbers, random_numbers(kit, [1, 1, 998, 3000]))


def test_boards_with_one_stone_are_all_kept(kit):
    buffer = kit.preset("lifelong", 1000)
    buffer.extend({"obs": np.concatenate([np.eye(361, dtype="u1") * stone for stone in (1, 2)])})
    assert len(buffer) == 722


@pytest.mark.parametrize("dtype", ["?", "u1", "f4", "f8", "i8"])
def test_hashes_of_sparse_rows_collide_as_random_numbers_do(kit, dtype):
    """Compared in 20 of their bits, so that chance gives collisions to count."""
    first, second = np.triu_indices(128, 1)
    rows = np.zeros((len(first), 128), dtype)
    rows[np.arange(len(rows)), first], rows[np.arange(len(rows)), second] = 1, 2
    hashes = kit.buffer(1).ask(rl.TableView.hashes, torch.from_numpy(rows)).long().numpy()
    assert len(set(hashes)) == len(rows)
    expected = len(rows) ** 2 / 2 / 2**20
    for shift in 0, 16, 33:
        collisions = len(rows) - len(set(hashes >> shift & 2**20 - 1))
        assert abs(collisions - expected) < 4 * expected**0.5


SAMPLERS = {
    "by age": rl.DualSampler,
    "by mass": lambda k: rl.PrioritizedSampler("p", 1 / k),
    "by group": lambda k: rl.TaskSampler(max_tasks=k + 2),
    "by rank": lambda k: lambda n, table: (table.ranked("p", keep_newest=k).lowest(n), None),
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_indexes_that_went_unused_are_dropped(kit, kind):
    buffer, sizes = kit.buffer(2000, priorities={"p": rl.AgePriority()}), []
    buffer.extend({"task": np.arange(2000) % 2})
    for k in range(1, 25):
        buffer.sample(8, sampler=SAMPLERS[kind](k))
        sizes.append(buffer.nbytes)
    assert max(sizes) < 1.2 * sizes[2]


def test_a_dropped_index_comes_back_right_and_those_used_in_turn_stay(kit):
    buffer = kit.buffer(50)
    buffer.extend({"k": np.arange(30)})
    newest = buffer.table.split_by_age(2)[0]
    for k in range(3, 8):
        buffer.table.split_by_age(k)
    buffer.extend({"k": np.arange(5)})
    assert set(buffer.ask(lambda _: newest.draw(60)).tolist()) == {33, 34}
    built = []
    for _ in range(4):
        for k in range(10, 15):
            buffer.table.split_by_age(k)
        built.append(list(buffer.table._state.indexes.built.values()))
    assert built[2] == built[3]


RESERVOIRS = {
    "reservoir": ("reservoir", {}),
    "dual_memory": ("dual_memory", {"short_term": 20}),
    "task_balanced": ("task_balanced", {}),
    "reservoir_slices": ("reservoir_slices", {"length": 1, "segment": 2, "ends": "avoid"}),
}


@pytest.mark.parametrize("capacity", [1000, 3000])
@pytest.mark.parametrize("kind", RESERVOIRS)
def test_a_reservoir_fills_new_room_at_the_old_rate(kit, kind, capacity):
    def steps(start, stop):
        return walk(stop, start) | {"task": np.arange(start, stop) % 2}

    name, options = RESERVOIRS[kind]
    small, held = kit.preset(name, 500, **options), []
    small.extend(steps(0, 10_000))
    for stops in [20_000], [10_001, 10_002, 10_010, 10_040, 10_050, 15_000, 20_000]:
        buffer = kit.preset(name, capacity, **options)
        buffer.load_state_dict(small.state_dict())
        for start, stop in itertools.pairwise([10_000, *stops]):
            buffer.extend(steps(start, stop))
        held.append(sorted(buffer.held()))
    assert held[0] == held[1] and 880 < len(held[0]) < 1120
    older = np.array(held[0][: -20 : options.get("segment", 1)])
    assert_frequencies(older // 5000, np.ones(4))
    assert kind != "dual_memory" or held[0][-20:] == list(range(19_980, 20_000))


@pytest.mark.parametrize(("keep", "task"), [("reservoir", 1), ("reward", 0)])
def test_new_room_is_filled_at_once_by_a_new_task_or_by_other_priorities(kit, keep, task):
    small, large = (kit.preset("task_balanced", size, keep=keep) for size in (50, 100))
    small.extend({"k": np.arange(900), "task": np.zeros(900, int), "reward": np.full(900, 0.9)})
    large.load_state_dict(small.state_dict())
    for k in range(900, 950, 5):
        large.extend({"k": np.arange(k, k + 5), "task": np.full(5, task), "reward": np.zeros(5)})
    assert len(large) == 100


@pytest.mark.parametrize("stack", [None, 2])
@pytest.mark.parametrize("capacity", [50, 64])
def test_an_episode_that_lost_steps_is_drawn_as_often_as_another(kit, capacity, stack):
    def build(capacity):
        options = {"by": "episode", "ends": "avoid", "frame_stack": stack, "max_streams": 2}
        return kit.preset("slices", capacity, 2, **options)

    buffer, ids = build(50), []
    for start in 0, 10:  # two episodes of 20, whose steps are interleaved
        ids.append(buffer.extend(walk(start + 10, start, 20), 0))
        buffer.extend(walk(start + 110, start + 100, 20), 1)
    buffer.sample(1)
    buffer.remove(torch.cat(ids)[[6, 13]])
    loaded = build(capacity)
    loaded.load_state_dict(buffer.state_dict())
    for each in buffer, loaded:
        firsts = each.sample(4000).k[:, 0]
        assert_frequencies(firsts // 100, [1, 1])
        starts = np.unique(firsts[firsts < 100])
        assert_frequencies(firsts[firsts < 100], np.isin(np.arange(20), starts))
        assert len(starts) == (13 if stack else 15)


def test_all_indexes_that_blocks_ask_for_in_setup_are_kept(kit):
    samplers = [rl.PrioritizedSampler("p", alpha) for alpha in (0.1, 0.2, 0.3, 0.4)]
    sampler = rl.MixedSampler(samplers, [1, 1, 1, 1])
    buffer = kit.buffer(9, priorities={"p": rl.SurprisePriority()}, sampler=sampler)
    assert len(buffer.table._state.indexes.built) == 4
