"""A buffer off the CPU, against one on it. Run by name, with `--device sim` or `--device cuda`."""

import contextlib
import copy
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.gpu_steps import WORKLOADS, ours, warm
from rlblocks import Batch, Buffer, Mix, NStep, presets
from rlblocks.kernels.structures import SumTree
from rlblocks.kernels.torch_kernels.sums import find
from tests.behaviour.kit import Kit, as_cuda_would, never_waiting, no_host_reads
from tests.devices.cases import assert_same, build, every_preset, feed, learn, plain, run
from tests.devices.like_cuda import Recording, kogge_stone

PRIORITIZED = ("prioritized", {"gamma": 0.9, "n_step": 2})


@pytest.fixture
def options(request, device):
    return {"device": device, "backend": (request.config.getoption("--backend") or ["torch"])[0]}


def devices_of(batch):
    return {tensor.device.type for tensor in tree_leaves(batch)}


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.cpu(),
    ],
    ids=["item", "if", "mask", "nonzero", "cpu"],
)
def test_a_planted_read_fails_the_behavioural_suite(device, read):
    def assigner(rows, table):
        if planted:
            read(rows["reward"])
        return rows["reward"]

    buffer, planted = Kit(device, "torch").buffer(30, priorities={"p": assigner}), False
    buffer.extend(*feed(0))
    buffer.extend(*feed(1))
    planted = True
    with pytest.raises(RuntimeError, match="synchroniz"):
        buffer.extend(*feed(2))


def test_the_simulated_device_has_the_habits_that_cuda_has(device):
    flags, index = torch.zeros(2, dtype=torch.bool, device=device), torch.arange(2, device=device)
    with pytest.raises(NotImplementedError, match="Bool"):
        flags.scatter_reduce_(0, index, flags.clone(), "amax")
    for waits in [
        lambda: index.masked_fill(flags, index[0]),
        lambda: index.index_fill(0, index, index[0]),
        lambda: index[torch.tensor([0])],
        lambda: torch.ones(2).to(device),
    ]:
        with pytest.raises(RuntimeError, match="synchroniz"), no_host_reads(device):
            waits()
    with no_host_reads(device):
        torch.ones(2).to(device, non_blocking=True)


def test_a_planted_upload_is_caught(device):
    caught = pytest.raises(RuntimeError, match="synchroniz")
    with caught, never_waiting(device):
        torch.tensor([1.0, 2.0], device=device)


@every_preset
def test_ties_and_duplicates_end_as_on_the_cpu(case, device, options):
    expected = run(build(case), range(4))
    with as_cuda_would(device):
        actual = run(build(case, **options), range(4))
    assert_same(actual, expected)


@pytest.mark.parametrize("at_once", [1, 64])
def test_rounding_in_a_parallel_scan_never_finds_a_leaf_without_mass(device, at_once):
    width, generator = 32, torch.Generator().manual_seed(0)
    masses = torch.rand(width, width, generator=generator, dtype=torch.float64)
    masses[1::3] = masses[:, 1::3] = 0
    tree = SumTree(width * width - 1, width, torch.device(device))
    tree.sums[0].copy_(masses.view(-1))
    tree.sums[1].copy_(masses.sum(1))
    top, first = kogge_stone(masses.sum(1)), kogge_stone(masses[0])
    assert (top[1::3] > top[::3]).any() and (first[1::3] > first[::3]).any()
    fractions = torch.cat([top[1::3], first[1::3]]) / top[-1]  # where a sum moved across a zero
    with as_cuda_would(device):
        found = [find(tree, part).cpu() for part in fractions.to(device).split(at_once)]
    assert (masses.view(-1)[torch.cat(found)] > 0).all()


@every_preset
def test_a_step_on_device_tensors_copies_nothing_either_way(case, device, options):
    buffer = build(case, **options)
    buffer.extend(*feed(0, device))
    rows, streams = feed(1, device)
    with never_waiting(device):
        buffer.extend(rows, streams)
        assert devices_of(learn(buffer)) == {device}
        buffer.extend(rows, mask=streams == 0)
        buffer.remove(buffer.get(buffer.sample(2, batches=2).ids).ids[0])
        buffer.end_episode(streams)
        buffer.end_episode()  # with no episode open, every row that this makes only pads
        if hasattr(buffer.sampler, "beta"):
            buffer.sampler.alpha, buffer.sampler.beta = 0.9, 0.7
            learn(buffer)


