"""Full queues, busy owners, and the death of either side."""

import gc
import os
import signal
import socket
import sys
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import AuthenticationError
from pathlib import Path

import numpy as np
import pytest
import torch

from rlblocks import Buffer, presets
from rlblocks.writers.channel import Channel
from tests.writers.children import FORK, PATIENCE, Child, joined_steps, step, until, walk

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


def stalled(counter):
    """The value at which a child's counter has stopped."""
    until(lambda: counter.value > 0)
    while True:
        before = counter.value
        time.sleep(0.3)
        if counter.value == before:
            return before


def gated(capacity):
    """A buffer that takes no row after the first until the event is set."""
    opened = threading.Event()

    def wait(rows, table):
        assert (rows["x"] == 0).all() or opened.wait(PATIENCE)
        return torch.ones(rows.count)

    return Buffer(capacity, priorities={"p": wait}), opened


@pytest.mark.parametrize(
    ("pad", "total", "most"),
    [(0, 3000, 1025), (np.zeros(2**18, np.uint8), 60, 17), ([np.zeros(2**18, np.uint8)], 60, 17)],
    ids=["small", "large", "pickled"],
)
def test_a_full_queue_makes_the_writer_wait_and_loses_nothing(pad, total, most):
    (buffer, opened), sent = gated(total), FORK.RawValue("q")

    def write(writer):
        for x in range(total):
            writer.add({"x": x, "pad": pad})
            sent.value += 1

    child = Child(write, buffer.writer())
    try:
        assert stalled(sent) <= most
    finally:
        opened.set()
    child.result()  # it did not flush, but its exit does
    assert buffer.contents().x.tolist() == list(range(total))


def test_flush_returns_while_the_owner_computes_and_rows_arrive_without_it():
    buffer, flushed, done = presets.fifo(100), FORK.RawValue("b"), FORK.Event()

    def write(writer):
        walk(writer, 0, 50)
        flushed.value = 1
        assert done.wait(PATIENCE)
        writer.add(step(50))
        time.sleep(PATIENCE)

    buffer.add(step(-1))
    child, end = Child(write, buffer.writer()), time.monotonic() + PATIENCE
    try:
        while not flushed.value:  # never sleeps, and never calls the buffer
            assert time.monotonic() < end
        assert len(buffer) == 51
        done.set()
        until(lambda: len(buffer) == 52)
    finally:
        child.kill()


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
def test_a_killed_childs_episode_is_cut_and_its_replacement_starts_anew(preset):
    buffer, flushed = preset(100, n_step=3, gamma=1.0), FORK.Event()
    writer, grandchild = buffer.writer(stream=1), FORK.RawValue("q")
    walk(other := buffer.writer(stream=0), 50, 51)

    def write():
        walk(writer, 0, 4)
        if not (pid := os.fork()):  # as a vector environment's worker, which outlives it
            time.sleep(PATIENCE * 2)
            os._exit(0)
        grandchild.value = pid
        flushed.set()
        time.sleep(PATIENCE)

    child = Child(write)
    assert flushed.wait(PATIENCE)
    try:
        child.kill()
        until(lambda: buffer.can_sample(4))
    finally:
        os.kill(grandchild.value, signal.SIGKILL)
    assert joined_steps(buffer) == {0: 3, 1: 3, 2: 2, 3: 1}  # stream 0 is still open
    Child(walk, writer, 10, 12).result()
    assert joined_steps(buffer) == {0: 3, 1: 3, 2: 2, 3: 1, 10: 2, 11: 1}
    del other
    until(lambda: 50 in joined_steps(buffer))


def test_a_dead_childs_queued_rows_go_before_its_replacements():
    (buffer, opened), sent = gated(2000), FORK.RawValue("q")

    def write(writer, start, stop):
        for x in range(start, stop):
            writer.add({"x": x, "pad": [0]})
            sent.value += 1

    first = Child(write, buffer.writer(), 0, 200)
    until(lambda: sent.value == 200)
    first.kill()
    second = Child(write, buffer.writer(), 200, 400)
    time.sleep(0.1)
    opened.set()
    second.result()
    assert buffer.contents().x.tolist() == list(range(400))


