"""As much of `python -m benchmarks.gpu` as a CPU can run."""

import subprocess

import pytest
import torch

from benchmarks import gpu

BRIEF = "--device cpu --workloads sac --capacity 1000 --rounds 1 --turn 0.001"


def test_it_times_every_contender(capsys):
    assert not gpu.main([*BRIEF.split(), "--only", "timings"])
    report = capsys.readouterr().out
    assert report.startswith("CPU, no GPU")
    for title in ("prioritized, torch", "torch.multinomial", "delivered", "index_select"):
        assert any(title in line and "±" in line for line in report.splitlines())


def test_it_times_the_agents_and_counts_their_operations(capsys):
    arguments = BRIEF.replace("sac --capacity 1000", "rainbow fasttd3 --capacity 8192")
    assert not gpu.main([*arguments.split(), "--only", "timings"])
    lines = capsys.readouterr().out.splitlines()
    assert sum("±" in line for line in lines) == 4  # each on the device and from the host
    assert any(line.startswith("| Rainbow") for line in lines)


def test_a_back_end_that_fails_its_checks_fails_the_command(monkeypatch, capsys):
    commands = []

    def run(command, cwd):
        commands.append(command)
        return subprocess.CompletedProcess(command, "triton" in command)

    monkeypatch.setattr(gpu.subprocess, "run", run)
    assert gpu.failed_checks("cuda", ["torch", "triton"]) == ["triton"]
    paths = [gpu.ROOT / part for command in commands for part in command if "tests/" in part]
    assert len(set(paths)) == 5 and all(path.exists() for path in paths)
    monkeypatch.setattr(gpu, "failed_checks", lambda device, backends: backends)
    assert gpu.main(BRIEF.split())
    output = capsys.readouterr()
    assert "FAILED with: torch" in output.err and "prioritized, torch" not in output.out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_without_a_gpu_it_says_so(capsys):
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "'cuda' is not available" in capsys.readouterr().err


def test_the_plain_buffer_draws_by_priority():
    buffer = gpu.MultinomialBuffer(4, "cpu")
    for start in (0, 3):
        buffer.extend({"reward": torch.arange(start, start + 3)})
    assert buffer.fields["reward"].tolist() == [4, 5, 2, 3]
    buffer.mass[1:] = 0
    batch, weights = buffer.learn(torch.full((5,), 2.0))
    assert batch["reward"].tolist() == [4] * 5 and weights.tolist() == [1] * 5
    assert buffer.mass.tolist() == pytest.approx([2**0.6, 0, 0, 0])
