import copy
import pickle

import numpy as np
import pytest
import torch

from rlblocks import (
    Batch,
    Buffer,
    NStep,
    PrioritizedSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    SurprisePriority,
    presets,
)
from rlblocks.mix import Mix
from tests.behaviour.kit import walk


def filled(preset, start, count, **options):
    buffer = preset(count, seed=start, **options)
    buffer.extend({"x": torch.arange(start, start + count)})
    return buffer


class Naive:
    """A user's buffer that knows nothing of -1."""

    def __init__(self, start, count):
        self.x = np.arange(start, start + count)
        self.surprise = np.zeros(count)
        self.random = np.random.default_rng(0)

    def sample(self, batch_size):
        ids = self.random.integers(len(self.x), size=batch_size)
        return Batch({"x": torch.from_numpy(self.x[ids])}, ids, np.ones(batch_size))

    def update_items(self, ids, values):
        self.surprise[np.asarray(ids)] = np.asarray(values["surprise"])


class Fixed:
    def __init__(self, batch):
        self.batch, self.updates = batch, []

    def sample(self, batch_size):
        return self.batch

    def update_items(self, ids, values):
        self.updates.append((ids, values))


def test_whole_shares_are_exact_in_every_batch():
    mix = Mix([filled(presets.fifo, 0, 5), filled(presets.fifo, 100, 50)], [3, 7], seed=0)
    for _ in range(50):
        batch = mix.sample(10)
        assert (batch.x >= 100).tolist() == [False] * 3 + [True] * 7
        assert mix.source(batch.ids).tolist() == [0] * 3 + [1] * 7
        assert batch.weights.tolist() == [1] * 10


