"""Measures the extra memory of every call, on every preset and join.

    python -m benchmarks.call_memory

Each kind of buffer runs in a child process under a cap, at usual sizes and at ten times those.
Exits with 1 if a call takes more than four times its input and output, plus 100 MB. Linux only.
"""

import argparse
import contextlib
import copy
import gc
import itertools
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

import rlblocks as rl
from benchmarks.checkpoint_memory import extra_memory, memory_bytes
from rlblocks import presets
from rlblocks.storage.free_memory import DoesNotFitError

MULTIPLE, ALLOWANCE, STREAMS = 4, 100e6, 64
ROWS: dict[str, tuple[np.ndarray, int]] = {
    "vectors": (np.zeros(4, np.float32), 100_000),
    "frames": (np.zeros((84, 84), np.uint8), 500),
}
"""An observation, and how many steps an `extend` usually brings. The capacity is a fifth."""


def _table(capacity: int, **options: Any) -> Any:
    """A `Table` behind the names of `Buffer`'s calls."""
    readers = presets.fifo(capacity, **options).readers
    options = {name: options[name] for name in ("join", "compress", "backend") if name in options}
    priorities = {"surprise": rl.SurprisePriority()}
    table: Any = rl.Table(capacity, priorities=priorities, readers=readers, **options)
    calls = {
        "extend": lambda rows, streams, mask=None: table.write(rows, rl.FIFO(), streams, mask=mask),
        "sample": lambda n, **more: table.sample(n, rl.PrioritizedSampler("surprise"), **more),
        "end_episode": partial(table.end_episode, rl.FIFO()),
        "update_items": table.update,
    }
    calls |= {name: getattr(table, name) for name in ("get", "remove", "contents", "state_dict")}
    return argparse.Namespace(**calls, columns=["surprise"], load_state_dict=table.load_state_dict)


def _sliced(capacity: int, **options: Any) -> rl.Buffer:
    return presets.reservoir(capacity, readers=[rl.Slice(4, stride=4, ends="pad")], **options)


ARGUMENTS: dict[str, dict[str, Any]] = {
    "hindsight": {"compute_reward": lambda got, wanted: (got == wanted).flatten(1).all(1).float()},
    "task_balanced": {"by": "task"},
    **{name: {"length": 16, "ends": "avoid"} for name in presets.__all__ if "slices" in name},
}
MAKERS: dict[str, Callable[..., Any]] = {
    name: partial(getattr(presets, name), **ARGUMENTS.get(name, {})) for name in presets.__all__
}
MAKERS |= {
    "dual_memory by return": partial(presets.dual_memory, keep="return", gamma=0.99),
    "reservoir of Slice": _sliced,
    "Table": _table,
}
_STACKS = {"gamma": 0.99, "n_step": 3, "frame_stack": 4}
JOINS: dict[str, dict[str, Any]] = {
    "plain": {},
    "read": {"join": "read", **_STACKS},
    "write": {"join": "write", **_STACKS},
    "compressed": {"compress": ["obs", "next_obs"], **_STACKS},
}


def steps(obs: np.ndarray, count: int, goals: bool) -> tuple[dict[str, Any], np.ndarray]:
    """Rows and streams, which all end an episode at the same step."""
    streams = np.arange(count) % (STREAMS if obs.ndim == 1 else 2)
    time = np.arange(count) // (streams.max() + 1)

    def seen(time: np.ndarray) -> Any:
        values = np.repeat((time % 251).astype(obs.dtype), obs.size).reshape(count, *obs.shape)
        return {"achieved_goal": values, "desired_goal": values} if goals else values

    rows = {"obs": seen(time), "next_obs": seen(time + 1), "task": streams % 8}
    rows |= {"terminated": time % 500 == 499, "truncated": time < 0}
    return rows | {"reward": (np.arange(count) % 7).astype(np.float32)}, streams


