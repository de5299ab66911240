import json
import os
import random
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from rlblocks import presets
from rlblocks.experiments import Results, Task, run
from rlblocks.experiments.cli import main
from rlblocks.experiments.workers import run_jobs
from tests.experiments.toys import AlwaysFirst, Guess, ListBuffer, logged, tiny


def quietly(experiment, out=None, workers=1):
    return run(experiment, out, workers=workers, progress=False)


@pytest.mark.parametrize(
    "buffer",
    [
        *("reservoir", "prioritized", "surprise", "coverage", "dual_memory"),
        *("task_balanced", "unlimited", "arrival_surprise", ListBuffer),
        {"use": "dual_memory", "keep": "return", "gamma": 0.9},
        {"use": "reservoir", "n_step": 2, "gamma": 0.9},
    ],
)
def test_the_agent_learns_through_every_kind_of_buffer(buffer):
    results = quietly(tiny(steps=120, capacity=80, methods=[buffer]))
    assert np.diag(results.success(results.buffers[0])[0]).tolist() == [1, 1]


def test_memory_shares_are_those_of_the_buffer():
    results = quietly(tiny(methods=["fifo", "task_balanced", "unlimited", ListBuffer]))
    assert results.curves("fifo")["steps"].tolist() == [0, 20, 40, 60, 80]
    last = [results.curves(name)["memory"][0, -1].tolist() for name in results.buffers]
    np.testing.assert_equal(last, [[0, 20], [10, 10], [40, 40], [np.nan, np.nan]])


def test_td_errors_go_back_to_the_buffer():
    buffers = []
    quietly(tiny(methods=[lambda size: buffers.append(ListBuffer(size)) or buffers[-1]]))
    updates = torch.stack(buffers[-1].updates)
    assert updates.shape == (len(range(8, 81, 2)), 8)
    assert updates.min() > 0


def test_a_task_that_returns_keeps_its_column():
    one, other = (Task(Guess, 10, options={"kind": kind}) for kind in (0, 1))
    changes = {"methods": ["unlimited"], "agent": AlwaysFirst, "forward_transfer": True}
    results = quietly(tiny(tasks=[one, other, one], repeats=2, **changes))
    assert results.success("unlimited").shape == (1, 6, 2)
    assert results.curves("unlimited")["memory"][0, -1].tolist() == [40, 20]
    alone = [(each["task"], each["curve"]["steps"][-1]) for each in results.scratch]
    assert alone == [(0, 40), (1, 20)]


def test_global_generators_are_left_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    quietly(tiny(methods=[ListBuffer]))
    assert states() == before


def test_workers_give_the_numbers_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_LOG", str(tmp_path / "log"))
    buffers = [logged, ListBuffer, lambda size, seed: presets.reservoir(size, seed=seed)]
    experiment = tiny(methods=buffers, seeds=[1, 2], forward_transfer=True)
    results = quietly(experiment, tmp_path, workers=2)
    builds = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert {seed for seed, process in builds if int(process) != os.getpid()} == {"1", "2"}
    assert results == quietly(experiment) == Results.load(tmp_path)
    assert results.runs[-1]["curve"] != results.runs[-2]["curve"]


def test_a_failed_or_dead_worker_is_reported():
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError|EXIT\(3\)"):
        list(run_jobs([lambda progress: 1 / 0, lambda progress: os._exit(3)], 2, print))


def test_workers_do_not_repeat_that_the_extension_is_missing():
    def job(progress):
        sys.modules["rlblocks.kernels.native_kernels"] = None
        with warnings.catch_warnings(record=True) as caught:
            return "torch back end" in presets.fifo(4).describe(), len(caught)

    assert list(run_jobs([job, job], 2, print)) == [(True, 0)] * 2


