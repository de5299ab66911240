"""Looks for leaks of memory and references in each preset's step, refusals and failures included.

    python -m benchmarks.leaks

Exits with 1 if anything grows with the steps. Linux only, for its reading of memory.
"""

import argparse
import contextlib
import gc
import sys
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.call_memory import ARGUMENTS, steps
from benchmarks.checkpoint_memory import memory_bytes
from rlblocks import presets

JOINS: dict[str, dict[str, Any]] = {"plain": {}, "n-step": {"gamma": 0.99, "n_step": 3}}
JOINS["stacks"] = JOINS["n-step"] | {"frame_stack": 4}
CASES = [
    (name, join)
    for name, join in product(presets.__all__, JOINS)
    if (name, join) != ("hindsight", "stacks")
]


class Growth(NamedTuple):
    references: int  # to the objects that the buffer was given, and to its blocks
    objects: int  # Python's allocated blocks
    megabytes: float


def growth(name: str, join: str, count: int) -> Growth:
    """What `count` steps leave behind, in a buffer that has been full for a while."""
    buffer = getattr(presets, name)(256, seed=0, **ARGUMENTS.get(name, {}), **JOINS[join])
    every, streams = steps(np.zeros(4, np.float32), 64 * 500, name == "hindsight")
    episode = tree_map(lambda values: values[streams == 0], every)
    rows = [tree_map(lambda values, t=t: values[t], episode) for t in range(500)]
    feed, errors, wrong = cycle(rows), torch.rand(8) + 0.1, rows[0] | {"reward": np.zeros(3)}

    def run(count: int) -> None:
        for step in range(count):
            buffer.add(next(feed))
            ids = buffer.sample(8).ids
            if "surprise" in buffer.columns:
                buffer.update_items(ids, {"surprise": errors})
            if step % 10 == 0:
                for call, *arguments in refused:
                    with contextlib.suppress(ValueError, ZeroDivisionError):
                        call(*arguments)

    refused: list[Any] = [
        (buffer.add, wrong),
        (buffer.update_items, torch.tensor([2**50]), {"surprise": errors[:1]}),
        (buffer.sample, 8, lambda size, table: 1 / 0),
        (buffer.sample, 8, lambda size, table: (table.random_slots(size) + 256, errors)),
    ]
    watched = [None, True, False, NotImplemented, errors, *rows, *tree_leaves(rows), *rows[0]]
    watched += [buffer.table, buffer.eviction, buffer.sampler, *buffer.readers]

    def measure() -> tuple[np.ndarray, int, float]:
        gc.collect()
        references = np.array([sys.getrefcount(each) for each in watched])
        return references, sys.getallocatedblocks(), memory_bytes("VmRSS") / 1e6

    for row in rows:
        buffer.add(row)
    run(500)
    before = measure()
    run(count)
    references, objects, megabytes = (b - a for a, b in zip(before, measure(), strict=True))
    return Growth(int(np.abs(references).sum()), objects, megabytes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--presets", nargs="+", choices=presets.__all__, default=presets.__all__)
    parser.add_argument("--joins", nargs="+", choices=JOINS, default=list(JOINS))
    options, passed = parser.parse_args(), True
    torch.set_num_threads(1)
    for name, join in CASES:
        if name in options.presets and join in options.joins:
            grown = growth(name, join, options.steps)
            is_flat = grown.references < 100 and grown.objects < 1000 and grown.megabytes < 2
            passed &= is_flat
            print(f"{'ok' if is_flat else 'FAILED':<8}{name}, {join}: {grown}", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
