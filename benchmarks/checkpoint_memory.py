"""Measures the memory that saving and loading a 2 GB buffer take beyond the buffer's own.

    python -m benchmarks.checkpoint_memory

Exits with 1 if a save, or a load at the same capacity, takes a tenth of the buffer. Linux only.
With --pause, it measures instead how long a save keeps another thread from sampling.
"""

import argparse
import ctypes
import gc
import inspect
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from rlblocks import Buffer, presets

OBSERVATIONS: dict[str, np.ndarray] = {
    "frames": np.ones((84, 84), np.uint8),
    "vectors": np.ones(17, np.float32),
}


def memory_bytes(entry: str) -> int:
    """`"VmRSS"` is this process's resident memory, and `"VmHWM"` its peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{entry}:")[2].split()[0]) * 1024


def extra_memory(call: Callable[..., object], *arguments: object) -> tuple[int, float]:
    """The peak bytes above those at the start, and the CPU-seconds."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory_bytes("VmRSS"), time.process_time()
    call(*arguments)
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


def longest_wait(buffer: Buffer, path: Path, **options: bool) -> tuple[float, float]:
    """The seconds between two samples at most while another thread saves, and those of the save."""
    with ThreadPoolExecutor(1) as pool:
        start = last = time.perf_counter()
        saving, longest = pool.submit(buffer.save, path, **options), 0.0
        while not saving.done():
            time.sleep(0.001)
            buffer.sample(32)
            longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
        saving.result()
    return longest, last - start


def report_pauses(size: float, path: Path, repeats: int = 5) -> None:
    obs = OBSERVATIONS["frames"]
    buffer = full_buffer(presets.prioritized, obs, int(size / (2 * obs.nbytes)))
    buffer.sample(32)
    ways: list[dict[str, bool]] = [{}]
    ways += [{"copy": True}] * ("copy" in inspect.signature(buffer.save).parameters)
    for options in ways:
        waits, totals = zip(
            *[longest_wait(buffer, path, **options) for _ in range(repeats)], strict=True
        )
        print(
            f"save({'copy=True' * bool(options)}) of {buffer.nbytes / 1e9:.2f} GB: sampling waits "
            f"{statistics.median(waits):.2f} s (from {min(waits):.2f} to {max(waits):.2f}) "
            f"of the {statistics.median(totals):.2f} s that it takes"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--directory", help="for the file; by default the temporary folder")
    parser.add_argument("--pause", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.directory) as folder:
        if options.pause:
            report_pauses(options.gigabytes * 1e9, Path(folder, "buffer.ckpt"))
            return 0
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
