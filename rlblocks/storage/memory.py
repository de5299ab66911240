"""Allocation that is refused at once if it cannot fit."""

import errno
import math
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlblocks.checks import stays_put
from rlblocks.storage.free_memory import DoesNotFitError, require_room

_CACHE_LINE = 64


class Twinned:
    """May get a C++ twin, which borrows its tensors. So change those in place."""

    twin: Any = None


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor that lives as long as its buffer, and can be written in any autograd mode."""
    with torch.inference_mode(False):
        count = math.prod(shape) * dtype.itemsize
        require_room(count, device)
        if device.type != "cpu" or not count:
            return stays_put(torch.zeros(shape, dtype=dtype, device=device))
        return torch.from_numpy(host_bytes(count)).view(dtype).view(shape)


def filled(
    shape: tuple[int, ...], value: float, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """As `zeros`, holding `value`."""
    return zeros(shape, dtype, device).fill_(value)


def host_bytes(count: int, directory: Path | None = None) -> np.ndarray:
    """Zeroed bytes that start on a cache line, in memory or in a file under `directory`."""
    if directory is None:
        raw = np.zeros(count + _CACHE_LINE, np.uint8)  # numpy, unlike torch, asks for huge pages
        start = -raw.ctypes.data % _CACHE_LINE
        return raw[start : start + count]
    # A file without a name cannot clash with another buffer's, or outlive a killed process.
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            file.truncate(max(count, 1))
            if hasattr(os, "posix_fallocate"):  # or a full disk would later kill the process
                os.posix_fallocate(file.fileno(), 0, max(count, 1))
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot reserve
                raise DoesNotFitError(
                    f"cannot reserve {count:,} bytes in {directory} ({error.strerror}): lower the "
                    "capacity, or choose another directory"
                ) from error
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)[:count]
