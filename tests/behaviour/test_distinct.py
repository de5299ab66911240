"""With `replace=False`, no row comes twice in one batch."""

import itertools

import numpy as np
import pytest

import rlblocks as rl
from tests.behaviour.kit import assert_frequencies, walk

SAMPLERS = {
    "uniform": lambda: rl.UniformSampler(replace=False),
    "prioritized": lambda: rl.PrioritizedSampler("p", 1, 1, 0, replace=False),
}


def holding(kit, priorities, sampler="prioritized", capacity=50, **options):
    sampler = SAMPLERS[sampler]() if isinstance(sampler, str) else sampler
    buffer = kit.buffer(
        capacity, priorities={"p": rl.SurprisePriority()}, sampler=sampler, **options
    )
    return buffer, buffer.extend(walk(len(priorities), episode=99) | {"p": np.array(priorities)})


def draws(kit, most):
    return most if kit.on_cpu else most // 5


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("capacity", [12, 500])
@pytest.mark.parametrize("skew", [1.0, 1e6])
def test_a_batch_can_hold_every_drawable_row_and_no_more(kit, sampler, capacity, skew):
    buffer, ids = holding(kit, skew ** np.arange(12), sampler, capacity, readers=[rl.NStep(3, 1)])
    buffer.remove(ids[:1])
    batch = buffer.sample(9)
    assert sorted(batch.k.tolist()) == list(range(1, 10)) and batch.weights.eq(1).all()
    assert all(len(set(row)) == 5 for row in buffer.sample(5, batches=5).k.tolist())
    with kit.reports(buffer, "10 rows with replace=False, as at most 9", "slot"):
        assert sorted(buffer.sample(10).weights.tolist()) == [0] + [1] * 9
    with pytest.raises(ValueError, match="replace=False"):
        buffer.sample(capacity + 1)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_full_table_is_drawn_whole(kit, sampler):
    buffer, _ = holding(kit, [1.0, 2, 3], sampler, 3)
    assert sorted(buffer.sample(3).k.tolist()) == [0, 1, 2]


@pytest.mark.parametrize(
    ("sampler", "masses"),
    [("uniform", [1.0] * 4), ("prioritized", [1.0, 2, 3, 9]), ("prioritized", [1.0, 2, 3, 60])],
)
def test_each_next_row_is_drawn_from_the_rest_and_the_order_is_fair(kit, sampler, masses):
    buffer, _ = holding(kit, masses, sampler, 20)
    p, expected = np.array(masses) / sum(masses), np.zeros((4, 4))
    for first, second in itertools.permutations(range(4), 2):
        expected[first, second] = p[first] * p[second] / (1 - p[first])
    k = buffer.sample(2, batches=draws(kit, 1000)).k
    assert_frequencies(4 * k[:, 0] + k[:, 1], (expected + expected.T).ravel())


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_the_weights_undo_the_chance_of_being_in_the_batch(kit, normalize):
    """Nearly all of the 20 heavy rows come in every batch, far less often than their masses say."""
    sampler = rl.PrioritizedSampler("p", 1, 1, 0, normalize, replace=False)
    buffer, _ = holding(kit, [100.0] * 20 + [1.0] * 180, sampler, 200)
    batch = buffer.sample(50, batches=30)
    assert batch.weights[batch.k < 20].sum() / batch.weights.sum() == pytest.approx(0.1, abs=0.012)
    assert batch.weights.max() == 1


def test_rows_without_mass_are_drawn_only_if_all_are(kit):
    buffer, ids = holding(kit, [0.0, 5, 0, 1])
    assert sorted(buffer.sample(2).k.tolist()) == [1, 3]
    with kit.reports(buffer, "at most 2", "slot"):
        buffer.sample(3)
    buffer.update_items(ids, {"p": np.zeros(4)})
    assert sorted(buffer.sample(4).k.tolist()) == [0, 1, 2, 3]


def test_a_small_part_of_a_batch_has_no_row_twice(kit):
    sampler = rl.MixedSampler([SAMPLERS["prioritized"](), SAMPLERS["uniform"]()])
    batch = holding(kit, [1.0, 2, 30], sampler)[0].sample(6)
    assert batch.k.view(2, 3).sort().values.tolist() == [[0, 1, 2]] * 2
    assert batch.weights.tolist() == pytest.approx([1] * 6)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_cpu_takes_no_pass(sampler, monkeypatch):
    monkeypatch.setattr("rlblocks.blocks.samplers._race", None)
    buffer = rl.Buffer(
        5000, priorities={"p": rl.RandomPriority()}, sampler=SAMPLERS[sampler](), seed=0
    )
    buffer.extend({"k": np.arange(5000)})
    assert len(buffer.sample(256).k.unique()) == 256


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_loaded_buffer_draws_the_same_distinct_rows(kit, sampler):
    (saved, _), (loaded, _) = (
        holding(kit, np.arange(1.0, 13), sampler),
        holding(kit, [1.0], sampler),
    )
    saved.sample(5)
    loaded.load_state_dict(saved.state_dict())
    drawn = loaded.sample(9).k.tolist()
    assert drawn == saved.sample(9).k.tolist() and len(set(drawn)) == 9
