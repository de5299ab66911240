"""The file layer, without buffers."""

import copy
import errno
import os
import random
import stat
import sys
import threading
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest
import torch

from rlblocks.checkpoint import encoding
from rlblocks.checkpoint.atomic import replace_atomically
from rlblocks.checkpoint.file import CheckpointError, materialize, open_state, write_state
from tests.checkpoints.raw import assert_same, header, pack, unpack

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.ckpt"


def read(path, **options):
    with open_state(path, **options) as tree:
        return materialize(tree)


def objects(*items):
    return np.fromiter(items, object, len(items))


def mixed_tree():
    return {
        "plain": [None, True, -(2**127), 0.1, float("nan"), -float("inf"), "é\0\n", b"\xff", b""],
        3: ("tuple", ["list", []], {}, {1, 2}, OrderedDict(a=1), torch.Size([2]), torch.int8),
        "tensors": [torch.arange(6).view(2, 3).T, torch.tensor(1.5), torch.zeros(0, 3)],
        "arrays": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(2.0), np.zeros((3, 0))],
        "scalars": [np.float64(1), np.bool_(True), np.str_("ab"), np.array(["a", "bc"])],
        "objects": objects("a", None, [1, 2], {"k": torch.ones(2)}, np.ones(3), (1, 2)),
    }


def test_a_tree_comes_back_with_its_types(path):
    write_state(path, mixed_tree())
    assert_same(read(path), mixed_tree())


def test_the_bytes_are_as_documented(path):
    write_state(path, {"x": torch.tensor([1, 258], dtype=torch.int16), 1: (b"ab", 0.5)})
    state = ["dict", [["x", ["tensor", "int16", [2]]], [1, ["tuple", [["bytes", 2], 0.5]]]]]
    assert unpack(path.read_bytes()) == (b"\1\0\2\1ab", {"pickled": [], "state": state})


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "uint16", "int64", "bfloat16", "float8_e5m2", "float64", "complex64"]
)
@pytest.mark.parametrize("chunk_bytes", [16, 200, 1 << 20])
def test_strided_tensors_in_chunks_of_any_size(path, monkeypatch, dtype, chunk_bytes):
    monkeypatch.setattr(encoding, "CHUNK_BYTES", chunk_bytes)
    tensor = (torch.arange(420) % 11).view(7, 6, 10).to(getattr(torch, dtype))[1:, ::2, 3:]
    sizes = []
    encoding.Encoder(lambda data: sizes.append(len(data))).encode(tensor)
    assert max(sizes) <= chunk_bytes
    write_state(path, tensor)
    with open_state(path) as stored:
        assert (stored.shape, stored.dtype) == (tensor.shape, tensor.dtype)
        assert (stored.ndim, len(stored)) == (3, 6)
        for rows in (slice(None), slice(2, 5), slice(4, 99), slice(5, 2), slice(-1, None)):
            assert_same(stored[rows], tensor[rows])
        with pytest.raises(TypeError, match="start:stop"):
            stored[::2]


def test_lazy_conjugates_and_parameters_are_saved_by_value(path):
    write_state(path, [torch.tensor([1 + 2j]).conj(), torch.nn.Parameter(torch.ones(1))])
    assert_same(read(path), [torch.tensor([1 - 2j]), torch.ones(1)])


class MakesFolder:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_pickles_run_only_when_trusted(path, tmp_path):
    marker = tmp_path / "ran"
    write_state(path, [objects(Fraction(1, 3)), MakesFolder(marker)])
    with pytest.raises(CheckpointError, match=r"needs trust.*fractions\.Fraction"):
        read(path)
    data, index = unpack(path.read_bytes())
    path.write_bytes(pack(data, index | {"pickled": []}))
    with pytest.raises(CheckpointError, match="needs trust"):
        read(path)
    assert not marker.exists()
    assert read(path, trusted=True)[0][0] == Fraction(1, 3)
    assert marker.exists()


def test_what_cannot_be_saved_leaves_the_earlier_file(path):
    write_state(path, 1)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        write_state(path, loop)
    with pytest.raises(TypeError, match=r"lock.*cannot be pickled"):
        write_state(path, [torch.ones(9), threading.Lock()])
    assert read(path) == 1
    assert os.listdir(path.parent) == [path.name]


def test_every_cut_and_every_changed_byte_is_noticed(path):
    write_state(path, {"a": torch.arange(5), "b": "text"})
    content = path.read_bytes()
    for i in range(len(content)):
        path.write_bytes(content[:i])
        with pytest.raises(CheckpointError, match="cut short"):
            read(path)
        path.write_bytes(content[:i] + bytes([content[i] ^ 1 << i % 8]) + content[i + 1 :])
        with pytest.raises(CheckpointError, match="damaged"):
            read(path)