@pytest.mark.parametrize(("name", "most"), [("n-step", 150), ("prioritized", 100)])
def test_a_step_takes_few_operations(device, name, most):
    """Each is a launch at least. `benchmarks.gpu` counts those on CUDA."""
    step = warm(ours(replace(WORKLOADS[name], capacity=6400), device))
    with Recording() as recording:
        step()
    assert 12 < len(recording.calls) <= most


@pytest.mark.parametrize("join", ["read", "write"])
def test_bad_values_spoil_no_row_and_a_later_call_raises(device, options, join):
    def counting(time, streams):
        obs = (torch.arange(4.0) * 100 + time).to(device)
        rows = {"obs": obs, "next_obs": obs + 1, "reward": obs, "terminated": obs < 0}
        return rows | {"truncated": obs < 0}, torch.tensor(streams, device=device)

    buffer = presets.prioritized(99, gamma=1, n_step=2, join=join, max_streams=4, **options)
    steps = [counting(time, [0, 1, 4, -1] if time == 2 else [0, 1, 2, 3]) for time in range(4)]
    bad = torch.tensor([torch.nan, -1, torch.inf, 5], device=device)
    buffer.extend(*steps[0])
    with no_host_reads(device):
        ids = [buffer.extend(*step) for step in steps[1:]]
        batch = buffer.sample(400)
        buffer.update_items(batch.ids[:4], {"surprise": bad})
    assert ids[1][2:].tolist() == [-1, -1]
    assert set(buffer.contents().surprise.tolist()) == {1, 5}
    rows = set(zip(batch.obs.tolist(), batch.reward.tolist(), strict=True))
    whole = {(x, 2 * x + 1) for x in (0, 1, 2, 100, 101, 102, 200, 300)}
    assert rows == whole | {(201, 201), (301, 301)}  # cut where their streams lost a step
    with pytest.raises(ValueError, match=r"3 priorities .* 2 rows had a stream .* did nothing"):
        for _ in range(9):
            with no_host_reads(device):
                batch = buffer.sample(1)
            batch.to("cpu")  # lets the device catch up
    with pytest.warns(UserWarning, match="begins a new episode"):
        buffer.check()  # the errors are raised once


@every_preset
def test_a_run_goes_on_across_devices(case, device, options, tmp_path):
    stayed, moved = build(case), build(case)
    assert_same(run(moved, [0]), run(stayed, [0]))
    assert moved.to(device) is moved and moved.device.type == device
    assert_same(run(moved, [1]), run(stayed, [1]))
    moved.save(tmp_path / "from-device")
    on_host = build(case, seed=1)
    on_host.load(tmp_path / "from-device")
    assert_same(run(on_host, [2]), run(stayed, [2]))
    on_host.save(tmp_path / "from-host")
    loaded = build(case, **options, seed=2)
    loaded.load(tmp_path / "from-host")
    assert_same(run(loaded, [3]), run(stayed, [3]))
    assert_same(run(loaded.to("cpu"), [4]), run(stayed, [4]))


def test_a_copy_stays_on_the_device_and_apart(device, options):
    buffer = build(PRIORITIZED, **options)
    run(buffer, range(2))
    twin = copy.deepcopy(buffer)
    assert twin.device == buffer.device
    assert_same(run(twin, [2]), run(buffer, [2]))


def test_host_rows_are_delivered_with_their_ids_and_weights(device):
    buffer, twin = build(PRIORITIZED, deliver_to=device), build(PRIORITIZED)
    assert_same(run(buffer, range(3)), run(twin, range(3)))
    assert devices_of(buffer.contents()) == {"cpu"}
    with no_host_reads(device):
        assert devices_of(buffer.sample(4)) == {device}


@pytest.mark.parametrize("as_batch", [False, True])
def test_a_transform_cannot_leave_ids_or_weights_behind(device, as_batch):
    def transform(batch):
        fields = {"obs": batch.obs.to(device) / 255}
        return Batch(fields, batch.ids, batch.weights) if as_batch else fields

    buffer = presets.fifo(30, transform=transform)
    buffer.extend(*feed(0))
    assert devices_of(buffer.sample(4)) == {device}


