"""The settings of an experiment."""

import importlib.metadata
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from rlblocks.experiments.agent import DoubleDQN
from rlblocks.experiments.buffers import built_in_buffers
from rlblocks.experiments.fingerprint import fingerprint
from rlblocks.experiments.names import count, count_field, unknown
from rlblocks.experiments.recipes import Recipe
from rlblocks.experiments.tasks import Task

_PACKAGES = ("rlblocks", "torch", "numpy", "gymnasium", "minigrid")


def from_table(kind: type, table: Mapping[str, Any]) -> Any:
    """`kind(**table)`, with a ValueError for a misspelt or missing key."""
    fields = {field.name: field for field in attrs.fields(kind) if field.init}
    where = f"{kind.__name__.lower()} key"
    for key in table:
        if key not in fields:
            if key in attrs.fields_dict(Experiment):
                raise ValueError(f"{key!r} is not a {where}: move it above the first [section]")
            raise unknown(where, key, fields)
    for name, field in fields.items():
        if field.default is attrs.NOTHING and name not in table:
            raise ValueError(f"the {where} {name!r} is missing")
    return kind(**table)


def _listed(values: Any, name: str) -> tuple[Any, ...]:
    is_one = isinstance(values, str | Mapping) or not isinstance(values, Iterable)
    values = (values,) if is_one else tuple(values)
    if not values:
        raise ValueError(f"{name} must not be empty")
    return values


def _tasks(specs: Any) -> tuple[Task, ...]:
    specs = _listed(specs, "tasks")
    for spec in specs:
        if not isinstance(spec, Task | Mapping):
            raise TypeError(f"each task must be a Task or a table with env and steps, got {spec!r}")
    return tuple(spec if isinstance(spec, Task) else from_table(Task, spec) for spec in specs)


def _buffer(spec: Any) -> Recipe:
    return Recipe.parse(spec, "buffer", built_in_buffers())


def _buffers(specs: Any) -> tuple[Recipe, ...]:
    recipes = tuple(map(_buffer, _listed(specs, "buffers")))
    names = [recipe.name for recipe in recipes]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two buffers are called {name!r}: give each its own 'name'")
    return recipes


def _seeds(seeds: Any) -> tuple[int, ...]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):  # 5 might mean five seeds
        raise TypeError(f"seeds must be a list, such as [0, 1, 2], got {seeds!r}")
    return tuple(dict.fromkeys(count(seed, "each seed", 0) for seed in _listed(seeds, "seeds")))


def _agent(spec: Any) -> Recipe:
    if isinstance(spec, Mapping) and "name" not in spec:
        spec = {"use": "double_dqn", **spec}
    return Recipe.parse(spec, "agent", {"double_dqn": DoubleDQN})


@attrs.frozen(kw_only=True)
class Experiment:
    """Trains one agent for each buffer and seed on `tasks` in order, `repeats` times over.

    A buffer or an agent is a built-in name, "module:function", a callable, or a mapping of `use`
    (one of those), an optional `name`, and options. Raises ValueError or TypeError for a bad
    setting, with the nearest match for a misspelt name.
    """

    tasks: tuple[Task, ...] = attrs.field(converter=_tasks)
    buffers: tuple[Recipe, ...] = attrs.field(default=("fifo", "reservoir"), converter=_buffers)
    seeds: tuple[int, ...] = attrs.field(default=(0,), converter=_seeds)
    agent: Recipe = attrs.field(default=_agent("double_dqn"), converter=_agent)
    capacity: int = count_field(default=2000)
    repeats: int = count_field(default=1)
    batch_size: int = count_field(default=64)
    learning_starts: int = count_field(default=200, minimum=0)
    update_every: int = count_field(default=2)
    evaluation_episodes: int = count_field(default=100)
    curve_points: int = count_field(default=5)
    curve_episodes: int = count_field(default=20)
    forward_transfer: bool = attrs.field(default=True)
    scratch_buffer: Recipe = attrs.field(default=_buffer("fifo"), converter=_buffer)

    @forward_transfer.validator
    def _check_flag(self, _: Any, value: Any) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"forward_transfer must be true or false, got {value!r}")

    def stages(self) -> list[tuple[int, int]]:
        """(task index, steps) for each stage of training. A task that returns keeps its index."""
        identities = [_identity(task) for task in self.tasks]
        distinct = [item for i, item in enumerate(identities) if item not in identities[:i]]
        indices = [distinct.index(item) for item in identities]
        return [(i, task.steps) for i, task in zip(indices, self.tasks, strict=True)] * self.repeats

    def distinct_tasks(self) -> list[Task]:
        """The tasks by index."""
        indices = [index for index, _ in self.stages()]
        return [self.tasks[indices.index(index)] for index in range(max(indices) + 1)]

    def from_scratch(self, task: int) -> "Experiment":
        """The first stage of a task alone: the reference for forward transfer."""
        tasks, buffers = [self.distinct_tasks()[task]], [self.scratch_buffer]
        return attrs.evolve(self, tasks=tasks, buffers=buffers, repeats=1)

    @property
    def total_steps(self) -> int:
        """The environment steps of one run."""
        return self.repeats * sum(task.steps for task in self.tasks)

    def settings(self) -> dict[str, Any]:
        """Everything but the seed that decides a run's numbers, as plain data."""
        plain = attrs.asdict(self, filter=lambda _, value: type(value) is int, recurse=False)
        return {
            "tasks": [_identity(task) for task in self.distinct_tasks()],
            "stages": [{"task": index, "steps": steps} for index, steps in self.stages()],
            **plain,
            "agent": _describe(self.agent),
            "scratch_buffer": _describe(self.scratch_buffer),
            "buffers": {recipe.name: _describe(recipe) for recipe in self.buffers},
            "versions": {name: _version(name) for name in _PACKAGES},
        }


def _identity(task: Task) -> dict[str, Any]:
    shown = {key: getattr(task, key) for key in ("options", "max_steps", "solved_at")}
    return fingerprint({"name": task.label, "env": task.source, **shown})


def _describe(recipe: Recipe) -> dict[str, Any]:
    parameters = inspect.signature(recipe.factory).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    defaults.pop("seed", None)
    return fingerprint({"use": recipe.factory, "options": {**defaults, **recipe.options}})


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
