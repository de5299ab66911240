"""Any readers, under any eviction and removals, in both joins, against a list of slots."""

import random

import pytest
import torch

import rlblocks as rl
from tests.behaviour.kit import columns, seeds
from tests.behaviour.naive import Recipe, World, as_ids, assert_rows
from tests.behaviour.own_blocks import Scattering, anywhere

ENDS = [None, "avoid", "pad", "pad_short", "cross"]


EVICTIONS = [
    rl.FIFO,
    rl.FIFO,
    Scattering,
    lambda: anywhere,
    rl.Reservoir,
    lambda: rl.DropLowest("p"),
    lambda: rl.DropLowest("p", keep_newest=4),
    lambda: rl.TaskBalanced("p", max_tasks=4),
]


class Overheard:
    """An eviction policy that keeps a record of what another says."""

    def __init__(self, policy):
        self.policy, self.calls = policy, []
        for name in {"setup", "keeps_order", "keep_newest"} & set(dir(policy)):
            setattr(self, name, getattr(policy, name))

    def __call__(self, rows, table):
        slots = self.policy(rows, table)
        mask = torch.ones_like(slots) if rows.mask is None else rows.mask
        self.calls.append((rows["k"].clone(), slots.clone(), mask.clone()))
        return slots

    def news(self):
        calls, self.calls = self.calls, []
        rows = [row for call in calls for row in zip(*(x.tolist() for x in call), strict=True)]
        return [(k, slot) for k, slot, real in rows if real]