def test_a_transform_gets_the_delivered_batch(device):
    seen = []
    buffer = presets.fifo(30, deliver_to=device, transform=lambda b: seen.append(b) or b.to("cpu"))
    buffer.extend(*feed(0))
    assert devices_of(buffer.sample(4)) == {"cpu"} and devices_of(seen) == {device}


def test_host_values_reach_a_buffer_on_the_device(device, options):
    buffer, twin = build(PRIORITIZED, **options), build(PRIORITIZED)
    for each in (buffer, twin):
        rows, streams = feed(0)
        ids = each.extend(tree_map(torch.Tensor.numpy, rows), streams.tolist())
        each.update_items(ids.tolist(), {"surprise": list(range(len(ids)))})
        each.add(tree_map(lambda value: value[0].tolist(), rows), stream=5)
    assert_same(run(buffer, [1]), run(twin, [1]))


@pytest.mark.parametrize(
    "dtype",
    [torch.uint8, torch.uint16, torch.uint64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64],
)
def test_unusual_dtypes_keep_their_bits(device, options, dtype):
    frames = torch.arange(13.0).to(dtype)
    flags = torch.zeros(12, dtype=torch.bool)
    rows = {"obs": frames[:-1], "next_obs": frames[1:], "terminated": flags, "truncated": flags}
    for preset in (presets.fifo, presets.reservoir):
        buffer = preset(30, frame_stack=2, seed=0, **options)
        buffer.extend({name: value.to(device) for name, value in rows.items()})
        batch = buffer.sample(8).to("cpu")
        obs, following = (batch[name].to(torch.complex64).real for name in ("obs", "next_obs"))
        assert batch.obs.dtype == dtype
        assert following.equal(obs[:, 1:] + torch.arange(2))


DTYPES = """bool uint8 int8 int16 uint16 uint32 uint64 float16 bfloat16 float64 float8_e4m3fn
    complex64"""


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_call_treats_a_dtype_as_the_cpu_does(device, options, name):
    dtype = getattr(torch, name)

    def outcomes(**options):
        rows, streams = feed(0, steps=3)
        rows = {k: rows[k] for k in ("terminated", "truncated", "reward", "obs", "next_obs")}
        rows |= {k: rows[k].to(dtype) for k in ("obs", "next_obs")} | {"x": streams.to(dtype)}
        fields = dict.fromkeys(["obs", "next_obs", "x"], dtype)
        for case in [
            ("slices", {"length": 2, "ends": "pad", "frame_stack": 2}),
            ("lifelong", {"gamma": 0.5, "n_step": 2}),
            ("coverage", {}),
            ("fifo", {"readers": [NStep(2, 0.5, sums=["x"])]}),
        ]:
            buffer = build(case, fields=fields, max_streams=3, **options)
            given = tree_map(lambda values, at=buffer.device: values.to(at), (rows, streams))
            try:
                ids = buffer.extend(*given)[[0, 0, 1]]
                for reduce in None, "max", "add":
                    with contextlib.suppress(TypeError):  # torch has no sums of some
                        buffer.update_items(ids, {"x": given[0]["x"][:3]}, reduce)
                buffer.remove(ids[2:])
                buffer.end_episode()
                buffer.load_state_dict(buffer.state_dict())
                batches = Mix([buffer] * 2).sample(64), buffer.get(ids), buffer.contents()
                yield tree_map(comparable, [plain(batch) for batch in batches])
            except (ValueError, TypeError) as error:
                yield isinstance(error, TypeError)

    def comparable(values):
        return values.to(torch.complex128)

    expected = [*outcomes()]
    assert all(isinstance(each, list) for each in expected[:2])
    assert_same([*outcomes(**options)], expected)


def test_what_only_the_host_can_do_is_refused(device, tmp_path):
    with pytest.raises(ValueError, match="deliver_to"):
        Buffer(4, device=device, directory=tmp_path)
    with pytest.raises(ValueError, match="native"):
        Buffer(4, device=device, backend="native")
    buffer = Buffer(4, fields={"mission": object})
    buffer.add({"mission": "go"})
    with pytest.raises(ValueError, match="objects"):
        buffer.to(device)
    assert buffer.device.type == "cpu" and buffer.sample(1).mission[0] == "go"
