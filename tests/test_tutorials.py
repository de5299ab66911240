"""Every tutorial runs with --quick, and shows what it says it does."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from rlblocks import blend_errors, presets

FOLDER = Path(__file__).parent.parent / "tutorials"
TUTORIALS = sorted(FOLDER.glob("*.py"), key=lambda path: int(path.stem.partition("_")[0]))
OPTIONS = {"11_one_graph": ["--compile", "aot_eager"]}
RANDOM_PLAY = 22  # the mean return on CartPole


def numbers(output, label):
    """The numbers after `label`, on the last line that has it."""
    rest = re.findall(f"{re.escape(label)}(.*)", output)[-1]
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", rest)]


def is_picture(path):
    return Path(path).read_bytes().startswith(b"\x89PNG")


def pick_a_preset(output, names):
    assert numbers(output, "mean return")[0] > 2 * RANDOM_PLAY
    assert names["buffer"].contents().surprise.unique().numel() > 500


def compose_a_buffer(output, names):
    played, held, replayed = (
        numbers(output, f"{where}:")[0] for where in ("steps played", "rows held", "rows replayed")
    )
    assert 0 < 3 * played < held < replayed
    assert is_picture("contents.png")


def write_your_own(output, names):
    least, most = numbers(output, "every row was replayed")
    assert 1 <= least <= most <= 8  # uniform draws spread wider: a Poisson count with mean 4
    assert numbers(output, " get ") == pytest.approx([10, 10, 80], abs=2)
    assert numbers(output, "mean age is")[0] == pytest.approx(10, abs=1.5)
    assert "Actions [8, 9, 0, 1] came after [7, 8, -1, 0]" in output
    assert (
        100 < numbers(output, "on read:")[0] < 250
    )  # first steps, and a few that kept a neighbour
    assert numbers(output, "on write:") == [1000, 1000]
    assert "check 'seed' failed" in output
    assert numbers(output, "demonstrations make up") == [50]


def lifelong_experiment(output, names):
    results = names["results"]
    assert list(results.buffers) == ["fifo", "lifelong", "keep_endings", "anchored"]
    assert results.success("keep_endings").shape == (1, 2, 2)
    assert is_picture(re.search("Figure: (.*)", output)[1])


def slices(output, names):
    assert numbers(output, "with memory:")[0] < numbers(output, "without memory:")[0] / 3


def ppo(output, names):
    assert numbers(output, "return")[0] > 1.5 * RANDOM_PLAY


def ray(output, names):
    sizes = numbers(output, "the shards hold")
    assert len(sizes) == 2 and min(sizes) > 0
    assert sum(sizes) == names["collectors"] * names["chunks"] * names["CHUNK"]
    assert output.count("mean return") == names["collectors"]


def hindsight(output, names):
    assert numbers(output, "hindsight:")[0] > 90 > 50 > numbers(output, "fifo:")[0]


def hindsight_in_sb3(output, names):
    assert numbers(output, "After training:")[0] > 80 > 20 > numbers(output, "Before training:")[0]


def grpo(output, names):
    assert numbers(output, "With replay:")[0] > 80 > 20 > numbers(output, "Untrained:")[0]


def one_graph(output, names):
    first, *_, last = map(float, re.findall(r"([\d.]+) arrivals", output))
    assert last > 18 > first  # of 256 environments; the shortest ways take about 8 steps
    assert names["buffer"].contents().surprise.unique().numel() > 500


SHOWS = pick_a_preset, compose_a_buffer, write_your_own, lifelong_experiment, slices, ppo, ray
SHOWS += hindsight, hindsight_in_sb3, grpo, one_graph


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_shows_what_it_says(path, tmp_path, monkeypatch, capsys):
    # In this process, as importing torch and loading the kernels would take most of the time.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(path), "--quick", *OPTIONS.get(path.stem, ())])
    threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng():
            names = runpy.run_path(str(path), run_name="__main__")
    finally:
        torch.set_num_threads(threads)
    SHOWS[int(path.stem.partition("_")[0]) - 1](capsys.readouterr().out, names)


@pytest.mark.parametrize("burn_in", [0, 3])
def test_a_slices_priority_on_its_first_step_finds_the_surprising_step(burn_in):
    buffer = presets.prioritized_slices(100, 10, alpha=1, burn_in=burn_in, seed=0)
    steps = torch.arange(100)
    buffer.extend({"number": steps, "terminated": steps == 99, "truncated": steps < 0})
    shares = []
    for _ in range(200):
        batch = buffer.sample(256)
        surprising = batch.number[:, burn_in:] == 50
        errors = torch.where(surprising, 100, 0.1)
        buffer.update_items(batch.ids[:, burn_in], {"surprise": blend_errors(errors)})
        shares.append(surprising.any(1).float().mean())
    blended = 0.9 * 100 + 0.1 * (100 + 9 * 0.1) / 10  # of the 10 slices, of 91, that hold the step
    expected = 10 * blended / (10 * blended + 81 * 0.1)
    assert expected > 0.99
    assert torch.stack(shares[100:]).mean().item() == pytest.approx(expected, abs=0.002)


def test_the_index_lists_every_tutorial():
    listed = re.findall(r"\]\((\w+\.py)\)", (FOLDER / "README.md").read_text(encoding="utf-8"))
    assert listed == [path.name for path in TUTORIALS]
