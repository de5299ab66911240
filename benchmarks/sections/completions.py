"""A language model's completions of any length, beside a list of tensors."""

import gc
import tracemalloc
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.run import OURS, Row, Run, ratio
from benchmarks.workloads import Step
from rlblocks import Ragged, presets

BY_HAND = "List"
_CAPACITY, _ADDED, _DRAWN, _TURNS = 10_000, 64, 256, 10
_SHORTEST, _LONGEST = 16, 4096


def completions(run: Run) -> Iterator[Row]:
    """64 completions of 16 to 4,096 tokens added, and 256 drawn and padded; and the memory after
    ten turns of the buffer, over the bytes of the tokens that it holds."""
    capacity = min(_CAPACITY, run.max_capacity)
    for name in "fifo", "reservoir":
        if run.wants(cell := f"completions, {name}"):
            builders = {
                OURS: partial(_ours, name, capacity),
                BY_HAND: partial(_list, name, capacity),
            }
            times = run.race(builders)
            speed = {"Step": cell, **times, "Speed-up": ratio(times, BY_HAND, OURS)}
            yield speed | _memory(name, capacity)


def _calls() -> Iterator[dict[str, Any]]:
    """Rows as a generation gives them: slices of one padded tensor."""
    random, calls = np.random.default_rng(0), []
    tokens = torch.from_numpy(random.integers(50_000, size=(_ADDED, _LONGEST), dtype=np.int32))
    for lengths in random.integers(_SHORTEST, _LONGEST + 1, (101, _ADDED)).tolist():
        rows = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
        calls.append(
            {"tokens": rows, "reward": torch.from_numpy(random.random(_ADDED, np.float32))}
        )
    return cycle(calls)


def _filled(name: str, capacity: int, calls: Iterator[Any], turns: int) -> Any:
    buffer = getattr(presets, name)(capacity, fields={"tokens": Ragged(torch.int32)}, seed=0)
    for _ in range(turns * capacity // _ADDED + 1):
        buffer.extend(next(calls))
    return buffer


def _ours(name: str, capacity: int) -> Step:
    buffer = _filled(name, capacity, calls := _calls(), 1)
    return lambda: (buffer.extend(next(calls)), buffer.sample(_DRAWN))


def _list(name: str, capacity: int) -> Step:
    """It copies what it keeps, as a slice would hold on to its whole generation."""
    calls, random, seen = _calls(), np.random.default_rng(0), 0
    held: list[Any] = [None] * capacity
    rewards = np.zeros(capacity, np.float32)

    def add() -> None:
        nonlocal seen
        rows, numbers = next(calls), np.arange(seen, seen := seen + _ADDED)
        slots = numbers % capacity
        if name == "reservoir":
            slots = np.where(numbers < capacity, numbers, random.integers(numbers + 1))
        rewards[slots[slots < capacity]] = rows["reward"].numpy()[slots < capacity]
        for slot, row in zip(slots.tolist(), rows["tokens"], strict=True):
            if slot < capacity:
                held[slot] = row.clone()

    def step() -> Any:
        add()
        slots = random.integers(capacity, size=_DRAWN)
        rows = [held[slot] for slot in slots.tolist()]
        lengths = torch.tensor([row.shape[0] for row in rows])
        return pad_sequence(rows, batch_first=True), lengths, torch.from_numpy(rewards[slots])

    while seen < capacity:
        add()
    return step


def _memory(name: str, capacity: int) -> Row:
    calls = _calls()
    gc.collect()
    tracemalloc.start()
    try:
        buffer = _filled(name, capacity, calls, _TURNS)
        allocated = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    tokens = 4 * int(buffer.table["tokens_length"].sum())
    return {"nbytes": f"{buffer.nbytes / tokens:.2f}x", "Allocated": f"{allocated / tokens:.2f}x"}
