"""A picture of what a buffer holds."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rlblocks.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_GROUPS = 10  # as many as matplotlib has colours
_BINS = 30
_MOST_COLUMNS = 3

__all__ = ["plot_contents"]


def plot_contents(buffer: Any, by: str | None = None) -> "Figure":
    """Plots the share of each value of the field `by`, the ages, each priority, and the bytes.

    `by` names a field or priority with one value a row ("info.task" if nested), and colours the
    histograms too. Fractions are grouped in ranges; beyond ten values, the rarest form one group.
    Call `savefig(path)` on the result. Raises ValueError for an empty buffer or a bad `by`.
    """
    new_figure = import_extra("matplotlib.figure", "plot").Figure
    if len(buffer) == 0:
        raise ValueError("the buffer is empty: there is nothing to plot")
    fields, ages = _leaves(buffer.contents().fields), _array(buffer.ages())
    groups = {"all": np.ones(len(ages), bool)} if by is None else _groups(fields, by)
    histograms = [("age, in rows added since", ages)]
    histograms += [(f"priority {name}", _array(fields[name])) for name in buffer.columns]

    count = (by is not None) + len(histograms) + 1
    columns = 2 if count == 4 else min(count, _MOST_COLUMNS)
    rows = -(-count // columns)
    figure = new_figure((4 * columns, 2.8 * rows), layout="constrained")
    figure.suptitle(f"{len(buffer):,} of {buffer.capacity:,} rows, {buffer.nbytes:,} bytes in all")
    panels = (figure.add_subplot(rows, columns, index + 1) for index in range(count))
    colors = [f"C{index}" for index in range(len(groups))]
    if by is not None:
        shares = {label: members.mean() for label, members in groups.items()}
        _bars(next(panels), f"share by {by}", shares, "{:.1%}", colors)
    for title, values in histograms:
        axes = next(panels)
        parts = [values[members] for members in groups.values()]
        axes.hist(parts, _edges(values), stacked=True, color=colors)
        axes.set_title(title, parse_math=False)
        axes.set_ylabel("rows")
        axes.locator_params(axis="x", nbins=5)
    sizes = {name: value.nbytes for name, value in fields.items() if isinstance(value, Tensor)}
    _bars(next(panels), "bytes of contents()", sizes, "{:,.0f}", "0.5")
    return figure


def _leaves(tree: Any, path: str = "") -> dict[str, Any]:
    if not isinstance(tree, Mapping | tuple):
        return {path[1:]: tree}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {name: leaf for key, v in items for name, leaf in _leaves(v, f"{path}.{key}").items()}


def _array(values: Any) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.array([str(value) for value in values])
    values = values.cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def _groups(fields: dict[str, Any], by: str) -> dict[str, np.ndarray]:
    """Each group's label, and which rows are in it."""
    if by not in fields:
        raise ValueError(f"by={by!r} names no field or priority; choose from {', '.join(fields)}")
    values = _array(fields[by])
    if values.size != len(values):
        raise ValueError(f"by={by!r} must have one value a row, got shape {list(values.shape[1:])}")
    values = values.reshape(-1)
    distinct, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) <= _MOST_GROUPS:
        return {str(value): kinds == index for index, value in enumerate(distinct)}
    if values.dtype.kind == "f":
        finite = np.isfinite(values)
        edges = _edges(values[finite], 5)
        kinds = np.where(finite, np.digitize(values, edges[1:-1]), -1)
        groups = {f"{edges[i]:.6g} to {edges[i + 1]:.6g}": kinds == i for i in range(5)}
        return groups if finite.all() else {**groups, "not finite": ~finite}
    commonest = np.sort(np.argsort(-counts, kind="stable")[: _MOST_GROUPS - 1])
    groups = {str(distinct[index]): kinds == index for index in commonest}
    return {**groups, f"{len(distinct) - len(groups)} others": ~np.isin(kinds, commonest)}


def _edges(values: np.ndarray, bins: int = _BINS) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind != "f":  # Equally many whole numbers in each bin, or the bars would jump.
        width = np.ceil((high - low + 1) / bins)
        return np.arange(low, high + width + 1, width) - 0.5
    margin = max(abs(low) / 2, 0.5) if low == high else 0
    return np.linspace(low - margin, high + margin, bins + 1)


def _bars(axes: Any, title: str, lengths: Mapping[str, float], form: str, colors: Any) -> None:
    bars = axes.barh(range(len(lengths)), list(lengths.values()), color=colors)
    axes.set_yticks(range(len(lengths)), list(lengths), parse_math=False)  # A $ stays a $.
    axes.bar_label(bars, fmt=form, padding=3)
    axes.set_title(title, parse_math=False)
    axes.set_xticks([])
    axes.margins(x=0.3)
    axes.invert_yaxis()
