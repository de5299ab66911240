"""How much memory or disk is free, so that a buffer that cannot fit is refused at once."""

import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

_SURELY_FITS = 64 << 20  # asking the system would cost more than building so small a buffer

# For versions 2 and 1 of control groups: the folder, the files of the limit and of what is used,
# and the prefix of the entries in memory.stat that count child groups too.
_CONTROL_GROUPS = [
    ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


class DoesNotFitError(MemoryError, ValueError):
    """A buffer that is larger than the memory or disk that is free."""


def require_room(count: int, device: torch.device, directory: Path | None = None) -> None:
    """Raises `DoesNotFitError` unless `count` bytes are free."""
    if count < _SURELY_FITS:
        return
    advice = "lower the capacity, use smaller dtypes or frame_stack=, or "
    free: float
    if directory is not None:
        free, place = shutil.disk_usage(directory).free, f"disk space in {directory}"
        advice += "choose a directory on a larger disk"
    elif device.type == "cpu":
        free, place = free_host_memory(), "memory"
        advice += "pass directory= to keep the rows in memory-mapped files"
    elif device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, place = torch.cuda.mem_get_info(device)[0] + cached, f"memory on {device}"
        advice += 'keep the rows on the host with device="cpu", deliver_to="cuda"'
    else:
        return
    if count > free:
        raise DoesNotFitError(
            f"this buffer needs {count:,} bytes ({count / 1e9:,.1f} GB), but only "
            f"{free / 1e9:,.1f} GB of {place} is free: {advice}"
        )


def require_room_to_sample(rows: int, count: int, device: torch.device) -> None:
    """As `require_room`, for the `count` bytes of a batch."""
    try:
        require_room(count, device)
    except DoesNotFitError:
        raise DoesNotFitError(
            f"{rows:,} rows take {count / 1e9:,.1f} GB, which is more memory than is free: "
            "lower batch_size or batches"
        ) from None


def free_host_memory() -> float:
    """The bytes that this process could still use; infinite on other systems than Linux."""
    return _free_on_linux(Path("/"))


def _free_on_linux(root: Path) -> float:
    machine = _number(root / "proc/meminfo", "MemAvailable:", math.inf) * 1024
    return max(0, min(machine, *_left_in_process(root), *_left_in_control_groups(root)))


def _left_in_process(root: Path) -> Iterator[float]:
    """What `ulimit -v` and `ulimit -d` leave."""
    for limit, used in ("Max address space", "VmSize:"), ("Max data size", "VmData:"):
        most = _number(root / "proc/self/limits", limit, math.inf)
        yield most - _number(root / "proc/self/status", used, 0) * 1024


def _left_in_control_groups(root: Path) -> Iterator[float]:
    """What the limit of a container or a cluster job leaves, and that of each group above it."""
    groups = {Path()}
    for line in _text(root / "proc/self/cgroup").splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups |= {group, *group.parents}
    for mount, limit, usage, prefix in _CONTROL_GROUPS:
        for folder in (root / mount / group for group in groups):
            # Cached files count as used, but the kernel drops them when memory is wanted.
            kinds = f"{prefix}active_file", f"{prefix}inactive_file"
            cached = sum(_number(folder / "memory.stat", kind, 0) for kind in kinds)
            used = max(0, _number(folder / usage, "", 0) - cached)
            yield _number(folder / limit, "", math.inf) - used


def _number(file: Path, label: str, default: float) -> float:
    """The number that follows `label` at the start of a line."""
    found = re.search(rf"^{label}[ \t]*(\d+)", _text(file), re.MULTILINE)
    return int(found[1]) if found else default


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