ORPHANS = """
import os, time
from rlblocks.experiments.workers import run_jobs
job = lambda progress: (progress(os.getpid()), time.sleep(300))
list(run_jobs([job, job], 2, lambda pid: print(pid, flush=True)))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="pipes are inherited differently")
def test_workers_die_with_their_parent():
    command, root = [sys.executable, "-c", ORPHANS], Path(__file__).parents[2]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root) as parent:
        assert len({int(parent.stdout.readline()) for _ in range(2)} - {parent.pid}) == 2
        parent.kill()
        parent.communicate(timeout=60)  # The pipe ends only when no worker holds it any more.


def test_a_rerun_trains_only_what_is_missing(tmp_path, monkeypatch):
    experiment = tiny(methods=[logged], seeds=[1, 2, 3])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError, match="with seed 3"):
        patch.setenv("TOY_FAIL", "3")
        quietly(experiment, tmp_path)
    assert Results.load(tmp_path).seeds("logged") == [1, 2]
    monkeypatch.setenv("TOY_LOG", str(tmp_path / "log"))
    resumed = quietly(experiment, tmp_path)
    assert (tmp_path / "log").read_text().split()[::2] == ["0", "3"]  # 0 is the trial build
    assert resumed == quietly(experiment)


def test_buffers_and_seeds_can_be_added(tmp_path):
    quietly(tiny(), tmp_path)
    assert quietly(tiny(methods=["reservoir"], seeds=[4]), tmp_path).buffers == ["reservoir"]
    held = [(record["buffer"], record["seed"]) for record in Results.load(tmp_path).records()]
    assert held == [("fifo", 0), ("reservoir", 4)]


def scaled(factor):
    return {"name": "own", "use": lambda size, seed: presets.fifo(size * factor, seed=seed)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"capacity": 21}, "capacity was 20, is now 21"),
        ({"steps": 41}, "steps was 40, is now 41"),
        ({"repeats": 2}, "repeats"),
        ({"agent": {"hidden": [9]}}, "agent.options.hidden"),
        ({"methods": [scaled(2)]}, "factor was 1, is now 2"),
        ({"methods": [{"name": "own", "use": "fifo"}]}, "buffers.own.use"),
    ],
)
def test_runs_with_other_settings_are_never_mixed(tmp_path, changes, message):
    quietly(tiny(methods=[scaled(1)]), tmp_path)
    before = (tmp_path / "results.json").read_bytes()
    with pytest.raises(ValueError, match=message):
        quietly(tiny(**{"methods": [scaled(1)], "seeds": [1], **changes}), tmp_path)
    assert (tmp_path / "results.json").read_bytes() == before


@pytest.mark.skipif(sys.platform == "win32", reason="folders cannot be locked")
def test_two_experiments_cannot_share_a_folder(tmp_path):
    def intruder(capacity, seed):
        if seed == 1:
            quietly(tiny(), tmp_path)
        return presets.fifo(capacity)

    with pytest.raises(ValueError, match="another experiment is writing"):
        quietly(tiny(methods=[intruder], seeds=[1]), tmp_path)


def test_the_command_ends_with_table_results_and_figure(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "a.toml").write_text(
        "evaluation_episodes = 2\ncurve_points = 1\ncurve_episodes = 1\nlearning_starts = 0\n"
        "batch_size = 4\ntasks = [{ env = 'MiniGrid-LavaGapS5-v0', steps = 20, max_steps = 9 },\n"
        "{ env = 'MiniGrid-Empty-5x5-v0', steps = 20, max_steps = 9 }]"
    )
    options = ["--methods", "fifo", "rlblocks.presets:reservoir", "--seeds", "5", "6"]
    assert main([str(tmp_path / "a.toml"), *options, "--out", str(tmp_path), "--workers", "1"]) == 0
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert "| rlblocks.presets:reservoir | 2 " in printed.out
    saved = json.loads((tmp_path / "results.json").read_text())
    assert (saved["format_version"], saved["settings"]["capacity"]) == (3, 2000)
    runs = [(run["buffer"], run["seed"], np.shape(run["success"])) for run in saved["runs"]]
    assert runs == [(name, seed, (2, 2)) for name in options[1:3] for seed in (5, 6)]
    for figure in ("figure.png", "tasks.png"):
        assert (tmp_path / figure).read_bytes().startswith(b"\x89PNG")


def test_tensorboard_has_every_point_of_the_curve(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    methods = [{"name": "../odd", "buffer": "fifo"}]
    results = run(tiny(methods=methods), tmp_path, workers=1, progress=False, tensorboard=True)
    (folder,) = (tmp_path / "tensorboard").glob("*/seed 0")
    events = reading.EventAccumulator(str(folder)).Reload().Scalars("returns/guess 1")
    curves = results.curves("../odd")
    assert [event.step for event in events] == curves["steps"].tolist()
    assert [event.value for event in events] == pytest.approx(curves["returns"][0, :, 1])
    with pytest.raises(ValueError, match="give out"):
        run(tiny(), tensorboard=True)


def test_the_tutorial_ends_in_its_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tutorial", "--quick"])
    runpy.run_path(str(Path(__file__).parents[2] / "tutorials/4_lifelong_experiment.py"))
    assert (tmp_path / "results/tutorial-4-quick/figure.png").exists()
