"""Devices, and allocation on them."""

import errno
import math
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

_CACHE_LINE = 64
_MOST_PINNED = 2**26  # torch keeps pinned memory for reuse, so a whole data set takes none


class DoesNotFitError(MemoryError, ValueError):
    """A buffer that is larger than the memory or disk that is free."""


def usable_device(device: torch.device | str) -> torch.device:
    """`device` with its index. Raises `ValueError` if it is absent or has no float64."""
    try:
        found = torch.empty(0, device=device).device
    except Exception as error:  # torch raises many kinds, AssertionError among them
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"device {str(device)!r} is not available here: {reason}") from error
    return found


def require_float64(device: torch.device) -> None:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"device {str(device)!r} has no float64, which priorities and their sums need; "
            f'keep the buffer on the CPU and pass deliver_to="{device.type}"'
        ) from error


def moved(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`values` on `device`. A plain copy from the host would wait for all that CUDA has queued."""
    uploads = device.type == "cuda" and values.is_cpu
    if not uploads or torch.compiler.is_dynamo_compiling() or values.nbytes > _MOST_PINNED:
        return values.to(device)
    # Memory that is pinned already is copied too, as its owner may reuse it at once.
    staged = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    return staged.copy_(values).to(device, non_blocking=True)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor that lives as long as its buffer, and can be written in any autograd mode."""
    with torch.inference_mode(False):
        count = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or not count:
            return torch.zeros(shape, dtype=dtype, device=device)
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


def bytes_in(part: Any, seen: set[int] | None = None) -> int:
    """The bytes of the tensors in `part`, through containers and the table's own objects."""
    seen = set() if seen is None else seen
    if id(part) in seen:
        return 0
    seen.add(id(part))
    if isinstance(part, torch.Tensor | np.ndarray):
        return part.nbytes
    if type(part).__module__.startswith(("rlblocks.kernels", "rlblocks.table", "rlblocks.indexes")):
        # What is shared with other tables, or only kept to be reused, is not the table's.
        part = {n: v for n, v in vars(part).items() if n != "shared" and "kept_" not in n}
    parts = part.values() if isinstance(part, dict) else part if type(part) in (list, tuple) else ()
    return sum(bytes_in(each, seen) for each in parts)
