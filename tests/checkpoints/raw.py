"""The file format, written again from docs/checkpoints.md, and an exact comparison of trees."""

import json
import struct
import zlib

import numpy as np
import torch


def header(data_bytes, index_bytes, version=1):
    fields = b"RLBLOCKS" + struct.pack("<IQQ", version, data_bytes, index_bytes)
    return fields + struct.pack("<I", zlib.crc32(fields))


def pack(data, index, version=1):
    """A file with right checksums, whatever it holds."""
    text = index if isinstance(index, bytes) else json.dumps(index).encode()
    body = bytes(data) + text
    return header(len(data), len(text), version) + body + struct.pack("<I", zlib.crc32(body))


def unpack(content):
    data_bytes, index_bytes = struct.unpack_from("<QQ", content, 12)
    data_end = 32 + data_bytes
    return content[32:data_end], json.loads(content[data_end : data_end + index_bytes])


def assert_same(got, expected, where="tree"):
    assert type(got) is type(expected), where
    if isinstance(expected, dict):
        assert list(got) == list(expected), where
        for key in expected:
            assert_same(got[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), where
        for i, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{where}[{i}]")
    elif isinstance(expected, torch.Tensor):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), where
        if not torch.equal(got, expected):
            torch.testing.assert_close(
                got, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{where}: {m}"
            )
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), where
        assert_same(got.tolist(), expected.tolist(), where)
    else:
        assert got == expected or (got != got and expected != expected), where


def same(one, other):
    try:
        assert_same(one, other)
    except AssertionError:
        return False
    return True
