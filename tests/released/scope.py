"""`RELEASED=all` adds the slow checks."""

import os

import pytest

EVERYTHING = os.environ.get("RELEASED") == "all"
BACKENDS = ["torch", "auto"]
slow = pytest.mark.skipif(not EVERYTHING, reason="slow: set RELEASED=all")


def each_on_a_backend(paths):
    """Parametrizes `path` and `backend`: the back ends in turn, or with everything, all of them."""
    cases = [
        (path, backend)
        for turn, path in enumerate(paths)
        for backend in (BACKENDS if EVERYTHING else [BACKENDS[turn % len(BACKENDS)]])
    ]
    return pytest.mark.parametrize(("path", "backend"), cases)
