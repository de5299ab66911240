"""The figure of an experiment."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from rlblocks.experiments.results import Results
from rlblocks.experiments.statistics import bootstrap
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_COLUMNS = 4


def plot_results(results: Results) -> "Figure":
    """For each buffer, each task's success over training, above its share of the memory.

    Lines are means over seeds, bands are 95% intervals, and dashes mark the task changes. The
    strip on top has the colour of the task in training. Raises ValueError if there are no runs.
    """
    names = results.buffers
    if not names:
        raise ValueError("there are no runs to plot")
    columns = min(len(names), _MOST_COLUMNS)
    rows = math.ceil(len(names) / columns)
    size = (max(3.2 * columns, 8), 3.5 * rows + 0.4)
    figure = import_extra("matplotlib.figure", "plot").Figure(size, dpi=110, layout="constrained")
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[2, 1] * rows)
    for index, name in enumerate(names):
        row, column = divmod(index, columns)
        top = figure.add_subplot(grid[2 * row, column])
        bottom = figure.add_subplot(grid[2 * row + 1, column], sharex=top)
        curves = results.curves(name)
        _plot_success(top, curves, results.tasks)
        _plot_memory(bottom, curves)
        _mark_stages(top, bottom, results.settings["stages"])
        final = results.metric("final", name)
        title = f"{name}: final {final.mean():.2f} (n={len(final)})"
        top.set_title(title, fontsize="medium", parse_math=False)
        if column == 0:
            top.set_ylabel("success")
            bottom.set_ylabel("memory share")
    lines = figure.axes[0].lines[: len(results.tasks)]
    figure.legend(
        lines, results.tasks, loc="outside upper center", ncols=columns + 2, frameon=False
    )
    return figure


def _plot_success(axes: Any, curves: dict[str, np.ndarray], tasks: list[str]) -> None:
    for task in range(len(tasks)):
        mean, low, high = np.transpose([bootstrap(seeds) for seeds in curves["success"].T[task]])
        axes.plot(curves["steps"], mean, color=f"C{task}")
        axes.fill_between(curves["steps"], low, high, color=f"C{task}", alpha=0.2, linewidth=0)
    axes.set(xlim=(0, curves["steps"][-1]), ylim=(-0.03, 1.1))
    axes.tick_params(labelbottom=False)


def _plot_memory(axes: Any, curves: dict[str, np.ndarray]) -> None:
    held = curves["memory"][:, 1:]  # At step 0 the buffer is empty.
    axes.set(xlabel="steps", ylim=(0, 1))
    axes.locator_params(axis="x", nbins=4)
    if np.isnan(held).all():
        axes.text(0.5, 0.5, "no contents()", ha="center", va="center", transform=axes.transAxes)
        return
    shares = (held / np.maximum(held.sum(axis=2, keepdims=True), 1)).mean(axis=0)
    colors = [f"C{task}" for task in range(shares.shape[1])]
    axes.stackplot(curves["steps"], np.vstack([shares[:1], shares]).T, colors=colors, alpha=0.7)


def _mark_stages(top: Any, bottom: Any, stages: list[dict[str, int]]) -> None:
    start = 0
    for stage in stages:
        top.axvspan(start, start + stage["steps"], 0.965, 1, color=f"C{stage['task']}", linewidth=0)
        if start:
            for axes in (top, bottom):
                axes.axvline(start, color="0.3", linestyle="--", linewidth=0.8)
        start += stage["steps"]
