"""Turns rows into Markdown tables and a chart, and puts them into the docs."""

import os
import platform
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.environment import PEERS
from benchmarks.run import OURS
from benchmarks.timing import Spread

Rows = list[dict[str, Any]]


def table(rows: Rows) -> str:
    """Markdown that also lines up in a terminal."""
    names: list[str] = []
    for row in rows:  # a column that only some rows have goes after its neighbour in those
        for before, name in zip([None, *row], row, strict=False):
            if name not in names:
                names.insert(names.index(before) + 1 if before else 0, name)
    lines = [names, *([str(row.get(name, "")) for name in names] for row in rows)]
    widths = [max(3, *(len(line[i]) for line in lines)) for i in range(len(names))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def conditions(command: str, seconds: float, skipped: Mapping[str, str]) -> str:
    """The command, the hardware, the versions and the peers that were left out."""
    packages = ["torch", "numpy", *(peer.package for peer in PEERS.values())]
    versions = ", ".join(f"{name} {version}" for name in packages if (version := _version(name)))
    lines = [
        f"- Command: `{command}` ({seconds:.0f} s)",
        f"- Hardware: {os.cpu_count()} cores of {_processor()}, {platform.system()}",
        f"- Versions: Python {platform.python_version()}, {versions}",
        *(f"- Skipped {title}: {reason}" for title, reason in skipped.items()),
    ]
    return "\n".join(lines)


def rewrite(page: Path, parts: Mapping[str, str]) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- /name -->`, for each part."""
    text = page.read_text(encoding="utf-8")
    for name, part in parts.items():
        found = re.search(f"(?<=<!-- {name} -->).*?(?=<!-- /{name} -->)", text, re.DOTALL)
        if not found:
            raise ValueError(f"{page} has no `<!-- {name} -->` and `<!-- /{name} -->` marks")
        text = f"{text[: found.start()]}\n{part}\n{text[found.end() :]}"
    page.write_text(text, encoding="utf-8")


def chart(rows: Rows, path: Path) -> None:
    """Draws steps beside the peers: a line a workload, a mark a contender, quartiles as bars."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.5 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    titles = [OURS, *(peer.title for peer in PEERS.values())]
    colours = ["#D55E00", "#0072B2", "#009E73", "#333333", "#CC79A7", "#56B4E9"]
    for title, colour, marker in zip(titles, colours, "os^vDP", strict=True):
        times: dict[int, Spread] = {y: row[title] for y, row in enumerate(rows) if title in row}
        if times:
            medians = [time.median for time in times.values()]
            axes.plot(medians, list(times), marker, color=colour, label=title)
            lows, highs = [t.low for t in times.values()], [t.high for t in times.values()]
            axes.hlines(list(times), lows, highs, color=colour)
    axes.set_yticks(range(len(rows)), [row["Step"] for row in rows])
    axes.set(xscale="log", xlabel="microseconds a step (left is faster)")
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(color="0.9")
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(rows)), [row.get("Speed-up", "") for row in rows])
    right.set_ylabel("speed-up over the fastest peer")
    figure.legend(loc="outside upper center", ncols=len(titles), frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return found[1] if found else platform.processor() or platform.machine()
