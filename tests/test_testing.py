"""Our own blocks pass every check, and each check catches the mistakes that it is for."""

import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch

import rlblocks as rl
from rlblocks import presets
from rlblocks.testing import (
    CHECKS,
    CheckError,
    check_assigner,
    check_buffer,
    check_eviction,
    check_reader,
    check_sampler,
    example_rows,
)
from tests.behaviour.goals import distance, with_goals
from tests.behaviour.own_blocks import PreviousAction, Reads

SMALL = {"capacity": 8, "rows": example_rows(24)}
GOALS = {"rows": with_goals(example_rows(24))}

OUR_BLOCKS = [
    (check_assigner, rl.AgePriority(), {}),
    (check_assigner, rl.AgePriority(half_life=8), {}),
    (check_assigner, rl.RandomPriority(), {}),
    (check_assigner, rl.RewardPriority(), {}),
    (check_assigner, rl.SurprisePriority(), {}),
    (check_assigner, rl.CoveragePriority(), {"skip": "split"}),
    (check_assigner, rl.ActionCoveragePriority(), {"skip": "split"}),
    (check_eviction, rl.FIFO(), {}),
    (check_eviction, rl.Reservoir(), {}),
    (check_eviction, rl.DropLowest("surprise"), {}),
    (check_eviction, rl.DropLowest("surprise", keep_newest=4), {}),
    (check_eviction, rl.TaskBalanced("surprise"), {}),
    (check_sampler, rl.UniformSampler(), {}),
    (check_sampler, rl.SamplerWithoutReplacement(), {}),
    (check_sampler, rl.PrioritizedSampler("surprise"), {}),
    (check_sampler, rl.DualSampler(4), {}),
    (check_sampler, rl.TaskSampler(), {}),
    (check_sampler, rl.SliceSampler(3, by="episode", ends="pad_short", burn_in=1), {}),
    (check_sampler, rl.PrioritizedSliceSampler("surprise", 3), {}),
    (check_sampler, rl.MixedSampler([rl.TaskSampler(), rl.PrioritizedSampler("surprise")]), {}),
    (check_reader, rl.NStep(3, 0.9), {}),
    (check_reader, rl.FrameStack(2), {}),
    (check_reader, rl.DiscountedReturn(0.9, 3), {}),
    (check_reader, rl.Slice(3, burn_in=1, ends="pad"), {"readers": [rl.NStep(2, 0.9)]}),
    (check_reader, rl.Hindsight(distance), GOALS),
]


@pytest.mark.parametrize(
    ("check", "block", "options"), OUR_BLOCKS, ids=[type(case[1]).__name__ for case in OUR_BLOCKS]
)
def test_our_blocks_pass(check, block, options):
    check(block, **SMALL | options)


def test_no_block_of_ours_is_left_out():
    classes = [getattr(rl, name) for name in rl.__all__]
    homes = [f"rlblocks.blocks.{n}" for n in ("coverage", "evictions", "priorities", "samplers")]
    homes += [f"rlblocks.blocks.{n}" for n in ("hindsight", "mixed", "readers", "slices")]
    ours = {c for c in classes if getattr(c, "__module__", "") in homes}
    assert ours == {type(block) for _, block, _ in OUR_BLOCKS}


@pytest.mark.parametrize("name", presets.__all__)
def test_our_presets_pass(name):
    make = functools.partial(getattr(presets, name), **{"length": 3} if "slices" in name else {})
    make = functools.partial(make, compute_reward=distance) if name == "hindsight" else make
    check_buffer(make, **SMALL | {"coverage": {"skip": "split"}, "hindsight": GOALS}.get(name, {}))


@pytest.mark.parametrize("preset", [presets.prioritized, presets.reservoir])
def test_presets_with_readers_pass(preset):
    check_buffer(functools.partial(preset, gamma=0.9, n_step=3, frame_stack=2), **SMALL)


def any_slots(count, table):
    return (table.random(count) * table.size).long()


def counts_in_a_closure():
    calls = itertools.count()
    return lambda rows, table: rows["reward"] + next(calls)


def zeroes_a_column(batch_size, table):
    table["surprise"][0] = 0
    return any_slots(batch_size, table), None


def shifts_arrivals(rows, table):
    return rows.arrivals.add_(1) % table.capacity


class KeepsTheCallersRows:
    last = 0.0

    def __call__(self, rows, table):
        change, self.last = rows["reward"] - self.last, rows["reward"][-1]
        return change


class Sweep:
    """Goes round the slots, and does not save how far it has come."""

    done = 0

    def __call__(self, batch_size, table):
        self.done += batch_size
        return (torch.arange(batch_size, device=table.device) + self.done) % table.size, None


class SavedSweep(Sweep):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class HalfSavedSweep(SavedSweep):
    def load_state_dict(self, state):
        pass