@pytest.mark.parametrize("as_given", [np.asarray, list], ids=["shared", "pickled"])
def test_a_kill_at_any_moment_tears_no_row_and_loses_no_flushed_one(as_given):
    random, flushed = np.random.default_rng(0), FORK.RawValue("q")
    buffer = presets.fifo(90)
    buffer.extend({"x": [0], "frame": np.zeros((1, 200_000), np.uint8)})

    def write(writer):
        for x in range(1, 10**6):
            writer.extend(
                {"x": np.full(3, x), "frame": as_given(np.full((3, 200_000), x % 256, "u1"))}
            )
            if x % 4 == 0:
                writer.flush()
                flushed.value = x

    for _ in range(8):
        buffer.clear()
        flushed.value = 0
        child = Child(write, buffer.writer())
        until(lambda: flushed.value > 0)
        time.sleep(random.random() / 100)
        child.kill()
        Child(buffer.writer().flush).result()  # a new one waits for the dead one's rows
        held = buffer.contents()
        last = int(held.x[-1])
        assert last >= flushed.value
        assert held.x.tolist() == [x for x in range(1, last + 1) for _ in range(3)][-90:]
        assert torch.equal(held.frame.amin(1).long(), held.x % 256)
        assert torch.equal(held.frame.amax(1).long(), held.x % 256)


def test_an_interrupt_in_the_middle_of_a_call_leaves_the_writer_usable():
    (buffer, opened), interrupted = gated(50), FORK.Event()

    def write(writer):
        with writer:
            writer.add({"x": 0, "pad": [np.zeros(2**21, np.uint8)]})
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            for x in range(1, 40):
                writer.add({"x": x, "pad": [np.zeros(2**21, np.uint8)]})
        interrupted.set()
        writer.add({"x": 99, "pad": [np.zeros(2**21, np.uint8)]})
        return x

    child = Child(write, buffer.writer())
    assert interrupted.wait(PATIENCE)
    opened.set()
    unsent = child.result()
    assert buffer.contents().x.tolist() == [*range(unsent), 99]


@pytest.mark.parametrize("how", ["killed", "exits"])
def test_when_the_owner_ends_its_writers_raise_and_leave_nothing(how):
    """The later children are forked with the earlier ones' connections open."""
    reports, go = FORK.SimpleQueue(), FORK.Event()

    def mapped():
        gc.collect()
        maps = Path("/proc/self/maps")
        return maps.read_text().count("rlblocks-writer") if maps.exists() else 0

    def collect(writer, manner):
        inherited = mapped()
        try:
            if manner != "late":
                walk(writer, 0, 1)
            reports.put("ready")
            if manner != "busy":
                assert go.wait(PATIENCE)
            while True:
                writer.flush() if manner == "idle" else writer.add(step(0))
        except ConnectionError as error:
            message = str(error)
        reports.put((message, mapped() > inherited))

    def own():
        own.buffer = buffer = presets.fifo(10, backend="torch")
        for stream, manner in enumerate(["busy", "idle", "late"]):
            FORK.Process(target=collect, args=(buffer.writer(stream), manner)).start()
            until(lambda: len(buffer) > 0)
        assert ended.wait(PATIENCE)

    ended = FORK.Event()
    owner = FORK.Process(target=own)
    owner.start()
    assert [reports.get() for _ in range(3)] == ["ready"] * 3
    owner.kill() if how == "killed" else ended.set()
    for _ in range(3):
        until(lambda: not reports.empty())
        message, still_mapped = reports.get()
        assert "its process has ended" in message
        assert not still_mapped
        go.set()
    owner.join(PATIENCE)
    assert owner.exitcode == (-signal.SIGKILL if how == "killed" else 0)


