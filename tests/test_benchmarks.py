"""The benchmark runs and reports correctly. No peer is needed, and no real time is judged."""

import re
import subprocess
import sys
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np
import pytest
import torch

import rlblocks
from benchmarks import environment, report, same_rows, timing, user_blocks
from benchmarks.__main__ import SECTIONS, main, section
from benchmarks.agents import AGENTS
from benchmarks.contenders import by_hand, ours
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


TIMED = "agents episodes training presets mix peers storage capacity slices threads start"


@pytest.mark.parametrize(
    "name",
    [
        *TIMED.split(),
        "blocks",
        "cookbook",
        "hindsight",
        "compressed",
        "completions",
    ],
)
def test_every_section_times_something_in_every_row(name):
    rows = list(section(name)(tiny("*noise" if name == "compressed" else "*")))
    assert rows
    assert all(any(isinstance(cell, Spread) for cell in row.values()) for row in rows)


def number(cell):
    return float(cell.replace(",", ""))


def test_a_frame_is_stored_once_when_joined_on_read_and_eight_times_on_write():
    sizes = [number(row["Bytes a step"]) / 84**2 for row in section("frames")(tiny())]
    assert sizes == pytest.approx([1, 8, 1], rel=0.05)


def test_noise_does_not_compress():
    (row,) = section("games")(tiny("noise"))
    assert 84**2 <= number(row["fifo"]) < number(row["reservoir"])


def test_ours_and_the_ring_by_hand_return_the_same_rows():
    rows = list(section("rows")(tiny()))
    assert [(row["rlblocks"], row["By hand"]) for row in rows] == [("100.0%",) * 2] * len(AGENTS)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [("Atari DQN", {"stack": 3}), ("FastTD3", {"n_step": 2}), ("Rainbow", "no episode ends")],
)
def test_the_check_of_rows_finds_a_mistake(name, mistake):
    def build(workload):
        if isinstance(mistake, dict):
            return ours.agent(replace(workload, **mistake))
        ring = by_hand.Ring(workload)
        ring.age[:] = workload.episode
        return ring.sample

    assert same_rows.share_right(build, AGENTS[name], steps=5) < 0.8


def test_the_tree_by_hand_draws_by_mass():
    tree = by_hand.SumTree(5)
    tree.set(np.arange(5), np.array([1.0, 9, 2, 0, 4]))
    tree.set_one(1, 3.0)
    places, masses = tree.draw(np.full(10, 0.5))
    assert places.tolist() == [0, 1, 1, 1, 2, 2, 4, 4, 4, 4]
    assert masses.tolist() == [1, 3, 3, 3, 2, 2, 4, 4, 4, 4]


def test_a_copied_block_lies_outside_the_package():
    copy = user_blocks.copy_of(rlblocks.DropLowest)
    assert not issubclass(copy, rlblocks.DropLowest)
    assert not copy.__call__.__globals__["__name__"].startswith("rlblocks")


def test_a_failing_section_fails_the_command_but_not_the_others(monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.sections.blocks.mix", lambda run: 1 / 0)
    assert main(["mix", "presets", "--only", "fifo", "--contenders", "rlblocks", "--smoke"]) == 1
    printed = capsys.readouterr()
    assert "| fifo " in printed.out and "FAILED: mix" in printed.err


def test_the_command_prints_the_chosen_cell_and_the_conditions(capsys):
    assert main(["--only", "rainbow", "--contenders", "rlblocks", "--smoke"]) == 0
    printed = capsys.readouterr().out
    assert "| Rainbow |" in printed and "By hand" in printed
    assert "Atari" not in printed
    assert "Hardware:" in printed


def test_a_name_that_matches_no_cell_fails(capsys):
    assert main(["--only", "typo", "--contenders", "rlblocks"]) == 2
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
    (row,) = section("peers")(run)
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


def test_the_speed_up_is_over_the_fastest_peer(monkeypatch):
    medians = {"rlblocks": 10, "TorchRL": 500, "cpprb": 40, "By hand": 20, "Copy": 1}
    times = {name: Spread(median, median, median) for name, median in medians.items()}
    monkeypatch.setattr(Run, "race", lambda self, builders: dict(times))
    (row,) = section("agents")(tiny("rainbow"))
    assert (row["Speed-up"], row["Over by hand"]) == ("4.00x", "2.00x")


def test_the_filling_fills_and_every_later_reward_wins():
    workload = WORKLOADS["keep-best 1024"]
    assert sum(len(rows["reward"]) for rows in workload.filling()) == workload.capacity
    best = workload.filling()[0]["reward"].max()
    for rows in islice(workload.winners(), 3 * workload.episode):
        assert rows["reward"].min() > best
        best = rows["reward"].max()


def test_update_docs_rewrites_every_table_and_keeps_the_prose(monkeypatch, tmp_path):
    original = (environment.ROOT / "docs/speed.md").read_text(encoding="utf-8")
    page = tmp_path / "docs/speed.md"
    page.parent.mkdir()
    page.write_text(original, encoding="utf-8")
    monkeypatch.setattr("benchmarks.__main__.ROOT", tmp_path)
    for name in SECTIONS:
        row = {"Step": f"new {name}", "rlblocks": Spread(20, 19, 21)}
        monkeypatch.setattr(
            f"benchmarks.sections.{SECTIONS[name]}.{name}", lambda run, row=row: [row]
        )

    assert main(["--update-docs", "--here"]) == 0
    text = page.read_text(encoding="utf-8")
    shown = set(re.findall(r"<!-- (\w+) -->", original)) - {"conditions"}
    assert "agents" in shown
    for name in shown:
        table = text.split(f"<!-- {name} -->")[1].split(f"<!-- /{name} -->")[0]
        assert table.strip().splitlines()[2:] == [f"| new {name} | 20.0 ±5% |"]
    assert "`python -m benchmarks --update-docs --here`" in text
    assert all(line in text for line in original.splitlines() if line.startswith("#"))
    with pytest.raises(ValueError, match="typo"):
        report.rewrite(page, {"typo": ""})
