"""The C++ indexes against the torch ones: one seed gives the same answers, and nothing crashes."""

import contextlib
import random

import numpy as np
import pytest
import torch

import rlblocks as rl
from rlblocks.kernels import torch_kernels
from tests.behaviour.kit import columns
from tests.behaviour.naive import World

POLICIES = [
    rl.FIFO,
    rl.Reservoir,
    lambda: rl.DropLowest("p"),
    lambda: rl.DropLowest("p", keep_newest=5),
    lambda: rl.TaskBalanced("p", max_tasks=4),
]


def questions(table, count, progress):
    """Each gives tensors."""
    slots = torch.arange(-1, table.capacity + 1)
    yield lambda: table.random_slots(count)
    yield lambda: table.weighted("p").draw(count)
    yield lambda: table.weighted("p", 0.6, 0.1).draw_with_weights(count, 0.4, True)
    yield lambda: table.weighted("p", 2.0, 0.0, "buffer").draw_with_weights(count, 1.0)
    yield lambda: table.weighted("p").probabilities(slots[None])
    yield lambda: table.shuffled_slots(count, progress, peek=True)
    yield lambda: (table.shuffled_slots(count, progress), progress.clone())
    yield lambda: table.newest(torch.arange(int(table.drawable_count)))
    yield lambda: [part.draw(count) for part in table.split_by_age(6)]
    yield lambda: table.split_by_age(6)[0].mixed_into(torch.arange(count) % 3 - 1, 0.3)
    yield lambda: table.groups("task", 4).draw(torch.arange(count) % 6)
    yield lambda: table.groups("task", 4).draw_evenly(count)
    yield lambda: (table.groups("task", 4).values, table.groups("task", 4).counts)
    yield lambda: table.ranked("p").lowest(count)
    yield lambda: table.ranked("p", drawable=True).lowest(count)
    yield lambda: table.keyed("p").find(torch.arange(6.0).view(2, 3))
    if table.readers:
        yield lambda: table.episode_slots(count)
    yield lambda: (table.ring_slots(count), table.reservoir_slots(count, 3))
    yield lambda: table.hashes(table["task"], table["terminated"], table["p"].float())


def build(backend, seed, capacity):
    def merged(rows, table):
        return table.keyed("p").merge(rows, "merged", rows.random() + rows.random())

    priorities = {"p": lambda rows, table: rows["cost"], "merged": merged}
    steps = {"readers": [rl.NStep(2, 0.5)], "join": "read"} if seed % 2 else {}
    options = {"backend": backend, "seed": seed, "eviction": POLICIES[seed % 5]()} | steps
    return rl.Buffer(capacity, priorities=priorities, max_streams=2, **options)


@pytest.mark.parametrize("seed", range(10))
def test_one_seed_gives_the_same_answers(seed, monkeypatch):
    rng = random.Random(seed)
    world, capacity = World(rng), rng.choice([9, 70, 300])
    buffers = [build(backend, seed, capacity) for backend in ("native", "torch")]
    progress = torch.zeros(2, 3, dtype=torch.int64)
    for call in range(6):
        streams = rng.choices([0, 1], k=rng.choice([1, 8, capacity]) if call else capacity // 2)
        rows, count = columns([world.step(s).fields for s in streams]), rng.choice([1, 7, 150])
        answers = []
        for buffer, own in zip(buffers, progress, strict=True):
            with monkeypatch.context() as patch:
                if call == 4:  # as in a compiled graph, which the C++ must catch up with
                    patch.setattr(buffer.table._state, "kernels", torch_kernels)
                ids = buffer.extend(rows, streams)
            if call == 3:
                buffer.remove(ids[::3])
            table = buffer.table
            asked = [ask() for ask in questions(table, count, own)] if table.drawable_count else []
            answers.append([ids, table["merged"], asked])
        torch.testing.assert_close(*answers, rtol=1e-6, atol=0)
        assert torch.equal(answers[0][2][-1], answers[1][2][-1])  # the hashes, to the last bit


@pytest.mark.parametrize("seed", range(10))
def test_a_block_that_writes_into_the_table_crashes_nothing(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    world, buffer = World(rng), build("native", seed, 70)
    table, progress, answered = buffer.table, torch.zeros(3, dtype=torch.int64), 0
    for call in range(8):
        with contextlib.suppress(ValueError, IndexError):
            buffer.extend(columns([world.step(0).fields for _ in range(30)]))
        for ask in questions(table, 40, progress):
            with contextlib.suppress(ValueError, IndexError):
                answered += ask() is not None
        for tensor in table["p"], table.arrivals, table["task"], table.drawable, progress:
            real = tensor.is_floating_point()
            odd = [np.nan, np.inf, -np.inf, -1, 1e308] if real else [-(2**63), 2**63 - 1, 0, 99]
            if call and rng.random() < 0.5:
                tensor.copy_(torch.from_numpy(numbers.choice(odd, len(tensor))))
    assert answered > 30
