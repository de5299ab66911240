import gc
import itertools
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from rlblocks import Buffer, SamplerWithoutReplacement, prefetch, presets

PATIENCE = 60  # seconds before a wait counts as a hang


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "rlblocks-prefetch"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not workers()


@pytest.mark.parametrize("depth", [1, 2, 7])
@pytest.mark.parametrize("count", [0, 1, 2, 3, 200])
def test_every_item_arrives_in_order(depth, count):
    batches = prefetch(range(count), depth)
    assert list(batches) == list(range(count))
    assert list(batches) == []


def test_items_may_be_none_or_exceptions():
    items = [None, StopIteration(), ValueError()]
    assert list(prefetch(items)) == items


def test_a_function_is_called_ahead_by_depth_and_no_further():
    calls, drawn = itertools.count(), threading.Semaphore(0)

    def draw():
        drawn.release()
        return next(calls)

    with prefetch(draw, depth=3) as batches:
        assert [next(batches), next(batches)] == [0, 1]
        assert all(drawn.acquire(timeout=PATIENCE) for _ in range(5))
    assert next(calls) == 5
    assert list(batches) == []


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_an_error_comes_after_the_batches_before_it(error):
    def failing_source():
        yield from (1, 2)
        raise error("from the source")

    batches = prefetch(failing_source(), depth=5)
    assert [next(batches), next(batches)] == [1, 2]
    with pytest.raises(error, match="from the source") as caught:
        next(batches)
    assert caught.traceback[-1].name == "failing_source"
    assert list(batches) == []


def test_closing_frees_the_source_and_its_batches():
    alive = weakref.WeakSet()

    class Thing:
        def __init__(self):
            alive.add(self)

        def draw(self):
            return Thing()

    batches = prefetch(Thing().draw)
    next(batches)
    batches.close()
    batches.close()
    assert not alive


def test_dropping_the_iterator_stops_the_thread():
    batches = prefetch(itertools.count())
    next(batches)
    (worker,) = workers()
    del batches
    gc.collect()
    worker.join(PATIENCE)


def test_several_threads_share_one_iterator():
    batches, seen = prefetch(range(2000)), [[], [], []]
    threads = [threading.Thread(target=part.extend, args=(batches,), daemon=True) for part in seen]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()
    assert sorted(itertools.chain(*seen)) == list(range(2000))


def test_the_interpreter_exits_cleanly_in_mid_draw():
    code = (
        "import torch; from rlblocks.prefetch import prefetch; x = torch.ones(300, 300);"
        "batches = prefetch(lambda: (x @ x).sum(), depth=10_000); next(batches)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


def test_epochs_of_a_buffer_lose_no_row():
    buffer = Buffer(103, sampler=SamplerWithoutReplacement(), seed=0)
    buffer.extend({"k": range(103)})
    for _ in range(3):
        batches = [batch.k for batch in prefetch(buffer.epoch(10), depth=4)]
        assert [len(batch) for batch in batches] == [10] * 10 + [3]
        assert sorted(torch.cat(batches).tolist()) == list(range(103))


def test_a_buffer_gives_the_batches_and_errors_that_it_gives_directly():
    buffer, twin = (presets.prioritized(50, seed=0) for _ in range(2))
    with pytest.raises(ValueError, match="empty"):
        next(prefetch(lambda: buffer.sample(8)))
    for each in (buffer, twin):
        each.extend({"k": range(50), "surprise": range(50)})
    with prefetch(lambda: buffer.sample(8)) as batches:
        assert all(torch.equal(next(batches).k, twin.sample(8).k) for _ in range(20))


def test_bad_arguments():
    with pytest.raises(ValueError, match="depth"):
        prefetch([], depth=0)
    with pytest.raises(TypeError, match="iterable"):
        prefetch(3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_consumer_on_another_stream_sees_finished_batches():
    load = torch.ones(2048, 2048, device="cuda")

    def slow_batches():
        for k in range(20):
            batch = torch.zeros(1000, device="cuda")
            load @ load
            yield {"k": batch.fill_(k)}

    batches = prefetch(slow_batches())
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [batch["k"].mean().item() for batch in batches] == list(range(20))
