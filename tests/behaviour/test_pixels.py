"""Images are stored once, and read as if both `obs` and `next_obs` were kept."""

import copy
import random
import tracemalloc

import numpy as np
import pytest
import torch

import rlblocks as rl
from tests.behaviour.kit import columns, walk
from tests.behaviour.naive import World
from tests.behaviour.own_blocks import anywhere
from tests.checkpoints.raw import assert_same

SHAPE, FRAME = (3, 32, 32), 3072
KINDS = {
    "plain": {},
    "reservoir": {"eviction": rl.Reservoir()},
    "n-step": {"readers": [rl.NStep(3, 0.5)]},
    "n-step on write": {"readers": [rl.NStep(3, 0.5)], "join": "write"},
    "scattered": {"readers": [rl.NStep(2, 0.5)], "join": "read", "eviction": anywhere},
    "stacks across": {"readers": [rl.Slice(3, ends="cross"), rl.FrameStack(2)]},
    "segments": {"readers": [rl.Slice(2, ends="pad")], "eviction": rl.Reservoir(4)},
}


def image(numbers):
    """Alike but for two bytes, and zeros for the number 0."""
    numbers = torch.as_tensor(numbers).long()
    frames = torch.zeros((*numbers.shape, *SHAPE), dtype=torch.uint8)
    frames[..., 0, 0, 7], frames[..., 2, 31, 31] = numbers % 256, numbers // 256 % 256
    return frames


def pictured(rows):
    return rows | {name: image(rows[name]).numpy() for name in ("obs", "next_obs")}


def numbered(world, streams):
    rows = columns([world.step(stream).fields for stream in streams])
    numbers = {n: rows[n].reshape(len(streams), -1) @ [1000, 1] for n in ("obs", "next_obs")}
    return rows | numbers


@pytest.fixture
def on_cpu(kit):
    if not kit.on_cpu:
        pytest.skip("a device keeps both frames")
    return kit.options


@pytest.mark.filterwarnings("ignore:the checkpoint had dropped", "ignore:a step's 'obs'")
@pytest.mark.filterwarnings("ignore:saved, but .* steps had an obs")
@pytest.mark.parametrize("kind", KINDS)
def test_images_are_those_of_a_buffer_of_their_numbers(kit, kind, tmp_path):
    def build(capacity=24):
        return kit.buffer(capacity, **copy.deepcopy(KINDS[kind]))

    model, buffer, world = build(), build(), World(random.Random(0))
    for turn in range(6):
        streams = world.rng.choices([0, 1], k=world.rng.choice([5, 12, 40]))
        rows = numbered(world, streams)
        rows["obs"][3] += 500  # which is then no step's next_obs
        ids = model.extend(rows, streams)
        assert_same(buffer.extend(pictured(rows), streams), ids)
        row = {name: values[0] for name, values in numbered(world, [0]).items()}
        model.add(row), buffer.add(pictured(row))
        model.remove(ids[:1]), buffer.remove(ids[:1])
        for name, new in ("obs", ids[-2:-1]), ("next_obs", ids[-4:-3]):
            model.update_items(new, {name: [7.0]}), buffer.update_items(new, {name: image([7])})
        if turn in (1, 3):
            model.save(tmp_path / "model"), buffer.save(tmp_path / "buffer")
            model, buffer = build(28 - 4 * turn), build(28 - 4 * turn)
            model.load(tmp_path / "model"), buffer.load(tmp_path / "buffer")
        if turn == 2:
            buffer.load_state_dict(buffer.state_dict()), model.load_state_dict(model.state_dict())
        pairs = [(model.contents(), buffer.contents())]
        pairs += [(model.sample(9), buffer.sample(9))] if model.can_sample(1) else []
        for wanted, got in pairs:
            images = {name: image(wanted[name]) for name in ("obs", "next_obs")}
            assert_same([got.fields, got.ids], [wanted.fields | images, wanted.ids])
    assert len(pairs) == 2


@pytest.mark.parametrize("kind", ["plain", "n-step", "n-step on write", "stacks across"])
def test_a_step_takes_little_more_than_one_frame(on_cpu, kind, tmp_path):
    def build():
        return rl.Buffer(400, **copy.deepcopy(KINDS[kind]) | on_cpu)

    streams = np.arange(4)
    tracemalloc.start()
    buffer = build()
    for step in range(0, 250, 5):
        rows = {name: each.repeat(4) for name, each in walk(step + 5, step, 125).items()}
        rows |= {name: rows[name] + np.tile(streams, 5) * 1000 for name in ("obs", "next_obs")}
        buffer.extend(pictured(rows), *[np.tile(streams, 5)] * (kind != "plain"))
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    buffer.save(tmp_path / "file")
    loaded = build()
    loaded.load(tmp_path / "file")
    slack = 1.4 if "write" in kind else 1.1  # the stage has room for 50 steps
    assert len(buffer) == 400
    for size in buffer.nbytes, loaded.nbytes, (tmp_path / "file").stat().st_size:
        assert 400 * FRAME < size < slack * 400 * FRAME
    assert taken < (slack + 0.1) * 400 * FRAME


