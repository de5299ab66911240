"""Merged rows are replayed as often as they occurred, counting the weights."""

from functools import partial

import numpy as np
import pytest
import torch

from rlblocks import CountSampler, presets


def weighted_mean(buffer, field="reward", size=20_000):
    batch = buffer.sample(size)
    return float((batch.weights * batch[field]).sum() / batch.weights.sum())


def fill(buffer, rows, size):
    for start in range(0, len(rows["obs"]), size):
        buffer.extend({name: values[start : start + size] for name, values in rows.items()})


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_rare_reward_is_replayed_as_rarely(kit, alpha, share):
    buffer = kit.preset("lifelong", 1000, alpha=alpha, short_term_share=share)
    fill(buffer, {"obs": np.zeros(5000), "reward": np.arange(5000) % 10 == 4}, 1250)
    assert len(buffer) == 2
    assert weighted_mean(buffer) == pytest.approx(0.1, abs=0.007)


def test_a_batch_of_one_row_is_corrected_too(kit):
    buffer = kit.preset("lifelong", 1000)
    buffer.extend({"obs": np.zeros(2000), "reward": np.arange(2000) % 10 == 4})
    batches = buffer.sample(1, batches=400)
    assert batches.weights.mean() == pytest.approx(1, abs=0.1)
    assert (batches.weights * batches.reward).mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("size", [500, 6000])
@pytest.mark.parametrize("states", [1, 150, 600])
@pytest.mark.parametrize("noise", [0, 1])
def test_frequencies_hold_when_most_rows_have_left(kit, size, states, noise):
    """With noise, the rare rewards never merge, and so most of them are dropped."""
    means = []
    for seed in range(4):
        random, buffer = np.random.default_rng(seed), kit.preset("lifelong", 200, seed=seed)
        paid = random.random(6000) < 0.2
        reward = paid * (1 + noise * random.uniform(-0.1, 0.1, 6000))
        fill(buffer, {"obs": random.integers(states, size=6000), "reward": reward}, size)
        means.append(weighted_mean(buffer))
    assert np.mean(means) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("share", [0, 0.3])
def test_the_share_is_the_recent_steps_part_of_the_loss(kit, share):
    buffer = kit.preset("lifelong", 100, 20, short_term_share=share)
    buffer.extend({"obs": np.repeat([0, 1], [900, 100])})
    assert weighted_mean(buffer, "obs") == pytest.approx(share + (1 - share) * 0.1, abs=0.01)


def test_rows_that_never_repeat_have_weights_of_one(kit):
    buffer = kit.preset("lifelong", 50)
    fill(buffer, {"obs": np.arange(600)}, 200)
    assert buffer.sample(99).weights.eq(1).all()


@pytest.mark.parametrize("size", [3, 64])
def test_until_rows_leave_the_columns_are_those_of_single_adds(kit, size):
    rows = {"obs": np.random.default_rng(0).geometric(0.3, 64)}
    buffer, single = kit.preset("lifelong", 30), presets.lifelong(30, seed=0)
    fill(buffer, rows, size), fill(single, rows, 1)
    torch.testing.assert_close(buffer.contents().fields, single.contents().fields)


def test_a_refresh_changes_no_count_or_key(kit):
    buffer = kit.preset("lifelong", 9)
    buffer.extend({"obs": np.arange(40) % 13})
    before = buffer.contents().fields
    for name in buffer.columns:
        buffer.refresh(name)
    torch.testing.assert_close(buffer.contents().fields, before)


@pytest.mark.parametrize(("alpha", "share"), [(0.5, 0.3), (1, 0), (0, 1)])
def test_draws_are_split_between_the_newest_and_the_counts(kit, alpha, share):
    buffer = kit.preset("lifelong", 9, 2, short_term_share=share, alpha=alpha)
    buffer.extend({"obs": np.repeat([0, 1, 2, 3], [16, 4, 1, 1])})
    masses = np.array([16, 4, 1, 1]) ** alpha
    expected = (1 - share) * masses / masses.sum() + share * np.array([0, 0, 0.5, 0.5])
    drawn = np.concatenate([buffer.sample(size).obs for size in [5] * 20 + [20_000]])
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / len(drawn), expected, atol=0.012)


