"""Leftovers of killed saves, saves that overlap, and syncing on macOS."""

import errno
import os
import sys
from types import SimpleNamespace

import pytest

from rlblocks.checkpoint import atomic

fcntl = pytest.importorskip("fcntl")


def save(path, data):
    with atomic.replace_atomically(path) as file:
        file.write(data)


@pytest.mark.parametrize("mode", [0o644, 0o444])
def test_an_empty_leftover_is_removed(tmp_path, mode):
    (tmp_path / f".file.{'0' * 16}.partial").touch(mode)
    save(tmp_path / "file", b"new")
    assert os.listdir(tmp_path) == ["file"]


def test_a_running_save_that_has_written_nothing_is_left_alone(tmp_path):
    with atomic.replace_atomically(tmp_path / "file") as slow:
        save(tmp_path / "file", b"quick")
        slow.write(b"slow")
    assert (tmp_path / "file").read_bytes() == b"slow"


def test_a_save_whose_file_is_removed_before_it_is_locked_starts_again(tmp_path, monkeypatch):
    def overtaken(file, operation):
        monkeypatch.undo()
        save(tmp_path / "file", b"quick")
        assert not os.path.exists(file.name)
        fcntl.flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", overtaken)
    save(tmp_path / "file", b"slow")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"slow"]


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(None, ["full"] * 2), (errno.ENOTSUP, ["full", "plain"] * 2), (errno.EIO, ["full"])],
)
def test_macos_syncs_through_the_drives_cache(tmp_path, monkeypatch, failure, expected):
    calls, path = [], tmp_path / "file"

    def control(descriptor, command):
        calls.append({fcntl.F_FULLFSYNC: "full"}[command])
        if failure:
            raise OSError(failure, os.strerror(failure))

    path.write_bytes(b"old")
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(**vars(sys) | {"platform": "darwin"}))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
    if failure == errno.EIO:
        with pytest.raises(OSError, match="earlier file is untouched"):
            save(path, b"new")
    else:
        save(path, b"new")
    assert (calls, path.read_bytes()) == (expected, b"old" if failure == errno.EIO else b"new")
