"""A method, which is an agent and a buffer: the unit that an experiment compares."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from rlblocks import presets
from rlblocks.experiments.agent import BUILT_IN_AGENTS
from rlblocks.experiments.buffers import built_in_buffers, rehearsal
from rlblocks.experiments.names import count, unknown
from rlblocks.experiments.recipes import Recipe

LARGEST_BATCH = 2**20
_KEYS = ("name", "use", "agent", "buffer", "batch_size")


@attrs.frozen
class _Rule:
    """What a built-in method is, beyond its buffer."""

    buffer: Callable[..., Any] = presets.fifo
    agent: dict[str, Any] = attrs.field(factory=dict)  # options
    agent_if_hidden: dict[str, Any] | None = None  # in their place, where boundaries are hidden
    if_offered: dict[str, Any] = attrs.field(factory=dict)  # join `agent` where it takes them
    batches: int = 1  # 2: a batch of new transitions, and as many from the long-term memory
    resets: tuple[str, ...] = ()  # what is built anew for each stage


_RULES = {
    "lifelong": _Rule(
        rehearsal,
        {"frozen_anchor": 3.0, "average_rate": 0.01},
        {"anchor": 0.25, "average_rate": 0.01},
        {"specialist": True, "policy_cloning": 1.0},
        batches=2,
    ),
    "clear": _Rule(
        rehearsal, {"anchor": 0.1, "anchor_rate": 0.0, "policy_cloning": 1.0}, batches=2
    ),
    "ewc": _Rule(agent={"consolidate": "ewc"}),
    "agem": _Rule(agent={"consolidate": "agem"}),
    "reset": _Rule(resets=("agent", "buffer")),
    "reset_replay": _Rule(rehearsal, batches=2, resets=("agent",)),
}


def built_in_methods() -> dict[str, Any]:
    """The buffer of every method that has a name."""
    return built_in_buffers() | {name: rule.buffer for name, rule in _RULES.items()}


@attrs.frozen
class Method:
    """`buffer` with the agent `own_agent`, or else the experiment's.

    The options of the built-in `rule`, and then `agent_options`, are laid over that agent's.
    """

    name: str
    buffer: Recipe
    own_agent: Recipe | None = None
    agent_options: dict[str, Any] = attrs.field(factory=dict)
    own_batch_size: int | None = None
    rule: _Rule = _Rule()

    @classmethod
    def parse(cls, spec: Any) -> "Method":
        """Takes whatever names a buffer, or a table of name, agent, batch_size, buffer or use."""
        if isinstance(spec, Method):
            return spec
        if not (isinstance(spec, Mapping) and spec.keys() & {"agent", "buffer", "batch_size"}):
            buffer = parse_buffer(spec)
            return cls(buffer.name, buffer, rule=_RULES.get(buffer.key, _Rule()))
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
        agent, changes = spec.get("agent", {}), dict[str, Any]()
        if "batch_size" in spec:
            changes["own_batch_size"] = count("batch_size", spec["batch_size"], 1, LARGEST_BATCH)
        if is_only_options(agent):
            changes["agent_options"] = method.agent_options | dict(agent)
        else:
            changes["own_agent"] = parse_agent(agent)
        return attrs.evolve(method, name=str(spec.get("name") or method.name), **changes)

    def has_other_agent(self, default: Recipe) -> bool:
        """Whether its agent differs from `default` by more than options."""
        return self.own_agent is not None and self.own_agent.factory is not default.factory

    def batch_size(self, usual: int) -> int:
        return self.own_batch_size or usual * self.rule.batches

    def agent(self, default: Recipe, boundaries: str) -> Recipe:
        """Its agent, given the experiment's. Raises ValueError if that cannot do its part."""
        agent, needed = self.own_agent or default, self.rule.agent
        needed = needed | {k: v for k, v in self.rule.if_offered.items() if agent.takes(k)}
        if boundaries == "hidden":
            needed = self.rule.agent_if_hidden or needed
            if self.rule.resets:
                raise ValueError(f'{self.name} resets at each stage: set boundaries = "known"')
        if lacking := [key for key in needed if not agent.takes(key)]:
            raise ValueError(
                f"{self.name} needs an agent with the option {lacking[0]!r}, which {agent.name} "
                "lacks; to run a buffer alone, give the method as { name = ..., buffer = ... }"
            )
        options = {} if self.has_other_agent(default) else default.options
        own = self.own_agent.options if self.own_agent else {}
        return attrs.evolve(agent, options=options | needed | own | self.agent_options)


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
