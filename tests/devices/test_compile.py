"""A whole step inside `torch.compile(fullgraph=True)`."""

import importlib
import logging
import shutil

import pytest
import torch
from torch.utils._pytree import tree_leaves

from rlblocks import (
    Buffer,
    FrameStack,
    Mix,
    MixedSampler,
    NStep,
    PrioritizedSampler,
    Ragged,
    Slice,
    SurprisePriority,
    UniformSampler,
    presets,
)
from tests.cuda_stand_in import LIBRARY
from tests.devices.cases import assert_same, build, every_preset, feed, learn, plain


@pytest.fixture
def device(request, monkeypatch):
    torch.compiler.reset()
    # With pytest's handler there, torch would write out every graph and guard.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "isEnabledFor", lambda level: False)
    return "cuda" if request.config.getoption("--device") == "cuda" else "cpu"


def whole_step(buffer, given):
    return buffer.extend(*given), learn(buffer)


def assert_follows_eager(case, device, calls=4, **compiling):
    buffer, twin = (build(case, device=at, backend="auto") for at in (device, "cpu"))
    whole_step(buffer, feed(0, device)), whole_step(twin, feed(0))
    step = torch.compile(lambda given: whole_step(buffer, given), fullgraph=True, **compiling)
    for call in range(1, calls):
        for each in (buffer, twin):
            if hasattr(each.sampler, "beta"):
                each.sampler.beta = 0.2 * call
        given = feed(call, device)
        with torch.compiler.set_stance("fail_on_recompile" if call > 1 else "default"):
            ids, batch = step(given)
        expected = whole_step(twin, feed(call))
        assert_same((ids.cpu(), plain(batch)), (expected[0], plain(expected[1])))
        assert_same(plain(learn(buffer)), plain(learn(twin)))
    assert_same(plain(buffer.contents()), plain(twin.contents()))
    buffer.check()


@every_preset
def test_a_whole_step_is_one_graph_for_all_rows_and_betas(case, device):
    def backend(graph, inputs):
        """A CUDA graph takes only tensors on the GPU, and writes only to those that stay put."""
        tensors = [each for each in inputs if torch.is_tensor(each)]
        moving = [each for each in tensors if not hasattr(each, "_dynamo_static_input_type")]
        assert all(each.device.type == device for each in tensors)
        assert device == "cpu" or len(moving) <= len(tree_leaves(feed(0)))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    assert_follows_eager(case, device, backend=backend)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["prioritized", "reservoir"])
def test_reduce_overhead_replays_a_cuda_graph(name, device, monkeypatch):
    if device != "cuda":
        pytest.skip("needs CUDA")
    case, replay, replays = (name, {"gamma": 0.9, "n_step": 3}), torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    if LIBRARY is None:
        assert_follows_eager(case, device, 6, mode="reduce-overhead")
    else:  # the stand-in gives inductor's kernels no values
        buffer, given = build(case, device=device), feed(0, device)
        whole_step(buffer, given)
        step = torch.compile(whole_step, fullgraph=True, mode="reduce-overhead")
        with importlib.import_module("tests.cuda_stand_in.values").without_values():
            for _ in range(5):
                step(buffer, given)
    assert len(replays) >= 3 and len(set(replays)) == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_default_compiler_keeps_the_order_of_a_whole_steps_writes(device):
    if device != "cpu":
        pytest.skip("the test of reduce-overhead does this on CUDA")
    assert_follows_eager(("prioritized", {"gamma": 0.9, "n_step": 3}), device, 6)


@pytest.mark.usefixtures("device")
def test_a_compiled_step_on_a_device_is_guarded_as_it_may_be_captured():
    buffer, given = build(("prioritized", {}), device="meta"), feed(0, "meta")
    mix = Mix([buffer, buffer])
    whole_step(buffer, given), mix.sample(64)
    compiling = {"backend": "eager", "fullgraph": True}
    torch.compile(lambda: (buffer.extend(*given), mix.sample(64)), **compiling)()
    for owner, name, value in (buffer.sampler, "alpha", 0.1), (mix, "shares", [1, 3]):
        with pytest.raises(ValueError, match="compiled or captured"):
            setattr(owner, name, value)
    buffer.forget_graphs()
    buffer.sampler.alpha = 0.1


@pytest.mark.usefixtures("device")
def test_new_shares_need_no_new_graph_on_a_device():
    sampler = MixedSampler([UniformSampler(), PrioritizedSampler("p")])
    buffer = Buffer(30, priorities={"p": SurprisePriority()}, sampler=sampler, device="meta")
    buffer.extend(*feed(0, "meta"))
    step = torch.compile(lambda: buffer.sample(8), backend="eager", fullgraph=True)
    step()
    sampler.shares = [1, 2]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert len(step()) == 8


