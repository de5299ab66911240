"""The benchmark runs and reports correctly. No peer is needed, and no real time is judged."""

import subprocess
import sys
from itertools import islice, pairwise

import pytest
import torch

from benchmarks import environment, report, sections, timing
from benchmarks.__main__ import SECTIONS, main
from benchmarks.run import Run
from benchmarks.timing import Spread
from benchmarks.workloads import WORKLOADS


def tiny(*patterns, contenders=("rlblocks",)):
    return Run(list(contenders), list(patterns or "*"), rounds=1, turn=1e-4, max_capacity=2048)


@pytest.fixture(autouse=True)
def keep_thread_count():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", [name for name in SECTIONS if name != "start"])
def test_every_section_times_something_in_every_row(name):
    rows = list(getattr(sections, name)(tiny()))
    assert rows
    assert all(any(isinstance(cell, Spread) for cell in row.values()) for row in rows)


def test_the_command_prints_the_chosen_cell_and_the_conditions(capsys):
    assert main(["peers", "--only", "uniform dqn", "--contenders", "rlblocks", "--smoke"]) == 0
    printed = capsys.readouterr().out
    assert "| uniform dqn |" in printed
    assert "prioritized" not in printed
    assert "Hardware:" in printed


def test_a_name_that_matches_no_cell_fails(capsys):
    assert main(["peers", "--only", "typo", "--contenders", "rlblocks"]) == 2
    assert "typo" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [["typo"], ["--rounds", "0"], ["peers", "--update-docs"], ["--contenders", "x"]]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_a_peer_that_will_not_install_is_skipped_with_the_reason(monkeypatch, tmp_path):
    def pip(command, **options):
        return subprocess.CompletedProcess(command, "cpprb" in command[-1], "", "ERROR: no wheel")

    monkeypatch.setattr(environment, "PYTHON", tmp_path)
    monkeypatch.setattr(environment, "_RECORD", tmp_path / "installed.json")
    monkeypatch.setattr(subprocess, "run", pip)
    monkeypatch.setitem(sys.modules, "benchmarks.contenders.cpprb", None)
    assert environment.set_up(["cpprb", "sb3"]) == ""
    assert environment.install_failure("sb3") == ""

    run = tiny("uniform dqn", contenders=["rlblocks", "cpprb"])
    (row,) = sections.peers(run)
    assert list(row) == ["Step", "rlblocks"]
    assert run.skipped == {"cpprb": "pip could not install cpprb==11.0.0: ERROR: no wheel"}


def test_contenders_take_turns_and_get_their_own_time():
    calls, now = [], [0.0]

    def costing(name, seconds):
        def step():
            calls.append(name)
            now[0] += seconds

        return step

    steps = {"quick": costing("quick", 1e-3), "slow": costing("slow", 5e-3)}
    times = timing.race(steps, rounds=10, turn=0.02, clock=lambda: now[0])
    assert times["quick"] == pytest.approx((1000, 1000, 1000))
    assert times["slow"] == pytest.approx((5000, 5000, 5000))
    assert sum(a != b for a, b in pairwise(calls)) >= 10


def test_verdicts_are_against_the_fastest_peer(monkeypatch):
    medians = {"rlblocks": 10, "TorchRL": 500, "cpprb": 40}
    times = {name: Spread(median, median, median) for name, median in medians.items()}
    monkeypatch.setattr(Run, "race", lambda self, builders: dict(times))
    (row,) = sections.peers(tiny("prioritized sac"))
    assert (row["Speed-up"], row["Must"], row["Aim"]) == ("4.00x", "3x: met", "5x: **missed**")


def test_the_filling_fills_and_every_later_reward_wins():
    workload = WORKLOADS["keep-best 1024"]
    assert sum(len(rows["reward"]) for rows in workload.filling()) == workload.capacity
    best = workload.filling()[0]["reward"].max()
    for rows in islice(workload.winners(), 3 * workload.episode):
        assert rows["reward"].min() > best
        best = rows["reward"].max()


def test_update_docs_rewrites_every_table_and_the_chart_and_keeps_the_prose(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    original = (environment.ROOT / "docs/speed.md").read_text(encoding="utf-8")
    page = tmp_path / "docs/speed.md"
    page.parent.mkdir()
    page.write_text(original, encoding="utf-8")
    monkeypatch.setattr("benchmarks.__main__.ROOT", tmp_path)
    for name in SECTIONS:
        row = {"Step": f"new {name}", "rlblocks": Spread(20, 19, 21)}
        monkeypatch.setattr(sections, name, lambda run, row=row: [row])

    assert main(["--update-docs", "--here"]) == 0
    text = page.read_text(encoding="utf-8")
    for name in SECTIONS:
        table = text.split(f"<!-- {name} -->")[1].split(f"<!-- /{name} -->")[0]
        assert table.strip().splitlines()[2:] == [f"| new {name} | 20.0 ±5% |"]
    assert "`python -m benchmarks --update-docs --here`" in text
    assert all(line in text for line in original.splitlines() if line.startswith("#"))
    assert (tmp_path / "docs/figures/speed.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="typo"):
        report.rewrite(page, {"typo": ""})
