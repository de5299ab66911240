"""Replace a file so that a crash at any moment leaves the old one or the new one, whole."""

import contextlib
import errno
import glob
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield an empty file that takes the place of `path` if the block ends without an error.

    A symbolic link is followed, and an earlier file's permissions are kept. Raises `ValueError`
    if `path` is not a regular file, and `OSError` if the disk is full or cannot be written.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {path}: it exists and is not a regular file")
    prefix = f".{target.name[:50]}."
    _remove_leftovers(target.parent, prefix)
    partial = None
    try:
        while True:
            partial = target.with_name(f"{prefix}{secrets.token_hex(8)}.partial")
            with open(partial, "xb") as file:
                if not _claim(file, partial):
                    continue
                with contextlib.suppress(OSError):  # no earlier file, or no modes
                    partial.chmod(stat.S_IMODE(target.stat().st_mode))
                yield file
                file.flush()
                _sync(file.fileno())
                if sys.platform == "win32":
                    file.close()  # Windows cannot rename an open file; elsewhere, keep the lock
                os.replace(partial, target)
                break
    except OSError as error:
        if error.errno is None:
            raise
        cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror
        message = f"cannot save to {path}: {cause}; any earlier file is untouched"
        raise OSError(error.errno, message) from error
    finally:
        with contextlib.suppress(OSError):
            if partial is not None:
                partial.unlink()
    _sync_folder(target.parent)


def _claim(file: BinaryIO, partial: Path) -> bool:
    """Take the lock that marks a save as running. It ends with the process that holds it.

    False if another save took the new file for a leftover just before.
    """
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(file, fcntl.LOCK_EX)
    return partial.exists()


def _remove_leftovers(folder: Path, prefix: str) -> None:
    for partial in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 16}.partial"):
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                partial.unlink()  # fails while a running save has it open
                continue
            with open(partial, "rb") as file:  # it may be read-only, like the file it replaces
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # fails while its save runs
                partial.unlink()


def _sync(descriptor: int) -> None:
    """Wait until the drive has the data. On macOS, `fsync` leaves it in the drive's cache."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # network shares, for one, do not offer it
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, on file systems that offer it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # always on Windows
        return
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
