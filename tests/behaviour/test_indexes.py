"""The table's indexes, against a pass over its slots."""

import collections
import random

import numpy as np
import pytest
import torch

import rlblocks as rl
from tests.behaviour.kit import assert_frequencies, columns, seeds, walk
from tests.behaviour.naive import World
from tests.behaviour.own_blocks import Scattering, anywhere


class Mirror:
    """A sampler with an index of its own, which only `on_change` keeps current."""

    def setup(self, table):
        self.seen = torch.zeros(table.capacity, 4, dtype=torch.float64, device=table.device)

    def on_change(self, slots, table):
        self.seen[slots] = self.look(table)[slots]

    @staticmethod
    def look(table):
        cost = table["cost"] if "cost" in table else table["p"]
        parts = table.ids + 1, table["p"], cost, table.drawable
        return torch.stack([part.double() for part in parts], 1) * table.held[:, None]

    def __call__(self, batch_size, table):
        return table.random_slots(batch_size), None


class Slots:
    """A table's slots as lists."""

    def __init__(self, table):
        self.arrivals, self.p = table.arrivals.tolist(), table["p"].tolist()
        self.task, self.arrived = table["task"].tolist(), table.arrived.item()
        self.every = list(range(table.capacity))
        self.held = [slot for slot in self.every if self.arrivals[slot] >= 0]
        flags = table.drawable.tolist()
        self.drawable = [slot for slot in self.every if flags[slot]]

    def is_recent(self, slot, count):
        return self.arrivals[slot] >= self.arrived - count


def check_weighted(buffer, slots):
    for alpha, eps, normalize in (1.0, 0.0, "batch"), (0.5, 0.25, "buffer"):

        def ask(table, every, settings=(alpha, eps, normalize)):
            index = table.weighted("p", *settings)
            return index.masses(every), index.probabilities(every), index.total, index.least

        masses, chances, total, least = buffer.ask(ask, slots.every)
        drawable = np.isin(slots.every, slots.drawable)
        wanted = (np.array(slots.p) + eps) ** alpha * drawable
        if wanted.any():
            assert np.allclose(masses, wanted) and np.isclose(total, wanted.sum())
            assert normalize == "batch" or np.isclose(least, wanted[wanted > 0].min())
        wanted = wanted if wanted.any() else drawable
        assert np.allclose(chances, wanted / max(wanted.sum(), 1e-9))
        if slots.drawable:
            drawn = buffer.ask(lambda t, s=(alpha, eps, normalize): t.weighted("p", *s).draw(30))
            assert wanted[drawn].all()


def check_ranked(buffer, slots):
    empty, count = sorted({*slots.every} - {*slots.held}), len(slots.every) + 2
    for newest in 0, 3:
        got = buffer.ask(lambda t, n=newest: t.ranked("p", keep_newest=n).lowest(count)).tolist()
        ranked = [slot for slot in slots.held if not slots.is_recent(slot, newest)]
        ranked.sort(key=lambda slot: (slots.p[slot], slots.arrivals[slot]))
        assert sorted(got[: len(empty)]) == empty
        assert got[len(empty) :] == ranked + [-1] * (count - len(empty) - len(ranked))
    got = buffer.ask(lambda table: table.ranked("p", drawable=True).lowest(count)).tolist()
    ranked = sorted(slots.drawable, key=lambda slot: (slots.p[slot], slots.arrivals[slot]))
    assert got == ranked + [-1] * (count - len(ranked))


def check_newest(buffer, slots):
    order = sorted(slots.drawable, key=lambda slot: -slots.arrivals[slot])
    for ranks in torch.arange(len(order)).flip(0), torch.arange(min(len(order), 2)):
        got = buffer.ask(lambda table, ranks: table.newest(ranks), ranks)
        assert got.tolist() == [order[rank] for rank in ranks]


def check_groups(buffer, slots):
    def ask(table, tasks):
        groups = table.groups("task", 4)
        return groups.values, groups.counts, groups.draw(tasks)

    tasks = [0, 1, 5] * 8
    values, counts, drawn = (part.tolist() for part in buffer.ask(ask, tasks))
    wanted = collections.Counter(slots.task[slot] for slot in slots.drawable)
    assert list(zip(values, counts, strict=True))[: len(wanted)] == sorted(wanted.items())
    assert not any(counts[len(wanted) :])
    for task, slot in zip(tasks, drawn, strict=True):
        assert slot in slots.drawable and slots.task[slot] == task if task in wanted else slot == -1