@pytest.mark.parametrize("contiguous", [True, False])
def test_blocks_are_asked_once_about_stacks_that_are_joined_on_write(on_cpu, contiguous):
    def stacked(window):
        stacks = window.stacks("obs", "next_obs", 2)
        stacks = stacks if contiguous else [each.transpose(-1, -2) for each in stacks]
        return dict(zip(("obs", "next_obs"), stacks, strict=True))

    def note(rows, table):
        asked.extend(rows["k"].tolist())
        return rows["reward"]

    stacked.before, stacked.after, asked = 1, 0, []
    buffer = rl.Buffer(9, priorities={"p": note}, readers=[stacked], join="write", **on_cpu)
    for k in range(4):
        buffer.extend(pictured(walk(k + 1, k)))
    wanted = image([[0, 1], [1, 2], [2, 3], [3, 4]])
    assert asked == [0, 1, 2, 3]
    assert_same(buffer.contents().next_obs, wanted if contiguous else wanted.transpose(-1, -2))


def test_files_and_compression_load_into_one_another(on_cpu, tmp_path):
    pytest.importorskip("lz4.block")
    rows = pictured(walk(200, episode=100))
    kinds = {}, {"directory": tmp_path}, {"compress": ["obs", "next_obs"]}, {"compress": ["obs"]}
    sizes = []
    for saving in kinds:
        buffer = rl.Buffer(200, **saving | on_cpu)
        buffer.extend(rows)
        for options in kinds:
            other = rl.Buffer(200, **options | on_cpu)
            other.load_state_dict(buffer.state_dict())
            assert all(np.array_equal(other.contents()[n], rows[n]) for n in ("obs", "next_obs"))
            sizes.append(other.nbytes)
    assert sizes == sizes[:4] * 4 and sizes[0] < 1.1 * 200 * FRAME < 0.55 * sizes[1]


def test_the_size_is_known_from_the_start_and_what_cannot_fit_is_refused(on_cpu, monkeypatch):
    monkeypatch.setattr("rlblocks.storage.free_memory.free_host_memory", lambda: 10**8)
    buffer = rl.Buffer(25_000, fields=dict.fromkeys(["obs", "next_obs"], (SHAPE, "uint8")))
    before = buffer.nbytes
    buffer.extend(pictured(walk(3)))
    assert 25_000 * FRAME < before < buffer.nbytes < 1.1 * 25_000 * FRAME
    for buffer in rl.Buffer(35_000), rl.Buffer(25_000, eviction=rl.Reservoir()):
        with pytest.raises(MemoryError, match="lower the capacity"):
            buffer.extend(pictured(walk(3)))


def test_a_block_reads_images_by_slot(on_cpu):
    buffer = rl.Buffer(6, **on_cpu)
    buffer.extend(pictured(walk(3)))
    view = buffer.table["next_obs"]
    buffer.extend(pictured(walk(5, 3)))
    wanted, slots = image([1, 2, 3, 4, 5, 0]), torch.tensor([[4, 0], [-2, 1]])
    flags, pair = torch.arange(6) % 2 == 0, torch.tensor([0, 2])
    for index in 2, slots, slice(1, -1), flags, [], (slots, 0), (pair, pair), (..., 7), (1, 0, 0):
        assert_same(view[index], wanted[index])
    assert_same(view.index_select(0, pair), wanted[pair])
    assert_same(view.float().mean((1, 2, 3)), wanted.float().mean((1, 2, 3)))
    assert np.array_equal(view, wanted) and view.shape == wanted.shape
    with pytest.raises(IndexError):
        view[6]
    buffer.extend(pictured(walk(6)) | {"obs": view})
    assert_same(buffer.contents().obs, wanted)


@pytest.mark.parametrize("options", [{}, {"join": "write"}, {"slices": True}])
def test_only_the_entries_that_are_named_are_stacked(kit, options, tmp_path):
    def build(keys):
        readers = [rl.NStep(2, 0.5), rl.FrameStack(3, keys=keys)]
        readers += [rl.Slice(2, ends="cross")] * ("slices" in options)
        return kit.buffer(30, readers=readers, join=options.get("join"))

    rows = walk(25)
    for name in "obs", "next_obs":
        k = rows[name]
        rows[name] = {"pixels": image(k).numpy(), "joints": k * 0.5, "depth": {"left": k}}
    first = build(["pixels", "depth"])
    ids = first.extend(rows)
    first.save(tmp_path / "file")
    buffer = build(["pixels", "depth"])
    buffer.load(tmp_path / "file")
    batch = buffer.sample(40)
    k = batch.k
    start, end = k // 10 * 10, torch.minimum(k + 2, k // 10 * 10 + 10)
    for name, newest in ("obs", k), ("next_obs", end):
        stack = (newest[..., None] + torch.arange(-2, 1)).maximum(start[..., None])
        wanted = {"pixels": image(stack), "joints": newest * 0.5, "depth": {"left": stack}}
        assert_same(batch[name], wanted)
    assert (ids >= 0).any()
    with pytest.raises(rl.CheckpointError, match="keys="):
        build(["pixels"]).load(tmp_path / "file")
    with pytest.raises(ValueError, match="dict with the entry 'image'"):
        build(["image"]).extend(rows)