class KeepsItsAnswer(PreviousAction):
    """Hands out the same tensor whenever the size allows."""

    def __init__(self):
        self.zeros = {}

    def __call__(self, window):
        return {"x": self.zeros.setdefault(window.count, window.at("reward") * 0)}


class CountsItsCalls(PreviousAction):
    calls = 0

    def __call__(self, window):
        self.calls += 1
        return {"x": window.at("reward") + self.calls}


BROKEN_BLOCKS = [
    ("shapes", check_reader, Reads(lambda w: {"x": w["reward"].sum(0)}), "window.count"),
    ("shapes", check_reader, Reads(lambda w: {"x": w.at("reward", 2)}), "2 steps away"),
    ("seed", check_reader, Reads(lambda w: {"x": torch.rand(w.count)}), "window.random"),
    ("copies", check_reader, KeepsItsAnswer(), "hand out"),
    ("split", check_reader, Reads(lambda w: {"x": w["reward"] - w["reward"].mean()}), "on write"),
    ("checkpoint", check_reader, CountsItsCalls(), "state_dict"),
    ("devices", check_reader, Reads(lambda w: {"x": torch.ones(w.count)}), "a tensor on cpu"),
    ("shapes", check_assigner, lambda rows, t: rows["obs"], "one priority a row"),
    ("shapes", check_assigner, lambda rows, t: torch.ones(len(rows)), "one priority a row"),
    ("shapes", check_assigner, lambda rows, t: 1 / rows["reward"], "finite"),
    ("shapes", check_assigner, lambda rows, t: rows["cost"], "rows="),
    ("shapes", check_eviction, lambda rows, t: t["surprise"].topk(rows.count)[1], "out of range"),
    ("shapes", check_eviction, lambda rows, t: rows.arrivals.clone(), "from 0 to 7"),
    ("shapes", check_sampler, lambda n, t: ((t.random(n) * t.capacity).long(), None), "hold rows"),
    ("shapes", check_sampler, lambda n, t: (any_slots(n, t), t.random(n) / 0), "weights"),
    ("shapes", check_sampler, any_slots, r"\(slots, weights\)"),
    ("seed", check_assigner, lambda rows, t: torch.rand(rows.count), "generator of torch"),
    ("seed", check_assigner, lambda rows, t: np.random.rand(rows.count), "generator of numpy"),
    ("seed", check_eviction, lambda r, t: [random.randrange(8)] * r.count, "Python's random"),
    ("seed", check_assigner, counts_in_a_closure(), "same seed"),
    ("read_only", check_assigner, lambda rows, t: rows["reward"].abs_(), r"rows\['reward'\]"),
    ("read_only", check_eviction, shifts_arrivals, "eviction block changed rows.arrivals"),
    ("read_only", check_sampler, zeroes_a_column, r"table\['surprise'\]"),
    ("copies", check_assigner, KeepsTheCallersRows(), "clone"),
    ("split", check_assigner, lambda r, t: r["reward"] - r["reward"].mean(), "'priority' in"),
    ("split", check_eviction, lambda r, t: t["surprise"].argmin().expand(r.count), "single rows"),
    ("checkpoint", check_sampler, Sweep(), "state_dict"),
    ("checkpoint", check_sampler, HalfSavedSweep(), "its checkpoint"),
    ("devices", check_sampler, lambda n, t: ((t.random(n) * len(t)).long(), None), "item"),
    ("devices", check_assigner, lambda rows, t: torch.ones(rows.count), "a tensor on cpu"),
    ("devices", check_assigner, lambda rows, t: [1.0] * rows.count, "no tensor"),
    ("devices", check_assigner, lambda rows, t: rows["obs"] @ torch.ones(4), "table.device"),
    ("devices", check_sampler, lambda n, t: (t.held.nonzero()[any_slots(n, t), 0], None), "meta"),
]


@pytest.mark.parametrize(("name", "check", "block", "message"), BROKEN_BLOCKS)
def test_a_broken_block_fails_the_check_for_its_mistake(name, check, block, message):
    with pytest.raises(CheckError, match=message) as failure:
        check(block, **SMALL)
    assert failure.value.check == name
    assert f"skip=['{name}']" in str(failure.value)


def test_a_reader_can_be_checked_in_one_join():
    centred = Reads(lambda w: {"x": w.at("reward") - w.at("reward").mean()})
    check_reader(centred, join="read", **SMALL)
    with pytest.raises(CheckError, match="split"):
        check_reader(centred, join="write", **SMALL)


def test_every_check_has_a_broken_block():
    assert {case[0] for case in BROKEN_BLOCKS} == set(CHECKS)


def test_following_the_advice_passes_and_leaves_the_block_unused():
    sweep = SavedSweep()
    check_sampler(sweep, **SMALL)
    assert sweep.done == 0


def test_skip_leaves_out_only_what_it_names():
    def centred_on_the_host(rows, table):
        return rows["reward"] - rows["reward"].mean().item()

    with pytest.raises(CheckError, match="check 'devices' failed"):
        check_assigner(centred_on_the_host, **SMALL, skip=["split"])
    check_assigner(centred_on_the_host, **SMALL, skip=["split", "devices"])


