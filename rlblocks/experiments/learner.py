"""An agent with its buffer: everything that the runner calls on the two."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rlblocks.experiments.agents.batches import find_field
from rlblocks.experiments.experiment import Experiment, compared
from rlblocks.experiments.recipes import Recipe


class Learner:
    """The experiment's first method, built for `env`. `steps` counts the transitions stored.

    Where boundaries are hidden, neither agent nor buffer learns which task is on, or that it ends.
    """

    def __init__(self, experiment: Experiment, env: gym.Env, seed: int) -> None:
        method = compared(experiment)[0]
        offers: dict[str, Any] = {"seed": seed, "total_steps": experiment.total_steps}
        offers |= {} if experiment.device == "cpu" else {"device": experiment.device}
        recipe = method.agent(experiment.agent, experiment.capacity)
        self.agent = recipe.build(env.observation_space, env.action_space, **offers)
        self._update_takes = _update_parameters(self.agent)
        learns = [] if self._update_takes else ["learn"]
        _require(self.agent, f"agent {recipe.name!r}", "explore", "act", *learns)
        if readers := getattr(self.agent, "needed_readers", None):
            offers["readers"] = readers
        self.buffer = _build_buffer(method.buffer, experiment.capacity, agent=self.agent, **offers)
        _require(self.buffer, f"buffer {method.name!r}", "add or extend", "sample", "update_items")
        self._hidden = experiment.boundaries == "hidden"
        self.steps = 0
        self._stages: list[tuple[int, int]] = []  # the first step and the task of each

    def start_stage(self, task: int) -> None:
        self._stages.append((self.steps, task))
        self._tell("start_stage")

    def end_stage(self, tell: bool = True) -> None:
        if hasattr(self.buffer, "end_episode"):
            self.buffer.end_episode()
        if tell:
            self._tell("end_stage")

    def _tell(self, hook: str) -> None:
        if not self._hidden and callable(getattr(self.agent, hook, None)):
            getattr(self.agent, hook)(self._stages[-1][1], self.buffer)

    def explore(self, obs: np.ndarray) -> Any:
        action = self.agent.explore(obs, self.steps - (0 if self._hidden else self._stages[-1][0]))
        if isinstance(action, float | np.floating | np.ndarray | torch.Tensor):
            require_finite("the actions", action)
        return action

    def store(self, row: dict[str, Any]) -> None:
        if not self._hidden:
            row["task"] = self._stages[-1][1]
        if hasattr(self.agent, "annotate"):
            fields = self.agent.annotate(row)
            if not isinstance(fields, Mapping | None):
                raise TypeError(
                    f"annotate must return a dict of fields, got {type(fields).__name__}"
                )
            row.update(fields or {})
        if hasattr(self.buffer, "add"):
            self.buffer.add(row)
        else:
            self.buffer.extend({name: torch.as_tensor(value)[None] for name, value in row.items()})
        self.steps += 1

    def update(self, batch_size: int) -> None:
        buffer = self.buffer
        if hasattr(buffer, "can_sample") and not buffer.can_sample(1):
            return
        if self._update_takes:
            size = {"batch_size": batch_size} if "batch_size" in self._update_takes else {}
            self.agent.update(buffer, **size)
            return
        batch = buffer.sample(batch_size)
        feedback = self.agent.learn(batch)
        if feedback is None:
            return
        values = dict(feedback) if isinstance(feedback, Mapping) else {"surprise": abs(feedback)}
        if "surprise" in values:
            require_finite("the TD errors", values["surprise"])
            if "surprise" not in getattr(buffer, "columns", ["surprise"]):
                del values["surprise"]
        if values and (ids := find_field(batch, "ids")) is not None:
            buffer.update_items(ids, values)

    def rows_by_task(self, tasks: int) -> list[int] | None:
        """How many of the buffer's rows each task has; None if the buffer cannot show that."""
        buffer = self.buffer
        # Not `len`, which would miss a method that is forwarded through `__getattr__`.
        if self.steps == 0 or (hasattr(buffer, "__len__") and buffer.__len__() == 0):
            return [0] * tasks
        if self._hidden and hasattr(buffer, "table"):  # When a row arrived tells its task.
            arrivals = buffer.table.arrivals.cpu()
            starts, indices = torch.tensor(self._stages).T.contiguous()
            held = indices[torch.searchsorted(starts, arrivals[arrivals >= 0], right=True) - 1]
        else:
            held = find_field(buffer.contents(), "task") if hasattr(buffer, "contents") else None
        if held is None:
            return None
        return torch.as_tensor(held).flatten().long().bincount(minlength=tasks).tolist()


def require_finite(name: str, values: Any) -> None:
    """Raises FloatingPointError, which the runner records as a divergence."""
    values = values.detach().cpu().float().numpy() if isinstance(values, torch.Tensor) else values
    if not np.isfinite(values).all():
        raise FloatingPointError(f"{name} are not finite")


def is_divergence(error: Exception) -> bool:
    """Whether `error` is ours, or a buffer's, torch's or an environment's complaint about NaN."""
    complains = re.search(r"\bnans?\b|(not |non-?|be )finite", str(error), re.IGNORECASE)
    kinds = (ValueError, RuntimeError, AssertionError)
    return isinstance(error, FloatingPointError) or bool(isinstance(error, kinds) and complains)


def _update_parameters(agent: Any) -> list[str]:
    """Those of the hook `update`; none if that is only a helper of the agent's `learn`."""
    if not callable(getattr(agent, "update", None)):
        return []
    names = list(inspect.signature(agent.update).parameters)
    return names if not hasattr(agent, "learn") or names[:1] == ["buffer"] else []


def _build_buffer(recipe: Recipe, capacity: int, **offers: Any) -> Any:
    # The capacity goes first, under whatever name, unless the user has bound it already.
    first = next(iter(inspect.signature(recipe.factory).parameters.values()), None)
    by_position = first and first.kind < first.KEYWORD_ONLY and first.name not in recipe.options
    if by_position and first and first.name != "seed":
        return recipe.build(capacity, **offers)
    return recipe.build(capacity=capacity, **offers)


def _require(thing: Any, name: str, *methods: str) -> None:
    for method in methods:
        if not any(hasattr(thing, choice) for choice in method.split(" or ")):
            raise TypeError(f"{name} gave a {type(thing).__name__}, which has no method {method}")
