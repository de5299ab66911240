"""The results of an experiment, their file and their metrics."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from rlblocks.checkpoint.atomic import replace_atomically
from rlblocks.experiments.names import unknown
from rlblocks.experiments.statistics import Estimate, bootstrap

FORMAT_VERSION = 1
FILE_NAME = "results.json"
METRICS = ("final", "forgetting", "forward_transfer")


@attrs.define
class Results:
    """What results.json holds, as plain data. An unknown buffer or metric raises ValueError.

    `runs` has a dict for each buffer and seed. `scratch` has the learning curves of agents that
    were new to a task, for forward transfer.
    """

    settings: dict[str, Any]
    runs: list[dict[str, Any]] = attrs.field(factory=list, repr=lambda runs: f"<{len(runs)}>")
    scratch: list[dict[str, Any]] = attrs.field(factory=list, repr=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Results":
        """Reads a results.json, or the one in a folder. Raises ValueError if it is not ours."""
        path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        try:
            data = json.loads(path.read_bytes())
            version = data["format_version"]
            if version == FORMAT_VERSION:
                results = cls(data["settings"], data["runs"], data["scratch"])
                results.records()  # reads every part
                return results
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{path} is damaged or not a results file: {error!r}") from error
        raise ValueError(f"{path} has format version {version!r}, not {FORMAT_VERSION}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file `path`, whole or not at all."""
        data = {"format_version": FORMAT_VERSION, **attrs.asdict(self, recurse=False)}
        with replace_atomically(path) as file:
            file.write(json.dumps(data).encode() + b"\n")

    @property
    def buffers(self) -> list[str]:
        """The names of the buffers that have runs."""
        return list(dict.fromkeys(run["buffer"] for run in self.runs))

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks, by index."""
        return [task["name"] for task in self.settings["tasks"]]

    def seeds(self, buffer: str) -> list[int]:
        """The seeds along the first axis of this buffer's arrays."""
        return [run["seed"] for run in self._runs_of(buffer)]

    def select(self, buffers: Iterable[str], seeds: Iterable[int]) -> "Results":
        """The runs of these buffers and seeds only, in that order."""
        held, seeds = {(run["buffer"], run["seed"]): run for run in self.runs}, list(seeds)
        runs = [held[name, seed] for name in buffers for seed in seeds if (name, seed) in held]
        return Results(self.settings, runs, [run for run in self.scratch if run["seed"] in seeds])

    def success(self, buffer: str) -> np.ndarray:
        """`[seeds, stages, tasks]`: the success on each task after each stage."""
        return np.array([run["success"] for run in self._runs_of(buffer)])

    def curves(self, buffer: str) -> dict[str, np.ndarray]:
        """`steps` `[points]`, and `success`, `returns` and `memory` `[seeds, points, tasks]`.

        `memory` counts the rows held, and is NaN for a buffer that cannot show them.
        """
        curves, hidden = [run["curve"] for run in self._runs_of(buffer)], [np.nan] * len(self.tasks)
        arrays = {
            key: np.array([[point or hidden for point in curve[key]] for curve in curves], float)
            for key in ("success", "returns", "memory")
        }
        return {"steps": np.array(curves[0]["steps"]), **arrays}

    def records(self) -> list[dict[str, Any]]:
        """A flat dict for each run: buffer, seed, final, forgetting and forward_transfer."""
        return [
            {"buffer": run["buffer"], "seed": run["seed"], **self._metrics(run)}
            for run in self.runs
        ]

    def metric(self, name: str, buffer: str) -> np.ndarray:
        """`[seeds]` of "final", "forgetting" or "forward_transfer"."""
        if name not in METRICS:
            raise unknown("metric", name, METRICS)
        return np.array([self._metrics(run)[name] for run in self._runs_of(buffer)])

    def difference(self, buffer: str, baseline: str, metric: str = "final") -> Estimate:
        """The mean of `buffer` minus `baseline`, paired over the seeds that both have."""
        ours, theirs = (
            dict(zip(self.seeds(name), self.metric(metric, name), strict=True))
            for name in (buffer, baseline)
        )
        return bootstrap([ours[seed] - theirs[seed] for seed in ours if seed in theirs])

    def table(self, baseline: str | None = None) -> str:
        """A Markdown table of means with 95% intervals, and final success minus `baseline`'s."""
        rows = [["buffer", "seeds", "final success", "final IQM", "forgetting", "forward transfer"]]
        rows[0] += [f"final minus {baseline}"] if baseline else []
        for name in self.buffers:
            final, *others = (self.metric(metric, name) for metric in METRICS)
            cells = [name, len(final), bootstrap(final), bootstrap(final, "iqm")]
            cells += map(bootstrap, others)
            if baseline:
                cells.append("-" if name == baseline else self.difference(name, baseline))
            rows.append([str(cell) for cell in cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

    def _runs_of(self, buffer: str) -> list[dict[str, Any]]:
        if buffer not in self.buffers:
            raise unknown("buffer", buffer, self.buffers)
        return [run for run in self.runs if run["buffer"] == buffer]

    def _metrics(self, run: dict[str, Any]) -> dict[str, float]:
        success, order = run["success"], [stage["task"] for stage in self.settings["stages"]]
        last_stages = {task: stage for stage, task in enumerate(order)}
        drops = [success[stage][task] - success[-1][task] for task, stage in last_stages.items()]
        edges = np.cumsum([0, *(stage["steps"] for stage in self.settings["stages"])])
        transfers = []
        for scratch in self.scratch:
            if scratch["seed"] == run["seed"]:
                stage = order.index(scratch["task"])
                area = _area(run["curve"], scratch["task"], edges[stage], edges[stage + 1])
                reference = _area(scratch["curve"], 0, 0, edges[stage + 1] - edges[stage])
                transfers.append((area - reference) / (1 - reference) if reference < 1 else np.nan)
        is_complete = len(transfers) == len(last_stages) - 1
        defined = [value for value in transfers if not np.isnan(value)]
        return {
            "final": float(np.mean(success[-1])),
            "forgetting": float(np.mean(drops)),
            "forward_transfer": float(np.mean(defined)) if is_complete and defined else np.nan,
        }


def _area(curve: dict[str, Any], task: int, start: int, end: int) -> float:
    """The mean height of a task's success from step `start` to `end`, by trapezoids."""
    steps = np.array(curve["steps"])
    within = (start <= steps) & (steps <= end)
    heights = np.array(curve["success"])[within, task]
    return float(np.diff(steps[within]) @ (heights[1:] + heights[:-1]) / (2 * (end - start)))
