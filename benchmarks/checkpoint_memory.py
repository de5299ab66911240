"""Measures the memory that saving and loading a 2 GB buffer take beyond the buffer's own.

    python -m benchmarks.checkpoint_memory

Exits with 1 if a save, or a load at the same capacity, takes a tenth of the buffer. Linux only.
"""

import argparse
import ctypes
import gc
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from rlblocks import Buffer, presets

OBSERVATIONS = {"frames": np.ones((84, 84), np.uint8), "vectors": np.ones(17, np.float32)}


def memory_bytes(entry: str) -> int:
    """`"VmRSS"` is this process's resident memory, and `"VmHWM"` its peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{entry}:")[2].split()[0]) * 1024


def extra_memory(call: Callable[[Path], None], path: Path) -> tuple[int, float]:
    """The peak bytes above those at the start, and the CPU-seconds."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory_bytes("VmRSS"), time.process_time()
    call(path)
    return memory_bytes("VmHWM") - before, time.process_time() - start


def full_buffer(preset: Callable[..., Buffer], obs: np.ndarray, capacity: int) -> Buffer:
    """Full, so that all its own memory is resident."""
    buffer, count = preset(capacity, seed=0), 4096
    batch = np.broadcast_to(obs, (count, *obs.shape))
    for start in range(0, capacity, count):
        k = np.arange(start, start + count)
        buffer.extend({"obs": batch, "next_obs": batch, "action": k, "reward": k % 7})
    return buffer


def measure(preset: Callable[..., Buffer], rows: str, size: float, path: Path) -> bool:
    obs = OBSERVATIONS[rows]
    small = full_buffer(preset, obs, 10_000)
    small.save(path)
    full_buffer(preset, obs, 5000).load(path)  # compiles what the large one will need
    capacity = int(size / small.nbytes * small.capacity)
    buffer = full_buffer(preset, obs, capacity)
    total, last = buffer.nbytes, buffer.table["action"][-1].item()
    results = {"save": extra_memory(buffer.save, path)}
    buffer.clear()
    results["load"] = extra_memory(buffer.load, path)
    assert (len(buffer), buffer.table["action"][-1].item()) == (capacity, last)
    del buffer
    results["load into half"] = extra_memory(full_buffer(preset, obs, capacity // 2).load, path)
    print(f"{preset.__name__}, {rows}: {capacity:,} rows, {total / 1e9:.2f} GB")
    for name, (extra, seconds) in results.items():
        print(f"  {name:<15}{extra / 1e6:6.0f} MB {extra / total:6.1%} {seconds:6.1f} CPU-seconds")
    return max(results["save"][0], results["load"][0]) < total / 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--directory", help="for the file; by default the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as folder:
        passed = [
            measure(preset, rows, options.gigabytes * 1e9, Path(folder, "buffer.ckpt"))
            for preset, rows in (
                (presets.prioritized, "frames"),
                (presets.prioritized, "vectors"),
                (presets.reservoir, "vectors"),
            )
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
