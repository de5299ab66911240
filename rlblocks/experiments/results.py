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
from rlblocks.experiments.records import Record, check_records, method_of, metrics, score_key
from rlblocks.experiments.statistics import Estimate, bootstrap

FORMAT_VERSIONS = (1, 2)
FILE_NAME = "results.json"
METRICS = ("final", "forgetting", "forward_transfer", "zero_shot", "held_out")


@attrs.define
class Results:
    """What results.json holds, as plain data. An unknown method or metric raises ValueError.

    `runs` has a dict for each method and seed, and `failures` one for each that diverged.
    `scratch` has the learning curves of agents that were new to a task, for forward transfer.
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
                parts = data["settings"], data["runs"], data["scratch"], data.get("failures", [])
                check_records(*parts)
                json.dumps(data)  # What nests too deeply to be written again is refused now.
                return cls(*parts)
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
        raise ValueError(f"{path} has format version {version!r}, not 1 or 2")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file `path`, whole or not at all, in the oldest format that can hold it."""
        data = attrs.asdict(self, recurse=False)
        if is_plain := self._fits_format_1():
            del data["failures"]
        with replace_atomically(path) as file:
            file.write(
                json.dumps({"format_version": 1 if is_plain else 2, **data}).encode() + b"\n"
            )

    def _fits_format_1(self) -> bool:
        """Whether a reader of format 1 would compute the same metrics."""
        return not (
            self.failures
            or score_key(self.settings) != "success"
            or any(task.get("train") is False for task in self.settings["tasks"])
            or any(run.keys() & {"capacity", "reference"} for run in (*self.runs, *self.scratch))
        )

    @property
    def buffers(self) -> list[str]:
        """The names of the methods that have runs."""
        return list(dict.fromkeys(run["buffer"] for run in self.runs))

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks, by index. Tasks of one name are numbered."""
        names = [task["name"] for task in self.settings["tasks"]]
        return [
            f"{name} #{names[:index].count(name) + 1}" if names.count(name) > 1 else name
            for index, name in enumerate(names)
        ]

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
        measured = ((run, metrics(self.settings, run, self.scratch)) for run in self.runs)
        return [
            {key: run[key] for key in keys if key in run} | {name: values[name] for name in names}
            for run, values in measured
        ]

    def metric(self, name: str, buffer: str) -> np.ndarray:
        """`[seeds]` of "final", "forgetting", "forward_transfer", "zero_shot" or "held_out"."""
        name, runs = _known(name), self._runs_of(buffer)
        return np.array([metrics(self.settings, run, self.scratch)[name] for run in runs])

    def difference(self, buffer: str, baseline: str, metric: str = "final") -> Estimate:
        """The mean of `buffer` minus `baseline`, paired over the seeds that both have.

        A `baseline` without a capacity is taken at the capacity of `buffer`.
        """
        ours, theirs = (
            dict(zip(self.seeds(name), self.metric(metric, name), strict=True))
            for name in (buffer, self._beside(buffer, baseline))
        )
        return bootstrap([ours[seed] - theirs[seed] for seed in ours if seed in theirs])

    def table(self, baseline: str | None = None) -> str:
        """A Markdown table of means with 95% intervals, and the final score minus `baseline`'s."""
        score = "return" if score_key(self.settings) == "returns" else "success"
        titles = {"forgetting": "forgetting", "forward_transfer": "forward transfer"}
        titles["zero_shot"] = "zero-shot"
        if any(task.get("train") is False for task in self.settings["tasks"]):
            titles["held_out"] = "held out"
        rows = [["method", "seeds", f"final {score}", "final IQM", *titles.values()]]
        rows[0] += [f"final minus {_escaped(baseline)}"] if baseline else []
        failed = [record["buffer"] for record in self.failures if "buffer" in record]
        for name in dict.fromkeys([*self.buffers, *failed]):
            final = self.metric("final", name) if name in self.buffers else np.array([])
            seeds = f"{len(final)} (+{failed.count(name)} failed)" if name in failed else len(final)
            cells = [_escaped(name), seeds, bootstrap(final), bootstrap(final, "iqm")]
            if len(final):
                cells += [bootstrap(self.metric(metric, name)) for metric in titles]
                other = baseline and self._beside(name, baseline)
                if other and other != name and (other in self.buffers or other not in failed):
                    cells.append(self.difference(name, other))
            rows.append([*map(str, cells), *["-"] * (len(rows[0]) - len(cells))])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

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
