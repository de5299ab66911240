"""The benchmark runs and prints its table. No peer is needed, and no time is judged."""

import re

import torch

from benchmarks import writers


def test_it_prints_a_rate_for_each_case(monkeypatch, capsys):
    monkeypatch.setattr(writers, "CASES", [writers.Case(None, 1), writers.Case((2, 2), 8, 2)])
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    writers.main(["--seconds", "0.01", "--rounds", "1", "--without", "cpprb", "ray"])
    rows = re.findall(
        r"^\| (\w+) \| (\d+) \| (\d+) \| [1-9][\d,]* \|$", capsys.readouterr().out, re.M
    )
    assert rows == [("Vector", "1", "1"), ("Frames", "8", "2")]
