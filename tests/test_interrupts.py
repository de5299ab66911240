"""Ctrl-C at every line of a call leaves the buffer as it was before the call, or after it.

Each line is tried once. With RLBLOCKS_THOROUGH=1, it is tried for each call, kind and back end.
"""

import copy
import gc
import itertools
import os
import sys
from functools import partial
from pathlib import Path

import pytest

import rlblocks
from rlblocks.checkpoint.file import StoredTensor
from tests.checkpoints.raw import assert_same, same
from tests.checkpoints.runs import BACKENDS, INDEXED, build, held, started

PACKAGE = str(Path(rlblocks.__file__).parent)
THOROUGH = bool(os.environ.get("RLBLOCKS_THOROUGH"))


def traced(call, on_line):
    """Runs `call`, with `on_line(place)` before each line of the package."""

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            on_line((frame.f_code, frame.f_lineno))
        return trace

    earlier = sys.gettrace()
    gc.disable()  # collecting an earlier buffer would run lines of the package too
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(earlier)
        gc.enable()


def interrupt(call, moment):
    count = itertools.count()

    def on_line(place):
        if next(count) == moment:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        traced(call, on_line)


def moments(call, covered):
    """When each line not yet `covered` runs for the last time, and in a thorough run, first."""
    lines = []
    traced(call, lines.append)
    chosen = {place: moment for moment, place in enumerate(lines) if place not in covered}
    firsts = [lines.index(place) for place in chosen if THOROUGH]
    covered.update(() if THOROUGH else chosen)
    return sorted({*chosen.values(), *firsts})


def outlook(buffer, rows):
    """The state, and what the indexes make of it."""
    state = buffer.state_dict()
    sample = buffer.sample(40).ids if buffer.can_sample(1) else None
    return state, sample, buffer.extend(*rows), held(buffer)


def plan(name, buffer, run, path):
    """A call to make on `buffer`, or on any copy."""
    if name == "add":
        row = run.step(1)
        return lambda buffer: buffer.add(row, 1)
    if name == "extend":
        rows, streams = run.steps(14)
        return lambda buffer: buffer.extend(
            rows, [stream + 2 * (stream == 2) for stream in streams]
        )
    if name == "update_items":
        ids = buffer.contents().ids[::3]
        values = dict.fromkeys(["reward", *buffer.columns], ids % 5 + 0.5)
        return lambda buffer: buffer.update_items(ids, values)
    if name in ("reduce", "remove"):
        ids = buffer.contents().ids[::3]
        values = dict.fromkeys(["reward", *buffer.columns], ids % 5 + 0.5)
        if name == "remove":
            return lambda buffer: buffer.remove(ids)
        return lambda buffer: buffer.update_items(ids, values, reduce="add")
    if name == "load":
        buffer.save(path)
        run.play(buffer, 8)
        return lambda buffer: buffer.load(path)
    return lambda buffer: getattr(buffer, name)()


def check_every_line(name, kind, backend, calls, covered, path):
    """Returns whether the call happened, for each interrupt."""
    # Scoring rows again is a second step, after the write.
    options = {"backend": backend} | ({"refresh": None} if kind == "one column for both" else {})
    buffer, run = started(kind, calls, **options)
    call = plan(name, buffer, run, path)
    rows = run.steps(9)

    def fresh():
        # What earlier calls have left here would change which lines run.
        buffer.table._state.ledger.shared.sliced_ramps.clear()
        return copy.deepcopy(buffer) if calls else build(kind, **options)

    call(fresh())  # fills the caches, so that each later call runs the same lines
    before = outlook(fresh(), rows)
    lines = moments(partial(call, done := fresh()), covered)
    after = outlook(done, rows)
    for moment in lines:
        interrupt(partial(call, interrupted := fresh()), moment)
        got = outlook(interrupted, rows)
        happened = not same(got[0], before[0])
        assert_same(got, after if happened else before, f"{name}, {kind}, {backend}, {moment}")
        yield happened


CALLS = {
    "writes": [("extend", 0), ("extend", 30), ("add", 30)],
    "changes": [("update_items", 30), ("end_episode", 30), ("clear", 30)],
    "by id": [("reduce", 30), ("remove", 30)],
    "loads": [("load", 30)],
}


@pytest.mark.filterwarnings("ignore:a step's 'obs' is not")  # a lost call leaves a hole
@pytest.mark.parametrize("group", CALLS)
def test_a_call_happens_whole_or_not_at_all(tmp_path, group):
    covered, path = set(), tmp_path / "buffer.ckpt"
    # A user's block changes its own state as it is called, which no buffer can undo. And
    # that sampler does not look for removed rows.
    kinds = [kind for kind in INDEXED if kind != "own blocks" or group in ("changes", "loads")]
    outcomes = set()
    for name, calls in CALLS[group]:
        for backend, kind in itertools.product(BACKENDS if THOROUGH else BACKENDS[-1:], kinds):
            outcomes.update(check_every_line(name, kind, backend, calls, covered, path))
    assert outcomes == {False, True}


def test_a_second_interrupt_leaves_the_load_to_the_next_call(tmp_path, monkeypatch):
    source, buffer = started("prioritized")[0], build("prioritized", seed=1)
    source.save(tmp_path / "buffer.ckpt")
    read, presses = StoredTensor.__getitem__, [1, 2]

    def impatient(tensor, rows):
        if tensor.ndim == 2 and presses and presses.pop():
            raise KeyboardInterrupt
        return read(tensor, rows)

    monkeypatch.setattr(StoredTensor, "__getitem__", impatient)
    with pytest.raises(KeyboardInterrupt):
        buffer.load(tmp_path / "buffer.ckpt")
    assert not presses
    assert_same(buffer.state_dict(), source.state_dict())


def test_an_interrupted_save_leaves_one_whole_file(tmp_path):
    path, old, new = tmp_path / "buffer.ckpt", started("fifo", 5)[0], started("fifo", 9)[0]
    loaded, found = build("fifo"), set()
    old.save(path)
    earlier = path.read_bytes()
    for moment in moments(partial(new.save, path), set()):
        path.write_bytes(earlier)
        interrupt(partial(new.save, path), moment)
        loaded.load(path)
        found.add(len(loaded))
    assert found == {len(old), len(new)}
    new.save(path)
    assert not [file for file in tmp_path.iterdir() if file != path and file.stat().st_size]
