"""The settings of an experiment."""

import importlib.metadata
import inspect
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import attrs
import torch

from rlblocks.experiments.fingerprint import SCHEME, fingerprint
from rlblocks.experiments.methods import Method, parse_agent, parse_buffer
from rlblocks.experiments.names import count, count_field, unknown
from rlblocks.experiments.recipes import Recipe
from rlblocks.experiments.tasks import Task

_PACKAGES = ("rlblocks", "torch", "numpy", "gymnasium", "minigrid")
_MOST_LISTED = 100_000  # stages, seeds, or points of a curve
_DEFAULT_BUFFERS = ("fifo", "reservoir")
_COUNTS = """repeats batch_size learning_starts update_every evaluation_episodes curve_points
    curve_episodes"""
# Results show these only where they are set, so that those without them stay in format 1.
_OPTIONAL = ("score", "boundaries", "device", "gradient_steps")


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


def _is_one(values: Any) -> bool:
    return isinstance(values, str | Mapping) or not isinstance(values, Iterable)


def _listed(values: Any, name: str, may_be_empty: bool = False) -> tuple[Any, ...]:
    values = (values,) if _is_one(values) else tuple(islice(values, _MOST_LISTED + 1))
    if not (values or may_be_empty):
        raise ValueError(f"{name} must not be empty")
    if len(values) > _MOST_LISTED:
        raise ValueError(f"{name} must list at most {_MOST_LISTED:,}")
    return values


def _tasks(specs: Any) -> tuple[Task, ...]:
    specs = _listed(specs, "tasks")
    for spec in specs:
        if not isinstance(spec, Task | Mapping):
            raise TypeError(f"each task must be a Task or a table with env and steps, got {spec!r}")
    return tuple(spec if isinstance(spec, Task) else from_table(Task, spec) for spec in specs)


class _Unchosen(tuple[Recipe, ...]):
    """The default buffers, which give way to `methods`."""


def _buffers(specs: Any) -> tuple[Recipe, ...]:
    is_default = specs is _DEFAULT_BUFFERS or isinstance(specs, _Unchosen)
    return (_Unchosen if is_default else tuple)(map(parse_buffer, _listed(specs, "buffers", True)))


def _methods(specs: Any) -> tuple[Method, ...]:
    return () if specs == () else tuple(map(Method.parse, _listed(specs, "methods")))


def _seeds(seeds: Any) -> tuple[int, ...]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):  # 5 might mean five seeds
        raise TypeError(f"seeds must be a list, such as [0, 1, 2], got {seeds!r}")
    listed = _listed(seeds, "seeds")
    return tuple(dict.fromkeys(count(seed, "each seed", 0, 2**64 - 1) for seed in listed))


def _capacity(rows: Any) -> Any:
    if _is_one(rows):
        return count(rows, "capacity")
    return tuple(dict.fromkeys(count(each, "capacity") for each in _listed(rows, "capacity")))


def _score(score: Any) -> str:
    names_key = isinstance(score, str) and score.startswith("info:") and score[5:].strip()
    if not (names_key or score in ("success", "return")):
        raise unknown("score", score, ["success", "return", "info:success"])
    return f"info:{score[5:].strip()}" if names_key else score


def _boundaries(boundaries: Any) -> str:
    if boundaries not in ("known", "hidden"):
        raise unknown("boundaries", boundaries, ["known", "hidden"])
    return boundaries


def _device(device: Any) -> str:
    try:
        torch.empty(0, device=torch.device(device))
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the device {device!r} cannot be used: {reason}") from None
    return str(torch.device(device))


