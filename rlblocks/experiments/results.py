"""The results of an experiment, their file and their table."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from rlblocks.checkpoint.atomic import replace_atomically
from rlblocks.experiments.names import unknown
from rlblocks.experiments.records import (
    Record,
    check_records,
    method_of,
    metric,
    parts,
    score_key,
    task_names,
)
from rlblocks.experiments.statistics import Estimate, bootstrap

FORMAT_VERSIONS = (1, 2, 3)
FILE_NAME = "results.json"
METRICS = ("final", "forgetting", "forward_transfer", "zero_shot", "held_out", "normalized")


@attrs.define
class Results:
    """What results.json holds, as plain data. An unknown method or metric raises ValueError.

    `runs` has a dict for each method and seed, and `failures` one for each that diverged.
    `scratch` has the learning curves of agents that were trained on one task alone.
    Wherever a `buffer` is asked for, give a method's name; with several capacities, as "fifo@200".
    """

    settings: dict[str, Any]
    runs: list[Record] = attrs.field(factory=list, repr=lambda runs: f"<{len(runs)}>")
    scratch: list[Record] = attrs.field(factory=list, repr=False)
    failures: list[Record] = attrs.field(factory=list)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Results":
        """Reads a results.json, or the one in a folder. Raises ValueError if it is not ours."""
        path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        version = None
        try:
            data = json.loads(path.read_bytes())
            version = data["format_version"]
            if version in FORMAT_VERSIONS:
                held = data["settings"], data["runs"], data["scratch"], data.get("failures", [])
                check_records(*held)
                json.dumps(data)  # What nests too deeply to be written again is refused now.
                return cls(*held)
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            OverflowError,
        ) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else error
            kind = "" if version is None else f" of format version {version}"
            raise ValueError(f"{path} is damaged or not a results file{kind}: {fault}") from None
        raise ValueError(f"{path} has format version {version!r}, not 1, 2 or 3")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file `path`, whole or not at all."""
        data = {"format_version": FORMAT_VERSIONS[-1], **attrs.asdict(self, recurse=False)}
        with replace_atomically(path) as file:
            file.write(json.dumps(data).encode() + b"\n")

    @property
    def buffers(self) -> list[str]:
        """The names of the methods that have runs."""
        return list(dict.fromkeys(run["buffer"] for run in self.runs))

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks, by index. Tasks of one name are numbered."""
        return task_names([task["name"] for task in self.settings["tasks"]])

    def seeds(self, buffer: str) -> list[int]:
        """The seeds along the first axis of this method's arrays."""
        return [run["seed"] for run in self._runs_of(buffer)]

    def select(self, buffers: Iterable[str], seeds: Iterable[int]) -> "Results":
        """The runs of these methods and seeds only, in that order. "fifo" takes "fifo@200" too."""
        names, seeds = list(buffers), list(seeds)

        def chosen(records: list[Record]) -> list[Record]:
            found = {
                id(record): record
                for name in names
                for seed in seeds
                for record in records
                if record["seed"] == seed and name in (record.get("buffer"), method_of(record))
            }
            return list(found.values())

        scratch = [run for run in self.scratch if run["seed"] in seeds]
        lost = [run for run in self.failures if run["seed"] in seeds and "task" in run]
        return Results(self.settings, chosen(self.runs), scratch, chosen(self.failures) + lost)

    def success(self, buffer: str) -> np.ndarray:
        """`[seeds, stages, tasks]`: the success on each task after each stage."""
        return np.array([run["success"] for run in self._runs_of(buffer)])

    def scores(self, buffer: str) -> np.ndarray:
        """`[seeds, stages, tasks]`: as `success`, but the mean return if that is the score."""
        return np.array([run[score_key(self.settings)] for run in self._runs_of(buffer)])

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

    def records(self, names: Iterable[str] = METRICS[:3]) -> list[dict[str, Any]]:
        """A flat dict for each run: buffer, seed, any capacity of several, and these metrics."""
        names, keys = [*map(_known, names)], ("buffer", "seed", "capacity")
        return [
            {key: run[key] for key in keys if key in run}
            | {name: metric(name, self.settings, run, self.scratch) for name in names}
            for run in self.runs
        ]

    def metric(self, name: str, buffer: str, task: str | None = None) -> np.ndarray:
        """`[seeds]` of a metric, or with a task's name that task's part. NaN where there is none.

        `name` is "final", "normalized", "forgetting", "forward_transfer", "zero_shot" or
        "held_out".
        """
        if task is None:
            name, runs = _known(name), self._runs_of(buffer)
            return np.array([metric(name, self.settings, run, self.scratch) for run in runs])
        if task not in self.tasks:
            raise unknown("task", task, self.tasks)
        return self.by_task(name, buffer)[:, self.tasks.index(task)]

    def by_task(self, name: str, buffer: str) -> np.ndarray:
        """`[seeds, tasks]`: each task's part of a metric. `bootstrap` stratifies it by task."""
        name, runs = _known(name), self._runs_of(buffer)
        return np.array([parts(name, self.settings, run, self.scratch) for run in runs])

    def difference(
        self, buffer: str, baseline: str, metric: str = "final", task: str | None = None
    ) -> Estimate:
        """The mean of `buffer` minus `baseline`, paired over the seeds that both have.

        A `baseline` without a capacity is taken at the capacity of `buffer`.
        """
        ours, theirs = (
            dict(zip(self.seeds(name), self.metric(metric, name, task), strict=True))
            for name in (buffer, self._beside(buffer, baseline))
        )
        return bootstrap([ours[seed] - theirs[seed] for seed in ours if seed in theirs])

    def table(self, baseline: str | None = None) -> str:
        """A Markdown table of means with 95% intervals, and the score minus `baseline`'s.

        With the setting `normalize` it shows normalized scores, in all and by task.
        """
        score = "normalized" if self.settings.get("normalize") else "final"
        failed = [record["buffer"] for record in self.failures if "buffer" in record]
        lines = []
        for name in dict.fromkeys([*self.buffers, *failed]):
            seeds = len(self.seeds(name)) if name in self.buffers else 0
            shown = f"{seeds} (+{failed.count(name)} failed)" if name in failed else seeds
            cells: list[tuple[str, Any]] = [("method", _escaped(name)), ("seeds", shown)]
            cells += self._estimates(name, score) if seeds else []
            if seeds and baseline:
                other = self._beside(name, baseline)
                is_paired = other != name and (other in self.buffers or other not in failed)
                lead = self.difference(name, other, score) if is_paired else "-"
                cells.append((f"{score} minus {_escaped(baseline)}", lead))
            lines.append(cells)
        rows = [[title for title, _ in max(lines, key=len, default=[("method", "")])]]
        for cells in lines:
            rows.append([str(cell) for _, cell in cells] + ["-"] * (len(rows[0]) - len(cells)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

    def _estimates(self, buffer: str, score: str) -> list[tuple[str, Any]]:
        values = self.metric(score, buffer)
        if score == "normalized":
            by_task = self.by_task(score, buffer)
            return [
                ("normalized", bootstrap(values)),
                ("stratified IQM", bootstrap(by_task, "iqm")),
                *zip(map(_escaped, self.tasks), map(bootstrap, by_task.T), strict=True),
            ]
        titles = {"forgetting": "forgetting", "forward_transfer": "forward transfer"}
        titles["zero_shot"] = "zero-shot"
        if any(task.get("train") is False for task in self.settings["tasks"]):
            titles["held_out"] = "held out"
        unit = "return" if score_key(self.settings) == "returns" else "success"
        return [
            (f"final {unit}", bootstrap(values)),
            ("final IQM", bootstrap(values, "iqm")),
            *((title, bootstrap(self.metric(name, buffer))) for name, title in titles.items()),
        ]

    def _beside(self, buffer: str, baseline: str) -> str:
        sized = f"{baseline}@{self._runs_of(buffer)[0].get('capacity')}"
        names = {record.get("buffer") for record in (*self.runs, *self.failures)}
        return sized if baseline not in names and sized in names else baseline

    def _runs_of(self, buffer: str) -> list[Record]:
        if buffer not in self.buffers:
            raise unknown("buffer", buffer, self.buffers)
        return [run for run in self.runs if run["buffer"] == buffer]


def _known(metric: str) -> str:
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    return metric


def _escaped(text: str) -> str:
    """`text` as one cell of Markdown. An underscore within a word means nothing there."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return re.sub(r"[\\|*`<\[$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
