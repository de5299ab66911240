"""Rows a second through 1, 2 and 4 Ray shards, beside TorchRL's Ray buffer.

    python -m benchmarks.ray_shards

One process calls a uniform buffer of 100,000 rows in all, on a Ray that it starts on this
machine. Each figure is the median of several rounds. Needs the extras `ray` and `torchrl`.
"""

import argparse
import functools
import os
import statistics
import time

import ray
import torch

from rlblocks import presets
from rlblocks.distributed import Shards, connect

CAPACITY, BATCH = 100_000, 256
ROWS = {
    "obs": torch.zeros(BATCH, 17),
    "action": torch.zeros(BATCH, 6),
    "reward": torch.zeros(BATCH),
    "next_obs": torch.zeros(BATCH, 17),
    "terminated": torch.zeros(BATCH, dtype=torch.bool),
}


def rate(call, seconds, finish=lambda: None):
    def one_round():
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            call()
            calls += 1
        finish()
        return calls * BATCH / (time.perf_counter() - start)

    call()
    return f"{statistics.median(one_round() for _ in range(3)):,.0f}"


def ours(count, seconds):
    with Shards(lambda shard: presets.fifo(CAPACITY // count, seed=shard), count) as shards:
        shards.extend({name: torch.cat([x] * (CAPACITY // BATCH)) for name, x in ROWS.items()})
        streams = iter(range(10**9))  # each call goes to one shard, as a collector's does
        return [
            rate(lambda: shards.extend(ROWS, next(streams) % count), seconds),
            rate(lambda: shards.send(ROWS, next(streams) % count), seconds, shards.flush),
            rate(lambda: shards.sample(BATCH), seconds),
        ]


def torchrl(seconds):
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, RayReplayBuffer

    buffer = RayReplayBuffer(
        storage=functools.partial(LazyTensorStorage, CAPACITY),
        batch_size=BATCH,
        remote_config={"num_cpus": 0},
    )
    try:
        rows = TensorDict(ROWS, [BATCH])
        buffer.extend(torch.cat([rows] * (CAPACITY // BATCH)))
        return [
            rate(lambda: buffer.extend(rows), seconds),
            "",
            rate(buffer.sample, seconds),
        ]
    finally:
        buffer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each round")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    connect("local")
    try:
        rows = [[f"rlblocks, {n} shard{'s' * (n > 1)}", *ours(n, seconds)] for n in (1, 2, 4)]
        rows.append(["TorchRL, 1 actor", *torchrl(seconds)])
    finally:
        ray.shutdown()
    # Last, as the actors print too.
    print(f"\nRows a second in calls of {BATCH}; {os.cpu_count()} cores, Ray {ray.__version__}\n")
    print("| | `extend` | `send` | `sample` |\n|---|--:|--:|--:|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