def check_keyed(buffer, slots):
    keys = [0.0, 1.0, 2.0, 3.0, 2.5]
    newest = {slots.p[slot]: slot for slot in sorted(slots.held, key=slots.arrivals.__getitem__)}
    got = buffer.ask(lambda table, keys: table.keyed("p").find(keys), keys)
    assert got.tolist() == [newest.get(key, -1) for key in keys]


def check_split_by_age(buffer, slots):
    parts = buffer.ask(lambda table: [(p.count, p.draw(20)) for p in table.split_by_age(5)])
    for recent, (count, drawn) in zip((True, False), parts, strict=True):
        members = {slot for slot in slots.drawable if slots.is_recent(slot, 5) == recent}
        assert count == len(members) and set(drawn.tolist()) <= (members or {-1})


def check_slots_and_ids(buffer, slots):
    table = buffer.table
    assert len(table) == len(slots.held)
    assert torch.equal(buffer.sampler.seen.cpu(), Mirror.look(table).cpu())
    ids = table.ids.cpu()[slots.held]
    assert buffer.ask(lambda t, ids: t.locate(ids), ids).tolist() == slots.held
    rows = buffer.ask(lambda t, at: t.rows(at, "task"), torch.tensor([slots.held], dtype=int))
    assert rows["task"].tolist() == [[slots.task[slot] for slot in slots.held]]


CHECKS = [
    *(check_weighted, check_ranked, check_newest, check_groups),
    *(check_keyed, check_split_by_age, check_slots_and_ids),
]
STEPS = {
    "plain": {},
    "on read": {"readers": [rl.NStep(3, 0.5)], "join": "read"},
    "frames": {"readers": [rl.NStep(2, 0.5), rl.FrameStack(2)], "join": "read"},
}
EVICTIONS = [rl.FIFO, Scattering, lambda: rl.DropLowest("p", keep_newest=3), lambda: anywhere]


@pytest.mark.filterwarnings("ignore:the checkpoint had dropped")
@pytest.mark.parametrize("seed", seeds(4))
@pytest.mark.parametrize("steps", STEPS)
def test_every_index_follows_every_change(kit, steps, seed):
    rng = random.Random(seed)
    world, ids = World(rng), [-1]

    def build(capacity):
        blocks = {"eviction": EVICTIONS[seed % 4](), "sampler": Mirror()} | STEPS[steps]
        return kit.buffer(
            capacity, priorities={"p": lambda r, t: r["cost"]}, max_streams=2, **blocks
        )

    buffer = build(rng.choice([7, 33, 70, 150]))
    calls = ["extend"] * 6 + ["update", "remove"] * 2 + ["cut", "clear", "load", "refresh"]
    for call in ["extend", *rng.sample(calls, len(calls))]:
        print(call)
        chosen = rng.choices(ids[-2 * buffer.capacity :], k=rng.choice([1, 4, 20]))
        if call == "extend":
            streams = rng.choices([0, 1], k=rng.choice([1, 5, buffer.capacity + 3]))
            ids += buffer.extend(columns([world.step(s).fields for s in streams]), streams).tolist()
        elif call == "update":
            name = rng.choice(["p", "p", "cost"])
            buffer.update_items(chosen, {name: [float(rng.randrange(4)) for _ in chosen]})
        elif call == "remove":
            buffer.remove(chosen)
        elif call == "refresh":
            buffer.refresh("p", limit=9)
        elif call == "load":
            state, buffer = buffer.state_dict(), rng.choice([buffer, build(rng.choice([7, 40]))])
            buffer.load_state_dict(state)
            ids = [-1, *buffer.contents().ids.tolist()]
        else:
            buffer.end_episode() if call == "cut" else buffer.clear()
            world.cut([0, 1])
        slots = Slots(buffer.table)
        for check in rng.sample(CHECKS, 5):  # so that indexes are first built at any point
            check(buffer, slots)
    buffer.check()


