"""The records of a results file: what they must hold, and the metrics of a run."""

import math
from typing import Any

import numpy as np

Record = dict[str, Any]


def method_of(record: Record) -> str | None:
    """The name of a run's method, without its capacity. None for a run from scratch."""
    name = record.get("buffer")
    return name.removesuffix(f"@{record['capacity']}") if name and "capacity" in record else name


def score_key(settings: dict[str, Any]) -> str:
    """Where a record holds the score."""
    return "returns" if settings.get("score") == "return" else "success"


def metrics(settings: dict[str, Any], run: Record, scratch: list[Record]) -> dict[str, float]:
    """Every metric of `run`; NaN where one is not defined."""
    key, order = score_key(settings), [stage["task"] for stage in settings["stages"]]
    scores, untrained = run[key], run["curve"][key][0]
    last_stages = {task: stage for stage, task in enumerate(order)}
    held_out = [task for task in range(len(settings["tasks"])) if task not in last_stages]
    # The last stage before a task is first trained on, if it ever is.
    before = {task: order.index(task) - 1 for task in last_stages if task != order[0]}
    before |= dict.fromkeys(held_out, -1)
    return {
        "final": _mean([scores[-1][task] for task in sorted(last_stages)]),
        "forgetting": _mean([scores[at][t] - scores[-1][t] for t, at in last_stages.items()]),
        "forward_transfer": _forward_transfer(settings, run, scratch),
        "zero_shot": _mean([scores[at][task] - untrained[task] for task, at in before.items()]),
        "held_out": _mean([scores[-1][task] for task in held_out]),
    }


def _forward_transfer(settings: dict[str, Any], run: Record, scratch: list[Record]) -> float:
    key, order = score_key(settings), [stage["task"] for stage in settings["stages"]]
    edges = np.cumsum([0, *(stage["steps"] for stage in settings["stages"])])
    transfers = []
    for record in scratch:
        if all(record.get(part) == run.get(part) for part in ("seed", "capacity", "reference")):
            stage = order.index(record["task"])
            area = _area(run["curve"], key, record["task"], edges[stage], edges[stage + 1])
            reference = _area(record["curve"], key, 0, 0, edges[stage + 1] - edges[stage])
            room = 1 - reference if key == "success" else 1  # Returns have no known ceiling.
            transfers.append((area - reference) / room if room > 0 else math.nan)
    is_complete = len(transfers) == len(set(order)) - 1
    return _mean([value for value in transfers if is_complete and not math.isnan(value)])


def _area(curve: Record, key: str, task: int, start: int, end: int) -> float:
    """The mean height of a task's score from step `start` to `end`, by trapezoids."""
    steps = np.array(curve["steps"])
    within = (start <= steps) & (steps <= end)
    heights = np.array(curve[key])[within, task]
    return float(np.diff(steps[within]) @ (heights[1:] + heights[:-1]) / (2 * (end - start)))


def _mean(values: list[float]) -> float:
    return float(np.mean(values)) if values else math.nan


def check_records(settings: Record, runs: Any, scratch: Any, failures: Any) -> None:
    """Raises ValueError, LookupError or TypeError unless these could be an experiment's results."""
    tasks, stages = settings["tasks"], settings["stages"]
    _require(all(isinstance(task["name"], str) for task in tasks), "a task's name is not text")
    _require(stages and all(_is_count(s["steps"], 1) for s in stages), "the stages are not valid")
    _require(all(_is_count(s["task"]) and s["task"] < len(tasks) for s in stages), "no such task")
    _require(isinstance(settings.get("score", ""), str), "the score is not text")
    _require(isinstance(settings.get("buffers", {}), dict), "the buffers are not a table")
    if isinstance(capacities := settings.get("capacity"), list):
        _require(all(_is_count(each, 1) for each in capacities), "a capacity is not a count")
    _require(all(isinstance(part, list) for part in (runs, scratch, failures)), "no list of runs")
    seen, first_steps = set(), {stage["task"]: stage["steps"] for stage in reversed(stages)}
    for record in (*runs, *scratch, *failures):
        name = record["buffer"] if "buffer" in record else record["task"]
        _require(isinstance(name, str) if "buffer" in record else name in first_steps, "a bad name")
        _require(_is_count(record["seed"]) and _is_count(record.get("capacity", 1), 1), "bad seed")
        identity = (name, record["seed"], record.get("capacity"), record.get("reference"))
        _require(
            identity not in seen, f"the run of {name!r} with seed {identity[1]} is there twice"
        )
        seen.add(identity)
    for run in runs:
        _require(isinstance(run["buffer"], str), "a run has no name")
        _check_scores(settings, run, len(tasks), [stage["steps"] for stage in stages])
        _require(run["curve"]["steps"] == runs[0]["curve"]["steps"], "the curves' steps differ")
    for record in scratch:
        _check_scores(settings, record, 1, [first_steps[record["task"]]])
    _require(all(isinstance(each["error"], str) for each in failures), "a failure has no cause")


def _check_scores(settings: Record, record: Record, tasks: int, stages: list[int]) -> None:
    curve = record["curve"]
    steps = curve["steps"]
    _require(all(map(_is_count, steps)) and steps == sorted(set(steps)), "bad steps in a curve")
    _require({0, *np.cumsum(stages).tolist()} <= set(steps), "a curve misses a stage's end")
    for key in {"success", score_key(settings), *record.keys() & {"returns"}}:
        _check_table(key, record[key], len(stages), tasks)
    for key in ("success", "returns", "memory"):
        _check_table(key, curve[key], len(steps), tasks)


def _check_table(key: str, table: Any, rows: int, tasks: int) -> None:
    shape = f"{key} must be {rows} lists of {tasks} numbers"
    _require(isinstance(table, list) and len(table) == rows, shape)
    for row in table:
        if row is not None or key != "memory":
            _require(isinstance(row, list) and len(row) == tasks, shape)
            _require(all(type(value) in (int, float) for value in row), shape)
            if key == "success":
                _require(all(0 <= value <= 1 for value in row), f"success of {row} is not 0 to 1")
            _require(key != "memory" or min(row) >= 0, "a count of rows is negative")
            np.array(row, float)  # raises OverflowError for a whole number beyond any float


def _is_count(value: Any, least: int = 0) -> bool:
    return type(value) is int and least <= value < 2**64


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
