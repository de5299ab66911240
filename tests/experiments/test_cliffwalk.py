import numpy as np

from benchmarks.cliffwalk import transitions, true_values, updates_to_converge


def test_the_memory_holds_every_action_sequence_and_one_reward():
    rows = transitions(5, np.random.default_rng(0))
    assert np.bincount(rows["obs"]).tolist() == [32, 16, 8, 4, 2]
    assert (rows["done"].sum(), rows["reward"].sum()) == (32, 1)
    values = np.vstack([true_values(5), [0, 0]])
    targets = rows["reward"] + 0.8 * ~rows["done"] * values[rows["obs"] + 1].max(axis=1)
    np.testing.assert_allclose(values[rows["obs"], rows["action"]], targets)


def test_prioritized_replay_needs_far_fewer_updates():
    uniform, prioritized = (
        np.median([updates_to_converge(name, 8, seed) for seed in range(3)])
        for name in ("uniform", "prioritized")
    )
    assert uniform > 3 * prioritized
