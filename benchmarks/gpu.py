"""Checks rlblocks on a GPU, then times whatever passed and counts its launches.

Needs only torch, Triton, numpy, attrs, pytest and hypothesis, and no network.
"""

import argparse
import contextlib
import platform
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any

import torch

from benchmarks.gpu_steps import MOST_LAUNCHES, STAND_IN, WORKLOADS, contenders, launches, stand_in
from benchmarks.report import table
from benchmarks.timing import race
from benchmarks.workloads import Step
from rlblocks.storage.devices import usable_device

ROOT = Path(__file__).resolve().parents[1]
_SUITE = "tests/behaviour tests/devices/on_device.py tests/devices/test_cuda.py"
CHECKS = {  # pytest's arguments
    "torch": f"{_SUITE} --backend torch",
    "triton": f"{_SUITE} tests/devices/triton_results.py --backend triton",
    "graphs": "tests/devices/captured.py",
    "compiled": "tests/devices/test_compile.py",
}
_FOR_CHECKS, _FOR_BUILDING = 0.5, 0.85  # by when each must end, as a share of the time


def failed_checks(names: Sequence[str], device: str, deadline: float) -> list[str]:
    """Runs them side by side, as each is bound by the host. One that runs out of time fails."""
    failed, running = [], []
    with contextlib.ExitStack() as stack:
        for name in names:
            command = ["pytest", *CHECKS[name].split(), "--device", device, "--tb=short"]
            command += ["-p", "tests.devices.thinned", "-p", "no:cacheprovider"]
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                [sys.executable, "-m", *command], cwd=ROOT, stdout=log, stderr=subprocess.STDOUT
            )
            stack.callback(process.kill)
            running.append((name, command, log, process))
        for name, command, log, process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - monotonic()))
            late = "\nOut of time: give more --minutes." * (process.poll() is None)
            failed += [name] * (process.poll() != 0)
            process.kill()
            process.wait()
            log.seek(0)
            print(f"\n$ {' '.join(command)}\n{log.read().strip()}{late}", flush=True)
    return failed


def built(
    options: argparse.Namespace, usable: set[str], deadline: float
) -> tuple[dict[str, dict[str, Step]], list[str]]:
    """The steps by workload and title, and those that failed. Compiling is slow, so comes last."""
    steps: dict[str, dict[str, Step]] = {name: {} for name in options.workloads}
    wanted, failed = [], []
    for name in options.workloads:
        agent = replace(WORKLOADS[name], capacity=options.capacity or WORKLOADS[name].capacity)
        for title, (needs, build) in contenders(agent, options.device).items():
            wanted += [("compiled" in needs, name, title, build)] * (needs <= usable)
    for _, name, title, build in sorted(wanted, key=lambda each: each[0]):
        try:
            if monotonic() > deadline:
                raise TimeoutError("out of time: give more --minutes")
            step = build()
            step()
            steps[name][title] = step
        except Exception:
            traceback.print_exc()
            failed.append(f"{title} on {name}")
    return steps, failed


def measure(options: argparse.Namespace, usable: set[str], deadline: float) -> list[str]:
    """Prints the tables. Returns what failed, or took more launches than it may."""

    def clock() -> float:
        if "cuda" in usable:
            torch.cuda.synchronize()  # a turn ends when the device has done its work
        return perf_counter()

    def show(heading: str, cells: dict[str, dict[str, Any]]) -> None:
        rows: dict[str, dict[str, Any]] = {}
        for name, column in cells.items():
            for title, cell in column.items():
                rows.setdefault(title, {heading: title})[name] = cell
        print(f"\n{table(list(rows.values()))}", flush=True)

    steps, failed = built(options, usable, deadline)
    times = {name: race(each, options.rounds, options.turn, clock) for name, each in steps.items()}
    show("Microseconds a step" + " (the host's alone)" * bool(STAND_IN), times)
    if "cuda" in usable:  # last, as the profiler slows every later launch
        counts = {
            name: {title: launches(step) for title, step in each.items() if "captured" not in title}
            for name, each in steps.items()
        }
        show("Launches a step", counts)
        for (name, title), most in MOST_LAUNCHES.items():
            if counts.get(name, {}).get(title, 0) > most:
                failed.append(f"at most {most} launches for {title} on {name}")
    return failed


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", choices=["checks", "timings"])
    parser.add_argument("--parts", nargs="+", choices=CHECKS, help="what is checked and timed")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--capacity", type=int, help="in place of each workload's own")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--turn", type=float, default=0.05, help="seconds for one contender")
    parser.add_argument("--minutes", type=float, default=10, help="for the whole command")
    options, start = parser.parse_args(arguments), monotonic()
    try:
        on_gpu = usable_device(options.device).type == "cuda"
    except ValueError as error:
        parser.error(str(error))
    parts = options.parts or (list(CHECKS) if on_gpu else ["torch", "compiled"])
    hardware = torch.cuda.get_device_name() if on_gpu else "CPU, no GPU"
    print(f"{hardware}; Python {platform.python_version()}, torch {torch.__version__}", flush=True)
    failed, seconds = [], 60 * options.minutes
    if options.only != "timings":
        # Triton's kernels give no values on the stand-in.
        names = [name for name in parts if not (STAND_IN and name == "triton")]
        failed = failed_checks(names, options.device, start + _FOR_CHECKS * seconds)
    if options.only != "checks":
        with stand_in().without_values() if STAND_IN else contextlib.nullcontext():
            usable = {options.device, *parts}.difference(failed)
            failed += measure(options, usable, start + _FOR_BUILDING * seconds)
    if failed:
        print(f"\nFAILED: {'; '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
