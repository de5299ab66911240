"""The measurements. A section yields the rows of one table; a row's first cell is its name."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks import baselines, startup
from benchmarks.run import OURS, Run
from benchmarks.timing import Spread, figure
from benchmarks.workloads import ALPHA, BETA, Step, Workload

Row = dict[str, Any]

_TORCHRL = ("torchrl",)
_TARGETS = [  # cell, kind of step, workload, the speed-up that it must reach, the aim
    ("prioritized dqn", "prioritized", "dqn", 2.5, 5),
    ("prioritized sac", "prioritized", "sac", 3, 5),
    ("prioritized massive", "prioritized", "massive", 3, 5),
    ("prioritized pixels", "prioritized", "pixels", 1.2, None),
    ("uniform dqn", "uniform", "dqn", 2, 3),
    ("uniform sac", "uniform", "sac", 3, 5),
    ("uniform massive", "uniform", "massive", 3, 5),
    ("uniform pixels", "uniform", "pixels", 1.2, None),
    ("slices", "slices", "slices", 15, 50),
    ("prioritized slices", "prioritized_slices", "slices", 75, 250),
    ("keep-best 8", "keep_best", "keep-best 8", 10, 20),
    ("keep-best 1024", "keep_best", "keep-best 1024", 30, 100),
    ("no-numba dqn", "prioritized", "dqn", 1.2, 2),
    ("no-numba sac", "prioritized", "sac", 1.2, 2),
]


def peers(run: Run) -> Iterator[Row]:
    """Each workload beside every peer that can run it."""
    for cell, kind, name, must, aim in _TARGETS:
        if not run.wants(cell):
            continue
        workload, plain = run.workload(name), cell.startswith("no-numba")
        only = () if kind in ("uniform", "prioritized") and not plain else _TORCHRL
        builders = run.builders(kind, *_arguments(kind, workload), only=only)
        if plain and OURS in builders:
            builders[OURS] = partial(builders[OURS], backend="torch")
        if aim is None:
            builders["copy"] = partial(baselines.plain_copy, workload)
        times = run.race(builders)
        copy = times.pop("copy", None)
        row: Row = {"Step": cell, **times}
        if speed_up := _speed_up(times):
            row |= {"Speed-up": f"{figure(speed_up)}x", "Must": _verdict(speed_up >= must, must)}
            if aim:
                row["Aim"] = _verdict(speed_up >= aim, aim)
        if copy and OURS in times:
            row["Aim"] = _verdict(times[OURS].median <= copy.median, f"a copy, {copy}")
        yield row


def blocks(run: Run) -> Iterator[Row]:
    """The prioritized preset, the same buffer composed by hand, and with a user's block in it."""
    from benchmarks import user_blocks
    from benchmarks.contenders import ours

    for name, change in product(["dqn", "sac"], user_blocks.PAIRS):
        if not run.wants(cell := f"{name}, {change}"):
            continue
        workload = run.workload(name)
        builders = {
            title: partial(ours.learning, make(workload.capacity), workload, workload.no_learner())
            for title, make in zip(["Built in", "User's"], user_blocks.PAIRS[change], strict=True)
        }
        times = run.race(builders, patience=3 if change == "by hand" else 1)
        more = times["User's"].median / times["Built in"].median - 1
        row: Row = {"Step": cell, **times, "Change": f"{more:+.1%}"}
        yield row | {"Must": _verdict(more <= 0.05, "within 5%")} if change == "by hand" else row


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
            row: Row = {"Storage, sampler, call": cell, **times}
            if speed_up := _speed_up(times):
                row["Ahead"] = _verdict(speed_up > 1, speed_up)
            yield row


