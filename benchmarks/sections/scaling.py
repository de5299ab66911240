"""How the cost follows the capacity and the threads, and what starting costs."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from time import perf_counter
from typing import Any

import torch

import rlblocks
from benchmarks.contenders import ours
from benchmarks.environment import ROOT
from benchmarks.run import OURS, Row, Run, ratio
from benchmarks.timing import Spread
from benchmarks.workloads import ALPHA, BETA, Step

_FIRST_STEP = """
import time, numpy, torch
times = [time.process_time()]
import rlblocks
times.append(time.process_time())
buffer = rlblocks.presets.prioritized(10_000, gamma=0.99, n_step=3, frame_stack=4, seed=0)
frame = numpy.zeros((84, 84), numpy.uint8)
for t in range(100):
    flags = {"terminated": t == 50, "truncated": False}
    buffer.add({"obs": frame, "action": 1, "reward": 0.5, "next_obs": frame, **flags})
batch = buffer.sample(32)
buffer.update_items(batch.ids, {"surprise": batch.reward})
print(*1000 * numpy.diff([*times, time.process_time()]))
"""


def capacity(run: Run) -> Iterator[Row]:
    """Time and memory of the prioritized preset, from 10,000 rows to 10,000,000."""

    sizes = sorted({min(10**power, run.max_capacity) for power in (4, 5, 6, 7)})
    buffers = {
        size: rlblocks.presets.prioritized(size, alpha=ALPHA, beta=BETA, seed=0)
        for size in sizes
        if run.wants(str(size))
    }
    builders = {}
    for size, buffer in buffers.items():
        workload = run.workload("sac", capacity=size)
        builders[str(size)] = partial(ours.learning, buffer, workload, workload.no_learner())
    times = run.race(builders)
    for size, buffer in buffers.items():
        extra = buffer.nbytes / size - run.workload("sac").row_bytes()
        yield {
            "Capacity": f"{size:,}",
            "Step": times[str(size)],
            "Extra bytes a row": f"{extra:.1f}",
        }


def slices(run: Run) -> Iterator[Row]:
    """Whether the cost of slices grows with the buffer."""
    for kind in filter(run.wants, ["slices", "prioritized_slices"]):
        builders = {}
        for size in (100_000, 1_000_000):
            arguments = run.workload("slices", capacity=size).arguments(kind)
            for title, build in run.builders(kind, *arguments, only=("torchrl",)).items():
                builders[f"{title}, {size:,}"] = build
        times = run.race(builders)
        row: Row = {"Preset": kind, **dict(sorted(times.items(), key=lambda x: OURS not in x[0]))}
        if OURS in run.contenders:
            row["Growth"] = ratio(times, f"{OURS}, 1,000,000", f"{OURS}, 100,000")
        yield row


def threads(run: Run) -> Iterator[Row]:
    """Batches eight times the usual, with `torch.set_num_threads(1)` and `(2)`."""

    def using(count: int, step: Step) -> Step:
        def threaded() -> Any:
            if torch.get_num_threads() != count:
                torch.set_num_threads(count)
            return step()

        return threaded

    before = torch.get_num_threads()
    for kind, name in product(["prioritized", "uniform"], ["massive", "pixels"]):
        if run.wants(cell := f"{kind} {name}"):
            larger = run.workload(name, sampled=8 * run.workload(name).sampled)
            step = getattr(ours, kind)(*larger.arguments(kind))
            on_the_wall = replace(run, clock=perf_counter)  # CPU time would add the threads up
            times = on_the_wall.time({"One": using(1, step), "Two": using(2, step)})
            torch.set_num_threads(before)
            yield {"Step": cell, **times, "Speed-up": ratio(times, "One", "Two")}


def start(run: Run) -> Iterator[Row]:
    """Milliseconds in a new process that has torch: the import, and on to a Rainbow update."""
    if run.wants("new process"):
        command = [sys.executable, "-c", _FIRST_STEP]
        runs = [subprocess.check_output(command, cwd=ROOT) for _ in range(min(run.rounds, 3))]
        imports, steps = zip(*(map(float, each.split()) for each in runs), strict=True)
        yield {"Start": "new process", "Import": Spread.of(imports), "First step": Spread.of(steps)}