def holding(state, data=b""):
    return pack(data, {"pickled": [], "state": state})


BAD_FILES = {
    "a zip file": (b"PK\3\4" + bytes(99), "not a checkpoint"),
    "version 4": (pack(b"", {}, version=4), "newer format"),
    "huge data": (header(2**62, 5) + bytes(99), "cut short"),
    "huge index": (header(0, 2**64 - 1) + bytes(99), "cut short"),
    "bytes appended": (holding(1) + b"\0", "damaged"),
    "unused data": (holding(1, b"x"), "damaged"),
    "not JSON": (pack(b"", b"\xff{"), "damaged"),
    "endless nesting": (pack(b"", b"[" * 100_000), "damaged"),
    "huge tensor": (holding(["tensor", "int8", [2**50]]), "larger than the file"),
    "huge array": (holding(["array", "<f4", [2**50]]), "larger than the file"),
    "huge empty tensor": (holding(["tensor", "int8", [2**62, 0, 2**62]]), "larger than the file"),
    "negative shape": (holding(["tensor", "int8", [-1, -1]], b"x"), "not a shape"),
    "pointers": (holding(["array", "|O", [1]], bytes(8)), "not a plain array"),
    "nested pointers": (holding(["array", "<i8,O", [1]], bytes(16)), "not a plain array"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_errors_say_what_is_wrong(path, name):
    content, message = BAD_FILES[name]
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        read(path)


def test_fuzzed_indexes_with_right_checksums(path):
    write_state(path, mixed_tree())
    data, index = unpack(path.read_bytes())
    junk = [None, True, -1, 0, 7, 2**70, 1.5, "", "tensor", "size", "set", "<U0", "bool", [], {}]

    def lists(node):
        if isinstance(node, list) and node:
            yield node
            for child in node:
                yield from lists(child)

    rng, refused = random.Random(0), 0
    for _ in range(600):
        changed = copy.deepcopy(index)
        node = rng.choice(list(lists(changed["state"])))
        node[rng.randrange(len(node))] = rng.choice(junk)
        path.write_bytes(pack(data, changed))
        try:
            read(path)
        except CheckpointError:
            refused += 1
    assert refused > 300


@posix_only
def test_links_and_permissions_are_kept(path, tmp_path):
    write_state(path, 1)
    (tmp_path / "usual").touch()
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
    path.chmod(0o640)
    link = tmp_path / "latest"
    link.symlink_to(path)
    write_state(link, 2)
    assert link.is_symlink()
    assert (read(path), stat.S_IMODE(path.stat().st_mode)) == (2, 0o640)


def test_odd_paths(tmp_path):
    with pytest.raises(ValueError, match="not a regular file"):
        write_state(tmp_path, 1)
    with pytest.raises(FileNotFoundError, match=r"cannot save to .*missing"):
        write_state(tmp_path / "missing" / "state", 1)
    write_state(str(tmp_path / ("[n]" * 85)), 1)


@posix_only
def test_only_leftovers_of_dead_saves_are_removed(path, tmp_path):
    dead = tmp_path / f".{path.name}.{'0' * 16}.partial"
    unrelated = tmp_path / f".{path.name}.mine.partial"
    for file in (dead, unrelated):
        file.write_bytes(b"x")
    with replace_atomically(path) as running:
        running.write(holding("slow"))
        running.flush()
        write_state(path, "quick")
    assert read(path) == "slow"
    assert set(tmp_path.iterdir()) == {path, unrelated}


@posix_only
def test_data_reaches_the_disk_before_the_rename_and_the_folder_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    write_state(path, 1)
    assert [(s.st_ino, s.st_size, renamed) for s, renamed in synced] == [
        (path.stat().st_ino, path.stat().st_size, False),
        (path.parent.stat().st_ino, path.parent.stat().st_size, True),
    ]


def test_a_disk_that_turns_out_full_on_sync(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_state(path, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk is full") as caught:
        write_state(path, 2)
    assert caught.value.errno == errno.ENOSPC
    assert (read(path), os.listdir(path.parent)) == (1, [path.name])


@posix_only
def test_an_open_file_is_unaffected_by_a_later_save(path):
    write_state(path, torch.zeros(100_000))
    with open_state(path) as stored:
        write_state(path, torch.ones(100_000))
        assert not stored[:].any()
