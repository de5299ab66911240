import math

import numpy as np
import pytest
import torch

from rlblocks import (
    AgePriority,
    CoveragePriority,
    DropLowest,
    PrioritizedSampler,
    RandomPriority,
    RewardPriority,
    SurprisePriority,
)
from tests.behaviour.kit import assert_frequencies

BITS_OF_THE_ENDS = {5915943605339647169: 0.0, 6152669131383739685: 1 - 2**-53}
"""States of the table's random stream, and the number that each gives next."""


def prioritized(kit, priorities, capacity=None, **settings):
    sampler = PrioritizedSampler("p", **settings)
    buffer = kit.buffer(
        capacity or len(priorities), priorities={"p": SurprisePriority()}, sampler=sampler
    )
    ids = buffer.extend({"k": np.arange(len(priorities)), "p": priorities})
    return buffer, ids


def test_integer_priorities(kit):
    buffer, ids = prioritized(kit, torch.tensor([0, 1000]), 10, alpha=1, beta=1)
    batch = buffer.sample(10)
    assert batch.k.tolist() == [1] * 10 and batch.ids.eq(ids[1]).all()
    assert (batch.ids.dtype, batch.weights.dtype) == (torch.int64, torch.float32)


@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.parametrize("capacity", [40, 5000])
def test_frequencies_and_weights_follow_the_formula(kit, stratified, capacity):
    priorities = np.random.default_rng(0).exponential(size=40).astype(np.float32)
    buffer, _ = prioritized(kit, priorities, capacity, eps=0.01, stratified=stratified)
    for alpha, beta in [(0.6, 0.4), (1.5, 1.0), (0.0, 0.7)]:
        buffer.sampler.alpha, buffer.sampler.beta = alpha, beta
        mass = (priorities.astype(float) + 0.01) ** alpha
        assert_frequencies(buffer.sample(20_000).k, mass)
        batch = buffer.sample(5)
        weights = (40 * mass[batch.k] / mass.sum()) ** -beta
        assert np.allclose(batch.weights, weights / weights.max(), rtol=1e-5)


def test_stratified_draws_cover_the_mass_evenly_and_independent_ones_do_not(kit):
    assert sorted(prioritized(kit, np.ones(64))[0].sample(64).k.tolist()) == list(range(64))
    assert len(set(prioritized(kit, np.ones(64), stratified=False)[0].sample(64).k.tolist())) < 55


def test_weights_over_the_buffer_ignore_rows_without_mass(kit):
    buffer, _ = prioritized(kit, [0.0, 1e-6, 4.0], alpha=1, beta=0.5, eps=0, normalize="buffer")
    assert np.allclose(buffer.sample(4).weights, 5e-4)


def test_all_masses_zero_is_uniform(kit):
    batch = prioritized(kit, np.zeros(7), 100, eps=0)[0].sample(7000)
    assert_frequencies(batch.k, np.ones(7))
    assert batch.weights.eq(1).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_very_ends_of_the_mass_are_rows_with_mass(kit, seed):
    priorities = 10 ** np.random.default_rng(seed).uniform(-8, 8, 100)
    priorities[[0, 1, 97, 98, 99]] = 0
    buffer, _ = prioritized(kit, priorities, 500, alpha=1, eps=0)
    state = buffer.table._state
    for bits, number in BITS_OF_THE_ENDS.items():
        state.ledger.draws.fill_(bits)
        assert buffer.ask(lambda table: table.random(1)).item() == number
        state.ledger.draws.fill_(bits)
        assert priorities[buffer.ask(lambda table: table.weighted("p").draw(1)).item()] > 0


def test_sums_do_not_drift(kit):
    rng = np.random.default_rng(0)
    buffer, ids = prioritized(kit, np.ones(100), 500, alpha=1)
    for _ in range(200 if kit.options["backend"] == "native" else 10):
        buffer.update_items(
            ids[rng.integers(100, size=10_000)], {"p": 10 ** rng.uniform(-8, 8, 10_000)}
        )
    buffer.update_items(ids, {"p": np.ones(100)})
    assert buffer.sample(1000).k.bincount().tolist() == [10] * 100


