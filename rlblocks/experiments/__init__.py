"""Trains agents through a curriculum of tasks, and compares the buffers they learn from."""

from rlblocks.extras import import_extra

import_extra("gymnasium", "experiments")

from rlblocks.experiments.agent import Agent, DoubleDQN  # noqa: E402
from rlblocks.experiments.experiment import Experiment  # noqa: E402
from rlblocks.experiments.figure import plot_results  # noqa: E402
from rlblocks.experiments.reading import load_experiment  # noqa: E402
from rlblocks.experiments.results import Results  # noqa: E402
from rlblocks.experiments.runner import run  # noqa: E402
from rlblocks.experiments.statistics import Estimate, bootstrap  # noqa: E402
from rlblocks.experiments.tasks import Task  # noqa: E402

__all__ = [
    "Agent",
    "DoubleDQN",
    "Estimate",
    "Experiment",
    "Results",
    "Task",
    "bootstrap",
    "load_experiment",
    "plot_results",
    "run",
]
