"""What counts as an edit, and files of every format."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from rlblocks.experiments import Results, Task, load_experiment, run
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


@pytest.mark.parametrize("old", ["0 + 0", "10", "30", "40", "50", "60", "70"])
def test_an_edit_to_code_that_the_agent_reaches_is_refused(rerun, old):
    rerun()
    with pytest.raises(ValueError, match="other settings"):
        rerun(old, "1")


@pytest.mark.parametrize("old", ["20", "a comment"])
def test_other_edits_are_none(rerun, old):
    assert rerun().runs == rerun(old, "1").runs


def test_a_new_python_is_no_edit_but_hides_none(rerun, tmp_path):
    first, path = rerun(), tmp_path / "results.json"
    text = path.read_text().replace('"code": "', '"code": "other bytecode ')
    path.write_text(text.replace(sys.implementation.cache_tag, "cpython-310"))
    with pytest.raises(ValueError, match="source was"):
        rerun("50", "1")
    assert rerun().runs == first.runs


def test_a_renamed_task_is_no_edit(tmp_path):
    for name in ("old", "new"):
        run(tiny(tasks=[Task(Guess, 10, name=name)]), tmp_path, workers=1, progress=False)
    assert Results.load(tmp_path).tasks == ["new"]


@pytest.mark.parametrize(("version", "final"), [(1, [0.5, 0.5]), (2, [9.5, 9.5])])
def test_stored_studies_load_and_go_on(tmp_path, version, final):
    shutil.copytree(HERE / f"format_{version}", tmp_path, dirs_exist_ok=True)
    experiment = load_experiment(tmp_path / "study.toml", seeds=[0, 1, 2])
    path, stored = tmp_path / "results.json", Results.load(tmp_path)
    assert stored.metric("final", stored.buffers[0]).tolist() == final
    assert len(set(stored.tasks)) == len(stored.tasks)
    data = json.loads(path.read_text())
    data["settings"]["versions"] = experiment.settings()["versions"]
    path.write_text(json.dumps(data))
    with pytest.raises(ValueError, match=r"anchor was (unset|0\.0)"):
        changed = load_experiment(tmp_path / "study.toml", agent={"anchor": 1})
        run(changed, tmp_path, workers=1, progress=False)
    results = run(experiment, tmp_path, workers=1, progress=False)
    assert results.seeds(stored.buffers[0]) == [0, 1, 2]
    assert results.select(stored.buffers, [0, 1]).runs == stored.runs
    assert json.loads(path.read_text())["format_version"] == version
