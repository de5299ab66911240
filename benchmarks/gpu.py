"""Checks rlblocks on a GPU with both back ends, and then times it there.

Needs only torch, Triton, numpy, attrs, pytest and hypothesis, and no network.
"""

import argparse
import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from benchmarks.agents import AGENTS, Agent
from benchmarks.contenders import ours
from benchmarks.operations import adding, on_device, operations_a_step, operations_an_agents_step
from benchmarks.report import table
from benchmarks.timing import race
from benchmarks.workloads import ALPHA, BETA, WORKLOADS, Rows, Step, Workload
from rlblocks import Buffer, presets
from rlblocks.extras import import_extra
from rlblocks.storage.devices import usable_device

ROOT = Path(__file__).resolve().parents[1]
TIMED = {"rainbow": AGENTS["Rainbow"], "fasttd3": AGENTS["FastTD3"]} | {
    name: WORKLOADS[name] for name in ("dqn", "sac", "massive", "pixels")
}


def failed_checks(device: str, backends: Sequence[str]) -> list[str]:
    """Runs the suite once for each back end. Returns those with which it failed."""
    failed = []
    for backend in backends:
        files = ["test_compile.py"] * (backend == "torch")  # a compiled step uses no other
        if device == "cuda":
            files += ["on_device.py", "test_cuda.py"] + ["triton_results.py"] * (
                backend == "triton"
            )
        command = ["pytest", "tests/behaviour", *(f"tests/devices/{name}" for name in files)]
        command += ["--device", device, "--backend", backend]
        print("$", *command, flush=True)
        if subprocess.run([sys.executable, "-m", *command], cwd=ROOT).returncode:
            failed.append(backend)
    return failed


class MultinomialBuffer:
    """The prioritized buffer that one would write in plain torch: no tree, ids or checks."""

    def __init__(self, capacity: int, device: str) -> None:
        self.mass = torch.zeros(capacity, device=device)
        self.highest = torch.ones((), device=device)
        self.fields: Rows = {}
        self.next = 0

    def extend(self, rows: Rows) -> None:
        capacity, count = len(self.mass), len(rows["reward"])
        self.fields = self.fields or {
            name: values.new_zeros(capacity, *values.shape[1:]) for name, values in rows.items()
        }
        slots = torch.arange(self.next, self.next + count, device=self.mass.device) % capacity
        for name, values in rows.items():
            self.fields[name][slots] = values
        self.mass[slots] = self.highest
        self.next = (self.next + count) % capacity

    def learn(self, priorities: Tensor) -> tuple[Rows, Tensor]:
        slots = torch.multinomial(self.mass, len(priorities), replacement=True)
        drawn, mass = self.mass[slots], (priorities + 1e-6) ** ALPHA
        self.mass[slots] = mass
        self.highest = torch.maximum(self.highest, mass.max())
        return _select(self.fields, slots), (drawn.min() / drawn) ** BETA


def learn(buffer: Buffer, priorities: Tensor) -> Any:
    batch = buffer.sample(len(priorities))
    if buffer.columns:
        buffer.update_items(batch.ids, {"surprise": priorities})
    return batch


def agents_contenders(workload: Agent, device: str, backends: Sequence[str]) -> dict[str, Step]:
    """As `contenders`, for a buffer with readers."""
    kind = "prioritized" if workload.prioritized else "uniform"
    priorities = workload.priorities.to(device)

    def stepping(graph: bool, **options: Any) -> Step:
        buffer = ours.filled(ours.agents_buffer(workload, **options), workload)
        add, rest = adding(buffer, workload), partial(learn, buffer, priorities)
        replay = _graphed(rest) if graph else rest
        return lambda: (add(), replay())

    return {
        f"{kind}, {backend}" + ", CUDA graph" * graph: stepping(
            graph, device=device, backend=backend
        )
        for backend in backends
        for graph in ((False, True) if device == "cuda" else (False,))
    } | {f"{kind}, delivered from the host": stepping(False, deliver_to=device)}


