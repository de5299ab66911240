"""Agents that share a row, and whose rewards and flags come as dicts by agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_EVERYONE = "__all__"  # RLlib's


class Team:
    """Turns the dicts into a last axis `[agents]`, with which a buffer sums returns by agent.

    An agent that has left the dicts keeps its last flags, observation and action, and earns 0.
    """

    def __init__(self, env: Any) -> None:
        self._agents = list(getattr(env, "possible_agents", None) or ())
        self.reset()

    def reset(self) -> None:
        self._terminated: dict[Any, Any] = {}
        self._truncated: dict[Any, Any] = {}
        self._action: dict[Any, Any] = {}

    def joined(self, reward: Any, terminated: Any, truncated: Any) -> tuple[Any, Any, Any]:
        """Each is a dict by agent, or one value for all."""
        dicts = [each for each in (terminated, truncated, reward) if isinstance(each, Mapping)]
        named = list(dict.fromkeys(key for each in dicts for key in each if key != _EVERYONE))
        self._agents = self._agents or named
        if not self._agents or set(named) - set(self._agents):
            raise ValueError(
                f"the rewards and flags name the agents {named}, but those known are "
                f"{self._agents}; list all in the environment's possible_agents"
            )
        self._terminated |= self._by_agent(terminated)
        self._truncated |= self._by_agent(truncated)
        parts = self._by_agent(reward), self._terminated, self._truncated
        reward, terminated, truncated = map(self._stacked, parts)
        return reward, terminated, truncated

    def completed(self, before: Any, obs: Any, action: Any) -> tuple[Any, Any]:
        """`obs` and `action` with the entries of agents that have left."""
        if self._is_by_agent(obs) and self._is_by_agent(before):
            obs = {**before, **obs}
        if self._is_by_agent(action):
            action = self._action = {**self._action, **action}
        return obs, action

    def _is_by_agent(self, value: Any) -> bool:
        return isinstance(value, Mapping) and value.keys() <= set(self._agents)

    def _by_agent(self, value: Any) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            return dict.fromkeys(self._agents, value)
        return dict.fromkeys(self._agents, True) if value.get(_EVERYONE) else dict(value)

    def _stacked(self, values: dict[Any, Any]) -> Any:
        columns = [values.get(agent, False) for agent in self._agents]
        if (model := next(filter(torch.is_tensor, columns), None)) is None:
            return np.stack(np.broadcast_arrays(*columns), axis=-1)
        tensors = [torch.as_tensor(each, device=model.device) for each in columns]
        return torch.stack(torch.broadcast_tensors(*tensors), dim=-1)
