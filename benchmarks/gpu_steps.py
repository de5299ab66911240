"""The steps that are timed on a GPU, and how many launches each takes."""

import importlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from benchmarks.agents import AGENTS, Agent
from benchmarks.contenders.ours import agents_buffer
from benchmarks.torch_ring import TorchRing
from benchmarks.workloads import Rows, Step

_VECTORS = Agent((17,), 1_000_000, 256, episode=100, streams=64)
WORKLOADS = {
    "n-step": replace(_VECTORS, n_step=3),
    "prioritized": replace(_VECTORS, prioritized=True),
    "Rainbow": AGENTS["Rainbow"],
    "FastTD3": AGENTS["FastTD3"],
}
MOST_LAUNCHES = {
    ("n-step", "rlblocks"): 150,
    ("n-step", "rlblocks, compiled"): 30,
    ("prioritized", "rlblocks"): 100,
}
STAND_IN = os.environ.get("CUDA_STAND_IN")
_FILLED_AT_ONCE = 2**16


def new_rows(agent: Agent, device: str, steps: int) -> Rows:
    """Observations stand still, so that the same tensors continue every stream at each step."""
    rows = {name: values[0] for name, values in agent.rows(np.arange(1)).items()}
    rows["next_obs"] = rows["obs"]
    return {k: torch.from_numpy(np.concatenate([v] * steps)).to(device) for k, v in rows.items()}


def ours(agent: Agent, device: str, **options: Any) -> Step:
    """Adds a step's rows in one call to a full buffer on `device`, samples, and updates."""
    buffer = agents_buffer(agent, device=device, **options)

    def arguments(steps: int) -> tuple[Rows, Any]:
        streams = torch.arange(agent.streams, device=device).repeat(steps)
        return new_rows(agent, device, steps), streams

    steps = max(1, min(_FILLED_AT_ONCE, agent.capacity) // agent.streams)
    filling, given = arguments(steps), arguments(agent.calls)
    for _ in range(agent.steps_held // steps + 1):
        buffer.extend(*filling)
    priorities = agent.priorities.to(options.get("deliver_to", device))

    def step() -> Any:
        buffer.extend(*given)
        batch = buffer.sample(agent.sampled)
        if agent.prioritized:
            buffer.update_items(batch.ids, {"surprise": priorities})
        return batch.fields, batch.weights

    return step


def ring(agent: Agent, device: str) -> Step:
    rows, priorities = new_rows(agent, device, agent.calls), agent.priorities.to(device)
    by_hand = TorchRing(agent, rows)

    def step() -> Any:
        by_hand.extend(rows)
        batch = by_hand.sample()
        if agent.prioritized:
            by_hand.update(batch["slots"], priorities)
        return batch

    return step


def gather(agent: Agent, device: str) -> Step:
    """Only copies a batch's bytes, from places that are known."""
    fields = TorchRing(agent, new_rows(agent, device, 1)).fields
    slots = torch.randint(len(fields["obs"]), (agent.sampled * agent.stack,), device=device)
    places = {name: slots if "obs" in name else slots[: agent.sampled] for name in fields}
    return lambda: {name: values.index_select(0, places[name]) for name, values in fields.items()}


def warm(step: Step) -> Step:
    step()
    return step


def compiled(step: Step) -> Step:
    return warm(torch.compile(warm(step), fullgraph=True, dynamic=False))


def captured(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    warm(step)
    with torch.cuda.graph(graph):
        step()
    return lambda held=step: graph.replay()  # a graph holds addresses, and no buffer


def contenders(agent: Agent, device: str) -> dict[str, tuple[set[str], Callable[[], Step]]]:
    """By title, the checks that each relies on, and what builds its step."""
    plain, triton = partial(ours, agent, device), partial(ours, agent, device, backend="triton")
    by_hand, once_compiled = partial(ring, agent, device), cache(lambda: compiled(plain()))
    found: dict[str, tuple[set[str], Callable[[], Step]]] = {
        "bare gather": (set(), partial(gather, agent, device)),
        "torch ring": (set(), by_hand),
        "torch ring, captured": ({"cuda"}, lambda: captured(by_hand())),
        "rlblocks": ({"torch"}, plain),
        "rlblocks, captured": ({"cuda", "torch", "graphs"}, lambda: captured(plain())),
        "rlblocks, from the host": ({"torch"}, partial(ours, agent, "cpu", deliver_to=device)),
    }
    if agent.prioritized:  # Triton's kernels are those of the sum tree
        found["Triton"] = {"cuda", "triton"}, triton
        found["Triton, captured"] = {"cuda", "triton", "graphs"}, lambda: captured(triton())
    return found | {
        "rlblocks, compiled": ({"compiled"}, once_compiled),
        "rlblocks, compiled and captured": (
            {"cuda", "compiled", "graphs"},
            lambda: captured(once_compiled()),
        ),
    }


def stand_in() -> Any:
    return importlib.import_module("tests.cuda_stand_in.values")


def launches(step: Step, steps: int = 64) -> int:
    """Kernels, copies and fills in a step on CUDA, on average and rounded."""
    if STAND_IN:
        counter = stand_in().launches
        before = counter.value
        for _ in range(steps):
            step()
        return round((counter.value - before) / steps)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    on_gpu = [each for each in profile.events() if each.device_type.name == "CUDA"]
    return round(len(on_gpu) / steps)
