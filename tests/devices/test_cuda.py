"""What only CUDA has: pinned memory and streams."""

import contextlib
import ctypes

import pytest
import torch

from rlblocks import prefetch, presets
from tests.behaviour.kit import no_host_reads
from tests.cuda_stand_in import LIBRARY
from tests.devices.cases import assert_same, build, feed, learn, plain, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
PRIORITIZED = ("prioritized", {})


@pytest.fixture
def options(request):
    return {"device": "cuda", "backend": (request.config.getoption("--backend") or ["torch"])[0]}


def stall():
    """Keeps the current stream busy for about half a second."""
    torch.cuda._sleep(10**9)


@contextlib.contextmanager
def ahead_of_the_device():
    """Fails if the body waits for the device, also where torch's own check would not see it."""
    stall()
    stalled = torch.cuda.current_stream().record_event()
    waits = LIBRARY and ctypes.c_long.in_dll(ctypes.CDLL(LIBRARY), "waits")
    before = waits.value if LIBRARY else 0
    with no_host_reads("cuda"):
        yield
    assert waits.value == before if LIBRARY else not stalled.query()  # the stand-in is never busy


def test_the_loop_runs_ahead_of_the_device(options):
    buffer, (rows, streams) = build(PRIORITIZED, **options), feed(0, "cuda")
    for waiting in (contextlib.nullcontext, contextlib.nullcontext, ahead_of_the_device):
        with waiting():
            buffer.extend(rows, streams)
            learn(buffer)


def test_batches_on_their_way_keep_their_values():
    buffer, twin = build(PRIORITIZED, deliver_to="cuda"), build(PRIORITIZED)
    for each in (buffer, twin):
        each.extend(*feed(0))
    stall()
    with no_host_reads("cuda"):
        batches = [buffer.sample(8) for _ in range(4)]
        buffer.extend(*feed(1, steps=10))  # overwrites every row before the copies have begun
    assert all(batch.ids.is_cuda and batch.weights.is_cuda for batch in batches)
    assert_same([plain(batch) for batch in batches], [plain(twin.sample(8)) for _ in range(4)])


def test_delivery_does_not_wait():
    buffer = presets.fifo(8, deliver_to="cuda")
    buffer.extend({"obs": torch.ones(8, 4, 84, 84, dtype=torch.uint8)})
    buffer.sample(256)
    torch.cuda.synchronize()  # frees the pinned memory; allotting more may itself wait
    with ahead_of_the_device():
        batch = buffer.sample(256)
    assert batch.obs.eq(1).all()


@pytest.mark.parametrize("pinned", [False, True])
def test_host_rows_may_be_reused_as_soon_as_the_call_returns(options, pinned):
    buffer, values = presets.fifo(8, **options), torch.zeros(2, 3, pin_memory=pinned)
    buffer.extend({"x": values})
    stall()
    with no_host_reads("cuda"):
        for number in (1, 2, 3):
            buffer.extend({"x": values.fill_(number)}, [0, 0])
    assert buffer.contents().x[:, 0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_calls_on_different_streams_keep_their_order(options):
    buffer, twin = build(PRIORITIZED, **options), build(PRIORITIZED)
    assert_same(run(buffer, [0]), run(twin, [0]))
    rows = feed(1, "cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        buffer.extend(*rows)
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = plain(learn(buffer))
    twin.extend(*feed(1))
    assert_same(batch, plain(learn(twin)))
    assert_same(run(buffer, [2]), run(twin, [2]))


def test_prefetched_batches_are_ready_on_the_stream_that_takes_them():
    buffer, twin = build(PRIORITIZED, deliver_to="cuda"), build(PRIORITIZED)
    for each in (buffer, twin):
        each.extend(*feed(0))
    stall()
    with prefetch(lambda: buffer.sample(8)) as batches, torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            assert_same(plain(next(batches)), plain(twin.sample(8)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_buffer_on_a_gpu_that_is_not_the_current_one(options):
    buffer = build(PRIORITIZED, **options | {"device": "cuda:1"})
    assert_same(run(buffer, range(3)), run(build(PRIORITIZED), range(3)))
