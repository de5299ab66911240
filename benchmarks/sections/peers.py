"""Buffers without readers, beside the peers."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

from benchmarks import baselines
from benchmarks.run import OURS, Row, Run, speed_up
from benchmarks.workloads import Step, Workload

_TORCHRL = ("torchrl",)
_CELLS = {  # the kind of step, and the workload
    **{
        f"{kind} {name}": (kind, name)
        for kind, name in product(["prioritized", "uniform"], ["dqn", "sac", "massive", "pixels"])
    },
    "slices": ("slices", "slices"),
    "prioritized slices": ("prioritized_slices", "slices"),
    "keep-best 8": ("keep_best", "keep-best 8"),
    "keep-best 1024": ("keep_best", "keep-best 1024"),
    "torch path, dqn": ("prioritized", "dqn"),
    "torch path, sac": ("prioritized", "sac"),
}


def peers(run: Run) -> Iterator[Row]:
    """Each workload without readers beside every peer that can run it."""
    for cell in filter(run.wants, _CELLS):
        kind, name = _CELLS[cell]
        workload, plain = run.workload(name), cell.startswith("torch path")
        only = () if kind in ("uniform", "prioritized") and not plain else _TORCHRL
        builders = run.builders(kind, *workload.arguments(kind), only=only)
        if plain and OURS in builders:
            builders[OURS] = partial(builders[OURS], backend="torch")
        if workload.image:
            builders["Copy"] = partial(baselines.plain_copy, workload)
        times = run.race(builders)
        libraries = {title: time for title, time in times.items() if title != "Copy"}
        yield {"Step": cell, **times, **speed_up(libraries)}


def storage(run: Run) -> Iterator[Row]:
    """400 rows in each kind of storage, with each sampler, beside TorchRL's equivalents."""
    arrays = Workload(400, 1, 100, episode=400).filling()[0]
    objects = [SimpleNamespace(**{k: v[i] for k, v in arrays.items()}) for i in range(400)]

    def build(library: Any, kind: str, sampler: str, call: str, directory: str) -> Step:
        rows = objects if kind == "objects" else arrays

        def filled() -> Any:
            folder = tempfile.mkdtemp(dir=directory) if kind == "memory-mapped" else ""
            stored = library.Stored(kind, sampler, 400, 100, folder)
            stored.extend(rows)
            return stored

        if call == "build and fill":
            return filled
        return partial(filled().extend, rows) if call == "fill" else getattr(filled(), call)

    for kind, sampler, call in product(
        ["in memory", "memory-mapped", "objects"],
        ["uniform", "without replacement", "prioritized"],
        ["sample", "iterate", "fill", "build and fill"],
    ):
        if run.wants(cell := f"{kind}, {sampler}, {call}"):
            with tempfile.TemporaryDirectory() as directory:
                times = run.race(
                    {
                        title: partial(build, library, kind, sampler, call, directory)
                        for title, library in run.libraries(*_TORCHRL).items()
                    }
                )
            yield {"Storage, sampler, call": cell, **times, **speed_up(times)}
