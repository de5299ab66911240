"""Collectors add while a learner samples, updates and saves."""

import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from rlblocks import Buffer, presets
from tests.checkpoints.runs import both_backends

PATIENCE = 120  # seconds before a wait counts as a hang
COLLECTORS, STEPS = 3, 120


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def steps(k):
    """Every field tells k, which counts up within a stream."""
    k = np.asarray(k)
    frame = k[..., None].repeat(600, -1)
    flags = {"terminated": k < 0, "truncated": k < 0}
    return {"k": k, "obs": frame, "next_obs": frame + 1, "reward": k * 1.0} | flags


def assert_whole(batch, n):
    assert (batch.obs == batch.k[:, None]).all()
    assert (batch.next_obs == batch.k[:, None] + n).all()
    assert (batch.reward == n * batch.k + n * (n - 1) / 2).all()


def collect(buffer, stream):
    for k in range(1000 * stream, 1000 * stream + STEPS, 4):
        buffer.add(steps(k), stream)
        buffer.extend(steps([k + 1, k + 2, k + 3]), stream)


def while_collecting(buffer, *jobs):
    """Repeats each job in a thread of its own, until the collectors are done and once more."""

    def repeat(job):
        while not all(collector.done() for collector in collectors):
            job()
        job()

    with ThreadPoolExecutor(COLLECTORS + len(jobs)) as pool:
        collectors = [pool.submit(collect, buffer, stream) for stream in range(COLLECTORS)]
        for future in [*collectors, *(pool.submit(repeat, job) for job in jobs)]:
            future.result(PATIENCE)


@both_backends
@pytest.mark.parametrize(
    ("preset", "n"), [(presets.prioritized, 1), (presets.prioritized, 2), (presets.surprise, 2)]
)
def test_no_row_is_torn_in_a_batch_or_a_checkpoint(tmp_path, preset, n, backend):
    buffer, loaded = (preset(16, gamma=1.0, n_step=n, backend=backend) for _ in range(2))

    def learn():
        if buffer.can_sample(1):
            batch = buffer.sample(32)
            assert_whole(batch, n)
            buffer.update_items(batch.ids, {"surprise": batch.k % 7})

    def save():
        buffer.save(tmp_path / "buffer.ckpt")
        loaded.load(tmp_path / "buffer.ckpt")
        if loaded.can_sample(1):
            assert_whole(loaded.sample(64), n)

    while_collecting(buffer, learn, save)
    assert len(loaded) == 16


@both_backends
def test_no_row_and_no_update_is_lost(backend):
    buffer, updated = presets.prioritized(1000, alpha=1, beta=1, eps=0, backend=backend), set()

    def learn():
        if buffer.can_sample(1):
            batch = buffer.sample(4)
            buffer.update_items(batch.ids, {"surprise": 1 / (2 + batch.k), "reward": -batch.k - 1})
            updated.update(batch.k.tolist())

    while_collecting(buffer, learn, learn)
    rows = buffer.contents()
    for stream in range(COLLECTORS):
        assert (rows.k[rows.k // 1000 == stream] % 1000).tolist() == list(range(STEPS))
    touched = torch.tensor([k in updated for k in rows.k.tolist()])
    assert torch.equal(rows.surprise, torch.where(touched, 1 / (2 + rows.k), 1).double())
    assert torch.equal(rows.reward, torch.where(touched, -rows.k - 1, rows.k).float())
    batch = buffer.sample(500)  # the tree agrees with the column
    surprise = rows.surprise[torch.searchsorted(rows.ids, batch.ids)]
    torch.testing.assert_close(batch.weights, (surprise.min() / surprise).float())


def test_the_lock_holds_while_another_thread_compiles_its_model(monkeypatch):
    monkeypatch.setattr(
        torch.compiler, "_is_compiling_flag", True, raising=False
    )  # one flag for all threads
    buffer = Buffer(8)
    while_collecting(buffer, lambda: buffer.can_sample(1) and assert_whole(buffer.sample(8), 1))
    assert buffer.table.arrived == COLLECTORS * STEPS


def test_an_error_in_one_thread_leaves_the_buffer_to_the_others():
    buffer = Buffer(4)
    buffer.add({"k": 1})
    with pytest.raises(ValueError, match="missing"):
        buffer.add({"other": 2})
    thread = threading.Thread(target=buffer.add, args=({"k": 3},), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert not thread.is_alive()
    assert buffer.contents().k.tolist() == [1, 3]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_calls_on_different_cuda_streams_keep_their_order():
    buffer, load = Buffer(64, device="cuda"), torch.ones(4096, 4096, device="cuda")
    collector, learner = torch.cuda.Stream(), torch.cuda.Stream()
    for k in range(10):
        with torch.cuda.stream(collector):
            load @ load  # so that the write is still queued when the learner asks
            buffer.extend({"k": torch.full((64, 1000), k, device="cuda")})
        with torch.cuda.stream(learner):
            assert (buffer.sample(64).k == k).all()


@pytest.mark.parametrize("options", [{}, {"gamma": 0.9, "frame_stack": 2}])
def test_a_large_batch_that_two_threads_copy_has_its_rows(options):
    frames = torch.arange(51.0)[:, None].repeat(1, 4096)
    never = torch.zeros(50, dtype=torch.bool)
    buffer = presets.fifo(64, **options)
    steps = {"obs": frames[:-1], "next_obs": frames[1:], "reward": frames[:-1, 0]}
    buffer.extend(steps | {"terminated": never, "truncated": never})
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        batch = buffer.sample(301)
    finally:
        torch.set_num_threads(before)
    for name, step in ("obs", 0), ("next_obs", 1):
        assert (batch[name].view(301, -1)[:, -4096:] == batch.reward[:, None] + step).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_another_threads_call():
    inside = threading.Event()

    def slowly(batch_size, table):
        inside.set()
        time.sleep(0.2)
        return table.random_slots(batch_size), None

    buffer = presets.fifo(4)
    buffer.add({"k": 7})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(buffer.sample, 1, slowly)
        inside.wait()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(buffer.sample(1).k.item()), daemon=True
        )
        child.start()
    child.join(30)
    assert child.exitcode == 7
