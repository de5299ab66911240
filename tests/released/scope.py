"""`RELEASED=all` adds the slow checks."""

import importlib.util
import os

import pytest

EVERYTHING = os.environ.get("RELEASED") == "all"
BACKENDS = ["torch", *["numba"] * bool(importlib.util.find_spec("numba"))]
slow = pytest.mark.skipif(not EVERYTHING, reason="slow: set RELEASED=all")


def each_on_a_backend(names):
    """Parametrizes `name` and `backend`: the back ends in turn, or with everything, all of them."""
    cases = [
        (name, backend)
        for turn, name in enumerate(names)
        for backend in (BACKENDS if EVERYTHING else [BACKENDS[turn % len(BACKENDS)]])
    ]
    return pytest.mark.parametrize(("name", "backend"), cases)
