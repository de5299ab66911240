"""The command `rlblocks`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import attrs

from rlblocks.experiments.curricula import CURRICULA
from rlblocks.experiments.figure import plot_capacities, plot_results, plot_tasks
from rlblocks.experiments.methods import built_in_methods
from rlblocks.experiments.names import unknown
from rlblocks.experiments.reading import load_experiment
from rlblocks.experiments.results import FILE_NAME
from rlblocks.experiments.runner import run
from rlblocks.extras import import_extra


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    options = _parse(arguments)
    if os.getcwd() not in sys.path:  # As `python -m` does, for "module:function".
        sys.path.insert(0, os.getcwd())
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _run(options)
    except KeyboardInterrupt:
        print("rlblocks: interrupted; the same command goes on from here", file=sys.stderr)
        return 130
    except (ValueError, TypeError, OSError, ImportError, RuntimeError) as error:
        if hasattr(error, "__notes__"):
            raise  # It came from a run, so the traceback is the useful part.
        print(f"rlblocks: {error}", file=sys.stderr)
        return 1 if isinstance(error, RuntimeError) else 2


def _run(options: argparse.Namespace) -> int:
    import_extra("matplotlib", "experiments")
    keys = ("seeds", "capacity", "scale", "forward_transfer", "score", "boundaries", "device")
    changes = {key: value for key in keys if (value := getattr(options, key)) is not None}
    experiment = load_experiment(options.experiment)
    named = {method.name: method for method in experiment.methods}
    for name in options.methods or ():
        if ":" not in name and name not in (known := [*named, *built_in_methods()]):
            raise unknown("method", name, known)
    methods = [named.get(name, name) for name in dict.fromkeys(options.methods or named)]
    experiment = attrs.evolve(experiment, methods=methods, **changes)
    names = [method.name for method in experiment.methods]
    if options.baseline not in (None, *names):
        raise unknown("baseline", options.baseline, names)
    out = (options.out or Path("results", Path(options.experiment).stem)).expanduser()

    results = run(
        experiment,
        out,
        workers=options.workers,
        progress=not options.quiet,
        tensorboard=options.tensorboard,
    )
    print(results.table(options.baseline))
    print(f"\nMeans over seeds, with 95% bootstrap intervals.\nResults: {out / FILE_NAME}")
    figures = {"figure.png": plot_results, "tasks.png": plot_tasks}
    if isinstance(experiment.capacity, tuple):
        figures["capacities.png"] = plot_capacities
    for name, plot in figures.items() if results.runs else ():
        plot(results).savefig(out / name)
        print(f"Figure:  {out / name}")
    return 1 if results.failures else 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"rlblocks: warning: {message}", file=sys.stderr)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rlblocks",
        description="Trains agents with their buffers through a curriculum, and compares them.",
        epilog="Options replace the settings of the file. A rerun goes on where it stopped.",
    )
    add = parser.add_argument
    add(
        "experiment",
        nargs="?",
        help=f"a TOML file, or one of {', '.join(CURRICULA)} (default: minigrid-small)",
    )
    add(
        "--methods",
        nargs="+",
        metavar="NAME",
        help="lifelong, a baseline such as ewc or unlimited, a preset, or module:function",
    )
    add("--seeds", nargs="+", type=int, metavar="SEED", help="one run for each method and seed")
    add("--capacity", nargs="+", metavar="ROWS", help="one size of buffer, or several")
    add("--scale", type=float, metavar="FACTOR", help="multiplies the steps and the capacity")
    add("--score", help="success, return, or info:KEY")
    add("--boundaries", help="known, or hidden from agents and buffers")
    add("--device", help="for agents and buffers, such as cuda")
    add("--out", type=Path, metavar="DIR", help="for results and figure (default: results/NAME)")
    add("--workers", type=int, metavar="N", help="processes (default: one for each core)")
    add("--baseline", metavar="NAME", help="also show paired differences from this method")
    add(
        "--forward-transfer",
        action=argparse.BooleanOptionalAction,
        help="also train on each task alone, once a seed (default: yes)",
    )
    add("--tensorboard", action="store_true", help="log the curves to DIR/tensorboard")
    add("--quiet", action="store_true", help="no progress bar")
    options, extra = parser.parse_known_args(arguments)
    if extra:
        flags = [f"--{key.replace('_', '-')}" for key in vars(options) if key != "experiment"]
        parser.error(str(unknown("argument", extra[0], flags)))
    if sizes := options.capacity:
        if options.experiment is None and len(sizes) > 1 and not _is_number(sizes[-1]):
            options.experiment = sizes.pop()  # as in `--capacity 500 study.toml`
        if not all(map(_is_number, sizes)):
            parser.error(f"--capacity takes numbers, got {' '.join(sizes)}")
        options.capacity = [*map(float, sizes)] if len(sizes) > 1 else float(sizes[0])
    options.experiment = options.experiment or "minigrid-small"
    return options


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
