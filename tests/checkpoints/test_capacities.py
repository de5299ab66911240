"""Loading into another capacity."""

import copy

import pytest
import torch

import rlblocks as rl
from rlblocks import CheckpointError, presets
from rlblocks.checkpoint import placement
from tests.checkpoints.raw import assert_same
from tests.checkpoints.runs import INDEXED, KINDS, Run, both_backends, build, held, started


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("rlblocks.checkpoint.rows.CHUNK_BYTES", 100)
    monkeypatch.setattr(placement, "_ROWS_AT_ONCE", 13)


@pytest.fixture
def move(tmp_path):
    def move(source, target):
        source.save(tmp_path / "buffer.ckpt")
        target.load(tmp_path / "buffer.ckpt")
        return target

    return move


def by_age(buffer):
    """Each held row's fields and priorities, by its age.

    Steps that are counted within the short-term memory follow its size; see test_frequencies.py.
    """
    fields = held(buffer)["fields"]
    fields = {name: fields[name] for name in fields if name not in ("merged_steps", "recent_steps")}
    leaves = torch.utils._pytree.tree_leaves(fields)
    return {age: [x[i].tolist() for x in leaves] for i, age in enumerate(buffer.ages().tolist())}


@pytest.mark.parametrize("capacity", [18, 60])
@pytest.mark.parametrize("kind", KINDS)
def test_rows_stay_whole_and_the_result_is_a_sound_buffer(move, kind, capacity):
    buffer, run = started(kind)
    loaded = move(buffer, build(kind, capacity))
    before, after = by_age(buffer), by_age(loaded)
    assert len(loaded.table) == min(capacity, 36)
    assert after == (before if capacity > 36 else {age: before[age] for age in after})
    # Another load checks every invariant, and builds the indexes anew.
    run.play(loaded, 15)
    again = move(loaded, build(kind, capacity))
    assert_same(copy.deepcopy(run).play(again, 15), run.play(loaded, 15))


@both_backends
@pytest.mark.parametrize("kind", ["fifo n_step", "prioritized n_step frames", "slices by episode"])
def test_a_smaller_ring_is_as_if_it_had_always_been_smaller(move, kind, backend):
    large, small, run = build(kind, 50, backend=backend), build(kind, 23, backend=backend), Run()
    for rows in (run.steps(30) for _ in range(3)):
        large.extend(*rows), small.extend(*rows)
    loaded = move(large, build(kind, 23, backend=backend))
    for rows in (run.steps(3) for _ in range(4)):
        for buffer in (loaded, small):
            buffer.end_episode(1)
            buffer.extend(*rows)
        assert by_age(loaded) == by_age(small)
        assert drawn(loaded) == drawn(small)


def drawn(buffer):
    batch = buffer.sample(600)
    parts = [batch[name].reshape(600, -1) for name in ("obs", "next_obs", "reward", "truncated")]
    return set(map(tuple, torch.cat(parts, 1).tolist()))


@pytest.mark.parametrize("capacity", [3, 20])
@pytest.mark.parametrize("preset", [presets.fifo, presets.surprise])
def test_a_cut_still_finds_each_streams_newest_row(move, preset, capacity):
    buffer = preset(8)
    buffer.extend({"k": range(11), "truncated": [False] * 11}, streams=[0] * 9 + [1, 2])
    loaded = move(buffer, preset(capacity))
    loaded.end_episode([0, 2])
    rows = loaded.contents()
    assert rows.k[rows.truncated].tolist() == [8, 10]


@both_backends
def test_the_lowest_leave_by_their_present_priority(move, backend):
    buffer, surprise = presets.surprise(100), torch.arange(100) * 37 % 100
    buffer.update_items(buffer.extend({"k": range(100)}), {"surprise": surprise})
    loaded = move(buffer, presets.surprise(30, backend=backend))
    assert loaded.contents().k.tolist() == (surprise >= 70).nonzero().flatten().tolist()
    loaded.add({"k": 100})
    assert loaded.contents().surprise[-1] == 99


def test_the_short_term_memory_is_kept(move):
    buffer = presets.dual_memory(100, keep="reward")
    buffer.extend({"reward": range(500, 0, -1)})
    loaded = move(buffer, presets.dual_memory(20, keep="reward"))
    assert loaded.contents().reward.tolist() == [*range(500, 482, -1), 2, 1]


def test_a_longer_short_term_memory_fills_up(move):
    buffer = presets.dual_memory(20, keep="reward")
    buffer.extend({"reward": range(500, 400, -1)})
    loaded = move(buffer, presets.dual_memory(100, keep="reward"))
    for reward in range(400, 200, -1):
        loaded.add({"reward": reward})
    rewards = loaded.contents().reward.tolist()
    assert rewards == [*range(500, 482, -1), *range(402, 330, -1), *range(210, 200, -1)]


def test_tasks_are_balanced_anew(move):
    buffer = presets.task_balanced(100, seed=0)
    buffer.extend({"task": [0] * 500 + [1] * 60 + [2] * 4})
    loaded = move(buffer, presets.task_balanced(30))
    assert loaded.contents().task.bincount().tolist() == [13, 13, 4]
    with pytest.raises(CheckpointError, match="3 tasks; raise max_tasks"):
        move(buffer, presets.task_balanced(100, max_tasks=2))
    assert len(move(buffer, presets.task_balanced(100, max_tasks=3))) == 100


def test_a_smaller_reservoir_stays_uniform_over_all_history(monkeypatch):
    monkeypatch.undo()
    buffer, loaded = presets.reservoir(8000, seed=0), presets.reservoir(2000)
    buffer.extend({"k": torch.arange(20_000)})
    loaded.load_state_dict(buffer.state_dict())
    loaded.extend({"k": torch.arange(20_000, 40_000)})
    counts = (loaded.contents().k // 4000).bincount()
    assert ((counts - 200) ** 2 / 200).sum() < 27.9  # chi-squared, 9 degrees, p = 0.001


def test_a_users_policy_chooses_by_any_field(move):
    def even_only(rows, table):
        return torch.where(rows["k"] % 2 == 0, rows["info"]["slot"] % table.capacity, -1)

    buffer, k = rl.Buffer(40, eviction=even_only), torch.arange(0, 80, 2)
    buffer.update_items(buffer.extend({"k": k, "info": {"slot": k // 4}}), {"k": k // 2})
    assert move(buffer, rl.Buffer(5, eviction=even_only)).contents().k.tolist() == [
        *range(30, 40, 2)
    ]


@pytest.mark.parametrize("capacity", [18, 60])
@pytest.mark.parametrize("kind", INDEXED)
def test_earlier_ids_of_both_buffers_are_stale(move, kind, capacity):
    buffer, target = started(kind, 20)[0], started(kind, capacity=capacity)[0]
    earlier = torch.cat([buffer.contents().ids, target.contents().ids])
    before = held(move(buffer, target))
    target.update_items(earlier, {"reward": torch.full(earlier.shape, 999.0)})
    assert_same(held(target), before)


def test_an_epoch_starts_afresh(move):
    buffer = build("epochs", 20)
    buffer.extend({"k": range(20)})
    buffer.sample(5)
    batches = move(buffer, build("epochs", 30)).epoch(30, resume=True)
    assert sorted(next(batches).k.tolist()) == list(range(20))
