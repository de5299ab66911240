"""Trains agents through a curriculum of tasks, and compares the methods they learn by."""

from rlblocks.extras import import_extra

import_extra("gymnasium", "experiments")

from rlblocks.experiments.agent import Agent  # noqa: E402
from rlblocks.experiments.agents.dqn import DoubleDQN  # noqa: E402
from rlblocks.experiments.agents.sac import SAC  # noqa: E402
from rlblocks.experiments.agents.sb3 import SB3Agent  # noqa: E402
from rlblocks.experiments.experiment import Experiment  # noqa: E402
from rlblocks.experiments.figure import plot_capacities, plot_results, plot_tasks  # noqa: E402
from rlblocks.experiments.reading import load_experiment  # noqa: E402
from rlblocks.experiments.results import Results  # noqa: E402
from rlblocks.experiments.runner import run  # noqa: E402
from rlblocks.experiments.statistics import Estimate, bootstrap  # noqa: E402
from rlblocks.experiments.tasks import Task  # noqa: E402

__all__ = [
    "SAC",
    "Agent",
    "DoubleDQN",
    "Estimate",
    "Experiment",
    "Results",
    "SB3Agent",
    "Task",
    "bootstrap",
    "load_experiment",
    "plot_capacities",
    "plot_results",
    "plot_tasks",
    "run",
]
