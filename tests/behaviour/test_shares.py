"""A share of a batch is that share of the loss, and any part of a batch is a fair sample."""

import numpy as np
import pytest
import torch

import rlblocks as rl
from tests.behaviour.kit import captured, never_waiting, no_host_reads

EITHER = {"k": np.arange(100) % 2, "surprise": 1.0 + 8 * (np.arange(100) % 2)}


def own_sampler(batch_size, table):
    """Scales its weights by the batch's largest, and sorts its slots."""
    mass = table.weighted("surprise")
    slots = mass.draw(batch_size).sort().values
    weights = 1 / mass.probabilities(slots)
    return slots, weights / weights.max()


SKEWED = {
    "built in": lambda: rl.PrioritizedSampler("surprise", 1, 1, 0),
    "own": lambda: own_sampler,
    "nested": lambda: rl.MixedSampler([rl.PrioritizedSampler("surprise", 1, 1, 0), own_sampler]),
}


def holding(kit, sampler, rows=EITHER):
    buffer = kit.buffer(100, priorities={"surprise": rl.SurprisePriority()}, sampler=sampler)
    buffer.extend(rows)
    return buffer


def assert_corrected(weights, k, others):
    """One draw in ten is of the rarer half, and both halves weigh as much as uniform draws."""
    assert (k == 0).float().mean() == pytest.approx(0.1, abs=0.09)
    for kind, chance in enumerate([0.1, 0.9]):
        assert weights[k == kind].mean() / others.mean() == pytest.approx(0.5 / chance, rel=0.2)
    assert max(weights.max(), others.max()) <= 1


