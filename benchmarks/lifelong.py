"""The tables and the figure of docs/lifelong.md.

`python -m benchmarks.lifelong` trains their runs, and goes on where it was interrupted. `--saved`
reads them from benchmarks/lifelong_runs instead. `--seeds 10` runs the whole study.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.report import rewrite, table
from rlblocks.experiments import Estimate, Results, bootstrap, load_experiment, plot_tasks, run

DOCS, SAVED = Path(__file__).parents[1] / "docs", Path(__file__).parent / "lifelong_runs"
OURS = "lifelong"
BASELINES = ["ewc", "agem", "dual_memory", "fifo", "reset_replay", "reservoir", "reset"]
PLOTTED = [OURS, "clear", "dual_memory", "fifo"]
ABLATIONS = {
    "no specialist": {"use": OURS, "agent": {"specialist": False}},
    "no anchors": {"use": OURS, "agent": {"specialist": False, "frozen_anchor": 0}},
    "no average": {"use": OURS, "agent": {"average_rate": 0}},
    "no short-term memory": {"use": OURS, "short_term": 1, "short_term_share": 0},
}

# By curriculum, each method's number of seeds in the docs
STUDIES = {
    "minatar": {OURS: 10, "clear": 4} | dict.fromkeys(BASELINES, 1) | dict.fromkeys(ABLATIONS, 0),
    "minigrid-hard": dict.fromkeys(
        [OURS, "unlimited", "dual_memory", "no specialist", "no average"], 3
    ),
    "control": dict.fromkeys([OURS, "unlimited", "fifo"], 2),
}


def train(curriculum: str, out: Path, seeds: int | None, workers: int | None) -> Results:
    for name, usual in STUDIES[curriculum].items():
        if chosen := range(seeds or usual):
            method = {"name": name, **ABLATIONS[name]} if name in ABLATIONS else name
            settings = {"methods": [method], "seeds": chosen, "forward_transfer": False}
            run(load_experiment(curriculum, **settings), out / curriculum, workers=workers)
    return Results.load(out / curriculum)


def scores(results: Results, names: Iterable[str]) -> str:
    """Each method's score, and how far ours is above it on the seeds that it has."""
    metric, rows = "normalized" if results.settings["normalize"] else "final", []
    for name in filter(results.buffers.__contains__, names):
        values = results.metric(metric, name)
        row = {"method": name, "seeds": len(values), metric: _interval(bootstrap(values))}
        if metric == "normalized":
            row |= _by_task(results, np.nanmean(results.by_task(metric, name), axis=0))
        lead = "" if name == OURS else _interval(results.difference(OURS, name, metric))
        rows.append(row | {f"lead of {OURS}": lead})
    return table(rows)


def returns(results: Results) -> str:
    """Each game's mean return over the sequences that have it, beside that of the references."""
    ours = np.nanmean(results.by_task("final", OURS), axis=0)
    alone = [
        np.mean([each["returns"][-1][0] for each in results.scratch if each["task"] == task])
        for task in range(len(results.tasks))
    ]
    rows = {OURS: ours, "each game alone": alone, "ratio": ours / alone}
    return table(
        [{"mean return": name, **_by_task(results, values)} for name, values in rows.items()]
    )


def tables(found: dict[str, Results]) -> dict[str, str]:
    """By the name of their place in the page."""
    parts = {name: scores(results, STUDIES[name]) for name, results in found.items()}
    return parts | {"returns": returns(found["minatar"])}


def saved() -> dict[str, Results]:
    return {name: Results.load(SAVED / f"{name}.json") for name in STUDIES}


def _by_task(results: Results, values: Any) -> dict[str, str]:
    return {task: f"{value:.2f}" for task, value in zip(results.tasks, values, strict=True)}


def _interval(estimate: Estimate) -> str:
    digits = 0 if abs(estimate.value) > 10 else 2
    value, low, high = (f"{round(number, digits) + 0.0:.{digits}f}" for number in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, help="processes (default: one for each core)")
    parser.add_argument("--out", type=Path, default=Path("results/lifelong"))
    parser.add_argument("--saved", action="store_true", help="read the saved runs; train nothing")
    parser.add_argument("--update-docs", action="store_true", help="and the saved runs")
    parser.add_argument("--seeds", type=int, help="this many for every method and ablation")
    options = parser.parse_args()
    if options.saved:
        found = saved()
    else:
        found = {name: train(name, options.out, options.seeds, options.workers) for name in STUDIES}
    parts = tables(found)
    for name, text in parts.items():
        print(f"\n{name}\n\n{text}")
    if options.update_docs:
        rewrite(DOCS / "lifelong.md", parts)
        shown = found["minatar"].select(PLOTTED, [0])
        plot_tasks(shown).savefig(DOCS / "figures" / "lifelong-minatar.png")
        for name, results in found.items():
            results.save(SAVED / f"{name}.json")


if __name__ == "__main__":
    main()
