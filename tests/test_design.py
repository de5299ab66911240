"""The two tests of the design: surprise costs no forward pass, and users write their own parts.

Everything up to the first test is user code. It imports only from `rlblocks` and torch.
"""

import ast
import copy
import inspect
from pathlib import Path

import pytest
import torch

from rlblocks import (
    FIFO,
    Batch,
    Buffer,
    DoubleQLoss,
    DropLowest,
    NStep,
    PrioritizedSampler,
    QLoss,
    SurprisePriority,
    Table,
    UniformSampler,
)
from rlblocks.testing import (
    check_assigner,
    check_buffer,
    check_eviction,
    check_sampler,
    example_rows,
)


def eventful(rows, table):
    """An assigner: rewards and endings are worth more."""
    return rows["reward"].abs() + 2 * rows["terminated"]


def keep_the_first(rows, table):
    """An eviction policy: the first quarter stays for good, and the rest is a ring."""
    kept = table.capacity // 4
    ring = kept + (rows.arrivals - kept) % (table.capacity - kept)
    return torch.where(rows.arrivals < kept, rows.arrivals, ring)


class Sharpening:
    """A sampler with state: a softmax over a column, whose temperature falls with each draw."""

    draws = 0

    def __call__(self, batch_size, table):
        self.draws += 1
        chances = torch.where(table.held, table["worth"] * self.draws / 100, -torch.inf).softmax(0)
        slots = torch.searchsorted(chances.cumsum(0), table.random(batch_size))
        return slots, 1 / (table.size * chances[slots])

    def state_dict(self):
        return {"draws": self.draws}

    def load_state_dict(self, state):
        self.draws = state["draws"]


