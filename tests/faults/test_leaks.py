"""A short run of benchmarks.leaks, which finds a reference or an object that each step leaks."""

import sys

import pytest

import rlblocks
from benchmarks.leaks import CASES, growth

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.parametrize(
    ("name", "join"), [case for case in CASES if case[1] == "n-step" or case[0] == "prioritized"]
)
def test_steps_leave_nothing_behind(name, join):
    grown = growth(name, join, 500)
    assert grown.references < 25 and grown.objects < 200


def test_a_leak_would_show(monkeypatch):
    kept, add = [], rlblocks.Buffer.add
    monkeypatch.setattr(rlblocks.Buffer, "add", lambda b, row: kept.append([row]) or add(b, row))
    grown = growth("fifo", "plain", 500)
    assert grown.references >= 25
    assert grown.objects >= 200 or not sys.getallocatedblocks()  # which PYTHONMALLOC=malloc stops
