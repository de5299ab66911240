"""Triton's kernels against the specification. Run by name, with `--device cuda`, or on the CPU
with TRITON_INTERPRET=1."""

import collections

import numpy as np
import pytest
import torch
from triton import knobs
from triton.runtime import interpreter

from rlblocks.kernels import torch_kernels, triton_kernels
from rlblocks.kernels.structures import GOLDEN, Ledger, SumTree
from tests.devices.cases import assert_same, build, run

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, at log(0)
interpreted_only = pytest.mark.skipif(not knobs.runtime.interpret, reason="needs the interpreter")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


def priorities(count, seed=0):
    """A value for each slot and the spare: many magnitudes, and many zeros."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(count + 1, generator=generator, dtype=torch.float64).mul(4).exp()
    return values * (torch.rand(count + 1, generator=generator) < 0.7)


def trees(device, count, fan_out, minima, updates):
    """Triton's tree and the specification's, after the same calls of `weigh`."""
    ours, theirs = SumTree(count, fan_out, device, minima), SumTree(count, fan_out, CPU, minima)
    for slots, values, gate, alpha, eps in updates:
        ours.values, theirs.values = values.to(device), values
        torch_kernels.weigh(theirs, slots, gate, alpha, eps, 0.5 if minima else 1.0)
        slots, gate = slots.to(device), None if gate is None else gate.to(device)
        triton_kernels.weigh(ours, slots, gate, alpha, eps, 0.5 if minima else 1.0)
    return ours, theirs


def levels(tree):
    return [level.cpu() for level in tree.sums + tree.minima]


@pytest.mark.parametrize(
    ("count", "fan_out", "minima", "alpha", "eps"),
    [
        (1, 128, True, 0.6, 0.1),
        (64, 4, True, 0.7, 0.0),
        (100, 4, False, 0.0, 0.0),
        (100, 16, True, 90.0, 0.0),  # beyond both bounds of a mass
        (20_000, 128, True, 0.6, 1e-50),  # float32 would lose this eps
    ],
)
def test_weigh(device, count, fan_out, minima, alpha, eps):
    generator = torch.Generator().manual_seed(1)
    slots = torch.randint(count + 1, (22,), generator=generator)
    gate = torch.rand(count + 1, generator=generator) < 0.5
    updates = [
        (torch.cat([slots, torch.tensor([count, 0])]), priorities(count), None, alpha, eps),
        (slots[1::3], priorities(count, 1), gate, alpha, eps),
        (slots[:1], priorities(count), gate, 1.0, 0.0),
        (slots[:0], priorities(count), None, 1.0, 0.0),
    ]
    ours, theirs = trees(device, count, fan_out, minima, updates)
    torch.testing.assert_close(levels(ours), levels(theirs), rtol=1e-12, atol=0)


def test_counts_stay_exact(device):
    counts = torch.arange(1, 42, dtype=torch.float64) * 1001
    ours, _ = trees(device, 40, 4, False, [(torch.arange(40), counts, None, 1.0, 0.0)])
    assert ours.sums[-1].sum().item() == counts[:-1].sum().item()


def test_only_leaves_with_mass_are_drawn(device):
    masses = torch.tensor(
        [0, 3, 0, 0, 0, 0, 0, 0, 0, 1, 4, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0.0]
    ).double()
    ours, _ = trees(device, 20, 4, False, [(torch.arange(20), masses, masses > 0, 1.0, 0.0)])
    ledger = Ledger(1, device)

    def drawn(count):
        return sorted(triton_kernels.draw_slots(ledger, ours, count, True).tolist())

    assert drawn(16) == [1] * 3 + [9] + [10] * 4 + [17] * 8
    ours.sums[-1].mul_(2)  # as if the parents' sums had rounded up
    assert set(drawn(64)) == {1, 9, 10, 17}
    ours.clear()
    assert drawn(8) == [0] * 8


@pytest.mark.parametrize(
    ("count", "fan_out", "stratified", "minima"), [(40, 4, True, False), (20_000, 128, False, True)]
)
def test_draw(device, count, fan_out, stratified, minima):
    slots = torch.arange(0, count, count // 40)
    update = slots, priorities(count), None, 0.5, 0.0
    results = []
    for kernels, tree in zip(
        (triton_kernels, torch_kernels),
        trees(device, count, fan_out, minima, [update]),
        strict=True,
    ):
        ledger = Ledger(1, tree.sums[0].device)
        ledger.draws.fill_(GOLDEN // 3)
        beta = ledger.shared.half * 0.8
        draws = [kernels.draw(ledger, tree, size, stratified, beta) for size in (1, 131, 5)]
        draws.append([kernels.draw_slots(ledger, tree, 9, stratified)])
        results.append([[part.cpu() for part in draw] for draw in draws] + [ledger.draws.cpu()])
    assert_same(*results)
    assert len(results[0][1][0].unique()) > 5


@pytest.mark.parametrize(
    "case",
    [
        ("prioritized_slices", {"length": 2, "ends": "avoid"}),
        ("task_balanced", {"by": "task"}),
    ],
    ids=lambda case: case[0],
)
def test_a_buffer_gives_the_same_batches(device, case):
    buffer, calls = build(case, device=device, backend="triton"), range(3)
    assert_same(run(buffer, calls), run(build(case), calls))


@interpreted_only
def test_no_launch_has_a_race(device, monkeypatch):
    """The interpreter runs programs in turn, so look at what each one reads and writes."""
    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    load, store = builder.create_masked_load, builder.create_masked_store
    readers, writers, written = (collections.defaultdict(set) for _ in range(3))
    shared = []

    def watched_load(pointers, mask, *rest):
        for address in np.unique(pointers.data[mask.data]):
            readers[address].add(builder.grid_idx)
        return load(pointers, mask, *rest)

    def watched_store(pointers, values, mask, *rest):
        for address, value in zip(pointers.data[mask.data], values.data[mask.data], strict=True):
            writers[address].add(builder.grid_idx)
            written[address].add(value)
        return store(pointers, values, mask, *rest)

    def watched_launch(*arguments, **options):
        for seen in (readers, writers, written):
            seen.clear()
        launch(*arguments, **options)
        assert readers and writers
        for address, programs in writers.items():
            assert len(written[address]) == 1
            assert not readers[address] or len(readers[address] | programs) == 1
            shared.append(len(programs) > 1)

    monkeypatch.setattr(builder, "create_masked_load", watched_load)
    monkeypatch.setattr(builder, "create_masked_store", watched_store)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", watched_launch)
    update = torch.arange(130) % 41, priorities(40), None, 0.6, 0.1
    tree, _ = trees(device, 40, 8, True, [update])
    ledger = Ledger(1, device)
    triton_kernels.draw(ledger, tree, 130, True, ledger.shared.half)
    triton_kernels.draw_slots(ledger, tree, 20, False)
    assert any(shared), "no two programs met"
