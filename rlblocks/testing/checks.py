"""The checks. Each one's docstring is the advice that its failure gives."""

import inspect
import pickle
import random
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlblocks.checks import one_of
from rlblocks.testing.comparison import first_difference
from rlblocks.testing.trial import Trial


class CheckError(AssertionError):
    """A block or buffer failed the check named `check`."""

    check = ""


def shapes(trial: Trial) -> None:
    """An assigner returns `rows.count` finite numbers. An eviction policy returns `rows.count`
    slots, also for more rows than the capacity. A sampler returns `batch_size` slots that
    are true in `table.drawable`, also for more than are held, and as many finite weights or None. A
    reader returns a dict of tensors `[window.count, ...]`. If a field or column is missing, give
    the check `rows=` or `priorities=`.
    """
    run = trial.start()
    run.play()
    if hasattr(run.buffer, "check"):  # off the CPU, bad values are only counted
        run.buffer.check()


def seed(trial: Trial) -> None:
    """Take random numbers from `rows.random()`, `window.random()` or `table.random(n)`, and in a
    buffer of your own from the `seed` that it is given. Keep state on an object, not in a closure
    or a global.
    """
    run, before = trial.start(), _global_generators(trial.device)
    seen = run.play()
    for name, state in _global_generators(trial.device).items():
        if state != before[name]:
            raise AssertionError(f"it drew from the global generator of {name}")
    _require_same(seen, trial.start().play(), "between two buffers with the same seed and calls")


def read_only(trial: Trial) -> None:
    """Rows and table are not yours to write to. Replace in-place operations (`abs_()`, `*=`,
    `x[i] = ...`) with ones that return a new tensor, or `clone()` first.
    """
    run = trial.start(watched=True)
    run.play()
    if run.changed:
        raise AssertionError(f"extend changed the caller's {run.changed!r}")


def copies(trial: Trial) -> None:
    """Callers reuse their arrays, and change their batches. `clone()` what you keep of the rows,
    and what you hand out.
    """
    run = trial.start()
    run.scribbles = True
    _require_same(trial.start().play(), run.play(), "once the caller overwrites rows and batches")


def split(trial: Trial) -> None:
    """Treat each row as if it came alone: use its own fields, `rows.arrivals` and `rows.random()`,
    not a statistic of the call, `table.size` or `table.random`. A block that is meant to read the
    table as it was before the call cannot pass.
    """

    def contents(spans: Any) -> dict[str, Any]:
        run, half = trial.start(), trial.count // 2
        _require_methods(run.buffer, "contents")
        for start, stop in (0, half), (half, trial.count):
            for span in spans(start, stop):
                run.write(*span)
            held = run.buffer.contents()
            run.note(f"the contents after {stop} rows", held.fields)
            run.update(held.ids, stop)
        return run.seen

    singly = contents(lambda start, stop: [(row, row + 1) for row in range(start, stop)])
    for name, spans in ("uneven", trial.spans), ("large", lambda start, stop: [(start, stop)]):
        # Batched arithmetic may round differently.
        _require_same(singly, contents(spans), f"between single rows and {name} calls", 1e-5)


def checkpoint(trial: Trial) -> None:
    """Give whatever keeps state `state_dict()` and `load_state_dict(state)`, and put all of the
    state in them, generators too, as tensors, numbers, strings, lists and dicts.
    """
    for stop in trial.capacity // 2, trial.count // 2:  # while there is room, and when full
        saved, loaded = trial.start(), trial.start(seed=1)
        saved.play(0, stop)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "buffer")
            if hasattr(saved.buffer, "save"):
                saved.buffer.save(path)
                loaded.buffer.load(path)
            else:
                _require_methods(saved.buffer, "state_dict", "load_state_dict")
                torch.save(saved.buffer.state_dict(), path)
                loaded.buffer.load_state_dict(torch.load(path, weights_only=True))
        saved.seen.clear()
        when = f"between a buffer and its checkpoint from {stop} rows"
        _require_same(saved.play(stop), loaded.play(stop), when)


def devices(trial: Trial) -> None:
    """The "meta" device has no values, so what fails there would stall or fail on a GPU. Avoid
    `.item()`, `len(table)`, `if tensor`, `.numpy()` and indexing by a mask: use `table.size` and
    `torch.where`. Make tensors with `device=table.device`, and move state in `setup(table)`.
    """
    run = trial.start(device=torch.device("meta"), watched=True)
    run.play(0, min(trial.count, trial.capacity + 13))  # few calls, as they are slow there


# In this order, a failure is not a mere consequence of one that a later check explains.
_CHECKS = {f.__name__: f for f in (shapes, seed, read_only, copies, split, checkpoint, devices)}
CHECKS = tuple(_CHECKS)


def run_checks(trial: Trial, skip: str | Iterable[str]) -> None:
    names = [skip] if isinstance(skip, str) else skip
    skipped = {one_of("skip", name, *CHECKS) for name in names}
    for name, check in _CHECKS.items():
        try:
            if name not in skipped:
                check(trial)
        except Exception as error:
            kind = "" if type(error) is AssertionError else f"{type(error).__name__}: "
            advice = " ".join((inspect.getdoc(check) or "").split())
            failure = CheckError(
                f"check {name!r} failed: {kind}{error}\n{advice}\n"
                f"If this check does not apply, pass skip=[{name!r}]."
            )
            failure.check = name
            raise failure from error


def _require_same(a: dict[str, Any], b: dict[str, Any], when: str, tolerance: float = 0) -> None:
    if name := first_difference(a, b, tolerance):
        raise AssertionError(f"{name} differs {when}")


def _require_methods(buffer: Any, *names: str) -> None:
    if missing := [name for name in names if not hasattr(buffer, name)]:
        raise AssertionError(f"it needs a buffer with {' and '.join(missing)}")


def _global_generators(device: torch.device) -> dict[str, Any]:
    states = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "numpy": pickle.dumps(np.random.get_state()),
        "Python's random": random.getstate(),
    }
    if device.type == "cuda":
        states["torch.cuda"] = torch.cuda.get_rng_state(device).numpy().tobytes()
    return states
