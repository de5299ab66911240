"""Times the first Rainbow update in new processes. Each function returns each one's seconds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.environment import ROOT
from benchmarks.timing import Clock

_SCRIPT = """
import sys, time, numpy, torch
clock = getattr(time, sys.argv[1])
start = clock()
import rlblocks
buffer = rlblocks.presets.prioritized(10_000, gamma=0.99, n_step=3, frame_stack=4, seed=0)
frame = numpy.zeros((84, 84), numpy.uint8)
for t in range(100):
    flags = {"terminated": t == 50, "truncated": False}
    buffer.add({"obs": frame, "action": 1, "reward": 0.5, "next_obs": frame, **flags})
batch = buffer.sample(32)
buffer.update_items(batch.ids, {"surprise": batch.reward})
print(clock() - start)
"""


class Failed(Exception):
    """The process ended with this error."""


def cold(directory: str, clock: Clock) -> list[float]:
    """With an empty kernel cache in `directory`."""
    return [_first_update(ROOT, clock, NUMBA_CACHE_DIR=str(Path(directory, "cache")))]


def warm(directory: str, clock: Clock) -> list[float]:
    if not Path(directory, "cache").exists():
        cold(directory, clock)
    return [seconds for _ in range(3) for seconds in cold(directory, clock)]


def read_only(directory: str, clock: Clock) -> list[float]:
    """With nowhere to keep a cache, neither in the package nor in the user's home."""
    install = Path(directory, "install")
    shutil.copytree(
        ROOT / "rlblocks", install / "rlblocks", ignore=shutil.ignore_patterns("__pycache__")
    )
    # Permissions do not stop root; a file standing where a folder is wanted does.
    for folder in [path for path in install.rglob("*") if path.is_dir()]:
        (folder / "__pycache__").touch()
    home = str(install / "rlblocks" / "__pycache__")
    return [_first_update(install, clock, HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR="")]


def _first_update(folder: Path, clock: Clock, **variables: str) -> float:
    process = subprocess.run(
        [sys.executable, "-c", _SCRIPT, clock.__name__],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise Failed((process.stderr.strip() or f"exit {process.returncode}").splitlines()[-1])
    return float(process.stdout.split()[-1])
