"""A method, which is an agent and a buffer: the unit that an experiment compares."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import attrs

from rlblocks.experiments.agent import BUILT_IN_AGENTS
from rlblocks.experiments.buffers import built_in_buffers
from rlblocks.experiments.names import unknown
from rlblocks.experiments.recipes import Recipe

_KEYS = ("name", "use", "agent", "buffer")
_SCARCE = 1000  # transitions: fewer cannot pin down what an earlier task taught


@attrs.frozen
class _Combination:
    """A built-in method that is more than a buffer. The rest are options of the agent."""

    buffer: str
    needs: dict[str, Any] = attrs.field(factory=dict)
    if_offered: dict[str, Any] = attrs.field(factory=dict)
    if_scarce: dict[str, Any] = attrs.field(factory=dict)


_COMBINED = {
    "lifelong": _Combination("lifelong", {"anchor": 0.25}, {"floor": True}, {"frozen_anchor": 1.0}),
    "ewc": _Combination("fifo", {"consolidate": "ewc"}),
    "agem": _Combination("fifo", {"consolidate": "agem"}),
}


def built_in_methods() -> dict[str, Any]:
    """The buffer of every method that has a name."""
    buffers = built_in_buffers()
    return buffers | {name: buffers[each.buffer] for name, each in _COMBINED.items()}


@attrs.frozen
class Method:
    """`buffer` with the agent `own_agent`, or else the experiment's.

    The options of the built-in method `base`, and then `agent_options`, are laid over that agent's.
    """

    name: str
    buffer: Recipe
    own_agent: Recipe | None = None
    agent_options: dict[str, Any] = attrs.field(factory=dict)
    base: _Combination = _Combination("")

    @classmethod
    def parse(cls, spec: Any) -> "Method":
        """Takes whatever names a buffer, or a table of name, agent, and buffer or use."""
        if isinstance(spec, Method):
            return spec
        if not (isinstance(spec, Mapping) and spec.keys() & {"agent", "buffer"}):
            return cls.of_buffer(parse_buffer(spec))
        for key in spec:
            if key not in _KEYS:
                raise unknown("method key", key, _KEYS)
        if "buffer" in spec and "use" in spec:
            raise ValueError("a method takes 'buffer' or 'use', not both")
        if "buffer" in spec:
            buffer = Recipe.parse(spec["buffer"], "buffer", built_in_buffers())
            method = cls(buffer.name, buffer)
        else:
            named = str(spec.get("name")) in built_in_methods()
            method = cls.parse(spec.get("use", spec["name"] if named else "fifo"))
        agent, name = spec.get("agent", {}), str(spec.get("name") or method.name)
        if is_only_options(agent):
            return attrs.evolve(method, name=name, agent_options=dict(agent))
        return attrs.evolve(method, name=name, own_agent=parse_agent(agent))

    @classmethod
    def of_buffer(cls, buffer: Recipe) -> "Method":
        """The method that a buffer's name stands for."""
        return cls(buffer.name, buffer, base=_COMBINED.get(buffer.key, _Combination("")))

    def has_other_agent(self, default: Recipe) -> bool:
        """Whether its agent differs from `default` by more than options."""
        return self.own_agent is not None and self.own_agent.factory is not default.factory

    def agent(self, default: Recipe, capacity: int = _SCARCE) -> Recipe:
        """Its agent at this capacity, in an experiment whose agent is `default`."""
        agent = self.own_agent or default
        takes = inspect.signature(agent.factory).parameters
        options = {} if self.has_other_agent(default) else dict(default.options)
        wanted = self.base.needs | self.base.if_offered
        wanted |= self.base.if_scarce if capacity < _SCARCE else {}
        options |= {key: value for key, value in wanted.items() if key in takes}
        options |= self.own_agent.options if self.own_agent else self.agent_options
        return attrs.evolve(agent, options=options)

    def check_agent(self, default: Recipe) -> None:
        """Refuses or warns if the agent cannot do its part of a built-in method."""
        agent = self.agent(default)
        if lacking := [key for key in self.base.needs if key not in agent.options]:
            message = f"{self.name} needs an agent with the option {lacking[0]!r}"
            if self.buffer.key not in built_in_buffers():
                raise ValueError(f"{message}, which {agent.name} lacks")
            warnings.warn(f"{message}: {agent.name} goes without", stacklevel=2)


def parse_buffer(spec: Any) -> Recipe:
    """A buffer, or a built-in method with its buffer's options."""
    return Recipe.parse(spec, "buffer", built_in_methods())


def is_only_options(agent: Any) -> bool:
    """Whether `agent` is a table that names no agent, and so changes the one at hand."""
    return isinstance(agent, Mapping) and not agent.keys() & {"use", "name"}


def parse_agent(spec: Any) -> Recipe:
    """An agent; a table of options alone is for the default one."""
    if isinstance(spec, Mapping) and "name" not in spec:
        spec = {"use": "double_dqn", **spec}
    return Recipe.parse(spec, "agent", BUILT_IN_AGENTS)
