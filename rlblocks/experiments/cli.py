"""The command `rlblocks`."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import attrs

from rlblocks.experiments.buffers import built_in_buffers
from rlblocks.experiments.curricula import CURRICULA
from rlblocks.experiments.figure import plot_results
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
        _run(options)
    except KeyboardInterrupt:
        print("rlblocks: interrupted; the same command goes on from here", file=sys.stderr)
        return 130
    except (ValueError, TypeError, OSError, ImportError, RuntimeError) as error:
        if hasattr(error, "__notes__"):
            raise  # It came from a run, so the traceback is the useful part.
        print(f"rlblocks: {error}", file=sys.stderr)
        return 1 if isinstance(error, RuntimeError) else 2
    return 0


def _run(options: argparse.Namespace) -> None:
    import_extra("matplotlib", "experiments")
    keys = ("seeds", "capacity", "forward_transfer")
    changes = {key: value for key in keys if (value := getattr(options, key)) is not None}
    experiment = load_experiment(options.experiment)
    named = {recipe.name: recipe for recipe in experiment.buffers}
    for name in options.buffers or ():
        if ":" not in name and name not in (known := [*named, *built_in_buffers()]):
            raise unknown("buffer", name, known)
    buffers = [named.get(name, name) for name in dict.fromkeys(options.buffers or named)]
    experiment = attrs.evolve(experiment, buffers=buffers, **changes)
    names = [recipe.name for recipe in experiment.buffers]
    if options.baseline not in (None, *names):
        raise unknown("baseline", options.baseline, names)
    out = (options.out or Path("results", Path(options.experiment).stem)).expanduser()

    results = run(experiment, out, workers=options.workers, progress=not options.quiet)
    print(results.table(options.baseline))
    plot_results(results).savefig(out / "figure.png")
    print(f"\nMeans over seeds, with 95% bootstrap intervals.\nResults: {out / FILE_NAME}")
    print(f"Figure:  {out / 'figure.png'}")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rlblocks",
        description="Trains an agent through a curriculum with each buffer, and compares them.",
        epilog="Options replace the settings of the file. A rerun skips the finished runs.",
    )
    add = parser.add_argument
    add(
        "experiment",
        nargs="?",
        default="minigrid-small",
        help=f"a TOML file, or one of {', '.join(CURRICULA)} (default: %(default)s)",
    )
    add("--buffers", nargs="+", metavar="NAME", help="presets, unlimited, or module:function")
    add("--seeds", nargs="+", type=int, metavar="SEED", help="one run for each buffer and seed")
    add("--capacity", type=float, metavar="ROWS", help="the size of each buffer")
    add("--out", type=Path, metavar="DIR", help="for results and figure (default: results/NAME)")
    add("--workers", type=int, metavar="N", help="processes (default: one for each core)")
    add("--baseline", metavar="NAME", help="also show paired differences from this buffer")
    add(
        "--forward-transfer",
        action=argparse.BooleanOptionalAction,
        help="also train on each later task from scratch, once a seed (default: yes)",
    )
    add("--quiet", action="store_true", help="no progress bar")
    options, extra = parser.parse_known_args(arguments)
    if extra:
        flags = [f"--{key.replace('_', '-')}" for key in vars(options) if key != "experiment"]
        parser.error(str(unknown("argument", extra[0], flags)))
    return options
