"""Every Python block of the manual runs, and every link within the repository leads somewhere."""

import re
import sys
import types
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "tutorials/README.md"]
FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def python_blocks(text):
    """Each block, after as many blank lines as make a traceback point at the page's own line."""
    for match in FENCE.finditer(text):
        indent, language, code = match.groups()
        if language.split()[:1] in (["python"], ["py"]):
            lines = [line.removeprefix(indent) for line in code.splitlines()]
            yield "\n" * text.count("\n", 0, match.start(3)) + "\n".join(lines)


def run_page(page, monkeypatch):
    # A real module, so that pickle and dataclasses find what a page defines.
    module = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    for code in python_blocks(page.read_text(encoding="utf-8")):
        exec(compile(code, str(page), "exec"), vars(module))


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    links = re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"^\[.+\]: (\S+)", text, re.MULTILINE)
    for link in links + re.findall(r'(?:src|href)="([^"]+)"', text):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (
                anchor and target.suffix == ".md" and anchor not in anchors(target)
            ):
                yield link


@every_page
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        run_page(page, monkeypatch)


@every_page
def test_the_links_resolve(page):
    assert list(broken_links(page)) == []


def test_blocks_share_names_and_a_failure_names_its_line(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 0\n```\n```sh\nmake\n```\n1. So:\n   ```python\n   1 / x\n   ```\n"
    )
    with pytest.raises(ZeroDivisionError) as failure:
        run_page(page, monkeypatch)
    assert (failure.traceback[-1].path, failure.traceback[-1].lineno + 1) == (page, 9)


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# An `n_step` row\n[a](page.md#an-n_step-row) [`b`](gone.md) [c](#gone) `d[0](x)`\n"
        "[e](https://example.org) ![f](gone.png)\n"
    )
    assert list(broken_links(page)) == ["gone.md", "#gone", "gone.png"]