@pytest.mark.parametrize("pad", [0, [0]], ids=["shared", "pickled"])
def test_a_call_that_meets_the_buffers_end_is_not_taken_for_a_refused_one(pad, monkeypatch):
    """The owner's thread gets to the call before the connection is ended."""
    monkeypatch.setattr(Channel, "interrupt", lambda channel: None)
    buffer = presets.fifo(10)
    with buffer.writer() as writer:
        writer.add({"pad": pad})
    del buffer
    gc.collect()
    with pytest.raises(ConnectionError, match="it was dropped") as caught, writer:
        writer.add({"pad": pad})
    assert not hasattr(caught.value, "__notes__")  # such as that its other calls stand


def test_a_buffers_own_connection_error_refuses_only_that_call():
    def remote(rows, table):
        if (rows["x"] == 1).any():
            raise ConnectionError("the scorer is down")
        return torch.ones(rows.count)

    buffer = Buffer(10, priorities={"p": remote})
    writer = buffer.writer()
    writer.add({"x": 0})
    with pytest.raises(ConnectionError, match="the scorer is down"), writer:
        writer.add({"x": 1})
    with writer:
        writer.add({"x": 2})
    assert buffer.contents().x.tolist() == [0, 2]


@on_linux
def test_a_dropped_buffer_is_freed_with_its_threads_and_nothing_had_a_name_or_a_port():
    def use_and_drop():
        def open_files():
            names = set()
            for path in Path("/proc/self/fd").iterdir():
                with suppress(FileNotFoundError):  # the owner's threads close files meanwhile
                    names.add(os.readlink(path))
            return names

        before = open_files()
        buffer = presets.fifo(10, backend="torch")
        writer, alive = buffer.writer(), weakref.ref(buffer)
        walk(writer, 0, 3)
        opened = open_files() - before
        unix = Path("/proc/net/unix").read_text().split()
        kept = opened & open_files()
        assert kept
        for name in kept:
            assert name.endswith("(deleted)") or name[len("socket:[") : -1] in unix
        del buffer
        gc.collect()
        assert alive() is None
        with pytest.raises(ConnectionError, match="it was dropped"):
            writer.flush()
        until(lambda: threading.active_count() == 1)
        gc.collect()
        assert open_files() <= before

    Child(use_and_drop).result()


def count_files(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def task(writer, number):
    for x in range(10 * number, 10 * number + 4):
        writer.add(step(x))


@on_linux
@pytest.mark.parametrize("kind", ["pool", "executor", "threads"])
@pytest.mark.parametrize("numbered", [False, True], ids=["free", "numbered"])
def test_a_hundred_tasks_with_a_writer_each_leave_no_threads_or_files(kind, numbered):
    def own():
        buffer = presets.fifo(1000, n_step=3, gamma=1.0, max_streams=101 if numbered else 50)
        buffer.writer()
        pool = {
            "pool": lambda: FORK.Pool(1),
            "executor": lambda: ProcessPoolExecutor(1, FORK),
            "threads": lambda: ThreadPoolExecutor(1),
        }[kind]()

        def run(function, *arguments):
            if kind == "pool":
                return pool.apply(function, arguments)
            return pool.submit(function, *arguments).result()

        with pool:
            worker = run(os.getpid)
            before = threading.active_count(), count_files(), count_files(worker)
            for number in range(100):
                run(task, buffer.writer(number if numbered else None), number)
            until(lambda: (threading.active_count(), count_files(), count_files(worker)) == before)
        assert joined_steps(buffer) == {
            10 * number + t: min(4 - t, 3) for number in range(100) for t in range(4)
        }

    Child(own).result()


def test_a_default_timeout_of_sockets_does_not_reach_a_writer():
    def own():
        socket.setdefaulttimeout(0.01)
        buffer = presets.fifo(10)
        writer = buffer.writer()
        walk(writer, 0, 2)
        time.sleep(0.05)
        walk(writer, 2, 4)
        return len(buffer)

    assert Child(own).result() == 4


def test_a_connection_without_the_secret_is_turned_away():
    buffer = presets.fifo(10)
    writer = buffer.writer()
    with pytest.raises(AuthenticationError):
        Channel.connect(writer._address._replace(secret=b"another"))
    walk(writer, 0, 1)
    assert len(buffer) == 1
