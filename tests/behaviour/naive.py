"""What readers must make of some steps, worked out one row at a time from lists."""

import dataclasses

import numpy as np
import torch

from rlblocks import DiscountedReturn, FrameStack, NStep, Slice

GAMMA = 0.5  # so that sums of small integers are exact


@dataclasses.dataclass(frozen=True)
class Around:
    """A user's reader, which shows its whole window."""

    before: int
    after: int

    def __call__(self, window):
        return {
            "around": window["k"],
            "real": window.real,
            "positions": window.positions,
            "edge": window.at("obs", -self.before),
        }


@dataclasses.dataclass(eq=False)
class Step:
    fields: dict
    episode: list
    stream: list
    position: int
    number: int  # in the stream
    given: dict  # its fields as they came, before any cut

    @property
    def k(self):
        return self.fields["k"]

    @property
    def ends(self):
        return bool(np.all(self.fields["terminated"] | self.fields["truncated"]))

    def near(self, before, after):
        """The steps of its episode so far that lie within this reach."""
        return self.episode[max(self.position - before, 0) : self.position + after + 1]


class World:
    """Streams of steps. Each step has its number `k`, and frames that no other episode has."""

    def __init__(self, rng, agents=()):
        self.rng, self.agents = rng, agents
        self.end_chance = rng.choice([0.05, 0.15, 0.4])
        self.steps, self.streams = [], {}

    def step(self, number, after_gap=False):
        """A step that does not follow its stream's last cuts the episode."""
        if after_gap:
            self.cut([number])
        rng, k, stream = self.rng, len(self.steps), self.streams.setdefault(number, [])
        episode = stream[-1].episode if stream and not stream[-1].ends else []

        def each(draw):
            return np.array([draw() for _ in range(*self.agents or (1,))]).reshape(self.agents)

        terminated = each(lambda: rng.random() < self.end_chance * (1 if self.agents else 0.6))
        fields = {
            "k": k,
            "obs": episode[-1].fields["next_obs"] if episode else np.float32([-k - 1, number]),
            "next_obs": np.float32([k + 1, number]),
            "next_action": k + 1000,
            "reward": each(lambda: np.float32(rng.randint(-4, 4))),
            "cost": np.float32(rng.randint(0, 3)),
            "terminated": terminated | (episode[-1].fields["terminated"] if episode else False),
            "truncated": np.bool_(rng.random() < self.end_chance * 0.4),
            "task": number % 2,
        }
        step = Step(fields, episode, stream, len(episode), len(stream), dict(fields))
        for steps in (self.steps, episode, stream):
            steps.append(step)
        return step

    def cut(self, numbers):
        for number in numbers:
            stream = self.streams.get(number)
            if stream and not stream[-1].ends:
                stream[-1].fields["truncated"] = np.True_


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A choice of readers. `None` leaves one out."""

    n: int | None = None
    stack: int | None = None
    horizon: int | None = None
    around: Around | None = None
    slice: Slice | None = None

    @classmethod
    def drawn(cls, rng, ends=None):
        def maybe(chance, value):
            return value if rng.random() < chance else None

        number = rng.randint
        recipe = cls(
            maybe(0.5, number(1, 4)),
            maybe(0.45, number(1, 4)),
            maybe(0.15, number(1, 5)),
            maybe(0.35, Around(number(0, 3), number(0, 3))),
            ends and Slice(number(1, 4), rng.choice([0, 0, 1, 3]), rng.choice([1, 1, 2, 3]), ends),
        )
        return recipe if recipe.readers() else cls.drawn(rng)

    def readers(self):
        readers = [
            self.stack and FrameStack(self.stack),
            self.around,
            self.n and NStep(self.n, GAMMA, sums=["cost"]),
            self.slice,
            self.horizon and DiscountedReturn(GAMMA, self.horizon),
        ]
        return [reader for reader in readers if reader]

    @property
    def before(self):
        return max((self.stack or 1) - 1, self.around.before if self.around else 0)

    @property
    def after(self):
        return max(self.n or 1, self.horizon or 1, self.around.after + 1 if self.around else 1) - 1

    @property
    def crosses(self):
        return bool(self.slice) and self.slice.ends == "cross"

    def whole(self, step, held):
        """Whether the window of a single row has closed, and all of it is `held`."""
        window = step.near(self.before, self.after)
        closed = window[-1].ends or window[-1].position == step.position + self.after
        return closed and all(map(held, window))

    def _line(self, step):
        return (step.stream, step.number) if self.crosses else (step.episode, step.position)

    def drawable(self, step, held):
        if not self.slice:
            return self.whole(step, held)
        line, at = self._line(step)
        steps = line[at : at + self.slice.length]
        pads = self.slice.ends == "pad" or (self.slice.ends == "pad_short" and at == 0)
        long_enough = len(steps) == self.slice.length or (pads and steps[-1].ends)
        is_last = self.slice.ends in ("avoid", "pad_short") and steps[-1].ends
        return (
            (at % self.slice.stride == 0 or is_last)
            and long_enough
            and all(self.whole(each, held) for each in steps)
        )

    def slice_steps(self, step, held):
        """The burn-in and the slice, with `None` for padding."""
        (line, at), earlier = self._line(step), []
        for each in reversed(line[max(at - self.slice.burn_in, 0) : at]):
            if not all(map(held, each.near(self.before, 0))):
                break
            earlier.insert(0, each)
        later = line[at : at + self.slice.length]
        missing = self.slice.burn_in - len(earlier), self.slice.length - len(later)
        return [None] * missing[0] + earlier + later + [None] * missing[1]

    def read(self, step, held):
        """The row or slice that starts at `step`."""
        if not self.slice:
            return self._row(step)
        steps, own = self.slice_steps(step, held), self._row(step)
        zeros = {name: np.zeros_like(value) for name, value in own.items()}
        rows = [self._row(each) if each else zeros for each in steps]
        fields = {name: [row[name] for row in rows] for name in own}
        if self.slice.burn_in or self.slice.ends.startswith("pad"):
            fields["mask"] = [each is not None for each in steps]
        if self.crosses:
            fields["is_first"] = [each is not None and each.position == 0 for each in steps]
        return fields

    def _row(self, step):
        row, episode, at = dict(step.fields), step.episode, step.position
        covered = step.near(0, (self.n or 1) - 1)
        if self.n:
            last = covered[-1].fields
            row |= {name: last[name] for name in ("next_obs", "next_action", "terminated")}
            row |= {name: _discounted_sum(covered, name) for name in ("reward", "cost")}
            row["truncated"] = last["truncated"]
            row["discount"] = GAMMA ** len(covered) * ~last["terminated"]
        if self.horizon:
            row["return"] = _discounted_sum(step.near(0, self.horizon - 1), "reward")
        if self.stack:
            frames = [episode[0].fields["obs"], *(each.fields["next_obs"] for each in episode)]
            for name, end in ("obs", at), ("next_obs", at + len(covered)):
                row[name] = [frames[max(end - back, 0)] for back in range(self.stack)][::-1]
        if self.around:
            wanted = range(at - self.around.before, at + self.around.after + 1)
            found = [min(max(each, 0), len(episode) - 1) for each in wanted]
            row["around"], row["positions"] = [episode[each].k for each in found], found
            row["real"] = np.equal(wanted, found)
            row["edge"] = episode[found[0]].fields["obs"]
        return row


def _discounted_sum(steps, name):
    total, alive = 0, True
    for power, step in enumerate(steps):
        value, terminated = step.fields[name], step.fields["terminated"]
        total = total + GAMMA**power * value * alive
        if np.shape(value) == np.shape(terminated):  # an agent's sum ends with the agent
            alive = alive & ~terminated
    return total


def assert_rows(fields, expected):
    """`fields` `[n, ...]` are exactly these rows."""
    assert not expected or fields.keys() == expected[0].keys()
    for name in fields if expected else ():
        got, wanted = fields[name].numpy(), np.array([row[name] for row in expected])
        assert got.shape == wanted.shape, name
        assert np.array_equal(got, wanted), f"{name}: {got.tolist()} for {wanted.tolist()}"


def as_ids(ids):
    return torch.tensor(list(ids), dtype=torch.int64)