def by_own_counts(kit, sampler):
    return kit.buffer(4, priorities={"count": lambda rows, table: rows["obs"]}, sampler=sampler)


def test_without_recent_rows_all_come_by_count(kit):
    buffer = by_own_counts(kit, CountSampler("count", 1, short_term=1, share=1))
    buffer.remove(buffer.extend({"obs": np.array([0, 5, 7])})[2:])
    batch = buffer.sample(6)
    assert (batch.obs.tolist(), batch.weights.tolist()) == ([5] * 6, [1] * 6)


def test_without_a_memory_rows_weigh_as_their_counts(kit):
    buffer = by_own_counts(kit, CountSampler("count", 0.5, short_term=1, share=0.3))
    buffer.extend({"obs": np.array([9, 1])})
    assert weighted_mean(buffer, "obs") == pytest.approx(0.9 * 9 + 0.1, abs=0.05)


def test_what_was_seen_often_stays_longer():
    buffer = presets.lifelong(300, 10, seed=0)
    buffer.extend({"obs": np.concatenate([np.arange(100).repeat(20), np.arange(100, 200)])})
    buffer.extend({"obs": np.arange(200, 5000)})
    held = buffer.contents().obs
    # 290 rows stand for 6,900 steps, 24 each, so a row of 20 steps stays five times in six.
    assert 72 < (held < 100).sum() < 95 and ((held >= 100) & (held < 200)).sum() < 12


@pytest.mark.parametrize(
    ("preset", "options"),
    [("coverage", {}), ("dual_memory", {"keep": "coverage", "short_term": 1})],
)
def test_coverage_keeps_every_action_of_a_state(kit, preset, options):
    random, buffer = np.random.default_rng(0), kit.preset(preset, 100, **options)
    cells = random.integers(5, size=(2000, 2)).astype("f")
    fill(buffer, {"obs": cells, "action": random.integers(4, size=2000)}, 20)
    assert len(set(zip(map(tuple, buffer.held("obs")), buffer.held("action"), strict=True))) >= 95


def test_coverage_takes_rows_without_an_action(kit):
    buffer = kit.preset("coverage", 5)
    fill(buffer, {"obs": np.array([0.0] * 20 + [1, 2, 3, 4] + [0] * 20)}, 4)
    assert sorted(buffer.held("obs")) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(4))
def test_both_back_ends_hold_and_weigh_the_same_rows(seed):
    random = np.random.default_rng(seed)
    buffers = [presets.lifelong(20, seed=seed, backend=name) for name in ("native", "torch")]
    for call in range(30):
        rows, seen = {"obs": random.geometric(0.05, random.choice([1, 4, 30]))}, []
        for buffer in buffers:
            ids = buffer.extend(rows)
            if call % 7 == 6:
                buffer.remove(ids[:1])
            others = buffer.sample(9, CountSampler("count", 0.3, 4, 0.2))
            seen.append(
                [
                    (b.fields, b.ids, b.weights)
                    for b in (buffer.contents(), buffer.sample(9), others)
                ]
            )
        torch.testing.assert_close(*seen)


@pytest.mark.parametrize(("capacity", "more"), [(800, 2500), (60, 500)])
def test_frequencies_hold_in_another_capacity(kit, capacity, more):
    means = [
        mean_after_a_load(partial(kit.preset, "lifelong"), capacity, more, s) for s in range(6)
    ]
    assert np.mean(means) == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("capacity", [800, 100])
def test_frequencies_hold_right_after_a_load_with_another_short_term(capacity):
    means = [mean_after_a_load(presets.lifelong, capacity, 0, seed) for seed in range(60)]
    assert np.mean(means) == pytest.approx(0.2, abs=0.008)


def mean_after_a_load(preset, capacity, more, seed):
    def noisy(count):
        reward = (random.random(count) < 0.2) * random.uniform(0.9, 1.1, count)
        return {"obs": random.integers(3, size=count), "reward": reward}

    random, first, loaded = np.random.default_rng(seed), preset(200, seed=seed), preset(capacity)
    first.extend(noisy(4000))
    loaded.load_state_dict(first.state_dict())
    fill(loaded, noisy(more), 250)
    return weighted_mean(loaded)
