"""Times rlblocks beside other replay buffers. The first run installs them into .venv-peers."""

import argparse
import shlex
import subprocess
import sys
import time
import traceback
from importlib import import_module
from typing import Any

from benchmarks import environment
from benchmarks.environment import PEERS, ROOT

SECTIONS = {  # each with its module in `benchmarks.sections`
    **dict.fromkeys(["agents", "rows", "episodes", "hindsight", "training"], "agents"),
    **dict.fromkeys(["presets", "blocks", "mix"], "blocks"),
    "cookbook": "cookbook",
    **dict.fromkeys(["frames", "games", "compressed"], "memory"),
    "completions": "completions",
    **dict.fromkeys(["peers", "storage"], "peers"),
    **dict.fromkeys(["capacity", "slices", "threads", "start"], "scaling"),
}
_EXAMPLES = """examples:
  python -m benchmarks --only rainbow --rounds 5
  python -m benchmarks agents presets --contenders rlblocks
  python -m benchmarks peers --only "prioritized sac" --contenders rlblocks cpprb
  python -m benchmarks storage --only "objects*"
"""


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    peers = [name for name in options.contenders if name in PEERS]
    failure = ""
    if peers and not options.here and not environment.is_active():
        failure = environment.set_up(peers)
        if not failure:
            command = [str(environment.PYTHON), "-m", "benchmarks", *arguments]
            return subprocess.run(command, cwd=ROOT).returncode
    skipped = {PEERS[name].title: failure for name in peers if failure}
    return _measure(options, shlex.join(["python", "-m", "benchmarks", *arguments]), skipped)


def section(name: str) -> Any:
    return getattr(import_module(f"benchmarks.sections.{SECTIONS[name]}"), name)


def _measure(options: argparse.Namespace, command: str, skipped: dict[str, str]) -> int:
    began = time.perf_counter()
    # Imported late: the process that only sets up the peers needs none of this.
    import torch

    from benchmarks import report
    from benchmarks.run import Run

    torch.set_num_threads(1)
    run = Run(options.contenders, options.only, options.rounds, skipped=skipped)
    if options.wall_time:
        run.clock = time.perf_counter
    if options.smoke:
        run.rounds, run.turn, run.max_capacity = 2, 0.001, 10_000
    results, failed = {}, []
    for name in options.sections or SECTIONS:
        rows = []
        try:
            for row in section(name)(run):
                rows.append(row)
                print(
                    f"[{time.perf_counter() - began:4.0f} s]",
                    *row.values(),
                    sep="  ",
                    file=sys.stderr,
                )
        except Exception:  # the minutes of the other sections are worth keeping
            traceback.print_exc()
            failed.append(name)
        if rows:
            results[name] = rows
            print(f"\n{name}: {section(name).__doc__}\n\n{report.table(rows)}\n", flush=True)
    if not (results or failed or run.skipped):
        print(f"No cell is named like {' or '.join(map(repr, options.only))}.", file=sys.stderr)
        return 2
    conditions = report.conditions(command, time.perf_counter() - began, run.skipped)
    clock = "wall" if options.wall_time else "CPU"
    print(f"Microseconds of {clock} time unless marked: median ± half the interquartile range.")
    print(conditions)
    if options.update_docs and not failed:
        page = ROOT / "docs/speed.md"
        shown = [name for name in results if f"<!-- {name} -->" in page.read_text(encoding="utf-8")]
        parts = {name: report.table(results[name]) for name in shown}
        report.rewrite(page, parts | {"conditions": conditions})
    if failed:
        print(f"These sections FAILED: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    everyone = ["rlblocks", *PEERS]
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
    add(
        "--only",
        nargs="+",
        default=["*"],
        metavar="CELL",
        help="rows by name, in any case; * is a wildcard",
    )
    add(
        "--contenders",
        nargs="+",
        choices=everyone,
        default=everyone,
        metavar="NAME",
        help=f"of {', '.join(everyone)}; rlblocks alone needs no other environment",
    )
    add("--rounds", type=int, default=15, help="turns that each contender takes (default: 15)")
    add("--wall-time", action="store_true", help="count the time on the wall")
    add("--cpu-time", action="store_false", dest="wall_time", help="count CPU time (the default)")
    add("--here", action="store_true", help="install nothing; use the peers of this environment")
    add("--smoke", action="store_true", help="tiny buffers and turns, to see that it all runs")
    add("--update-docs", action="store_true", help="rewrite docs/speed.md from a full run")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    narrowed = options.sections or options.only != ["*"] or options.contenders != everyone
    if options.update_docs and (narrowed or options.smoke or options.wall_time):
        parser.error(
            "--update-docs needs a full run: the page states one command for all its tables"
        )
    return options


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
