"""The release's tutorials and the examples of its manual run unchanged."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.released.scope import slow
from tests.test_docs import run_page

HERE = Path(__file__).parent
QUICK = "readme blocks buffer checkpoints learning mix presets storage time 3_write_your_own"


def programs(pattern):
    cases = [
        pytest.param(path, id=path.stem, marks=() if path.stem in QUICK.split() else slow)
        for path in sorted(HERE.glob(pattern))
    ]
    return pytest.mark.parametrize("path", cases)


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)


@programs("manual/*.md")
def test_the_examples_of_a_page_run(path, monkeypatch):
    run_page(path, monkeypatch)


@programs("tutorials/*.py")
def test_a_tutorial_runs(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path), "--quick"])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
