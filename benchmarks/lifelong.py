"""The tables and figures of docs/lifelong.md.

Run `python -m benchmarks.lifelong`. After an interruption it goes on where it stopped.
"""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.report import rewrite, table
from rlblocks.experiments import Results, bootstrap, load_experiment, plot_results, run

DOCS = Path(__file__).parents[1] / "docs"


def each_its_own(rows: Any) -> Any:
    """A key that merges nothing."""
    return rows.arrivals


def cells(rows: Any) -> Any:
    """A key that merges steps whose observations and actions agree when coarsely rounded."""
    return (rows["obs"] * 10).round().long(), (rows["action"] * 2).round().long()


def variant(name: str, agent: dict[str, Any] | None = None, **options: Any) -> dict[str, Any]:
    return {"name": name, "use": {"use": "lifelong", **options}, "agent": agent or {}}


NO_MERGING = variant("without merging", key=each_its_own)
NO_ANCHORS = variant("without anchors", {"anchor": 0, "frozen_anchor": 0})
NO_FLOOR = variant("without the floor", {"floor": False})
NO_SHORT_TERM = variant("without short-term memory", short_term=1, short_term_share=0)
NO_FREEZING = variant("without freezing", {"frozen_anchor": 0})
ROUNDED = variant("merging rounded steps", key=cells)

# By name: the curriculum, changes to it, and each method with its number of seeds.
STUDIES: dict[str, tuple[str, dict[str, Any], list[tuple[Any, int]]]] = {
    "small": ("minigrid-small", {}, [("unlimited", 20), ("lifelong", 20), ("fifo", 5)]),
    "unbalanced": ("minigrid-unbalanced", {}, [("unlimited", 20), ("lifelong", 20)]),
    "hard": (
        "minigrid-hard",
        {},
        [
            ("unlimited", 20),
            ("lifelong", 20),
            (NO_MERGING, 5),
            (NO_ANCHORS, 5),
            (NO_FLOOR, 5),
            (NO_SHORT_TERM, 5),
            ("ewc", 5),
        ],
    ),
    "hundredth": (
        "minigrid-hard",
        {"capacity": 200},
        [("lifelong", 10), (NO_MERGING, 5), (NO_FREEZING, 5)],
    ),
    "hidden": ("minigrid-hard", {"boundaries": "hidden"}, [("unlimited", 5), ("lifelong", 5)]),
    "control": (
        "control",
        {},
        [
            ("unlimited", 5),
            ("lifelong", 5),
            ("fifo", 5),
            (NO_ANCHORS, 5),
            (NO_FREEZING, 5),
            (ROUNDED, 5),
        ],
    ),
}

PRESETS = [
    "fifo",
    "reservoir",
    "surprise",
    "reward",
    "coverage",
    {"use": "coverage", "name": "coverage of pairs", "field": ["obs", "action"]},
    "dual_memory",
    "task_balanced",
    "unlimited",
    "arrival_surprise",
    {"use": "dual_memory", "name": "dual, return", "keep": "return", "gamma": 0.9},
    {"use": "dual_memory", "name": "dual, coverage", "keep": "coverage", "refresh": 4},
]


def evidence(study: str, out: Path, workers: int | None) -> Results:
    curriculum, changes, methods = STUDIES[study]
    for method, seeds in methods:
        settings = {"methods": [method], "seeds": range(seeds), "forward_transfer": False}
        run(load_experiment(curriculum, **changes, **settings), out / study, workers=workers)
    return Results.load(out / study)


def summary(results: Results, reference: Results) -> str:
    """Each method beside unlimited memory in `reference`, on the seeds that it has."""
    unlimited = dict(
        zip(reference.seeds("unlimited"), reference.metric("final", "unlimited"), strict=True)
    )
    rows = []
    for name in sorted(results.buffers, key=lambda name: name != "unlimited"):
        final = results.metric("final", name)
        paired = bootstrap(final - [unlimited[seed] for seed in results.seeds(name)])
        rows.append(
            {
                "method": name,
                "seeds": len(final),
                "final score": bootstrap(final),
                "forgetting": bootstrap(results.metric("forgetting", name)),
                "minus unlimited": "-" if name == "unlimited" else paired,
            }
        )
    return table(rows)


def report(found: dict[str, Results], update_docs: bool) -> None:
    for study, results in found.items():
        text = summary(results, found["hard"] if study == "hundredth" else results)
        print(f"\n{study}\n\n{text}", flush=True)
        if update_docs:
            rewrite(DOCS / "lifelong.md", {study: text})
        if update_docs and study in ("small", "control"):
            shown = results.select(["fifo", "lifelong", "unlimited"], range(20))
            plot_results(shown).savefig(DOCS / "figures" / f"lifelong-{study}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, help="processes (default: one for each core)")
    parser.add_argument("--out", type=Path, default=Path("results/lifelong"))
    parser.add_argument("--update-docs", action="store_true")
    parser.add_argument("--presets", action="store_true", help="compare the other presets instead")
    options = parser.parse_args()
    if options.presets:
        for name in ("minigrid-small", "minigrid-hard", "minigrid-unbalanced"):
            experiment = load_experiment(name, methods=PRESETS, seeds=range(10))
            results = run(experiment, options.out / f"presets-{name}", workers=options.workers)
            print(f"\n{name}\n\n{results.table('unlimited')}", flush=True)
        return
    found = {study: evidence(study, options.out, options.workers) for study in STUDIES}
    report(found, options.update_docs)


if __name__ == "__main__":
    main()
