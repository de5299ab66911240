"""Rows a second from other processes: writers, cpprb's multi-process buffer, and a Ray shard.

    python -m benchmarks.writers

Collectors write ready-made rows to a prioritized buffer as fast as they can, and a round ends when
the last row is in it. The contenders take turns, and each figure is the median of the rounds.
Needs cpprb and the extra `ray`; a column whose library is missing is left out.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import time
from typing import NamedTuple

import torch

from benchmarks.workloads import Workload
from rlblocks import presets

FORK = multiprocessing.get_context("fork")
VECTOR, FRAMES = None, (4, 84, 84)


class Case(NamedTuple):
    image: tuple[int, ...] | None
    rows: int  # in a call; a single one goes by `add`
    collectors: int = 1

    @property
    def workload(self):
        capacity = 5_000 if self.image else 100_000
        return Workload(capacity, self.rows, 0, episode=4, image=self.image)

    def __str__(self):
        return f"{'Frames' if self.image else 'Vector'} | {self.rows} | {self.collectors}"


CASES = [
    *(Case(VECTOR, rows) for rows in (1, 8, 256)),
    Case(VECTOR, 256, 4),
    *(Case(FRAMES, rows) for rows in (1, 32)),
    Case(FRAMES, 32, 4),
]


def timed(case, write, finish, seconds, start=lambda: None):
    """How many rows were written, from when and until when."""
    feed, calls = case.workload.feed(), 0
    for _ in range(20):
        write(next(feed))
    finish()
    start()
    begun = time.monotonic()
    while time.monotonic() - begun < seconds:
        write(next(feed))
        calls += 1
    finish()
    return calls * case.rows, begun, time.monotonic()


def rate(results):
    rows, begun, ended = zip(*results, strict=True)
    return sum(rows) / (max(ended) - min(begun))


def in_children(case, calls, seconds, in_parent=lambda: None, in_child=lambda: None):
    """`calls` has a `write` and a `finish` for each collector.

    After a fork, the first write to each page of a buffer is slow. So the process that copies rows
    into the buffer fills it once before the clock starts, by `in_parent` or `in_child`.
    """
    results, start = FORK.SimpleQueue(), FORK.Barrier(case.collectors + 1, timeout=300)

    def collect(write, finish):
        in_child()
        results.put(timed(case, write, finish, seconds, start.wait))

    children = [FORK.Process(target=collect, args=each) for each in calls]
    for child in children:
        child.start()
    in_parent()
    start.wait()
    for child in children:
        child.join()
        if child.exitcode:
            raise RuntimeError("a collector failed")
    return rate([results.get() for _ in children])


def filler(case, write):
    blocks = case.workload.filling()
    return lambda: [write(rows) for rows in blocks]


@contextlib.contextmanager
def writers(case):
    buffer = presets.prioritized(case.workload.capacity)
    fill = filler(case, buffer.extend)
    fill()
    handles = [buffer.writer(stream=i) for i in range(case.collectors)]
    calls = [(each.add if case.rows == 1 else each.extend, each.flush) for each in handles]
    yield lambda seconds: in_children(case, calls, seconds, in_parent=fill)


@contextlib.contextmanager
def cpprb(case):
    from cpprb import MPPrioritizedReplayBuffer

    rows = case.workload.episodes()
    fields = {k: {"shape": v.shape[2:] or 1, "dtype": v.dtype} for k, v in rows.items()}
    buffer = MPPrioritizedReplayBuffer(case.workload.capacity, fields, ctx=FORK)

    def write(rows):
        buffer.add(**rows)

    calls, fill = [(write, lambda: None)] * case.collectors, filler(case, write)
    yield lambda seconds: in_children(case, calls, seconds, in_child=fill)


@contextlib.contextmanager
def shard(case, method):
    """Called from this process, which stands for the one collector."""
    from rlblocks.distributed import Shards

    capacity = case.workload.capacity
    with Shards(lambda _: presets.prioritized(capacity), 1, address="local") as shards:
        filler(case, shards.extend)()
        write = shards.add if case.rows == 1 else getattr(shards, method)
        yield lambda seconds: rate([timed(case, write, shards.flush, seconds)])


def medians(contenders, seconds, rounds):
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(contender) for contender in contenders]
        figures = [[run(seconds) for run in runs] for _ in range(rounds)]
    return [f"{statistics.median(each):,.0f}" for each in zip(*figures, strict=True)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", nargs="+", choices=["cpprb", "ray"], default=[])
    options = parser.parse_args(arguments)
    peers = {name for name in ("cpprb", "ray") if importlib.util.find_spec(name)}
    peers -= set(options.without)
    torch.set_num_threads(1)

    local = {"`writer`": writers} | ({"cpprb": cpprb} if "cpprb" in peers else {})
    titles, timing = list(local), (options.seconds, options.rounds)
    table = {case: medians([each(case) for each in local.values()], *timing) for case in CASES}
    if "ray" in peers:  # last, as a process that runs Ray must not fork
        import ray

        titles += ["Shard, `extend`", "Shard, `send`"]
        try:
            for case, cells in table.items():
                methods = [] if case.collectors > 1 else ["extend", "send"][: case.rows]
                for method in methods:
                    cells += medians([shard(case, method)], *timing)
                cells += [""] * (2 - len(methods))
        finally:
            ray.shutdown()

    print(f"\nRows a second on {os.cpu_count()} cores\n")
    print(f"| Rows | In a call | Collectors | {' | '.join(titles)} |")
    print("|---|--:|--:|" + "--:|" * len(titles))
    for case, cells in table.items():
        print(f"| {case} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
