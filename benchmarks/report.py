"""Turns rows into Markdown tables, and puts them into the docs."""

import os
import platform
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.environment import PEERS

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


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return found[1] if found else platform.processor() or platform.machine()
