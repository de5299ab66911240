"""An agent with its buffer: everything that the runner calls on the two."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch

from rlblocks.experiments.agent import as_array
from rlblocks.experiments.agents.batches import find_field
from rlblocks.experiments.plan import Run
from rlblocks.experiments.recipes import Recipe
from rlblocks.experiments.rollout import FIELDS, Rollout


class Learner:
    """A run's agent and buffer. `steps` counts the transitions stored.

    Where boundaries are hidden, neither learns which task is on, or that it ends. A reference
    from scratch sees its stages as one. Raises ValueError or TypeError for parts that do not fit.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._hidden = run, run.experiment.boundaries == "hidden"
        with run.experiment.distinct_tasks()[0].make() as env:
            self._spaces = env.observation_space, env.action_space
        self.steps, self.batch_size = 0, run.method.batch_size(run.experiment.batch_size)
        self._stages: list[tuple[int, int]] = []  # the first step and the task of each
        self._build_agent(run.seed)
        self._build_buffer(run.seed)

    def _offers(self, seed: int) -> dict[str, Any]:
        experiment = self._run.experiment
        offers: dict[str, Any] = {"seed": seed, "total_steps": experiment.total_steps}
        return offers | ({} if experiment.device == "cpu" else {"device": experiment.device})

    def _build_agent(self, seed: int) -> None:
        experiment, name = self._run.experiment, self._run.method.name
        recipe = self._run.method.agent(experiment.agent, experiment.boundaries)
        if "envs" in recipe.options:
            raise ValueError(f"{name}: envs is a setting of the experiment, not of its agent")
        if experiment.envs > 1 and not recipe.takes("envs"):
            raise ValueError(
                f"{name}: the agent {recipe.name} has no argument envs, so it explores one "
                f"environment at a time: set envs = 1, not {experiment.envs}"
            )
        self.agent = recipe.build(*self._spaces, envs=experiment.envs, **self._offers(seed))
        self._update_takes = _update_parameters(self.agent)
        learns = [] if self._update_takes else ["learn"]
        _require(self.agent, f"agent {recipe.name!r}", "explore", "act", *learns)
        if self._hidden and (option := getattr(self.agent, "needs_boundaries", None)):
            raise ValueError(
                f"{name}: {option} acts when a stage ends, which hidden boundaries keep from the "
                'agent: set boundaries = "known"'
            )

    def _build_buffer(self, seed: int) -> None:
        recipe, name = self._run.method.buffer, self._run.method.name
        offers, gamma = self._offers(seed), getattr(self.agent, "gamma", None)
        if gamma is not None and recipe.options.get("gamma") not in (None, gamma):
            raise ValueError(
                f"{name}: the buffer has gamma = {recipe.options['gamma']} and the agent {gamma}: "
                "give both the same"
            )
        if readers := getattr(self.agent, "needed_readers", None):
            if not recipe.takes("readers"):
                raise ValueError(
                    f"{name}: the agent needs {readers}, so the buffer's function must take "
                    "readers and pass them on"
                )
            readers = [*readers, *recipe.options.get("readers", ())]
            recipe = attrs.evolve(recipe, options=recipe.options | {"readers": readers})
        self.buffer = _build_buffer(recipe, self._run.capacity, agent=self.agent, **offers)
        adds = "add or extend" if self._run.experiment.envs == 1 else "extend"
        _require(self.buffer, f"buffer {name!r}", adds, "sample", "update_items")

    def start_stage(self, task: int) -> None:
        if self._stages and self._run.is_reference:
            return
        if self._stages and (resets := self._run.method.rule.resets):
            seed = int(np.random.default_rng([self._run.seed, len(self._stages)]).integers(2**32))
            self._build_agent(seed)
            if "buffer" in resets:
                self._build_buffer(seed)
        self._stages.append((self.steps, task))
        self._tell("start_stage")

    def end_stage(self) -> None:
        if hasattr(self.buffer, "end_episode"):
            self.buffer.end_episode()
        if not self._run.is_reference or self.steps == self._run.experiment.total_steps:
            self._tell("end_stage")

    def _tell(self, hook: str) -> None:
        if not self._hidden and callable(getattr(self.agent, hook, None)):
            getattr(self.agent, hook)(self._stages[-1][1], self.buffer)

    def play(self, rollout: Rollout, steps: int, learn: bool = True) -> None:
        """Takes and stores `steps` steps, with the updates that fall due."""
        experiment, end = self._run.experiment, self.steps + steps
        while self.steps < end:
            before, obs = self.steps, rollout.observe(min(experiment.envs, end - self.steps))
            step = before - (0 if self._hidden else self._stages[-1][0])
            if experiment.envs == 1:
                self._store_one(rollout.step([_finite(self.agent.explore(obs[0], step))])[0])
            else:
                actions: Any = _finite(as_array(self.agent.explore(np.array(obs), step)))
                if actions.shape[:1] != (len(obs),):
                    raise ValueError(f"explore must give an action for each of {len(obs)} envs")
                self._store_several(rollout.step(actions))
            self.steps += len(obs)
            every, first = experiment.update_every, max(before, experiment.learning_starts - 1)
            due = max(0, self.steps // every - first // every) if learn else 0
            for _ in range(due * experiment.gradient_steps):
                self.update(self.batch_size)

    def _store_one(self, values: tuple[Any, ...]) -> None:
        row = self._annotated(dict(zip(FIELDS, values, strict=True)), self._stages[-1][1])
        if hasattr(self.buffer, "add"):
            self.buffer.add(row)
        else:
            self.buffer.extend({name: torch.as_tensor(value)[None] for name, value in row.items()})

    def _store_several(self, steps: list[tuple[Any, ...]]) -> None:
        rows = dict(zip(FIELDS, map(np.array, zip(*steps, strict=True)), strict=True))
        rows = self._annotated(rows, np.full(len(steps), self._stages[-1][1]))
        self.buffer.extend(rows, streams=np.arange(len(steps)))

    def _annotated(self, row: dict[str, Any], task: Any) -> dict[str, Any]:
        row |= {} if self._hidden else {"task": task}
        fields = self.agent.annotate(row) if hasattr(self.agent, "annotate") else None
        if not isinstance(fields, Mapping | None):
            raise TypeError(f"annotate must return a dict of fields, got {type(fields).__name__}")
        return row | dict(fields or {})

    def update(self, batch_size: int) -> bool:
        """One update. False if the buffer ranks by TD errors, and the agent gave none."""
        buffer = self.buffer
        if hasattr(buffer, "can_sample") and not buffer.can_sample(1):
            return True
        if self._update_takes:
            size = {"batch_size": batch_size} if "batch_size" in self._update_takes else {}
            self.agent.update(buffer, **size)
            return True
        batch = buffer.sample(batch_size)
        feedback = self.agent.learn(batch)
        if not isinstance(feedback, Mapping | None):
            feedback = {"surprise": abs(feedback)}
        values = dict(feedback or {})
        is_served = "surprise" in values or "surprise" not in getattr(buffer, "columns", ())
        if "surprise" in values:
            require_finite("the TD errors", values["surprise"])
            if "surprise" not in getattr(buffer, "columns", ["surprise"]):
                del values["surprise"]
        if values and (ids := find_field(batch, "ids")) is not None:
            buffer.update_items(ids, values)
        return is_served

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


def _finite(action: Any) -> Any:
    if isinstance(action, float | np.floating | np.ndarray | torch.Tensor):
        require_finite("the actions", action)
    return action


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
