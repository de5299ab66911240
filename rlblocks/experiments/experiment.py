"""The settings of an experiment."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import attrs
import torch

from rlblocks.checks import flag, real_number, setting
from rlblocks.experiments.buffers import built_in_buffers
from rlblocks.experiments.fingerprint import fingerprint, own_code, versions
from rlblocks.experiments.methods import LARGEST_BATCH, Method, parse_agent
from rlblocks.experiments.names import count, import_callable, unknown
from rlblocks.experiments.recipes import Recipe
from rlblocks.experiments.tasks import Task

_MOST_LISTED = 100_000  # stages, seeds, or points of a curve
_MOST_ENVS = 4096
_PLAIN = """repeats envs batch_size learning_starts update_every gradient_steps evaluation_episodes
    curve_points curve_episodes score boundaries device normalize"""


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


def _methods(specs: Any) -> tuple[Method, ...]:
    return tuple(map(Method.parse, _listed(specs, "methods")))


def _scratch_buffer(spec: Any) -> Recipe:
    return Recipe.parse(spec, "buffer", built_in_buffers())


def _orders(orders: Any) -> tuple[tuple[str, ...], ...]:
    listed = _listed(orders, "orders", may_be_empty=True)
    if any(map(_is_one, listed)):
        raise TypeError(f"orders must be a list of lists of the tasks' names, got {orders!r:.200}")
    return tuple(_listed(order, "each of orders") for order in listed)


def _seeds(seeds: Any) -> tuple[int, ...]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):  # 5 might mean five seeds
        raise TypeError(f"seeds must be a list, such as [0, 1, 2], got {seeds!r}")
    listed = _listed(seeds, "seeds")
    return tuple(dict.fromkeys(count("each seed", seed, 0, 2**64 - 1) for seed in listed))


def _capacity(rows: Any) -> Any:
    if _is_one(rows):
        return count("capacity", rows)
    return tuple(dict.fromkeys(count("capacity", each) for each in _listed(rows, "capacity")))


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
    mapping of `name`, `agent`, `buffer` and `batch_size`. With `orders`, lists of the tasks' names,
    seed s plays order s modulo their number. `scale` multiplies the steps and the capacity. Raises
    ValueError or TypeError for a bad setting, with the nearest match for a misspelt name.
    """

    tasks: tuple[Task, ...] = attrs.field(converter=_tasks)
    methods: tuple[Method, ...] = attrs.field(default=("fifo", "reservoir"), converter=_methods)
    seeds: tuple[int, ...] = attrs.field(default=(0,), converter=_seeds)
    agent: Recipe = attrs.field(default=parse_agent("double_dqn"), converter=parse_agent)
    capacity: Any = attrs.field(default=2000, converter=_capacity)  # an int, or a tuple of them
    orders: tuple[tuple[str, ...], ...] = attrs.field(default=(), converter=_orders)
    repeats: int = setting(count, 1, _MOST_LISTED, default=1)
    scale: float = setting(real_number, 1e-6, 1e6, default=1.0)
    envs: int = setting(count, 1, _MOST_ENVS, default=1)
    batch_size: int = setting(count, 1, LARGEST_BATCH, default=64)
    learning_starts: int = setting(count, 0, default=200)
    update_every: int = setting(count, default=2)
    gradient_steps: int = setting(count, 1, _MOST_LISTED, default=1)
    evaluation_episodes: int = setting(count, 1, 10**6, default=100)
    curve_points: int = setting(count, 1, _MOST_LISTED, default=5)
    curve_episodes: int = setting(count, 1, 10**6, default=20)
    forward_transfer: bool = setting(flag, default=True)
    normalize: bool = setting(flag, default=False)
    scratch_buffer: Recipe = attrs.field(default=_scratch_buffer("fifo"), converter=_scratch_buffer)
    score: str = attrs.field(default="success", converter=_score)
    boundaries: str = attrs.field(default="known", converter=_boundaries)
    device: str = attrs.field(default="cpu", converter=_device)

    def __attrs_post_init__(self) -> None:
        if not any(task.train for task in self.tasks):
            raise ValueError("every task has train = false: at least one must be trained on")
        longest = max(map(len, self.orders or [self.tasks]))
        if (stages := self.repeats * longest) > _MOST_LISTED:
            raise ValueError(
                f"repeats times tasks must be at most {_MOST_LISTED:,}, got {stages:,}"
            )
        lengths = {tuple(self.tasks[at].steps for at in order) for order in self._positions}
        if len(lengths) > 1:
            raise ValueError(
                "so that the seeds' curves line up, the stages of all orders must have the same "
                f"steps, got {' and '.join(str(list(each)) for each in sorted(lengths)[:2])}"
            )
        names = [method.name for method in self.methods]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two methods are called {name!r}: give each its own 'name'")

    def stages(self, seed: int = 0) -> list[tuple[int, int]]:
        """(task index, steps) for each stage of a seed. A task that returns keeps its index."""
        return [(self._indices[at], self._scaled(self.tasks[at].steps)) for at in self._order(seed)]

    def distinct_tasks(self) -> list[Task]:
        """The tasks by index, with those that are only evaluated."""
        return [self.tasks[self._indices.index(index)] for index in range(max(self._indices) + 1)]

    def from_scratch(self, task: int, seed: int = 0) -> "Experiment":
        """A task's own stages alone: the reference for forward transfer and normalized scores."""
        tasks = [self.tasks[at] for at in self._order(seed) if self._indices[at] == task]
        methods = [Method(self.scratch_buffer.name, self.scratch_buffer)]
        return attrs.evolve(self, tasks=tasks, methods=methods, orders=(), repeats=1)

    @property
    def total_steps(self) -> int:
        """The environment steps of one run."""
        return sum(steps for _, steps in self.stages())

    @property
    def capacities(self) -> list[int]:
        """The capacities that run, with `scale` applied."""
        given = self.capacity if isinstance(self.capacity, tuple) else [self.capacity]
        return list(dict.fromkeys(map(self._scaled, given)))

    def settings(self) -> dict[str, Any]:
        """Everything but the seed that decides a run's numbers, as plain data."""
        orders = [
            [{"task": index, "steps": steps} for index, steps in self.stages(seed)]
            for seed in range(len(self._positions))
        ]
        tasks, capacities = self.distinct_tasks(), self.capacities
        return {
            "tasks": [_identity(task) for task in tasks],
            "stages": orders[0],
            **({"orders": orders} if len(orders) > 1 else {}),
            "capacity": capacities if isinstance(self.capacity, tuple) else capacities[0],
            **{name: getattr(self, name) for name in _PLAIN.split()},
            "agent": _describe(self.agent),
            "scratch_buffer": _describe(self.scratch_buffer),
            "buffers": {method.name: self._describe_method(method) for method in self.methods},
            "versions": versions([task.source for task in tasks], "torch", "numpy", "gymnasium"),
            "rlblocks": own_code(),
        }

    def _describe_method(self, method: Method) -> dict[str, Any]:
        return _describe(method.buffer) | {
            "agent": _describe(method.agent(self.agent, self.boundaries)),
            "batch_size": method.batch_size(self.batch_size),
            "resets": list(method.rule.resets),
        }

    def _scaled(self, size: int) -> int:
        return count("each size times scale", max(1, round(size * self.scale)))

    def _order(self, seed: int) -> list[int]:
        return self._positions[seed % len(self._positions)] * self.repeats

    @functools.cached_property
    def _positions(self) -> list[list[int]]:
        """Each order, as positions in `tasks`."""
        trained = [at for at, task in enumerate(self.tasks) if task.train]
        if not self.orders:
            return [trained]
        by_name = {self.tasks[at].label: at for at in trained}
        if len(by_name) < len(trained):
            raise ValueError("with orders, list each task once, and give each its own name")
        for name in (name for order in self.orders for name in order):
            if not isinstance(name, str) or name not in by_name:
                raise unknown("trained task in orders:", name, by_name)
        return [[by_name[name] for name in order] for order in self.orders]

    @functools.cached_property
    def _indices(self) -> list[int]:
        found: dict[str, int] = {}
        return [found.setdefault(_sorted_text(_identity(task)), len(found)) for task in self.tasks]


def _identity(task: Task) -> dict[str, Any]:
    keys = "options max_steps evaluation_steps solved_at drift view planes train"
    shown = {key: getattr(task, key) for key in keys.split()}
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
    given_by_runner = ("seed", "device", "envs", "total_steps")
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    options = {k: v for k, v in defaults.items() if k not in given_by_runner} | recipe.options
    for key in ("network", "extra_loss"):  # so that an edit to their code shows
        if isinstance(options.get(key), str) and ":" in options[key]:
            options[key] = import_callable(options[key])
    described = fingerprint({"use": recipe.factory, "options": options})
    return described | {"versions": versions([recipe.factory])}
