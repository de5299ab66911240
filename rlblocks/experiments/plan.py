"""Which runs an experiment consists of."""

from typing import Any

import attrs

from rlblocks.experiments.buffers import unlimited
from rlblocks.experiments.experiment import Experiment, compared
from rlblocks.experiments.methods import Method
from rlblocks.experiments.tasks import with_common_view


@attrs.frozen
class Entry:
    """One method at one capacity, which is trained once for each seed.

    `experiment` has that method and capacity alone. `label` is how its records start: with
    "buffer", its name in the results, or for a reference from scratch with "task".
    """

    experiment: Experiment
    label: dict[str, Any]

    @property
    def method(self) -> Method:
        return compared(self.experiment)[0]

    def is_done_by(self, record: dict[str, Any]) -> bool:
        keys = ["buffer"] if "buffer" in self.label else ["task", "capacity", "reference"]
        return all(record.get(key) == self.label.get(key) for key in keys)


def entries(experiment: Experiment) -> list[Entry]:
    """Every method at every capacity, then the references that forward transfer needs."""
    experiment = attrs.evolve(experiment, tasks=with_common_view(experiment.tasks))
    several = isinstance(experiment.capacity, tuple)
    capacities = experiment.capacity if several else (experiment.capacity,)
    later_tasks = list(dict.fromkeys(task for task, _ in experiment.stages()))[1:]
    runs, references = [], {}
    for method in compared(experiment):
        # Unlimited memory is the same at every capacity, so it runs once.
        once = method.buffer.factory is unlimited
        for capacity in [max(capacities)] if once else capacities:
            one = attrs.evolve(experiment, buffers=(), methods=[method], capacity=capacity)
            size = {"capacity": capacity} if several else {}
            # Another agent is measured against itself, since it may need its own buffer.
            own = {"reference": method.name} if method.has_other_agent(experiment.agent) else {}
            name = f"{method.name}@{capacity}" if several and not once else method.name
            runs.append(Entry(one, {"buffer": name, **size, **own}))
            for task in later_tasks if experiment.forward_transfer else ():
                alone = one.from_scratch(task)
                alone = attrs.evolve(alone, buffers=(), methods=[method]) if own else alone
                references[task, capacity, *own.values()] = Entry(
                    alone, {"task": task, **size, **own}
                )
    return [*runs, *references.values()]