def contenders(workload: Workload, device: str, backends: Sequence[str]) -> dict[str, Step]:
    """A step of each full buffer. New rows are on the buffer's device already."""
    priorities = workload.no_learner()(None, None).to(device)

    def stepping(buffer: Any, replay: Callable[[Any], Step], home: str = device) -> Step:
        for rows in workload.filling():
            buffer.extend(on_device(home, rows))
        feed, rest = (
            workload.feed(lambda rows: on_device(home, rows), squeeze=False),
            replay(buffer),
        )
        return lambda: (buffer.extend(next(feed)), rest())

    def sampled(buffer: Buffer) -> Step:
        return lambda: buffer.sample(workload.sampled)

    def learned(buffer: Buffer) -> Step:
        return lambda: learn(buffer, priorities)

    steps = {}
    for backend in backends:
        for graph in (False, True) if device == "cuda" else (False,):
            buffer = presets.prioritized(
                workload.capacity, ALPHA, BETA, device=device, backend=backend, seed=0
            )
            title = f"prioritized, {backend}" + ", CUDA graph" * graph
            steps[title] = stepping(buffer, (lambda b: _graphed(learned(b))) if graph else learned)
    plain = MultinomialBuffer(workload.capacity, device)
    steps["torch.multinomial"] = stepping(plain, lambda b: lambda: b.learn(priorities))
    uniform = presets.fifo(workload.capacity, device=device, backend="torch", seed=0)
    steps["uniform, torch"] = stepping(uniform, sampled)
    on_host = presets.fifo(workload.capacity, deliver_to=device, seed=0)
    steps["uniform, delivered from the host"] = stepping(on_host, sampled, "cpu")
    slots = cycle(torch.randint(workload.capacity, (64, workload.sampled), device=device))
    steps["index_select alone"] = lambda: _select(plain.fields, next(slots))
    return steps


def _select(fields: Rows, slots: Tensor) -> Rows:
    return {name: values.index_select(0, slots) for name, values in fields.items()}


def _graphed(step: Step) -> Step:
    step()  # loads the kernels, which a capture cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def timings(options: argparse.Namespace, backends: Sequence[str]) -> str:
    def clock() -> float:
        if options.device == "cuda":
            torch.cuda.synchronize()  # a turn ends when the device has done its work
        return perf_counter()

    rows: dict[str, dict[str, Any]] = {}
    for name in options.workloads:
        workload = TIMED[name]
        workload = replace(workload, capacity=options.capacity or workload.capacity)
        build = agents_contenders if isinstance(workload, Agent) else contenders
        steps = build(workload, options.device, backends)
        for title, time in race(steps, options.rounds, options.turn, clock).items():
            rows.setdefault(title, {"Microseconds a step": title})[name] = time
        del steps  # before the next workload takes its memory
    return table(list(rows.values()))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", choices=["checks", "timings"])
    parser.add_argument("--backends", nargs="+", choices=["torch", "triton"])
    parser.add_argument("--workloads", nargs="+", choices=TIMED, default=list(TIMED))
    parser.add_argument("--capacity", type=int, help="in place of each workload's own")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--turn", type=float, default=0.1, help="seconds for one contender")
    options = parser.parse_args(arguments)
    on_gpu = options.device == "cuda"
    backends = options.backends or ["torch"] + ["triton"] * on_gpu
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    try:
        usable_device(options.device)
        if "triton" in backends:
            versions += f", Triton {import_extra('triton', 'triton').__version__}"
    except (ValueError, ImportError) as error:
        parser.error(str(error))
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU, no GPU'}; {versions}", flush=True)
    failed = [] if options.only == "timings" else failed_checks(options.device, backends)
    if options.only != "checks":
        steps = {
            name: operations_an_agents_step(AGENTS[name], "meta") for name in ("Rainbow", "FastTD3")
        }
        steps["prioritized sac"] = operations_a_step(WORKLOADS["sac"], "meta")
        counts = [{"Torch operations": n, **c, "In all": sum(c.values())} for n, c in steps.items()]
        print(f"\n{table(counts)}\n")
        print(timings(options, [backend for backend in backends if backend not in failed]))
    if failed:
        print(f"\nThe checks FAILED with: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
