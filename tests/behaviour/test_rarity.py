"""`table.rarity` and `rows.hashes`, against their definitions."""

import numpy as np
import pytest
import torch

from rlblocks import Buffer, CoveragePriority, FrameStack, HashPriority


def by_definition(new, held, capacity):
    """For a table that is compared whole. `new` is `None` for a refresh."""
    rows, scores = held if new is None else np.concatenate([held, new]), []
    distances = np.linalg.norm(rows[:, None].astype("d") - rows, axis=2)
    probed = distances[[int(np.ceil((k + 0.5) / 16 * len(rows))) - 1 for k in range(16)]]
    usual = sorted(min(each[each > 0], default=np.inf) for each in probed)[8]
    radius = max(np.clip(usual, 0.1 * probed.mean(), 0.3 * probed.mean()), 1e-15)
    scale = capacity / max(len(rows) - 1, 1)
    for own in distances if new is None else distances[len(held) :]:
        near = (1 / (1 + (own[own > 0] / radius) ** 16)).sum()
        scores.append(1 / ((1 + scale * ((own == 0).sum() - 1)) * (1 + scale * near)))
    return scores


@pytest.mark.parametrize("length", [1, 4, 7, 300])
def test_scores_follow_the_definition_as_rows_come_and_go(kit, length):
    random, scored = np.random.default_rng(length), []

    def assigner(rows, table):
        scored.append(table.rarity(rows, "obs"))
        return scored[-1]

    buffer = kit.buffer(24, priorities={"c": assigner})
    centres = random.normal(size=(4, length)) * 5
    pool = (centres[np.arange(30) % 4] + random.normal(size=(30, length))).astype("f")
    held = pool[:0]
    for count in 1, 9, 1, 13, 8, 8, 3:
        new = pool[random.integers(30, size=count)]
        ids = buffer.extend({"obs": new})
        np.testing.assert_allclose(scored[-1].cpu(), by_definition(new, held, 24), rtol=2e-2)
        if count == 8:
            buffer.remove(ids[:3])
        held = buffer.table["obs"].cpu()[buffer.table.held.cpu()].numpy()
    buffer.refresh("c")
    scores = buffer.table["c"].cpu()[buffer.table.held.cpu()]
    np.testing.assert_allclose(scores, by_definition(None, held, 24), rtol=2e-2)