def test_other_shares_are_exact_on_average():
    shares = [0.05, 0, 0.6, 0.35]
    mix = Mix([filled(presets.fifo, 100 * i, 4) for i in range(4)], shares, seed=0)
    counts = torch.stack([(mix.sample(3).x // 100).bincount(minlength=4) for _ in range(2000)])
    expected = 3 * torch.tensor(shares)
    assert ((counts - expected).abs() < 1).all()
    torch.testing.assert_close(counts.float().mean(0), expected, atol=0.04, rtol=0)


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
@pytest.mark.parametrize("loss_shares", [None, (0.9, 0.1)])
def test_the_weighted_mean_is_that_of_uniform_parts_in_their_shares(normalize, loss_shares):
    sampler = PrioritizedSampler("surprise", 1, 1, 0, normalize=normalize)
    skewed = Buffer(20, priorities={"surprise": SurprisePriority()}, sampler=sampler, seed=0)
    skewed.extend({"x": torch.arange(20), "surprise": torch.arange(1.0, 21)})
    mix = Mix([skewed, filled(presets.fifo, 100, 5)], [1, 3], loss_shares=loss_shares, seed=0)
    batch = mix.sample(40_000)
    first, second = loss_shares or (0.25, 0.75)
    mean = (batch.weights * batch.x).sum() / batch.weights.sum()
    assert mean.item() == pytest.approx(first * 9.5 + second * 102, abs=0.03)
    assert batch.weights.max() == 1
    assert batch.weights.dtype == torch.float32


def test_a_mix_of_one_buffer_is_that_buffer():
    buffer = presets.prioritized(20, seed=0)
    buffer.extend({"x": torch.arange(20), "surprise": torch.arange(1.0, 21)})
    ours, theirs = Mix([copy.deepcopy(buffer)]).sample(16), buffer.sample(16)
    assert torch.equal(ours.ids, theirs.ids)
    torch.testing.assert_close(ours.weights, theirs.weights)


@pytest.mark.parametrize(
    "given",
    [
        lambda v: v,
        lambda v: v.numpy(),
        lambda v: v.tolist(),
        lambda v: tuple(v.tolist()),
        lambda v: v[:, None].requires_grad_(),
    ],
)
def test_updates_reach_their_own_rows_only(given):
    first, last = filled(presets.prioritized, 0, 30), filled(presets.surprise, 200, 30)
    mix = Mix([first, filled(presets.fifo, 100, 30), last], seed=0)
    batch = mix.sample(30)
    mix.update_items(batch.ids, {"surprise": given(batch.x + 2.0)})
    for held in first.contents(), last.contents():
        drawn = torch.isin(held.x, batch.x)
        assert 0 < drawn.sum() < 30
        assert torch.equal(held.surprise, torch.where(drawn, held.x + 2.0, 1).double())


def test_a_users_buffer_sees_only_its_own_ids():
    naive = Naive(100, 1000)
    mix = Mix([filled(presets.fifo, 0, 8), naive], seed=0)
    batch = mix.sample(8)
    mix.update_items([*batch.ids.tolist(), -1], {"surprise": [*batch.x.tolist(), 5]})
    assert np.array_equal(naive.surprise, np.where(np.isin(naive.x, batch.x), naive.x, 0))


def test_stale_ids_are_skipped_and_the_last_duplicate_wins():
    old, new = filled(presets.prioritized, 0, 1), filled(presets.prioritized, 100, 1)
    mix = Mix([old, new], seed=0)
    ids = mix.sample(4).ids
    new.add({"x": 7})
    mix.update_items(ids, {"surprise": [2.0, 3.0, 4.0, 5.0]})
    assert (old.contents().surprise.item(), new.contents().surprise.item()) == (3, 1)
    mix.update_items(ids[0], {"surprise": 9.0})
    mix.update_items([], {"surprise": []})
    assert old.contents().surprise.item() == 9


def test_nested_fields_objects_and_mixes_of_mixes():
    buffers = [presets.fifo(1, fields={"note": object}, seed=0) for _ in range(3)]
    for i, buffer in enumerate(buffers):
        buffer.add({"obs": {"pair": (i, [i, i])}, "note": f"n{i}"})
    mix = Mix([Mix(buffers[:2], seed=0), buffers[2]], [2, 1], seed=0)
    batch = mix.sample(3)
    assert batch.obs["pair"][1].tolist() == [[0, 0], [1, 1], [2, 2]]
    assert batch.note.tolist() == ["n0", "n1", "n2"]
    pair = (batch.obs["pair"][0] + 10, batch.obs["pair"][1])
    mix.update_items(batch.ids, {"obs": {"pair": pair}, "note": ["a", "b", "c"]})
    assert [b.contents().obs["pair"][0].item() for b in buffers] == [10, 11, 12]
    assert [b.contents().note[0] for b in buffers] == ["a", "b", "c"]


@pytest.mark.parametrize("each_step", [False, True])
def test_slices(each_step):
    buffers = [presets.prioritized_slices(8, 3, ends="pad_short", seed=0) for _ in range(2)]
    for buffer, x in zip(buffers, [torch.arange(3), torch.arange(10, 12)], strict=True):
        buffer.extend({"x": x, "terminated": x == x[-1], "truncated": x < 0})
    mix = Mix(buffers, seed=0)
    batch = mix.sample(2)
    assert mix.source(batch.ids).tolist() == [[0, 0, 0], [1, 1, -1]]
    assert batch.weights.shape == (2,)
    mix.update_items(batch.ids, {"surprise": batch.x + 5.0 if each_step else [2.0, 3.0]})
    expected = [[5, 6, 7], [15, 16]] if each_step else [[2, 1, 1], [3, 1]]
    assert [buffer.contents().surprise.tolist() for buffer in buffers] == expected


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"surprise": [2.0, float("nan")]}, ValueError, "finite"),
        ({"surprise": [2.0, -1.0]}, ValueError, "not negative"),
        ({"surprise": [2.0, 2.0], "x": [1, 0.5]}, ValueError, "cannot hold 0.5"),
        ({"surprise": [2.0]}, ValueError, "'surprise' must have 2 rows, got 1"),
        ({"surprise": 2.0}, ValueError, "got a single value"),
        ({"suprise": [2.0, 2.0]}, ValueError, "did you mean 'surprise'"),
        ([2.0, 2.0], TypeError, "must map names"),
    ],
)
def test_a_refused_update_changes_no_buffer(values, error, message):
    mix = Mix([filled(presets.surprise, 0, 1), filled(presets.prioritized, 100, 1)], seed=0)
    with pytest.raises(error, match=message):
        mix.update_items(mix.sample(2).ids, values)
    assert [buffer.contents().surprise.item() for buffer in mix.buffers] == [1, 1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"x": 1, "y": 1}, r"'y' is missing in buffers\[0\]"),
        ({"x": 1.0}, r"'x' is torch.int64\[\] on cpu in buffers\[0\], but torch.float32"),
        ({"x": [1, 2]}, r"but torch.int64\[2\] on cpu in buffers\[1\]"),
    ],
)
def test_batches_that_differ_are_refused(row, message):
    other = presets.fifo(1)
    other.add(row)
    with pytest.raises(ValueError, match=message):
        Mix([filled(presets.fifo, 0, 1), other]).sample(2)


