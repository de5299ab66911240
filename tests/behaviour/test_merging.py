"""Merging, against a count of what was offered and a model that takes one row at a time."""

import collections

import numpy as np
import pytest
import torch

from rlblocks import (
    Buffer,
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


def merging(kit, capacity, newest):
    """A row's rank is its own field, so it is the same however the calls are split."""
    priorities = {"hash": HashPriority("obs"), "rank": lambda rows, table: rows["luck"]}
    return kit.buffer(capacity, priorities=priorities, eviction=MergeAlike("hash", "rank", newest))


def test_a_call_keeps_its_newest_row_when_the_lowest_is_seen_again(kit):
    buffer = merging(kit, 3, 2)
    for obs in [1, 2, 3], [1, 8]:
        buffer.extend({"obs": np.array(obs), "luck": np.array(obs)})
    assert buffer.held("obs") == [3, 1, 8]


@pytest.mark.parametrize("newest", [0, 1, 2, 5])
@pytest.mark.parametrize("size", [2, 3, 7, 40])
def test_a_call_leaves_what_single_adds_would(kit, newest, size):
    random, buffer, model = np.random.default_rng(size), merging(kit, 6, newest), {}
    lucks = random.permutation(14) // 2  # with ties
    for start in range(0, 20 * size, size):
        obs = random.integers(14, size=size)
        for time, each in enumerate(obs.tolist(), start):
            model.pop(each, None)
            model[each] = time
            if len(model) > 6:
                del model[min((k for k in model if model[k] <= time - newest), key=lucks.item)]
        times = np.arange(start, start + size)
        ids = buffer.extend({"obs": obs, "luck": lucks[obs], "time": times})
        held = dict(zip(buffer.held("obs"), buffer.held("time"), strict=True))
        assert times[ids >= 0].tolist() == [time for time in held.values() if time >= start]
        if kit.on_cpu or not newest:
            assert held == model
        else:  # where the rows compete at once, only the choice among older rows may differ
            assert len(held) == len(model)
            assert {k for k in model if model[k] >= start + size - newest} <= held.keys()
            model = held
        if start % 7 == 6:
            buffer.remove(buffer.contents().ids[:2])
            model = dict(list(model.items())[2:])


STEP = {"obs": np.ones(3), "action": 1, "reward": 0.0, "next_obs": 2, "terminated": False}


@pytest.mark.parametrize("name", ["goal", "cost", "task", "truncated", "next_state"])
def test_rows_that_differ_in_any_field_stay_apart(kit, name):
    buffer = kit.preset("lifelong", 20)
    for value in [0, 1, 2, 3, 4, 0]:
        buffer.add(STEP | {name: value})
    assert (buffer.held(name), buffer.held("count")) == ([1, 2, 3, 4, 0], [1, 1, 1, 1, 2])


@pytest.mark.parametrize("options", [{"ignore": ["task", "q", "absent"]}, {"key": TimeFields()}])
def test_labels_can_be_left_out(kit, options):
    buffer = kit.preset("lifelong", 20, **options)
    for task, change in enumerate([{}, {}, *({name: value * 0} for name, value in STEP.items())]):
        row = STEP | change | {"task": task, "q": np.full(2, task)}
        buffer.add(row | {"terminated": False})
    assert (buffer.held("task"), buffer.held("count")) == ([2, 3, 5, 6], [1, 1, 1, 4])
    assert buffer.held("q")[-1] == [6, 6]


def test_ignoring_everything_or_beside_a_key_is_refused():
    with pytest.raises(ValueError, match="leaves no field"):
        presets.lifelong(4, ignore=["obs"]).add({"obs": 1})
    with pytest.raises(ValueError, match="not both"):
        presets.lifelong(4, key="obs", ignore=["task"])
    with pytest.raises(TypeError, match="ignore must be a list"):
        presets.lifelong(4, ignore="task")


@pytest.mark.parametrize("name", ["count", "hash", "random_key", "recent_steps"])
@pytest.mark.parametrize("options", [{}, {"gamma": 0.5, "n_step": 2}])
def test_a_field_named_like_a_column_is_refused(kit, name, options):
    buffer = kit.preset("lifelong", 9, **options)
    with pytest.raises(ValueError, match=f"{name!r}.*rename"):
        buffer.add(STEP | {name: 7})
    assert not len(buffer)


def test_contents_carry_their_counts_to_another_buffer(kit):
    first, second = kit.preset("lifelong", 9), kit.preset("lifelong", 9)
    first.extend({"obs": np.array([1, 2, 1, 1])})
    second.extend(first.contents())
    second.add({"obs": 2})
    assert (second.held("obs"), second.held("count")) == ([1, 2], [3, 2])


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


def test_objects_tell_rows_apart_too():
    buffer = presets.lifelong(9, fields={"note": object}, copy_objects=False)
    buffer.extend({"obs": [1, 1, 1, 1], "note": ["left", {"a": [1]}, "right", "left"]})
    buffer.add({"obs": 1, "note": {"a": [1]}})
    held = buffer.contents()
    assert (list(held.note), held["count"].tolist()) == (["right", "left", {"a": [1]}], [1, 2, 2])
    with pytest.raises(TypeError, match=r"ignore=\['note'\]"):
        buffer.add({"obs": 1, "note": lambda: 0})