def with_holes(kit, **options):
    """Rows 0 to 29 in the slots of their numbers, and which can be drawn."""
    buffer = kit.buffer(
        40,
        priorities={"p": lambda rows, table: rows["k"] % 4},
        readers=[rl.NStep(2, 0.5)],
        join="read",
        max_streams=1,
        **options,
    )
    k = np.arange(30)
    ids = buffer.extend(walk(30) | {"task": k % 3})
    buffer.remove(ids[[5, 20, 21]])
    return buffer, k, ~np.isin(k, [4, 5, 20, 21])


def test_draws_have_the_right_frequencies_among_holes(kit):
    buffer, k, drawable = with_holes(kit)
    lengths = np.array([8, 10, 8])[k // 10]
    for draw, chances in [
        (lambda t: t.random_slots(4000), 1),
        (lambda t: t.weighted("p", 2.0).draw(4000), (k % 4) ** 2),
        (lambda t: t.weighted("p", 1.0, 0.5).draw(4000, stratified=True), k % 4 + 0.5),
        (lambda t: t.groups("task").draw(t.arrivals.new_ones(4000)), k % 3 == 1),
        (lambda t: t.split_by_age(12)[0].draw(4000), k >= 18),
        (lambda t: t.split_by_age(12)[1].draw(4000), k < 18),
        (lambda t: t.episode_slots(4000), 1 / lengths),
    ]:
        assert_frequencies(buffer.ask(draw), drawable * chances)


def test_settings_coexist_and_annealing_piles_none_up(kit):
    buffer, k, drawable = with_holes(kit)
    sizes = []
    for alpha in np.linspace(0.1, 0.9, 12):
        for each in 1.0, alpha:
            got = buffer.ask(lambda t, at, a=each: t.weighted("p", a).masses(at), k)
            assert np.allclose(got, (k % 4) ** each * drawable)
        sizes.append(buffer.nbytes)
    assert sizes[3] == sizes[-1] > with_holes(kit)[0].nbytes


def test_an_index_that_was_kept_stays_right_while_others_come_and_go(kit):
    buffer, k, drawable = with_holes(kit)
    kept = buffer.table.weighted("p", 2.0)
    for alpha in 0.1, 0.2, 0.3, 0.4:
        buffer.table.weighted("p", alpha)
    buffer.update_items(buffer.contents().ids[:1], {"p": [7.0]})
    got = buffer.ask(lambda _, at: kept.masses(at), k)
    assert np.allclose(got, np.where(k, k % 4, 7) ** 2 * drawable)


KEEPERS = {
    "lowest": lambda: rl.DropLowest("p"),
    "short term": lambda: rl.DropLowest("p", keep_newest=3),
    "tasks": lambda: rl.TaskBalanced("p"),
    "reservoir": rl.Reservoir,
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_freed_slot_is_used_before_a_held_row_leaves(kit, keeper):
    rng, count = random.Random(0), 0
    priorities = {"p": lambda rows, table: -rows["k"]}  # each newcomer is the lowest so far
    buffer = kit.buffer(12, priorities=priorities, eviction=KEEPERS[keeper]())
    for size in 5, 3, 9, 30, 1, 2, 4, 20, 3:
        before, k = set(buffer.held()), np.arange(count, count := count + size)
        buffer.extend({"k": k, "task": k % 3})
        assert len(buffer) == min(len(before) + size, 12)
        assert len(before) + size > 12 or set(buffer.held()) == before | set(k)
        contents = buffer.contents()
        gone = rng.sample(range(len(contents)), 4)
        buffer.remove(contents.ids[gone])
        assert set(buffer.held()) == set(contents.k.tolist()) - set(contents.k[gone].tolist())


def test_fifo_uses_a_freed_slot_when_the_ring_reaches_it(kit):
    buffer = kit.buffer(5)
    ids = buffer.extend(walk(5))
    buffer.remove(ids[2:3])
    for k, held in (5, [1, 3, 4, 5]), (6, [3, 4, 5, 6]), (7, [3, 4, 5, 6, 7]):
        buffer.extend(walk(k + 1, k))
        assert buffer.held() == held
    buffer.remove(ids)  # the ids of the rows that have left find none of the newcomers
    assert buffer.held() == [5, 6, 7]


class OneOfEach:
    """A row replaces the held one with its key, even while there is room."""

    fills_room = True

    def __call__(self, rows, table):
        found = table.keyed("key").find(rows["key"])
        return torch.where(found >= 0, found, table.ranked("age").place(rows, among=found < 0))


@pytest.mark.parametrize("seed", seeds(2))
def test_a_policy_that_fills_the_room_replaces_rows_by_key(kit, seed):
    rng, model = random.Random(seed), {}
    priorities = {"key": lambda rows, table: rows["name"], "age": lambda rows, table: rows["k"]}
    buffer = kit.buffer(8, priorities=priorities, eviction=OneOfEach())
    for k in range(40):
        name = rng.randrange(4 + k // 3)
        buffer.add({"k": k, "name": name})
        model.pop(name, None)
        model = dict([*model.items(), (name, k)][-8:])
        if k % 7 == 6:
            buffer.remove(buffer.contents().ids[-1:])
            del model[name]
        assert buffer.held() == list(model.values())


@pytest.mark.parametrize("join", ["read", "write"])
def test_an_epoch_skips_rows_that_are_removed_before_or_during_it(kit, join):
    blocks = {"sampler": rl.SamplerWithoutReplacement(), "readers": [rl.NStep(2, 0.5)]}
    buffer = kit.buffer(40, join=join, max_streams=1, **blocks)
    ids = buffer.extend(walk(30))
    buffer.remove(ids[[5, 20]])
    left = set(range(30)) - {5, 20} - ({4} if join == "read" else set())
    for size in 7, 27, 100:
        batches = [batch.k.tolist() for batch in buffer.epoch(size)]
        assert sorted(sum(batches, [])) == sorted(left)  # noqa: RUF017
        assert all(len(batch) == size for batch in batches[:-1])
    batches = buffer.epoch(4)
    seen = set(next(batches).k.tolist())
    buffer.remove(ids[10:20])
    rest = [k for batch in batches for k in batch.k.tolist()]
    assert sorted(rest) == sorted(left - seen - set(range(10, 20)))
    buffer.check()


@pytest.mark.parametrize(
    ("share", "empty"), [(0.0, False), (0.3, False), (1.0, False), (0.3, True)]
)
def test_a_subset_is_mixed_into_other_slots_by_its_share(kit, share, empty):
    def sampler(count, table):
        return table.split_by_age(2)[0].mixed_into(given, share), None

    given = torch.tensor([0] * 6 + [0 if empty else -1], device=kit.device)
    buffer = kit.buffer(9, sampler=sampler)
    ids = buffer.extend({"x": np.arange(6)})
    if empty:
        buffer.remove(ids[4:])
    drawn = np.array([np.asarray(buffer.sample(7)["x"]) for _ in range(300)])
    newest = drawn >= 4
    assert (drawn[~newest] == 0).all() and (newest[:, -1] != empty).all()
    np.testing.assert_allclose(newest[:, :-1].mean(0), 0 if empty else share, atol=0.1)
    np.testing.assert_allclose(newest[:, :-1].mean(), 0 if empty else share, atol=0.02)
    assert empty or set(newest.sum(1) - int(7 * share)) <= {0, 1, 2}
    assert empty or abs(drawn[newest].mean() - 4.5) < 0.1


@pytest.mark.parametrize("call", [5, 300])
@pytest.mark.parametrize("combine", ["sum", "max"])
def test_newcomers_merge_with_all_rows_of_their_key(kit, combine, call):
    def merged(rows, table):
        return table.keyed("key").merge(rows, "merged", rows["own"], combine)

    buffer = kit.buffer(600, priorities={"key": lambda rows, _: rows["k"], "merged": merged})
    random = np.random.default_rng(0)
    keys, own = random.integers(call, size=2 * call), random.integers(-9, 9, size=2 * call)
    for part in slice(call), slice(call, None):
        buffer.extend({"k": keys[part], "own": own[part]})
    reduce = {"sum": np.sum, "max": np.max}[combine]
    ends = np.repeat([call, 2 * call], call)
    expected = [reduce(own[:end][keys[:end] == key]) for key, end in zip(keys, ends, strict=True)]
    assert list(buffer.held("merged")) == expected
