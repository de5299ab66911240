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


def task_names(names: list[str]) -> list[str]:
    """Tasks of one name are numbered."""
    return [
        f"{name} #{names[:index].count(name) + 1}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def stages_of(settings: dict[str, Any], seed: int) -> list[dict[str, int]]:
    """The task and the steps of each stage that a seed plays."""
    orders = settings.get("orders") or [settings["stages"]]
    return orders[seed % len(orders)]


def parts(name: str, settings: Record, run: Record, scratch: list[Record]) -> np.ndarray:
    """`[tasks]`: each task's part of a metric; NaN for one that has none."""
    key, stages = score_key(settings), stages_of(settings, run["seed"])
    order, scores = [stage["task"] for stage in stages], run[key]
    last_stages = {task: stage for stage, task in enumerate(order)}
    held_out = [task for task in range(len(settings["tasks"])) if task not in last_stages]
    alone = {
        record["task"]: record
        for record in scratch
        if all(record.get(part) == run.get(part) for part in ("seed", "capacity", "reference"))
    }
    if name in ("final", "held_out"):
        found = {task: scores[-1][task] for task in (last_stages if name == "final" else held_out)}
    elif name == "forgetting":
        found = {task: scores[at][task] - scores[-1][task] for task, at in last_stages.items()}
    elif name == "zero_shot":
        # The last stage before a task is first trained on, if it ever is.
        before = {task: order.index(task) - 1 for task in last_stages if task != order[0]}
        before |= dict.fromkeys(held_out, -1)
        found = {task: scores[at][task] - run["curve"][key][0][task] for task, at in before.items()}
    elif name == "normalized":
        # Formats 1 and 2 have references for a task's first stage only.
        whole = {t: each[key] for t, each in alone.items() if len(each[key]) == order.count(t)}
        found = {t: scores[-1][t] / own[-1][0] for t, own in whole.items() if own[-1][0] > 0}
    else:
        later = last_stages.keys() - {order[0]}
        tasks = later if later <= alone.keys() else set()
        found = {task: _transfer(key, stages, run, alone[task]) for task in tasks}
    return np.array([found.get(task, math.nan) for task in range(len(settings["tasks"]))], float)


def metric(name: str, settings: Record, run: Record, scratch: list[Record]) -> float:
    """The mean of a metric's parts; NaN where it is not defined."""
    values = parts(name, settings, run, scratch)
    values = values[~np.isnan(values)]
    trained = {stage["task"] for stage in stages_of(settings, run["seed"])}
    is_partial = name == "normalized" and len(values) < len(trained)
    return math.nan if is_partial or not len(values) else float(values.mean())


def _transfer(key: str, stages: list[dict[str, int]], run: Record, alone: Record) -> float:
    first = [stage["task"] for stage in stages].index(alone["task"])
    start, steps = sum(stage["steps"] for stage in stages[:first]), stages[first]["steps"]
    area = _area(run["curve"], key, alone["task"], start, start + steps)
    reference = _area(alone["curve"], key, 0, 0, steps)
    room = 1 - reference if key == "success" else 1  # Returns have no known ceiling.
    return (area - reference) / room if room > 0 else math.nan


def _area(curve: Record, key: str, task: int, start: int, end: int) -> float:
    """The mean height of a task's score from step `start` to `end`, by trapezoids."""
    steps = np.array(curve["steps"])
    within = (start <= steps) & (steps <= end)
    heights = np.array(curve[key])[within, task]
    return float(np.diff(steps[within]) @ (heights[1:] + heights[:-1]) / (2 * (end - start)))


def check_records(settings: Record, runs: Any, scratch: Any, failures: Any) -> None:
    """Raises ValueError, LookupError or TypeError unless these could be an experiment's results."""
    tasks, stages = settings["tasks"], settings["stages"]
    _require(all(isinstance(task["name"], str) for task in tasks), "a task's name is not text")
    _require(stages and all(_is_count(s["steps"], 1) for s in stages), "the stages are not valid")
    lengths = [stage["steps"] for stage in stages]
    for order in (stages, *settings.get("orders", ())):
        _require([stage["steps"] for stage in order] == lengths, "the orders' steps differ")
        _require(
            all(_is_count(s["task"]) and s["task"] < len(tasks) for s in order), "no such task"
        )
    _require(isinstance(settings.get("score", ""), str), "the score is not text")
    _require(isinstance(settings.get("buffers", {}), dict), "the buffers are not a table")
    if isinstance(capacities := settings.get("capacity"), list):
        _require(all(_is_count(each, 1) for each in capacities), "a capacity is not a count")
    _require(all(isinstance(part, list) for part in (runs, scratch, failures)), "no list of runs")
    seen = set()
    for record in (*runs, *scratch, *failures):
        _require(_is_count(record["seed"]) and _is_count(record.get("capacity", 1), 1), "bad seed")
        name = record["buffer"] if "buffer" in record else record["task"]
        is_named = isinstance(name, str) if "buffer" in record else _own_stages(settings, record)
        _require(is_named, "a bad name")
        identity = (name, record["seed"], record.get("capacity"), record.get("reference"))
        _require(
            identity not in seen, f"the run of {name!r} with seed {identity[1]} is there twice"
        )
        seen.add(identity)
    for run in runs:
        _require(isinstance(run["buffer"], str), "a run has no name")
        _check_scores(settings, run, len(tasks), lengths)
        _require(run["curve"]["steps"] == runs[0]["curve"]["steps"], "the curves' steps differ")
    for record in scratch:
        own = _own_stages(settings, record)
        _check_scores(settings, record, 1, own[:1] if len(record["success"]) == 1 else own)
    _require(all(isinstance(each["error"], str) for each in failures), "a failure has no cause")


def _own_stages(settings: Record, reference: Record) -> list[int]:
    stages = stages_of(settings, reference["seed"])
    return [stage["steps"] for stage in stages if stage["task"] == reference["task"]]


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
