"""Real processes that die, or run out of room, while saving."""

import errno
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch

from rlblocks import presets

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")

# For each line of input, a child saves generation after generation over one file.
SAVER = """
import itertools, os, sys, torch
from rlblocks import presets

torch.set_num_threads(1)
for line in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    buffer = presets.prioritized(500, backend="torch")
    for k in itertools.count(int(line)):
        buffer.extend({"k": torch.full((500, 1000), k), "surprise": torch.full((500,), k)})
        if k == int(line):
            print("pid", os.getpid(), flush=True)
        buffer.save(sys.argv[1])
"""


def generation(k):
    buffer = presets.prioritized(500)
    buffer.extend({"k": torch.full((500, 1000), k), "surprise": torch.full((500,), k)})
    return buffer


def test_a_killed_save_leaves_the_earlier_checkpoint_or_the_new_one(tmp_path):
    path, rng, loaded = tmp_path / "buffer.ckpt", random.Random(0), presets.prioritized(500)
    generation(0).save(path)
    latest, renewed, cut_short = 0, 0, 0
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SAVER, path], **pipes) as saver:
        for attempt in range(1, 400):
            print(10_000 * attempt, file=saver.stdin, flush=True)
            said = saver.stdout.readline()
            assert said.startswith("pid"), f"the child ended with {said}"
            child = int(said.split()[1])
            try:
                time.sleep(rng.uniform(0, 0.01 * attempt))
            finally:
                os.kill(child, signal.SIGKILL)
            assert int(saver.stdout.readline()) == -signal.SIGKILL
            cut_short += any(file != path and file.stat().st_size for file in tmp_path.iterdir())
            loaded.load(path)
            rows = loaded.contents()
            k = rows.k[0, 0].item()
            assert len(rows) == 500 and (rows.k == k).all() and (rows.surprise == k).all()
            assert k == latest or k >= 10_000 * attempt
            latest, renewed = k, renewed + (k != latest)
            if renewed >= 3 and cut_short >= 6:
                break
        else:
            pytest.fail("the kills did not fall both within saves and after some")
    loaded.save(path)
    assert os.listdir(tmp_path) == [path.name]


def test_a_save_that_runs_out_of_room_leaves_the_earlier_checkpoint(tmp_path):
    import resource

    path, buffer = tmp_path / "buffer.ckpt", generation(2)
    generation(1).save(path)
    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="earlier file is untouched") as caught:
            buffer.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (path.read_bytes(), os.listdir(tmp_path)) == (earlier, [path.name])
    assert (buffer.contents().k == 2).all()
