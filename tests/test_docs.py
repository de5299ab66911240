"""Every example of the manual runs, and `make docs` fails where the manual is broken."""

import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import rlblocks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "tutorials/README.md"]
FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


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


@pytest.mark.filterwarnings("error:a step's 'obs' is not")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        run_page(page, monkeypatch)


AGENTS = re.findall(r"\| \[(.+)\]\S+ \| `(\w[^|]+\))` \|", PAGES[0].read_text("utf-8"))


def test_the_readme_has_a_table_of_agents():
    assert {"Rainbow", "R2D2", "Dreamer"} < dict(AGENTS).keys()


@pytest.mark.parametrize("call", dict(AGENTS).values(), ids=dict(AGENTS))
def test_each_agents_buffer_takes_steps_and_gives_a_batch(call):
    time = torch.arange(200)
    obs = {"achieved_goal": time[:, None], "desired_goal": time[:, None] * 0}
    steps = {"obs": obs, "next_obs": obs | {"achieved_goal": time[:, None] + 1}, "reward": time}
    steps |= {"terminated": time == 149, "truncated": time < 0, "tokens": time[:, None]}
    given = {name: rlblocks.Buffer(200) for name in ("offline", "online")}
    given["compute_reward"] = lambda achieved, desired: (achieved == desired).all(-1).float()
    buffer = eval(call, vars(rlblocks) | given | {"torch": torch})
    for part in getattr(buffer, "buffers", [buffer]):
        part.extend(steps)
    assert len(buffer.sample(8)) == 8


def test_blocks_share_names_and_a_failure_names_its_line(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 0\n```\n```sh\nmake\n```\n1. So:\n   ```python\n   1 / x\n   ```\n"
    )
    with pytest.raises(ZeroDivisionError) as failure:
        run_page(page, monkeypatch)
    assert (failure.traceback[-1].path, failure.traceback[-1].lineno + 1) == (page, 9)


def test_the_site_names_each_fault_and_fails(tmp_path):
    files = {
        "README.md": "# Front\n\n[a](docs/page.md#an-n_step-row) [b](kit.py) [c](gone.md)\n"
        "[d](docs/page.md#lost) ![e](gone.png) [f](gone.py)\n\n## The manual\n\n| Page |\n|---|\n"
        "| **All** |\n| [Page](docs/page.md) |\n| [Kit](docs/reference/kit.rst) |\n",
        "docs/page.md": "# An `n_step` row\n\n[A folder](reference)\n",
        "docs/unlisted.md": "# Unlisted\n",
        "docs/reference/kit.rst": "Kit\n===\n\n.. autoclass:: kit.Block\n",
        "kit.py": 'class Block:\n    """Has one."""\n\n    def bare(self): ...\n',
        "tests/public_names.txt": "kit.Block()\nkit.Block.bare(self)\nkit.forgotten()\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copy(ROOT / "docs/conf.py", tmp_path / "docs")
    options = re.search(r"sphinx-build (.*)", (ROOT / "Makefile").read_text())[1].split()
    command = [sys.executable, "-m", "sphinx", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    warnings = [line for line in result.stderr.splitlines() if "WARNING" in line]
    faults = "gone.md", "'lost'", "gone.png", "gone.py", "unlisted", "Block.bare", "kit.forgotten"
    assert result.returncode == 1 and len(warnings) == len(faults), result.stderr
    assert all(fault in result.stderr for fault in faults), result.stderr
