"""What counts as an edit, and files of every format."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rlblocks.experiments import Results, Task, run
from tests.experiments.toys import Guess, tiny

HERE = Path(__file__).parent

NETS = """
def policy(obs):
    return [0 + 0 for _ in obs]

def imported_late():
    return 10

def unused():
    return 20
"""
AGENT = """
import functools
import nets

@functools.cache
def cached():
    return 30

def in_a_lambda():
    return 40

class Agent:
    def __init__(self, observation_space, action_space):
        from late import imported_late
        self.parts = imported_late(), cached(), (lambda: in_a_lambda())()

    @staticmethod
    def explore(obs, step):
        return 50 % 2

    @classmethod
    def learn(cls, batch):
        60 + len(batch)

    @property
    def rate(self):
        return 70

    def act(self, obs):  # a comment
        return nets.policy(obs)
"""


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    """Runs the agent above as a new process would, with `old` replaced by `new` in its files."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {"nets": NETS, "late": NETS, "my_agent": AGENT}

    def rerun(old="", new=""):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return run(tiny(steps=10, agent="my_agent:Agent"), tmp_path, workers=1, progress=False)

    yield rerun
    for name in files:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("old", ["0 + 0", "10", "20", "30", "40", "50", "60", "70"])
def test_an_edit_to_code_that_the_agent_reaches_is_refused(rerun, old):
    rerun()
    with pytest.raises(ValueError, match="other settings"):
        rerun(old, "1")


def test_a_comment_is_no_edit(rerun):
    assert rerun().runs == rerun("a comment", "another").runs


def test_code_that_the_agent_may_import_is_read_and_not_run(rerun, tmp_path):
    (folder := tmp_path / "optional" / "tools").mkdir(parents=True)
    (folder / "video.py").write_text("raise RuntimeError('needs a display')")
    edit = "def cached():", "def film():\n    from optional.tools.video import save\ndef cached():"
    rerun(*edit)
    (folder / "video.py").write_text("raise RuntimeError('was edited')")
    with pytest.raises(ValueError, match="other settings"):
        rerun(*edit)


SCRIPT = """
from rlblocks import presets
from rlblocks.experiments import Experiment, Task, run
from tests.experiments.toys import Guess

def own(capacity):
    return presets.fifo(capacity // 2)

experiment = Experiment(
    tasks=[Task(Guess, 10)], learning_starts=0, curve_points=1, evaluation_episodes=1,
    methods=[own], seeds=[0],
)
"""


def test_a_script_may_add_seeds_and_methods_but_not_change_its_own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def script(text):
        (tmp_path / "my_script.py").write_text(text)
        importlib.invalidate_caches()
        try:
            experiment = importlib.import_module("my_script").experiment
            return run(experiment, tmp_path, workers=1, progress=False)
        finally:
            del sys.modules["my_script"]

    script(SCRIPT)
    assert len(script(SCRIPT.replace("[own], seeds=[0]", "[own, 'fifo'], seeds=[0, 1]")).runs) == 4
    with pytest.raises(ValueError, match=r"own\.use\.source was"):
        script(SCRIPT.replace("// 2", "// 3"))


def test_options_from_a_c_extension_are_described():
    def task():
        parts = [np.add, np.random.default_rng(0).random, torch._C._nn.gelu, dict.get, object()]
        return Task(lambda parts: Guess(), 10, options={"parts": parts})

    assert json.dumps(tiny(tasks=[task()]).settings()) == json.dumps(
        tiny(tasks=[task()]).settings()
    )


def test_a_renamed_task_is_no_edit(tmp_path):
    for name in ("old", "new"):
        run(tiny(tasks=[Task(Guess, 10, name=name)]), tmp_path, workers=1, progress=False)
    assert Results.load(tmp_path).tasks == ["new"]


@pytest.mark.parametrize(("version", "final"), [(1, [0.5, 0.5]), (2, [9.5, 9.5]), (3, [9.5, 12])])
def test_stored_studies_open_but_take_no_runs_of_other_code(tmp_path, version, final):
    shutil.copytree(HERE / f"format_{version}", tmp_path, dirs_exist_ok=True)
    path, stored = tmp_path / "results.json", Results.load(tmp_path)
    assert stored.metric("final", stored.buffers[0]).tolist() == final
    assert len(set(stored.tasks)) == len(stored.tasks)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="written by other code of rlblocks"):
        run(tiny(), tmp_path, workers=1, progress=False)
    assert path.read_bytes() == before
    stored.save(path)
    assert json.loads(path.read_text())["format_version"] == 3 and Results.load(path) == stored