def test_huge_priorities_do_not_overflow(kit):
    batch = prioritized(kit, np.array([1e308, 1e308, 1.0]), alpha=2)[0].sample(8)
    assert set(batch.k.tolist()) == {0, 1} and batch.weights.eq(1).all()


def test_stale_ids_change_nothing(kit):
    buffer, _ = prioritized(kit, np.ones(4))
    batch = buffer.sample(4)
    buffer.extend({"k": np.arange(4)})
    buffer.update_items(batch.ids, {"p": [9.0] * 4, "k": [7] * 4})
    buffer.add({"k": 4})
    assert buffer.held("p") == [1] * 4 and buffer.held() == [1, 2, 3, 4]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, -1.0])
def test_a_bad_priority_is_refused_or_counted(kit, bad):
    buffer, ids = prioritized(kit, np.ones(2), 8)
    with kit.reports(buffer, r"'p' must be finite and not negative.*position 1", "1 priorities"):
        buffer.update_items(ids, {"p": [5.0, bad]})
    assert buffer.held("p") == ([1, 1] if kit.on_cpu else [5, 1])
    with kit.reports(buffer, "'p' must be finite", "1 priorities"):
        buffer.extend({"k": [2], "p": [bad]})
    assert buffer.held("p") == ([1, 1] if kit.on_cpu else [5, 1, 5])


def test_an_assigners_bad_priority_is_refused_or_counted(kit):
    buffer = kit.buffer(4, priorities={"p": lambda rows, table: 1 / rows["x"]})
    with kit.reports(buffer, "'p' must be finite; got inf", "1 priorities"):
        buffer.extend({"x": [-1.0, 0.0, math.nan]}, mask=[True, True, False])
    assert buffer.held("p") == ([] if kit.on_cpu else [-1, 0])


