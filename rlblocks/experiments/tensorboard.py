"""A run's curve, as it grows, for TensorBoard."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlblocks.experiments.fingerprint import digest
from rlblocks.experiments.plan import Run
from rlblocks.experiments.records import task_names
from rlblocks.experiments.training import Point, Report
from rlblocks.extras import import_extra


@contextmanager
def logging_to(folder: Path | None, run: Run) -> Iterator[Report]:
    """Yields a function that logs a point under `folder`; without one, nowhere."""
    if folder is None:
        yield lambda point: None
        return
    name = re.sub(r"[^\w@=,() -]", "_", run.name)[:100]
    name += "" if name == run.name else f" {digest(run.name)[:6]}"
    folder = folder / name / f"seed {run.seed}"
    for earlier in folder.glob("events.out.tfevents.*"):  # A resumed run reports all its points.
        earlier.unlink()
    tasks = task_names([task.label for task in run.experiment.distinct_tasks()])
    with import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter(folder) as writer:

        def log(point: Point) -> None:
            for key in ("success", "returns", "memory"):
                for task, value in zip(tasks, point[key] or (), strict=False):
                    writer.add_scalar(f"{key}/{task}", value, point["steps"])
            writer.flush()

        yield log