def test_a_whole_step_takes_ragged_rows_that_are_padded(device):
    def given(call, device):
        rows, streams = feed(call, device)
        tokens = torch.arange(4, device=device).repeat(len(streams), 1) + call
        return rows | {"tokens": tokens, "tokens_length": streams + 1}, streams

    if device == "cpu":
        pytest.skip("on the host a ragged row is a Python object")
    case = "prioritized", {"fields": {"tokens": Ragged(torch.int64, fill=-1, width=4)}}
    buffer, twin = build(case, device=device), build(case)
    whole_step(buffer, given(0, device)), whole_step(twin, given(0, "cpu"))
    step = torch.compile(whole_step, fullgraph=True, backend="aot_eager")
    for call in 1, 2:
        expected = whole_step(twin, given(call, "cpu"))[1]
        assert_same(plain(step(buffer, given(call, device))[1]), plain(expected))


def test_a_block_that_breaks_the_graph_changes_no_row(device):
    def assigner(rows, table):
        torch._dynamo.graph_break()
        return rows["reward"]

    buffer, twin = (
        Buffer(30, priorities={"p": assigner}, readers=[NStep(2, 0.9)], seed=0, device=at)
        for at in (device, "cpu")
    )
    whole_step(buffer, feed(0, device)), whole_step(twin, feed(0))
    extend = torch.compile(buffer.extend, backend="eager")
    for call in 1, 2, 3:
        assert_same(extend(*feed(call, device)).cpu(), twin.extend(*feed(call)))
        assert_same(plain(learn(buffer)), plain(learn(twin)))
    buffer.check()


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(LIBRARY is not None, reason="the stand-in gives inductor's kernels no values")
def test_the_default_compiler_reads_windows_in_a_large_batch(device):
    case = "fifo", {"gamma": 0.9, "n_step": 3, "frame_stack": 3}
    buffer, twin = (build(case, device=device, backend="auto") for _ in range(2))
    for each in (buffer, twin):
        each.extend(*feed(0, device))
    batch = torch.compile(lambda: buffer.sample(32768), fullgraph=True)()
    assert_same(plain(batch), plain(twin.sample(32768)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gamma": 0.9, "n_step": 2},
        {"readers": [Slice(2, ends="cross"), FrameStack(2)]},
        {"readers": [Slice(3, ends="pad")], "join": "write"},
        {"frame_stack": 2, "compress": ["obs", "next_obs"]},
    ],
)
@pytest.mark.usefixtures("device")
def test_images_and_ragged_rows_with_a_width_compile_on_the_cpu(options):
    pytest.importorskip("lz4.block" if "compress" in options else "torch")
    fields = {"tokens": Ragged(torch.int32, fill=-1, width=5)}
    buffer, twin = (presets.prioritized(30, fields=fields, seed=0, **options) for _ in range(2))
    step = torch.compile(lambda: learn(buffer), fullgraph=True, backend="aot_eager")
    for call in range(3):
        rows, streams = feed(call)
        rows |= {name: rows[name].repeat(1, 200).view(-1, 20, 20) for name in ("obs", "next_obs")}
        rows["tokens"] = [[call] * (n % 5) for n in range(len(streams))]
        buffer.extend(rows, streams), twin.extend(rows, streams)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            batch = step()
        assert_same(plain(batch), plain(learn(twin)))


@pytest.mark.usefixtures("device")
def test_a_ragged_field_without_a_width_says_that_it_needs_one():
    buffer = presets.fifo(9, fields={"tokens": Ragged(torch.int32)})
    buffer.add({"tokens": [1]})
    with pytest.raises(Exception, match="width="):
        torch.compile(lambda: buffer.sample(2), fullgraph=True, backend="eager")()


def test_a_bad_priority_is_counted_as_on_a_device(device):
    buffer = build(("prioritized", {}), device=device, backend="auto")
    ids = buffer.extend(*feed(0, device))
    update = torch.compile(buffer.update_items, fullgraph=True, backend="aot_eager")
    update(ids[:3], {"surprise": torch.tensor([2, torch.nan, -1], device=device)})
    assert buffer.contents().surprise[:3].tolist() == [2, 1, 1]
    with pytest.raises(ValueError, match="2 priorities"):
        buffer.check()


def test_a_compiled_update_writes_in_place():
    """Inductor copies all of a scatter's target, and of one that is written through a view."""
    buffer, graphs = presets.prioritized(100_000, seed=0), []
    buffer.extend(*feed(0))

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compile(lambda: learn(buffer), fullgraph=True, backend=record)()
    writes = {
        node.target
        for node in graphs[0].graph.nodes
        if node.op == "call_method" and node.target.endswith("_") and node.args[0].op != "get_attr"
        if node.args[0].meta["example_value"].untyped_storage().nbytes() > 100_000
    }
    assert writes == {"index_put_"}
