"""A state tree as a JSON index plus a run of raw bytes. docs/checkpoints.md has the format."""

import math
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from rlblocks.storage.blobs import Blobs

CHUNK_BYTES = 8 << 20

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "size": torch.Size}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_PLAIN = (type(None), bool, int, float, str)
_ARRAY_KINDS = "biufcmMSU"  # numpy dtypes that hold no pointers
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and not name.startswith("q")  # quantized: more than bytes
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Read = Callable[[int, int], np.ndarray]
"""`(offset, count)` to that many bytes of the data, as a fresh uint8 array."""


@attrs.frozen(eq=False)
class StoredTensor:
    """A tensor that is still in its file. `[a:b]` reads those rows into a fresh CPU tensor."""

    shape: torch.Size
    dtype: torch.dtype
    _offset: int = attrs.field(repr=False)
    _read: Read = attrs.field(repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no rows")
        return self.shape[0]

    def __getitem__(self, rows: slice) -> torch.Tensor:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(f"a stored tensor is read by [start:stop], got {rows!r}")
        start, stop, _ = rows.indices(len(self))
        return self._load(start * math.prod(self.shape[1:]), max(stop - start, 0), *self.shape[1:])

    def read(self) -> torch.Tensor:
        """The whole tensor."""
        return self._load(0, *self.shape)

    def _load(self, first_element: int, *shape: int) -> torch.Tensor:
        if 0 in shape:
            return torch.empty(shape, dtype=self.dtype, device="cpu")
        width = self.dtype.itemsize
        raw = self._read(self._offset + first_element * width, math.prod(shape) * width)
        if self.dtype == torch.bool:
            np.minimum(raw, 1, out=raw)  # kernels count on a flag being 0 or 1
        return torch.from_numpy(raw).view(self.dtype).reshape(shape)


def materialize(tree: Any) -> Any:
    """`tree` with every `StoredTensor` read into memory."""
    if isinstance(tree, StoredTensor):
        return tree.read()
    if type(tree) in (dict, OrderedDict):
        return type(tree)((key, materialize(value)) for key, value in tree.items())
    if type(tree) in (list, tuple):
        return type(tree)(map(materialize, tree))
    return tree


@attrs.define
class Encoder:
    """Turns a tree into JSON values, and hands the bytes of its leaves to `write` in order."""

    write: Callable[[Any], None]
    pickled: set[str] = attrs.Factory(set)
    """The names of the types that needed pickle."""

    def encode(self, value: Any) -> Any:
        # Exact types only: a subclass would come back as its parent.
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in _MAPPINGS.values():
            return [_TAGS[kind], [[self.encode(k), self.encode(v)] for k, v in value.items()]]
        if kind is list and {*map(type, value)} - {type(None)} == {bytes}:  # one for each row
            for item in filter(None, value):
                self.write(item)
            return ["byte_strings", [None if item is None else len(item) for item in value]]
        if kind in _SEQUENCES.values():
            return [_TAGS[kind], [self.encode(item) for item in value]]
        if kind is bytes:
            self.write(value)
            return ["bytes", len(value)]
        if kind is torch.dtype and value in _DTYPE_NAMES:
            return ["dtype", _DTYPE_NAMES[value]]
        on_device = isinstance(value, torch.Tensor) and not value.is_cpu  # maybe of its own class
        if (on_device or kind in (torch.Tensor, torch.nn.Parameter)) and is_dense(value):
            self._write_tensor(value.detach())
            return ["tensor", _DTYPE_NAMES[value.dtype], list(value.shape)]
        if kind is Blobs:
            for blob in value.blobs:
                self.write(blob or bytes(value.row_bytes))
            return ["tensor", _DTYPE_NAMES[value.dtype], list(value.shape)]
        if kind is np.ndarray and value.dtype == object:
            return ["objects", list(value.shape), [self.encode(item) for item in value.flat]]
        is_numpy = kind is np.ndarray or isinstance(value, np.generic)
        if is_numpy and value.dtype.kind in _ARRAY_KINDS and value.itemsize:
            step = max(CHUNK_BYTES // value.itemsize, 1)
            flat = value.reshape(-1) if value.flags.c_contiguous else value.flat
            for start in range(0, value.size, step):
                self.write(flat[start : start + step].view(np.uint8))
            return ["array" if kind is np.ndarray else "scalar", value.dtype.str, list(value.shape)]
        return self._pickle(value)

    def _write_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.nbytes > CHUNK_BYTES:
            rows = CHUNK_BYTES // tensor[0].nbytes
            for part in tensor.split(rows) if rows else tensor.unbind():
                self._write_tensor(part)
        elif tensor.numel():
            chunk = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
            self.write(chunk.view(-1).view(torch.uint8).numpy())

    def _pickle(self, value: Any) -> Any:
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        try:
            data = pickle.dumps(value, protocol=5)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(f"cannot save a {name}, as it cannot be pickled: {error}") from error
        self.pickled.add(name)
        self.write(data)
        return ["pickle", len(data)]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.dtype in _DTYPE_NAMES


@attrs.define
class Decoder:
    """The reverse of `Encoder`. Leaves take their bytes in order, so no two can overlap."""

    read: Read
    data_bytes: int
    unpickle: Callable[[bytes], Any]
    offset: int = 0

    def decode(self, node: Any) -> Any:
        """Raises `ValueError`, `TypeError` or `KeyError` for a node that no encoder wrote."""
        match node:
            case None | bool() | int() | float() | str():
                return node
            case [str(tag), list(pairs)] if tag in _MAPPINGS:
                return _MAPPINGS[tag]((self._load(k), self.decode(v)) for k, v in pairs)
            case ["set", list(items)]:
                return {self._load(item) for item in items}
            case [str(tag), list(items)] if tag in _SEQUENCES:
                return _SEQUENCES[tag]([self.decode(item) for item in items])
            case ["bytes", int(count)]:
                return self._take([count], 1).tobytes()
            case ["byte_strings", list(counts)]:
                return [None if n is None else self._take([n], 1).tobytes() for n in counts]
            case ["pickle", int(count)]:
                return self.unpickle(self._take([count], 1).tobytes())
            case ["dtype", str(name)]:
                return _DTYPES[name]
            case ["tensor", str(name), list(shape)]:
                offset = self._claim(shape, _DTYPES[name].itemsize)
                return StoredTensor(torch.Size(shape), _DTYPES[name], offset, self.read)
            case ["objects", list(shape), list(items)]:
                return np.fromiter(map(self._load, items), object, len(items)).reshape(shape)
            case ["array" | "scalar" as tag, str(name), list(shape)]:
                if name[:1] not in "<>|" or name[1:2] not in _ARRAY_KINDS or "," in name:
                    raise ValueError(f"{name!r} is not a plain array type")
                dtype = np.dtype(name)
                raw = self._take(shape, dtype.itemsize)
                if dtype.kind == "U" and (raw.view(f"{name[0]}u4") > sys.maxunicode).any():
                    raise ValueError("a text array holds bytes that are not text")
                array = raw.view(dtype).reshape(shape)
                return array[()] if tag == "scalar" else array
        raise ValueError(f"unknown entry {str(node)[:80]}")

    def _load(self, node: Any) -> Any:
        return materialize(self.decode(node))

    def _take(self, shape: list[int], width: int) -> np.ndarray:
        start = self._claim(shape, width)
        return self.read(start, self.offset - start)

    def _claim(self, shape: list[int], width: int) -> int:
        """Reserve the next bytes for a leaf, and return where they start."""
        if len(shape) > 64 or any(type(size) is not int or size < 0 for size in shape):
            raise ValueError(f"{str(shape)[:80]} is not a shape")
        start = self.offset
        self.offset += math.prod(shape) * width
        if self.offset > self.data_bytes or math.prod(filter(None, shape)) * width >= 2**63:
            raise ValueError(f"an entry of shape {shape} is larger than the file")
        return start
