import collections

import numpy as np
import pytest
import torch

from rlblocks import SamplerWithoutReplacement, presets
from tests.behaviour.history import History
from tests.behaviour.kit import Watched, assert_frequencies


def test_uniform_draws_are_uniform_and_independent(kit):
    buffer = kit.preset("fifo", 50)
    buffer.extend({"k": np.arange(9)})
    ks = torch.cat([buffer.sample(2000).k for _ in range(5)])
    assert_frequencies(ks[::2] * 9 + ks[1::2], np.ones(81))


@pytest.mark.parametrize("name", ["reservoir", "dual_memory", "task_balanced"])
def test_a_reservoir_holds_all_history_equally(kit, name):
    buffer, kept = kit.preset(name, 100), []
    for _ in range(30):
        buffer.clear()
        buffer.extend({"k": np.arange(510), "task": np.zeros(510, int)})
        kept += [k for k in buffer.held() if k < 500]
    assert_frequencies(np.array(kept) // 10, np.ones(50))


def test_an_epoch_yields_each_row_once_in_a_new_order(kit):
    buffer = kit.buffer(64, sampler=SamplerWithoutReplacement())
    buffer.extend({"k": np.arange(23)})
    orders = [[batch.k.tolist() for batch in buffer.epoch(5)] for _ in range(2)]
    for order in orders:
        assert list(map(len, order)) == [5, 5, 5, 5, 3]
        assert sorted(np.concatenate(order)) == list(range(23))
    assert orders[0] != orders[1]
    started = buffer.sample(20).k.tolist()
    buffer.add({"k": 23})
    (rest,) = buffer.epoch(5, resume=True)
    assert sorted(started + rest.k.tolist()) == list(range(23))
    assert buffer.sample(3 * 24).k.view(3, 24).sort().values.tolist() == [list(range(24))] * 3


def test_shuffles_are_uniform(kit):
    buffer = kit.buffer(4, sampler=SamplerWithoutReplacement())
    buffer.extend({"k": np.arange(4)})
    orders = collections.Counter(map(tuple, buffer.sample(4 * 4800).k.view(-1, 4).tolist()))
    assert len(orders) == 24
    assert_frequencies(np.repeat(np.arange(24), list(orders.values())), np.ones(24))


def test_dual_memory_draws_its_parts_in_proportion(kit):
    buffer = kit.preset("dual_memory", 20, short_term=4, keep="reward", short_term_share=0.3)
    buffer.extend({"k": np.arange(3), "reward": np.ones(3)})
    assert_frequencies(buffer.sample(900).k, np.ones(3))
    buffer.extend({"k": np.arange(3, 40), "reward": (np.arange(3, 40) < 16).astype(float)})
    assert buffer.held() == [*range(16), *range(36, 40)]
    assert_frequencies(buffer.sample(9000).k, [0.7 / 16] * 16 + [0] * 20 + [0.3 / 4] * 4)
    assert 70 < sum(buffer.sample(1).k.item() >= 36 for _ in range(300)) < 110


def test_dual_memory_ranks_by_the_return_and_by_the_error_on_arrival(kit):
    rows = {"k": np.arange(8), "reward": [0.0, 0, -8, 0, 0, 0, 0, 1], "obs": np.zeros(8)}
    rows |= {"next_obs": np.zeros(8), "terminated": np.isin(rows["k"], [2, 7])}
    rows["truncated"] = np.zeros(8, bool)
    buffer = kit.preset("dual_memory", 4, short_term=1, keep="return", gamma=0.5)
    buffer.extend(rows)
    assert buffer.held("return") == [-2, -4, -8, 1] and buffer.held("abs_return") == [2, 4, 8, 1]
    buffer = kit.preset("dual_memory", 3, short_term=1, keep=lambda rows, _: -rows["k"])
    buffer.extend(rows)
    assert buffer.held() == [0, 1, 7]


def test_tasks_share_the_memory_and_may_return(kit):
    buffer = kit.preset("task_balanced", 100)
    shares = []
    for task, count in [(7, 1000), (-1, 60), (3, 10), (7, 500), (3, 100)]:
        buffer.extend({"task": np.full(count, task)})
        shares.append(collections.Counter(buffer.held("task")))
    assert shares[1] == {7: 50, -1: 50}
    assert shares[2] == shares[3] == {7: 45, -1: 45, 3: 10}
    assert shares[4] == {7: 33, -1: 34, 3: 33}
    assert "-1: 34 (34%)" in buffer.describe()


def test_sampling_by_task_is_equal_by_task_and_uniform_within(kit):
    buffer = kit.preset("task_balanced", 400, by="task")
    tasks = np.random.default_rng(0).choice([5, 2, 9], 200, p=[0.8, 0.15, 0.05])
    buffer.extend({"k": np.arange(200), "task": tasks})
    assert_frequencies(buffer.sample(30_000).k, 1 / np.bincount(tasks)[tasks])


def test_too_many_tasks(kit):
    buffer = kit.preset("task_balanced", 10, max_tasks=2)
    with kit.reports(buffer, "max_tasks=2", "1 rows had a task beyond"):
        buffer.extend({"task": [1, 2, 3]})
    assert len(buffer) == (0 if kit.on_cpu else 2)


def test_an_empty_buffer(kit):
    buffer = kit.preset("prioritized", 4)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    buffer.add({"k": 0})
    assert buffer.can_sample(1) and not buffer.can_sample(2)
    buffer.clear()
    with kit.reports(buffer, "empty", "1 samples were taken when nothing"):
        batch = buffer.sample(3)
        assert batch.weights.tolist() == [0] * 3 and batch.ids.tolist() == [-1] * 3


def test_a_buffer_owns_its_random_state(kit):
    def run(seed):
        buffer = kit.preset("reservoir", 10, seed=seed)
        buffer.extend({"k": np.arange(100)})
        return buffer.sample(20).k.tolist()

    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    assert run(1) == run(1) != run(2)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])
    runs = [run(None) for seed in (3, 3, 4) if torch.manual_seed(seed)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize("name", sorted({*presets.__all__} - {"hindsight"}))
def test_every_back_end_and_device_gives_the_same_batches(kit, name):
    options = {"length": 3, "ends": "avoid"} if "slices" in name else {"gamma": 0.5, "n_step": 2}
    options |= {"by": "episode"} if name == "slices" else {}
    ours = kit.preset(name, 50, max_streams=4, **options)
    reference = Watched(getattr(presets, name)(50, seed=0, backend="torch", **options), "cpu")
    runs = []
    for buffer in (ours, reference):
        history, run = History(1, streams=2), []
        for _ in range(5):
            history.feed(buffer, calls=2)
            batch = buffer.sample(16)
            if "surprise" in buffer.columns:
                buffer.update_items(batch.ids, {"surprise": batch.k % 3})
            run.append((batch.k.tolist(), batch.weights.mul(1e4).round().tolist()))
        runs.append(run)
    assert runs[0] == runs[1]