class Trial:
    """A buffer, and what it must hold: by slot, a step's number and its role."""

    def __init__(self, kit, seed, join, ends):
        rng = random.Random(f"{seed} {ends}")
        self.kit, self.join, self.ends, self.rng = kit, join, ends, rng
        self.recipe, self.streams = Recipe.drawn(rng, ends), rng.randint(1, 3)
        self.world = World(rng, rng.choice([(), (), (2,)]))
        self.eviction = rng.choice(EVICTIONS[: -1 if ends else None])
        self.sampler = rng.choice([rl.UniformSampler, lambda: rl.PrioritizedSampler("p")])
        self.shares_frames = join == "read" and (self.recipe.stack or 0) > 1 and ends != "cross"
        self.buffer = self.build(rng.choice([12, 19, 40, 70]))
        self.slots, self.ids, self.offered, self.dropped = [], {}, set(), set()

    def build(self, capacity):
        return self.kit.buffer(
            capacity,
            priorities={"p": rl.RandomPriority()},
            eviction=Overheard(self.eviction()),
            sampler=self.sampler(),
            readers=self.recipe.readers(),
            join=self.join,
            max_streams=4,
        )

    def start_of(self, k):
        return k[self.recipe.slice.burn_in] if isinstance(k, list) else k

    def held(self):
        steps = {k for k, role in self.slots if role == "step"}
        if self.shares_frames:  # a step's obs is in the slot before it
            frames = {(k, role == "first frame") for k, role in self.slots}
            needs = lambda s: (s.episode[s.position - 1].k, False) if s.position else (s.k, True)  # noqa: E731
            steps = {k for k in steps if needs(self.world.steps[k]) in frames}
        return steps

    def closed(self, step):
        """Whether the step has become a row, where steps are joined on write."""
        recipe = self.recipe
        if recipe.crosses and step.number + recipe.slice.after + recipe.after >= len(step.stream):
            return False
        return recipe.drawable(step, bool)

    # Calls

    def extend(self):
        rng, size = self.rng, self.rng.choice([1, 1, 3, 8, 20, self.buffer.capacity + 5])
        streams = rng.choice(
            [
                list(range(self.streams)),
                rng.choices(range(self.streams), k=size),
                [rng.randrange(self.streams)] * size,
            ]
        )
        masked = self.world.steps and rng.random() < 0.25
        mask = [not masked or rng.random() < 0.7 for _ in streams]
        # As after resets that nobody told the buffer of. Only a join looks for them.
        gaps = rng.choice([0, 0, 0.1, 0.6]) * self.buffer.tracks_episodes
        steps = [
            self.world.step(stream, rng.random() < gaps) if real else None
            for stream, real in zip(streams, mask, strict=True)
        ]
        rows = [(step or self.world.steps[0]).given for step in steps]
        if len(rows) == 1 and not masked:
            self.buffer.add(rows[0], streams[0])
            return self.follow(steps)
        given = streams[0] if len(set(streams)) == 1 else streams
        ids = self.buffer.extend(columns(rows), given, mask=mask if masked else None)
        self.follow(steps)
        held = self.held()
        assert ids.tolist() == [self.ids[s.k] if s and s.k in held else -1 for s in steps]

    def interleave(self):
        """Several environments on one stream are refused, and change nothing."""
        if self.kit.on_cpu and self.buffer.tracks_episodes:
            world, count = World(self.rng, self.world.agents), self.rng.randint(2, 5)
            world.end_chance = 0
            rows = [world.step(number).given for number in [*range(count)] * 4]
            with pytest.raises(ValueError, match=f"{count} environments.*streams="):
                self.buffer.extend(columns(rows), 3)
            self.follow([])

    def cut(self):
        numbers = self.rng.choice([None, [0], self.rng.choices(range(self.streams), k=2)])
        discard = self.rng.random() < 0.2
        self.buffer.end_episode(numbers, discard=discard)
        numbers = list(self.world.streams) if numbers is None else numbers
        self.world.cut(numbers)
        for number in numbers if discard and self.join == "write" else ():
            self.dropped |= {step.k for step in self.world.streams.pop(number, ())} - self.offered
        self.follow([])

    def remove(self):
        known = list(self.ids)[-2 * self.buffer.capacity :]
        chosen = self.rng.choices(known, k=self.rng.choice([1, 2, 6])) if known else []
        self.buffer.remove([-1, *(self.ids[k] for k in chosen)])
        self.slots = [
            (k, "removed") if k in chosen and role == "step" else (k, role)
            for k, role in self.slots
        ]

    def reload(self):
        other = self.build(self.buffer.capacity)
        other.load_state_dict(self.buffer.state_dict())
        self.buffer = other

    def resize(self):
        before, other = self.held(), self.build(self.rng.choice([13, 23, 64]))
        other.load_state_dict(self.buffer.state_dict())
        other.eviction.news()
        self.buffer, table, slots = other, other.table, len(self.slots)
        self.slots, self.ids = [], {}
        size = int(table.size)
        rows = table.rows(list(range(size)), "k", "next_obs") if size else {}
        for slot, held in enumerate(table.held.tolist()[:size]):
            k, role = self.start_of(rows["k"][slot].tolist()), "step" if held else "removed"
            if self.shares_frames and rows["next_obs"][slot, 0].item() < 0:
                role = "first frame"
            self.slots.append((k, role))
        self.follow([])
        assert self.held() == before if slots <= other.capacity else self.held() <= before
        assert self.shares_frames or len(self.held()) == min(len(before), other.capacity)

    def follow(self, steps):
        """Checks which rows were offered, and puts them where the eviction policy said."""
        news = [(self.start_of(k), slot) for k, slot in self.buffer.eviction.news()]
        roles = ["step"] * len(news)
        if self.join == "write":
            due = {s.k for s in self.world.steps if s.k not in self.offered and self.closed(s)}
            assert sorted(k for k, _ in news) == sorted(due - self.dropped)
            self.offered |= due
        else:
            first = lambda step: ["first frame"] * (self.shares_frames and step.position == 0)  # noqa: E731
            due = [(s.k, role) for s in filter(None, steps) for role in [*first(s), "step"]]
            assert [k for k, _ in news] == [k for k, _ in due]
            roles = [role for _, role in due]
        for (k, slot), role in zip(news, roles, strict=True):
            if slot >= 0 and len(self.slots) < self.buffer.capacity:
                self.slots.append((k, role))
            elif slot >= 0:
                self.slots[slot] = k, role
        ids = self.buffer.table.ids.tolist()
        for id, (k, role) in zip(ids, self.slots, strict=False):
            assert role != "step" or self.ids.setdefault(k, id) == id
        assert len(set(self.ids.values())) == len(self.ids), "an id came twice"

    # What must hold after each call

    def check(self):
        buffer, recipe, steps, held = self.buffer, self.recipe, self.world.steps, self.held()
        on_read = self.join == "read"
        present = (lambda step: step.k in held) if on_read else bool
        drawable = {k for k in held if not on_read or recipe.drawable(steps[k], present)}
        flags = buffer.table.drawable.tolist()
        assert flags[: len(self.slots)] == [r == "step" and k in drawable for k, r in self.slots]
        assert sum(flags) == len(drawable) == buffer.table.drawable_count.item()
        assert len(buffer) == len(held)
        if not held:
            return
        contents = buffer.contents()
        order = [self.start_of(k) for k in contents.k.tolist()]
        assert sorted(order) == sorted(held)
        assert contents.ids.tolist() == [self.ids[k] for k in order]
        if on_read:
            stored = {name: contents[name] for name in contents.fields if name != "p"}
            assert_rows(stored, [steps[k].fields for k in sorted(held)])
        if on_read and self.rng.random() < 0.3:
            self.check_episodes(held)
        asked = list(self.ids)[-2 * buffer.capacity :]
        got = buffer.get(as_ids(self.ids[k] for k in asked))
        found = torch.tensor([k in drawable for k in asked])
        assert got.weights.tolist() == found.tolist() and got.ids[~found].eq(-1).all()
        assert not any(values.any() for values in got[~found].fields.values())
        self.check_rows(got[found], recipe, [k for k in asked if k in drawable], present)
        if drawable:
            self.check_draw(buffer.sample(6), recipe, drawable, present)
        if drawable and on_read:
            self.check_other_readers(drawable, present)

    def check_episodes(self, held):
        runs = {}
        for step in (self.world.steps[k] for k in sorted(held)):
            previous = step.episode[step.position - 1].k if step.position else None
            runs[step.k] = [*runs.pop(previous, ()), step]
        wanted = sorted(runs.values(), key=lambda run: run[0].k)
        for episode, run in zip(self.buffer.episodes(), wanted, strict=True):
            assert_rows(episode.to("cpu").fields, [step.fields for step in run])
            assert episode.ids.tolist() == [self.ids[step.k] for step in run]

    def check_other_readers(self, drawable, present):
        """Readers for one call are refused, or give whole and right rows."""
        for ends in self.rng.choices([None, self.ends, *ENDS], k=8):
            recipe = Recipe.drawn(self.rng, ends)
            try:
                batch = self.buffer.sample(6, readers=recipe.readers())
            except ValueError as error:
                assert "reach further" in str(error)
            else:
                return self.check_draw(batch, recipe, drawable, present)

    def check_draw(self, batch, recipe, drawable, present):
        starts = (batch.k[:, recipe.slice.burn_in] if recipe.slice else batch.k).tolist()
        assert drawable.issuperset(starts) and batch.weights.gt(0).all()
        assert all(recipe.drawable(self.world.steps[k], present) for k in starts)
        self.check_rows(batch, recipe, starts, present)

    def check_rows(self, batch, recipe, starts, present):
        steps = [self.world.steps[k] for k in starts]
        assert_rows(batch.fields, [recipe.read(step, present) for step in steps])
        ids = [self.ids[k] for k in starts]
        if recipe.slice and self.join == "read":
            skip = recipe.slice.burn_in
            slices = [recipe.slice_steps(step, present)[skip:] for step in steps]
            ids = [[-1] * skip + [self.ids[s.k] if s else -1 for s in each] for each in slices]
        assert batch.ids.tolist() == ids


