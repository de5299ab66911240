"""Every memory on every built-in curriculum: the tables and figures of docs/lifelong.md.

Run `python -m benchmarks.lifelong`. After an interruption it goes on where it stopped.
"""

import argparse
from pathlib import Path

from benchmarks.report import rewrite
from rlblocks.experiments import Results, load_experiment, plot_results, run

DOCS = Path(__file__).parents[1] / "docs"
CURRICULA = ["small", "hard", "unbalanced"]
PRESETS = [
    "fifo",
    "reservoir",
    "surprise",
    "reward",
    "coverage",
    "dual_memory",
    "task_balanced",
    "unlimited",
]
PAPERS_RANKS = [
    {"use": "arrival_surprise", "name": "dual, surprise"},
    {"use": "dual_memory", "name": "dual, return", "keep": "return", "gamma": 0.9},
    {"use": "dual_memory", "name": "dual, coverage", "keep": "coverage", "refresh": 4},
]


def evidence(curriculum: str, seeds: int, out: Path, workers: int | None) -> Results:
    """The presets on `seeds` seeds, and the paper's slower ranks on half of them."""
    name = f"minigrid-{curriculum}"
    for buffers, count in (PRESETS, seeds), (PAPERS_RANKS, (seeds + 1) // 2):
        experiment = load_experiment(name, buffers=buffers, seeds=list(range(count)))
        run(experiment, out / name, workers=workers)
    names = [*PRESETS, *(str(rank["name"]) for rank in PAPERS_RANKS)]
    return Results.load(out / name).select(names, range(seeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="how many (default: 10)")
    parser.add_argument("--workers", type=int, help="processes (default: one for each core)")
    parser.add_argument("--out", type=Path, default=Path("results/lifelong"))
    parser.add_argument("--update-docs", action="store_true")
    options = parser.parse_args()
    for curriculum in CURRICULA:
        results = evidence(curriculum, options.seeds, options.out, options.workers)
        table = results.table(baseline="unlimited")
        print(f"\nminigrid-{curriculum}\n\n{table}", flush=True)
        if options.update_docs:
            rewrite(DOCS / "lifelong.md", {curriculum: table})
            figure = plot_results(results.select(PRESETS, range(options.seeds)))
            figure.savefig(DOCS / "figures" / f"lifelong-{curriculum}.png")


if __name__ == "__main__":
    main()
