"""The checkpoint file: a header, raw data, an index and a checksum. See docs/checkpoints.md."""

import contextlib
import json
import os
import pickle
import struct
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import attrs
import numpy as np

from rlblocks.checkpoint.atomic import replace_atomically
from rlblocks.checkpoint.encoding import CHUNK_BYTES, Decoder, Encoder, StoredTensor, materialize

__all__ = ["CheckpointError", "StoredTensor", "materialize", "open_state", "write_state"]

FORMAT_VERSION = 3
_MAGIC = b"RLBLOCKS"
_FIELDS = struct.Struct("<8sIQQ")  # magic, version, bytes of data, bytes of index
_CRC = struct.Struct("<I")  # not a cryptographic hash, which would take most of a save's time
_HEADER_BYTES = _FIELDS.size + _CRC.size  # its own checksum tells damage from a newer format


class CheckpointError(ValueError):
    """A checkpoint that cannot be loaded. The message says why."""


def write_state(path: str | os.PathLike[str], state: Any) -> None:
    """Write a tree of containers, plain values, tensors and arrays to one file, atomically.

    Tensors are copied a few megabytes at a time. Any other leaf is pickled, and the file then
    opens only with `trusted=True`. Raises `TypeError` for a leaf that cannot be pickled and
    `OSError` for a full disk; an earlier file at `path` is then untouched.
    """
    with replace_atomically(path) as file:
        write_tree(file, state)


def write_tree(file: BinaryIO, state: Any) -> None:
    """As `write_state`, to an empty file that is open."""
    crc = 0

    def write(data: Any) -> None:
        nonlocal crc
        crc = zlib.crc32(data, crc)
        file.write(data)

    file.write(bytes(_HEADER_BYTES))
    encoder = Encoder(write)
    try:
        tree = encoder.encode(state)
        index = {"pickled": sorted(encoder.pickled), "state": tree}
        text = json.dumps(index, separators=(",", ":")).encode()
    except RecursionError:
        raise ValueError("cannot save a value that contains itself or nests too deep") from None
    fields = _FIELDS.pack(_MAGIC, FORMAT_VERSION, file.tell() - _HEADER_BYTES, len(text))
    write(text)
    file.write(_CRC.pack(crc))
    file.seek(0)
    file.write(fields + _CRC.pack(zlib.crc32(fields)))


@contextlib.contextmanager
def open_state(path: str | os.PathLike[str], trusted: bool = False) -> Iterator[Any]:
    """Verify every byte of a file from `write_state`, then yield its tree.

    Tensors are `StoredTensor`s, readable until the block ends; those inside an object array are
    already read. No code from the file runs unless `trusted`. Raises `CheckpointError` if the file
    is not a checkpoint, is damaged or cut short, has a newer format or needs trust.
    """
    reader = _Reader(open(path, "rb"), os.fspath(path), trusted)  # noqa: SIM115
    close = weakref.finalize(reader, reader.file.close)
    try:
        data_bytes, index_bytes = reader.read_header()
        reader.verify(data_bytes + index_bytes)
        yield reader.read_tree(data_bytes, index_bytes)
    except (
        CheckpointError
    ):  # after any other, the buffer's next call may read on to complete a load
        close()
        raise
    close()


@attrs.frozen(eq=False)
class _Reader:
    file: BinaryIO
    path: str
    trusted: bool

    def error(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.path} {reason}")

    def read(self, offset: int, count: int) -> np.ndarray:
        data = np.empty(count, np.uint8)
        self.file.seek(_HEADER_BYTES + offset)
        if self.file.readinto(data) != count:  # type: ignore[attr-defined]
            raise self.error("was cut short while it was being read")
        return data

    def read_header(self) -> tuple[int, int]:
        header = self.file.read(_HEADER_BYTES)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise self.error("is not a checkpoint written by rlblocks, or its start is damaged")
        if len(header) < _HEADER_BYTES:
            raise self.error(f"is cut short: it has only {len(header)} bytes")
        _, version, data_bytes, index_bytes = _FIELDS.unpack_from(header)
        if _CRC.pack(zlib.crc32(header[: _FIELDS.size])) != header[_FIELDS.size :] or version < 1:
            raise self.error("is damaged: its header does not match its checksum")
        if version > FORMAT_VERSION:
            raise self.error(
                f"has a newer format (version {version}) than this rlblocks reads "
                f"(version {FORMAT_VERSION}); upgrade rlblocks"
            )
        expected = _HEADER_BYTES + data_bytes + index_bytes + _CRC.size
        size = os.fstat(self.file.fileno()).st_size
        if size != expected:
            problem = "cut short" if size < expected else "damaged"
            raise self.error(f"is {problem}: it has {size:,} bytes, its header says {expected:,}")
        return data_bytes, index_bytes

    def verify(self, count: int) -> None:
        crc = 0
        for offset in range(0, count, CHUNK_BYTES):
            crc = zlib.crc32(self.read(offset, min(CHUNK_BYTES, count - offset)).data, crc)
        if _CRC.pack(crc) != self.read(count, _CRC.size).tobytes():
            raise self.error("is damaged: its contents do not match their checksum")

    def read_tree(self, data_bytes: int, index_bytes: int) -> Any:
        decoder = Decoder(self.read, data_bytes, self.unpickle)
        try:
            index = json.loads(self.read(data_bytes, index_bytes).tobytes())
            if index["pickled"]:
                self.require_trust(", ".join(index["pickled"]))
            tree = decoder.decode(index["state"])
        except CheckpointError:
            raise
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise self.error(f"is damaged: its index makes no sense ({error!r})") from error
        if decoder.offset != data_bytes:
            raise self.error("is damaged: its index does not account for all of its data")
        return tree

    def require_trust(self, types: str) -> None:
        if not self.trusted:
            raise self.error(
                f"needs trust: it holds pickled objects ({types}), and loading them can run any "
                "code. Pass trusted=True if you know where the file came from"
            )

    def unpickle(self, data: bytes) -> Any:
        self.require_trust("undeclared")
        try:
            return pickle.loads(data)
        except Exception as error:
            raise self.error(f"holds an object that cannot be unpickled: {error!r}") from error
