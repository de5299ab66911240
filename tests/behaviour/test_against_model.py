"""Random call sequences, against a list that takes one row at a time."""

import collections
import random

import numpy as np
import pytest

from rlblocks import (
    FIFO,
    DropLowest,
    DualSampler,
    PrioritizedSampler,
    SurprisePriority,
    TaskBalanced,
    TaskSampler,
    UniformSampler,
)
from tests.behaviour.kit import columns


class Model:
    def __init__(self, capacity, rule, newest):
        self.capacity, self.rule, self.newest = capacity, rule, newest
        self.rows, self.highest = [], 1.0

    def add(self, row):
        self.rows.append({"p": self.highest, **row})
        self.highest = max(self.highest, self.rows[-1]["p"])
        if len(self.rows) > self.capacity:
            self.rows.remove(self.leaver())

    def leaver(self):
        rows = self.rows
        if self.rule == "fifo":
            return rows[0]
        if self.rule == "dual":
            rows = rows[: -self.newest]
        if self.rule == "tasks":
            counts = collections.Counter(row["task"] for row in rows)
            largest = max(counts, key=lambda task: (counts[task], task))
            rows = [row for row in rows if row["task"] == largest]
        return min(rows, key=lambda row: (row["p"], row["k"]))

    def update(self, k, priority, note):
        for row in self.rows:
            if row["k"] == k:
                row["p"], row["note"] = priority, note
                self.highest = max(self.highest, priority)


def blocks(rule, newest):
    return {
        "fifo": (FIFO(), PrioritizedSampler("p", eps=0, normalize="buffer")),
        "lowest": (DropLowest("p"), UniformSampler()),
        "dual": (DropLowest("p", newest), DualSampler(newest)),
        "tasks": (TaskBalanced("p", max_tasks=6), TaskSampler(max_tasks=6)),
    }[rule]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("rule", ["fifo", "lowest", "dual", "tasks"])
def test_random_calls(kit, rule, seed):
    rng = random.Random(seed)
    capacity = [2, 5, 16, 17, 60, 300][seed]
    newest = rng.randint(1, capacity - 1)
    eviction, sampler = blocks(rule, newest)
    priorities = {"p": SurprisePriority()}
    buffer = kit.buffer(capacity, priorities=priorities, eviction=eviction, sampler=sampler)
    model, ids, count = Model(capacity, rule, newest), {}, 0
    for _ in range(40 if kit.on_cpu else 16):
        call = rng.choices(["extend", "update", "sample", "clear"], [5, 3, 2, 0.3])[0]
        if call == "extend":
            size = rng.choice([1, 2, 7, capacity // 2 + 1, 2 * capacity + 1])
            tasks = rng.sample([-7, 0, 3, 4, 10**12], rng.randint(1, 3))
            rows = [{"k": count + i, "task": rng.choice(tasks), "note": 0} for i in range(size)]
            count += size
            if rng.random() < 0.7:
                rows = [row | {"p": float(rng.randrange(5))} for row in rows]  # many ties
            mask = [rng.random() < 0.7 for _ in rows] if rng.random() < 0.3 else None
            got = buffer.extend(columns(rows), mask=mask).tolist()
            for row, real in zip(rows, mask or [True] * size, strict=True):
                if real:
                    model.add(row)
            held = {row["k"] for row in model.rows}
            assert [id != -1 for id in got] == [row["k"] in held for row in rows]
            new = {row["k"]: id for row, id in zip(rows, got, strict=True) if id != -1}
            assert len({*new.values(), *ids.values()}) == len(new) + len(ids), "an id came twice"
            ids |= new
        elif call == "update" and ids:
            chosen = rng.choices([*list(ids)[-2 * capacity :], None], k=rng.randint(1, 12))
            values = [float(rng.randrange(8)) for _ in chosen]
            notes = [rng.randrange(100) for _ in chosen]
            buffer.update_items([ids.get(k, -1) for k in chosen], {"p": values, "note": notes})
            for update in zip(chosen, values, notes, strict=True):
                model.update(*update)
        elif call == "sample" and model.rows:
            batch = buffer.sample(20)
            by_k = {row["k"]: row for row in model.rows}
            assert batch.ids.tolist() == [ids[k] for k in batch.k.tolist()]
            assert batch.note.tolist() == [by_k[k]["note"] for k in batch.k.tolist()]
            positive = [row["p"] for row in model.rows if row["p"]]
            if rule == "fifo" and positive:
                drawn = np.array([by_k[k]["p"] for k in batch.k.tolist()])
                assert np.allclose(batch.weights, (min(positive) / drawn) ** (0.6 * 0.4))
            else:
                assert batch.weights.eq(1).all()
        elif call == "clear":
            buffer.clear()
            model = Model(capacity, rule, newest)
        assert len(buffer) == len(model.rows)
        if model.rows:
            contents = buffer.contents()
            for name in ("k", "p", "note"):
                assert contents[name].tolist() == [row[name] for row in model.rows]
            assert contents.ids.tolist() == [ids[row["k"]] for row in model.rows]
    buffer.check()


SPLIT_PRESETS = [
    ("fifo", {}),
    ("reservoir", {}),
    ("reward", {}),
    ("dual_memory", {"keep": "reservoir"}),
    ("dual_memory", {"keep": "reward"}),
    ("task_balanced", {}),
    ("task_balanced", {"keep": "fifo"}),
]


@pytest.mark.parametrize(("name", "options"), SPLIT_PRESETS)
def test_any_split_leaves_the_same_rows(kit, name, options):
    rng = random.Random(0)
    rows = [{"k": k, "reward": rng.randint(-3, 3), "task": rng.randrange(4)} for k in range(70)]
    singly, at_once, mixed = (kit.preset(name, 20, **options) for _ in range(3))
    for row in rows:
        singly.add(row)
    at_once.extend(columns(rows))
    for start, stop in [(0, 3), (3, 27), (27, 28), (28, 70)]:
        mixed.extend(columns(rows[start:stop]))
    assert singly.held() == at_once.held() == mixed.held()
    assert len(singly) == 20
