"""Merging, against a count of what was offered and a model that takes one row at a time."""

import collections

import numpy as np
import pytest
import torch

from rlblocks import (
    Buffer,
    CountSampler,
    HashPriority,
    MergeAlike,
    MergedPriority,
    TimeFields,
    presets,
)


def ranked_by_field(kit, capacity, newest):
    priorities = {
        "hash": HashPriority("obs"),
        "count": MergedPriority("hash"),
        "best": MergedPriority("hash", lambda rows, table: rows["luck"], "max"),
    }
    return kit.buffer(capacity, priorities=priorities, eviction=MergeAlike("hash", "best", newest))


@pytest.mark.parametrize("newest", [0, 1, 3])
def test_single_rows_follow_a_model(kit, newest):
    random, buffer, model = np.random.default_rng(newest), ranked_by_field(kit, 6, newest), {}
    for time in range(60):
        obs, luck = int(random.integers(12)), int(random.integers(10**6))
        buffer.add({"obs": obs, "luck": luck, "time": time})
        _, count, best = model.pop(obs, (0, 0, 0))
        model[obs] = time, count + 1, max(best, luck)
        if len(model) > 6:
            older = [key for key, row in model.items() if row[0] <= time - newest]
            del model[min(older, key=lambda key: model[key][2])]
        held = zip(*map(buffer.held, ("obs", "time", "count", "best")), strict=True)
        assert list(held) == [(key, *row) for key, row in model.items()]


@pytest.mark.parametrize("size", [2, 5, 30])
def test_a_call_of_many_rows_loses_no_count_and_none_of_the_newest(kit, size):
    random, buffer, before = np.random.default_rng(size), ranked_by_field(kit, 12, 5), {}
    for _ in range(25):
        obs, luck = random.integers(24, size=size), random.integers(10**6, size=size)
        buffer.extend({"obs": obs, "luck": luck})
        held = dict(zip(buffer.held("obs"), buffer.held("count"), strict=True))
        offered = collections.Counter(before) + collections.Counter(obs.tolist())
        assert len(buffer) == len(held) == min(12, len(offered))
        assert held.items() <= offered.items()
        assert set(obs[-5:].tolist()) <= held.keys()
        before = held


def test_masked_rows_do_not_count(kit):
    buffer = kit.preset("lifelong", 9)
    buffer.extend({"obs": np.array([1, 1, 2, 1, 3])}, mask=np.array([1, 1, 1, 0, 0], bool))
    buffer.refresh("count")
    assert (buffer.held("obs"), buffer.held("count")) == ([1, 2], [2, 1])


def test_a_transition_merges_whatever_else_its_row_holds():
    buffer = presets.lifelong(20, time_fields=TimeFields(obs="state"))
    row = {"state": np.ones(3), "action": 1, "reward": 0.0, "next_obs": 2, "terminated": False}
    for task, change in enumerate([{}, {}, *({name: value * 0} for name, value in row.items())]):
        buffer.add({**row, **change, "task": task, "q": np.full(2, task)})
    held = buffer.contents()
    assert (held.task.tolist(), held["count"].tolist()) == ([2, 3, 5, 6], [1, 1, 1, 4])
    assert held.q[-1].tolist() == [6, 6]


def test_a_key_function_says_which_rows_are_alike(kit):
    buffer = kit.preset("lifelong", 9, key=lambda rows: {"cell": rows["obs"].floor()})
    buffer.extend({"obs": np.array([0.25, 1.5, 0.75, 1.25, 2.0])})
    assert (buffer.held("obs"), buffer.held("count")) == ([0.75, 1.25, 2.0], [2, 2, 1])


def test_a_removed_row_starts_its_count_again(kit):
    buffer = kit.preset("lifelong", 4)
    ids = buffer.extend({"obs": np.array([1, 2, 1, 3])})
    buffer.remove(ids[2:3])
    buffer.extend({"obs": np.array([1, 2, 4])})
    assert (buffer.held("obs"), buffer.held("count")) == ([3, 1, 2, 4], [1, 1, 2, 1])


def test_hashes_are_the_same_on_every_device_and_for_every_layout(kit):
    frames = torch.arange(24).reshape(4, 2, 3)
    rows = {
        "a": frames.mT,
        "b": frames[:, 0, 0] > 6,
        "c": {"x": frames.bfloat16(), "y": frames.float()},
    }
    here = Buffer(4, priorities={"hash": HashPriority()})
    for index in range(4):
        here.add(torch.utils._pytree.tree_map(lambda leaf, at=index: leaf[at].clone(), rows))
    there = kit.buffer(4, priorities={"hash": HashPriority()})
    there.extend({**rows, "c": dict(reversed(rows["c"].items()))})
    assert there.held("hash") == here.contents().hash.tolist()


def test_similar_rows_get_different_hashes():
    bits = (np.arange(2**14)[:, None] >> np.arange(14) & 1).astype(np.uint8)
    for obs in (bits, bits * np.float32(-2) + 1, np.tile(bits, 5)):
        buffer = presets.lifelong(len(obs))
        buffer.extend({"obs": obs})
        assert len(buffer) == len(obs)


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        ("ob", ValueError, "did you mean 'obs'"),
        ("text", TypeError, "give a key"),
        (lambda rows: rows["obs"].sum(), ValueError, "one value for each row"),
        (lambda rows: rows["obs"].repeat(2), ValueError, "one value for each row"),
        (3, TypeError, "key must be"),
    ],
)
def test_a_bad_key_is_named(key, error, message):
    with pytest.raises(error, match=message):
        presets.lifelong(4, key=key, fields={"text": object}).add({"obs": 1, "text": "a"})


@pytest.mark.parametrize(("alpha", "share"), [(0.5, 0.3), (1, 0), (0, 1)])
def test_replay_is_split_between_the_newest_and_the_counts(kit, alpha, share):
    buffer = kit.preset("lifelong", 9, 2, short_term_share=share, alpha=alpha)
    buffer.extend({"obs": np.repeat([0, 1, 2, 3], [16, 4, 1, 1])})
    masses = np.array([16, 4, 1, 1]) ** alpha
    expected = (1 - share) * masses / masses.sum() + share * np.array([0, 0, 0.5, 0.5])
    drawn = np.concatenate([buffer.sample(size).obs for size in [5] * 20 + [20_000]])
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / len(drawn), expected, atol=0.012)


def test_without_recent_rows_all_come_by_count(kit):
    sampler = CountSampler("count", 1, short_term=1, share=1)
    buffer = kit.buffer(4, priorities={"count": lambda rows, table: rows["obs"]}, sampler=sampler)
    buffer.remove(buffer.extend({"obs": np.array([0, 5, 7])})[2:])
    assert buffer.sample(6).obs.tolist() == [5] * 6


def test_what_was_seen_often_stays_longer():
    buffer = presets.lifelong(300, 10, seed=0)
    buffer.extend({"obs": np.concatenate([np.arange(100).repeat(20), np.arange(100, 200)])})
    buffer.extend({"obs": np.arange(200, 5000)})
    held = buffer.contents().obs
    # About 4% of the keys are high enough, and the frequent rows have had twenty tries.
    assert 45 < (held < 100).sum() < 75 and ((held >= 100) & (held < 200)).sum() < 12
