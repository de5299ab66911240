"""Rewards and flags that come as dicts by agent."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch


def with_axis_of_agents(data: Any, terminated: str, others: Iterable[Any], axis: int) -> Any:
    """If `terminated` is a dict, stacks it and the `others` that are, in the order of the names.

    Raises `ValueError` unless they name the same agents.
    """
    if not (isinstance(data, Mapping) and isinstance(flags := data.get(terminated, None), Mapping)):
        return data
    agents, stacked = sorted(flags.keys(), key=_in_order), {}
    for name in terminated, *others:
        if not isinstance(by_agent := data.get(name, None) if name else None, Mapping):
            continue
        if set(by_agent.keys()) != set(agents):
            raise ValueError(
                f"{terminated!r} names the agents {agents}, but {name!r} {list(by_agent.keys())}"
            )
        parts = [by_agent[agent] for agent in agents]
        try:
            is_torch = all(map(torch.is_tensor, parts))
            stacked[name] = torch.stack(parts, axis) if is_torch else np.stack(parts, axis)
        except (ValueError, IndexError, RuntimeError) as error:
            raise ValueError(f"field {name!r} needs one shape for all agents: {error}") from None
    return dict(data.items()) | stacked


def _in_order(agent: Any) -> str:
    """So that "agent_2" comes before "agent_10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(agent))