def test_bad_updates_change_nothing(kit):
    buffer, ids = prioritized(kit, np.ones(3))
    for given, values, message in [
        (ids, {"p": [1.0, 2.0]}, r"'p' must have shape \[3\].*got \[2\]"),
        (ids, {"p": np.ones((1, 3))}, "must have shape"),
        (ids, {"p": np.full(3, 2.0), "kk": [1, 2, 3]}, "no field or column 'kk'.*mean 'k'"),
        (ids, {"p": np.full(3, 2.0), "k": [1.5, 2.0, 3.0]}, "'k' is stored as int64"),
        (ids.float(), {"p": np.ones(3)}, "ids must be integers"),
        *[([id], {"p": [2.0]}, f"ever had the id {id}") for id in (-2, 10**9) if kit.on_cpu],
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            buffer.update_items(given, values)
    assert buffer.held("p") == [1, 1, 1] and buffer.held() == [0, 1, 2]


def test_updates_take_what_a_learner_has(kit):
    buffer, ids = prioritized(kit, np.ones(3))
    for values in [
        torch.tensor([1.0, 2.0, 3.0], requires_grad=True) * 2,
        torch.tensor([[3.0], [2.0], [1.0]], dtype=torch.bfloat16),
        torch.arange(6.0)[::2],
        np.arange(3.0)[::-1],
        [4, 5, 6],
    ]:
        buffer.update_items(ids, {"p": values})
        assert (
            buffer.held("p")
            == np.ravel(values.tolist() if torch.is_tensor(values) else values).tolist()
        )
    buffer.update_items([], {"p": []})
    buffer.update_items(int(ids[0]), {"p": 0.5})
    assert buffer.held("p") == [0.5, 5, 6]


def test_a_pending_sign_counts(kit):
    buffer, ids = prioritized(kit, [1.0])
    buffer.update_items(ids, {"p": torch.tensor([-3j]).conj().imag})  # -3 in memory
    assert buffer.held("p") == [3]


def test_a_subclass_of_surprise_is_asked(kit):
    class Quarter(SurprisePriority):
        def __call__(self, rows, table):
            return super().__call__(rows, table) / 4

    buffer = kit.buffer(4, priorities={"p": Quarter()})
    buffer.extend({"k": [0, 1]})
    assert buffer.held("p") == [0.25, 0.25]


def test_a_block_cannot_change_what_later_rows_get(kit):
    halved = lambda rows, table: rows["p"].mul_(0.5)  # noqa: E731
    buffer = kit.buffer(4, priorities={"p": SurprisePriority(), "half": halved})
    for k in range(3):
        buffer.extend({"k": [k]})
    assert (buffer.held("p"), buffer.held("half")) == ([1] * 3, [0.5] * 3)


def test_values_that_make_another_update_as_they_are_read(kit):
    buffer, ids = prioritized(kit, np.ones(4))

    class Lazy:
        def __array__(self, *_, **__):
            buffer.buffer.update_items(ids[2:], {"p": torch.full((2,), 3.0)})
            return np.full(2, 7.0)

    with pytest.raises(TypeError, match="must be numbers"):  # the buffer is busy
        buffer.buffer.update_items(ids[:2], {"p": Lazy()})
    assert buffer.held("p") == [1, 1, 1, 1]


def test_one_column_steers_eviction_and_sampling(kit):
    blocks = {"eviction": DropLowest("surprise"), "sampler": PrioritizedSampler("surprise")}
    buffer = kit.buffer(3, priorities={"surprise": SurprisePriority()}, **blocks)
    ids = buffer.extend({"k": [0, 1, 2], "surprise": [0.001, 0.01, 1.0]})
    buffer.update_items(ids[:1], {"surprise": [100.0]})
    assert buffer.sample(100).k.eq(0).sum() > 90
    buffer.add({"k": 3})
    assert buffer.held() == [0, 2, 3] and buffer.held("surprise") == [100, 1, 100]


def test_age_is_exact_past_float32(kit):
    buffer = kit.buffer(3, priorities={"age": AgePriority()}, eviction=DropLowest("age"))
    state = buffer.state_dict()
    state["counters"]["arrived"] = 10**12
    buffer.load_state_dict(state)
    buffer.extend({"k": np.arange(5)})
    assert buffer.held("age") == [10**12 + 2, 10**12 + 3, 10**12 + 4]
    assert buffer.ages().tolist() == [2, 1, 0]


def test_recency_halves_with_each_half_life(kit):
    buffer = kit.buffer(9, priorities={"recent": AgePriority(half_life=2)})
    buffer.extend({"k": np.arange(5)})
    buffer.refresh("recent")
    assert np.allclose(buffer.held("recent"), 0.5 ** (np.arange(4, -1, -1) / 2))


def test_random_keys_are_uniform_independent_and_drawn_anew(kit):
    buffer = kit.buffer(4000, priorities={"a": RandomPriority(), "b": RandomPriority()})
    buffer.extend({"k": np.arange(4000)})
    a, b = np.array(buffer.held("a")), np.array(buffer.held("b"))
    buffer.refresh("a")
    for other in (b, np.roll(a, 1), np.array(buffer.held("a"))):
        assert_frequencies((a * 5).astype(int) * 5 + (other * 5).astype(int), np.ones(25))
    assert buffer.held("b") == b.tolist()


def test_refresh_goes_round_in_bounded_shares(kit):
    buffer = kit.buffer(9, priorities={"p": RewardPriority()})
    ids = buffer.extend({"reward": np.full(5, -1.0)})
    buffer.update_items(ids, {"reward": np.full(5, -2.0)})
    for expected in ([2, 2, 1, 1, 1], [2, 2, 2, 2, 1], [2] * 5):
        buffer.refresh("p", limit=2)
        assert buffer.held("p") == expected
    buffer.update_items(ids, {"reward": np.full(5, 3.0)})
    buffer.refresh("p", [int(ids[3]), -1])
    assert buffer.held("p") == [2, 2, 2, 3, 2]


def test_a_buffer_refreshes_after_each_write(kit):
    behind = lambda rows, table: table.arrived - rows.arrivals  # noqa: E731
    buffer = kit.buffer(4, priorities={"behind": behind}, refresh={"behind": 4})
    for k in range(6):
        buffer.add({"k": k})
    assert buffer.held("behind") == [4, 3, 2, 1]


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_coverage_keeps_a_rare_region_at_any_scale(kit, scale):
    rng = np.random.default_rng(0)
    rare = rng.random(1000) < 0.05
    obs = (rng.normal(size=(1000, 2)) * 0.02 + rare[:, None] + 100) * scale
    buffer = kit.preset("coverage", 50, refresh=5)
    for rows in np.array_split(np.arange(1000), 50):
        buffer.extend({"obs": obs[rows], "rare": rare[rows]})
    assert 0.3 < np.mean(buffer.held("rare")) < 0.7


def test_coverage_counts_neighbours_through_an_embedding_and_a_distance(kit):
    def distance(ours, theirs):
        return (ours[:, None] - theirs).abs().sum(2)

    assigner = CoveragePriority(embedding=lambda obs: obs["cell"], distance=distance)
    buffer = kit.buffer(6, priorities={"c": assigner})
    cells = np.array([0.0, 0, 0, 50, 50, 100])
    buffer.extend({"obs": {"cell": cells, "noise": np.arange(6) * 1000}})
    buffer.refresh("c")
    neighbours = np.array([2, 2, 2, 1, 1, 0]) * 6 / 5
    assert np.allclose(buffer.held("c"), 1 / (1 + neighbours), atol=0.01)


def test_coverage_compares_no_more_than_its_cap(kit):
    seen = []

    def distance(ours, theirs):
        seen.append(len(theirs))
        return torch.cdist(ours, theirs)

    buffer = kit.buffer(500, priorities={"c": CoveragePriority(distance=distance, max_compared=8)})
    buffer.extend({"obs": np.arange(499.0)})
    buffer.add({"obs": 0.5})
    assert seen == [16, 9]


@pytest.mark.parametrize(("capacity", "call"), [(2000, 400), (600, 4)])
def test_coverage_finds_twins_that_its_sample_misses(kit, capacity, call):
    obs = np.random.default_rng(0).normal(size=(capacity, 32)).astype("f")
    buffer = kit.preset("coverage", capacity)
    buffer.extend({"obs": obs})
    for part in np.split(obs[: 10 * call][:400], min(10, 400 // call)):
        buffer.extend({"obs": part})
    assert len(np.unique(buffer.held("obs"), axis=0)) == capacity


def test_coverage_has_a_radius_that_reaches_the_nearest_rows_of_a_grid(kit):
    # One-hot cells: those of a cluster differ in one cell, and the loners in about thirty.
    cells = np.random.default_rng(0).integers(5, size=(30, 40))
    cells[:24], cells[:24, 0] = cells[0], np.arange(24) % 4
    cells[:24] = (cells[:24] + np.arange(24)[:, None] // 4 * (np.arange(40) > 0)) % 5
    cells[20:24, 1:] = np.arange(39) % 5
    buffer = kit.preset("coverage", 30)
    buffer.extend({"obs": np.eye(5)[cells]})
    scores = buffer.held("coverage")
    assert max(scores[:24]) < 0.5 and min(scores[24:]) > 0.95


def test_coverage_compares_several_fields_and_may_be_shared(kit):
    assigner = CoveragePriority(["obs", "action"], max_compared=2)
    buffers = [kit.buffer(4, priorities={"c": assigner}) for _ in range(2)]
    for buffer, actions in zip(buffers, ([0, 0, 0, 1], [0, 1, 2, 3]), strict=True):
        buffer.extend({"obs": np.zeros(4), "action": np.array(actions)})
    buffers[1].update_items(buffers[1].contents().ids[:1], {"action": np.array([1])})
    for buffer, twins in zip(buffers, ([2, 2, 2, 0], [1, 1, 0, 0]), strict=True):
        buffer.load_state_dict(buffer.state_dict())
        buffer.refresh("c")
        np.testing.assert_allclose(buffer.held("c"), 1 / (1 + np.array(twins) * 4 / 3), atol=0.01)


def test_a_refused_refresh_takes_its_random_numbers_back(kit):
    if not kit.on_cpu:
        pytest.skip("a device refuses nothing")

    def assigner(rows, table):
        return rows.random() * (np.nan if rows.refreshing else 1)

    refused, untouched = (kit.buffer(9, priorities={"p": assigner}) for _ in range(2))
    for buffer in refused, untouched:
        buffer.extend({"x": np.arange(9)})
    with pytest.raises(ValueError, match="must be finite"):
        refused.refresh("p")
    assert torch.equal(refused.sample(50).ids, untouched.sample(50).ids)