def test_bad_arguments():
    one = filled(presets.fifo, 0, 1)
    huge = Fixed(Batch({"x": torch.tensor([1])}, torch.tensor([2**62]), torch.ones(1)))
    for call, error, message in [
        (lambda: Mix([]), ValueError, "at least one"),
        (lambda: Mix(one), TypeError, "list of buffers"),
        (lambda: Mix([one, 3]), TypeError, r"buffers\[1\] must have sample"),
        (lambda: Mix([one], 0.5), TypeError, "one number a buffer"),
        (lambda: Mix([one], [1, 1]), ValueError, "must be 1 numbers"),
        (lambda: Mix([one], [0]), ValueError, "not all 0"),
        (lambda: Mix([one, one], [2, -1]), ValueError, r"shares\[1\]"),
        (lambda: Mix([one]).sample(0), ValueError, "batch_size"),
        (lambda: Mix([Fixed({})]).sample(1), TypeError, "must return a Batch"),
        (lambda: Mix([huge]).sample(2), ValueError, "asked for 2 rows"),
        (lambda: Mix([one, huge]).sample(2), OverflowError, "int64"),
        (lambda: Mix([one]).update_items([-2], {"x": [1]}), ValueError, "id -2"),
        (lambda: Mix([one]).update_items([0.5], {"x": [1]}), TypeError, "integers"),
        (lambda: Mix([one]).load_state_dict({}), ValueError, "keys"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_an_empty_buffer_is_named_unless_its_share_is_zero():
    mix = Mix([filled(presets.fifo, 0, 4), presets.fifo(4)], seed=0)
    assert not mix.can_sample(2)
    with pytest.raises(ValueError, match=r"buffers\[1\] of the mix: .*empty"):
        mix.sample(2)
    mix.shares = [1, 0]
    assert mix.can_sample(4)
    assert not mix.can_sample(5)
    assert len(mix.sample(4)) == 4


def test_it_owns_its_random_state():
    def build(seed):
        return Mix([filled(presets.fifo, 0, 1), filled(presets.fifo, 100, 1)], [1, 2], seed=seed)

    def draws(mix):
        return [mix.sample(1).x.item() for _ in range(40)]

    before, mix, resumed = torch.get_rng_state(), build(0), build(1)
    assert draws(mix) == draws(build(0)) != draws(resumed)
    resumed.load_state_dict(mix.state_dict())
    assert draws(pickle.loads(pickle.dumps(mix))) == draws(resumed) == draws(mix)
    assert torch.equal(before, torch.get_rng_state())


def test_off_the_cpu_no_value_is_read():
    """Meta tensors have no values, so any read raises."""

    def part():
        ids = torch.zeros(4, 3, dtype=torch.int64, device="meta")
        return Fixed(Batch({"x": ids.float()}, ids, torch.ones(4, device="meta")))

    mix = Mix([part(), part()], seed=0)
    batch = mix.sample(8)
    mix.update_items(batch.ids, {"surprise": batch.weights})
    assert [buffer.updates[0][0].shape for buffer in mix.buffers] == [(8, 3)] * 2


def test_weights_of_zero_stay_zero():
    void = Fixed(Batch({"x": torch.tensor([0])}, torch.tensor([-1]), torch.zeros(1)))
    batch = Mix([void, filled(presets.fifo, 0, 1)]).sample(2)
    assert (batch.weights.tolist(), batch.ids.tolist()) == ([0, 1], [-1, 1])
    assert Mix([void]).sample(1).weights.tolist() == [0]


def three_parts():
    return [filled(presets.prioritized, 0, 6), presets.fifo(3), filled(presets.surprise, 100, 6)]


def test_get_keeps_the_order_and_zeros_what_has_left():
    mix = Mix(three_parts(), [1, 0, 1], seed=0)
    drawn = mix.sample(12)[torch.randperm(12, generator=torch.Generator().manual_seed(0))]
    mix.buffers[0].extend({"x": [7, 8, 9]})
    got, held = mix.get([*drawn.ids.tolist(), -1]), drawn.x >= 3
    assert 0 < held.sum() < 12
    assert got.x.tolist() == [*(drawn.x * held).tolist(), 0]
    assert got.ids.tolist() == [*drawn.ids.where(held, -1).tolist(), -1]
    assert got.weights.tolist() == [*held.tolist(), 0]
    assert (mix.get([-1]).ids.tolist(), len(mix.get([]))) == ([-1], 0)


def test_get_reads_slices_through_a_mix_of_mixes():
    buffers = [presets.slices(8, 3, ends="pad_short", seed=0) for _ in range(3)]
    for number, buffer in enumerate(buffers):
        x = torch.arange(2 + number) + 10 * number
        buffer.extend({"x": x, "terminated": x == x[-1], "truncated": x < 0})
    mix = Mix([Mix(buffers[:2], seed=0), buffers[2]], seed=0)
    drawn = mix.sample(8, batches=2)
    for ids in drawn.ids, drawn.ids[..., 0]:
        assert torch.equal(mix.get(ids).x, drawn.x)
        assert torch.equal(mix.get(ids).ids, drawn.ids)


def test_remove_and_reduce_reach_their_own_rows_only():
    mix = Mix(three_parts(), [1, 0, 1], seed=0)
    ids = torch.tensor([1 * 3, 1 * 3, 4 * 3 + 2, -1])
    mix.update_items(ids, {"surprise": [2.0, 3.0, 4.0, 9.0]}, reduce="add")
    surprises = [mix.buffers[part].contents().surprise.tolist() for part in (0, 2)]
    assert surprises == [[1, 6, 1, 1, 1, 1], [1, 1, 1, 1, 5, 1]]
    mix.remove(ids)
    assert set(mix.sample(500).x.tolist()) == {0, 2, 3, 4, 5, 100, 101, 102, 103, 105}


def test_batches_are_what_as_many_calls_give():
    one, other = (Mix(three_parts(), [1, 0, 2], seed=0) for _ in range(2))
    batches = one.sample(4, batches=5)
    for number in range(5):
        single = other.sample(4)
        assert torch.equal(batches[number].x, single.x)
        assert torch.equal(batches[number].ids, single.ids)
        assert torch.equal(batches[number].weights, single.weights)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda mix: mix.get([0, 1]), TypeError, r"buffers\[1\], a Naive, has no get"),
        (lambda mix: mix.remove([0, 1]), TypeError, "has no remove"),
        (lambda mix: mix.remove([0, 3002]), ValueError, "ever had"),
        (lambda mix: mix.update_items([0, 3002], {"surprise": [2, 2]}), ValueError, "ever had"),
        (lambda mix: mix.update_items([0, 1], {"surprise": [2, 2]}, "add"), TypeError, "no reduce"),
        (lambda mix: mix.update_items([0], {"surprise": [2]}, "sum"), ValueError, "reduce"),
        (lambda mix: mix.sample(2, batches=0), ValueError, "batches"),
    ],
)
def test_what_a_part_cannot_do_is_refused_before_any_change(call, error, message):
    first = filled(presets.prioritized, 0, 2)
    with pytest.raises(error, match=message):
        call(Mix([first, Naive(0, 2), filled(presets.prioritized, 0, 2)]))
    assert first.contents().surprise.tolist() == [1, 1]