@pytest.mark.parametrize("sampler", SKEWED)
@pytest.mark.parametrize("rows", [1, 3, 64])
def test_a_mixed_sampler_corrects_a_part_of_any_size(kit, sampler, rows):
    buffer = holding(kit, rl.MixedSampler([SKEWED[sampler](), rl.UniformSampler()]))
    batch = buffer.sample(2 * rows, batches=max(4, 60 // rows))
    assert_corrected(batch.weights[:, :rows], batch.k[:, :rows], batch.weights[:, rows:])


class Hidden:
    """A user's buffer, whose sampler a mix cannot reach."""

    def __init__(self, buffer):
        self.sample, self.update_items = lambda n: buffer.sample(n), buffer.update_items
        self.columns = buffer.columns


@pytest.mark.parametrize(
    ("sampler", "wrap"),
    [
        *((name, lambda buffer: buffer) for name in SKEWED),
        ("built in", Hidden),
        ("built in", lambda buffer: rl.Mix([buffer, buffer], seed=0)),
        ("built in", lambda buffer: rl.Mix([buffer], seed=0)),
    ],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_mix_corrects_a_part_of_any_size(kit, sampler, wrap, rows):
    skewed, even = holding(kit, SKEWED[sampler]()), holding(kit, rl.UniformSampler())
    mix = rl.Mix([wrap(skewed.buffer), even.buffer], seed=0)
    with no_host_reads(kit.device):
        batch = mix.sample(2 * rows, batches=60 // rows)
    batch = batch.to("cpu")
    assert_corrected(batch.weights[:, :rows], batch.k[:, :rows], batch.weights[:, rows:])


@pytest.mark.parametrize("how", ["sampler", "mix", "nested", "loss_shares"])
def test_a_part_that_most_batches_lack_keeps_its_share_of_the_loss(kit, how):
    def marker(batch_size, table):
        return torch.full((batch_size,), 99, device=table.device), None

    skewed, shares = SKEWED["built in"](), [0.1, 0.9]
    rows = {"k": np.arange(100) == 99, "surprise": np.append(EITHER["surprise"][:99], 0)}
    other = holding(kit, marker, rows).buffer
    if how == "sampler":
        source = holding(kit, rl.MixedSampler([skewed, marker], shares), rows).buffer
    elif how == "loss_shares":
        rare = holding(kit, rl.UniformSampler(), {"k": [False]}).buffer
        source = rl.Mix([rare, other], shares, loss_shares=[0.5, 0.5], seed=0)
    else:
        rare = holding(kit, skewed, rows).buffer
        rare = rl.Mix([rare, rare], seed=0) if how == "nested" else rare
        source = rl.Mix([rare, other], shares, seed=0)
    batch = source.sample(3, batches=30).to("cpu")
    # The other part's rows weigh the same with and without the rare one.
    expected = 1 / 9 if how == "loss_shares" else 0.2
    assert batch.weights[batch.k].numpy() == pytest.approx(expected, rel=0.25)


def test_a_prioritized_half_is_half_of_the_loss(kit):
    sampler = rl.MixedSampler([rl.UniformSampler(), rl.PrioritizedSampler("surprise", 1, 1)])
    buffer = holding(kit, sampler, {"k": np.arange(100), "surprise": np.arange(1.0, 101)})
    halves = buffer.sample(64, batches=5).weights.view(5, 2, 32).sum(2)
    torch.testing.assert_close(halves[:, 0], halves[:, 1])


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("removed", [0, 7])
def test_a_mixed_sampler_loses_no_row_of_an_epoch(kit, first, removed):
    def marker(batch_size, table):
        zeros = torch.zeros(batch_size, device=table.device)
        return zeros.long(), zeros

    samplers = [rl.SamplerWithoutReplacement(), marker]
    buffer = kit.buffer(30, sampler=rl.MixedSampler(samplers if first else samplers[::-1]))
    ids = buffer.extend({"k": np.arange(30)})
    if removed:
        buffer.remove(ids[-removed:])
    batch, held = buffer.sample(5, batches=30), 30 - removed
    for epoch in batch.k[batch.weights > 0].split(held)[:2]:
        assert sorted(epoch.tolist()) == list(range(held))


def test_a_small_part_of_a_mix_loses_no_row_of_an_epoch(kit):
    rows = {"k": np.arange(20)}
    parts = [holding(kit, rl.SamplerWithoutReplacement(), rows).buffer for _ in range(2)]
    batch = rl.Mix(parts, seed=0).sample(4, batches=10).to("cpu")
    assert sorted(batch.k[:, :2].flatten().tolist()) == list(range(20))


@pytest.mark.parametrize(
    ("preset", "options"),
    [("dual_memory", {}), ("lifelong", {}), ("task_balanced", {"by": "task"})],
)
def test_any_part_of_a_batch_is_a_fair_sample(kit, preset, options):
    buffer = kit.preset(preset, 100, **options)
    buffer.extend({"k": np.arange(100), "task": np.arange(100) // 25})
    k = buffer.sample(4000).k.double()
    for parts in k.view(4, -1), k.view(-1, 4).T:
        assert (parts.mean(1) - k.mean()).abs().max() < 4
    places = buffer.sample(4, batches=60).k.double().mean(0)
    assert (places - k.mean()).abs().max() < 13


def always(slot):
    return lambda batch_size, table: (torch.full((batch_size,), slot, device=table.device), None)


def test_a_captured_graph_follows_new_shares(kit):
    if kit.on_cpu:
        pytest.skip("needs a device")
    sampler = rl.MixedSampler([always(0), SKEWED["built in"](), always(1)], [1, 0, 3])
    rows = {"k": np.arange(3), "surprise": np.array([0, 0, 1.0])}
    buffer = holding(kit, sampler, rows).buffer
    buffer.sample(8)
    batch, replay = captured(lambda: buffer.sample(8), kit.device)
    assert batch.k.tolist() == [0] * 2 + [1] * 6
    for shares in [5, 2, 1], [0, 8, 0], [0, 0, 8]:
        with never_waiting(kit.device):
            sampler.shares = shares
        replay()
        assert batch.k.tolist() == np.repeat([0, 2, 1], shares).tolist()
        assert batch.weights.tolist() == pytest.approx([1] * 8)


def test_the_shares_of_a_captured_epoch_cannot_change(kit):
    if kit.on_cpu:
        pytest.skip("needs a device")
    sampler = rl.MixedSampler([rl.SamplerWithoutReplacement(), rl.UniformSampler()])
    buffer = holding(kit, sampler).buffer
    buffer.sample(4)
    captured(lambda: buffer.sample(4), kit.device)
    with pytest.raises(ValueError, match="cannot set the shares"):
        sampler.shares = [1, 3]


@pytest.mark.parametrize("reduce", [None, "max"])
def test_a_mix_takes_ids_on_the_host_with_values_on_the_device(kit, reduce):
    parts = [holding(kit, rl.UniformSampler(), {"k": np.arange(2)}).buffer for _ in range(2)]
    values = torch.tensor([2.0, 3, 4]).to(kit.device)
    with no_host_reads(kit.device):
        rl.Mix(parts).update_items([3, 0, 1], {"surprise": values}, reduce)
    assert [part.contents().surprise.tolist() for part in parts] == [[3, 1], [4, 2]]


@pytest.mark.parametrize(("name", "value"), [("alpha", 0.5), ("eps", 1.0), ("replace", False)])
def test_only_beta_can_change_under_a_captured_graph(kit, name, value):
    if kit.on_cpu:
        pytest.skip("needs a device")
    buffer = holding(kit, SKEWED["built in"]()).buffer
    buffer.sample(4)
    captured(lambda: buffer.sample(4), kit.device)
    buffer.sampler.load_state_dict(buffer.sampler.state_dict() | {"beta": 0.5})
    with pytest.raises(ValueError, match=f"cannot set {name}"):
        setattr(buffer.sampler, name, value)
