"""What one choice of blocks costs beside another."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import rlblocks
from benchmarks import user_blocks
from benchmarks.agents import LIFELONG
from benchmarks.contenders import ours
from benchmarks.run import Row, Run, ratio

_LIFELONG = "fifo reservoir surprise reward coverage dual_memory task_balanced lifelong"


def presets(run: Run) -> Iterator[Row]:
    """The lifelong presets, each beside a `fifo` without readers on the same rows."""
    plain = run.fitted(LIFELONG)
    for name in filter(run.wants, _LIFELONG.split()):
        build = partial(ours.agent, preset=getattr(rlblocks.presets, name))
        builders = {f"n = {n}": partial(build, replace(plain, n_step=n)) for n in (1, 3)}
        times = run.race(builders | {"Plain fifo": partial(ours.agent, plain)})
        multiples = {
            f"{title}, in plain steps": ratio(times, title, "Plain fifo") for title in builders
        }
        yield {"Preset": name, **times, **multiples}


def blocks(run: Run) -> Iterator[Row]:
    """Built-in blocks beside a user's that do the same job, at 1,000,000 rows."""
    for change in user_blocks.PAIRS:
        if run.wants(cell := f"dqn, {change}"):
            workload = run.workload("dqn")
            builders = {
                title: partial(
                    ours.learning, make(workload.capacity), workload, workload.no_learner()
                )
                for title, make in zip(
                    ["Built in", "User's"], user_blocks.PAIRS[change], strict=True
                )
            }
            times = run.race(builders, patience=2)
            more = times["User's"].median / times["Built in"].median - 1
            yield {"Step": cell, **times, "Change": f"{more:+.1%}"}


def mix(run: Run) -> Iterator[Row]:
    """`Mix.sample(256)` over two buffers, beside 128 from each of them and 256 from the first."""
    for first, second in ("fifo", "reservoir"), ("prioritized", "fifo"):
        if run.wants(cell := f"mix of {first} and {second}"):
            workload = run.fitted(LIFELONG)
            built = (
                ours.agents_buffer(workload, getattr(rlblocks.presets, n)) for n in (first, second)
            )
            parts = [ours.filled(buffer, workload) for buffer in built]
            times = run.time(
                {
                    "Mix": partial(rlblocks.Mix(parts, seed=0).sample, 256),
                    "Its parts": lambda parts=parts: [part.sample(128) for part in parts],
                    "One buffer": partial(parts[0].sample, 256),
                }
            )
            yield {"Sample": cell, **times, "Mix over its parts": ratio(times, "Mix", "Its parts")}
