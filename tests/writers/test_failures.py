"""An error that comes late doubles no row, and someone hears of it."""

import pickle

import numpy as np
import pytest

from rlblocks import Buffer, NStep, presets
from tests.writers.children import (
    FORK,
    PATIENCE,
    Child,
    Gate,
    joined_steps,
    stacked,
    step,
    until,
)


class FailsOnce(Gate):
    """Its `on_change` raises the first time that it finds step 4."""

    failed = False

    def on_change(self, slots, table):
        if not self.failed and "obs" in table and (table["obs"][slots] == 4).any():
            self.failed = True
            raise RuntimeError("the listener failed")


CALLS = {
    "add": lambda writer, x: writer.add(step(x)),
    "extend": lambda writer, x: writer.extend(stacked([step(x)])),
    "pickled": lambda writer, x: writer.add(step(x) | {"pad": [0]}),
}


@pytest.mark.parametrize("call", CALLS)
def test_each_row_is_held_once_when_on_change_raises(call):
    block = FailsOnce()
    buffer = Buffer(20, readers=[NStep(3, 1.0)], priorities={"p": block})
    writer = buffer.writer()
    with pytest.raises(RuntimeError, match=r"(?s)listener failed.*rows were added"), writer:
        for x in range(6):
            CALLS[call](writer, x)
            block.open.clear()  # so that the later calls wait together
        block.open.set()
    assert buffer.contents().obs[:, 0].tolist() == list(range(6))
    buffer.end_episode()
    assert joined_steps(buffer) == {0: 3, 1: 3, 2: 3, 3: 3, 4: 2, 5: 1}


WRONG = {
    "shape": {"obs": np.zeros(3, np.float32)},
    "pickled": {"obs": [0.0, 0.0, 0.0]},
    "priority": {"surprise": np.nan},
}


def end_with(writer, wrong):
    for x in range(3):
        writer.add(step(x) | {"surprise": 1.0})
    writer.add(step(3) | {"surprise": 1.0} | WRONG.get(wrong, {}))


@pytest.mark.parametrize("wrong", [*WRONG, None])
def test_a_collector_fails_if_its_last_row_is_wrong(wrong):
    buffer = presets.prioritized(10)
    collector = FORK.Process(target=end_with, args=(buffer.writer(), wrong))
    collector.start()
    collector.join(PATIENCE)
    assert (collector.exitcode, len(buffer)) == ((1, 3) if wrong else (0, 4))


def end_unheard(buffer, caplog):
    """A pool's task has returned before its writer is dropped, so it cannot fail any more."""
    handle = pickle.dumps(buffer.writer())

    def task():
        writer = pickle.loads(handle)
        writer.add(step(0) | {"surprise": 1.0})
        writer.add(step(1) | {"surprise": np.nan})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlblocks.writers.sender._REPORT_SECONDS", PATIENCE)
        Child(task).result()
    until(lambda: caplog.records)


def test_a_refusal_that_no_collector_heard_is_logged_by_the_owner(caplog):
    end_unheard(presets.prioritized(10), caplog)
    assert "surprise" in caplog.text
    assert "ended before it heard of this" in caplog.text


@pytest.mark.parametrize(
    "call",
    [Buffer.check, lambda b: b.sample(1), lambda b: b.add(step(5))],
    ids=["check", "sample", "add"],
)
def test_and_is_raised_once_by_the_owners_next_call(call, caplog):
    end_unheard(buffer := presets.prioritized(10), caplog)
    with pytest.raises(ValueError, match=r"(?s)surprise.*ended before it heard"):
        call(buffer)
    assert len(buffer) == 1
    call(buffer)


def test_a_refusal_that_the_collector_caught_troubles_nobody_else(caplog):
    def collect(writer):
        with pytest.raises(ValueError, match="surprise"), writer:
            end_with(writer, "priority")

    buffer = presets.prioritized(10)
    Child(collect, buffer.writer()).result()
    buffer.check()
    assert not caplog.records