def features(run: Run) -> Iterator[Row]:
    """Other presets and readers, each beside `fifo` on the same rows."""
    from benchmarks.contenders import ours
    from rlblocks import presets

    n_step = {"gamma": 0.99, "n_step": 3}
    cells: list[tuple[str, str, Callable[..., Any], dict[str, Any]]] = [
        ("reservoir", "sac", presets.reservoir, {}),
        ("coverage", "sac", presets.coverage, {}),
        ("dual_memory", "sac", presets.dual_memory, {}),
        ("fifo, n_step=3", "sac", presets.fifo, n_step),
        ("reservoir, n_step=3", "sac", presets.reservoir, n_step),
        ("fifo, frame_stack=4", "frames", presets.fifo, {"frame_stack": 4}),
    ]
    for cell, name, preset, options in cells:
        if run.wants(cell):
            workload = run.workload(name, capacity=20_000)
            # Stacks are compared with storing whole stacks, which gives the same batches.
            whole = run.workload("pixels") if name == "frames" else workload
            buffer = preset(workload.capacity, seed=0, **options)
            times = run.race(
                {
                    "Step": partial(ours.replaying, buffer, workload, by_stream=bool(options)),
                    "Plain fifo": partial(ours.uniform, whole),
                }
            )
            yield {"Preset": cell, **times, "Ratio": _ratio(times, "Step", "Plain fifo")}


def capacity(run: Run) -> Iterator[Row]:
    """Time and memory of the prioritized preset, from 10,000 rows to 10,000,000."""
    from benchmarks.contenders import ours
    from rlblocks import presets

    sizes = sorted({min(10**power, run.max_capacity) for power in (4, 5, 6, 7)})
    buffers = {
        size: presets.prioritized(size, alpha=ALPHA, beta=BETA, seed=0)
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
            "Extra bytes a row, at most 40": _verdict(extra <= 40, f"{extra:.1f}"),
        }


def slices(run: Run) -> Iterator[Row]:
    """Whether the cost of slices grows with the buffer."""
    for kind in filter(run.wants, ["slices", "prioritized_slices"]):
        builders = {}
        for size in (100_000, 1_000_000):
            arguments = _arguments(kind, run.workload("slices", capacity=size))
            for title, build in run.builders(kind, *arguments, only=_TORCHRL).items():
                builders[f"{title}, {size:,}"] = build
        times = run.race(builders)
        row: Row = {"Preset": kind, **dict(sorted(times.items(), key=lambda x: OURS not in x[0]))}
        if OURS in run.contenders:
            growth = times[f"{OURS}, 1,000,000"].median / times[f"{OURS}, 100,000"].median
            row["Growth, at most 2x"] = _verdict(growth <= 2, growth)
        yield row


def threads(run: Run) -> Iterator[Row]:
    """Batches eight times the usual, with `torch.set_num_threads(1)` and `(2)`."""
    from benchmarks.contenders import ours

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
            step = getattr(ours, kind)(*_arguments(kind, larger))
            times = run.race({"One": partial(using, 1, step), "Two": partial(using, 2, step)})
            torch.set_num_threads(before)
            yield {"Step": cell, **times, "Speed-up": _ratio(times, "One", "Two")}


def start(run: Run) -> Iterator[Row]:
    """Seconds from `import rlblocks` to the first batch, in a process that has imported torch."""
    with tempfile.TemporaryDirectory() as directory:
        for cell, measure, limit in [
            ("cold cache", startup.cold, 10),
            ("warm cache", startup.warm, 2),
            ("read-only install", startup.read_only, None),
        ]:
            if run.wants(cell):
                try:
                    seconds = measure(directory, run.clock)
                except startup.Failed as error:
                    yield {"Start": cell, "Must": _verdict(False, str(error))}
                    continue
                spread = Spread.of(seconds)
                yield {
                    "Start": cell,
                    "Seconds": spread if len(seconds) > 1 else figure(spread.median),
                    "Processes": len(seconds),
                    "Must": _verdict(spread.median <= limit, f"{limit} s")
                    if limit
                    else _verdict(True, "works"),
                }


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


def _arguments(kind: str, workload: Workload) -> tuple[Any, ...]:
    return (workload, workload.no_learner()) if "prioritized" in kind else (workload,)


def _speed_up(times: dict[str, Spread]) -> float | None:
    """Against the fastest of the others, if both sides ran."""
    others = [spread.median for title, spread in times.items() if title != OURS]
    return min(others) / times[OURS].median if others and OURS in times else None


def _ratio(times: dict[str, Spread], above: str, below: str) -> str:
    return f"{figure(times[above].median / times[below].median)}x"


def _verdict(met: bool, what: float | str) -> str:
    text = what if isinstance(what, str) else f"{what:,.3g}x" if what < 1000 else f"{what:,.0f}x"
    return f"{text}: {'met' if met else '**missed**'}"
