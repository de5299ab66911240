"""As much of `python -m benchmarks.gpu` as a CPU can run."""

import time

import numpy as np
import pytest
import torch

from benchmarks import gpu, gpu_steps
from benchmarks.agents import Agent
from benchmarks.contenders import ours
from benchmarks.torch_ring import TorchRing

BRIEF = "--device cpu --parts torch --capacity 8192 --rounds 1 --turn 0.001".split()  # noqa: SIM905


def timed(report):
    """By contender, on how many workloads."""
    rows = [line.split("|") for line in report.splitlines() if "±" in line]
    return {cells[1].strip(): sum("±" in cell for cell in cells) for cells in rows}


def test_it_times_every_contender(capsys):
    assert not gpu.main([*BRIEF, "--only", "timings"])
    report = capsys.readouterr().out
    titles = "bare gather", "torch ring", "rlblocks", "rlblocks, from the host"
    assert report.startswith("CPU, no GPU") and timed(report) == dict.fromkeys(titles, 4)


def test_it_goes_on_to_time_what_passed(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "failed_checks", lambda names, *_: list(names))
    monkeypatch.setattr(gpu_steps, "gather", lambda *_: 1 / 0)
    assert gpu.main([*BRIEF, "--workloads", "n-step"])
    output = capsys.readouterr()
    assert "FAILED: torch; bare gather on n-step" in output.err
    assert timed(output.out) == {"torch ring": 1}


def test_a_check_that_fails_or_runs_out_of_time_is_named(monkeypatch, capsys):
    paths = [part for each in gpu.CHECKS.values() for part in each.split() if "/" in part]
    assert all((gpu.ROOT / path).exists() for path in paths)
    monkeypatch.setattr(gpu, "CHECKS", {"right": "--version", "wrong": "--no-such-option"})
    assert gpu.failed_checks(["right", "wrong"], "cpu", time.monotonic() + 300) == ["wrong"]
    assert gpu.failed_checks(["right"], "cpu", 0) == ["right"]
    assert "Out of time" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_without_a_gpu_it_says_so(capsys):
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "'cuda' is not available" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"prioritized": True}, {"stack": 3, "prioritized": True}, {}])
def test_the_ring_by_hand_gives_our_rows(options):
    agent = Agent((2, 2), 40, 2000, episode=7, streams=2, n_step=3, episodes_a_period=5, **options)
    history = agent.rows(np.arange(25))
    rows = {name: torch.from_numpy(values).flatten(0, 1) for name, values in history.items()}
    ring, buffer = TorchRing(agent, rows), ours.agents_buffer(agent)
    for part in slice(0, 30), slice(30, 50):
        ring.extend({name: values[part] for name, values in rows.items()})
    buffer.extend(rows, np.arange(50) % 2)
    torch.manual_seed(0)
    theirs, batch = ring.sample(), buffer.sample(agent.sampled)
    same = theirs["action"][:, None] == batch.action
    shared = same.any(1)
    assert theirs["action"][shared].unique().numel() >= 26
    for name, values in batch.fields.items():
        torch.testing.assert_close(theirs[name][shared], values[same.long().argmax(1)[shared]])
    if agent.prioritized:
        ring.update(theirs["slots"][:1], torch.tensor([1e12]))
        assert (ring.sample()["slots"] == theirs["slots"][0]).float().mean() > 0.99