def calls(
    make: Callable[[int], Any], obs: np.ndarray, count: int, goals: bool, folder: Path
) -> Iterator[tuple[Any, ...]]:
    """Each call's name, function and arguments, and what stands for its input or output."""
    capacity, (rows, streams) = count // 5, steps(obs, count, goals)
    buffer, size = make(capacity), max(count // 400, 8)
    for _ in range(2):  # the first touches the buffer's own memory, and is not measured
        yield "extend" if _ else "", buffer.extend, rows, streams
        yield "end_episode", buffer.end_episode
    yield "masked extend", partial(buffer.extend, mask=streams % 4 > 0), rows, streams
    yield "contents", buffer.contents
    ids = buffer.contents().ids
    with contextlib.suppress(ValueError):  # an eviction rule may leave no whole window to read
        buffer.sample(1)
        yield "sample", buffer.sample, size
        yield "batches", partial(buffer.sample, batches=4), size // 4
    yield "get", buffer.get, torch.cat([ids[:size], ids.new_full((1,), -1)])
    values = {name: torch.rand(len(ids)) for name in buffer.columns}
    yield "update", buffer.update_items, ids, values | {"reward": buffer.contents().reward}
    yield "reduce", partial(buffer.update_items, reduce="max"), ids, values
    yield "state_dict", buffer.state_dict
    yield "load_state_dict", buffer.load_state_dict, buffer.state_dict()
    if isinstance(buffer, rl.Buffer):
        yield from _calls_of_buffers(buffer, tree_map(lambda each: each[0], rows), folder)
    yield "remove", buffer.remove, ids[::2]
    yield "stream 4,000", _unless_refused(buffer.extend), tree_map(lambda x: x[:1], rows), 4000


def _calls_of_buffers(buffer: rl.Buffer, row: Any, folder: Path) -> Iterator[tuple[Any, ...]]:
    path = folder / "buffer.ckpt"
    yield "add", buffer.add, row
    for name in buffer.columns:
        yield "refresh", buffer.refresh, name
    yield "describe", buffer.describe
    yield "save", buffer.save, path
    yield "load", buffer.load, path
    yield "deepcopy", lambda: copy.deepcopy(buffer)
    with contextlib.suppress(ValueError):  # unless steps are joined on read
        buffer.episodes()
        yield "episodes", lambda: max(buffer.episodes(), key=len, default=None)


def _unless_refused(function: Callable[..., Any]) -> Callable[..., None]:
    """Each lower stream gets room for waiting steps, which is untouched but counts to the cap."""

    def call(*arguments: Any) -> None:
        with contextlib.suppress(DoesNotFitError):
            function(*arguments)

    return call


def _bytes(tree: Any) -> int:
    sizes = (len(x) if type(x) is bytes else getattr(x, "nbytes", 0) for x in tree_leaves(tree))
    return sum(sizes)


def measure(maker: str, join: str, rows: str, scale: float, backend: str) -> dict[str, Any]:
    """By call, its extra bytes and those of its input and output."""
    obs, count = ROWS[rows]
    found: dict[str, tuple[int, int]] = {}
    make = partial(MAKERS[maker], backend=backend, **JOINS[join])
    with tempfile.TemporaryDirectory() as folder:
        given = make, obs, int(count * scale), maker == "hindsight", Path(folder)
        for name, function, *arguments in calls(*given):
            results: list[Any] = []
            extra = extra_memory(partial(_keep, results, function, *arguments))[0]
            if name and extra >= found.get(name, (0,))[0]:
                found[name] = extra, _bytes([arguments, results])
    return found


def _keep(results: list[Any], function: Callable[..., Any], *arguments: Any) -> None:
    results.append(function(*arguments))


def _child(pipe: Any, cap: float, *case: Any) -> None:
    limit = int(memory_bytes("VmData") + cap)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        pipe.send(measure(*case))
    except (MemoryError, RuntimeError) as error:
        pipe.send(f"ran out of memory: {str(error)[:100]}")


def in_child(cap: float, *case: Any) -> Any:
    """What `measure` finds, or why it found nothing."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_child, args=(theirs, cap, *case))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return "the child died"
    finally:
        child.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--buffers", nargs="+", choices=MAKERS, default=list(MAKERS))
    parser.add_argument("--joins", nargs="+", choices=JOINS, default=list(JOINS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 10])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--cap", type=float, default=3, help="gigabytes for each child")
    parser.add_argument("--json", type=Path, help="a file for every call's figures")
    options, passed, everything = parser.parse_args(), True, {}
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    warnings.filterwarnings("ignore", "a step's 'obs' is not")  # masks leave gaps
    gc.freeze()  # or each collection would go through all of torch
    os.fsync = lambda fd: None  # the disk has no part in this
    for maker, join in itertools.product(options.buffers, options.joins):
        try:
            measure(maker, join, "vectors", 0.03, options.backend)  # imports what it needs
            gc.freeze()
        except ValueError as error:
            print(f"{maker}, {join}: refused ({str(error)[:60]}...)")
            continue
        for rows, scale in itertools.product(options.rows, options.scales):
            title = f"{maker}, {join}, {rows}, x{scale:g}"
            found = in_child(options.cap * 1e9, maker, join, rows, scale, options.backend)
            everything[title] = found
            if isinstance(found, str):
                passed = False
                print(f"FAILED  {title}: {found}", flush=True)
                continue
            used = {n: extra / (MULTIPLE * data + ALLOWANCE) for n, (extra, data) in found.items()}
            worst = [n for n in used if used[n] > 1] or [max(used, key=used.__getitem__)]
            passed &= max(used.values()) <= 1
            text = [f"{n} {found[n][0] / 1e6:.0f} MB for {found[n][1] / 1e6:.0f} MB" for n in worst]
            print(
                f"{'FAILED' if used[worst[0]] > 1 else 'ok':<8}{title}:",
                "; ".join(text),
                flush=True,
            )
    if options.json:
        options.json.write_text(json.dumps(everything))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