@attrs.frozen(kw_only=True)
class Experiment:
    """Trains each method on `tasks` in order, `repeats` times over, for each seed and capacity.

    A buffer or an agent is a built-in name, "module:function", a callable, or a mapping of `use`
    (one of those), an optional `name`, and options. A method is a buffer, which gets `agent`, or a
    mapping of `name`, `agent` and `buffer`. Raises ValueError or TypeError for a bad setting, with
    the nearest match for a misspelt name.
    """

    tasks: tuple[Task, ...] = attrs.field(converter=_tasks)
    buffers: tuple[Recipe, ...] = attrs.field(default=_DEFAULT_BUFFERS, converter=_buffers)
    seeds: tuple[int, ...] = attrs.field(default=(0,), converter=_seeds)
    agent: Recipe = attrs.field(default=parse_agent("double_dqn"), converter=parse_agent)
    capacity: Any = attrs.field(default=2000, converter=_capacity)  # an int, or a tuple of them
    repeats: int = count_field(default=1, maximum=_MOST_LISTED)
    batch_size: int = count_field(default=64, maximum=2**20)
    learning_starts: int = count_field(default=200, minimum=0)
    update_every: int = count_field(default=2)
    evaluation_episodes: int = count_field(default=100, maximum=10**6)
    curve_points: int = count_field(default=5, maximum=_MOST_LISTED)
    curve_episodes: int = count_field(default=20, maximum=10**6)
    forward_transfer: bool = attrs.field(default=True)
    scratch_buffer: Recipe = attrs.field(default=parse_buffer("fifo"), converter=parse_buffer)
    methods: tuple[Method, ...] = attrs.field(default=(), converter=_methods)
    score: str = attrs.field(default="success", converter=_score)
    boundaries: str = attrs.field(default="known", converter=_boundaries)
    device: str = attrs.field(default="cpu", converter=_device)
    gradient_steps: int = count_field(default=1, maximum=_MOST_LISTED)

    def __attrs_post_init__(self) -> None:
        if not isinstance(flag := self.forward_transfer, bool):
            raise TypeError(f"forward_transfer must be true or false, got {flag!r}")
        if not any(task.train for task in self.tasks):
            raise ValueError("every task has train = false: at least one must be trained on")
        if (stages := self.repeats * len(self.tasks)) > _MOST_LISTED:
            raise ValueError(
                f"repeats times tasks must be at most {_MOST_LISTED:,}, got {stages:,}"
            )
        names = [method.name for method in compared(self)]
        if not names:
            raise ValueError("buffers must not be empty")
        for name in names:
            if names.count(name) > 1:
                kind = "methods" if self.methods else "buffers"
                raise ValueError(f"two {kind} are called {name!r}: give each its own 'name'")

    def stages(self) -> list[tuple[int, int]]:
        """(task index, steps) for each stage of training. A task that returns keeps its index."""
        pairs = zip(self._indices(), self.tasks, strict=True)
        return [(index, task.steps) for index, task in pairs if task.train] * self.repeats

    def distinct_tasks(self) -> list[Task]:
        """The tasks by index, with those that are only evaluated."""
        indices = self._indices()
        return [self.tasks[indices.index(index)] for index in range(max(indices) + 1)]

    def _indices(self) -> list[int]:
        found: dict[str, int] = {}
        return [found.setdefault(_sorted_text(_identity(task)), len(found)) for task in self.tasks]

    def from_scratch(self, task: int) -> "Experiment":
        """The first stage of a task alone: the reference for forward transfer."""
        tasks, buffers = [self.distinct_tasks()[task]], [self.scratch_buffer]
        return attrs.evolve(self, tasks=tasks, buffers=buffers, methods=(), repeats=1)

    @property
    def total_steps(self) -> int:
        """The environment steps of one run."""
        return self.repeats * sum(task.steps for task in self.tasks if task.train)

    def settings(self) -> dict[str, Any]:
        """Everything but the seed that decides a run's numbers, as plain data."""
        fields = attrs.fields_dict(Experiment)
        chosen = [name for name in _OPTIONAL if getattr(self, name) != fields[name].default]
        return {
            "tasks": [_identity(task) for task in self.distinct_tasks()],
            "stages": [{"task": index, "steps": steps} for index, steps in self.stages()],
            "capacity": fingerprint(self.capacity),
            **{name: getattr(self, name) for name in (*_COUNTS.split(), *chosen)},
            "agent": _describe(self.agent),
            "scratch_buffer": _describe(self.scratch_buffer),
            "buffers": {method.name: self._describe_method(method) for method in compared(self)},
            "versions": {name: _version(name) for name in _PACKAGES},
            "fingerprints": SCHEME,
        }

    def _describe_method(self, method: Method) -> dict[str, Any]:
        agent, usual = _describe(method.agent(self.agent)), _describe(self.agent)
        return _describe(method.buffer) | ({} if agent == usual else {"agent": agent})


def compared(experiment: Experiment) -> list[Method]:
    """The methods that an experiment runs: its `buffers`, then its `methods`."""
    gives_way = experiment.methods and isinstance(experiment.buffers, _Unchosen)
    return [*map(Method.of_buffer, () if gives_way else experiment.buffers), *experiment.methods]


def _identity(task: Task) -> dict[str, Any]:
    shown = {key: getattr(task, key) for key in ("options", "max_steps", "solved_at")}
    shown |= {key: getattr(task, key) for key in ("drift", "view", "planes") if getattr(task, key)}
    shown |= {} if task.train else {"train": False}
    return fingerprint({"name": task.label, "env": task.source, **shown})


def _sorted_text(identity: Any) -> str:
    """Equal for equal plain data, whatever the order of its keys."""
    if isinstance(identity, dict):
        return repr(sorted((key, _sorted_text(value)) for key, value in identity.items()))
    if isinstance(identity, list):
        return repr([_sorted_text(value) for value in identity])
    return repr(int(identity) if isinstance(identity, float) and identity % 1 == 0 else identity)


def _describe(recipe: Recipe) -> dict[str, Any]:
    parameters = inspect.signature(recipe.factory).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    defaults.pop("seed", None)
    options = {**defaults, **recipe.options}
    at_default = [k for k, v in defaults.items() if fingerprint(v) == fingerprint(options[k])]
    return fingerprint({"use": recipe.factory, "options": options, "at_default": at_default})


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
