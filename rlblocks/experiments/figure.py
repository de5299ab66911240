"""The figures of an experiment."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from rlblocks.experiments.records import method_of, score_key
from rlblocks.experiments.results import Results
from rlblocks.experiments.statistics import bootstrap
from rlblocks.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_COLUMNS = 4


def plot_results(results: Results) -> "Figure":
    """For each method, each task's score over training, above its share of the memory.

    Lines are means over seeds, bands are 95% intervals, and dashes mark the task changes. The
    strip on top has the colour of the task in training. Raises ValueError if there are no runs.
    """
    names, key = results.buffers, score_key(results.settings)
    if not names:
        raise ValueError("there are no runs to plot")
    columns = min(len(names), _MOST_COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = _new_figure(max(3.2 * columns, 8), 3.5 * rows + 0.4)
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[2, 1] * rows)
    for index, name in enumerate(names):
        row, column = divmod(index, columns)
        top = figure.add_subplot(grid[2 * row, column], sharey=figure.axes[0] if index else None)
        bottom = figure.add_subplot(grid[2 * row + 1, column], sharex=top)
        curves = results.curves(name)
        _plot_scores(top, curves, key)
        _plot_memory(bottom, curves)
        _mark_stages(results.settings, top, bottom)
        final = results.metric("final", name)
        title = f"{name}: final {final.mean():.2f} (n={len(final)})"
        top.set_title(title, fontsize="medium", parse_math=False)
        if column == 0:
            top.set_ylabel(key.replace("returns", "return"))
            bottom.set_ylabel("memory share")
    _legend(figure, figure.axes[0].lines[: len(results.tasks)], results.tasks, columns + 2)
    return figure


def plot_tasks(results: Results) -> "Figure":
    """For each task, every method's score over training, with 95% intervals over seeds.

    Raises ValueError if there are no runs.
    """
    names, key = results.buffers, score_key(results.settings)
    if not names:
        raise ValueError("there are no runs to plot")
    columns = min(len(results.tasks), _MOST_COLUMNS)
    rows = math.ceil(len(results.tasks) / columns)
    figure = _new_figure(max(3.4 * columns, 6.4), 2.8 * rows + 0.6)
    curves = [results.curves(name) for name in names]
    for task, title in enumerate(results.tasks):
        axes = figure.add_subplot(rows, columns, task + 1, xlabel="steps")
        for index, curve in enumerate(curves):
            _plot_band(axes, curve["steps"], curve[key][:, :, task], f"C{index}")
        _mark_stages(results.settings, axes)
        axes.set_title(title, fontsize="medium", parse_math=False)
        axes.set_xlim(0, curves[0]["steps"][-1])
        axes.margins(y=0.08)
        axes.locator_params(axis="x", nbins=4)
        axes.set_ylabel("" if task % columns else key.replace("returns", "return"))
    _legend(figure, figure.axes[0].lines[: len(names)], names, columns + 2)
    return figure


def plot_capacities(results: Results) -> "Figure":
    """Each method's final score against the capacity, with 95% intervals.

    Unlimited memory is a dashed line. Raises ValueError unless `capacity` was a list.
    """
    methods: dict[Any, dict[int, str]] = {}
    for run in results.runs:
        if "capacity" in run:
            methods.setdefault(method_of(run), {})[run["capacity"]] = run["buffer"]
    if not methods:
        raise ValueError("there are no runs to plot by capacity: give capacity as a list")
    figure, lines = _new_figure(6.4, 4), []
    axes = figure.add_subplot(xscale="log", xlabel="capacity, in transitions")
    for index, (method, names) in enumerate(methods.items()):
        sizes, color = sorted(names), f"C{index}"
        mean, low, high = np.transpose(
            [bootstrap(results.metric("final", names[s])) for s in sizes]
        )
        if names[sizes[0]] == method:  # It ran once, for all capacities.
            lines.append(axes.axhline(mean[0], color=color, linestyle="--"))
            axes.axhspan(*np.nan_to_num([low[0], high[0]], nan=mean[0]), color=color, alpha=0.15)
        else:
            lines += axes.plot(sizes, mean, "o-", color=color)
            axes.vlines(sizes, low, high, color=color)
    sizes = sorted({size for names in methods.values() for size in names})
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.set_ylabel(f"final {score_key(results.settings).replace('returns', 'return')}")
    _legend(figure, lines, list(methods), _MOST_COLUMNS)
    return figure


def _new_figure(width: float, height: float) -> "Figure":
    module = import_extra("matplotlib.figure", "plot")
    return module.Figure((width, height), dpi=110, layout="constrained")


def _legend(figure: "Figure", lines: Any, labels: list[str], columns: int) -> None:
    # Set afterwards, as matplotlib drops a label that starts with _ and reads $ as mathematics.
    blanks = ["-"] * len(labels)
    legend = figure.legend(lines, blanks, loc="outside upper center", ncols=columns, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _plot_band(axes: Any, steps: np.ndarray, scores: np.ndarray, color: str) -> None:
    mean, low, high = np.transpose([bootstrap(seeds) for seeds in scores.T])
    axes.plot(steps, mean, color=color)
    axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)


def _plot_scores(axes: Any, curves: dict[str, np.ndarray], key: str) -> None:
    for task in range(curves[key].shape[2]):
        _plot_band(axes, curves["steps"], curves[key][:, :, task], f"C{task}")
    axes.set_xlim(0, curves["steps"][-1])
    axes.margins(y=0.08)
    if key == "success":
        axes.set_ylim(-0.03, 1.1)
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


def _mark_stages(settings: dict[str, Any], top: Any, *others: Any) -> None:
    start = 0
    for stage in settings["stages"]:
        if others and "orders" not in settings:  # Elsewhere a colour is not one task's.
            color = f"C{stage['task']}"
            top.axvspan(start, start + stage["steps"], 0.965, 1, color=color, linewidth=0)
        for axes in (top, *others) if start else ():
            axes.axvline(start, color="0.3", linestyle="--", linewidth=0.8)
        start += stage["steps"]
