"""The tables and the figure of docs/lifelong.md.

`python -m benchmarks.lifelong` trains their runs, and goes on where it was interrupted. `--saved`
reads them from benchmarks/lifelong_runs instead.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.lifelong_studies import KNOBS, OURS, STUDIES
from benchmarks.report import rewrite, table
from rlblocks.experiments import Estimate, Results, bootstrap, plot_tasks

DOCS, SAVED = Path(__file__).parents[1] / "docs", Path(__file__).parent / "lifelong_runs"
_PLOTTED = [OURS, "clear", "dual_memory", "fifo"]
_PUBLISHED = [12.7, 30.9, 3.04]  # FAME's returns of DQN on each game alone


def tables(name: str, results: Results) -> dict[str, str]:
    """Those of one study, by the name of their place in the page."""
    if name == "tuning":
        return {name: _tuning(results)}
    if name == "full-length":
        return {name: _returns(results, results.buffers, "published", _PUBLISHED)}
    if name != "minatar":
        return {name: _scores(results)}
    alone = [
        np.mean([each["returns"][-1][0] for each in results.scratch if each["task"] == task])
        for task in range(len(results.tasks))
    ]
    return {name: _scores(results), "returns": _returns(results, [OURS, "clear"], "alone", alone)}


def tuning_scores(results: Results) -> dict[str, list[float]]:
    """By method, each value's final returns, over the mean of all runs on that game."""
    returns = {name: results.by_task("final", name) for name in results.buffers}
    usual = np.concatenate([*returns.values()]).mean(0)
    return {
        name: [(returns[f"{name} {value}"] / usual).mean() for value in values]
        for name, (_, values, _) in KNOBS.items()
    }


def saved(name: str) -> Results:
    return Results.load(SAVED / f"{name}.json")


def _tuning(results: Results) -> str:
    rows = []
    for name, scores in tuning_scores(results).items():
        option, values, best = KNOBS[name]
        shown = (f"**{value}**" if value == best else str(value) for value in values)
        row = {"method": name, "option": option, "values": ", ".join(shown)}
        rows.append(row | {"scores": ", ".join(f"{score:.2f}" for score in scores)})
    return table(rows)


def _scores(results: Results) -> str:
    """Each method's score, best first, and how far ours is above it, paired by seed."""
    metric, rows = "normalized" if results.settings["normalize"] else "final", []
    scores = {name: results.metric(metric, name) for name in results.buffers}
    for name, values in sorted(scores.items(), key=lambda each: -each[1].mean()):
        row = {"method": name, "seeds": len(values), metric: _interval(bootstrap(values))}
        if metric == "normalized":
            row |= _by_task(results, np.nanmean(results.by_task(metric, name), axis=0))
        lead = "" if name == OURS else _interval(results.difference(OURS, name, metric))
        rows.append(row | {f"lead of {OURS}": lead})
    return table(rows)


def _returns(results: Results, names: Iterable[str], title: str, reference: Any) -> str:
    """Each game's mean return over the sequences that have it, and its ratio to `reference`."""
    rows = [{"mean return": title, **_by_task(results, reference)}]
    for name in names:
        returns = np.nanmean(results.by_task("final", name), axis=0)
        ratio = f"{np.mean(returns / reference):.2f}"
        rows.append({"mean return": name, **_by_task(results, returns), "mean ratio": ratio})
    return table(rows)


def _by_task(results: Results, values: Any) -> dict[str, str]:
    return {task: f"{value:.2f}" for task, value in zip(results.tasks, values, strict=True)}


def _interval(estimate: Estimate) -> str:
    digits = 0 if max(map(abs, estimate)) > 10 else 2
    value, low, high = (f"{round(number, digits) + 0.0:.{digits}f}" for number in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=[*STUDIES], help="studies")
    parser.add_argument("--workers", type=int, help="processes (default: one for each core)")
    parser.add_argument("--out", type=Path, default=Path("results/lifelong"))
    parser.add_argument("--saved", action="store_true", help="read the saved runs; train nothing")
    parser.add_argument("--update-docs", action="store_true", help="and the saved runs")
    options = parser.parse_args()
    for name in options.only:
        study, out = STUDIES[name], options.out / name
        results = saved(name) if options.saved else study.train(out, options.workers)
        parts = tables(name, results)
        for title, text in parts.items():
            print(f"\n{title}\n\n{text}")
        if options.update_docs:
            rewrite(DOCS / "lifelong.md", parts)
            results.save(SAVED / f"{name}.json")
            if name == "minatar":
                first = results.select(_PLOTTED, study.seeds[:1])
                plot_tasks(first).savefig(DOCS / "figures" / "lifelong-minatar.png")


if __name__ == "__main__":
    main()