@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_sample_gives_the_same_scores_on_every_back_end(kit, count):
    priorities = {"c": CoveragePriority(["obs", "action"], max_compared=16)}
    buffers = (
        kit.buffer(90, priorities=priorities),
        Buffer(90, priorities=priorities, seed=0, backend="torch"),
    )
    random = np.random.default_rng(0)
    for _ in range(120 // count):
        rows = {
            "obs": {"cell": random.integers(9, size=(count, 2))},
            "action": random.random(count) < 0.5,
        }
        for buffer in buffers:
            buffer.extend(rows)
    np.testing.assert_allclose(buffers[0].held("c"), buffers[1].contents().c, rtol=1e-3)


def test_many_twins_are_all_counted_and_removed_ones_are_not(kit):
    buffer = kit.preset("coverage", 100)
    buffer.remove(buffer.extend({"obs": np.arange(90.0) // 60 * 100})[:10])
    buffer.refresh("coverage")
    twins = np.repeat([49, 29], [50, 30])
    np.testing.assert_allclose(buffer.held("coverage"), 1 / (1 + twins * 100 / 79), rtol=1e-4)


def test_a_row_that_a_cut_changes_is_no_longer_a_twin(kit):
    buffer = kit.preset("coverage", 5, ["obs", "truncated"])
    buffer.extend({"obs": np.zeros(5), "truncated": np.zeros(5, bool)})
    buffer.end_episode()
    buffer.refresh("coverage")
    np.testing.assert_allclose(buffer.held("coverage"), [1 / (1 + 3 * 5 / 4)] * 4 + [1], rtol=1e-4)


def test_frames_that_are_stored_once_find_their_twins(kit):
    options = {"priorities": {"c": CoveragePriority()}, "readers": [FrameStack(2)], "join": "read"}
    buffer, frames = kit.buffer(7, **options), np.array([0.0, 10, 20, 10, 30, 40, 50])
    flags = dict.fromkeys(["terminated", "truncated"], np.zeros(6, bool))
    buffer.extend({"obs": frames[:-1], "next_obs": frames[1:], **flags})
    buffer.refresh("c")
    scores = np.array(buffer.held("c"))
    assert scores[1] == scores[3] < 0.6 * scores[[2, 4, 5]].min()


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_distance_that_is_not_finite_is_refused(kit, bad):
    buffer = kit.preset("coverage", 50)
    buffer.extend({"obs": np.arange(40, dtype="f")})
    with kit.reports(buffer, "needs finite distances", "priorities that were NaN"):
        buffer.extend({"obs": np.array([bad], "f")})
    assert not kit.on_cpu or len(buffer) == 40


@pytest.mark.parametrize(
    ("embedding", "error", "message"),
    [
        (lambda obs: obs[:1], ValueError, "one value for each row, got 1 for 3"),
        (lambda obs: obs[:, None].expand(-1, len(obs)), ValueError, "a vector of one length"),
        (lambda obs: obs.sum(), ValueError, "one value for each row"),
        (lambda obs: "text", TypeError, "compares numbers"),
    ],
)
def test_an_embedding_that_gives_no_vectors_is_refused(kit, embedding, error, message):
    buffer = kit.buffer(9, priorities={"c": CoveragePriority(embedding=embedding)})
    with pytest.raises(error, match=message):
        buffer.extend({"obs": np.arange(3.0)})
    assert len(buffer) == 0


def test_objects_are_compared_by_their_embedding(kit):
    def embedding(words):
        return torch.tensor([len(word or "") for word in words])

    if not kit.on_cpu:
        pytest.skip("objects live on the host")
    buffer = Buffer(
        4,
        priorities={"c": CoveragePriority("word", embedding)},
        fields={"word": object},
        **kit.options,
    )
    buffer.extend({"word": ["a", "b", "a", "a longer one"]})
    np.testing.assert_allclose(buffer.contents().c, [3 / 11] * 3 + [1], atol=1e-3)


@pytest.mark.parametrize("single", [False, True])
def test_rows_hash_as_their_tensors_do_however_they_are_laid_out(kit, single):
    def assigner(rows, table):
        tensors = rows["x"], rows["nest"]["a"], rows["nest"]["b"], rows["flag"]
        return rows.hashes("x", "nest", "flag") - table.hashes(*tensors)

    buffer = kit.buffer(9, priorities={"difference": assigner})
    numbers = np.arange(24, dtype="f").reshape(4, 6)
    for x in numbers[:, :3].copy(), numbers[:, ::2], torch.tensor(numbers[:, 3:]):
        rows = {"x": x, "nest": {"b": numbers[:, 0], "a": np.arange(4)}, "flag": np.arange(4) > 1}
        if single:
            buffer.add({"x": x[1], "nest": {"b": 0.5, "a": 3}, "flag": True})
        else:
            buffer.extend(rows)
    buffer.refresh("difference", buffer.contents().ids[:1])
    assert set(buffer.held("difference")) == {0}


@pytest.mark.parametrize("names", [("bin",), ("obs", "bin"), ("parts",), ("odd", "obs")])
def test_a_hash_is_the_same_of_rows_and_of_a_mapping(kit, names):
    def difference(rows, table):
        block = HashPriority(names)
        return block(rows, table) - block({name: rows[name] for name in names}, table)

    priorities = {"bin": lambda rows, table: rows["obs"].round(), "difference": difference}
    buffer, obs = kit.buffer(9, priorities=priorities), np.arange(3) / 2
    odd = {"a": obs, "a b": obs + 1}
    buffer.extend({"obs": obs, "parts": tuple(obs + k for k in range(12)), "odd": odd})
    assert buffer.held("difference") == [0, 0, 0]
