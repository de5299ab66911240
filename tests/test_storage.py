"""Memory-mapped files, fields of objects, and buffers that cannot fit."""

import errno
import io
import os
import pickle
import shutil
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from rlblocks import Buffer, CheckpointError, presets
from rlblocks.storage import free_memory
from tests.checkpoints.raw import assert_same
from tests.checkpoints.runs import KINDS, LAYOUTS, Run, both_backends, build, started

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def mapped_file(tensor):
    """The file that the kernel says lies behind a tensor, if any."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *_, name = line.split(maxsplit=5)
        start, stop = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < stop:
            return name


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapped_buffer_acts_like_one_in_memory(tmp_path, kind):
    mapped = build(kind, directory=tmp_path / "new" / "folder")
    assert_same(Run().play(mapped, 25), Run().play(build(kind), 25))


@linux_only
@both_backends
def test_mapped_rows_lie_in_files_that_leave_nothing_behind(tmp_path, backend):
    buffers = [presets.fifo(100, directory=tmp_path, backend=backend) for _ in range(2)]
    for k, buffer in enumerate(buffers):
        buffer.add({"frame": np.full((84, 84), k, np.uint8), "k": k})
    for k, buffer in enumerate(buffers):
        assert (buffer.sample(3).frame == k).all()
        assert all(str(tmp_path) in mapped_file(buffer.table[name]) for name in ("frame", "k"))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_checkpoints_move_between_memory_and_mapped_files(tmp_path, kind):
    buffer, run = started(kind, 20)
    mapped, back = build(kind, directory=tmp_path), build(kind)
    for source, target in ((buffer, mapped), (mapped, back)):
        source.save(tmp_path / "buffer.ckpt")
        target.load(tmp_path / "buffer.ckpt")
    twin = pickle.loads(pickle.dumps(mapped))
    run.play(mapped, 10)  # which shares no file with its copy
    for other in (back, twin):
        assert_same(other.state_dict(), buffer.state_dict())


def test_a_directory_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"cannot keep rows in .*file"):
        presets.fifo(4, directory=tmp_path / "file")


# Buffers that cannot fit

FRAME = {"frame": np.zeros((84, 84), np.uint8)}


@both_backends
def test_a_frame_takes_its_own_bytes(backend):
    buffer = presets.fifo(1000, backend=backend)
    empty = buffer.nbytes
    buffer.add(FRAME)
    assert buffer.nbytes - empty == 7056 * 1001  # with the spare slot
    assert buffer.sample(1).frame.dtype == torch.uint8


@pytest.mark.parametrize("preset", [presets.fifo, presets.surprise])
@pytest.mark.parametrize(("mapped", "advice"), [(False, "directory="), (True, "larger disk")])
def test_a_petabyte_is_refused_at_the_first_row(tmp_path, preset, mapped, advice):
    buffer = preset(10**6 - 1, directory=tmp_path if mapped else None)
    with pytest.raises(ValueError, match=f"needs 1,000,000,000,000,000 bytes.*{advice}"):
        buffer.add({"frame": np.broadcast_to(np.uint8(0), 10**9)})
    buffer.add({"k": 1})
    assert buffer.contents().k.tolist() == [1]


def test_a_capacity_too_large_for_any_row_is_refused_when_built():
    with pytest.raises(MemoryError, match="lower the capacity"):
        presets.prioritized(10**14)


@pytest.fixture
def ten_megabytes(monkeypatch):
    monkeypatch.setattr(free_memory, "_SURELY_FITS", 0)
    monkeypatch.setattr(free_memory, "free_host_memory", lambda: 10_000_000)


def test_fields_that_fit_only_one_by_one_are_refused(tmp_path, ten_megabytes):
    rows = {"left": FRAME["frame"], "right": FRAME["frame"]}
    presets.fifo(999).add(FRAME)
    with pytest.raises(ValueError, match="needs 14,112,000 bytes"):
        presets.fifo(999).add(rows)
    mapped = presets.fifo(999, directory=tmp_path)
    mapped.add(rows)
    mapped.save(tmp_path / "buffer.ckpt")
    with pytest.raises(ValueError, match="needs 14,112,000 bytes"):
        presets.fifo(999).load(tmp_path / "buffer.ckpt")


def test_a_disk_too_small(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=5_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ValueError, match=r"needs 70,560,000 bytes.*disk space"):
        presets.fifo(9999, directory=tmp_path).add(FRAME)


def test_a_quota_is_refused_but_a_disk_that_cannot_reserve_is_used(tmp_path, monkeypatch):
    codes, buffer = [errno.ENOTSUP, errno.EDQUOT], presets.fifo(999, directory=tmp_path)

    def reserve(*arguments):
        code = codes.pop()
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "posix_fallocate", reserve, raising=False)
    with pytest.raises(ValueError, match=r"cannot reserve 7,056,000 bytes.*quota"):
        buffer.add(FRAME)
    buffer.add(FRAME)
    assert len(buffer) == 1


# Objects

OBJECTS = ["go left", [1, [2, 3]], {"a": (1, None)}, None, torch.arange(3), b"\0", (), 2**70]


@pytest.mark.parametrize("value", ["go left", None, [[1], [2, 3]], Fraction(1, 3)])
def test_an_object_that_was_not_declared_is_refused_by_name(value):
    buffer = presets.fifo(4)
    with pytest.raises(TypeError, match=r"'note'.*fields=\{'note': object\}"):
        buffer.add({"k": 1, "note": value})
    assert len(buffer) == 0


@both_backends
@pytest.mark.parametrize("capacity", [5, 8, 11])
def test_plain_objects_load_without_trust(tmp_path, backend, capacity):
    buffer = presets.fifo(8, fields={"note": object}, backend=backend)
    buffer.add({"k": 0, "note": OBJECTS[0]})
    buffer.extend({"k": range(1, 8), "note": OBJECTS[1:]})
    batch = buffer.sample(50)
    assert_same(list(batch.note), [OBJECTS[k] for k in batch.k])
    buffer.save(tmp_path / "buffer.ckpt")
    torch.save(buffer.state_dict(), file := io.BytesIO())
    from_file, from_state = presets.fifo(capacity), presets.fifo(capacity)
    from_file.load(tmp_path / "buffer.ckpt")
    from_state.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for loaded in (from_file, from_state):
        assert_same(list(loaded.contents().note), OBJECTS[-capacity:])


def test_strings_from_an_array_fit_in_a_weights_only_checkpoint():
    buffer = presets.fifo(4, fields={"mission": object})
    buffer.extend({"mission": np.array(["left", "right"])})
    torch.save(buffer.state_dict(), file := io.BytesIO())
    buffer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert list(buffer.contents().mission) == ["left", "right"]


def test_other_objects_load_only_when_trusted(tmp_path):
    buffer, loaded = Buffer(4, fields={"note": object}), Buffer(4)
    notes = [np.arange(3), np.arange(5), Fraction(1, 3)]
    buffer.extend({"note": notes})
    buffer.save(tmp_path / "buffer.ckpt")
    with pytest.raises(CheckpointError, match=r"needs trust.*\(fractions.Fraction\)"):
        loaded.load(tmp_path / "buffer.ckpt")
    assert len(loaded) == 0
    loaded.load(tmp_path / "buffer.ckpt", trusted=True)
    assert_same(list(loaded.contents().note), notes)


def test_objects_are_shared_with_nobody():
    buffer, loaded, note = Buffer(4, fields={"note": object}), Buffer(4), [[1]]
    buffer.add({"note": note})
    loaded.load_state_dict(state := buffer.state_dict())
    for outside in (note, buffer.sample(1).note[0], state["rows"]["note"][0]):
        outside[0].append(2)
    assert buffer.contents().note[0] == loaded.contents().note[0] == [[1]]


@pytest.mark.parametrize("kind", LAYOUTS)
def test_objects_follow_their_steps_through_a_checkpoint(tmp_path, kind):
    buffer, loaded, run = build(kind, fields={"note": object}), build(kind), Run()
    for _ in range(4):
        rows, streams = run.steps(15)
        buffer.extend(rows | {"note": [[k] * (k % 3) for k in rows["info"]["serial"]]}, streams)
        buffer.save(tmp_path / "buffer.ckpt")
        loaded.load(tmp_path / "buffer.ckpt")
        buffer, loaded = loaded, buffer
    batch = buffer.sample(100)
    serials = batch.info["serial"].flatten().tolist()  # 0 where a slice is padded
    assert list(batch.note.flat) == [[k] * (k % 3) if k else None for k in serials]