@pytest.mark.filterwarnings("ignore:a step's 'obs' is not")
@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("ends", ENDS)
@pytest.mark.parametrize("join", ["read", "write"])
def test_exactly_the_whole_rows_are_drawable_and_each_is_right(kit, join, ends, seed):
    trial = Trial(kit, seed, join, ends)
    print(trial.recipe, trial.buffer.eviction.policy, trial.buffer.capacity, trial.world.agents)
    calls = ["extend"] * 11 + ["cut"] * 3 + ["remove"] * 3 + ["reload", "resize", "interleave"]
    for call in ["extend", *trial.rng.sample(calls, len(calls))]:
        print(call)
        getattr(trial, call)()
        trial.check()
    trial.buffer.check()


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("ends", ENDS[1:])
def test_a_reservoir_of_segments_has_each_slice_once(kit, ends, seed):
    rng = random.Random(f"{seed} {ends}")
    recipe, world = Recipe.drawn(rng, ends), World(rng)
    width = recipe.before + recipe.slice.burn_in + recipe.slice.length + recipe.after
    segment = max(width + rng.choice([0, 1, 5]), 2)
    print(recipe, segment)

    def build(segments):
        blocks = {"eviction": rl.Reservoir(segment), "readers": recipe.readers()}
        return kit.buffer(segments * segment, max_streams=2, **blocks)

    roomy, tight = build(130), build(5)
    for call in range(6):
        streams = rng.choices([0, 1], k=rng.choice([1, 8, 20]))
        rows = columns([world.step(s).fields for s in streams])
        for buffer in roomy, tight:
            buffer.extend(rows, streams)
            if call in (1, 5):
                buffer.end_episode()
        if call in (1, 5):
            world.cut([0, 1])
        if call == 3:
            state, roomy = roomy.state_dict(), build(140)
            roomy.load_state_dict(state)
    for buffer in tight, roomy:
        batch = buffer.get(buffer.table.ids.cpu()[buffer.table.drawable.cpu()])
        steps = [world.steps[k] for k in batch.k[:, recipe.slice.burn_in].tolist()]
        assert_rows(batch.fields, [recipe.read(step, bool) for step in steps])
        assert len(set(steps)) == len(steps)
    wanted = {step for step in world.steps if recipe.drawable(step, bool)}
    waiting = {s for s in wanted if recipe.crosses and len(s.stream) - s.number < segment}
    assert wanted - waiting <= set(steps) <= wanted
