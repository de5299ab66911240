"""Which runs an experiment consists of."""

from typing import Any

import attrs

from rlblocks.experiments.buffers import unlimited
from rlblocks.experiments.experiment import Experiment
from rlblocks.experiments.methods import Method


@attrs.frozen
class Run:
    """One method at one capacity with one seed.

    `label` is how its record starts: with "seed", and with "buffer", its name in the results, or
    for a reference from scratch with "task".
    """

    experiment: Experiment
    method: Method
    capacity: int
    label: dict[str, Any]

    @property
    def seed(self) -> int:
        return self.label["seed"]

    @property
    def is_reference(self) -> bool:
        return "task" in self.label

    @property
    def name(self) -> str:
        """What messages and logs call it, without its seed."""
        if not self.is_reference:
            return self.label["buffer"]
        name = f"{self.experiment.tasks[0].label} alone"
        name += f" by {self.label['reference']}" if "reference" in self.label else ""
        return f"{name}@{self.capacity}" if "capacity" in self.label else name


def identity(record: dict[str, Any]) -> tuple[Any, ...]:
    """Equal for a run's label and its record."""
    keys = ["buffer"] if "buffer" in record else ["task", "capacity", "reference"]
    return record["seed"], *(record.get(key) for key in keys)


def plan(experiment: Experiment) -> list[Run]:
    """Seed by seed, so that an interrupted experiment still compares all its methods."""
    return [run for seed in experiment.seeds for run in _runs_of(experiment, seed)]


def _runs_of(experiment: Experiment, seed: int) -> list[Run]:
    """Every method at every capacity, then each task alone if a metric needs that."""
    several, capacities = isinstance(experiment.capacity, tuple), experiment.capacities
    wanted = experiment.forward_transfer or experiment.normalize
    tasks = sorted({task for task, _ in experiment.stages(seed)}) if wanted else []
    alone = {task: experiment.from_scratch(task, seed) for task in tasks}
    runs, references = [], {}
    for method in experiment.methods:
        # Unlimited memory is the same at every capacity, so it runs once.
        once = method.buffer.factory is unlimited
        # Another agent is measured against itself, since it may need its own buffer.
        own = {"reference": method.name} if method.has_other_agent(experiment.agent) else {}
        for capacity in [max(capacities)] if once else capacities:
            label = {**({"capacity": capacity} if several else {}), **own, "seed": seed}
            name = f"{method.name}@{capacity}" if several and not once else method.name
            runs.append(Run(experiment, method, capacity, {"buffer": name, **label}))
            for task, single in alone.items():
                run = Run(single, method if own else single.methods[0], capacity, label.copy())
                run.label["task"] = task
                references[identity(run.label)] = run
    return [*runs, *references.values()]