def test_a_loss_share_of_zero_gives_weights_of_zero():
    mix = Mix([filled(presets.fifo, 0, 1), filled(presets.fifo, 1, 1)], loss_shares=[0, 1])
    assert mix.sample(4).weights.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("loss_shares", [None, (3, 1, 2), (0, 1, 1)])
def test_the_way_of_devices_gives_what_the_hosts_does(loss_shares, monkeypatch):
    def drawn():
        mix = Mix(three_parts(), [1, 0, 2], loss_shares=loss_shares, seed=0)
        mix.update_items([0, 3, 6], {"surprise": [5.0, 0.1, 2.0]})
        return mix.sample(31)

    on_host = drawn()
    monkeypatch.setattr("rlblocks.mix.is_dynamo_compiling", lambda: True)
    assert torch.equal(drawn().ids, on_host.ids)
    torch.testing.assert_close(drawn().weights, on_host.weights)


@pytest.mark.parametrize("size", [4, 80])
def test_each_part_gets_the_sampler_and_the_readers_of_a_call(size):
    def oldest(batch_size, table):
        return torch.zeros(batch_size, dtype=torch.int64), None

    parts = [presets.fifo(9, gamma=1.0, n_step=3, seed=0) for _ in range(2)]
    for number, part in enumerate(parts):
        part.extend(walk(10 * number + 9, 10 * number))
    mix = Mix([Mix(parts[:1]), parts[1]])
    batch = mix.sample(size, oldest, iter([NStep(2, 1.0)]), batches=2)
    assert batch.reward.tolist() == [[0 + 1] * (size // 2) + [10 + 11] * (size // 2)] * 2
    assert mix.sample(size, SliceSampler(1)).obs.shape == (size, 1)
    with pytest.raises(ValueError, match="follows one buffer"):
        mix.sample(size, SamplerWithoutReplacement())
    with pytest.raises(TypeError, match="a Naive, takes no sampler="):
        Mix([mix, Naive(0, 2)]).sample(size, oldest)


@pytest.mark.parametrize("one", [1, 1.0, np.float32(1), torch.tensor(1.0)])
def test_one_number_is_added_to_all_rows(one):
    mix = Mix([filled(presets.prioritized, 0, 2), filled(presets.surprise, 100, 2)])
    mix.update_items([0, 0, 3], {"surprise": one}, reduce="add")
    assert [part.contents().surprise.tolist() for part in mix.buffers] == [[3, 1], [1, 2]]


def test_a_captured_split_cannot_go_stale(monkeypatch):
    mix = Mix([filled(presets.fifo, 0, 2), filled(presets.fifo, 100, 2)])
    monkeypatch.setattr("rlblocks.mix.is_capturing", lambda: True)
    with pytest.raises(ValueError, match="whole rows"):
        mix.sample(3)
    mix.sample(4)
    mix.load_state_dict(mix.state_dict())
    for name in "shares", "loss_shares":
        with pytest.raises(ValueError, match=f"repeats the {name}"):
            setattr(mix, name, [1, 3])


@pytest.mark.parametrize(
    "odd",
    [
        torch.arange(128.0).view(2, 64).T,
        torch.ones(64, 2, requires_grad=True),
        torch.ones(1, 2).expand(64, 2),
        torch.ones(64, 2, dtype=torch.complex64).conj().imag,
        torch.ones(64, 0),
        torch.ones(64, 2).to(torch.float8_e4m3fn),
        torch.ones(64, 2, dtype=torch.uint16),
    ],
    ids=["transposed", "gradient", "expanded", "negated", "empty", "float8", "uint16"],
)
def test_fields_in_any_layout_are_joined_whole(odd):
    part = Fixed(Batch({"x": odd}, torch.arange(64), torch.ones(64)))
    joined = Mix([part, part]).sample(128).x
    assert joined.dtype == odd.dtype and joined.requires_grad == odd.requires_grad
    assert torch.equal(joined.float(), torch.cat([odd.float()] * 2))
