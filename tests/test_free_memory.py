"""What is free, on systems that the tests describe."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from rlblocks.storage import free_memory

MACHINE = {"proc/meminfo": "MemTotal: 9000 kB\nMemFree: 1 kB\nMemAvailable:   8000 kB\n"}
V2, V1 = "sys/fs/cgroup/", "sys/fs/cgroup/memory/"
LIMITS = "Max data size       unlimited  unlimited  bytes\nMax address space   5120  9999  bytes\n"

LINUX = {
    "no limit": ({V2 + "memory.max": "max\n", V2 + "memory.current": "7\n"}, 8_192_000),
    "nearly used": ({V2 + "memory.max": "1000\n", V2 + "memory.current": "990\n"}, 10),
    "overdrawn": ({V2 + "memory.max": "1000\n", V2 + "memory.current": "1001\n"}, 0),
    "used by cached files": (
        {
            V2 + "memory.max": "1000\n",
            V2 + "memory.current": "990\n",
            V2 + "memory.stat": "anon 90\nfile 900\nshmem 200\ninactive_file 300\nactive_file 400",
        },
        710,
    ),
    "a job's limit above the step's": (
        {
            "proc/self/cgroup": "0::/job/step\n",
            V2 + "job/memory.max": "1000\n",
            V2 + "job/memory.current": "800\n",
            V2 + "job/step/memory.max": "900\n",
            V2 + "job/step/memory.current": "100\n",
        },
        200,
    ),
    "version 1": (
        {
            "proc/self/cgroup": "4:memory:/job\n1:cpu:/\n",
            V1 + "job/memory.limit_in_bytes": "1000\n",
            V1 + "job/memory.usage_in_bytes": "900\n",
            V1 + "job/memory.stat": "active_file 1\ntotal_active_file 20\ntotal_inactive_file 30\n",
        },
        150,
    ),
    "ulimit": ({"proc/self/limits": LIMITS, "proc/self/status": "VmSize:\t   4 kB\n"}, 1024),
}


@pytest.mark.parametrize(("files", "free"), LINUX.values(), ids=LINUX)
def test_linux(tmp_path, files, free):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory._free_on_linux(tmp_path) == free


def test_a_system_that_says_nothing_refuses_nothing(tmp_path):
    assert free_memory._free_on_linux(tmp_path) == math.inf


UNDER_A_LIMIT = """
import resource, numpy as np
from rlblocks import presets
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200_000_000,) * 2)
presets.fifo(100, backend="torch").add({"frame": np.zeros(10**6, np.uint8)})
print("fits")
presets.fifo(300, backend="torch").add({"frame": np.zeros(10**6, np.uint8)})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_real_limit_that_is_nearly_used():
    command, root = [sys.executable, "-c", UNDER_A_LIMIT], Path(__file__).parents[1]
    result = subprocess.run(command, capture_output=True, text=True, cwd=root)
    assert result.stdout == "fits\n" and "lower the capacity" in result.stderr, result.stderr
