"""`compress=` changes how much room rows take, and nothing else."""

import copy
import random

import numpy as np
import pytest
import torch

import rlblocks as rl
from tests.behaviour.kit import columns, walk
from tests.behaviour.naive import World
from tests.behaviour.own_blocks import anywhere
from tests.checkpoints.raw import assert_same

codec = pytest.importorskip("lz4.block")
FRAMES = ["obs", "next_obs"]
TIME = [rl.NStep(2, 0.5), rl.FrameStack(3)]
KINDS = {
    "plain": {},
    "on read": {"readers": TIME},
    "on read, scattered": {"readers": TIME, "join": "read", "eviction": anywhere},
    "on write": {"readers": TIME, "eviction": rl.Reservoir()},
    "lowest": {"readers": TIME, "eviction": rl.DropLowest("p")},
    "slices": {"readers": [rl.Slice(3, 1, ends="pad"), *TIME]},
    "slices on write": {"readers": [rl.Slice(3, ends="cross")], "eviction": anywhere},
    "segments": {"readers": [rl.Slice(2, ends="pad")], "eviction": rl.Reservoir(4)},
}


@pytest.fixture
def build(kit):
    if not kit.on_cpu:
        pytest.skip("rows are compressed only on the CPU")

    def brightness(rows, table):
        return rows["next_obs"].reshape(rows.count, -1).sum(1)

    return lambda capacity=40, **options: rl.Buffer(
        capacity, priorities={"p": brightness}, **kit.options | copy.deepcopy(options)
    )


def pictures(rows):
    """Frames that are flat but for their first row."""
    for name in FRAMES:
        frames = np.zeros((len(rows[name]), 20, 20), np.int16)
        frames[:, 0, :2] = rows[name].reshape(len(frames), -1)
        rows[name] = frames
    return rows


def play(buffer, world, calls):
    seen, rng = [], world.rng
    for _ in range(calls):
        streams = rng.choices([0, 1], k=rng.choice([5, 12, 50]))
        ids = buffer.extend(pictures(columns([world.step(s).fields for s in streams])), streams)
        buffer.add({k: v[0] for k, v in pictures(columns([world.step(0).fields])).items()})
        buffer.remove(ids[:1])
        buffer.refresh("p", limit=3)
        batches = [buffer.get(ids), buffer.contents()]
        batches += [buffer.sample(7)] if buffer.can_sample(1) else []
        seen += [[batch.fields, batch.ids] for batch in batches]
    return seen


@pytest.mark.filterwarnings("ignore:the checkpoint had dropped")
@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_those_of_the_plain_buffer_and_checkpoints_load_into_either(build, kind, tmp_path):
    plain, packed = build(**KINDS[kind]), build(compress=FRAMES, **KINDS[kind])
    world = World(random.Random(0))
    assert_same(play(packed, copy.deepcopy(world), 2), play(plain, world, 2))
    plain.save(tmp_path / "plain"), packed.save(tmp_path / "packed")
    assert (tmp_path / "packed").stat().st_size < 0.6 * (tmp_path / "plain").stat().st_size
    runs, capacity = [], 40 if kind.startswith("slices") else 24
    for file, compress in ("plain", ()), ("plain", FRAMES), ("packed", ()), ("packed", FRAMES):
        buffer = build(capacity, compress=compress, **KINDS[kind])
        buffer.load(tmp_path / file)
        runs.append(play(buffer, copy.deepcopy(world), 1))
    assert_same(runs[1:], runs[:1] * 3)
    assert_same(play(copy.deepcopy(packed), copy.deepcopy(world), 1), play(plain, world, 1))


def test_flat_frames_take_a_fraction_and_noise_little_more_than_plain(build):
    noise = np.random.default_rng(0).integers(256, size=(200, 84, 84), dtype=np.uint8)
    for frames, most in (noise, 1.02), (noise * 0, 0.05):
        buffer = build(200, compress=["next_obs"])
        buffer.extend({"next_obs": frames})
        assert np.array_equal(buffer.contents().next_obs, frames)
        assert buffer.nbytes < most * frames.nbytes


def test_a_compressed_field_is_updated_and_may_be_nested(build):
    buffer = build(compress=["next_obs", "seen"])
    rows = {"next_obs": torch.zeros(4, 50), "seen": {"a": torch.ones(4, 9), "b": torch.arange(4)}}
    ids = buffer.extend(rows)
    buffer.update_items(ids[[1, 1]], {"next_obs": torch.ones(2, 50)}, reduce="add")
    buffer.update_items(ids[2:3], {"seen": {"b": [7]}})
    rows["next_obs"][1], rows["seen"]["b"][2] = 2, 7
    assert_same(buffer.get(ids).fields, rows)
    assert_same(buffer.table.rows([0, 1, 2, 3]), rows)
    with pytest.raises(ValueError, match=r"table\.rows"):
        buffer.table["next_obs"]


@pytest.mark.parametrize("kind", ["plain", "on read", "on write"])
def test_running_out_of_memory_loses_nothing(build, kind, monkeypatch):
    room, compress = [10**9], codec.compress

    def until_full(*arguments, **options):
        room[0] -= 1
        if room[0] < 0:
            raise MemoryError
        return compress(*arguments, **options)

    monkeypatch.setattr(codec, "compress", until_full)
    buffer, twin = build(10, compress=FRAMES, **KINDS[kind]), build(10, **KINDS[kind])
    for each in buffer, twin:
        each.extend(pictures(walk(12)))
    before, room[0] = buffer.state_dict(), 1
    with pytest.raises((MemoryError, ValueError), match="lower capacity"):
        buffer.extend(pictures(walk(30, 12)))
    assert_same(buffer.state_dict(), before)
    room[0] = 10**9
    for each in buffer, twin:
        each.extend(pictures(walk(30, 12)))
    assert_same(buffer.sample(9).fields, twin.sample(9).fields)


def test_what_cannot_be_compressed_is_refused():
    with pytest.raises(ValueError, match="deliver_to"):
        rl.Buffer(9, compress=["obs"], device="meta")
    buffer = rl.Buffer(9, compress=["image"])
    with pytest.raises(ValueError, match="'image'"):
        buffer.extend(walk(3))
    assert not len(buffer)
    buffer = rl.Buffer(9, compress=["obs"])
    buffer.extend(walk(3))
    with pytest.raises(ValueError, match="deliver_to"):
        buffer.to("meta")
    assert buffer.contents().obs.tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
def test_no_rows_of_any_dtype_can_be_read(kit, dtype):
    if not kit.on_cpu:
        pytest.skip("compression is for the CPU")
    buffer = kit.preset("reservoir", 9, frame_stack=1, compress=["obs", "next_obs"])
    frames, flags = np.ones((2, 30), dtype), np.zeros(2, bool)
    buffer.extend({"obs": frames, "next_obs": 2 * frames, "terminated": flags, "truncated": flags})
    assert (buffer.sample(3)["next_obs"] == 2).all()  # a stack of 1 takes no earlier frame
    buffer.clear()
    assert buffer.contents()["obs"].shape == (0, 30)
