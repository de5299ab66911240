"""Buffers that cannot be right are refused when they are built."""

import pytest
import torch

from rlblocks import (
    FIFO,
    Buffer,
    DropLowest,
    DualSampler,
    FrameStack,
    MixedSampler,
    NStep,
    PrioritizedSampler,
    RandomPriority,
    Reservoir,
    SamplerWithoutReplacement,
    SliceSampler,
    SurprisePriority,
    Table,
    UniformSampler,
    presets,
)

KEY = {"p": RandomPriority()}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        *[(lambda c=c: Buffer(c), "capacity must be a positive") for c in (0, -1, 1e6, "9", True)],
        (lambda: Buffer(9, eviction=DropLowest("pp"), priorities=KEY), "no priority column 'pp'"),
        (lambda: Buffer(9, sampler=PrioritizedSampler("p")), "no priority column 'p'"),
        (lambda: Buffer(9, refresh={"p": 1}), "no priority column 'p'"),
        (lambda: Buffer(9, eviction=FIFO), r"write FIFO\(...\)"),
        (lambda: Buffer(9, sampler=FIFO()), "belongs under eviction, not sampler"),
        (lambda: Buffer(9, priorities={"p": FIFO()}), "belongs under eviction, not priority"),
        (lambda: Buffer(9, sampler="uniform"), "sampler must be callable"),
        (lambda: Buffer(9, priorities={"p": SurprisePriority}), "assigners such as"),
        (lambda: Buffer(9, readers=NStep(2, 0.9)), "readers must list"),
        (lambda: Buffer(9, readers=[FrameStack(2), FrameStack(3)]), "the same field"),
        (lambda: Buffer(9, backend="jax"), "backend must be one of"),
        (lambda: Buffer(9, seed=0.5), "seed must be an integer"),
        (lambda: Buffer(9, fields={"x": "text"}), "'x' is declared as"),
        (lambda: Buffer(9, sampler=DualSampler(3), eviction=Reservoir()), "keep_newest=3"),
        (lambda: Buffer(9, sampler=SliceSampler(2), eviction=Reservoir()), "reservoir_slices"),
        (
            lambda: Buffer(9, priorities=KEY, sampler=SliceSampler(2), eviction=DropLowest("p")),
            "reservoir_slices",
        ),
        (lambda: Buffer(9, sampler=SliceSampler(2, "episode"), eviction=Reservoir(4)), "segments"),
        (lambda: Buffer(9, eviction=Reservoir(4)), "only a slice sampler"),
        (lambda: presets.slices(9, 10), "longer than the capacity"),
        (lambda: presets.slices(9, 8, gamma=0.9, n_step=3), "a slice of 10 steps is longer"),
        (lambda: presets.fifo(9, n_step=2), "needs gamma"),
        (lambda: presets.fifo(9, gamma=1.1), "gamma must be finite and from 0 to 1"),
        (lambda: presets.fifo(9, nstep=2), "did you mean 'n_step'"),
        (lambda: presets.fifo(9, eviction=Reservoir()), "compose a Buffer"),
        (lambda: presets.prioritized(9, alpha=-1), "alpha must be finite"),
        (lambda: presets.dual_memory(9, 9), "smaller than the capacity"),
        (lambda: presets.dual_memory(9, keep="oldest"), "keep must be one of"),
        (lambda: presets.dual_memory(9, keep="return"), "needs gamma"),
    ],
)
def test_refusals(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("size", [0, -3, 2.0, None, True])
def test_a_batch_size_is_a_positive_integer(size):
    buffer = Buffer(4)
    buffer.add({"x": 1})
    for call in (buffer.sample, buffer.can_sample):
        with pytest.raises((ValueError, TypeError), match="batch_size must be a positive integer"):
            call(size)


def test_a_stateful_block_belongs_to_one_buffer():
    sampler = SamplerWithoutReplacement()
    with pytest.raises(ValueError, match="no priority column"):
        Buffer(4, sampler=sampler, eviction=DropLowest("p"))  # a failed buffer claims nothing
    Buffer(4, sampler=sampler)
    with pytest.raises(ValueError, match="belongs to another buffer"):
        Buffer(4, sampler=sampler)


def test_so_does_one_inside_another_block():
    inner = SamplerWithoutReplacement()
    Buffer(4, sampler=MixedSampler([inner, MixedSampler([inner, UniformSampler()])]))
    for sampler in inner, MixedSampler([UniformSampler(), MixedSampler([inner])]):
        with pytest.raises(ValueError, match=r"WithoutReplacement.* belongs to another buffer"):
            Buffer(4, sampler=sampler)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"priorities": {"p": lambda rows, _: rows["x"].mean()}}, "one priority a row"),
        ({"priorities": {"p": lambda rows, _: rows["q"], "q": RandomPriority()}}, "listed before"),
        ({"eviction": lambda rows, _: torch.tensor([0, 4])}, "from 0 to 3, or -1"),
        ({"eviction": lambda rows, _: torch.tensor([0])}, r"shape \[2\]"),
        ({"eviction": lambda rows, _: rows.random()}, "must be integers"),
        ({"sampler": lambda n, _: (torch.full((n,), 2), None)}, "from 0 to 1; got 2"),
        ({"sampler": lambda n, table: table.random_slots(n)}, r"return \(slots, weights\)"),
        (
            {"sampler": lambda n, t: (t.random_slots(n), torch.zeros(n) / 0)},
            "weights must be finite",
        ),
    ],
)
def test_what_a_users_block_returns_is_checked(blocks, message, backend):
    buffer = Buffer(4, backend=backend, **blocks)
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.extend({"x": [1.0, 2.0]})
        buffer.sample(3)
    assert len(buffer) == 2 * ("sampler" in blocks)


def test_a_table_goes_on_from_its_state():
    tables = [Table(5, priorities={"p": RandomPriority()}, seed=seed) for seed in (0, 1)]
    tables[0].write({"k": torch.arange(8)}, FIFO())
    tables[1].load_state_dict(tables[0].state_dict())
    for table in tables:
        table.write({"k": [8]}, FIFO())
        assert table.contents().k.tolist() == [4, 5, 6, 7, 8]
    first, second = (table.sample(9, PrioritizedSampler("p")) for table in tables)
    assert first.ids.tolist() == second.ids.tolist()
    with pytest.raises(ValueError, match="room for every row"):
        Table(3, priorities={"p": RandomPriority()}).load_state_dict(tables[0].state_dict())


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_table_stays_dense_under_changing_policies(backend):
    table = Table(5, backend=backend)
    table.write({"x": [1, 2]}, lambda rows, _: torch.tensor([-1, 0]))
    table.write({"x": [3]}, FIFO())
    assert table.contents().x.tolist() == [2, 3]