def test_an_assigner_is_checked_on_refresh_too():
    def only_for_newcomers(rows, table):
        return torch.where(rows.arrivals >= table.arrived, 1.0, torch.nan)

    with pytest.raises(CheckError, match="finite"):
        check_assigner(only_for_newcomers, **SMALL)


def test_own_rows_may_be_nested_arrays_and_text():
    rows = {
        "obs": {"image": np.arange(96, dtype=np.uint8).reshape(16, 2, 3), "parts": (np.ones(16),)},
        "cost": [float(n % 5) for n in range(16)],
        "mission": np.array([f"go to {n}" for n in range(16)], dtype=object),
    }
    options = {"rows": rows, "capacity": 8, "fields": {"mission": object}, "skip": "devices"}
    check_assigner(lambda rows, table: rows["cost"] + rows["obs"]["image"][:, 0, 0], **options)
    with pytest.raises(CheckError, match=r"rows\['obs'\].image"):
        check_assigner(lambda rows, table: rows["obs"]["image"].add_(1)[:, 0, 0], **options)


class ListBuffer:
    """Shares nothing with the kit: numpy, no weights, and batches with plain attributes."""

    def __init__(self, capacity, seed, device):
        self.capacity, self.rewards, self.random = capacity, [], np.random.default_rng(seed)

    def extend(self, rows):
        self.rewards = (self.rewards + rows["reward"].tolist())[-self.capacity :]

    def sample(self, size):
        ids = self.random.integers(len(self.rewards), size=size)
        return types.SimpleNamespace(reward=np.array(self.rewards)[ids], ids=ids)

    def update_items(self, ids, values):
        pass

    def contents(self):
        return rl.Batch({"reward": np.array(self.rewards)}, torch.arange(len(self.rewards)), None)

    def state_dict(self):
        return {"rewards": self.rewards, "random": self.random.bit_generator.state}

    def load_state_dict(self, state):
        self.rewards, self.random.bit_generator.state = state["rewards"], state["random"]


class NeverMoreThanHeld(ListBuffer):
    def sample(self, size):
        return super().sample(min(size, len(self.rewards)))


class Unseeded(ListBuffer):
    def __init__(self, capacity, seed, device, seeds=itertools.count()):  # noqa: B008
        super().__init__(capacity, next(seeds), device)


class ClipsInPlace(ListBuffer):
    def extend(self, rows):
        super().extend({"reward": rows["reward"].clamp_(-1, 1)})


class KeepsViews(ListBuffer):
    def extend(self, rows):
        self.rewards = (self.rewards + list(rows["reward"]))[-self.capacity :]


class DropsTheEndOfALargeCall(ListBuffer):
    def extend(self, rows):
        super().extend({"reward": rows["reward"][: self.capacity]})


class ForgetsItsGenerator(ListBuffer):
    def load_state_dict(self, state):
        self.rewards = state["rewards"]


def test_a_buffer_of_any_class_can_pass():
    check_buffer(ListBuffer, skip="devices")


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("shapes", NeverMoreThanHeld),
        ("seed", Unseeded),
        ("read_only", ClipsInPlace),
        ("copies", KeepsViews),
        ("split", DropsTheEndOfALargeCall),
        ("checkpoint", ForgetsItsGenerator),
        ("devices", ListBuffer),
        ("devices", lambda capacity, seed, device: presets.fifo(capacity, seed=seed)),
    ],
)
def test_a_broken_buffer_fails_the_check_for_its_mistake(name, make):
    with pytest.raises(CheckError) as failure:
        check_buffer(make, **SMALL)
    assert failure.value.check == name


@pytest.mark.parametrize("method", ["contents", "state_dict"])
def test_a_missing_method_is_named_and_not_passed_over(method, monkeypatch):
    monkeypatch.delattr(ListBuffer, method)
    with pytest.raises(CheckError, match=f"needs a buffer with {method}"):
        check_buffer(ListBuffer, **SMALL)


def test_bad_arguments():
    with pytest.raises(ValueError, match="'splits'"):
        check_buffer(presets.fifo, skip=["splits"])
    with pytest.raises(ValueError, match="at least 64"):
        check_buffer(presets.fifo, rows=example_rows(63))
    with pytest.raises(ValueError, match="same length"):
        check_buffer(presets.fifo, rows={"a": torch.ones(64), "b": torch.ones(65)})
    with pytest.raises(TypeError, match="rows must map"):
        check_buffer(presets.fifo, rows=[{"a": 1}] * 64)
    with pytest.raises(TypeError, match="builds a buffer"):
        check_buffer(presets.fifo(32))
    with pytest.raises(CheckError, match=r"write FIFO\(\.\.\.\)"):
        check_eviction(rl.FIFO)