class TwoMemories:
    """A whole buffer: every row goes to a recent table and to one that keeps the surprising.

    Half of a batch comes from each. An id's last bit says from which.
    """

    columns = ("surprise",)

    def __init__(self, capacity, seed=0, device="cpu"):
        priorities = {"surprise": SurprisePriority()}
        self.tables = [
            Table(capacity // 2, priorities=priorities, seed=2 * seed + part, device=device)
            for part in (0, 1)
        ]
        self.evictions = FIFO(), DropLowest("surprise")
        self.samplers = UniformSampler(), PrioritizedSampler("surprise", alpha=1.0)

    def __len__(self):
        return sum(map(len, self.tables))

    def extend(self, rows):
        for table, eviction in zip(self.tables, self.evictions, strict=True):
            table.write(rows, eviction)

    def sample(self, batch_size):
        sizes = batch_size - batch_size // 2, batch_size // 2
        plan = zip(self.tables, self.samplers, sizes, strict=True)
        parts = [table.sample(size, sampler) for table, sampler, size in plan if size]
        fields = {name: torch.cat([part[name] for part in parts]) for name in parts[0].fields}
        ids = torch.cat([2 * part.ids + bit for bit, part in enumerate(parts)])
        return Batch(fields, ids, torch.cat([part.weights for part in parts]))

    def update_items(self, ids, values):
        for part, table in enumerate(self.tables):
            table.update(torch.where(ids % 2 == part, ids // 2, -1), values)


def test_the_user_code_is_short_and_has_no_base_class_or_private_name():
    for part, most in (eventful, 10), (keep_the_first, 10), (Sharpening, 12), (TwoMemories, 40):
        source = inspect.getsource(part)
        assert len([line for line in source.splitlines() if line.strip()]) <= most
        assert getattr(part, "__bases__", (object,)) == (object,)
        names = [n.attr for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Attribute)]
        assert not [name for name in names if name.startswith("_")]
    tree = ast.parse(Path(__file__).read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert modules == {"pathlib", "rlblocks", "rlblocks.testing"}


def numbered(count):
    return example_rows(count) | {"number": torch.arange(count)}


def networks():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)


@pytest.mark.parametrize(("kind", "passes"), [(QLoss, 2), (DoubleQLoss, 3)])
def test_one_update_steers_eviction_and_sampling_with_no_further_forward_pass(kind, passes):
    calls, (model, target_model) = [], networks()
    for network in model, target_model:
        network.register_forward_hook(lambda *_: calls.append(1))
    buffer = Buffer(
        8,
        priorities={"surprise": SurprisePriority()},
        eviction=DropLowest("surprise"),
        sampler=PrioritizedSampler("surprise", alpha=1.0, eps=0.0),
        seed=0,
    )
    rows = numbered(9)
    buffer.extend({name: values[:8] for name, values in rows.items()})
    batch = buffer.sample(8)  # equal priorities, stratified: each row once
    batch = batch[batch.number.argsort()]
    assert batch.number.tolist() == list(range(8))

    result = kind(model, target_model)(batch)
    assert len(calls) == passes
    errors = result.td_error.abs()
    buffer.update_items(batch.ids, {"surprise": errors})

    shares = buffer.sample(10_000).number.bincount() / 10_000
    torch.testing.assert_close(shares, errors / errors.sum(), rtol=0, atol=1e-3)
    buffer.add({name: values[8] for name, values in rows.items()})
    assert errors.argmin() != 0  # or FIFO would pass
    assert set(range(9)) - set(buffer.contents().number.tolist()) == {errors.argmin().item()}
    assert len(calls) == passes


def own_blocks(seed=0):
    return Buffer(
        16,
        priorities={"worth": eventful},
        eviction=keep_the_first,
        sampler=Sharpening(),
        readers=[NStep(3, 0.9)],
        seed=seed,
    )


def three_step(rows, start):
    """The reward, the discount and the last step of the row that begins at `start`."""
    reward = 0.0
    for last in range(start, start + 3):
        reward += 0.9 ** (last - start) * rows["reward"][last].item()
        if rows["terminated"][last] or rows["truncated"][last]:
            break
    return reward, 0.0 if rows["terminated"][last] else 0.9 ** (last - start + 1), last


def test_own_blocks_work_with_n_step():
    buffer, rows = own_blocks(), numbered(55)  # the last step ends an episode
    buffer.extend(rows)
    held = buffer.contents()
    assert held.number.tolist() == [*range(4), *range(43, 55)]
    rewards, discounts, lasts = zip(
        *(three_step(rows, n) for n in held.number.tolist()), strict=True
    )
    assert held.reward.tolist() == pytest.approx(rewards, abs=1e-6)
    assert held.discount.tolist() == pytest.approx(discounts)
    assert torch.equal(held.next_obs, rows["next_obs"][list(lasts)])
    worth = [abs(r) + 2 * (d == 0) for r, d in zip(rewards, discounts, strict=True)]
    assert held.worth.tolist() == pytest.approx(worth, abs=1e-6)

    buffer.sampler.draws = 99
    batch, chances = buffer.sample(20_000), torch.tensor(worth).softmax(0)
    places = torch.searchsorted(held.number, batch.number)
    torch.testing.assert_close(places.bincount(minlength=16) / 20_000, chances, rtol=0, atol=0.015)
    torch.testing.assert_close(batch.weights, 1 / (16 * chances[places]))


def test_own_blocks_work_with_the_losses():
    buffer, rows, (model, target_model) = own_blocks(), numbered(55), networks()
    buffer.extend(rows)
    batch = buffer.sample(32)
    result = QLoss(model, target_model)(batch)
    errors = []
    for n in batch.number.tolist():
        reward, discount, last = three_step(rows, n)
        target = reward + discount * target_model(rows["next_obs"][last]).max()
        errors.append((target - model(rows["obs"][n])[rows["action"][n]]).item())
    assert result.td_error.tolist() == pytest.approx(errors, abs=1e-5)
    assert batch.weights.std() > 0
    torch.testing.assert_close(result.loss, (batch.weights * result.unreduced_loss).mean())

    buffer.update_items(batch.ids, {"worth": result.td_error.abs()})
    held = buffer.contents()
    written = held.worth[torch.searchsorted(held.number, batch.number)]
    assert written.tolist() == pytest.approx([abs(error) for error in errors], abs=1e-5)


def test_own_blocks_resume_from_a_checkpoint_in_mid_episode(tmp_path):
    buffer, rows = own_blocks(), numbered(55)
    buffer.extend({name: values[:30] for name, values in rows.items()})
    for _ in range(50):
        buffer.sample(1)
    buffer.save(tmp_path / "buffer")
    resumed, twin = own_blocks(seed=1), copy.deepcopy(buffer)
    resumed.load(tmp_path / "buffer")
    assert resumed.sampler.draws == 50

    results = []
    for each in buffer, resumed, twin:
        each.extend({name: values[30:36] for name, values in rows.items()})
        batch = each.sample(64)
        results.append([each.contents().fields, batch.fields, batch.ids, batch.weights])
    assert {28, 29} <= set(resumed.contents().number.tolist())  # were waiting for their rewards
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def test_own_blocks_pass_the_checks():
    check_assigner(eventful, capacity=8)
    check_eviction(keep_the_first, capacity=8)
    check_sampler(Sharpening(), priorities={"worth": eventful}, capacity=8)


def test_an_own_buffer_learns_which_rows_to_keep():
    buffer, rows, (model, target_model) = TwoMemories(16), numbered(200), networks()
    rows["reward"][3] = 100.0
    for n in range(200):
        buffer.extend({name: values[n : n + 1] for name, values in rows.items()})
        if n < 4 or n % 4 == 0:
            batch = buffer.sample(64)
            surprise = DoubleQLoss(model, target_model)(batch).td_error.abs()
            buffer.update_items(batch.ids, {"surprise": surprise})
    assert len(buffer) == 16
    numbers = buffer.sample(1000).number
    assert set(numbers[:500].tolist()) == set(range(192, 200))
    assert 3 in numbers[500:]


def test_an_own_buffer_passes_the_checks_that_it_has_the_methods_for():
    check_buffer(TwoMemories, capacity=8, skip=["split", "checkpoint"])
