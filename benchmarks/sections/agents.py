"""The steps of real agents, beside the peers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks import baselines, same_rows
from benchmarks.agents import AGENTS, Goals
from benchmarks.contenders import Unable, by_hand, ours
from benchmarks.run import OURS, Row, Run, ratio, speed_up
from benchmarks.timing import Spread
from benchmarks.workloads import Step

BY_HAND, COPY = "By hand", "Copy"
# Peers also draw the few steps at the ends of their ring, whose stack or horizon is incomplete.
# cpprb drops the flag of a row whose n-th step is terminal, which here is one row in ten.
_LEAST_RIGHT = {OURS: 1.0, "cpprb": 0.8}


def agents(run: Run) -> Iterator[Row]:
    """Each agent's step beside every peer that can do it, a numpy ring and a bare copy."""
    for name in filter(run.wants, AGENTS):
        workload = run.fitted(AGENTS[name])
        others = {
            BY_HAND: partial(by_hand.agent, workload),
            COPY: partial(baselines.agents_copy, workload),
        }
        times = run.race(run.builders("agent", workload) | others)
        libraries = {title: time for title, time in times.items() if title not in others}
        row: Row = {"Step": name, **times, **speed_up(libraries)}
        yield row | ({"Over by hand": ratio(times, BY_HAND, OURS)} if OURS in times else {})


def rows(run: Run) -> Iterator[Row]:
    """The share of each contender's sampled rows that equal rows worked out one at a time."""
    for name in AGENTS:
        if not run.wants(cell := f"rows of {name}"):
            continue
        row: Row = {"Step": cell}
        for title, library in (run.libraries() | {BY_HAND: by_hand}).items():
            try:
                share = same_rows.share_right(library.agent, AGENTS[name])
            except Unable:
                continue
            if share < _LEAST_RIGHT.get(title, 0.97):
                raise AssertionError(f"only {share:.1%} of {title}'s rows are right for {name}")
            row[title] = f"{share:.1%}"
        yield row


def episodes(run: Run) -> Iterator[Row]:
    """Frames from 16 streams in one call, with short episodes and with long ones."""
    for name in "Atari DQN", "Rainbow":
        if run.wants(cell := f"{name}, 16 streams"):
            long = run.fitted(replace(AGENTS[name], streams=16, calls=1))
            short = replace(long, episode=50, episodes_a_period=10)
            both = {"Episodes of 500": long, "Episodes of 50": short}
            times = run.race({title: partial(ours.agent, one) for title, one in both.items()})
            yield {"Step": cell, **times, "Ratio": ratio(times, *reversed(both))}


def hindsight(run: Run) -> Iterator[Row]:
    """One row added and 256 sampled with hindsight goals, from episodes of 50 and of 5,000."""
    if not run.wants("hindsight"):
        return
    short = run.fitted(Goals())
    long = partial(ours.hindsight, replace(short, length=min(5000, short.capacity)))
    builders = run.builders("hindsight", short, only=("sb3",))
    times = run.race(builders | {"long": long} if OURS in builders else builders)
    libraries = {title: time for title, time in times.items() if title != "long"}
    yield {"Step": "hindsight", **libraries, **speed_up(libraries)}
    if OURS in times:
        row = {"Step": "hindsight, episodes of 5,000", OURS: times["long"]}
        yield row | {"Over episodes of 50": ratio(times, "long", OURS)}


def training(run: Run) -> Iterator[Row]:
    """The buffer's share of a prioritized Double DQN training step."""
    if not run.wants("dqn"):
        return
    # Flashbax is for learners written in JAX.
    libraries = run.libraries("torchrl", "tianshou", "cpprb")
    learners = {title: baselines.Learner(run.clock) for title in libraries}

    def build(title: str) -> Step:
        step = libraries[title].prioritized(run.workload("dqn"), learners[title].learn)
        return learners[title].watch(step)

    for title, whole in run.race({t: partial(build, t) for t in libraries}, patience=3).items():
        yield {
            "Buffer": title,
            "Training step": whole,
            "In the buffer": Spread.of(learners[title].outside),
            "Share": f"{Spread.of(learners[title].shares).median:.0%}",
        }
