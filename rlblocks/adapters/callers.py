"""Finds the algorithm that is using a buffer, to check that the two agree. Not public.

None of the libraries shows its buffer the algorithm, so the call stack is the only way to it.
"""

from __future__ import annotations

import inspect
import itertools
import math
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

_DEPTH = 16  # A trainer is a few calls above its buffer.


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_object(kind: type) -> Any:
    """The nearest instance of `kind` that has a method running, or None."""
    for frame in itertools.islice(_frames(), _DEPTH):
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if issubclass(type(owner), kind):
                return owner
    return None


def calling_module(package: str) -> str:
    """The name of the nearest module of `package` that has a function running, or ""."""
    names = (frame.f_globals.get("__name__") or "" for frame in _frames())
    return next((name for name in names if name.startswith(f"{package}.")), "")


class Warner:
    """Gives each warning once, whatever Python's filters say, as its cause recurs at every step."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            warnings.warn(message, stacklevel=3)
            self._given.add(message)

    def compare_gammas(self, ours: float, theirs: Any, learner: Any) -> None:
        """`theirs` is a number or a float32 tensor of one; anything else cannot be compared."""
        try:
            gamma = float(theirs)
        except (TypeError, ValueError, RuntimeError):
            return
        if not math.isclose(ours, gamma, rel_tol=1e-6):
            self(
                f"the buffer has gamma={ours:g}, but {type(learner).__name__} has gamma={gamma:g}: "
                "give both the same, or the targets are not the ones that you asked for"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Warner, ()  # A resumed run is told again.
